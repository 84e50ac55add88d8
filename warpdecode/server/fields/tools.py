"""The tools that a request offers, and its choice among them."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, AliasPath, Field, ValidationError, field_validator

from warpdecode.server.body import Fields
from warpdecode.server.conversation import Json, Tool, ToolChoice

# Models write a name inside quotes or a tag, with no way to escape these.
ToolName = Annotated[str, Field(pattern=r'^[^\x00-\x20<>"\\]+$', max_length=256)]


class Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    def tool(self, name: str) -> Tool:
        """`name` is what the model is to call it."""
        function = {"name": name, "description": self.description, "parameters": self.parameters}
        return Tool(name, self.parameters, {"type": "function", "function": function}, self.strict)


class _NamedTool(Fields):
    type: Literal["function", "custom"]
    # Chat Completions nests the name, and Responses does not.
    name: str = Field(validation_alias=AliasChoices(AliasPath("function", "name"), "name"))


class ToolFields(Fields):
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _explain(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise ValueError('must be "auto", "none", "required" or a named function') from None

    def choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, _NamedTool):
            return ToolChoice("required", self.tool_choice.name, self.parallel_tool_calls)
        return ToolChoice(self.tool_choice, None, self.parallel_tool_calls)
