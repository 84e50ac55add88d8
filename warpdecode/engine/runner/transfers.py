"""Copies pages between the KV cache and host memory, on threads and a stream of their own.

A row of host memory holds one page of every layer and head. The rows are not pinned, since CUDA
launches nothing while it pins, and that is far slower than copying. Small pinned pieces carry them.
"""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import torch
from torch import Tensor

from warpdecode.engine.plan import PAGE_SIZE, Transfer
from warpdecode.engine.runner.inputs import download, upload
from warpdecode.kernels.ops import pages_of

_PIECE_BYTES = 16 << 20  # A step's own small copies may have to wait for a piece's.
_NUM_THREADS = 8  # One core copies more slowly than PCIe does.
STAGING_BYTES = _NUM_THREADS * _PIECE_BYTES


class Transfers:
    """Each starts once the steps and the transfers that were queued before it have ended."""

    def __init__(self, cache: Tensor, num_rows: int) -> None:
        self._pages = pages_of(cache, PAGE_SIZE).view(torch.int64).transpose(0, 1)
        self._rows = np.empty((num_rows, *self._pages.shape[1:]), np.int64)  # Free until written.
        self._upload = partial(upload, dtype=torch.int64, device=cache.device)
        self._stream = torch.cuda.Stream(cache.device) if cache.is_cuda else None
        self._runner = ThreadPoolExecutor(1, "transfer")
        # A thread takes the stream for good: going back would give this rank a context on GPU 0.
        use_stream = partial(torch.cuda.set_stream, self._stream) if self._stream else None
        self._copiers = ThreadPoolExecutor(_NUM_THREADS, "copy", use_stream)
        self._last: Future[None] | None = None
        if self._stream and num_rows:  # Pin the pieces now. Torch keeps them once they are free.
            [torch.empty(_PIECE_BYTES // 4, pin_memory=True) for _ in range(_NUM_THREADS)]

    def start(self, transfer: Transfer) -> None:
        if transfer.stores or transfer.loads:
            self.has_ended(None)
            if self._stream:
                self._stream.wait_stream(torch.cuda.current_stream())
            self._last = self._runner.submit(self._run, transfer)
        if transfer.is_awaited:
            self.has_ended(None)

    def has_ended(self, timeout_s: float | None) -> bool:
        """Wait for the last transfer, and raise its error if it has one."""
        if self._last and wait([self._last], timeout_s).done:
            self._last = self._last.result()
        return self._last is None

    def _run(self, transfer: Transfer) -> None:
        """The loads come last, since they may overwrite pages that are being stored."""
        size = max(_PIECE_BYTES // self._pages[0].nbytes, 1)
        for copy, page_of in ((self._store, transfer.stores), (self._load, transfer.loads)):
            rows = sorted(page_of)
            pieces = [rows[start : start + size] for start in range(0, len(rows), size)]
            pages = [[page_of[row] for row in piece] for piece in pieces]
            list(self._copiers.map(copy, pieces, pages))

    def _store(self, rows: list[int], pages: list[int]) -> None:
        piece = download(self._pages.index_select(0, self._upload(pages)))
        self._synchronize()
        self._rows[rows] = piece.numpy()

    def _load(self, rows: list[int], pages: list[int]) -> None:
        shape, device = (len(rows), *self._rows.shape[1:]), self._pages.device
        piece = torch.empty(shape, dtype=torch.int64, pin_memory=self._pages.is_cuda)
        self._rows.take(rows, 0, piece.numpy(), "clip")  # The default mode would copy twice.
        self._pages.index_copy_(0, self._upload(pages), piece.to(device, non_blocking=True))
        self._synchronize()

    def _synchronize(self) -> None:
        if self._stream:
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
