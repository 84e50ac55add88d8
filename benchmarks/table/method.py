"""How a row is timed. Every engine goes through this code, with the same prompts.

A decode step is the slope between a short and a long reply. The prompts are cached beforehand, so
that the whole batch starts to decode within the short reply. What the long one adds is then steps
of the full batch alone, which would not be so if the prompts were prefilled chunk by chunk.
"""

import gc
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.table.rows import Row

SHORT = 16  # Tokens in the short reply.
_PAGE = 16  # Both engines cache whole pages of this size, and compute a prompt's last token.
_SNAPSHOT_SLACK = 2048  # A recurrent model's hit ends at a snapshot, which may be this far back.
_ENOUGH_S, _MOST_RUNS = 1.0, 5  # Runs differ by a few milliseconds, whatever their length.


@dataclass(frozen=True, slots=True)
class Reply:
    tokens: list[int]
    num_cached: int


# Greedy replies of exactly this many tokens, to prompts that are submitted together.
Generate = Callable[[list[list[int]], int], list[Reply]]


class InvalidRun(Exception):
    """The engine did not do the work that the row names."""


def num_steps(batch: int) -> int:
    """Large batches have slow steps, so fewer of them give the same precision."""
    return max(256 // math.isqrt(batch), 64)


class Method:
    def __init__(self, generate: Generate, vocab_size: int, has_states: bool = False) -> None:
        self._generate, self._vocab_size, self._has_states = generate, vocab_size, has_states
        self._random = random.Random()
        self.has_failed = False

    def measure(self, rows: list[Row]) -> Iterator[tuple[Row, dict[str, Any]]]:
        """An invalid row is reported and left out, as the rest are worth the engine's start-up."""
        gc.collect()
        gc.freeze()  # As both engines' servers do.
        for row in rows:
            try:
                yield row, self._decode(row) if row.is_decode else self._prefill(row)
            except InvalidRun as error:
                print(f"{row.name} is not measured: {error}", file=sys.stderr, flush=True)
                self.has_failed = True

    def cache(self, row: Row) -> list[list[int]]:
        """Put the row's prefixes, which share nothing, in the prefix cache and return them."""
        rng, ids = random.Random(row.name), range(self._vocab_size)
        prefixes = [rng.choices(ids, k=row.num_cached) for _ in range(row.batch)]
        if row.num_cached:
            self._generate(prefixes, 1)
        return prefixes

    def extend(self, row: Row, prefixes: list[list[int]]) -> list[list[int]]:
        """Add tokens that no earlier run has had."""
        ids = range(self._vocab_size)
        return [prefix + self._random.choices(ids, k=row.num_new) for prefix in prefixes]

    def _decode(self, row: Row) -> dict[str, Any]:
        prompts, steps = self.cache(row), num_steps(row.batch)
        hit = self._hit(prompts, row.num_cached - 1)
        first_s, _ = self._run(prompts, SHORT, hit)
        long = _repeat(lambda: self._run(prompts, SHORT + steps, hit))
        # This one would miss the cache if the pool had been too small for the long reply.
        short_s = min(first_s, self._run(prompts, SHORT, hit)[0])
        long_s, replies = min(long, key=lambda run: run[0])
        columns = zip(*(reply.tokens for reply in replies), strict=True)
        return {
            "ms": (long_s - short_s) / steps * 1e3,
            "num_steps": steps,
            "num_runs": len(long),
            # Rows with the same token would choose the same experts.
            "distinct_tokens": statistics.fmean(len(set(column)) for column in columns),
        }

    def _prefill(self, row: Row) -> dict[str, Any]:
        prefixes = self.cache(row)
        hit = self._hit(self.extend(row, prefixes), row.num_cached)

        def run() -> tuple[float, list[Reply]]:
            return self._run(self.extend(row, prefixes), 1, hit)

        runs = [run(), *_repeat(run)]  # The first may compile.
        return {"ms": min(seconds for seconds, _ in runs) * 1e3, "num_runs": len(runs)}

    def _hit(self, prompts: list[list[int]], num_reusable: int) -> int:
        """The cached tokens that every timed run must report."""
        if not self._has_states or not num_reusable:
            return num_reusable // _PAGE * _PAGE
        hit = min(reply.num_cached for reply in self._generate(prompts, 1))
        if hit < num_reusable - _SNAPSHOT_SLACK:
            raise InvalidRun(f"only {hit} tokens were cached. The KV cache may be too small.")
        return hit

    def _run(self, prompts: list[list[int]], length: int, hit: int) -> tuple[float, list[Reply]]:
        start = time.perf_counter()
        replies = self._generate(prompts, length)
        seconds = time.perf_counter() - start
        found = [(len(reply.tokens), reply.num_cached) for reply in replies]
        if found != [(length, hit)] * len(prompts):
            raise InvalidRun(
                f"(tokens generated, tokens cached) are {sorted(set(found))}, "
                f"not {(length, hit)}. The KV cache may be too small."
            )
        return seconds, replies


def _repeat(run: Callable[[], tuple[float, list[Reply]]]) -> list[tuple[float, list[Reply]]]:
    runs = [run(), run()]  # Or the slower engine alone would get no second chance.
    while sum(seconds for seconds, _ in runs) < _ENOUGH_S and len(runs) < _MOST_RUNS:
        runs.append(run())
    return runs
