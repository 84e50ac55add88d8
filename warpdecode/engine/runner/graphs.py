"""CUDA graphs of the decode step's layers, one for each padded count of rows."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_UPDATE = "update"
Key = tuple[int, int | str]  # A size, and which of its graphs.
Work = dict[Key, Callable[[], Tensor | None]]
Replays = dict[Key, tuple[torch.cuda.CUDAGraph, Tensor | None]]


def padded_sizes(max_rows: int) -> list[int]:
    """Padding stays within a power of two, so a graph runs the kernels of the unpadded step."""
    sizes = {*range(1, 9), *range(10, 17, 2), *range(24, 129, 8), *range(160, max_rows, 32)}
    return sorted({size for size in sizes if size < max_rows} | {max_rows})


def padded_draft_sizes(max_rows: int) -> list[int]:
    """Powers of two alone, since each capture lengthens start-up. A draft makes two rows."""
    sizes = {min(2 << n, max_rows) for n in range(max_rows.bit_length())}
    return sorted(size for size in sizes if size > 1)


def size_for(sizes: list[int], num_rows: int) -> int:
    return sizes[bisect_left(sizes, num_rows)]


class DecodeGraphs:
    """`decode(n, has_drafts)` must read its n rows from buffers that never move.

    It returns the residual stream, which is small enough for each graph to keep its own. The head
    runs outside the graphs: it sees no padding, and its logits need no copy.

    `update()` brings recurrent states up to date after drafts, from tensors that their `decode`
    left in the graphs' shared memory. So no other graph may run between the two.
    """

    def __init__(
        self,
        decode: Callable[[int, bool], Tensor],
        update: Callable[[], None] | None,
        max_rows: int,
        max_rows_with_drafts: int,
    ) -> None:
        plain, drafted = padded_sizes(max_rows), padded_draft_sizes(max_rows_with_drafts)
        self._sizes = {False: plain, True: drafted}
        shapes = [(size, drafts) for drafts, sizes in self._sizes.items() for size in sizes]
        work: Work = {}
        for size, has_drafts in sorted(shapes, reverse=True):  # The rest reuse the first's memory.
            work[size, has_drafts] = partial(decode, size, has_drafts)
            if has_drafts and update:
                work[size, _UPDATE] = update
        self._replays = capture(work)

    def size_for(self, num_rows: int, has_drafts: bool) -> int:
        return size_for(self._sizes[has_drafts], num_rows)

    def replay(self, size: int, has_drafts: bool) -> Tensor:
        """Return the residual stream, which the next replay of any graph may overwrite."""
        graph, x = self._replays[size, has_drafts]
        graph.replay()
        assert x is not None
        return x

    def replay_update(self, num_rows: int) -> None:
        self._replays[self.size_for(num_rows, has_drafts=True), _UPDATE][0].replay()


def capture(work: Work) -> Replays:
    replays = {}
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for key, run in work.items():
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events, which the global mode would forbid.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            replays[key] = graph, run()
            graph.capture_end()
    torch.cuda.synchronize()
    return replays
