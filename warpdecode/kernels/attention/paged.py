"""Paged causal attention. Few rows split their context over programs, then merge the results.

qkv is as in `rope.py`. q and out [T, HEADS, D], cache [2 * KV_HEADS, capacity, D],
parts [T, HEADS, splits, D] fp32, log_totals [T, HEADS, splits] fp32.
The merge takes qkv as `gates`, if it holds any.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.attention import by_warp, cudnn, softmax, tiles
from warpdecode.kernels.attention.rope import (
    apply_rope,
    cache_token,
    heads_of,
    load_gates,
    load_rope,
    query_shape,
    rope_and_cache,
)
from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.ops import Batch, Cache, Rope
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv

_EVICT = tl.constexpr("evict_first")
_MOST_SPARSE_ROWS = 2**15  # Each has a program, and that axis of a grid ends at 65,535.


@triton.jit(do_not_specialize=["positions", "slots", "capacity", "table_width"])
def _attend_token_kernel(
    qkv, q_gain, k_gain, rotary, cache, positions, slots, page_table, parts, log_totals,
    scale, eps, key_scale, value_scale, capacity, table_width,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    R: tl.constexpr, GATED: tl.constexpr, BY_WARP: tl.constexpr,
    TILE_M: tl.constexpr, TILE_KV: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (kv head, t, split) attends token t's heads of that group over a split of context.

    Each sequence has one row, so all before it was cached by earlier steps, and loads early. The
    first split is the token itself, which it also caches. The others take the context's tiles in
    turn, so one launch serves any length, and rows read the pages that they share at the same time.
    An empty split ends at once and writes nothing, which frees its registers for the next kernels.
    """
    release(PDL)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, t, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    m, d, num_splits = tl.arange(0, TILE_M), tl.arange(0, D)[None, :], tl.num_programs(2)
    position, slot = tl.load(positions + t), tl.load(slots + t)
    context = softmax.context_of(
        qkv, cache, page_table, slot, kv_head, capacity, table_width, KV_HEADS, D
    )
    head = kv_head * GROUP + tl.minimum(m, GROUP - 1)
    query, key = heads_of(qkv, t, head[:, None], kv_head, HEADS, KV_HEADS, D, GATED)
    at = (t * HEADS + head) * num_splits + split
    start, step = (split - 1) * TILE_KV, (num_splits - 1) * TILE_KV
    if split == 0:
        q_rope = load_rope(rotary, position, q_gain, D, R)
        k_rope = load_rope(rotary, position, k_gain, D, R)
        entry = softmax.entry_of(context, position, D, PAGE)
        wait(PDL)
        q = narrow(apply_rope(query, q_rope, eps), qkv)
        k, v = cache_token(context, entry, key, k_rope, eps, key_scale, value_scale, KV_HEADS)
        tl.store(parts + at[:, None] * D + d, v.to(tl.float32), m[:, None] < GROUP)
        tl.store(log_totals + at, tl.sum(q.to(tl.float32) * k.to(tl.float32), 1) * scale, m < GROUP)
    elif start < position:
        q_rope = load_rope(rotary, position, q_gain, D, R)
        walk = start, step, tl.cdiv(position - start, step), position  # The third counts its tiles.
        if BY_WARP:
            tl.static_assert(PAGE == 16 and TILE_KV == by_warp.W * PAGE)
            loaded = by_warp.start_token(context, walk, D)
        else:
            loaded = softmax.load_entries(context, start, position, D, PAGE, TILE_KV, True, _EVICT)
        wait(PDL)
        queries = narrow(apply_rope(query, q_rope, eps), qkv)
        if BY_WARP:
            state = by_warp.absorb_token(queries, context, loaded, walk, scale)
            if D * cache.dtype.element_ty.primitive_bitwidth > 2048:  # No register could keep it.
                at = (t * HEADS + kv_head * GROUP + m) * num_splits + split
        else:
            state = softmax.absorb_token(queries, context, loaded, walk, scale, PAGE)
        softmax.store_part(parts, log_totals, at, m < GROUP, state)


