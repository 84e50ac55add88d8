"""Warp decode by expert for many tokens: a row in shared memory serves 8 to 32 at a time.

The pairs come from the groups of `moe/token_lists.py`, and the sums go to partials [T, K, H].
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import packed
from warpdecode.kernels.gemm.loops import dot_tile, narrow, row_tile, swiglu
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.moe.token_lists import make_groups, mean_group
from warpdecode.kernels.ops import Experts, Routing, shared_expert
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, cdiv
from warpdecode.kernels.warp_decode import tiles


@triton.jit
def _own_expert(E: tl.constexpr, TILE_T: tl.constexpr, SHARED_K: tl.constexpr):
    """Return this program's expert, and its first place in that expert's group.

    Every token takes a shared expert. So it starts first, and has programs for each TILE_T tokens.
    """
    if SHARED_K == 0:
        return tl.program_id(1).to(tl.int64), 0
    else:
        index = tl.num_programs(1) - 1 - tl.program_id(1)
        return tl.minimum(index, E - 1).to(tl.int64), tl.maximum(index - (E - 1), 0) * TILE_T


@triton.jit
def _next_pairs(group, done, count, TILE_T: tl.constexpr):
    i = done + tl.arange(0, TILE_T)
    return tl.load(group + i, i < count, 0), i < count


@triton.jit
def _gate_up_tile(
    hidden, gate_up, expert, pairs, gates, act, H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Eight gate rows alternate with eight up rows, so a neuron's two sums end in one thread."""
    NEURONS: tl.constexpr = TILE_N // 2
    pair, live = pairs
    r = tl.arange(0, TILE_N)
    neuron = tl.program_id(0) * NEURONS + r // 16 * 8 + r % 8
    if I % NEURONS != 0:
        neuron = tl.minimum(neuron, I - 1)
    rows = (expert * 2 + r // 8 % 2) * I + neuron
    n = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)[:, None]
    pair_gate = tl.load(gates + pair)[None, :]
    sums = dot_tile(gate_up, rows, (hidden + pair // K * H, live), 0, 1, H, TILE_T, TILE_K)
    sums = sums.reshape(TILE_N // 16, 2, 8, TILE_T).permute(0, 2, 3, 1)
    gate, up = sums.reshape(NEURONS, TILE_T, 2).split()
    result = narrow(pair_gate * swiglu(gate, up), act)
    tl.store(act + pair[None, :] * I + n, result, live[None, :] & (n < I))


@triton.jit(do_not_specialize=["num_tokens"])
def _per_expert_tiled_gate_up_kernel(
    hidden, gate_up, shared, groups, counts, gates, act, num_tokens,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr, E: tl.constexpr, TILE_N: tl.constexpr,
    TILE_T: tl.constexpr, TILE_K: tl.constexpr, SHARED_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, e) owns TILE_N / 2 neurons of each pair that chose expert e.

    Never `release` here: the down kernel reads `counts` early, and relies on this wait for it.
    """
    expert, first = _own_expert(E, TILE_T, SHARED_K)
    wait(PDL)
    group, count = groups + expert * num_tokens, tl.load(counts + expert)
    if SHARED_K > 0 and expert == E - 1:
        pairs = _next_pairs(group, first, count, TILE_T)
        _gate_up_tile(hidden, shared, 0, pairs, gates, act, H, I, K, TILE_N, TILE_T, SHARED_K)
    else:
        for done in range(0, count, TILE_T):
            own = _next_pairs(group, done, count, TILE_T)
            _gate_up_tile(hidden, gate_up, expert, own, gates, act, H, I, K, TILE_N, TILE_T, TILE_K)


@triton.jit
def _down_tile(
    act, down, expert, pairs, partials, H: tl.constexpr, I: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    pair, live = pairs
    n, safe_n = row_tile(tl.program_id(0), H, TILE_N)
    sums = dot_tile(down, expert * H + safe_n, (act + pair * I, live), 0, 1, I, TILE_T, TILE_K)
    tl.store(partials + pair[None, :] * H + n[:, None], sums, live[None, :] & (n[:, None] < H))


@triton.jit(do_not_specialize=["num_tokens"])
def _per_expert_tiled_down_kernel(
    act, down, shared, groups, counts, partials, num_tokens,
    H: tl.constexpr, I: tl.constexpr, E: tl.constexpr, TILE_N: tl.constexpr,
    TILE_T: tl.constexpr, TILE_K: tl.constexpr, SHARED_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, e) owns TILE_N outputs of each pair that chose expert e."""
    expert, first = _own_expert(E, TILE_T, SHARED_K)
    group, count = groups + expert * num_tokens, tl.load(counts + expert)
    wait(PDL)
    if SHARED_K > 0 and expert == E - 1:
        pairs = _next_pairs(group, first, count, TILE_T)
        _down_tile(act, shared, 0, pairs, partials, H, I, TILE_N, TILE_T, SHARED_K)
    else:
        for done in range(0, count, TILE_T):
            own = _next_pairs(group, done, count, TILE_T)
            _down_tile(act, down, expert, own, partials, H, I, TILE_N, TILE_T, TILE_K)


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    groups, counts = make_groups(launch, routing.ids, E, num_live)
    act, partials = routing.hidden.new_empty(T * K, I), x.new_empty(T, K, H)
    mean, shared = mean_group(routing, E, 4, 16), shared_expert(routing, experts)

    def grid(tile: Tile, num_rows: int) -> tuple[int, int]:
        return cdiv(num_rows, tile.rows), E - 1 + cdiv(T, tile.tokens) if shared else E

    tile = launch.tile(
        tiles.tiled_gate_up, mean, H, experts.gate_up.format, launch.card, bool(shared)
    )
    launch(
        _per_expert_tiled_gate_up_kernel, grid(tile, 2 * I), tile,
        routing.hidden, packed(launch, experts.gate_up), shared and packed(launch, shared.gate_up),
        groups, counts, routing.gates, act, T,
        H=H, I=I, K=K, E=E, TILE_N=tile.rows, TILE_T=tile.tokens, TILE_K=tile.depth,
        SHARED_K=tiles.shared_depth(tile, experts.gate_up, shared.gate_up) if shared else 0,
    )  # fmt: skip
    tile = launch.tile(tiles.tiled_down, mean, I, experts.down.format)
    launch(
        _per_expert_tiled_down_kernel, grid(tile, H), tile,
        act, packed(launch, experts.down), shared and packed(launch, shared.down), groups, counts,
        partials, T, H=H, I=I, E=E, TILE_N=tile.rows, TILE_T=tile.tokens, TILE_K=tile.depth,
        SHARED_K=tiles.shared_depth(tile, experts.down, shared.down) if shared else 0,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale, num_live=num_live)
