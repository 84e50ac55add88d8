"""Writes a reply as blocks, each opened, filled and closed, for Responses and Messages."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from warpdecode.server.conversation import Json
from warpdecode.server.events import Done, Event, Reasoning, Text, ToolArguments, ToolStart
from warpdecode.server.prompt.prepare import Job
from warpdecode.server.respond import to_json


@dataclass(slots=True)
class Block:
    index: int
    first: Text | Reasoning | ToolStart  # The event that opened it, which gives its kind.
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlocksWriter(ABC):
    """A `Writer` for one choice. Each API says which events each change to a block becomes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._id = uuid.uuid4().hex
        self._blocks: list[Block] = []
        self._done: Done | None = None

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _reply(self) -> Json:
        """The whole reply, as far as it has come."""

    def whole(self, events: list[Event]) -> Json:
        for _ in self._fold(events):
            pass
        return self._reply()

    def chunks(self, events: list[Event]) -> str:
        return self._frame(self._fold(events))

    def _frame(self, payloads: Iterable[Json]) -> str:
        return "".join(f"event: {data['type']}\ndata: {to_json(data)}\n\n" for data in payloads)

    def _fold(self, events: list[Event]) -> Iterator[Json]:
        for event in events:
            last = self._blocks[-1] if self._blocks else None
            if isinstance(event, Done):
                self._done = event
                yield from self._closed(last) if last else ()
            elif isinstance(event, Text | Reasoning | ToolStart) and _starts_block(event, last):
                yield from self._closed(last) if last else ()
                self._blocks.append(Block(len(self._blocks), event))
                yield from self._opened(self._blocks[-1])
            if isinstance(event, Text | Reasoning | ToolArguments):
                self._blocks[-1].pieces.append(event.text)
                yield from self._extended(self._blocks[-1], event.text)


def _starts_block(event: Text | Reasoning | ToolStart, last: Block | None) -> bool:
    return last is None or isinstance(event, ToolStart) or type(event) is not type(last.first)
