"""Attention for a long prefill, through cuDNN, which is half as fast again as our own kernel.

cuDNN reads no pages, and takes 50 ms to plan each new shape. So the context is copied out in blocks
of a few fixed sizes, which start-up has planned. One block is causal: it holds the rows themselves,
and the end of their prefix. The results of the rest of the prefix are folded into its result.
"""

import math
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.attention.rope import load_gates, rope_and_cache
from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.ops import Batch, Cache, Rope
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, cdiv

_UNIT = 1024
_PREFIX_UNITS = (24, 16, 8, 2)
_COPY_TILE, _FOLD_TILE = Tile(rows=32), Tile(rows=16)


@triton.jit(do_not_specialize=["slots", "start", "end", "capacity", "table_width"])
def _copy_out_kernel(
    cache, slots, page_table, block, start, end, capacity, table_width,
    D: tl.constexpr, PAGE: tl.constexpr, TILE_KV: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, head) fills a tile of block [2 * KV heads, size, D], with zeros from `end` on."""
    i, d = tl.program_id(0) * TILE_KV + tl.arange(0, TILE_KV)[:, None], tl.arange(0, D)[None, :]
    n, head = start + i, tl.program_id(1).to(tl.int64)
    page = tl.load(page_table + tl.load(slots).to(tl.int64) * table_width + n // PAGE, n < end, 0)
    wait(PDL)
    entries = tl.load(cache + (head * capacity + page * PAGE + n % PAGE) * D + d, n < end, 0.0)
    size = tl.num_programs(0) * TILE_KV
    tl.store(block + (head * size + i) * D + d, entries.to(tl.float32).to(tl.bfloat16))


@triton.jit(
    do_not_specialize=["logs", "log_total", "num_rows", "logs_stride", "is_first", "is_last"]
)
def _fold_kernel(
    part, logs, own, total, log_total, gates, value_scale, num_rows, logs_stride,
    is_first, is_last, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr,
    TILE_M: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Fold a block's result into the running one, which begins and ends in `own`.

    Between, it is `total`, in FP32. They are [T * HEADS, D], logs [HEADS, T] and log_total
    [T * HEADS]. `gates` is qkv, if it holds any.
    """
    row = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    d = tl.arange(0, D)[None, :]
    at, live = row.to(tl.int64) * D + d, row < num_rows
    wait(PDL)
    result = tl.load(part + at, live).to(tl.float32)
    log = tl.load(logs + row % HEADS * logs_stride + row // HEADS, live)
    earlier_log = tl.load(log_total + row, live)
    if is_first == 1:  # noqa: SIM108 - only one of them may be loaded
        earlier = tl.load(own + at, live).to(tl.float32)
    else:
        earlier = tl.load(total + at, live)
    fraction = tl.sigmoid(log - earlier_log)
    result = fraction * result + (1 - fraction) * earlier
    if is_last == 1:
        if gates is not None:
            result *= load_gates(gates, row, d, live, HEADS, KV_HEADS, D)
        tl.store(own + at, narrow(result * value_scale, own), live)
    else:
        log = tl.maximum(log, earlier_log) + tl.log(1 + tl.exp(-tl.abs(log - earlier_log)))
        tl.debug_barrier()  # Other threads read the log total too.
        tl.store(total + at, result, live)
        tl.store(log_total + row, log, live)


def _query_sizes(num_heads: int) -> list[int]:
    """The last is what cuDNN pads to. With fewer heads, half a unit would leave SMs idle."""
    return [8 * _UNIT, 4 * _UNIT, _UNIT, *[_UNIT // 2] * (num_heads >= 32)]


def share(card: Card, positions: range, num_heads: int, head_dim: int) -> range:
    """The first of these rows, as far as cuDNN saves more than its copies and its padding cost."""
    unit = _query_sizes(num_heads)[-1]
    rest = len(positions) % unit
    own = positions[:-rest] if 0 < rest < 0.7 * unit else positions
    widest = 256 if card.is_hopper else 128  # PyTorch's own limits for cuDNN.
    is_able = 64 <= head_dim <= widest and card.has_cudnn_attention
    return own if is_able and len(own) * own.stop >= 8 * _UNIT**2 else positions[:0]


def plan(card: Card, max_rows: int, num_heads: int, cache: Tensor) -> None:
    """Run each shape that a step of up to `max_rows` can need. cuDNN's plans are per thread."""
    (num_cached_heads, _, D), sizes = cache.shape, _query_sizes(num_heads)
    if not share(card, range(2**20, 2**20 + max_rows), num_heads, D):
        return
    unit, longest = sizes[-1], max_rows + _PREFIX_UNITS[-1] * _UNIT
    shapes = [(q, kv * _UNIT, False) for q in sizes if q < max_rows + unit for kv in _PREFIX_UNITS]
    shapes += [(n, n, True) for n in range(unit, longest + unit, unit)]
    for num_queries, num_keys, causal in shapes:
        q = cache.new_zeros(num_queries, num_heads, D, dtype=torch.bfloat16)
        _attend_block(q, q.new_zeros(num_cached_heads, num_keys, D), causal, 1.0)


def attend(
    launch: Launcher, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float, out: Tensor
) -> Tensor:
    (T, num_heads, D), [positions] = out.shape, batch.prefills
    lead = positions.start % (_PREFIX_UNITS[-1] * _UNIT)  # Padding rows, for the prefix's end.
    prefix, sizes = positions.start - lead, _query_sizes(num_heads)
    padded, causal = (count + -count % sizes[-1] for count in (T, lead + T))
    q = qkv.new_empty(max(causal, lead + padded), num_heads, D)  # A row's junk stays in that row.
    rope_and_cache(launch, qkv, rope, cache, batch, q[lead : lead + T])

    def copy_out(start: int, size: int) -> Tensor:
        block, tile = q.new_empty(len(cache.entries), size, D), _COPY_TILE
        launch(
            _copy_out_kernel, (size // tile.rows, len(block)), tile,
            cache.entries, batch.slots, batch.page_table, block, start, positions.stop,
            cache.entries.shape[1], batch.page_table.shape[1],
            D=D, PAGE=batch.page_size, TILE_KV=tile.rows,
        )  # fmt: skip
        return block

    own, logs = _attend_block(q[:causal], copy_out(prefix, causal), True, scale)
    own, logs = own[lead : lead + T], logs[:, lead : lead + T]
    if not prefix and not rope.gated:
        return own if cache.scales.value == 1 else own.mul_(cache.scales.value)
    total, log_total = torch.empty_like(own, dtype=torch.float32), logs.T.contiguous()

    def fold(part: Tensor, logs: Tensor, row: int, is_first: bool, is_last: bool) -> None:
        num_rows, tile = min(len(part), T - row) * num_heads, _FOLD_TILE
        launch(
            _fold_kernel, (cdiv(num_rows, tile.rows),), tile,
            part, logs, own[row:], total[row:], log_total[row:], qkv[row:] if rope.gated else None,
            cache.scales.value, num_rows, logs.stride(0), int(is_first), int(is_last),
            HEADS=num_heads, KV_HEADS=len(cache.entries) // 2, D=D, TILE_M=tile.rows,
        )  # fmt: skip

    if not prefix:  # A result that is folded into itself only gains its gates.
        fold(own, logs, 0, True, True)
    for start, size in _blocks(prefix, [count * _UNIT for count in _PREFIX_UNITS]):
        block = copy_out(start, size)
        for row, count in _blocks(padded, sizes):
            queries, is_last = q[lead + row :][:count], start + size == prefix
            fold(*_attend_block(queries, block, False, scale), row, start == 0, is_last)
        del block
    return own


def _blocks(length: int, sizes: list[int]) -> Iterator[tuple[int, int]]:
    """Cover a length with as few blocks as possible, and return each one's start and size."""
    start = 0
    for size in sizes:
        while start + size <= length:
            yield start, size
            start += size


def _attend_block(q: Tensor, block: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Return the result, laid out like q, and the natural logs of its totals, [heads, T]."""
    keys, values = block[None].chunk(2, dim=1)
    part, logs, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q.transpose(0, 1)[None], keys, values, None, True, 0.0, causal, scale=scale * math.log(2)
    )
    return part[0].transpose(0, 1).contiguous(), logs.reshape(q.shape[1], len(q))