@triton.jit(do_not_specialize=["positions", "slots", "num_tokens", "capacity", "table_width"])
def _attend_rows_kernel(
    q, cache, positions, slots, page_table, parts, log_totals, scale,
    num_tokens, capacity, table_width,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    TILE_M: tl.constexpr, TILE_KV: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (kv head, j, split) owns that group's heads for a run of tokens: a prompt or drafts.

    The run may cross from one sequence into the next: the program takes them in turn.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TOKENS: tl.constexpr = TILE_M // GROUP
    kv_head, split, num_splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS  # The longest contexts go first.
    last = tl.minimum(first + TOKENS, num_tokens)
    m, d = tl.arange(0, TILE_M), tl.arange(0, D)[None, :]
    t = first + m // GROUP
    row = t * HEADS + kv_head * GROUP + m % GROUP
    row_slots, row_positions = tl.load(slots + t, t < last, -1), tl.load(positions + t, t < last, 0)
    wait(PDL)
    queries = tl.load(q + row.to(tl.int64)[:, None] * D + d, t[:, None] < last, 0.0)
    while first < last:
        slot, position = tl.load(slots + first), tl.load(positions + first)
        mine = row_slots == slot
        count = tl.sum(mine.to(tl.int32)) // GROUP
        context = softmax.context_of(
            q, cache, page_table, slot, kv_head, capacity, table_width, KV_HEADS, D
        )
        length = tl.cdiv(position + count, num_splits * TILE_KV) * TILE_KV
        start, end = split * length, tl.minimum((split + 1) * length, position + count)
        seen_by_all = tl.maximum(tl.minimum(position, end) // TILE_KV * TILE_KV, start)
        state = softmax.empty_state(TILE_M, D)
        state = softmax.absorb(
            state, queries, row_positions, context, start, seen_by_all, scale, PAGE, TILE_KV, False
        )
        state = softmax.absorb(
            state, queries, row_positions, context, seen_by_all, end, scale, PAGE, TILE_KV, True
        )
        i = m - first % TOKENS * GROUP  # The same rows, found again: no registers could keep them.
        own = (first + i // GROUP) * HEADS + kv_head * GROUP + i % GROUP
        mine = (i >= 0) & (i < count * GROUP)
        softmax.store_part(parts, log_totals, own.to(tl.int64) * num_splits + split, mine, state)
        first += count


@triton.jit(do_not_specialize=["positions", "num_splits"])
def _merge_kernel(
    parts, log_totals, out, gates, value_scale, positions, num_splits,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    SPLITS: tl.constexpr, TILE_KV: tl.constexpr, TILE_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (i, j) merges up to SPLITS splits of TILE_D elements of one (token, head).

    With `positions`, the splits are those of `_attend_token_kernel`, which leaves some unwritten.
    """
    release(PDL)
    row, split = tl.program_id(0), tl.arange(0, SPLITS)[:, None]
    d = tl.program_id(1) * TILE_D + tl.arange(0, TILE_D)[None, :]
    at, written = row * num_splits + split, split < num_splits
    if positions is not None:
        written &= (split == 0) | ((split - 1) * TILE_KV < tl.load(positions + row // HEADS))
    wait(PDL)
    logs = tl.load(log_totals + at, written, -float("inf"))
    part = tl.load(parts + at.to(tl.int64) * D + d, written, 0.0)
    if gates is not None:
        value_scale *= load_gates(gates, row, d, None, HEADS, KV_HEADS, D)
    weights = tl.exp2(logs - tl.max(logs, 0, keep_dims=True))
    merged = tl.sum(part * weights, 0, keep_dims=True)
    merged *= value_scale / tl.sum(weights, 0, keep_dims=True)
    tl.store(out + row.to(tl.int64) * D + d, narrow(merged, out))


def attend(
    launch: Launcher, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float
) -> Tensor:
    T, out = len(qkv), qkv.new_empty(query_shape(qkv, rope, cache))
    scale *= math.log2(math.e) * cache.scales.key
    for form, own, start, stop in _forms(launch, batch, *out.shape):
        if stop - start == T:
            return form(launch, qkv, rope, cache, own, scale, out).flatten(1)
        if start < stop:
            rows = slice(start, stop)
            # Copying a tensor to itself does nothing.
            out[rows] = form(launch, qkv[rows], rope, cache, own.rows(rows), scale, out[rows])
    return out.flatten(1)


def _forms(
    launch: Launcher, batch: Batch, num_rows: int, num_heads: int, head_dim: int
) -> Iterator[tuple[Callable[..., Tensor], Batch, int, int]]:
    """Divide the rows among the kernels. Each returns its result, in `out` if that is no copy."""
    if batch.seen:
        for start in range(0, num_rows, _MOST_SPARSE_ROWS):
            yield _attend_in_splits, batch, start, min(start + _MOST_SPARSE_ROWS, num_rows)
        return
    start = stop = 0
    for positions in batch.prefills:
        if own := cudnn.share(launch.card, positions, num_heads, head_dim):
            yield _attend_in_splits, batch, start, stop
            start = stop + len(own)
            yield cudnn.attend, replace(batch, prefills=(own,)), stop, start
        stop += len(positions)
    yield _attend_in_splits, batch, start, num_rows


def _attend_in_splits(
    launch: Launcher, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float, out: Tensor
) -> Tensor:
    (T, num_heads, D), num_kv, seen = out.shape, len(cache.entries) // 2, batch.seen or batch
    tile, num_splits = _split_tile(launch, batch, out, cache)
    parts, log_totals = _new_parts(out, num_splits)
    shared = cache.entries, seen.positions, seen.slots, seen.page_table, parts, log_totals, scale
    strides = cache.entries.shape[1], seen.page_table.shape[1]
    heads = {"HEADS": num_heads, "KV_HEADS": num_kv, "D": D}
    sizes = {"PAGE": seen.page_size, "TILE_M": tile.rows, "TILE_KV": tile.depth}
    if by_token := _is_by_token(batch):
        launch(
            _attend_token_kernel, (num_kv, T, num_splits), tile,
            qkv, *rope.gains, rope.table, *shared, rope.eps, cache.scales.key, cache.scales.value,
            *strides, **heads, **sizes,
            R=rope.table.shape[1], GATED=rope.gated, BY_WARP=tile.form == "mma",
        )  # fmt: skip
    else:
        q = rope_and_cache(launch, qkv, rope, cache, batch)
        grid = num_kv, cdiv(T, tile.rows * num_kv // num_heads), num_splits
        launch(_attend_rows_kernel, grid, tile, q, *shared, T, *strides, **heads, **sizes)
    merge = launch.tile(tiles.merge_tile, bucket(T) * num_heads, tile.splits, D, launch.card)
    launch(
        _merge_kernel, (T * num_heads, D // merge.depth), merge,
        parts, log_totals, out, qkv if rope.gated else None, cache.scales.value,
        batch.positions if by_token else None, num_splits,
        **heads, SPLITS=bucket(tile.splits), TILE_KV=tile.depth, TILE_D=merge.depth,
    )  # fmt: skip
    return out


def _is_by_token(batch: Batch) -> bool:
    return not (batch.prefills or batch.has_drafts or batch.seen)


def _split_tile(launch: Launcher, batch: Batch, out: Tensor, cache: Cache) -> tuple[Tile, int]:
    """Return the tile, and how many of its splits to take."""
    (T, num_heads, D), num_kv = out.shape, len(cache.entries) // 2
    group, itemsize, card = num_heads // num_kv, cache.entries.itemsize, launch.card
    if _is_by_token(batch):
        tile = launch.tile(tiles.token_attention, bucket(T), num_kv, group, D, itemsize, card)
        return tile, tile.splits
    if batch.seen:
        sizes = bucket(T, 1, 512), num_kv, group, D, batch.seen.page_table.shape[1]
        return (tile := launch.tile(tiles.chosen_attention, *sizes, card)), tile.splits
    sizes = bucket(T, 1, 1024), num_kv, group, D, itemsize
    tile = launch.tile(tiles.rows_attention, *sizes, batch.has_drafts, card)
    # A decode's graph must serve any context, and pads its rows to a power of two.
    context = max((positions.stop for positions in batch.prefills), default=2**15)
    num_runs = cdiv(T if batch.prefills else bucket(T), tile.rows // group)
    return tile, tiles.fastest_splits(num_kv * num_runs, context, tile.splits, card)


def _new_parts(out: Tensor, num_splits: int) -> tuple[Tensor, Tensor]:
    T, num_heads, D = out.shape
    parts = out.new_empty(T, num_heads, num_splits, D, dtype=torch.float32)
    return parts, parts.new_empty(T, num_heads, num_splits)
