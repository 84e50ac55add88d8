"""Writes a reply as blocks, each opened, filled and closed, for Responses and Messages."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from warpdecode.server.conversation import Json
from warpdecode.server.events import Done, Part, Reasoning, Text, ToolStart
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
        self._done = Done()  # Its counts are 0 until the reply ends.

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _reply(self) -> Json:
        """The whole reply, as far as it has come."""

    def whole(self, parts: list[Part]) -> Json:
        for _ in self._fold(*parts):
            pass
        return self._reply()

    def chunks(self, parts: list[Part]) -> str:
        return self._frame(payload for part in parts for payload in self._fold(part))

    def _frame(self, payloads: Iterable[Json]) -> str:
        return "".join(f"event: {data['type']}\ndata: {to_json(data)}\n\n" for data in payloads)

    def _fold(self, part: Part) -> Iterator[Json]:
        blocks = self._blocks
        for event in part.events:
            differs = not blocks or type(event) is not type(blocks[-1].first)
            if isinstance(event, ToolStart) or (isinstance(event, Text | Reasoning) and differs):
                yield from self._closed(blocks[-1]) if blocks else ()
                blocks.append(Block(len(blocks), event))
                yield from self._opened(blocks[-1])
            if not isinstance(event, ToolStart):
                blocks[-1].pieces.append(event.text)
                yield from self._extended(blocks[-1], event.text)
        self._done = part.done or self._done
        if part.done and blocks:
            yield from self._closed(blocks[-1])
