"""Warp decode's shared-rows form: a weight row is read and decoded once for up to 8 tokens.

The tensors are those of `moe_decode` and `roster`, and partials [T, K, H] fp32.
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm import mma as fragments
from warpdecode.kernels.gemm.dequant import scale_rows
from warpdecode.kernels.gemm.loops import narrow, swiglu
from warpdecode.kernels.gemm.mma import dot_pieces, finish_rows, load_fragments, start_rows
from warpdecode.kernels.moe.combine import sum_partials
from warpdecode.kernels.moe.token_lists import make_roster
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime import tiles
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import cdiv
from warpdecode.kernels.warp_decode import tiles as expert_tiles

_EVICT = tl.constexpr("evict_first")  # Few experts have a second line to read a row again.


@triton.jit
def _warp_shared_gate_up_kernel(
    hidden, gate_up, woken, members, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, LINES: tl.constexpr,
    DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, line) owns 8 neurons of each pair in a line.

    Never `release` here: the down kernel reads the roster early, and relies on this wait for it.
    """
    line = tl.program_id(1)
    wait(PDL)
    num_lines, expert = tl.load(woken + LINES), tl.load(woken + line)
    pair = tl.load(members + line * 8 + tl.arange(0, 8))
    if line < num_lines:
        r = tl.arange(0, 16)
        rows = (expert * 2 * I + r // 8 * I + tl.program_id(0) * 8 + r % 8).to(tl.int64)
        loaded = start_rows(gate_up, rows, H, DEPTH, W, _EVICT)
        factor = scale_rows(gate_up, rows[:, None], 1.0)
        share = tl.load(gates + pair, pair >= 0, 0.0)[None, :]
        tokens = tl.maximum(pair, 0) // K
        sums = factor * finish_rows(gate_up, rows, loaded, hidden, tokens, H, DEPTH, W, _EVICT)
        gate, up = sums.reshape(2, 8, 8).permute(1, 2, 0).split()
        n = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None]
        tl.store(
            act + pair[None, :] * I + n, narrow(share * swiglu(gate, up), act), pair[None, :] >= 0
        )


@triton.jit
def _warp_shared_down_kernel(
    act, down, woken, members, partials, H: tl.constexpr, I: tl.constexpr, LINES: tl.constexpr,
    DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """In program (j, line), each warp owns 16 outputs of each pair in a line."""
    line = tl.program_id(1)
    num_lines, expert = tl.load(woken + LINES), tl.load(woken + line).to(tl.int64)
    pair = tl.load(members + line * 8 + tl.arange(0, 8))
    if line < num_lines:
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


def shared_rows(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    woken, members = make_roster(launch, routing.ids, E, num_live, fragments.TOKENS)
    act, partials = routing.hidden.new_empty(T * K, I), x.new_empty(T, K, H)
    sizes, most_lines = {"H": H, "I": I, "LINES": len(members)}, min(len(members), T * K)
    tile = launch.tile(expert_tiles.shared_gate_up, tiles.bucket(T), H, experts.gate_up.format)
    launch(
        _warp_shared_gate_up_kernel, (I // 8, most_lines), tile,
        routing.hidden, launch.packed(experts.gate_up), woken, members, routing.gates, act,
        **sizes, K=K, DEPTH=tile.depth, W=tile.warps,
    )  # fmt: skip
    tile = launch.tile(
        expert_tiles.shared_down, tiles.bucket(T), I, experts.down.format, launch.generation
    )
    launch(
        _warp_shared_down_kernel, (cdiv(H, fragments.ROWS * tile.warps), most_lines), tile,
        act, launch.packed(experts.down), woken, members, partials,
        **sizes, DEPTH=tile.depth, W=tile.warps,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale, num_live=num_live)
