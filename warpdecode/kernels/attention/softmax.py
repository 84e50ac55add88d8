"""The online softmax over a paged context, inside the attention kernels. It works in base 2."""

import triton
import triton.language as tl

from warpdecode.kernels.gemm.loops import dot, narrow


@triton.jit
def context_of(q, cache, page_table, slot, kv_head, capacity, table_width, KV_HEADS, D):
    """Return pointers to the queries, one head's keys and values, and one sequence's pages."""
    keys = cache + kv_head.to(tl.int64) * capacity * D
    values = cache + (KV_HEADS + kv_head).to(tl.int64) * capacity * D
    return q, keys, values, page_table + slot.to(tl.int64) * table_width


@triton.jit
def entry_of(context, position, D: tl.constexpr, PAGE: tl.constexpr):
    """Return the offsets, [1, D], of one position in the keys or the values."""
    page = tl.load(context[3] + position // PAGE)
    return (page * PAGE + position % PAGE).to(tl.int64) * D + tl.arange(0, D)[None, :]


@triton.jit
def empty_state(TILE_M: tl.constexpr, D: tl.constexpr):
    peak = tl.full((TILE_M,), -1e30, tl.float32)  # Finite, so a row that sees nothing stays so.
    return tl.zeros((TILE_M, D), tl.float32), peak, tl.zeros((TILE_M,), tl.float32)


@triton.jit
def load_entries(
    context, first, end,
    D: tl.constexpr, PAGE: tl.constexpr, TILE_KV: tl.constexpr, MASKED: tl.constexpr,
    EVICT: tl.constexpr,
):  # fmt: skip
    """Return a tile's positions, keys and values. Unless MASKED, it lies wholly before `end`."""
    _, keys, values, pages = context
    n = first + tl.arange(0, TILE_KV)
    page = tl.load(pages + n // PAGE, n < end, 0)
    at = (page * PAGE + n % PAGE).to(tl.int64)[:, None] * D + tl.arange(0, D)[None, :]
    if MASKED:  # Unwritten entries may hold NaN, which a zero weight would not cancel.
        k = tl.load(keys + at, n[:, None] < end, 0.0, eviction_policy=EVICT)
        v = tl.load(values + at, n[:, None] < end, 0.0, eviction_policy=EVICT)
    else:
        k, v = tl.load(keys + at), tl.load(values + at)
    return n, k, v


@triton.jit
def operand(values, context):
    """Beside an FP8 cache the products take FP16, which is one conversion away, and not three."""
    if context[1].dtype.element_ty == tl.float8e4nv:
        return values.to(tl.float16)
    else:
        return narrow(values, context[0]) if values.dtype == tl.float32 else values


@triton.jit
def weigh(scores, peak, total, scale, AXIS: tl.constexpr):
    """Return the weights of scores whose positions are on AXIS, and what they do to the state."""
    new_peak = tl.maximum(peak, tl.max(scores, AXIS) * scale)
    weights = tl.exp2(scores * scale - tl.expand_dims(new_peak, AXIS))
    decay = tl.exp2(peak - new_peak)
    return weights, tl.expand_dims(decay, AXIS), new_peak, total * decay + tl.sum(weights, AXIS)


@triton.jit
def absorb(
    state, queries, last_seen, context, start, end, scale,
    PAGE: tl.constexpr, TILE_KV: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Fold positions [start, end) in. If MASKED, each query sees those up to its `last_seen`."""
    acc, peak, total = state
    for first in range(start, end, TILE_KV):
        n, k, v = load_entries(context, first, end, queries.shape[1], PAGE, TILE_KV, MASKED, "")
        k, v = operand(k, context), operand(v, context)
        scores = dot(queries, tl.trans(k), None)
        if MASKED:
            scores = tl.where(n[None, :] <= last_seen[:, None], scores, -float("inf"))
        weights, decay, peak, total = weigh(scores, peak, total, scale, 1)
        acc = dot(operand(weights, context), v, acc * decay)
    return acc, peak, total


@triton.jit
def absorb_token(queries, context, entries, walk, scale, PAGE: tl.constexpr):
    """Return the state of one token's heads over a split, whose first tile is `entries`.

    Positions are on the M axis, so that a few heads waste little. Each tile loads into registers
    while the one before it is multiplied.
    """
    TILE_KV: tl.constexpr = entries[1].shape[0]
    D: tl.constexpr = queries.shape[1]
    acc, peak, total = empty_state(queries.shape[0], D)
    acc, queries = tl.trans(acc), tl.trans(operand(queries, context))
    start, step, count, end = walk
    for i in range(1, count + 1):
        n, k, v = entries
        entries = load_entries(
            context, start + i * step, end, D, PAGE, TILE_KV, True, "evict_first"
        )
        k, v = operand(k, context), operand(v, context)
        scores = tl.where(n[:, None] < end, dot(k, queries, None), -float("inf"))
        weights, decay, peak, total = weigh(scores, peak, total, scale, 0)
        acc = dot(tl.trans(v), operand(weights, context), acc * decay)
    return tl.trans(acc), peak, total


@triton.jit
def store_part(parts, log_totals, at, real, state):
    """Keep one split's result for the merge. An empty one's is zero, with a log total of -inf."""
    acc, peak, total = state
    D: tl.constexpr = acc.shape[1]
    part = acc * tl.where(total == 0, 0.0, 1 / total)[:, None]
    tl.store(parts + at[:, None] * D + tl.arange(0, D)[None, :], part, real[:, None])
    tl.store(log_totals + at, peak + tl.log2(total), real)
