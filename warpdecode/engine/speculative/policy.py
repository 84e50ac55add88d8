"""Decides which guesses are worth verifying in the next step."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile

from warpdecode.engine.plan import Drafts, Sequence, StepPlan
from warpdecode.engine.speculative.costs import StepCosts
from warpdecode.engine.speculative.ngram import Drafter

_MARGIN = 1.05  # Odds and costs are estimates, so drafts must promise this much of a gain.
_MIN_CHANCE = 0.02
INDEXED_PER_STEP = 2**16  # Tokens, or about 6 ms. A longer sequence has a step to itself.


class Speculator:
    def __init__(self, costs: StepCosts, max_draft_tokens: int, max_rows: int) -> None:
        self._max_draft_tokens, self._max_rows = max_draft_tokens, max_rows
        seconds = [costs.seconds(num_rows) for num_rows in range(max_rows + 1)]
        self._log_plain = [math.log(s) for s in seconds]
        self._log_drafted = [math.log(_MARGIN * (s + costs.idle_s)) for s in seconds]
        self._unindexed: dict[Sequence, Drafter] = {}

    def prepare(self, plan: StepPlan) -> None:
        """Index the prompts that launched steps have finished, while the device works."""
        for chunk in plan.chunks:
            if chunk.sample == 0 and (seq := chunk.seq).drafter is None:
                seq.drafter = self._unindexed[seq] = Drafter(seq.tokens, seq.request.prediction)
        if self._unindexed:
            self._index_some()

    def _index_some(self) -> None:
        """Shortest first, and few at a time: all the choices of a request may start in one step."""
        self._unindexed = {seq: d for seq, d in self._unindexed.items() if not seq.ended}
        num_indexed = 0
        for seq, drafter in sorted(self._unindexed.items(), key=lambda item: item[1].num_to_index):
            if num_indexed and num_indexed + drafter.num_to_index > INDEXED_PER_STEP:
                return
            self._unindexed.pop(seq).index()
            num_indexed += drafter.num_to_index

    def propose(self, running: list[Sequence]) -> Drafts:
        """Maximise the geometric mean of the sequences' speed-ups, or return no drafts.

        A draft slows every other sequence in its step. Under this mean, one sequence's gain buys
        less and less of that, so drafts shrink as the batch fills. While a token is in flight, the
        result is what would be drafted if the guess for that token turned out right.
        """
        num_rows = len(running)
        if num_rows >= self._max_rows or any(seq.num_to_prefill for seq in running):
            return {}
        guesses, offers = {}, []
        for index, seq in enumerate(running):
            if guess := self._guess(seq):
                guesses[index], chances = guess
                offers.append(_offers(index, islice(chances, len(guesses[index]))))
        best_first = list(islice(heapq.merge(*offers, reverse=True), self._max_rows - num_rows))
        total, best, num_taken = 0.0, 0.0, 0
        for count, (gain, _) in enumerate(best_first, 1):
            total += gain
            slowdown = self._log_drafted[num_rows + count] - self._log_plain[num_rows]
            if total - num_rows * slowdown > best:
                best, num_taken = total - num_rows * slowdown, count
        lengths = Counter(index for _, index in best_first[:num_taken])
        return {running[index]: tuple(guesses[index][:length]) for index, length in lengths.items()}

    def _guess(self, seq: Sequence) -> tuple[list[int], Iterator[float]] | None:
        limit = min(self._max_draft_tokens, seq.request.max_tokens - seq.num_sampled - 1)
        if seq.drafter is None or limit < 1:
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
