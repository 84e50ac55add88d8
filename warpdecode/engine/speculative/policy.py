"""Decides whose guesses are worth verifying, and how many, from their odds and a step's cost.

Guesses come from a lookup or a prediction on the host, or from the model's head on the device.
The cost is a formula and not a clock, so that the same requests always make the same steps.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from warpdecode.engine.plan import FROM_HEAD, PAGE_SIZE, ChunkResult, Drafts, Sequence, StepPlan
from warpdecode.engine.speculative.acceptance import MAX_HEAD_DRAFTS, PUBLISHED_RATE, Acceptance
from warpdecode.kernels.qwen4.reference import GROUP
from warpdecode.model.transformer import Transformer

_MARGIN = 1.05  # Odds and costs are estimates, so drafts must promise this much of a gain.
_MIN_CHANCE = 0.02
_COMPARED_DRAFTS = 4  # A sequence takes the source that promises more from this many.
_HEAD_LAYERS = 6.3  # The overhead of a pass of the head, with its share of the cycle's, in layers.

Guess = tuple[list[int], list[float]]  # Tokens, and the chance that all up to each are right.


class Speeds(NamedTuple):
    """A device's speeds. Only their ratios matter, and those differ little between cards."""

    bytes_per_s: float
    flops_per_s: float
    layer_s: float  # What a layer takes besides its bytes and its arithmetic.
    idle_s: float  # How long the device idles when a step is planned only after the last has ended.


# An H100, and one core of a server's CPU.
SPEEDS = {"cuda": Speeds(3.2e12, 6e14, 12e-6, 300e-6), "cpu": Speeds(1e10, 5e10, 1e-3, 0.0)}


class StepCosts:
    """The time of a decode step. A context's costs are for each of its tokens."""

    def __init__(self, model: Transformer, speeds: Speeds) -> None:
        config, (dense, experts) = model.config, model.weights.matrices()
        dense_bytes, expert_bytes = sum(w.nbytes for w in dense), sum(w.nbytes for w in experts)
        dense_size, expert_size = (sum(math.prod(w.shape) for w in ws) for ws in (dense, experts))
        self.active_fraction = config.top_k / config.num_experts  # For one row.
        self.dense_s = dense_bytes / speeds.bytes_per_s + config.num_layers * speeds.layer_s
        self.experts_s = expert_bytes / speeds.bytes_per_s  # For reading every expert.
        self.row_s = 2 * (dense_size + self.active_fraction * expert_size) / speeds.flops_per_s
        self.idle_s = speeds.idle_s

        page = model.new_cache(PAGE_SIZE)
        num_layers = len(page) - bool(model.weights.draft)
        query_size = len(model.rank.shard(config.num_heads)) * config.head_dim
        # For reading or writing one sequence's recurrent state.
        self.state_s = model.num_state_pages(PAGE_SIZE) * page.nbytes / speeds.bytes_per_s
        self.head_context_s = page[0].nbytes / PAGE_SIZE / speeds.bytes_per_s  # One layer's KV.
        self.context_s = num_layers * self.head_context_s  # Once for all of a sequence's rows.
        self.attention_s = 4 * num_layers * query_size / speeds.flops_per_s  # For each further row.
        if sparse := config.streams:  # Each row reads the KV that it chose, and the groups' keys.
            self.row_s += GROUP * sparse.budget * self.context_s
            self.head_context_s = 2 * sparse.index_dim / GROUP / speeds.bytes_per_s
            self.context_s, self.attention_s = num_layers * self.head_context_s, 0.0

        self.head_s: float | None = None  # For one pass of the draft head, if there is one.
        if head := model.weights.draft:
            own_dense, own_experts = (sum(w.nbytes for w in ws) for ws in head.matrices())
            num_bytes = own_dense + self.active_fraction * own_experts
            self.head_s = num_bytes / speeds.bytes_per_s + _HEAD_LAYERS * speeds.layer_s

    def seconds(self, num_rows: int) -> float:
        """With no context, and under uniform routing, which activates the most experts."""
        active = 1 - (1 - self.active_fraction) ** num_rows
        return self.dense_s + active * self.experts_s + num_rows * self.row_s


