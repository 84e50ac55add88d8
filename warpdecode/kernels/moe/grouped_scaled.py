"""The expert layer of `grouped.py` on quantised activations, by the loop in `gemm/scaled.py`.

Gate and up quantise their result as they store it, so in FP8 each tile of neurons is a block.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import packed
from warpdecode.kernels.gemm.loops import swiglu
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.gemm.quantize import empty_inputs, quantize_inputs, store_quantized
from warpdecode.kernels.gemm.scaled import (
    boxes_of,
    dot_quantized,
    scaled_tile,
    store_rows,
)
from warpdecode.kernels.moe.groups import Groups, grid_for, mean_group, own_tile
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile
from warpdecode.weights.formats import Format


@triton.jit
def _scaled_gate_up_kernel(
    hidden, gate_up, boxes, input_scale, groups, schedule, act, act_scale,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_T: tl.constexpr, TAIL_T: tl.constexpr, IN_PLACE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a box's neurons for a tile of pairs, in act [T * K, I], sorted by expert."""
    TILE_N: tl.constexpr = boxes.block_shape[1]
    wait(PDL)
    expert, pairs, count, first = own_tile(schedule, groups)
    neuron = tl.program_id(1) * TILE_N
    for is_tail in tl.static_range(1 + (TAIL_T > 0)):
        if ((count > 0) & (count <= TAIL_T)) if is_tail else count > TAIL_T:
            t = tl.arange(0, TAIL_T if is_tail else TILE_T)
            tokens = tl.load(pairs + tl.minimum(t, count - 1)) // K
            sums = dot_quantized(
                hidden, None, 0, tokens, gate_up, boxes, input_scale, 2 * expert, neuron,
                H, I, IN_PLACE,
            )  # fmt: skip
            gate, up = sums.reshape(t.shape[0], 2, TILE_N).permute(0, 2, 1).split()
            rows, live = (first + t[:, None]).to(tl.int64), t[:, None] < count
            store_quantized(act, act_scale, rows, live, neuron, swiglu(gate, up), I)


@triton.jit
def _scaled_down_kernel(
    act, act_boxes, tail_boxes, down, boxes, input_scale, gates, groups, schedule, partials,
    H: tl.constexpr, I: tl.constexpr,
    TILE_T: tl.constexpr, TAIL_T: tl.constexpr, IN_PLACE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a box's outputs for a tile of pairs, in partials [T * K, H] bf16."""
    wait(PDL)
    expert, pairs, count, first = own_tile(schedule, groups)
    row = tl.program_id(1) * boxes.block_shape[1]
    for is_tail in tl.static_range(1 + (TAIL_T > 0)):
        if ((count > 0) & (count <= TAIL_T)) if is_tail else count > TAIL_T:
            t = tl.arange(0, TAIL_T if is_tail else TILE_T)
            safe_t = tl.minimum(t, count - 1)
            pair = tl.load(pairs + safe_t)[:, None]
            gate = tl.load(gates + pair)
            sums = dot_quantized(
                act, tail_boxes if is_tail else act_boxes, first, first + safe_t, down, boxes,
                input_scale, expert, row, I, H, IN_PLACE,
            )  # fmt: skip
            store_rows(
                partials + pair.to(tl.int64) * H + row, t[:, None] < count, sums * gate, False
            )


def scaled_gate_up(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    return replace(scaled_tile(width, hidden_size, format, card), rows=64, matrices=2)


def scaled_down(mean: int, hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    return scaled_tile(hidden_size, width, format, card)


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I), gate_up, down = (
        routing.ids.shape,
        experts.sizes,
        experts.gate_up,
        experts.down,
    )
    hidden = routing.quantized or quantize_inputs(launch, routing.hidden, gate_up)
    groups, mean = Groups.of(launch, routing.ids, E, num_live), mean_group(routing, E)
    tile = launch.tile(scaled_gate_up, mean, H, I, gate_up.format, launch.card)
    schedule, tile_tokens = groups.schedule(launch, tile.tokens), tile.tokens
    act, partials = empty_inputs(down, T * K, tile.rows), routing.hidden.new_empty(T, K, H)
    launch(
        _scaled_gate_up_kernel, grid_for(schedule, I // tile.rows), tile,
        packed(launch, hidden), packed(launch, gate_up),
        boxes_of(gate_up, tile.depth, 2, tile.rows, height=I), gate_up.input_scale,
        groups.pairs, schedule, packed(launch, act), down.input_scale,
        H=H, I=I, K=K, TILE_T=tile.tokens, TAIL_T=tile.tail, IN_PLACE=tile.in_place,
    )  # fmt: skip
    tile = launch.tile(scaled_down, mean, H, I, down.format, launch.card)
    if tile.tokens != tile_tokens:
        schedule = groups.schedule(launch, tile.tokens)
    depth = tile.depth if down.format.is_block_scaled else min(tile.depth, act.format.block_columns)
    launch(
        _scaled_down_kernel, grid_for(schedule, H // tile.rows), tile,
        packed(launch, act), *(boxes_of(act, depth, n or 64) for n in (tile.tokens, tile.tail)),
        packed(launch, down), boxes_of(down, depth, 1, tile.rows, height=H), down.input_scale,
        routing.gates, groups.pairs, schedule, partials,
        H=H, I=I, TILE_T=tile.tokens, TAIL_T=tile.tail, IN_PLACE=tile.in_place,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale, num_live=num_live)
