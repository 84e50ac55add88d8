"""The messages and tools of Chat Completions, which /tokenize takes too."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from warpdecode.server.body import Fields
from warpdecode.server.conversation import Chat, Json, Tool, ToolChoice
from warpdecode.server.errors import invalid
from warpdecode.server.fields.content import AnyText
from warpdecode.server.fields.history import Arguments, ToolName, tool_call
from warpdecode.server.fields.thinking import ThinkingFields


class _CalledFunction(Fields):
    name: str = ""
    arguments: Arguments = Field({})


class _ToolCall(Fields):
    id: str = ""
    function: _CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _read_custom(cls, value: Any) -> Any:
        match value:
            case {"custom": {"name": name, "input": text}}:
                return value | {"function": {"name": name, "arguments": {"input": text}}}
        return value


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: AnyText = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    # DeepSeek's and Qwen's own APIs mark a message to continue in this way.
    prefix: bool = Field(False, validation_alias=AliasChoices("prefix", "partial"))

    @model_validator(mode="before")
    @classmethod
    def _refuse_lost_content(cls, value: Any) -> Any:
        match value:
            case {"role": "system" | "developer" | "user"} if "content" not in value:
                raise ValueError("content is missing")  # A misspelled key would be a blank turn.
            case {"function_call": dict()}:
                raise ValueError("this server does not support function_call; use tool_calls")
        return value

    def for_template(self) -> Json:
        """Empty fields are left out, since some templates test only whether a key is there."""
        calls = [tool_call(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        given = {name: value for name, value in dict(self, tool_calls=calls).items() if value}
        role = "system" if self.role == "developer" else self.role
        return given | {"role": role, "content": self.content}


class _Function(Fields):
    name: ToolName
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function

    def tool(self, sent: Json) -> Tool:
        """Templates print the definition, so its keys stay as they were sent, and in that order."""
        function = {key: value for key, value in sent["function"].items() if value is not None}
        definition = sent | {"function": function}
        return Tool(self.function.name, self.function.parameters, definition, self.function.strict)


class ChatFields(ThinkingFields):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    tools: list[_Tool] = Field([], fail_fast=True)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def chat(self, payload: Json, choice: ToolChoice) -> Chat:
        """`payload` is what these fields were read from."""
        last = self.messages[-1]
        if is_prefilled := self.continue_final_message or last.prefix:
            if last.role != "assistant" or last.tool_calls:
                problem = "needs a last message from the assistant, without calls."
                raise invalid("continue_final_message", problem)
            if self.add_generation_prompt:
                raise invalid("add_generation_prompt", "must be false with continue_final_message.")
        messages = [message.for_template() for message in self.messages]
        tools = [tool.tool(payload["tools"][i]) for i, tool in enumerate(self.tools)]
        return self.chat_of(messages, tools, choice, is_prefilled=is_prefilled)
