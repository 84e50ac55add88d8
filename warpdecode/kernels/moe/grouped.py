"""The expert layer for many tokens, organised by expert: group, two grouped GEMMs, combine.

The tensors are as in `warp_decode/__init__.py` and `token_lists.py`.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import packed
from warpdecode.kernels.gemm.loops import dot_tile, narrow, row_tile, swiglu_tile
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.gemm.tiles import for_format, in_one_block, wide_tile
from warpdecode.kernels.moe.token_lists import find_tile, make_groups, mean_group, most_tiles
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, cdiv
from warpdecode.weights.formats import Format


@triton.jit
def _claim_tile(groups, counts, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr):
    """Return this program's tile, which is empty if the routing needs fewer than the grid has."""
    expert, start, count, _ = find_tile(tl.program_id(1), counts, num_tokens, E, TILE_T)
    return expert.to(tl.int64), groups + start, count


@triton.jit
def _gate_up_tile(
    hidden, gate_up, gates, act, expert, pairs, count,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    n, safe_n = row_tile(tl.program_id(0), I, TILE_N)
    live = tl.arange(0, TILE_T) < count
    pair = tl.load(pairs + tl.arange(0, TILE_T), live, 0).to(tl.int64)
    rows = expert * 2 * I + safe_n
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


def _group_size(mean: int, format: Format) -> int:
    """A token tile that holds an average expert's whole group, with room for uneven routing."""
    if format.bits < 16 and mean == 16:
        return 32
    return 16 if mean <= 8 else 64 if mean <= 64 else 128


def _grouped(tile: Tile, format: Format) -> Tile:
    """Packed weights leave the tensor cores no time to spare for padding."""
    tail = min(tile.tokens // 2, 32) if format.bits < 16 and tile.tokens > 16 else 0
    return replace(for_format(tile, format), tail=tail)


def grouped_gate_up(mean: int, hidden_size: int, format: Format) -> Tile:
    if format.bits < 16 and mean >= 128:  # As `wide_tile`, for gate and up together.
        return Tile(64, in_one_block(128, format), tokens=128, tail=32, stages=2, matrices=2)
    if format.bits == 4 and 16 <= mean <= 32:  # Two warps are faster in FP4.
        return Tile(32, 128, tokens=32, tail=16, warps=2, stages=3, registers=200, matrices=2)
    tokens = _group_size(mean, format)
    tile = Tile(rows=64, depth=64, tokens=tokens, stages=3 if tokens == 128 else 4, matrices=2)
    return _grouped(tile, format)


def grouped_down(mean: int, width: int, format: Format) -> Tile:
    if format.bits < 16 and mean >= 256:
        return replace(wide_tile(format), tail=64)
    tokens = _group_size(mean, format)
    rows = 64 if format.bits < 16 and tokens < 128 else 128
    tile = Tile(rows, depth=64, tokens=tokens, warps=8 if tokens == 128 else 4, stages=3)
    return _grouped(tile, format)


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    groups, counts = make_groups(launch, routing.ids, E)
    act, partials = routing.hidden.new_empty(T * K, I), routing.hidden.new_empty(T, K, H)

    def grid(tile: Tile, width: int) -> tuple[int, int]:
        return cdiv(width, tile.rows), most_tiles(T * K, E, tile.tokens)

    group_size = mean_group(routing, E)
    tile = launch.tile(grouped_gate_up, group_size, H, experts.gate_up.format)
    launch(
        _grouped_gate_up_kernel, grid(tile, I), tile,
        routing.hidden, packed(launch, experts.gate_up), routing.gates, groups, counts, act, T,
        H=H, I=I, K=K, E=E, TILE_N=tile.rows, TILE_T=tile.tokens, TAIL_T=tile.tail,
        TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(grouped_down, group_size, I, experts.down.format)
    launch(
        _grouped_down_kernel, grid(tile, H), tile,
        act, packed(launch, experts.down), groups, counts, partials, T,
        H=H, I=I, E=E, TILE_N=tile.rows, TILE_T=tile.tokens, TAIL_T=tile.tail,
        TILE_K=tile.depth,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale)
