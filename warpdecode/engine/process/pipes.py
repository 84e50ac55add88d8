"""The pipes on which rank 0 sends each step to the other ranks of tensor parallelism."""

import multiprocessing
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

MEETING_TIMEOUT_S = 120  # For the ranks to join and finish their first sums.


@dataclass(frozen=True, slots=True)
class RankPipes:
    rank: int = 0
    ends: Sequence[Connection] = ()  # Rank 0 has one to each other rank, and they one from it.

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        for pipe in self.ends:
            pipe.send_bytes(data)

    def receive(self) -> Any:
        return self.ends[0].recv()

    def from_leader(self, action: Callable[[], object]) -> Any:
        """Run `action` on rank 0 alone. The others wait for its result, however long it takes."""
        if self.rank:
            return self.receive()
        self.send(result := action())
        return result

    def close(self) -> None:
        for pipe in self.ends:
            pipe.close()


NO_PEERS = RankPipes()


def connect_ranks(size: int) -> list[RankPipes]:
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(size - 1)]
    followers = [RankPipes(rank, [reader]) for rank, (reader, _) in enumerate(pipes, 1)]
    return [RankPipes(0, [writer for _, writer in pipes]), *followers]
