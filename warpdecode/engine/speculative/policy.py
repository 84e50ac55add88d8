"""Decides which guesses are worth verifying, by weighing their odds against a step's cost.

The cost is a formula and not a clock, so that the same requests always make the same steps.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from warpdecode.engine.plan import PAGE_SIZE, Drafts, Sequence
from warpdecode.model.transformer import Transformer

_MARGIN = 1.05  # Odds and costs are estimates, so drafts must promise this much of a gain.
_MIN_CHANCE = 0.02


class Speeds(NamedTuple):
    """A device's speeds. Only their ratios matter, and those differ little between cards."""

    bytes_per_s: float
    flops_per_s: float
    layer_s: float  # What a layer takes besides its bytes and its arithmetic.
    idle_s: float  # How long the device idles when a step is planned only after the last has ended.


# An H100, and one core of a server's CPU.
SPEEDS = {"cuda": Speeds(3.2e12, 6e14, 12e-6, 300e-6), "cpu": Speeds(1e10, 5e10, 1e-3, 0.0)}


@dataclass(frozen=True, slots=True)
class StepCosts:
    """The time of a decode step."""

    dense_s: float  # Paid once a step.
    experts_s: float  # For reading every expert.
    active_fraction: float  # Of the experts, for one row.
    row_s: float
    idle_s: float
    state_s: float  # For reading or writing one sequence's recurrent state.
    context_s: float  # For reading a token's KV, once for all of its sequence's rows.
    attention_s: float  # For one further row to attend to it.

    @classmethod
    def of(cls, model: Transformer, speeds: Speeds) -> "StepCosts":
        dense, experts = model.weights.matrices()
        dense_bytes, expert_bytes = sum(w.nbytes for w in dense), sum(w.nbytes for w in experts)
        dense_size, expert_size = (sum(math.prod(w.shape) for w in ws) for ws in (dense, experts))
        fraction = model.config.top_k / model.config.num_experts
        page = model.new_cache(PAGE_SIZE)
        query_size = len(model.rank.shard(model.config.num_heads)) * model.config.head_dim
        return cls(
            dense_s=dense_bytes / speeds.bytes_per_s + model.config.num_layers * speeds.layer_s,
            experts_s=expert_bytes / speeds.bytes_per_s,
            active_fraction=fraction,
            row_s=2 * (dense_size + fraction * expert_size) / speeds.flops_per_s,
            idle_s=speeds.idle_s,
            state_s=model.num_state_pages(PAGE_SIZE) * page.nbytes / speeds.bytes_per_s,
            context_s=page.nbytes / PAGE_SIZE / speeds.bytes_per_s,
            attention_s=4 * len(page) * query_size / speeds.flops_per_s,
        )

    def seconds(self, num_rows: int) -> float:
        """With no context, and under uniform routing, which activates the most experts."""
        active = 1 - (1 - self.active_fraction) ** num_rows
        return self.dense_s + active * self.experts_s + num_rows * self.row_s


class Speculator:
    def __init__(self, costs: StepCosts, max_draft_tokens: int, max_rows: int) -> None:
        self._max_draft_tokens, self._max_rows = max_draft_tokens, max_rows
        self._costs = costs
        self._seconds = [costs.seconds(num_rows) for num_rows in range(max_rows + 1)]

    def propose(self, running: list[Sequence]) -> Drafts:
        """Maximise the geometric mean of the sequences' speed-ups, or return no drafts.

        A draft slows every other sequence in its step. Under this mean, one sequence's gain buys
        less and less of that, so drafts shrink as the batch fills. While a token is in flight, the
        result is what would be drafted if the guess for that token turned out right.
        """
        num_rows = len(running)
        if num_rows >= self._max_rows:
            return {}
        guesses, offers = {}, []
        for index, seq in enumerate(running):
            if guess := self._guess(seq):
                guesses[index], chances = guess
                offers.append(_offers(index, islice(chances, len(guesses[index]))))
        best_first = list(islice(heapq.merge(*offers, reverse=True), self._max_rows - num_rows))
        total, best, num_taken = 0.0, 0.0, 0
        # A plain step reads and writes each state. Drafts read it once more, to update it later.
        states_s = num_rows * self._costs.state_s
        shared_s = 2 * states_s + sum(seq.length for seq in running) * self._costs.context_s
        plain_s = self._seconds[num_rows] + shared_s
        extra_s = shared_s + states_s + self._costs.idle_s
        for count, (gain, index) in enumerate(best_first, 1):
            total += gain
            extra_s += running[index].length * self._costs.attention_s
            slowdown = math.log(_MARGIN * (self._seconds[num_rows + count] + extra_s) / plain_s)
            if total - num_rows * slowdown > best:
                best, num_taken = total - num_rows * slowdown, count
        lengths = Counter(index for _, index in best_first[:num_taken])
        return {running[index]: tuple(guesses[index][:length]) for index, length in lengths.items()}

    def _guess(self, seq: Sequence) -> tuple[list[int], Iterator[float]] | None:
        limit = min(self._max_draft_tokens, seq.request.max_tokens - seq.num_sampled - 1)
        if seq.drafter is None or limit < 1 or seq.num_to_prefill:
            return None
        if not (guess := seq.drafter.guess(seq.length - len(seq.tokens), limit)):
            return None
        tokens, chances = guess  # Nothing follows a stop id, so it is never an input.
        return list(takewhile(lambda token: token not in seq.request.stop_ids, tokens)), chances


def _offers(index: int, chances: Iterator[float]) -> Iterator[tuple[float, int]]:
    """What each further draft adds to the logarithm of a sequence's expected tokens. It falls."""
    expected = 1.0
    for chance in chances:
        if chance < _MIN_CHANCE:
            return
        yield math.log1p(chance / expected), index
        expected += chance