class Speculator:
    def __init__(self, costs: StepCosts, max_draft_tokens: int, max_rows: int) -> None:
        self._max_draft_tokens, self._max_rows = max_draft_tokens, max_rows
        self._costs, self._acceptance = costs, Acceptance()  # Where each sequence's own starts.
        self._seconds = [costs.seconds(num_rows) for num_rows in range(max_rows + 1)]

    def propose(self, running: list[Sequence]) -> Drafts:
        """Maximise the geometric mean of the sequences' speed-ups, or return no drafts.

        A draft slows every other sequence in its step. Under this mean, one sequence's gain buys
        less and less of that, so drafts shrink as the batch fills. While a token is in flight, the
        host's guesses are what it would draft if its guess for that token turned out right.
        """
        num_rows = len(running)
        if num_rows >= self._max_rows:
            return {}
        guesses, offers = {}, []
        for index, seq in enumerate(running):
            if guess := self._guess(seq):
                guesses[index], chances = guess
                offers.append(_offers(index, chances))
        best_first = list(islice(heapq.merge(*offers, reverse=True), self._max_rows - num_rows))
        total, best, num_taken = 0.0, 0.0, 0
        # A plain step reads and writes each state. Drafts read it once more, to update it later.
        states_s = num_rows * self._costs.state_s
        shared_s = 2 * states_s + sum(seq.length for seq in running) * self._costs.context_s
        plain_s = self._seconds[num_rows] + shared_s
        extra_s, depths, deepest, idle_s = shared_s + states_s, Counter[int](), 0, 0.0
        for count, (gain, index) in enumerate(best_first, 1):
            total += gain
            depths[index] += 1
            if guesses[index][0] == FROM_HEAD:
                deepest = max(deepest, depths[index])
                extra_s += running[index].length * self._costs.head_context_s
            else:
                idle_s = self._costs.idle_s
            extra_s += running[index].length * self._costs.attention_s
            step_s = self._seconds[num_rows + count] + extra_s + idle_s
            step_s += deepest * (self._costs.head_s or 0)
            if (worth := total - num_rows * math.log(_MARGIN * step_s / plain_s)) > best:
                best, num_taken = worth, count
        lengths = Counter(index for _, index in best_first[:num_taken])
        return {running[index]: tuple(guesses[index][:length]) for index, length in lengths.items()}

    def record(self, plan: StepPlan, results: list[ChunkResult]) -> None:
        """Learn from a finished step how good the head is."""
        all_right = all_wrong = 0
        for chunk, result in zip(plan.chunks, results, strict=True):
            num_right = num_wrong = 0
            if chunk.has_head_drafts and result.tokens:
                num_right = len(result.tokens) - 1
                num_wrong = int(num_right < len(chunk.drafts))
            chunk.seq.acceptance.record(num_right, num_wrong)
            all_right, all_wrong = all_right + num_right, all_wrong + num_wrong
        self._acceptance.record(all_right, all_wrong)

    def _guess(self, seq: Sequence) -> Guess | None:
        room = seq.request.max_tokens - seq.num_sampled - seq.num_unsure - 1
        limit = min(self._max_draft_tokens, room)
        if seq.drafter is None or limit < 1 or seq.num_to_prefill:
            return None
        guesses: list[Guess] = []
        if found := seq.drafter.guess(seq.length - len(seq.tokens), limit):
            # Nothing follows a stop id, so it is no use as an input.
            tokens = list(takewhile(lambda token: token not in seq.request.stop_ids, found[0]))
            guesses.append((tokens, _likely(found[1], len(tokens))))
        if self._costs.head_s is not None:
            rate = seq.acceptance.rate(self._acceptance.rate(PUBLISHED_RATE))
            chances = (rate**depth for depth in range(1, MAX_HEAD_DRAFTS + 1))
            guesses.append(([FROM_HEAD] * limit, _likely(chances, limit)))
        return max(guesses, key=lambda guess: sum(guess[1][:_COMPARED_DRAFTS]), default=None)


def _likely(chances: Iterator[float], limit: int) -> list[float]:
    return list(takewhile(lambda chance: chance >= _MIN_CHANCE, islice(chances, limit)))


def _offers(index: int, chances: list[float]) -> Iterator[tuple[float, int]]:
    """What each further draft adds to the logarithm of a sequence's expected tokens. It falls."""
    expected = 1.0
    for chance in chances:
        yield math.log1p(chance / expected), index
        expected += chance
