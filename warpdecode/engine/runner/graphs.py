"""CUDA graphs of the decode step's layers, one for each padded count of rows."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor


def padded_sizes(max_rows: int) -> list[int]:
    """Padding stays within a power of two, so a graph runs the kernels of the unpadded step."""
    sizes = {*range(1, 9), *range(10, 17, 2), *range(24, 129, 8), *range(160, max_rows, 32)}
    return sorted({size for size in sizes if size < max_rows} | {max_rows})


def padded_draft_sizes(max_rows: int) -> list[int]:
    """Powers of two alone, since each capture lengthens start-up. A draft makes two rows."""
    sizes = {min(2 << n, max_rows) for n in range(max_rows.bit_length())}
    return sorted(size for size in sizes if size > 1)


class DecodeGraphs:
    """`decode(n, has_drafts)` must read its n rows from buffers that never move.

    It returns the residual stream, which is small enough for each graph to keep its own. The head
    runs outside the graphs: it sees no padding, and its logits need no copy.
    """

    def __init__(
        self, decode: Callable[[int, bool], Tensor], max_rows: int, max_rows_with_drafts: int
    ) -> None:
        plain, drafted = padded_sizes(max_rows), padded_draft_sizes(max_rows_with_drafts)
        self._sizes = {False: plain, True: drafted}
        shapes = [(size, drafts) for drafts, sizes in self._sizes.items() for size in sizes]
        # The smaller ones reuse the largest's memory.
        self._replays = capture(decode, sorted(shapes, reverse=True))

    def size_for(self, num_rows: int, has_drafts: bool) -> int:
        sizes = self._sizes[has_drafts]
        return sizes[bisect_left(sizes, num_rows)]

    def replay(self, size: int, has_drafts: bool) -> Tensor:
        """Return the residual stream, which the next replay of any graph may overwrite."""
        graph, x = self._replays[size, has_drafts]
        graph.replay()
        return x


def capture(
    decode: Callable[[int, bool], Tensor], shapes: list[tuple[int, bool]]
) -> dict[tuple[int, bool], tuple[torch.cuda.CUDAGraph, Tensor]]:
    replays = {}
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for shape in shapes:
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread polls events, which the global mode would forbid.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            replays[shape] = graph, decode(*shape)
            graph.capture_end()
    torch.cuda.synchronize()
    return replays
