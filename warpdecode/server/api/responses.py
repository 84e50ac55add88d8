"""OpenAI's Responses API, without stored state. `responses_writer.py` writes the reply."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warpdecode.server.api.responses_writer import Origin, ResponseWriter
from warpdecode.server.body import Fields
from warpdecode.server.conversation import Json, Tool
from warpdecode.server.errors import invalid
from warpdecode.server.events import Writer
from warpdecode.server.fields.common import ReplyFields
from warpdecode.server.fields.constraints import OutputFormat
from warpdecode.server.fields.content import AnyText, as_json
from warpdecode.server.fields.history import Arguments, History, tool_call
from warpdecode.server.fields.thinking import ThinkingFields
from warpdecode.server.fields.tools import Function, ToolFields, ToolName
from warpdecode.server.fields.unsupported import validate_supported
from warpdecode.server.prompt.prepare import Job, prepare
from warpdecode.server.prompt.served_model import ServedModel

_STATEFUL = ("previous_response_id", "conversation", "prompt")
_OWN_ITEMS = ("message", "reasoning", "function_call", "function_call_output", "additional_tools")
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class _FunctionTool(Function):
    type: Literal["function"]


class _CustomFormat(Fields):
    type: str = "text"
    syntax: str = ""
    definition: str = ""


class _CustomTool(Fields):
    """Takes free text. Our models know only functions, so to them it has one parameter."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: _CustomFormat = _CustomFormat()

    def tool(self, name: str) -> Tool:
        description = self.description
        if grammar := self.format.definition:
            syntax = self.format.syntax
            description += f"\n\nThe input must follow this {syntax} grammar:\n{grammar}"
        function = Function(name=self.name, description=description, parameters=_CUSTOM_PARAMETERS)
        return function.tool(name)


_CalledTool = _FunctionTool | _CustomTool


class _Namespace(Fields):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[Annotated[_CalledTool, Field(discriminator="type")]] = Field([], fail_fast=True)


def _unless_built_in(tool: Any) -> Any:
    """Only OpenAI and its models know a tool such as `web_search`, so ours are not told of it."""
    match tool:
        case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
            if tool.keys() >= {"name", "parameters"}:  # No built-in one has both.
                raise ValueError(f"the type {kind[:40]!r} is unknown; a function's is 'function'")
            return None
    return tool


_AnyTool = Annotated[
    Annotated[_CalledTool | _Namespace, Field(discriminator="type")] | None,
    BeforeValidator(_unless_built_in),
]


def _for_model(sent: list[_AnyTool]) -> tuple[list[Tool], dict[str, Origin]]:
    """The model's tools, and the origin of each name. It sees a namespace only if names clash."""
    found = {("", tool.name): tool for tool in sent if isinstance(tool, _CalledTool)}
    for space in sent:
        if isinstance(space, _Namespace):
            found |= {(space.name, tool.name): tool for tool in space.tools}
    uses = Counter(name for _, name in found)
    tools, origins = {}, {}
    for (namespace, name), tool in found.items():
        shown = f"{namespace}__{name}" if namespace and uses[name] > 1 else name
        tools[shown] = tool.tool(shown)
        origins[shown] = Origin(name, namespace, tool.type == "custom")
    return list(tools.values()), origins


class _MessageItem(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: AnyText


class _ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: AnyText = ""
    summary: AnyText = ""


class _CallItem(Fields):
    type: Literal["function_call"]
    call_id: str = ""
    namespace: str = ""
    name: str
    arguments: Arguments = Field({})


class _OutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: AnyText = ""


class _ToolsItem(Fields):
    """Codex sends its tools this way under some model names."""

    type: Literal["additional_tools"]
    tools: list[_AnyTool] = Field([], fail_fast=True)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _as_own_item(item: Any) -> Any:
    """A client resends its history with every turn, so an item of any other type becomes text."""
    if not isinstance(item, dict):
        return item
    match kind := item.get("type") or "message":
        case "item_reference":
            raise ValueError("this server stores nothing; send each item whole")
        case "custom_tool_call":
            return item | {"type": "function_call", "arguments": {"input": item.get("input", "")}}
        case "custom_tool_call_output":
            return item | {"type": "function_call_output"}
        case str() if kind not in _OWN_ITEMS and kind.endswith("_output"):
            return {"type": "function_call_output", "output": as_json(item)}
        case str() if kind not in _OWN_ITEMS:
            role = "assistant" if kind.endswith("_call") else "user"
            return {"type": "message", "role": role, "content": as_json(item)}
    return item | {"type": kind}


_Item = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _OutputItem | _ToolsItem,
    Field(discriminator="type"),
    BeforeValidator(_as_own_item),
]


class _TextOptions(Fields):
    format: OutputFormat = OutputFormat(type="text", definition=None)


class ResponsesBody(ReplyFields, ToolFields, ThinkingFields):
    input: Annotated[
        list[_Item],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(_as_items, json_schema_input_type=str | list[_Item]),
    ]
    instructions: str = ""
    tools: list[_AnyTool] = Field([], fail_fast=True)
    text: _TextOptions = _TextOptions()
    include: list[str] = Field([], fail_fast=True)

    def history(self, names: dict[tuple[str, str], str]) -> list[Json]:
        """Templates give the tools to the first system message, so leading ones are merged."""
        history, is_leading = History(), True
        if self.instructions:
            history.add("system", "content", self.instructions)
        for item in self.input:
            if isinstance(item, _ToolsItem):
                continue
            is_leading &= isinstance(item, _MessageItem) and item.role in ("system", "developer")
            match item:
                case _MessageItem():
                    role = "system" if item.role == "developer" else item.role
                    if role != "assistant" and not is_leading:
                        history.start(role)
                    history.add(role, "content", item.content)
                case _ReasoningItem():
                    history.add("assistant", "reasoning_content", item.content or item.summary)
                case _CallItem():
                    name = names.get((item.namespace, item.name), item.name)
                    call = tool_call(item.call_id, name, item.arguments)
                    history.add("assistant", "tool_calls", call)
                case _OutputItem():
                    history.add_result(item.call_id, item.output)
        return history.messages()


def accept(payload: Json, model: ServedModel) -> tuple[Job, Writer]:
    for name in _STATEFUL:
        if payload.get(name) is not None:
            raise invalid(name, "this server stores nothing; send the whole history in input.")
    body = validate_supported(ResponsesBody, payload)
    if "message.output_text.logprobs" in body.include:
        raise invalid("include", "this route has no log-probabilities; use /v1/chat/completions.")
    added = [tool for item in body.input if isinstance(item, _ToolsItem) for tool in item.tools]
    tools, origins = _for_model(body.tools + added)
    messages = body.history({(o.namespace, o.name): name for name, o in origins.items()})
    if not messages:
        raise invalid("input", "must hold a message.")
    chat = body.chat_of(messages, tools, body.choice(), is_prefilled=False)
    job = prepare(body, chat, model, body.text.format.output_schema("text.format"))
    settings = body.model_dump(include={"parallel_tool_calls", "tool_choice"})
    settings["tools"] = [t.model_dump(mode="json", exclude_unset=True) for t in body.tools if t]
    return job, ResponseWriter(job, origins, settings)
