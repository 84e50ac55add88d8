"""Qwen4's four residual streams, in two launches: add a block's result, and mix the next's input.

x and out are [T, 4 * H + TAIL] fp32, added [T, H] fp32, normed [T, 4 * H] and hidden [T, H] bf16.
low [T, PARTS, N] fp32 holds the partial products with the down matrix, whose N rows are the RANK
that go up again, then any gates, and then padding.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import columns, load_columns
from warpdecode.kernels.gemm.linear import project
from warpdecode.kernels.gemm.loops import narrow, row_tile
from warpdecode.kernels.qwen4.reference import Mix
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv


@triton.jit
def _mix_down_kernel(
    x, added, out, gain, normed, down, low, eps, offset,
    H: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr, TILE_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, s, j) updates and norms one stream, and with `down` takes it to TILE_N rows.

    Other programs may still be reading that stream, which is why out is not x.
    """
    release(PDL)
    K: tl.constexpr = triton.next_power_of_2(H)
    t, s, tile = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    first = tl.full((1, 1), H, tl.int32) * s
    k = columns(first, 0, K, 8)
    gains = load_columns(gain + first, 0, H, K, 8, "").to(tl.float32) + offset
    if down is not None:
        n, safe_n = row_tile(tile, N, TILE_N)
        rows = load_columns(down + safe_n[:, None] * (4 * H) + first, 0, H, K, 8, "evict_first")
    wait(PDL)
    stream = load_columns(x + t * WIDTH + first, 0, H, K, 8, "")
    if added is not None:
        gate = tl.load(x + t * WIDTH + 4 * H + s)
        stream += gate * load_columns(added + t * H + 0 * first, 0, H, K, 8, "")
    factor, scaled = tl.rsqrt(tl.sum(stream * stream) / H + eps), stream * gains
    if down is not None:
        tl.store(low + (4 * t + s) * N + n, tl.sum(rows.to(tl.float32) * scaled, 1) * factor, n < N)
    if tile == 0:
        tl.store(normed + t * 4 * H + first + k, narrow(scaled * factor, normed), k < H)
        if added is not None:
            tl.store(out + t * WIDTH + first + k, stream, k < H)


@triton.jit
def _mix_up_kernel(
    low, up, logits, normed, hidden, added, out,
    H: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    TILE_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, j) weighs and averages the four streams in TILE_N columns.

    It is given either `up`, or `logits` [T, 4 * H], which are the products with that.
    """
    release(PDL)
    tl.static_assert(H % TILE_N == 0)
    K: tl.constexpr = triton.next_power_of_2(RANK)
    t, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    rows = tl.arange(0, 4)[:, None] * H + n[None, :]
    if up is not None:
        weights = load_columns(up + rows[:, :, None] * RANK, 0, RANK, K, 8, "evict_first")
    wait(PDL)
    streams, own = tl.load(normed + t * 4 * H + rows).to(tl.float32), low + t * PARTS * N
    if N > RANK:
        s = tl.arange(0, 4)
        gates = tl.load(own + tl.arange(0, PARTS)[:, None] * N + RANK + s[None, :])
    if up is not None:
        act = tl.zeros((1, 1, K), tl.float32)
        for part in tl.static_range(PARTS):
            act += load_columns(own + tl.full((1, 1, 1), part * N, tl.int32), 0, RANK, K, 8, "") / 4
        products = tl.sum(weights.to(tl.float32) * (act * tl.sigmoid(act)), 2)
    else:
        products = tl.load(logits + t * 4 * H + rows).to(tl.float32)
    tl.store(hidden + t * H + n, narrow(tl.sum(tl.sigmoid(products) * streams, 0) / 4, hidden))
    if added is not None:
        tl.store(added + t * H + n, 0.0)
    if N > RANK:  # noqa: SIM102 - this test is made at compile time
        if tl.program_id(1) == 0:
            tl.store(out + t * WIDTH + 4 * H + s, 2 * tl.sigmoid(tl.sum(gates, 0) / 4))


def mix_down(num_tokens: int, num_rows: int, hidden_size: int, card: Card) -> Tile:
    """A few tokens take the down matrix on CUDA cores, and more in a launch of its own."""
    warps = bucket(hidden_size // 256, 1, 16)
    if num_tokens > 8:
        return Tile(num_rows, warps=warps, early=True)
    return Tile(4, warps=max(warps // 2, 1), early=True, form="per_token")


def mix_up(num_fused: int, rank: int, hidden_size: int, card: Card) -> Tile:
    """For 0, 1 or more fused tokens. One warp sums over the streams without shared memory."""
    return Tile(num_fused, warps=1, early=True) if num_fused else Tile(math.gcd(hidden_size, 1024))


def mix_streams(launch: Launcher, x: Tensor, mix: Mix, added: Tensor | None, out: Tensor) -> Tensor:
    (T, width), N, rank, H = x.shape, mix.down.shape[0], mix.up.shape[1], len(mix.gain) // 4
    sizes = {"H": H, "WIDTH": width, "N": N}
    tile = launch.tile(mix_down, bucket(T, 1, 16), N, H, launch.card)
    is_fused = tile.form == "per_token"
    normed, hidden = (x.new_empty(T, count * H, dtype=torch.bfloat16) for count in (4, 1))
    low = x.new_empty(T, 4 if is_fused else 1, N)
    launch(
        _mix_down_kernel, (T, 4, cdiv(N, tile.rows)), tile,
        x, added, out, mix.gain, normed, mix.down.data if is_fused else None, low,
        mix.eps, mix.offset, **sizes, TILE_N=tile.rows,
    )  # fmt: skip
    up, logits = (mix.up.data, None) if is_fused else (None, torch.empty_like(normed))
    if logits is not None:
        project(launch, normed, mix.down, low[:, 0])
        project(launch, F.silu(low[:, 0, :rank] / 4).bfloat16(), mix.up, logits)
    tile = launch.tile(mix_up, min(T, 2) if is_fused else 0, rank, H, launch.card)
    launch(
        _mix_up_kernel, (T, H // tile.rows), tile,
        low, up, logits, normed, hidden, added, out,
        **sizes, RANK=rank, PARTS=low.shape[1], TILE_N=tile.rows,
    )  # fmt: skip
    return hidden
