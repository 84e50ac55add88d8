"""Qwen4's four residual streams, in two launches: add a block's result, and mix the next's input.

x and out are [T, 4 * H + TAIL] fp32, added [T, H] fp32, normed [T, 4 * H] and hidden [T, H] bf16.
low [T, PARTS, N] fp32 holds the partial products with the down matrix, whose N rows are the RANK
that go up again and then any gates.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import columns, load_columns
from warpdecode.kernels.gemm.linear import project
from warpdecode.kernels.gemm.loops import dot, narrow, row_tile
from warpdecode.kernels.ops import Mix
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
def _load_low(low, t, n, N: tl.constexpr, PARTS: tl.constexpr):
    total = tl.load(low + t * PARTS * N + n)
    for part in tl.static_range(1, PARTS):
        total += tl.load(low + (t * PARTS + part) * N + n)
    return total / 4


@triton.jit(do_not_specialize=["num_tokens"])
def _mix_up_kernel(
    low, up, normed, hidden, added, out, num_tokens,
    H: tl.constexpr, WIDTH: tl.constexpr, N: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program weighs and averages the four streams, in TILE_N columns of TILE_T tokens."""
    release(PDL)
    tl.static_assert(H % TILE_N == 0 and RANK % TILE_K == 0)
    column, i = tl.program_id(0) * TILE_N, tl.arange(0, 4 * TILE_N)[None, :]
    t = tl.program_id(1).to(tl.int64) * TILE_T + tl.arange(0, TILE_T)[:, None]
    rows, k = i // TILE_N * H + column + i % TILE_N, tl.arange(0, TILE_K)
    weights = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, RANK, TILE_K):
        weights += (tl.load(up + rows * RANK + start + k[:, None]),)
    live, safe_t = t < num_tokens, tl.minimum(t, num_tokens - 1)
    wait(PDL)
    streams = tl.load(normed + safe_t * 4 * H + rows)
    logits = tl.zeros((TILE_T, 4 * TILE_N), tl.float32)
    for j in tl.static_range(len(weights)):
        act = _load_low(low, safe_t, j * TILE_K + k[None, :], N, PARTS)
        logits = dot(narrow(act * tl.sigmoid(act), up), weights[j], logits)
    mixed = tl.sum((tl.sigmoid(logits) * streams.to(tl.float32)).reshape(TILE_T, 4, TILE_N), 1)
    at = t * H + column + tl.arange(0, TILE_N)[None, :]
    tl.store(hidden + at, narrow(mixed / 4, hidden), live)
    if added is not None:
        tl.store(added + at, 0.0, live)
    if N > RANK and column == 0:
        s = tl.arange(0, 4)[None, :]
        gates = 2 * tl.sigmoid(_load_low(low, safe_t, RANK + s, N, PARTS))
        tl.store(out + t * WIDTH + 4 * H + s, gates, live)


def mix_down(num_tokens: int, num_rows: int, hidden_size: int, card: Card) -> Tile:
    """A few tokens take the down matrix on CUDA cores, and more in a launch of its own."""
    warps = bucket(hidden_size // 256, 1, 16)
    if num_tokens > 8:
        return Tile(num_rows, warps=warps, early=True)
    return Tile(8, warps=warps, early=True, form="per_token")


def mix_up(num_tokens: int, rank: int, hidden_size: int, card: Card) -> Tile:
    depth = math.gcd(rank, 64)
    if num_tokens < 1024:
        return Tile(16, depth, bucket(num_tokens // 8, 16), early=num_tokens <= 16)
    return Tile(math.gcd(hidden_size, 32), depth, tokens=128, warps=8, registers=255)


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
    if not is_fused:
        project(launch, normed, mix.down, low[:, 0])
    tile = launch.tile(mix_up, bucket(T, 1, 1024), rank, H, launch.card)
    launch(
        _mix_up_kernel, (H // tile.rows, cdiv(T, tile.tokens)), tile,
        low, mix.up.data, normed, hidden, added, out, T, **sizes, RANK=rank, PARTS=low.shape[1],
        TILE_N=tile.rows, TILE_T=tile.tokens, TILE_K=tile.depth,
    )  # fmt: skip
    return hidden
