"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from warpdecode.server.api.blocks_writer import Block, BlocksWriter
from warpdecode.server.body import Fields, validate
from warpdecode.server.conversation import Chat, Constraint, Json, ToolChoice
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Reasoning, ToolStart, Writer
from warpdecode.server.fields.common import ReplyFields
from warpdecode.server.fields.content import AnyText, any_part_text
from warpdecode.server.fields.history import Arguments, History, parse_arguments, tool_call
from warpdecode.server.fields.thinking import ThinkingFields
from warpdecode.server.fields.tools import Function
from warpdecode.server.fields.unsupported import validate_supported
from warpdecode.server.prompt.prepare import Job, encode, prepare
from warpdecode.server.prompt.render import render
from warpdecode.server.prompt.served_model import ServedModel

# Claude Code varies it between conversations, which would keep them from sharing a prefix.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_OWN_BLOCKS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
# The client runs these, but only Anthropic's models know their parameters.
_SCHEMALESS_TOOLS = ("bash_", "computer_", "memory_", "text_editor_")


def _as_blocks(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_block(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type") in _OWN_BLOCKS:
        return part
    return {"type": "text", "text": any_part_text(part)}


def _system_text(value: Any) -> Any:
    if not isinstance(value := _as_blocks(value), list):
        return value
    return "\n".join(filter(None, (_BILLING_HEADER.sub("", any_part_text(p)) for p in value)))


class _TextBlock(Fields):
    type: Literal["text"]
    text: str


class _ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: Arguments = Field({})


class _ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: AnyText = ""
    is_error: bool = False


_AnyBlock = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock,
    Field(discriminator="type"),
    BeforeValidator(_as_block),
]


class _Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[_AnyBlock],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, json_schema_input_type=str | list[_AnyBlock]),
    ]

    def add_to(self, history: History) -> None:
        if not any(isinstance(block, _ToolResultBlock) for block in self.content):
            history.start(self.role)
        for block in self.content:
            match block:
                case _TextBlock():
                    history.add(self.role, "content", block.text)
                case _ThinkingBlock():
                    history.add("assistant", "reasoning_content", block.thinking)
                case _ToolUseBlock():
                    call = tool_call(block.id, block.name, block.input)
                    history.add("assistant", "tool_calls", call)
                case _ToolResultBlock():
                    text = block.content or ("[error]" if block.is_error else "")
                    history.add_result(block.tool_use_id, text)


class _MessagesTool(Function):
    parameters: Json = Field({}, alias="input_schema")


def _unless_hosted(tool: Any) -> Any:
    """A tool that would run on Anthropic's side becomes None, and the model is not told of it."""
    match tool:
        case {"type": str(kind)} if kind != "custom" and "input_schema" not in tool:
            if kind == "function" or kind.startswith(_SCHEMALESS_TOOLS):
                raise ValueError(f"a tool of type {kind[:40]!r} needs an input_schema here")
            return None
    return tool


_AnyTool = Annotated[_MessagesTool | None, BeforeValidator(_unless_hosted)]


class _MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        several = not self.disable_parallel_tool_use
        if self.type == "auto" or self.type == "none":
            return ToolChoice(self.type, None, several)
        return ToolChoice("required", self.name if self.type == "tool" else None, several)


class _OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class _OutputConfig(Fields):
    format: _OutputFormat | None = None
    effort: str | None = None  # Unlike the other APIs' efforts, it does not switch reasoning on.


class CountBody(ThinkingFields):
    thinks_by_default: ClassVar[bool] = False

    messages: list[_Turn] = Field(min_length=1, fail_fast=True)
    system: Annotated[str, BeforeValidator(_system_text, str | list[_TextBlock])] = ""
    tools: list[_AnyTool] = Field([], fail_fast=True)
    tool_choice: _MessagesToolChoice = _MessagesToolChoice()
    output_config: _OutputConfig = _OutputConfig()

    def chat(self) -> Chat:
        history = History()
        if self.system:
            history.add("system", "content", self.system)
        for turn in self.messages:
            turn.add_to(history)
        messages = history.messages()
        tools = [function.tool(function.name) for function in self.tools if function]
        is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        chat = self.chat_of(messages, tools, self.tool_choice.choice(), is_prefilled=is_prefilled)
        if effort := self.output_config.effort:
            chat.template_variables.setdefault("reasoning_effort", effort)
        return chat


class MessagesBody(CountBody, ReplyFields):
    output_format: _OutputFormat | None = None  # Its name in the beta.


def count_tokens(payload: Json, model: ServedModel) -> Json:
    text = render(validate(CountBody, payload).chat(), model)
    return {"input_tokens": len(encode(text, model, add_special_tokens=False))}


def accept(payload: Json, model: ServedModel) -> tuple[Job, Writer]:
    body = validate_supported(MessagesBody, payload)
    output = body.output_config.format or body.output_format
    schema = Constraint("json", output.definition, "output_config.format") if output else None
    job = prepare(body, body.chat(), model, schema)
    return job, _MessageWriter(job)


class _MessageWriter(BlocksWriter):
    def opening(self) -> str:
        message = self._reply() | {"stop_reason": None}
        return self._frame([{"type": "message_start", "message": message}])

    def keep_alive(self) -> str:
        return self._frame([{"type": "ping"}])

    def closing(self) -> str:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return self._frame([delta, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> str:
        return self._frame([error.anthropic_body()])

    def _opened(self, block: Block) -> Iterator[Json]:
        content = _content(block)
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def _extended(self, block: Block, text: str) -> Iterator[Json]:
        match block.first:
            case ToolStart():
                delta = {"type": "input_json_delta", "partial_json": text}
            case Reasoning():
                delta = {"type": "thinking_delta", "thinking": text}
            case _:
                delta = {"type": "text_delta", "text": text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _closed(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def _reply(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._job.model.name,
            "content": [_content(block) for block in self._blocks],
            "usage": self._usage(),
        } | self._stop()

    def _stop(self) -> Json:
        done = self._done
        if done.reason == "stop" and done.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": done.stop_string}
        return {"stop_reason": _STOP_REASONS[done.reason], "stop_sequence": None}

    def _usage(self) -> Json:
        """The count of cached tokens comes only at the end. Clients keep the last usage sent."""
        num_cached = self._done.num_cached_tokens
        return {
            "input_tokens": self._job.num_prompt_tokens - num_cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": num_cached,
            "output_tokens": self._done.num_tokens,
        }


def _content(block: Block) -> Json:
    match block.first:
        case ToolStart(id=call_id, name=name):
            arguments = parse_arguments(block.text)
            return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        case Reasoning():
            return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
