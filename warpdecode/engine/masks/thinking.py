"""Counts each request's reasoning tokens, and forces the closing token once its budget is spent."""

from collections.abc import Callable

from warpdecode.engine.masks.matcher import allows, mask_bytes
from warpdecode.engine.plan import Chunk, Reasoning, Sequence


class ThinkingBudgets:
    def __init__(self, is_blank: Callable[[int], bool], vocab_size: int) -> None:
        self._is_blank, self._vocab_size = is_blank, vocab_size

    def advance(self, seq: Sequence, tokens: list[int]) -> None:
        for token in tokens:
            seq.reasoning = seq.reasoning and self._after(seq.reasoning, token)

    def is_near(self, chunk: Chunk) -> bool:
        """Whether a row may be forced. It needs no token that is still being sampled."""
        reasoning, most = chunk.seq.reasoning, chunk.samples.stop + chunk.seq.num_unsure
        return reasoning is not None and most > reasoning.budget.max_tokens

    def forced(self, chunk: Chunk, masks: list[bytearray]) -> dict[int, bytearray]:
        """The mask of the row, if any, that must close the reasoning. Earlier steps are committed.

        It never samples what the grammar's `masks` or `min_tokens` ban, and waits for them instead.
        """
        request, reasoning = chunk.seq.request, chunk.seq.reasoning
        forced = {}
        for row, index in enumerate(chunk.samples):
            if row and reasoning:
                reasoning = self._after(reasoning, chunk.drafts[row - 1])
            if not reasoning or not reasoning.is_open:
                continue
            close = reasoning.budget.close_id
            is_banned = row < len(masks) and not allows(masks[row], close)
            is_banned |= index < request.min_tokens and close in request.stop_ids
            if reasoning.num_tokens >= reasoning.budget.max_tokens and not is_banned:
                forced[row] = bytearray(mask_bytes(self._vocab_size))
                forced[row][close // 8] = 1 << close % 8
        return forced

    def _after(self, reasoning: Reasoning, token: int) -> Reasoning | None:
        """None once the reasoning has closed, or can no longer open."""
        budget, is_open, num_tokens = reasoning
        if is_open:
            return None if token == budget.close_id else Reasoning(budget, True, num_tokens + 1)
        if token == budget.open_id:
            return Reasoning(budget, is_open=True)
        return reasoning if self._is_blank(token) else None
