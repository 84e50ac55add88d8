"""The expert layer for many tokens, organised by expert: group, two grouped GEMMs, combine.

The tensors are those of `moe_decode` and `roster`.
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.loops import dot_tile, narrow, row_tile, swiglu_tile
from warpdecode.kernels.moe.combine import sum_partials
from warpdecode.kernels.moe.token_lists import find_span, make_groups, most_spans
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime import tiles
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import cdiv
from warpdecode.kernels.warp_decode import tiles as expert_tiles


@triton.jit
def _claim_tile(groups, counts, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr):
    """Return this program's span, which is empty if the routing needs fewer than the grid has."""
    expert, start, count, _ = find_span(tl.program_id(1), counts, num_tokens, E, TILE_T)
    return expert.to(tl.int64), groups + start, count


@triton.jit
def _gate_up_tile(
    hidden, gate_up, gates, act, expert, pairs, count,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    n, safe_n = row_tile(tl.program_id(0), I, TILE_N)
    live = tl.arange(0, TILE_T) < count
    pair, rows = (
        tl.load(pairs + tl.arange(0, TILE_T), live, 0).to(tl.int64),
        expert * 2 * I + safe_n,
    )
    result = swiglu_tile(gate_up, rows, rows + I, hidden + pair // K * H, live, H, TILE_K)
    result *= tl.load(gates + pair)[None, :]
    mask = live[None, :] & (n[:, None] < I)
    tl.store(act + pair[None, :] * I + n[:, None], narrow(result, act), mask)


@triton.jit
def _down_tile(
    act, down, partials, expert, pairs, count, H: tl.constexpr, I: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    n, safe_n = row_tile(tl.program_id(0), H, TILE_N)
    live = tl.arange(0, TILE_T) < count
    pair = tl.load(pairs + tl.arange(0, TILE_T), live, 0).to(tl.int64)
    acc = dot_tile(down, expert * H + safe_n, (act + pair * I, live), 0, 1, I, TILE_T, TILE_K)
    mask = live[None, :] & (n[:, None] < H)
    tl.store(partials + pair[None, :] * H + n[:, None], narrow(acc, partials), mask)


@triton.jit(do_not_specialize=["gates", "num_tokens"])
def _grouped_gate_up_kernel(
    hidden, gate_up, gates, groups, counts, act, num_tokens,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, E: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TAIL_T: tl.constexpr, TILE_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, tile) owns TILE_N neurons of one expert, for TILE_T of its pairs."""
    wait(PDL)
    expert, pairs, count = _claim_tile(groups, counts, num_tokens, E, TILE_T)
    if count > TAIL_T:
        _gate_up_tile(
            hidden, gate_up, gates, act, expert, pairs, count, H, I, K, TILE_N, TILE_T, TILE_K
        )
    elif TAIL_T > 0 and count > 0:
        _gate_up_tile(
            hidden, gate_up, gates, act, expert, pairs, count, H, I, K, TILE_N, TAIL_T, TILE_K
        )


@triton.jit(do_not_specialize=["num_tokens"])
def _grouped_down_kernel(
    act, down, groups, counts, partials, num_tokens,
    H: tl.constexpr, I: tl.constexpr, E: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TAIL_T: tl.constexpr, TILE_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, tile) owns TILE_N outputs of TILE_T pairs, in partials [T * K, H] bf16."""
    wait(PDL)
    expert, pairs, count = _claim_tile(groups, counts, num_tokens, E, TILE_T)
    if count > TAIL_T:
        _down_tile(act, down, partials, expert, pairs, count, H, I, TILE_N, TILE_T, TILE_K)
    elif TAIL_T > 0 and count > 0:
        _down_tile(act, down, partials, expert, pairs, count, H, I, TILE_N, TAIL_T, TILE_K)


def grouped(launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    groups, counts = make_groups(launch, routing.ids, E)
    act, partials = routing.hidden.new_empty(T * K, I), routing.hidden.new_empty(T, K, H)

    def grid(tile: tiles.Tile, width: int) -> tuple[int, int]:
        return cdiv(width, tile.rows), most_spans(T * K, E, tile.tokens)

    group_size = expert_tiles.mean_group(T, K, E)
    tile = launch.tile(expert_tiles.grouped_gate_up, group_size, H, experts.gate_up.format)
    launch(
        _grouped_gate_up_kernel, grid(tile, I), tile,
        routing.hidden, launch.packed(experts.gate_up), routing.gates, groups, counts, act, T,
        H=H, I=I, K=K, E=E, TILE_N=tile.rows, TILE_T=tile.tokens, TAIL_T=tile.tail,
        TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(expert_tiles.grouped_down, group_size, I, experts.down.format)
    launch(
        _grouped_down_kernel, grid(tile, H), tile,
        act, launch.packed(experts.down), groups, counts, partials, T,
        H=H, I=I, E=E, TILE_N=tile.rows, TILE_T=tile.tokens, TAIL_T=tile.tail,
        TILE_K=tile.depth,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale)
