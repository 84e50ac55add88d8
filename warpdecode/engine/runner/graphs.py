"""CUDA graphs, and the sizes to which a decode step pads its rows for them."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Key = tuple[int, int | str]  # A size, and which of its graphs: a layer's, say, or one for drafts.
Work = dict[Key, Callable[[], Tensor | None]]


def padded_sizes(max_rows: int) -> list[int]:
    """Padding stays within a power of two, so a graph runs the kernels of the unpadded step."""
    sizes = {*range(1, 9), *range(10, 17, 2), *range(24, 129, 8), *range(160, max_rows, 32)}
    return sorted({size for size in sizes if size < max_rows} | {max_rows})


def doubling_sizes(largest: int) -> list[int]:
    """One size in each power of two, which is all that the kernels' tiles depend on."""
    return [min(1 << n, largest) for n in range(max(largest - 1, 0).bit_length() + 1)]


def padded_draft_sizes(max_rows: int) -> list[int]:
    """Powers of two alone, since each capture lengthens start-up. A draft makes two rows."""
    return doubling_sizes(max_rows)[1:]


def size_for(sizes: list[int], num_rows: int) -> int:
    return sizes[bisect_left(sizes, num_rows)]


class Graphs:
    """The work must read fixed buffers. Put the largest first, so the rest reuse its memory."""

    def __init__(self, work: Work) -> None:
        self._replays, self.sizes = capture(work), defaultdict[int | str, list[int]](list)
        for size, kind in work:
            insort(self.sizes[kind], size)

    def replay(self, num_rows: int, kind: int | str) -> Any:
        """Return what the work returned. They all share memory, so the next may overwrite that."""
        graph, result = self._replays[size_for(self.sizes[kind], num_rows), kind]
        graph.replay()
        return result


def capture(work: Work) -> dict[Key, tuple[torch.cuda.CUDAGraph, Tensor | None]]:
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
