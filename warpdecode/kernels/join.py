"""A draft head's input: a token's embedding and a hidden state, normed, joined and projected."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.linear import project
from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.ops import Join, Norm
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket


@triton.jit
def load_row(rows, index, H: tl.constexpr, STEP: tl.constexpr = 1):
    k = tl.arange(0, triton.next_power_of_2(H))
    return tl.load(rows + (index * H + k) * STEP, k < H, 0.0).to(tl.float32)


@triton.jit
def normed(row, eps, H: tl.constexpr):
    return row * tl.rsqrt(tl.sum(row * row) / H + eps)


@triton.jit(do_not_specialize=["ids"])
def _join_kernel(embedding, ids, x, out, gains, offset, eps, H: tl.constexpr, PDL: tl.constexpr):
    """Program t writes out[t], [2 * H] bf16, from embedding [V, H], ids [T] and x [T, H] fp32.

    It never releases the next kernel early: later ones read ahead, in KV that was just written.
    """
    t, k = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(H))
    first, second, own = [load_row(gain, 0, H) + offset for gain in gains]
    wait(PDL)  # The kernel before may be sampling the ids.
    embedded = load_row(embedding, tl.maximum(tl.load(ids + t), 0).to(tl.int64), H)
    hidden = normed(normed(load_row(x, t, H), eps, H) * first, eps, H) * second
    tl.store(out + 2 * t * H + k, narrow(normed(embedded, eps, H) * own, out), k < H)
    tl.store(out + (2 * t + 1) * H + k, narrow(hidden, out), k < H)


def join_rows(
    launch: Launcher, embedding: Tensor, ids: Tensor, x: Tensor, norm: Norm, join: Join
) -> Tensor:
    T, H = x.shape
    assert ids.shape == (T,) and ids.is_contiguous() and x.is_contiguous()
    gains = norm.gain, join.hidden_norm.gain, join.embedding_norm.gain  # All of one kind of norm.
    joined, out = embedding.new_empty(T, 2 * H), torch.empty_like(x)
    tile = Tile(warps=bucket(H // 256, 1, 16))
    launch(_join_kernel, (T,), tile, embedding, ids, x, joined, gains, norm.offset, norm.eps, H=H)
    project(launch, joined, join.fc, out)
    return out
