"""What happens while a reply is generated, and the `Writer` by which an API reports it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from warpdecode.protocol import FinishReason, Logprobs
from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError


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
    """How a choice ended. Its counts are kept here while it runs."""

    choice: int
    reason: FinishReason | Literal["tool_calls"] = "stop"
    stop_string: str | None = None
    num_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_cached_tokens: int = 0  # Of the prompt.
    num_predicted_tokens: int = 0  # Of the prediction, those that appeared in the reply.


Content = Text | Reasoning | ToolStart | ToolArguments
Event = Content | Tokens | Done


class Writer(Protocol):
    """An API's reply to one request: a whole body, or server-sent events ready for the wire."""

    def whole(self, events: list[Event]) -> Json: ...

    def opening(self) -> str: ...

    def chunks(self, events: list[Event]) -> str:
        """Empty if the events hold nothing that the API shows."""

    def keep_alive(self) -> str: ...

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str:
        """What ends the stream in place of `closing`."""
