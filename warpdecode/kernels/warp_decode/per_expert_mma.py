"""Warp decode by expert: a weight row is read and decoded once for up to 8 tokens.

The pairs come from the padded lists of `moe/token_lists.py`, and the sums go to partials [T, K, H].
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm import mma
from warpdecode.kernels.gemm.dequant import packed, scale_rows
from warpdecode.kernels.gemm.loops import narrow, swiglu
from warpdecode.kernels.gemm.mma import dot_pieces, finish_rows, load_fragments, start_rows
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.moe.token_lists import make_padded_lists
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import bucket, cdiv
from warpdecode.kernels.warp_decode import tiles

_EVICT = tl.constexpr("evict_first")  # Few experts have a second tile to read a row again.


@triton.jit
def _per_expert_mma_gate_up_kernel(
    hidden, gate_up, owners, lists, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, TILES: tl.constexpr,
    DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, tile) owns 8 neurons of each pair in a tile.

    Never `release` here: the down kernel reads the lists early, and relies on this wait for them.
    """
    tile = tl.program_id(1)
    wait(PDL)
    num_tiles, expert = tl.load(owners + TILES), tl.load(owners + tile)
    pair = tl.load(lists + tile * 8 + tl.arange(0, 8))
    if tile < num_tiles:
        r = tl.arange(0, 16)
        rows = (expert * 2 * I + r // 8 * I + tl.program_id(0) * 8 + r % 8).to(tl.int64)
        loaded = start_rows(gate_up, rows, H, DEPTH, W, _EVICT)
        factor = scale_rows(gate_up, rows[:, None], 1.0)
        pair_gate = tl.load(gates + pair, pair >= 0, 0.0)[None, :]
        tokens = tl.maximum(pair, 0) // K
        sums = factor * finish_rows(gate_up, rows, loaded, hidden, tokens, H, DEPTH, W, _EVICT)
        gate, up = sums.reshape(2, 8, 8).permute(1, 2, 0).split()
        n = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
        at = act + pair[None, :] * I + n
        tl.store(at, narrow(pair_gate * swiglu(gate, up), act), pair[None, :] >= 0)


@triton.jit
def _per_expert_mma_down_kernel(
    act, down, owners, lists, partials, H: tl.constexpr, I: tl.constexpr, TILES: tl.constexpr,
    DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """In program (j, tile), each warp owns 16 outputs of each pair in a tile."""
    tile = tl.program_id(1)
    num_tiles, expert = tl.load(owners + TILES), tl.load(owners + tile).to(tl.int64)
    pair = tl.load(lists + tile * 8 + tl.arange(0, 8))
    if tile < num_tiles:
        n = (tl.program_id(0) * W + tl.arange(0, W)[:, None]) * 16 + tl.arange(0, 16)[None, :]
        rows = expert * H + (n if H % (16 * W) == 0 else tl.minimum(n, H - 1))
        piece = tl.zeros((W,), tl.int32)
        loaded = load_fragments(down, rows, piece, I, DEPTH, I % DEPTH != 0, _EVICT)
        wait(PDL)
        sources = tl.maximum(pair, 0)[None, :].broadcast_to(W, 8)
        sums = dot_pieces(down, rows, piece, loaded, act, sources, I, DEPTH, 1, _EVICT)
        sums *= scale_rows(down, rows[:, :, None], 1.0)
        pairs, n = pair[None, None, :], n[:, :, None]
        tl.store(partials + pairs * H + n, sums, (pairs >= 0) & (n < H))


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    owners, lists = make_padded_lists(launch, routing.ids, E, num_live, mma.TOKENS)
    act, partials = routing.hidden.new_empty(T * K, I), x.new_empty(T, K, H)
    sizes, most_tiles = {"H": H, "I": I, "TILES": len(lists)}, min(len(lists), T * K)
    tile = launch.tile(tiles.mma_gate_up, bucket(T), H, experts.gate_up.format)
    launch(
        _per_expert_mma_gate_up_kernel, (I // 8, most_tiles), tile,
        routing.hidden, packed(launch, experts.gate_up), owners, lists, routing.gates, act,
        **sizes, K=K, DEPTH=tile.depth, W=tile.warps,
    )  # fmt: skip
    tile = launch.tile(tiles.mma_down, bucket(T), I, experts.down.format, launch.card)
    launch(
        _per_expert_mma_down_kernel, (cdiv(H, mma.ROWS * tile.warps), most_tiles), tile,
        act, packed(launch, experts.down), owners, lists, partials,
        **sizes, DEPTH=tile.depth, W=tile.warps,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale, num_live=num_live)
