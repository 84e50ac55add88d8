"""The expert layer of a long prefill, with operands fetched by the Tensor Memory Accelerator.

That frees the threads from addressing, and their registers for a wider tile. TMA copies only boxes
of adjacent rows, so act [T * K, I] is sorted by expert. The other tensors are as in `grouped.py`.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from warpdecode.kernels.gemm.dequant import Packed, packed
from warpdecode.kernels.gemm.loops import dot_tma, narrow, swiglu
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.gemm.tiles import in_one_block, wide_tile
from warpdecode.kernels.moe.token_lists import make_groups, make_schedule, mean_group, own_tile
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile
from warpdecode.weights.formats import Format, Weight


@triton.jit
def _gate_up_tile(
    hidden, gate_up, boxes, gates, act, expert, pairs, count, first,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    TILE_N: tl.constexpr = boxes.block_shape[1]
    t, neuron = tl.arange(0, TILE_T), tl.program_id(1) * TILE_N
    tokens = hidden + (tl.load(pairs + t, t < count, 0) // K).to(tl.int64) * H
    sums = dot_tma(gate_up, boxes, 2 * expert, neuron, (tokens, t < count), H, I, TILE_T, TILE_K)
    gate, up = sums.reshape(2, TILE_N, TILE_T).permute(1, 2, 0).split()
    t, n = t[None, :], neuron + tl.arange(0, TILE_N)[:, None]
    result = swiglu(gate, up) * tl.load(gates + tl.load(pairs + t, t < count, 0))
    tl.store(act + (first + t).to(tl.int64) * I + n, narrow(result, act), t < count)


@triton.jit
def _down_tile(
    act, down, boxes, partials, expert, pairs, count, first, H: tl.constexpr, I: tl.constexpr
):
    TILE_N: tl.constexpr = boxes.block_shape[1]
    TILE_T: tl.constexpr = act.block_shape[0]
    t, output = tl.arange(0, TILE_T)[None, :], tl.program_id(1) * TILE_N
    # Tokens past the count are the next expert's. Their sums are not stored.
    sums = dot_tma(down, boxes, expert, output, (act, first), I, H, TILE_T, act.block_shape[1])
    pair, n = tl.load(pairs + t, t < count, 0), output + tl.arange(0, TILE_N)[:, None]
    tl.store(partials + pair.to(tl.int64) * H + n, narrow(sums, partials), t < count)


@triton.jit(do_not_specialize=["gates"])
def _grouped_tma_gate_up_kernel(
    hidden, gate_up, boxes, gates, groups, schedule, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_T: tl.constexpr, TAIL_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a box of neurons for a tile of pairs, with gate and up in one product."""
    tl.static_assert(TAIL_T <= TILE_T)
    wait(PDL)
    expert, pairs, count, first = own_tile(schedule, groups)
    if count > TAIL_T:
        _gate_up_tile(
            hidden, gate_up, boxes, gates, act, expert, pairs, count, first, H, I, K, TILE_T, TILE_K
        )
    elif count > 0:
        _gate_up_tile(
            hidden, gate_up, boxes, gates, act, expert, pairs, count, first, H, I, K, TAIL_T, TILE_K
        )


@triton.jit
def _grouped_tma_down_kernel(
    act, act_tail, down, boxes, groups, schedule, partials,
    H: tl.constexpr, I: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a box of outputs for a tile of pairs, in partials [T * K, H] bf16."""
    TAIL_T: tl.constexpr = act_tail.block_shape[0]
    tl.static_assert(act.block_shape[0] >= TAIL_T)
    wait(PDL)
    expert, pairs, count, first = own_tile(schedule, groups)
    if count > TAIL_T:
        _down_tile(act, down, boxes, partials, expert, pairs, count, first, H, I)
    elif count > 0:
        _down_tile(act_tail, down, boxes, partials, expert, pairs, count, first, H, I)


def _with_boxes(
    launch: Launcher, weight: Weight, height: int, tile: Tile
) -> tuple[Packed, TensorDescriptor]:
    """A weight of many matrices, as `dot_tma` takes it."""
    codes = packed(launch, weight)
    columns = codes.data.shape[1]  # Fewer than the weight's, if they hold words of codes.
    box = [tile.matrices, tile.rows, tile.depth * columns // weight.shape[1]]
    return codes, TensorDescriptor.from_tensor(codes.data.view(-1, height, columns), box)


def tma_gate_up(hidden_size: int, width: int, format: Format, card: Card) -> Tile:
    if format.bits == 16:  # Tokens are on the M axis, where Hopper takes no fewer than 64.
        return Tile(rows=128, depth=64, tokens=128, tail=64, warps=8, stages=4, matrices=2)
    tail = 32 if card.is_hopper else 64  # On Blackwell the narrower one can spill.
    return replace(wide_tile(format), tokens=128, tail=tail, stages=4, matrices=2)


def tma_down(mean: int, hidden_size: int, width: int, format: Format) -> Tile:
    if format.bits == 16:
        # With short rows, two programs share an SM, so that one multiplies while the other stores.
        if width <= 1024 or hidden_size % 256:
            return Tile(rows=128, depth=64, tokens=128, tail=64, stages=3)
        return Tile(rows=256, depth=64, tokens=128, tail=64, warps=8, stages=4)
    if mean >= 256:
        return replace(wide_tile(format), tail=64)
    tile = replace(wide_tile(format), tokens=128, tail=32)
    if format.bits == 8:
        return replace(tile, rows=128, depth=in_one_block(128, format), stages=2)
    return tile


def suits(card: Card, routing: Routing, experts: Experts) -> bool:
    """With smaller groups, memory is the limit anyway. The tiles have no mask on their rows."""
    E, H, I = experts.sizes
    rows = tma_gate_up(H, I, experts.gate_up.format, card).rows
    return card.has_tma and mean_group(routing, E) >= 128 and H % 128 == I % rows == 0


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    groups, counts = make_groups(launch, routing.ids, E)
    act, partials = routing.hidden.new_empty(T * K, I), routing.hidden.new_empty(T, K, H)
    tile = launch.tile(tma_gate_up, H, I, experts.gate_up.format, launch.card)
    schedule, tile_tokens = make_schedule(launch, counts, routing.ids, tile.tokens), tile.tokens
    launch(
        _grouped_tma_gate_up_kernel, (schedule.shape[1], I // tile.rows, len(schedule)), tile,
        routing.hidden, *_with_boxes(launch, experts.gate_up, I, tile), routing.gates, groups,
        schedule, act, H=H, I=I, K=K, TILE_T=tile.tokens, TAIL_T=tile.tail, TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(tma_down, mean_group(routing, E), H, I, experts.down.format)
    if tile.tokens != tile_tokens:
        schedule = make_schedule(launch, counts, routing.ids, tile.tokens)
    launch(
        _grouped_tma_down_kernel, (schedule.shape[1], H // tile.rows, len(schedule)), tile,
        *(TensorDescriptor.from_tensor(act, [n, tile.depth]) for n in (tile.tokens, tile.tail)),
        *_with_boxes(launch, experts.down, H, tile), groups, schedule, partials, H=H, I=I,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale)
