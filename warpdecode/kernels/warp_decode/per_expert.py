"""Warp decode by expert: a weight row is read and decoded once for a tile of its tokens.

The tiles are those of `moe/groups.py`, and the sums go to partials [T, K, H]. In the MMA form a
tile has 8 or 16 tokens, and W warps load the rows straight into registers. In the tiled form, where
W is 0, it has up to 32, and the rows pass through shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm import mma
from warpdecode.kernels.gemm.dequant import packed, scale_rows
from warpdecode.kernels.gemm.loops import dot_tile, narrow, row_tile, swiglu
from warpdecode.kernels.moe.groups import Groups, grid_for, mean_group, own_tile
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Form, cdiv
from warpdecode.kernels.warp_decode import tiles

_EVICT = tl.constexpr("evict_first")  # Few experts have a second tile to read a row again.


@triton.jit
def _gate_up_tile(
    hidden, gate_up, expert, pairs, count, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, W: tl.constexpr,
):  # fmt: skip
    """Eight gate rows alternate with eight up rows, so a neuron's two sums end in one thread."""
    NEURONS: tl.constexpr = TILE_N // 2
    r, live = tl.arange(0, TILE_N), tl.arange(0, TILE_T) < count
    neuron = tl.program_id(1) * NEURONS + r // 16 * 8 + r % 8
    if I % NEURONS != 0:
        neuron = tl.minimum(neuron, I - 1)
    rows = (expert * 2 + r // 8 % 2).to(tl.int64) * I + neuron
    pair = tl.load(pairs + tl.arange(0, TILE_T), live, 0)
    if W and TILE_N > 16:  # Each warp takes 16 whole rows.
        own, piece = rows.reshape(W, 16), tl.zeros((W,), tl.int32)
        loaded = mma.load_fragments(gate_up, own, piece, H, TILE_K, H % TILE_K != 0, _EVICT)
        pair_gate = tl.load(gates + pair)[None, :]
        sources = (pair // K)[None, :].broadcast_to(W, TILE_T)
        sums = mma.dot_pieces(gate_up, own, piece, loaded, hidden, sources, H, TILE_K, 1, _EVICT)
        sums = scale_rows(gate_up, rows[:, None], sums.reshape(TILE_N, TILE_T))
    elif W:  # The warps share 16 rows.
        loaded = mma.start_rows(gate_up, rows, H, TILE_K, W, _EVICT)
        factor = scale_rows(gate_up, rows[:, None], 1.0)
        pair_gate = tl.load(gates + pair)[None, :]
        sums = mma.finish_rows(gate_up, rows, loaded, hidden, pair // K, H, TILE_K, W, _EVICT)
        sums *= factor
    else:
        pair_gate = tl.load(gates + pair)[None, :]
        sums = dot_tile(gate_up, rows, (hidden + pair // K * H, live), 0, 1, H, TILE_T, TILE_K)
    sums = sums.reshape(TILE_N // 16, 2, 8, TILE_T).permute(0, 2, 3, 1)
    gate, up = sums.reshape(NEURONS, TILE_T, 2).split()
    n = tl.program_id(1) * NEURONS + tl.arange(0, NEURONS)[:, None]
    result = narrow(pair_gate * swiglu(gate, up), act)
    tl.store(act + pair[None, :] * I + n, result, live[None, :] & (n < I))


@triton.jit
def _per_expert_gate_up_kernel(
    hidden, gate_up, shared, groups, schedule, gates, act,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, E: tl.constexpr, TILE_N: tl.constexpr,
    TILE_T: tl.constexpr, TILE_K: tl.constexpr, SHARED_K: tl.constexpr, W: tl.constexpr,
    TAIL_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns TILE_N / 2 neurons of each pair in a tile.

    Never `release` here: the down kernel reads the schedule early, and relies on this wait for it.
    """
    wait(PDL)
    expert, pairs, count, _ = own_tile(schedule, groups)
    if SHARED_K > 0 and expert == E - 1:
        _gate_up_tile(
            hidden, shared, 0, pairs, count, gates, act, H, I, K, TILE_N, TILE_T, SHARED_K, W
        )
    elif count > TAIL_T:
        _gate_up_tile(
            hidden, gate_up, expert, pairs, count, gates, act, H, I, K, TILE_N, TILE_T, TILE_K, W
        )
    elif TAIL_T > 0 and count > 0:
        _gate_up_tile(
            hidden, gate_up, expert, pairs, count, gates, act, H, I, K, TILE_N, TAIL_T, TILE_K, W
        )


@triton.jit
def _down_tile(
    act, down, expert, pairs, count, partials, H: tl.constexpr, I: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, W: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    n, safe_n = row_tile(tl.program_id(1), H, TILE_N)
    rows, live = expert * H + safe_n, tl.arange(0, TILE_T) < count
    pair = tl.load(pairs + tl.arange(0, TILE_T), live, 0)
    if W:  # Each warp takes 16 whole rows.
        own, piece = rows.reshape(W, 16), tl.zeros((W,), tl.int32)
        loaded = mma.load_fragments(down, own, piece, I, TILE_K, I % TILE_K != 0, _EVICT)
        wait(PDL)
        sources = pair[None, :].broadcast_to(W, TILE_T)
        sums = mma.dot_pieces(down, own, piece, loaded, act, sources, I, TILE_K, 1, _EVICT)
        sums = scale_rows(down, rows[:, None], sums.reshape(TILE_N, TILE_T))
    else:
        wait(PDL)
        sums = dot_tile(down, rows, (act + pair * I, live), 0, 1, I, TILE_T, TILE_K)
    tl.store(partials + pair[None, :] * H + n[:, None], sums, live[None, :] & (n[:, None] < H))


@triton.jit
def _per_expert_down_kernel(
    act, down, shared, groups, schedule, partials,
    H: tl.constexpr, I: tl.constexpr, E: tl.constexpr, TILE_N: tl.constexpr,
    TILE_T: tl.constexpr, TILE_K: tl.constexpr, SHARED_K: tl.constexpr, W: tl.constexpr,
    TAIL_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program owns TILE_N outputs of each pair in a tile."""
    expert, pairs, count, _ = own_tile(schedule, groups)
    if SHARED_K > 0 and expert == E - 1:
        _down_tile(act, shared, 0, pairs, count, partials, H, I, TILE_N, TILE_T, SHARED_K, W, PDL)
    elif count > TAIL_T:
        _down_tile(act, down, expert, pairs, count, partials, H, I, TILE_N, TILE_T, TILE_K, W, PDL)
    elif TAIL_T > 0 and count > 0:
        _down_tile(act, down, expert, pairs, count, partials, H, I, TILE_N, TAIL_T, TILE_K, W, PDL)


def partials_of(
    launch: Launcher, routing: Routing, experts: Experts, num_live: Tensor, form: Form
) -> Tensor:
    """A shared expert's tiles are like any other's, so it is apart only if its format differs."""
    (T, K), (E, H, I), shared = routing.ids.shape, experts.sizes, experts.shared
    act, partials = routing.hidden.new_empty(T * K, I), routing.gates.new_empty(T, K, H)
    mean, is_mma = mean_group(routing, E, 4, 16), form == "mma"
    rule = tiles.mma_gate_up if is_mma else tiles.tiled_gate_up
    tile = launch.tile(rule, mean, H, experts.gate_up.format, launch.card)
    groups = Groups.of(launch, routing.ids, E, num_live)
    schedule = groups.schedule(launch, tile.tokens)
    tokens = {"TILE_T": tile.tokens, "TAIL_T": tile.tail}  # For both kernels, like the schedule.
    launch(
        _per_expert_gate_up_kernel, grid_for(schedule, cdiv(2 * I, tile.rows)), tile,
        routing.hidden, packed(launch, experts.gate_up), shared and packed(launch, shared.gate_up),
        groups.pairs, schedule, routing.gates, act,
        H=H, I=I, K=K, E=E, TILE_N=tile.rows, TILE_K=tile.depth, **tokens,
        SHARED_K=tiles.shared_depth(tile, experts.gate_up, shared.gate_up) if shared else 0,
        W=tile.warps * is_mma,
    )  # fmt: skip
    down_rule = tiles.mma_down if is_mma else tiles.tiled_down
    tile = launch.tile(down_rule, mean, I, experts.down.format, launch.card)
    rows = mma.ROWS * tile.warps if is_mma else tile.rows
    launch(
        _per_expert_down_kernel, grid_for(schedule, cdiv(H, rows)), tile,
        act, packed(launch, experts.down), shared and packed(launch, shared.down), groups.pairs,
        schedule, partials, H=H, I=I, E=E, TILE_N=rows, TILE_K=tile.depth, **tokens,
        SHARED_K=tiles.shared_depth(tile, experts.down, shared.down) if shared else 0,
        W=tile.warps * is_mma,
    )  # fmt: skip
    return partials
