"""What a dialect asks for and what it gets back, in terms that belong to no one API."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from warpdecode.protocol import FinishReason, Logprobs, Request, Sampling
from warpdecode.server.errors import ApiError
from warpdecode.server.output_grammar import OutputGrammar
from warpdecode.server.parsing.syntax import CallSyntax, Thinking

Json = dict[str, Any]
RawPrompt = str | list[int]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Json  # A JSON schema.
    definition: Json  # For the template, in the form of Chat Completions.
    is_strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # The one tool that is required.
    allows_several: bool = True


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages as templates expect them: content is a string, a call's arguments a mapping."""

    messages: list[Json]
    template_variables: Json = field(default_factory=dict)
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    continues_last_message: bool = False  # The assistant's, in place of starting a new one.
    max_reasoning_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class OutputSchema:
    schema: Json
    param: str  # The field that it came in.


@dataclass(frozen=True, slots=True)
class Conversation:
    """A validated request that has yet to meet the tokenizer and the engine's limits."""

    source: Chat | list[RawPrompt]
    sampling: Sampling
    max_tokens: int | None  # None takes all the room left.
    suffix: str = ""  # The text after the gap that a raw prompt is to fill.
    constraint: OutputSchema | OutputGrammar | None = None
    cache_salt: str | None = None
    add_special_tokens: bool = False
    num_choices: int = 1  # For each prompt.
    min_tokens: int = 0
    stop_strings: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    num_logprobs: int | None = None
    score_prompt: bool = False
    prediction: RawPrompt | None = None


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the model's output. By default it is all text."""

    thinking: Thinking = Thinking.NEVER
    syntax: CallSyntax | None = None  # None unless tools are offered.
    tools: list[Tool] = field(default_factory=list)
    allows_several_calls: bool = True


@dataclass(frozen=True, slots=True)
class Job:
    """A conversation that the engine can run. A choice's number is its place in `requests`."""

    conversation: Conversation
    requests: list[Request]
    num_prompt_tokens: int  # A prompt counts once, however many choices share it.
    reply_format: ReplyFormat


@dataclass(slots=True)
class Text:
    choice: int
    text: str


@dataclass(slots=True)
class Reasoning:
    choice: int
    text: str


@dataclass(slots=True)
class ToolStart:
    choice: int
    index: int  # Among the choice's calls.
    id: str
    name: str


@dataclass(slots=True)
class ToolArguments:
    """A piece of the JSON of the call that started last."""

    choice: int
    index: int
    text: str


@dataclass(slots=True)
class Tokens:
    """Tokens as they were sampled. Their text may come later, or never."""

    choice: int
    ids: list[int]
    logprobs: list[Logprobs]  # Both lists are empty unless they were asked for.
    prompt_logprobs: list[Logprobs]


@dataclass(slots=True)
class Done:
    choice: int
    reason: FinishReason | Literal["tool_calls"]
    num_tokens: int
    num_reasoning_tokens: int
    num_cached_tokens: int  # Of the prompt.
    stop_string: str | None
    num_predicted_tokens: int  # Of the prediction, those that appeared in the reply.


Content = Text | Reasoning | ToolStart | ToolArguments
Event = Content | Tokens | Done


class Writer(Protocol):
    """A dialect's reply to one request: a whole body, or server-sent events ready for the wire."""

    @property
    def is_streamed(self) -> bool: ...

    def whole(self, events: list[Event]) -> Json: ...

    def opening(self) -> str: ...

    def chunks(self, events: list[Event]) -> str:
        """Empty if the events hold nothing that the dialect shows."""

    def keep_alive(self) -> str: ...

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str:
        """What ends the stream in place of `closing`."""
