"""What happens while a reply is generated, and the `Writer` by which an API reports it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from warpdecode.protocol import FinishReason, Logprobs
from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class ToolStart:
    index: int  # Among the choice's calls.
    id: str
    name: str


@dataclass(slots=True)
class ToolArguments:
    """A piece of the JSON of the call that started last."""

    index: int
    text: str


@dataclass(slots=True)
class Done:
    """How a choice ended. Its counts are kept here while it runs."""

    reason: FinishReason | Literal["tool_calls"] = "stop"
    stop_string: str | None = None
    num_tokens: int = 0
    num_reasoning_tokens: int = 0
    num_cached_tokens: int = 0  # Of the prompt.
    num_predicted_tokens: int = 0  # Of the prediction, those that appeared in the reply.


Event = Text | Reasoning | ToolStart | ToolArguments


def text_of(kind: type[Text | Reasoning | ToolArguments], events: Iterable[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


@dataclass(slots=True)
class Part:
    """What one choice has added to the reply: a chunk's worth, or all of it."""

    choice: int
    events: list[Event] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # Their text may come later, or never.
    logprobs: list[Logprobs] = field(default_factory=list)  # Both are empty unless asked for.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    done: Done | None = None


class Writer(Protocol):
    """An API's reply to one request: a whole body, or server-sent events ready for the wire."""

    def whole(self, parts: list[Part]) -> Json: ...

    def opening(self) -> str: ...

    def chunks(self, parts: list[Part]) -> str:
        """Empty if the parts hold nothing that the API shows."""

    def keep_alive(self) -> str: ...

    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str:
        """What ends the stream in place of `closing`."""
