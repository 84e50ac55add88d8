"""One token's attention, in which each of four warps takes a page at a time, with its own softmax.

As in `gemm/mma.py`, a thread loads 16 adjacent bytes, and a head's elements are renumbered to lie
where the MMA instruction expects that thread's operand. So the cache never passes through shared
memory, and the warps meet only at the end. A head must fill 128 bytes or more.
"""

import triton
import triton.language as tl

from warpdecode.kernels.attention.softmax import operand, weigh
from warpdecode.kernels.gemm.loops import dot
from warpdecode.kernels.gemm.mma import after_loads, opaque
from warpdecode.kernels.gemm.upcast import e4m3_fp16, from_words

W = tl.constexpr(4)  # Warps. A tile is a page of 16 positions for each.


@triton.jit
def _tile_start(walk, i):
    """Take a split's tiles from both ends in turn. Past the last, nothing is left to load.

    Rows that share a prefix then find it in L2, while their own endings keep memory busy.
    """
    start, step, count, end = walk
    index = tl.where(i % 2 == 0, i // 2, count - 1 - i // 2)
    return tl.where(i < count, start + index * step, (end + 15) & -16)


@triton.jit
def _locate(context, first, end):
    """Return, for each thread, its warp's page of a tile, and how many positions are left there."""
    index = first // 16 + tl.arange(0, 32 * W)[None, :] // 32
    left = end - index * 16
    return tl.load(context[3] + index, left > 0, 0), left


@triton.jit
def _load(plane, place, D: tl.constexpr, VALUES: tl.constexpr):
    """Return runs of 16 bytes, [loads * threads, 4]. Four threads share a key, or eight a value."""
    page, left = place
    RUNS: tl.constexpr = D * plane.dtype.element_ty.primitive_bitwidth // 128  # In a head.
    i, lane = tl.arange(0, RUNS // 2)[:, None], tl.arange(0, page.numel)[None, :] % 32
    if VALUES:
        row, run, own_row, own_run = i // 2 % 2 * 8 + i % 2, i // 4 * 8, lane % 4 * 2, lane // 4
    else:
        row, run, own_row, own_run = i % 2 * 8, i // 2 * 4, lane // 4, lane % 4
    at = page.to(tl.int64) * (16 * RUNS) + (own_row * RUNS + own_run) + (row * RUNS + run)
    at = at.reshape(at.numel)[:, None] * 4 + tl.arange(0, 4)[None, :]
    # Unwritten entries may hold NaN, which a zero weight would not cancel.
    written = (row < left - own_row).reshape(at.shape[0])[:, None]
    words = plane.to(tl.pointer_type(tl.int32))
    return tl.load(words + at, written, 0, eviction_policy="evict_first")


@triton.jit
def _unpack(words, context):
    TYPE: tl.constexpr = context[1].dtype.element_ty
    return opaque(e4m3_fp16(words) if TYPE.is_fp8e4nv() else from_words(words, TYPE))


@triton.jit
def start_token(context, walk, D: tl.constexpr):
    """Begin to load the first tile's keys and values, and the second tile's pages."""
    start, _, _, end = walk
    first, second = _locate(context, start, end), _locate(context, _tile_start(walk, 1), end)
    return _load(context[1], first, D, False), _load(context[2], first, D, True), second


@triton.jit
def absorb_token(queries, context, loaded, walk, scale):
    """Return the state of one token's M heads over a split, from what `start_token` has loaded."""
    M: tl.constexpr = queries.shape[0]
    D: tl.constexpr = queries.shape[1]
    RUN: tl.constexpr = 128 // context[1].dtype.element_ty.primitive_bitwidth  # Its elements.
    k, v, place = loaded
    _, _, count, end = walk
    queries = operand(queries, context).reshape(M, D // RUN // 4, 4, RUN // 2, 2)
    queries = opaque(queries.permute(1, 3, 2, 4, 0).reshape(1, D, M).broadcast_to(W, D, M))
    acc, total = tl.zeros((W, D, M), tl.float32), tl.zeros((W, M), tl.float32)
    peak = tl.full((W, M), -1e30, tl.float32)
    tl.debug_barrier()  # The queries wait in shared memory. Triton would put this in the loop.
    for i in range(count):
        keys = _unpack(k, context).reshape(D // RUN // 4, 2, W, 8, 4, RUN // 2, 2)
        scores = dot(keys.permute(2, 1, 3, 0, 5, 4, 6).reshape(W, 16, D), queries, None)
        k = _load(context[1], place, D, False)
        following = _locate(context, _tile_start(walk, i + 2), end)
        after_loads()
        n = _tile_start(walk, i) + tl.arange(0, 16 * W).reshape(W, 16, 1)
        scores = tl.where(n < end, scores, -float("inf"))
        weights, decay, peak, total = weigh(scores, peak, total, scale, 1)
        values = _unpack(v, context).reshape(D // RUN // 8, 2, 2, W, 8, 4, RUN)
        values = values.permute(3, 0, 6, 4, 1, 5, 2).reshape(W, D, 16)
        acc = dot(values, opaque(operand(weights, context)), acc * decay)
        v, place = _load(context[2], place, D, True), following
    highest = tl.max(peak, 0)
    decay = tl.exp2(peak - highest[None, :])
    acc = (acc * decay[:, None, :]).reshape(W, D // RUN // 8, RUN, 8, M).permute(4, 1, 3, 2, 0)
    # `tl.sum` would add across the four warps a register at a time, with two barriers for each.
    evens, odds = acc.reshape(M, D, 2, 2).split()
    first, second = (evens + odds).split()
    return first + second, highest, tl.sum(total * decay, 0)
