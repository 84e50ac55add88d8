"""The device's side of recurrent states: their table, their copies, and updates after drafts."""

from dataclasses import replace

import torch
from torch import Tensor

from warpdecode.engine.plan import PADDING_PAGE, PAGE_SIZE, StateMoves
from warpdecode.engine.runner.inputs import upload, write
from warpdecode.kernels.ops import Batch, pages_of
from warpdecode.model.transformer import StateUpdate, Transformer


class States:
    def __init__(self, model: Transformer, num_slots: int, max_rows_with_drafts: int) -> None:
        self._device = device = model.rotary.device
        shape = (num_slots, model.num_state_pages(PAGE_SIZE))
        self.table = torch.full(shape, PADDING_PAGE, dtype=torch.int32, device=device)
        self._accepted = torch.zeros(max_rows_with_drafts, dtype=torch.int32, device=device)
        self._deferred: list[tuple[list[StateUpdate], Batch]] = []  # By the last drafts.

    def move(self, moves: StateMoves, cache: Tensor) -> None:
        """Copy one state at a time, in order, which bounds the memory and lets copies overlap."""
        for slot, pages in moves.assigned:
            write(self.table[slot], pages)
        for copy in moves.copies:
            source, target = upload(copy, torch.int64, self._device)
            pieces = pages_of(cache, PAGE_SIZE).view(torch.int64)
            pieces.index_copy_(1, target, pieces.index_select(1, source))

    def saving(self, batch: Batch, saves: list[tuple[int, list[int]]]) -> Batch:
        """The snapshots that a prefill writes get rows after the slots', in a copy of the table."""
        snapshots = tuple((row, len(self.table) + i) for i, (row, _) in enumerate(saves))
        saved = upload([pages for _, pages in saves], torch.int32, self._device)
        return replace(batch, state_table=torch.cat([self.table, saved]), snapshots=snapshots)

    def defer(self, batch: Batch) -> list[StateUpdate]:
        """Return the list in which a decode with drafts leaves its work for `update`."""
        self._deferred.append(([], replace(batch, accepted=self._accepted[: len(batch.slots)])))
        return self._deferred[-1][0]

    def accept(self, depths: Tensor, lead: Tensor) -> None:
        """Say which rows `update` is to take. This op also makes it wait for the step's end."""
        assert len(depths) <= len(self._accepted)  # A larger `out` would leave the graphs behind.
        torch.le(depths, lead, out=self._accepted[: len(depths)])

    def update(self) -> None:
        updates, batch = self._deferred.pop()
        for update in updates:
            update(batch)
