"""Copies pages between the KV cache and host memory, on a thread and a stream of their own.

A row of host memory holds one page of every layer and head, so adjacent rows move in one copy.
"""

from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import groupby

import torch
from torch import Tensor

from warpdecode.engine.plan import PAGE_SIZE, Transfer
from warpdecode.engine.runner.inputs import upload

# Host memory comes in slabs, and a copy passes through one on the device. Torch rounds pinned
# memory up to a power of two, and a step's own small copies may have to wait for a slab's.
SLAB_BYTES = 32 << 20
_SLABS_AHEAD = 64  # Pinning is far slower than copying, so it starts before the rows are needed.
_QUEUED_RUNS = 64  # CUDA's queue of launches is bounded, and the steps need it too.


def rows_per_slab(page_bytes: int) -> int:
    return max(SLAB_BYTES // page_bytes, 1)


class Transfers:
    """Each starts once the steps and the transfers that were queued before it have ended."""

    def __init__(self, cache: Tensor, num_rows: int) -> None:
        planes = cache.flatten(0, 1).unflatten(1, (-1, PAGE_SIZE)).flatten(2).view(torch.int64)
        self._pages, self._num_rows = planes.transpose(0, 1), num_rows
        self._slab_rows = rows_per_slab(self._pages[0].nbytes)
        self._staging = planes.new_empty(min(self._slab_rows, num_rows), *self._pages.shape[1:])
        self._stream = torch.cuda.Stream(cache.device) if cache.is_cuda else None
        self._copier, self._pinner = ThreadPoolExecutor(1, "copy"), ThreadPoolExecutor(1, "pin")
        self._slabs: list[Future[Tensor]] = []
        self._last: Future[None] | None = None

    def start(self, transfer: Transfer) -> None:
        if transfer.stores or transfer.loads:
            self.has_ended(None)
            if self._stream:
                self._stream.wait_stream(torch.cuda.current_stream())
            self._last = self._copier.submit(self._run, transfer)
        if transfer.is_awaited:
            self.has_ended(None)

    def has_ended(self, timeout_s: float | None) -> bool:
        """Wait for the last transfer, and raise its error if it has one."""
        if self._last and wait([self._last], timeout_s).done:
            self._last = self._last.result()
        return self._last is None

    def _run(self, transfer: Transfer) -> None:
        if self._stream:  # For good: going back would give this rank a context on GPU 0.
            torch.cuda.set_stream(self._stream)
        for rows, pages in self._runs(transfer.stores):
            staged = torch.index_select(self._pages, 0, pages, out=self._staging[: len(rows)])
            rows.copy_(staged, non_blocking=True)
        for rows, pages in self._runs(transfer.loads):
            staged = self._staging[: len(rows)].copy_(rows, non_blocking=True)
            self._pages.index_copy_(0, pages, staged)
        self._synchronize()

    def _runs(self, page_of: dict[int, int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield adjacent rows of one slab, and their pages."""
        rows, start = sorted(page_of), 0
        pages = upload([page_of[row] for row in rows], torch.int64, self._pages.device)
        runs = groupby((row // self._slab_rows, row - index) for index, row in enumerate(rows))
        for count, ((slab, _), run) in enumerate(runs, 1):
            first, length = rows[start] % self._slab_rows, len(list(run))
            yield self._slab(slab)[first : first + length], pages[start : start + length]
            start += length
            if count % _QUEUED_RUNS == 0:
                self._synchronize()

    def _slab(self, index: int) -> Tensor:
        firsts = range(0, self._num_rows, self._slab_rows)
        for first in firsts[len(self._slabs) : index + _SLABS_AHEAD]:
            shape, pins = self._staging[: self._num_rows - first].shape, self._staging.is_cuda
            slab = self._pinner.submit(torch.empty, shape, dtype=torch.int64, pin_memory=pins)
            self._slabs.append(slab)
        return self._slabs[index].result()

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
