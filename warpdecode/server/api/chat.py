"""OpenAI's Chat Completions API. /tokenize takes its messages and tools too."""

from dataclasses import replace
from itertools import groupby
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from warpdecode.protocol import MAX_TOP_LOGPROBS
from warpdecode.server.api.choices_writer import ChoicesWriter, blank_choice
from warpdecode.server.body import Fields
from warpdecode.server.conversation import Chat, Json, Tool, ToolChoice
from warpdecode.server.errors import invalid
from warpdecode.server.events import Part, Reasoning, Text, ToolArguments, ToolStart, text_of
from warpdecode.server.fields.common import ChoicesFields
from warpdecode.server.fields.content import AnyText
from warpdecode.server.fields.history import Arguments, tool_call
from warpdecode.server.fields.thinking import ThinkingFields
from warpdecode.server.fields.tools import Function, ToolFields
from warpdecode.server.fields.unsupported import validate_supported
from warpdecode.server.prompt.prepare import Job, prepare
from warpdecode.server.prompt.served_model import ServedModel
from warpdecode.server.respond import to_json

_ROLE = {"role": "assistant"}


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
        given = {name: value for name, value in dict(vars(self), tool_calls=calls).items() if value}
        role = "system" if self.role == "developer" else self.role
        return given | {"role": role, "content": self.content}


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: Function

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


class ChatBody(ChoicesFields, ChatFields, ToolFields):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def accept(payload: Json, model: ServedModel) -> tuple[Job, ChoicesWriter]:
    body = validate_supported(ChatBody, payload)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true.")
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise invalid("add_generation_prompt", "may be false only with continue_final_message.")
    n, num_logprobs = body.num_choices(), body.top_logprobs if body.logprobs else None
    job = prepare(body, body.chat(payload, body.choice()), model, n=n, num_logprobs=num_logprobs)
    return job, _ChatWriter(body, job)


class _ChatWriter(ChoicesWriter):
    counts_reasoning = True

    def __init__(self, body: ChatBody, job: Job) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, job, "chatcmpl", kind, {"delta": {}})
        self._shows_tokens = body.logprobs or body.return_token_ids
        self._kind: tuple[int, type, int] | None = None  # The last chunk's choice, event and call.

    def whole(self, parts: list[Part]) -> Json:
        return super().whole(parts) | self._prompt_ids()

    def opening(self) -> str:
        role = {"delta": _ROLE | {"content": ""}}
        first, *rest = ([blank_choice(choice) | role] for choice in range(self._body.n))
        return self._chunk(first, **self._prompt_ids()) + "".join(map(self._chunk, rest))

    def chunks(self, parts: list[Part]) -> str:
        """Most differ from the last in their text alone, so the JSON around that is kept."""
        events = parts[0].events if len(parts) == 1 and not parts[0].done else []
        if len(events) != 1 or isinstance(event := events[0], ToolStart) or self._shows_tokens:
            return super().chunks(parts)
        if (kind := (parts[0].choice, type(event), getattr(event, "index", 0))) != self._kind:
            chunk = super().chunks([Part(parts[0].choice, [replace(event, text="\0")])])
            self._kind, self._around_text = kind, chunk.split(to_json("\0"))
        return to_json(event.text).join(self._around_text)

    def _prompt_ids(self) -> Json:
        prompt = self._job.requests[0].prompt
        return {"prompt_token_ids": list(prompt)} if self._body.return_token_ids else {}

    def _content(self, part: Part) -> Json:
        message: Json = {"content": text_of(Text, part.events)}
        if reasoning := text_of(Reasoning, part.events):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # Clients differ.
        if of_calls := [e for e in part.events if isinstance(e, ToolStart | ToolArguments)]:
            by_call = groupby(of_calls, lambda event: event.index)
            message["tool_calls"] = [self._call(list(events)) for _, events in by_call]
        if len(message) > 1 and not message["content"]:
            message["content"] = None
        content = {"delta": message} if self._body.stream else {"message": _ROLE | message}
        if self._job.requests[part.choice].num_logprobs is not None:
            entries = [
                self._entry(token_id, chosen) | {"top_logprobs": [self._entry(*t) for t in top]}
                for token_id, (chosen, top) in zip(part.token_ids, part.logprobs, strict=True)
            ]
            content["logprobs"] = {"content": entries}
        return content

    def _call(self, events: list[ToolStart | ToolArguments]) -> Json:
        """The id and the name are sent once, since clients join every string that they get."""
        first, function = events[0], {"arguments": text_of(ToolArguments, events)}
        entry: Json = {"index": first.index} if self._body.stream else {}
        if not isinstance(first, ToolStart):
            return entry | {"function": function}
        named = {"name": first.name} | function
        return entry | {"id": first.id, "type": "function", "function": named}

    def _entry(self, token_id: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token_id)
        return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}
