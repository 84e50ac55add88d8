"""The tools of OpenAI's Responses, as the functions that our models know."""

from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from warpdecode.server.body import Fields
from warpdecode.server.conversation import Json, Tool
from warpdecode.server.fields.history import ToolName, function_tool

_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}


class _FunctionTool(Fields):
    type: Literal["function"]
    name: ToolName
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    def tool(self, name: str) -> Tool:
        return function_tool(name, self.description, self.parameters, self.strict)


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
            description += (
                f"\n\nThe input must follow this {self.format.syntax} grammar:\n{grammar}"
            )
        return function_tool(name, description, _CUSTOM_PARAMETERS, is_strict=False)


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


AnyTool = Annotated[
    Annotated[_CalledTool | _Namespace, Field(discriminator="type")] | None,
    BeforeValidator(_unless_built_in),
]


def by_model_name(tools: list[AnyTool]) -> dict[str, tuple[str, _CalledTool]]:
    """Each tool with its namespace. The model sees the namespace only if names would clash."""
    found = {("", tool.name): tool for tool in tools if isinstance(tool, _CalledTool)}
    for space in tools:
        if isinstance(space, _Namespace):
            found |= {(space.name, tool.name): tool for tool in space.tools}
    uses = Counter(name for _, name in found)
    return {
        f"{space}__{name}" if space and uses[name] > 1 else name: (space, tool)
        for (space, name), tool in found.items()
    }
