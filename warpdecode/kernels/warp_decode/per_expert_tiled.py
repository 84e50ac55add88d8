"""Warp decode by expert for many tokens: a row in shared memory serves 8 to 32 at a time.

The pairs come from the groups of `moe/token_lists.py`, and the sums go to partials [T, K, H].
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import packed
from warpdecode.kernels.gemm.loops import dot_tile, narrow, row_tile, swiglu
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.moe.token_lists import make_groups
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import bucket, cdiv
from warpdecode.kernels.warp_decode import tiles


@triton.jit
def _next_pairs(group, done, count, TILE_T: tl.constexpr):
    i = done + tl.arange(0, TILE_T)
    return tl.load(group + i, i < count, 0), i < count


@triton.jit(do_not_specialize=["num_tokens"])
def _per_expert_tiled_gate_up_kernel(
    hidden, gate_up, groups, counts, gates, act, num_tokens,
    H: tl.constexpr, I: tl.constexpr, K: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, e) owns TILE_N / 2 neurons of each pair that chose expert e.

    Eight gate rows alternate with eight up rows, so a neuron's two sums end in one thread.
    Never `release` here: the down kernel reads `counts` early, and relies on this wait for it.
    """
    NEURONS: tl.constexpr = TILE_N // 2
    expert, r = tl.program_id(1).to(tl.int64), tl.arange(0, TILE_N)
    neuron = tl.program_id(0) * NEURONS + r // 16 * 8 + r % 8
    if I % NEURONS != 0:
        neuron = tl.minimum(neuron, I - 1)
    rows = (expert * 2 + r // 8 % 2) * I + neuron
    n = tl.program_id(0) * NEURONS + tl.arange(0, NEURONS)[:, None]
    wait(PDL)
    count = tl.load(counts + expert)
    for done in range(0, count, TILE_T):
        pair, live = _next_pairs(groups + expert * num_tokens, done, count, TILE_T)
        pair_gate = tl.load(gates + pair)[None, :]
        sums = dot_tile(gate_up, rows, (hidden + pair // K * H, live), 0, 1, H, TILE_T, TILE_K)
        sums = sums.reshape(TILE_N // 16, 2, 8, TILE_T).permute(0, 2, 3, 1)
        gate, up = sums.reshape(NEURONS, TILE_T, 2).split()
        result = narrow(pair_gate * swiglu(gate, up), act)
        tl.store(act + pair[None, :] * I + n, result, live[None, :] & (n < I))


@triton.jit(do_not_specialize=["num_tokens"])
def _per_expert_tiled_down_kernel(
    act, down, groups, counts, partials, num_tokens, H: tl.constexpr, I: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, e) owns TILE_N outputs of each pair that chose expert e."""
    expert = tl.program_id(1).to(tl.int64)
    n, safe_n = row_tile(tl.program_id(0), H, TILE_N)
    count = tl.load(counts + expert)
    wait(PDL)
    for done in range(0, count, TILE_T):
        pair, live = _next_pairs(groups + expert * num_tokens, done, count, TILE_T)
        sums = dot_tile(down, expert * H + safe_n, (act + pair * I, live), 0, 1, I, TILE_T, TILE_K)
        tl.store(partials + pair[None, :] * H + n[:, None], sums, live[None, :] & (n[:, None] < H))


def experts_add(
    launch: Launcher, x: Tensor, routing: Routing, experts: Experts, scale: float, num_live: Tensor
) -> None:
    (T, K), (E, H, I) = routing.ids.shape, experts.sizes
    groups, counts = make_groups(launch, routing.ids, E, num_live)
    act, partials = routing.hidden.new_empty(T * K, I), x.new_empty(T, K, H)
    mean_group = bucket(bucket(T) * K // E, 4, 16)
    tile = launch.tile(tiles.tiled_gate_up, mean_group, H, experts.gate_up.format, launch.card)
    launch(
        _per_expert_tiled_gate_up_kernel, (cdiv(2 * I, tile.rows), E), tile,
        routing.hidden, packed(launch, experts.gate_up), groups, counts, routing.gates, act, T,
        H=H, I=I, K=K, TILE_N=tile.rows, TILE_T=tile.tokens, TILE_K=tile.depth,
    )  # fmt: skip
    tile = launch.tile(tiles.tiled_down, mean_group, I, experts.down.format)
    launch(
        _per_expert_tiled_down_kernel, (cdiv(H, tile.rows), E), tile,
        act, packed(launch, experts.down), groups, counts, partials, T,
        H=H, I=I, TILE_N=tile.rows, TILE_T=tile.tokens, TILE_K=tile.depth,
    )  # fmt: skip
    sum_partials(launch, x, partials, scale, num_live=num_live)
