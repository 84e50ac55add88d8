"""The indexer: its queries and keys, their scores, and the choice of the best.

qk [T, HEADS + 1, D] holds each row's queries and then its key. q is [T, HEADS, D]. A score is never
negative, so its bits sort as integers: scores is [T, width] int32, with -1 for a group that is not
complete. peaks [T, width / BLOCK] has the largest of each block of them.

A row's K best groups all lie in its K best blocks, which are found first. Each of the two searches
then fits one program's registers, up to `MAX_SPARSE_CONTEXT`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.attention.rope import apply_rope, load_rope
from warpdecode.kernels.gemm.loops import dot, narrow
from warpdecode.kernels.ops import Batch, Rope
from warpdecode.kernels.qwen4.reference import GROUP, MAX_SPARSE_CONTEXT, Notes
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv

BLOCK = tl.constexpr(16)
VARYING = ["positions", "slots", "table_width", "capacity", "num_tokens"]
_MOST_BLOCKS = tl.constexpr(MAX_SPARSE_CONTEXT // GROUP // BLOCK.value)
_MOST_SCORES = 2**26  # At a time, which bounds their memory.
_ALIGNMENT = 1024  # Of a row of scores, so that no tile of them needs a mask.


class Pages(NamedTuple):
    table: Any
    notes: Any
    PAGE: tl.constexpr
    PLANE_WIDTH: tl.constexpr


def places(notes: Notes, batch: Batch) -> tuple[object, ...]:
    """The arguments with which every kernel here starts."""
    _, capacity, width = notes.planes.shape
    pages = Pages(batch.page_table, notes.planes, *map(tl.constexpr, (batch.page_size, width)))
    return pages, batch.positions, batch.slots, batch.page_table.shape[1], capacity


@triton.jit
def location_of(pages, row, position, mask):
    """`row` is where the sequence's part of the table starts."""
    page = tl.load(pages.table + row + position // pages.PAGE, mask, 0)
    return page * pages.PAGE + position % pages.PAGE


@triton.jit
def notes_at(pages, capacity, location, d):
    W: tl.constexpr = pages.PLANE_WIDTH
    return pages.notes + ((d // W).to(tl.int64) * capacity + location) * W + d % W


@triton.jit(do_not_specialize=VARYING)
def _index_kernel(
    pages, positions, slots, table_width, capacity, qk, q, q_gain, k_gain, rotary, eps,
    HEADS: tl.constexpr, D: tl.constexpr, R: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program t writes q[t], and the key in its notes. The group's others may be rows before it."""
    release(PDL)
    t, head, d = tl.program_id(0), tl.arange(0, HEADS)[:, None], tl.arange(0, D)[None, :]
    position, slot = tl.load(positions + t), tl.load(slots + t)
    location = location_of(pages, slot * table_width, position, True)
    back = tl.arange(0, 4)[:, None]
    is_row = tl.load(slots + t - back, back <= t, -1) == slot
    q_rope = load_rope(rotary, position, q_gain, D, R)
    own, other, partners = load_rope(rotary, position // 4 * 4, k_gain, D, R)
    wait(PDL)
    queries = apply_rope(qk + (t * (HEADS + 1) + head) * D, q_rope, eps)
    tl.store(q + (t * HEADS + head) * D + d, narrow(queries, q))
    key = tl.load(qk + (t * (HEADS + 1) + HEADS) * D + d)
    if position % 4 == 3:
        means = ()  # type: tuple[tl.tensor, ...]
        for i in tl.static_range(2):
            e = partners if i else d
            row = qk + ((t - back) * (HEADS + 1) + HEADS) * D + e
            raw = tl.load(tl.where(is_row, row, notes_at(pages, capacity, location - back, e)))
            means += (tl.sum(raw.to(tl.float32), 0, keep_dims=True) / 4,)
        factor = tl.rsqrt(tl.sum(means[0] * means[0]) / D + eps)
        key = narrow((means[0] * own + means[1] * other) * factor, q)
    tl.store(notes_at(pages, capacity, location, d), key)


@triton.jit(do_not_specialize=VARYING)
def _score_kernel(
    pages, positions, slots, table_width, capacity, q, scores, peaks, num_tokens, width,
    HEADS: tl.constexpr, D: tl.constexpr, BUDGET: tl.constexpr,
    TILE_T: tl.constexpr, TILE_G: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, split) scores some groups for a run of tokens, one sequence at a time."""
    release(PDL)
    first, d = tl.program_id(0) * TILE_T, tl.arange(0, D)
    last, m = tl.minimum(first + TILE_T, num_tokens), tl.arange(0, HEADS * TILE_T)[None, :]
    t = first + tl.arange(0, TILE_T)[None, :]
    row_slots = tl.load(slots + t, t < last, -1)
    num_groups = (tl.load(positions + t, t < last, 0) + 1) // 4
    wait(PDL)
    row = tl.minimum(first + m % TILE_T, last - 1) * HEADS + m // TILE_T
    queries = tl.load(q + row * D + d[:, None])
    while first < last:
        slot = tl.load(slots + first)
        mine = row_slots == slot
        end = tl.max(tl.where(mine & (num_groups > BUDGET), num_groups, 0))
        for start in range(tl.program_id(1) * TILE_G, end, tl.num_programs(1) * TILE_G):
            g = start + tl.arange(0, TILE_G)[:, None]
            location = location_of(pages, slot * table_width, 4 * g + 3, g < end)
            keys = tl.load(notes_at(pages, capacity, location, d[None, :]))
            products = tl.maximum(dot(keys, queries, None), 0.0).reshape(TILE_G, HEADS, TILE_T)
            bits = tl.sum(products, 1).to(tl.int32, bitcast=True) & 0x7FFFFFFF
            bits = tl.where(g < num_groups, bits, -1)
            tl.store(scores + t * width + g, bits, mine)
            block = (t * width + start) // BLOCK + tl.arange(0, TILE_G // BLOCK)[:, None]
            tl.store(peaks + block, tl.max(bits.reshape(TILE_G // BLOCK, BLOCK, TILE_T), 1), mine)
        first += tl.sum(mine.to(tl.int32))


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


def index(launch: Launcher, qk: Tensor, rope: Rope, notes: Notes, batch: Batch) -> Tensor:
    assert rope.norms
    T, D = len(qk), len(rope.norms[0].gain)
    q = qk.new_empty(T, qk.shape[1] // D - 1, D)
    launch(
        _index_kernel, (T,), Tile(warps=1, early=True),
        *places(notes, batch), qk, q, *rope.gains, rope.table, rope.eps,
        HEADS=q.shape[1], D=D, R=rope.table.shape[1],
    )  # fmt: skip
    return q


def index_scores(num_tokens: int, num_heads: int, head_dim: int, card: Card) -> Tile:
    tokens = bucket(num_tokens // 4, max(16 // num_heads, 1), max(128 // num_heads, 1))
    splits = max(4 * card.num_sms // cdiv(num_tokens, tokens), 1)
    return Tile(64, head_dim, tokens, splits=splits, stages=3, early=True)


def choose(launch: Launcher, q: Tensor, budget: int, notes: Notes, batch: Batch) -> Batch:
    """A decode's graph must serve any context."""
    (T, num_heads, D), longest = q.shape, batch.page_table.shape[1] * batch.page_size
    context = max((positions.stop for positions in batch.prefills), default=longest)
    width = cdiv(context, GROUP * _ALIGNMENT) * _ALIGNMENT
    size = min(bucket(_MOST_SCORES // width + 1) // 2, T)
    shapes = (size, width), (size, width // BLOCK.value), (T, budget + 1), (T,), (T,)
    scores, peaks, table, ends, slots = (q.new_empty(shape, dtype=torch.int32) for shape in shapes)
    for rows in (slice(start, start + size) for start in range(0, T, size)):
        where, count = places(notes, batch.rows(rows)), min(size, T - rows.start)
        tile = launch.tile(index_scores, bucket(count), num_heads, D, launch.card)
        launch(
            _score_kernel, (cdiv(count, tile.tokens), tile.splits), tile,
            *where, q[rows], scores, peaks, count, width,
            HEADS=num_heads, D=D, BUDGET=budget, TILE_T=tile.tokens, TILE_G=tile.rows,
        )  # fmt: skip
        launch(
            _choose_kernel, (count,), Tile(warps=16, early=True),
            *where, scores, peaks, width, table[rows], ends[rows], slots[rows],
            rows.start, K=budget,
        )  # fmt: skip
    return Batch(ends, slots, table, GROUP, batch.num_live)
