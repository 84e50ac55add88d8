"""Warp decode's shared rows for large batches: a row in shared memory serves 16 or 32 tokens.

The tensors are those of `moe_decode` and `roster`.
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels import tiles
from warpdecode.kernels.fragments import as_two_terms, restore_nan
from warpdecode.kernels.launch import Launcher, wait
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.partials import sum_partials
from warpdecode.kernels.products import dot_at_once, dot_tile, narrow, row_tile, swiglu_tile
from warpdecode.kernels.roster import make_roster
from warpdecode.kernels.tiles import cdiv


@triton.jit
def _read_line(woken, members, line, num_lines, LINE: tl.constexpr):
    expert = tl.load(woken + line, line < num_lines, 0).to(tl.int64)
    return expert, tl.load(members + line * LINE + tl.arange(0, LINE), line < num_lines, -1)


@triton.jit
def _warp_tiled_gate_up_kernel(
    hidden, gate_up, woken, members, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, LINES: tl.constexpr, LINE: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, i, line) owns TILE_N neurons of each pair in a line of token tile i.

    Never `release` here: the down kernel reads the roster early, and relies on this wait for it.
    """
    tile, line = tl.program_id(1), tl.program_id(2)
    woken += tile * (LINES + 1)
    n, safe_n = row_tile(tl.program_id(0), I, TILE_N)
    wait(PDL)
    num_lines = tl.load(woken + LINES)
    expert, pair = _read_line(woken, members + tile * LINES * LINE, line, LINES, LINE)
    if line < num_lines:
        rows, live = expert * 2 * I + safe_n, pair >= 0
        share = tl.load(gates + pair, live, 0.0)[None, :]
        result = swiglu_tile(gate_up, rows, rows + I, hidden + pair // K * H, live, H, TILE_K)
        mask = live[None, :] & (n[:, None] < I)
        tl.store(act + pair[None, :] * I + n[:, None], narrow(share * result, act), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def _warp_tiled_down_kernel(
    act, down, woken, members, partials, num_tokens,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, LINES: tl.constexpr, LINE: tl.constexpr,
    SPLITS: tl.constexpr, TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, i, s) owns TILE_N outputs of each token of tile i, over every SPLITS-th line.

    A product with zeros and ones adds each line's sums to its tokens' totals, which end in
    partials [T, SPLITS, H].
    """
    tile, split = tl.program_id(1), tl.program_id(2)
    woken += tile * (LINES + 1)
    members += tile * LINES * LINE
    n, safe_n = row_tile(tl.program_id(0), H, TILE_N)
    t, num_lines = tile * TILE_T + tl.arange(0, TILE_T)[None, :], tl.load(woken + LINES)
    following = _read_line(woken, members, split, num_lines, LINE)
    totals = tl.zeros((TILE_N, TILE_T), tl.float32)
    wait(PDL)
    for line in range(split, num_lines, SPLITS):
        expert, pair = following
        following = _read_line(woken, members, line + SPLITS, num_lines, LINE)
        sums = dot_tile(down, expert * H + safe_n, act + pair * I, pair >= 0, 0, 1, I, TILE_K)
        token = tl.where(pair >= 0, pair // K, -1)
        ones = tl.where(tl.join(token, token).reshape(2 * LINE, 1) == t, 1.0, 0.0)
        terms = as_two_terms(sums).reshape(TILE_N, 2 * LINE)
        totals = dot_at_once(down, terms, ones.to(tl.bfloat16), totals)
    at, mask = partials + (t * SPLITS + split) * H + n[:, None], (t < num_tokens) & (n[:, None] < H)
    tl.store(at, restore_nan(totals), mask)


def tiled_rows(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    mean_group = tiles.bucket(tiles.bucket(T, high=128) * K // E)
    tile = launch.tile(tiles.tiled_gate_up, mean_group, experts.gate_up.format)
    woken, members, size = make_roster(launch, routing.ids, E, num_live, tile.tokens)
    num_tiles, lines, line = members.shape
    act = routing.hidden.new_empty(T * K, I)
    sizes = {"H": H, "I": I, "K": K, "LINES": lines, "LINE": line}
    launch(
        _warp_tiled_gate_up_kernel, (cdiv(I, tile.rows), num_tiles, lines), tile,
        routing.hidden, launch.packed(experts.gate_up), woken, members, routing.gates, act,
        **sizes, TILE_N=tile.rows, TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(tiles.tiled_down, size, line, H, experts.down.format, launch.num_sms)
    partials = x.new_empty(T, tile.splits, H)
    launch(
        _warp_tiled_down_kernel, (cdiv(H, tile.rows), num_tiles, tile.splits), tile,
        act, launch.packed(experts.down), woken, members, partials, T,
        **sizes, SPLITS=tile.splits, TILE_N=tile.rows, TILE_T=size, TILE_K=tile.depth,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale)
