"""Warp decode for a few tokens: each reads its own experts' rows, on CUDA cores."""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import packed, scale_rows
from warpdecode.kernels.gemm.loops import dot_rows, load_inputs, load_rows, narrow, row_tile, swiglu
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import cdiv
from warpdecode.kernels.warp_decode import tiles

# The tokens that share a row read it at the same time, so it need not stay in L2.
_EVICT = tl.constexpr("evict_first")


@triton.jit
def _per_token_gate_up_kernel(
    hidden, gate_up, ids, gates, act, H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (pair, j) owns TILE_N neurons of one (token, expert) pair.

    Pairs are the fastest grid axis, so tokens that share an expert read its rows together, from L2.
    Never `release` here: the down kernel reads `ids` early, and relies on this wait for them.
    """
    pair = tl.program_id(0)
    n, safe_n = row_tile(tl.program_id(1), I, TILE_N)
    wait(PDL)
    rows = tl.load(ids + pair).to(tl.int64) * 2 * I + safe_n
    gate_rows = load_rows(gate_up, rows, H, TILE_K, _EVICT)
    up_rows = load_rows(gate_up, rows + I, H, TILE_K, _EVICT)
    pair_gate = tl.load(gates + pair)
    gate, up = scale_rows(gate_up, rows, 1.0), scale_rows(gate_up, rows + I, 1.0)
    inputs = load_inputs(hidden + tl.full((1, 1), H, tl.int32) * (pair // K), H, TILE_K)
    gate, up = gate * dot_rows(gate_up, gate_rows, inputs), up * dot_rows(gate_up, up_rows, inputs)
    result = pair_gate * swiglu(gate, up)
    tl.store(act + pair * I + n, narrow(result, act), n < I)


@triton.jit
def _per_token_down_kernel(
    act, down, ids, x, scale, H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, j) owns TILE_N outputs of token t. It sums K experts, and writes once."""
    release(PDL)
    t = tl.program_id(0)
    n, safe_n = row_tile(tl.program_id(1), H, TILE_N)
    rank = tl.arange(0, triton.next_power_of_2(K))[:, None]
    pair = t * K + tl.minimum(rank, K - 1)
    rows = tl.load(ids + pair).to(tl.int64) * H + safe_n[None, :]
    loaded, factor = load_rows(down, rows, I, TILE_K, _EVICT), scale_rows(down, rows, scale)
    wait(PDL)
    inputs = load_inputs(act + pair[:, :, None] * I, I, TILE_K)
    residual = tl.load(x + t * H + n, n < H)
    by_expert = tl.where(rank < K, factor * dot_rows(down, loaded, inputs), 0.0)
    tl.store(x + t * H + n, residual + tl.sum(by_expert, 0), n < H)


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float
) -> None:
    (T, K), (_, H, I) = routing.ids.shape, experts.sizes
    act = routing.hidden.new_empty(T * K, I)
    tile = launch.tile(tiles.per_token_gate_up, min(T, 2), H, experts.gate_up.format, launch.card)
    launch(
        _per_token_gate_up_kernel, (T * K, cdiv(I, tile.rows)), tile,
        routing.hidden, packed(launch, experts.gate_up), routing.ids, routing.gates, act,
        H=H, I=I, K=K, TILE_N=tile.rows, TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(tiles.per_token_down, I, K, experts.down.format)
    launch(
        _per_token_down_kernel, (T, cdiv(H, tile.rows)), tile,
        act, packed(launch, experts.down), routing.ids, x, scale,
        H=H, I=I, K=K, TILE_N=tile.rows, TILE_K=tile.depth,
    )  # fmt: skip
