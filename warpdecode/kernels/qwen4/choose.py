"""The indexer's top-k. A row's K best groups all lie in its K best blocks, which come first.

Each of the two searches then fits one program's registers, up to `MAX_SPARSE_CONTEXT`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.ops import Batch
from warpdecode.kernels.qwen4.index import BLOCK, VARYING, location_of, places, score
from warpdecode.kernels.qwen4.reference import GROUP, MAX_SPARSE_CONTEXT, Notes
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv

_MOST_BLOCKS = tl.constexpr(MAX_SPARSE_CONTEXT // GROUP // BLOCK.value)
_MOST_SCORES = 2**26  # At a time, which bounds their memory.
_ALIGNMENT = 1024  # Of a row of scores, so that no tile of them needs a mask.


@triton.jit
def _store_best(out, values, keys, K: tl.constexpr):
    """Store in order the values of the K largest keys. It finds the K-th key bit by bit."""
    least, count, bit = 0, 0, 1 << 30
    while (bit > 0) & (count != K):
        count = tl.sum((keys >= least | bit).to(tl.int32))
        least, bit = least | bit if count >= K else least, bit >> 1
    counts = tl.where(keys > least, 1, tl.where(keys == least, 1 << 16, 0))
    room, before = K - (tl.sum(counts) & 0xFFFF), tl.cumsum(counts) - counts
    is_chosen = (keys > least) | ((keys == least) & (before >> 16 < room))
    tl.store(out + (before & 0xFFFF) + tl.minimum(before >> 16, room), values, is_chosen)
    tl.debug_barrier()


@triton.jit
def _store_best_blocks(out, peaks, num_blocks, K: tl.constexpr, MOST: tl.constexpr):
    block = tl.arange(0, MOST)
    _store_best(out, block, tl.load(peaks + block, block < num_blocks, -1), K)


@triton.jit(do_not_specialize=[*VARYING, "first"])
def _choose_kernel(
    pages, positions, slots, table_width, capacity, scores, peaks, width, table, ends, owners,
    first, K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program t writes table[t], of [T, K + 1], the last position in it, and its slot."""
    release(PDL)
    t, k = tl.program_id(0), tl.arange(0, K)
    position, row, own = tl.load(positions + t), tl.load(slots + t) * table_width, t * (K + 1)
    num_groups, groups = (position + 1) // 4, k
    last = location_of(pages, row, position, True) // 4
    wait(PDL)
    if num_groups > K:
        num_blocks, blocks, own_peaks = tl.cdiv(num_groups, BLOCK), k, peaks + t * width // BLOCK
        if num_blocks > K:
            if num_blocks > _MOST_BLOCKS // 4:
                _store_best_blocks(table + own, own_peaks, num_blocks, K, _MOST_BLOCKS)
            else:
                _store_best_blocks(table + own, own_peaks, num_blocks, K, _MOST_BLOCKS // 4)
            blocks = tl.load(table + own + k)
        g = (blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]).reshape(K * BLOCK)
        _store_best(table + own, g, tl.load(scores + t * width + g, g < num_groups, -1), K)
        groups = tl.load(table + own + k)
        tl.debug_barrier()
    tl.store(table + own + k, location_of(pages, row, tl.minimum(4 * groups, position), True) // 4)
    tl.store(table + own + K, last)
    tl.store(ends + t, position - 4 * tl.maximum(num_groups - K, 0))
    tl.store(owners + t, first + t)


def choose(launch: Launcher, q: Tensor, budget: int, notes: Notes, batch: Batch) -> Batch:
    """A decode's graph must serve any context."""
    T, longest = len(q), batch.page_table.shape[1] * batch.page_size
    context = max((positions.stop for positions in batch.prefills), default=longest)
    width = cdiv(context, GROUP * _ALIGNMENT) * _ALIGNMENT
    size = min(bucket(_MOST_SCORES // width + 1) // 2, T)
    shapes = (size, width), (size, width // BLOCK.value), (T, budget + 1), (T,), (T,)
    scores, peaks, table, ends, slots = (q.new_empty(shape, dtype=torch.int32) for shape in shapes)
    for rows in (slice(start, start + size) for start in range(0, T, size)):
        part, own = batch.rows(rows), q[rows]
        score(launch, own, budget, notes, part, scores, peaks)
        launch(
            _choose_kernel, (len(own),), Tile(warps=16, early=True),
            *places(notes, part), scores, peaks, width, table[rows], ends[rows], slots[rows],
            rows.start, K=budget,
        )  # fmt: skip
    return Batch(ends, slots, table, GROUP, batch.num_live)
