"""Counts each request's reasoning tokens, and forces the closing token once its budget is spent."""

from collections.abc import Callable
from typing import NamedTuple

from warpdecode.engine.masks.matcher import allows, mask_bytes
from warpdecode.engine.plan import Chunk
from warpdecode.protocol import Request, ThinkingBudget, TokenDelta


class _Reasoning(NamedTuple):
    """Reasoning that is open, or that may still open."""

    budget: ThinkingBudget
    is_open: bool
    num_tokens: int = 0


class ThinkingBudgets:
    def __init__(self, is_blank: Callable[[int], bool], vocab_size: int) -> None:
        self._is_blank, self._vocab_size = is_blank, vocab_size
        self._unfinished: dict[str, _Reasoning] = {}

    def add(self, request: Request) -> None:
        if budget := request.thinking_budget:
            self._unfinished[request.id] = _Reasoning(budget, is_open=budget.open_id is None)

    def remove(self, request_id: str) -> None:
        self._unfinished.pop(request_id, None)

    def advance(self, deltas: list[TokenDelta]) -> None:
        for delta in deltas:
            reasoning = self._unfinished.pop(delta.id, None)
            for token in delta.token_ids:
                reasoning = reasoning and self._after(reasoning, token)
            if reasoning and not delta.is_final:
                self._unfinished[delta.id] = reasoning

    def is_near(self, chunk: Chunk) -> bool:
        """Whether a row may be forced. It needs no token that is still being sampled."""
        reasoning = self._unfinished.get(chunk.seq.request.id)
        most = chunk.samples.stop + chunk.seq.num_unsure
        return reasoning is not None and most > reasoning.budget.max_tokens

    def forced(self, chunk: Chunk, masks: list[bytearray]) -> dict[int, bytearray]:
        """The mask of the row, if any, that must close the reasoning. Earlier steps are committed.

        It never samples what the grammar's `masks` or `min_tokens` ban, and waits for them instead.
        """
        request = chunk.seq.request
        reasoning = self._unfinished.get(request.id)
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

    def _after(self, reasoning: _Reasoning, token: int) -> _Reasoning | None:
        """None once the reasoning has closed, or can no longer open."""
        budget, is_open, num_tokens = reasoning
        if is_open:
            return None if token == budget.close_id else _Reasoning(budget, True, num_tokens + 1)
        if token == budget.open_id:
            return _Reasoning(budget, is_open=True)
        return reasoning if self._is_blank(token) else None
