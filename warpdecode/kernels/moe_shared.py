"""Warp decode's shared-rows form: a weight row is read and decoded once for up to 8 tokens.

The tensors are those of `moe_decode` and `roster`, with one tile of tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels import fragments, tiles
from warpdecode.kernels.dequant import scale_rows
from warpdecode.kernels.fragments import (
    add_to_columns,
    after_loads,
    dot_fragments,
    finish_rows,
    load_fragments,
    load_tokens,
    restore_nan,
    start_rows,
)
from warpdecode.kernels.launch import Launcher, release, wait
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.partials import sum_partials
from warpdecode.kernels.products import narrow, row_tile, swiglu
from warpdecode.kernels.roster import make_roster
from warpdecode.kernels.tiles import cdiv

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
def _line_rows(woken, line, num_lines, n, H: tl.constexpr):
    """A warp past the last line rereads that one, for no tokens."""
    expert = tl.load(woken + tl.minimum(line, num_lines - 1), num_lines > 0, 0)
    return expert.to(tl.int64)[:, None] * H + n[None, :]


@triton.jit
def _own_pairs(
    members, first, num_lines, PIECES: tl.constexpr, SPLITS: tl.constexpr, W: tl.constexpr
):
    """The pairs in each thread's two columns of sums, in the round that begins at piece `first`."""
    thread = tl.arange(0, 32 * W)[:, None]
    line = (first + thread // 32) // PIECES * SPLITS + tl.program_id(1)
    return tl.load(
        members + line * 8 + thread % 4 * 2 + tl.arange(0, 2)[None, :], line < num_lines, -1
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _warp_shared_down_kernel(
    act, down, woken, members, out, scale, num_tokens,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, LINES: tl.constexpr, SPLITS: tl.constexpr,
    TILE_T: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, s) owns 16 outputs of every token, over every SPLITS-th line.

    Its warps take those lines' pieces in turn. `out` is x, or where H / 16 programs could not fill
    the card, partial sums [T, SPLITS, H].
    """
    release(PDL)
    split = tl.program_id(1)
    n, safe_n = row_tile(tl.program_id(0), H, 16)
    PIECES: tl.constexpr = (I + DEPTH - 1) // DEPTH
    RAGGED: tl.constexpr = I % DEPTH != 0
    warp, num_lines = tl.arange(0, W), tl.load(woken + LINES)
    rows = _line_rows(woken, warp // PIECES * SPLITS + split, num_lines, safe_n, H)
    loaded = load_fragments(down, rows, warp % PIECES, I, DEPTH, RAGGED, _EVICT)
    pairs = _own_pairs(members, 0, num_lines, PIECES, SPLITS, W)
    wait(PDL)
    totals = ()  # type: tuple[tl.tensor, ...]
    for _ in tl.static_range(TILE_T // 8):
        totals += (tl.zeros((W, 16, 8), tl.float32),)
    for first in range(0, tl.cdiv(num_lines - split, SPLITS) * PIECES, W):
        following = first + W + warp
        next_rows = _line_rows(woken, following // PIECES * SPLITS + split, num_lines, safe_n, H)
        next_loaded = load_fragments(down, next_rows, following % PIECES, I, DEPTH, RAGGED, _EVICT)
        next_pairs = _own_pairs(members, first + W, num_lines, PIECES, SPLITS, W)
        after_loads()  # Nothing below may hold those up.
        line = (first + warp) // PIECES * SPLITS + split
        at = members + line[:, None] * 8 + tl.arange(0, 8)[None, :]
        sources = tl.maximum(tl.load(at, line[:, None] < num_lines, 0), 0)
        x = load_tokens(down, act, sources, (first + warp) % PIECES, I, DEPTH, RAGGED)
        factor = scale_rows(down, _line_rows(woken, line, num_lines, safe_n, H)[:, :, None], 1.0)
        sums = factor * dot_fragments(tl.zeros((W, 16, 8), tl.float32), down, loaded, x)
        totals = add_to_columns(totals, sums, tl.where(pairs >= 0, pairs // K, -1))
        loaded, pairs = next_loaded, next_pairs
    for i in tl.static_range(len(totals)):
        t = 8 * i + tl.arange(0, 8)[None, :]
        total = restore_nan(tl.sum(totals[i], 0))
        to, mask = out + (t * SPLITS + split) * H + n[:, None], (t < num_tokens) & (n[:, None] < H)
        if SPLITS == 1:
            total = tl.load(to, mask) + scale * total
        tl.store(to, total, mask)


def shared_rows(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    woken, members, size = make_roster(launch, routing.ids, E, num_live, fragments.TOKENS)
    assert size >= T
    lines = members.shape[1]
    act = routing.hidden.new_empty(T * K, I)
    sizes = {"H": H, "I": I, "K": K, "LINES": lines}
    tile = launch.tile(tiles.shared_gate_up, size, H, experts.gate_up.format)
    launch(
        _warp_shared_gate_up_kernel, (I // 8, min(lines, T * K)), tile,
        routing.hidden, launch.packed(experts.gate_up), woken, members, routing.gates, act,
        **sizes, DEPTH=tile.depth, W=tile.warps,
    )  # fmt: skip
    tile = launch.tile(tiles.shared_down, size, H, I, experts.down.format, launch.num_sms)
    out = x if tile.splits == 1 else x.new_empty(T, tile.splits, H)
    launch(
        _warp_shared_down_kernel, (cdiv(H, fragments.ROWS), tile.splits), tile,
        act, launch.packed(experts.down), woken, members, out, scale, T,
        **sizes, SPLITS=tile.splits, TILE_T=size, DEPTH=tile.depth, W=tile.warps,
    )  # fmt: skip
    if tile.splits > 1:
        sum_partials(launch, x, out, scale)
