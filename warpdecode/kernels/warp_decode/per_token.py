"""Warp decode for a few tokens: each reads its own experts' rows, mostly on CUDA cores."""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm import mma
from warpdecode.kernels.gemm.dequant import packed, scale_rows
from warpdecode.kernels.gemm.loops import dot_rows, load_inputs, load_rows, narrow, row_tile, swiglu
from warpdecode.kernels.moe import top_k
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import cdiv
from warpdecode.kernels.warp_decode import tiles

# The tokens that share a row read it at the same time, so it need not stay in L2.
_EVICT = tl.constexpr("evict_first")


@triton.jit
def _neurons(
    hidden, gate_up, rows, gates, act, pair, n,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write one pair's neurons n, whose gate rows are `rows`. They load before the wait."""
    gate_rows = load_rows(gate_up, rows, H, TILE_K, _EVICT)
    up_rows = load_rows(gate_up, rows + I, H, TILE_K, _EVICT)
    wait(PDL)
    pair_gate = 1.0 if gates is None else tl.load(gates + pair)
    gate, up = scale_rows(gate_up, rows, 1.0), scale_rows(gate_up, rows + I, 1.0)
    inputs = load_inputs(hidden + tl.full((1, 1), H, tl.int32) * (pair // K), H, TILE_K)
    gate, up = gate * dot_rows(gate_up, gate_rows, inputs), up * dot_rows(gate_up, up_rows, inputs)
    result = pair_gate * swiglu(gate, up)
    tl.store(act + pair * I + n, narrow(result, act), n < I)


@triton.jit
def _neurons_by_mma(hidden, gate_up, ids, gates, act, pair, H, I, K, DEPTH, W, PDL: tl.constexpr):
    """Write 8 of a pair's neurons, whose gate and up rows W warps multiply on tensor cores."""
    r, first = tl.arange(0, 16), tl.program_id(1) * 8
    wait(PDL)
    expert, pair_gate = tl.load(ids + pair), tl.load(gates + pair)
    rows = (expert.to(tl.int64) * 2 + r // 8) * I + first + r % 8
    loaded = mma.start_rows(gate_up, rows, H, DEPTH, W, _EVICT)
    factor = scale_rows(gate_up, rows[:, None], 1.0)
    tokens = tl.zeros((8,), tl.int32) + pair // K  # An MMA takes 8, so 7 are copies.
    sums = mma.finish_rows(gate_up, rows, loaded, hidden, tokens, H, DEPTH, W, _EVICT)
    gate, up = (sums * factor).reshape(2, 8, 8).permute(1, 2, 0).split()
    result = tl.sum(tl.where(tl.arange(0, 8) == 0, pair_gate * swiglu(gate, up), 0.0), 1)
    tl.store(act + pair * I + first + tl.arange(0, 8), narrow(result, act))


@triton.jit
def _per_token_gate_up_kernel(
    hidden, gate_up, shared, ids, gates, choice, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, SHARED: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, W: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (pair, j) owns TILE_N neurons of one (token, expert) pair. With W, it uses MMAs.

    Pairs are the fastest grid axis, so tokens that share an expert read its rows together, from L2.
    A SHARED expert's rows load while the router still runs. They must wait in registers, so its
    pair takes TILE_N places on that axis, of one neuron each.
    Never `release` here: the down kernel reads `ids` early, and relies on this wait for them.
    With a `choice` in place of ids and gates, both kernels choose, and the second one gates.
    """
    pair = tl.program_id(0)
    if SHARED:
        place = pair % (K - 1 + TILE_N)
        pair = pair // (K - 1 + TILE_N) * K + tl.minimum(place, K - 1)
    if SHARED and place >= K - 1:
        neuron = tl.program_id(1) * TILE_N + place - (K - 1) + tl.arange(0, 1)
        row = tl.minimum(neuron, I - 1).to(tl.int64)
        _neurons(hidden, shared, row, gates, act, pair, neuron, H, I, K, TILE_K, PDL)
    elif W:
        tl.static_assert(TILE_N == 8)
        _neurons_by_mma(hidden, gate_up, ids, gates, act, pair, H, I, K, TILE_K, W, PDL)
    else:
        n, safe_n = row_tile(tl.program_id(1), I, TILE_N)
        wait(PDL)
        expert = tl.load(ids + pair) if choice is None else top_k.expert_at(choice, pair)
        rows = expert.to(tl.int64) * 2 * I + safe_n
        _neurons(hidden, gate_up, rows, gates, act, pair, n, H, I, K, TILE_K, 0)


@triton.constexpr_function
def _depth(num_pairs, width, tile_k):
    """One or two pairs need the widest slice, to give every thread its run of columns."""
    return max(min(width & -width, 1024), tile_k) if num_pairs <= 2 else tile_k


@triton.jit
def _load_part(down, pair, rows, scale, I: tl.constexpr, TILE_K: tl.constexpr):
    """Begin to load the rows [pairs, n] of `pair` [pairs, 1]."""
    loaded = load_rows(down, rows, I, _depth(pair.shape[0], I, TILE_K), _EVICT)
    if pair.shape[0] <= 2:  # Threads then lie along n too, and each loads its own inputs.
        pair = pair.broadcast_to(rows.shape)
    return pair, loaded, scale_rows(down, rows, scale)


@triton.jit
def _per_token_down_kernel(
    act, down, shared, ids, choice, x, scale, H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    SHARED: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, j) owns TILE_N outputs of token t. It sums K experts, and writes once.

    An axis is a power of two, so ten routed experts are taken as parts of two and eight.
    """
    release(PDL)
    ROUTED: tl.constexpr = K - SHARED
    t = tl.program_id(0)
    n, safe_n = row_tile(tl.program_id(1), H, TILE_N)
    parts = ()  # type: tuple[tl.tensor, ...]
    for bit in tl.static_range(16):
        if ROUTED >> bit & 1:
            pair = t * K + ROUTED % 2**bit + tl.arange(0, 2**bit)[:, None]
            if choice is None:
                experts, factor = tl.load(ids + pair), scale
            else:
                experts, gates = top_k.choose(choice, 0, pair, 32)
                factor = (scale * gates).broadcast_to(2**bit, TILE_N)
            rows = experts.to(tl.int64) * H + safe_n[None, :]
            parts += (_load_part(down, pair, rows, factor, I, TILE_K),)
    if SHARED:
        if choice is not None:
            scale *= top_k.shared_gate(choice, 0)
        pair = t * K + tl.full((1, 1), ROUTED, tl.int32)
        parts += (_load_part(shared, pair, safe_n[None, :], scale, I, TILE_K),)
    wait(PDL)
    inputs = ()  # type: tuple[tl.tensor, ...]
    for i in tl.static_range(len(parts)):
        at = act + parts[i][0][:, :, None] * I
        inputs += (load_inputs(at, I, _depth(at.shape[0], I, TILE_K)),)
    total = tl.load(x + t * H + n, n < H)
    for i in tl.static_range(len(parts) - SHARED):
        total += tl.sum(parts[i][2] * dot_rows(down, parts[i][1], inputs[i]), 0)
    if SHARED:
        total += tl.sum(parts[-1][2] * dot_rows(shared, parts[-1][1], inputs[-1]), 0)
    tl.store(x + t * H + n, total, n < H)


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    act, shared = routing.hidden.new_empty(T * K, I), experts.shared
    if routing.has_shared and not shared:  # With the others' weights.
        last = E - 1
        shared = Experts(experts.gate_up.rows(last * 2 * I, 2 * I), experts.down.rows(last * H, H))
    sizes = {"H": H, "I": I, "K": K, "SHARED": int(shared is not None)}
    few, format = min(T, 2), experts.gate_up.format
    fits_mma = not (shared or routing.choice) and I % 8 == 0
    shared_bits = shared.gate_up.format.bits if shared else 0
    tile = launch.tile(tiles.per_token_gate_up, few, H, format, launch.card, shared_bits, fits_mma)
    num_places = K - 1 + tile.rows if shared else K
    ids, gates = (None, None) if routing.choice else (routing.ids, routing.gates)
    launch(
        _per_token_gate_up_kernel, (T * num_places, cdiv(I, tile.rows)), tile,
        routing.hidden, packed(launch, experts.gate_up), shared and packed(launch, shared.gate_up),
        ids, gates, routing.choice, act, **sizes, TILE_N=tile.rows, TILE_K=tile.depth,
        W=tile.warps if tile.form == "mma" else 0,
    )  # fmt: skip
    tile = launch.tile(tiles.per_token_down, few, I, K, experts.down.format, launch.card)
    launch(
        _per_token_down_kernel, (T, cdiv(H, tile.rows)), tile,
        act, packed(launch, experts.down), shared and packed(launch, shared.down), ids,
        routing.choice, x, scale, **sizes, TILE_N=tile.rows, TILE_K=tile.depth,
    )  # fmt: skip
