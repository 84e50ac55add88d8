"""The expert layer for many tokens, organised by expert: group, two grouped GEMMs, combine.

A long prefill has the Tensor Memory Accelerator (TMA) fetch its operands, described by `boxes`.
That frees the threads from addressing, and their registers for a wider tile. TMA copies only
adjacent rows, so act is sorted by expert. The other tensors are as in `warp_decode/__init__.py`.

If the weights quantise their inputs, gate and up write act quantised, and in FP8 each tile of
neurons is a block. Down then takes the gates, since NVFP4's scale was calibrated without them.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from warpdecode.kernels.gemm.dequant import packed
from warpdecode.kernels.gemm.loops import dot_tile, dot_tma, narrow, row_tile, swiglu
from warpdecode.kernels.gemm.quantize import quantize_inputs, store_quantized
from warpdecode.kernels.gemm.scaled import boxes_of, dot_quantized, scaled_tile, store_rows
from warpdecode.kernels.gemm.tiles import for_format, in_one_block, wide_tile
from warpdecode.kernels.moe.groups import Groups, grid_for, mean_group, own_tile
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Form, Tile, cdiv
from warpdecode.weights.formats import Format, Weight


@triton.jit
def _gate_up_tile(
    hidden, gate_up, boxes, gates, act, tile, H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    expert, pairs, count, first = tile
    t, neuron = tl.arange(0, TILE_T), tl.program_id(1) * TILE_N
    if gates is not None:
        tokens = hidden + (tl.load(pairs + t, t < count, 0) // K).to(tl.int64) * H, t < count
        if boxes is None:
            r = tl.arange(0, 2 * TILE_N)
            neurons = tl.minimum(neuron + r % TILE_N, I - 1)
            rows = (2 * expert + r // TILE_N).to(tl.int64) * I + neurons
            sums = dot_tile(gate_up, rows, tokens, 0, 1, H, TILE_T, TILE_K)
        else:
            sums = dot_tma(gate_up, boxes, 2 * expert, neuron, tokens, H, I, TILE_T, TILE_K)
        gate, up = sums.reshape(2, TILE_N, TILE_T).permute(1, 2, 0).split()
        t, n = t[None, :], neuron + tl.arange(0, TILE_N)[:, None]
        result = swiglu(gate, up) * tl.load(gates + tl.load(pairs + t, t < count, 0))
        mask = t < count if I % TILE_N == 0 else (t < count) & (n < I)
        tl.store(act + (first + t).to(tl.int64) * I + n, narrow(result, act), mask)
    else:
        tokens = tl.load(pairs + tl.minimum(t, count - 1)) // K
        sums = dot_quantized(hidden, None, 0, tokens, gate_up, boxes, 2 * expert, neuron, H, I)
        gate, up = sums.reshape(TILE_T, 2, TILE_N).permute(0, 2, 1).split()
        store_quantized(act, first + t[:, None], t[:, None] < count, neuron, swiglu(gate, up), I)


@triton.jit
def _down_tile(
    act, codes, gates, down, boxes, partials, tile, H: tl.constexpr, I: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    expert, pairs, count, first = tile
    t = tl.arange(0, TILE_T)
    if gates is None:
        n, safe_n = row_tile(tl.program_id(1), H, TILE_N)
        if boxes is None:
            tokens = act + (first + t).to(tl.int64) * I, t < count
            sums = dot_tile(down, expert * H + safe_n, tokens, 0, 1, I, TILE_T, TILE_K)
        else:  # Tokens past the count are the next expert's. Their sums are not stored.
            row = tl.program_id(1) * TILE_N
            sums = dot_tma(down, boxes, expert, row, (act, first), I, H, TILE_T, TILE_K)
        t, n = t[None, :], n[:, None]
        pair = tl.load(pairs + t, t < count, 0)
        mask = t < count if H % TILE_N == 0 else (t < count) & (n < H)
        tl.store(partials + pair.to(tl.int64) * H + n, narrow(sums, partials), mask)
    else:
        safe_t = tl.minimum(t, count - 1)
        pair = tl.load(pairs + safe_t)[:, None]
        gate, out = tl.load(gates + pair), partials + pair.to(tl.int64) * H
        for i in tl.range(RUN, flatten=RUN > 1):
            row = (tl.program_id(1) * RUN + i) * TILE_N
            sums = dot_quantized(codes, act, first, first + safe_t, down, boxes, expert, row, I, H)
            store_rows(out + row, t[:, None] < count, sums * gate, False)


@triton.jit
def _grouped_gate_up_kernel(
    hidden, gate_up, boxes, gates, groups, schedule, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, TILE_N: tl.constexpr,
    TILE_T: tl.constexpr, TAIL_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns TILE_N neurons for a tile of pairs, with gate and up in one product."""
    tl.static_assert(TAIL_T <= TILE_T)
    wait(PDL)
    tile = own_tile(schedule, groups)
    if tile[2] > TAIL_T:
        _gate_up_tile(hidden, gate_up, boxes, gates, act, tile, H, I, K, TILE_N, TILE_T, TILE_K)
    elif TAIL_T > 0 and tile[2] > 0:
        _gate_up_tile(hidden, gate_up, boxes, gates, act, tile, H, I, K, TILE_N, TAIL_T, TILE_K)


