"""The expert layer of a long prefill, with operands fetched by the bulk copy engine (TMA).

That frees the threads from addressing, and their registers for a wider tile. It copies only
adjacent rows, so unlike in `moe_prefill`, act [T * K, I] is sorted by expert. The other tensors are
those of `moe_decode` and `roster`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from warpdecode.kernels.gemm.dequant import Packed
from warpdecode.kernels.gemm.loops import dot_bulk, narrow, swiglu
from warpdecode.kernels.moe.combine import sum_partials
from warpdecode.kernels.moe.token_lists import make_groups, make_spans, read_span
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile
from warpdecode.kernels.warp_decode import tiles as expert_tiles
from warpdecode.weights.formats import Weight


@triton.jit
def _own_span(spans, groups):
    """The grid is (spans of a band, boxes, bands).

    So the programs that read the same weights start together, and all but one find them in L2.
    """
    return read_span(spans, tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), groups)


@triton.jit
def _gate_up_tile(
    hidden, gate_up, boxes, gates, act, expert, pairs, count, first,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    TILE_N: tl.constexpr = boxes.block_shape[1]
    t, neuron = tl.arange(0, TILE_T), tl.program_id(1) * TILE_N
    tokens = hidden + (tl.load(pairs + t, t < count, 0) // K).to(tl.int64) * H
    sums = dot_bulk(gate_up, boxes, 2 * expert, neuron, (tokens, t < count), H, I, TILE_T, TILE_K)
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
    sums = dot_bulk(down, boxes, expert, output, (act, first), I, H, TILE_T, act.block_shape[1])
    pair, n = tl.load(pairs + t, t < count, 0), output + tl.arange(0, TILE_N)[:, None]
    tl.store(partials + pair.to(tl.int64) * H + n, narrow(sums, partials), t < count)


@triton.jit(do_not_specialize=["gates"])
def _bulk_gate_up_kernel(
    hidden, gate_up, boxes, gates, groups, spans, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_T: tl.constexpr, TAIL_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a box of neurons for a span, with gate and up in one product."""
    tl.static_assert(TAIL_T <= TILE_T)
    wait(PDL)
    expert, pairs, count, first = _own_span(spans, groups)
    if count > TAIL_T:
        _gate_up_tile(
            hidden, gate_up, boxes, gates, act, expert, pairs, count, first, H, I, K, TILE_T, TILE_K
        )
    elif count > 0:
        _gate_up_tile(
            hidden, gate_up, boxes, gates, act, expert, pairs, count, first, H, I, K, TAIL_T, TILE_K
        )


@triton.jit
def _bulk_down_kernel(
    act, act_tail, down, boxes, groups, spans, partials,
    H: tl.constexpr, I: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns a box of outputs for a span, in partials [T * K, H] bf16."""
    TAIL_T: tl.constexpr = act_tail.block_shape[0]
    tl.static_assert(act.block_shape[0] >= TAIL_T)
    wait(PDL)
    expert, pairs, count, first = _own_span(spans, groups)
    if count > TAIL_T:
        _down_tile(act, down, boxes, partials, expert, pairs, count, first, H, I)
    elif count > 0:
        _down_tile(act_tail, down, boxes, partials, expert, pairs, count, first, H, I)


def _with_boxes(
    launch: Launcher, weight: Weight, height: int, tile: Tile
) -> tuple[Packed, TensorDescriptor]:
    """A weight of many matrices, as `dot_bulk` takes it."""
    packed = launch.packed(weight)
    columns = packed.data.shape[1]  # Fewer than the weight's, if they hold words of codes.
    box = [tile.matrices, tile.rows, tile.depth * columns // weight.shape[1]]
    return packed, TensorDescriptor.from_tensor(packed.data.view(-1, height, columns), box)


def suits(launch: Launcher, routing: Routing, experts: Experts) -> bool:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    group_size = expert_tiles.mean_group(T, K, E)
    return expert_tiles.suits_bulk(group_size, H, I, experts.gate_up.format, launch.generation)


def bulk(launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    groups, counts = make_groups(launch, routing.ids, E)
    act, partials = routing.hidden.new_empty(T * K, I), routing.hidden.new_empty(T, K, H)
    tile = launch.tile(expert_tiles.bulk_gate_up, H, I, experts.gate_up.format, launch.generation)
    spans, span_size = make_spans(launch, counts, routing.ids, tile.tokens), tile.tokens
    launch(
        _bulk_gate_up_kernel, (spans.shape[1], I // tile.rows, len(spans)), tile,
        routing.hidden, *_with_boxes(launch, experts.gate_up, I, tile), routing.gates,
        groups, spans, act, H=H, I=I, K=K, TILE_T=tile.tokens, TAIL_T=tile.tail, TILE_K=tile.depth,
    )  # fmt: skip
    group_size = expert_tiles.mean_group(T, K, E)
    tile = launch.tile(expert_tiles.bulk_down, group_size, H, I, experts.down.format)
    if tile.tokens != span_size:
        spans = make_spans(launch, counts, routing.ids, tile.tokens)
    launch(
        _bulk_down_kernel, (spans.shape[1], H // tile.rows, len(spans)), tile,
        *(TensorDescriptor.from_tensor(act, [n, tile.depth]) for n in (tile.tokens, tile.tail)),
        *_with_boxes(launch, experts.down, H, tile), groups, spans, partials, H=H, I=I,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale)
