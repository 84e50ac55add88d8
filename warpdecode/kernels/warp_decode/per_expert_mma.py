"""Warp decode by expert: a weight row is read and decoded once for up to 8 tokens.

The pairs come from the padded lists of `moe/token_lists.py`, and the sums go to partials [T, K, H].
"""

from functools import partial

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
def _gate_up_tile(
    hidden, gate_up, expert, pair, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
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
def _per_expert_mma_gate_up_kernel(
    hidden, gate_up, shared, owners, lists, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, E: tl.constexpr, TILES: tl.constexpr,
    DEPTH: tl.constexpr, SHARED_DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, tile) owns 8 neurons of each pair in a tile.

    Never `release` here: the down kernel reads the lists early, and relies on this wait for them.
    """
    tile = tl.program_id(1)
    wait(PDL)
    num_tiles, expert = tl.load(owners + TILES), tl.load(owners + tile)
    pair = tl.load(lists + tile * 8 + tl.arange(0, 8))
    if tile < num_tiles:
        if SHARED_DEPTH > 0 and expert == E - 1:
            _gate_up_tile(hidden, shared, 0, pair, gates, act, H, I, K, SHARED_DEPTH, W)
        else:
            _gate_up_tile(hidden, gate_up, expert, pair, gates, act, H, I, K, DEPTH, W)


@triton.jit
def _down_tile(
    act, down, expert, pair, partials,
    H: tl.constexpr, I: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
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


@triton.jit
def _per_expert_mma_down_kernel(
    act, down, shared, owners, lists, partials,
    H: tl.constexpr, I: tl.constexpr, E: tl.constexpr, TILES: tl.constexpr,
    DEPTH: tl.constexpr, SHARED_DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """In program (j, tile), each warp owns 16 outputs of each pair in a tile."""
    tile = tl.program_id(1)
    num_tiles, expert = tl.load(owners + TILES), tl.load(owners + tile).to(tl.int64)
    pair = tl.load(lists + tile * 8 + tl.arange(0, 8))
    if tile < num_tiles:
        if SHARED_DEPTH > 0 and expert == E - 1:
            _down_tile(act, shared, 0, pair, partials, H, I, SHARED_DEPTH, W, PDL)
        else:
            _down_tile(act, down, expert, pair, partials, H, I, DEPTH, W, PDL)


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    """A shared expert's tiles are like any other's, so it is apart only if its format differs."""
    (T, K), (E, H, I), shared = routing.ids.shape, experts.sizes, experts.shared
    owners, lists = make_padded_lists(launch, routing.ids, E, num_live, mma.TOKENS)
    act, partials = routing.hidden.new_empty(T * K, I), x.new_empty(T, K, H)
    sizes, most_tiles = {"H": H, "I": I, "E": E, "TILES": len(lists)}, min(len(lists), T * K)
    rule = partial(launch.tile, tiles.mma_gate_up, bucket(T), H)
    tile, depth = rule(experts.gate_up.format), rule(shared.gate_up.format).depth if shared else 0
    launch(
        _per_expert_mma_gate_up_kernel, (I // 8, most_tiles), tile,
        routing.hidden, packed(launch, experts.gate_up), shared and packed(launch, shared.gate_up),
        owners, lists, routing.gates, act,
        **sizes, K=K, DEPTH=tile.depth, SHARED_DEPTH=depth, W=tile.warps,
    )  # fmt: skip
    rule = partial(launch.tile, tiles.mma_down, bucket(T), I)
    tile = rule(experts.down.format, launch.card)
    depth = rule(shared.down.format, launch.card).depth if shared else 0
    launch(
        _per_expert_mma_down_kernel, (cdiv(H, mma.ROWS * tile.warps), most_tiles), tile,
        act, packed(launch, experts.down), shared and packed(launch, shared.down), owners, lists,
        partials, **sizes, DEPTH=tile.depth, SHARED_DEPTH=depth, W=tile.warps,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale, num_live=num_live)