@triton.jit
def _grouped_down_kernel(
    act, tail, codes, gates, down, boxes, groups, schedule, out,
    H: tl.constexpr, I: tl.constexpr, TILE_N: tl.constexpr, RUN: tl.constexpr,
    TILE_T: tl.constexpr, TAIL_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns RUN * TILE_N outputs for a tile of pairs, in out [T * K, H] bf16.

    `codes`, which is act with its scales, and `gates` are given only if act is quantised.
    """
    tl.static_assert(TAIL_T <= TILE_T and (RUN == 1 or H % (RUN * TILE_N) == 0))
    wait(PDL)
    tile = own_tile(schedule, groups)
    if tile[2] > TAIL_T:
        _down_tile(act, codes, gates, down, boxes, out, tile, H, I, TILE_N, TILE_T, TILE_K, RUN)
    elif TAIL_T > 0 and tile[2] > 0:
        _down_tile(tail, codes, gates, down, boxes, out, tile, H, I, TILE_N, TAIL_T, TILE_K, RUN)


def suits_tma(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> bool:
    """Small groups gain from it only in FP8. TMA's tiles have no mask on their rows."""
    rows, gains = 128 if format.bits == 16 else 64, mean >= 128 or format.bits == 8
    return card.has_tma and gains and hidden_size % 128 == width % rows == 0


def _small_tile(mean: int, format: Format, form: Form) -> Tile:
    """It holds an average expert's whole group, with room for uneven routing."""
    if format.bits == 16:
        return Tile(64, 64, tokens=16 if mean <= 8 else 64 if mean <= 64 else 128, stages=3)
    # Packed weights leave the tensor cores no time to spare for padding.
    tokens = 16 if mean <= 8 else 32 if mean <= (32 if form == "tma" else 16) else 64
    return for_format(Tile(64, 64, tokens, tokens // 32 * 16, stages=3, form=form), format)


def grouped_gate_up(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    form: Form = "tma" if suits_tma(mean, hidden_size, width, format, card) else "tiled"
    tile = replace(_small_tile(mean, format, form), matrices=2)
    if format.bits == 16:
        if form == "tma":  # Tokens are on the M axis, where Hopper takes no fewer than 64.
            return Tile(128, 64, tokens=128, tail=64, warps=8, stages=4, matrices=2, form=form)
        return replace(tile, stages=4 if mean <= 64 else 3)
    if mean >= 128 and form == "tma":
        tail = 32 if card.is_hopper else 64  # On Blackwell the narrower one can spill.
        return replace(wide_tile(format), tokens=128, tail=tail, stages=4, matrices=2)
    if mean >= 128:
        return Tile(64, in_one_block(128, format), tokens=128, tail=32, stages=2, matrices=2)
    if format.bits == 4 and 16 <= mean <= 32:  # Two warps are faster in FP4.
        return Tile(32, 128, tokens=32, tail=16, warps=2, stages=3, registers=200, matrices=2)
    return tile


def grouped_down(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    form: Form = "tma" if suits_tma(mean, hidden_size, width, format, card) else "tiled"
    tile = _small_tile(mean, format, form)
    if format.bits == 16:
        if form == "tiled":
            return replace(tile, rows=128, warps=8 if mean > 64 else 4)
        # With short rows, two programs share an SM, so that one multiplies while the other stores.
        if width <= 1024 or hidden_size % 256:
            return Tile(rows=128, depth=64, tokens=128, tail=64, stages=3, form=form)
        return Tile(rows=256, depth=64, tokens=128, tail=64, warps=8, stages=4, form=form)
    if mean >= 256:
        return replace(wide_tile(format), tail=64, form=form)
    if mean < 128 or form == "tiled":
        return tile
    tile = replace(wide_tile(format), tokens=128, tail=32)
    if format.bits == 8:
        return replace(tile, rows=128, depth=in_one_block(128, format), stages=2)
    return tile


def scaled_gate_up(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    tile = replace(scaled_tile(width, hidden_size, format, card, mean <= 64), rows=64, matrices=2)
    if tile.tail and width % 128 == 0:  # Then down's slices are twice as deep.
        return replace(tile, rows=128, warps=8, stages=4)
    return replace(tile, stages=3) if tile.tokens == 64 else tile


def scaled_down(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    tile = scaled_tile(hidden_size, width, format, card, mean <= 64)
    return replace(tile, run=4) if tile.tail and hidden_size % 512 == 0 else tile


def _with_boxes(launch: Launcher, weight: Weight, height: int, tile: Tile) -> tuple[object, object]:
    """A weight of many matrices, and its `boxes` if TMA fetches it."""
    codes = packed(launch, weight)
    if tile.form == "scaled":
        return codes, boxes_of(weight, tile.depth, tile.matrices, tile.rows, height=height)
    if tile.form != "tma":
        return codes, None
    columns = codes.data.shape[1]  # Fewer than the weight's, if they hold words of codes.
    box = [tile.matrices, tile.rows, tile.depth * columns // weight.shape[1]]
    return codes, TensorDescriptor.from_tensor(codes.data.view(-1, height, columns), box)


def partials_of(launch: Launcher, routing: Routing, experts: Experts, num_live: Tensor) -> Tensor:
    (T, K), (E, H, I), is_scaled = routing.ids.shape, experts.sizes, experts.down.quantizes
    rules = (scaled_gate_up, scaled_down) if is_scaled else (grouped_gate_up, grouped_down)
    groups, mean = Groups.of(launch, routing.ids, E, num_live), mean_group(routing, E)
    tile = launch.tile(rules[0], mean, H, I, experts.gate_up.format, launch.card)
    if is_scaled:
        inputs = routing.quantized or quantize_inputs(launch, routing.hidden, experts.gate_up)
        act = experts.down.empty_inputs(T * K, tile.rows)
    else:
        inputs, act = Weight(routing.hidden), Weight(routing.hidden.new_empty(T * K, I))
    source, target = (packed(launch, own) if is_scaled else own.data for own in (inputs, act))
    partials = routing.hidden.new_empty(T, K, H)
    schedule, tile_tokens = groups.schedule(launch, tile.tokens), tile.tokens
    launch(
        _grouped_gate_up_kernel, grid_for(schedule, cdiv(I, tile.rows)), tile,
        source, *_with_boxes(launch, experts.gate_up, I, tile),
        None if is_scaled else routing.gates, groups.pairs, schedule, target, H=H, I=I, K=K,
        TILE_N=tile.rows, TILE_T=tile.tokens, TAIL_T=tile.tail, TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(rules[1], mean, H, I, experts.down.format, launch.card)
    if is_scaled and not experts.down.format.is_block_scaled:  # A slice is in one block of act.
        tile = replace(tile, depth=min(tile.depth, act.format.block_columns))
    if tile.tokens != tile_tokens:
        schedule = groups.schedule(launch, tile.tokens)
    acts = [
        act.data if tile.form == "tiled" else boxes_of(act, tile.depth, count)
        for count in (tile.tokens, tile.tail or tile.tokens)
    ]
    launch(
        _grouped_down_kernel, grid_for(schedule, cdiv(H, tile.run * tile.rows)), tile,
        *acts, *((target, routing.gates) if is_scaled else (None, None)),
        *_with_boxes(launch, experts.down, H, tile), groups.pairs, schedule, partials,
        H=H, I=I, RUN=tile.run,
        TILE_N=tile.rows, TILE_T=tile.tokens, TAIL_T=tile.tail, TILE_K=tile.depth,
    )  # fmt: skip
    return partials
