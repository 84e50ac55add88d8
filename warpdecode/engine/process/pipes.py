"""The pipes on which rank 0 leads the other ranks."""

import multiprocessing
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any


@dataclass(frozen=True, slots=True)
class Links:
    rank: int = 0
    pipes: Sequence[Connection] = ()  # Rank 0 has one to each other rank, and they one from it.

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        for pipe in self.pipes:
            pipe.send_bytes(data)

    def receive(self) -> Any:
        return self.pipes[0].recv()

    def from_leader(self, action: Callable[[], object]) -> Any:
        """Run `action` on rank 0 alone. The others wait for its result, however long it takes."""
        if self.rank:
            return self.receive()
        self.send(result := action())
        return result

    def close(self) -> None:
        for pipe in self.pipes:
            pipe.close()


UNLINKED = Links()


def link_ranks(size: int) -> list[Links]:
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(size - 1)]
    followers = [Links(rank, [reader]) for rank, (reader, _) in enumerate(pipes, 1)]
    return [Links(0, [writer for _, writer in pipes]), *followers]
