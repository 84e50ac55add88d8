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
def _load_norm(norm, k, H: tl.constexpr):
    gain, offset, eps = norm
    return tl.load(gain + k, k < H, 0.0).to(tl.float32) + offset, eps


@triton.jit
def _normed(row, norm, H: tl.constexpr):
    gain, eps = norm
    return row * gain * tl.rsqrt(tl.sum(row * row) / H + eps)


@triton.jit(do_not_specialize=["ids"])
def _join_kernel(
    embedding, ids, x, out, final_norm, embedding_norm, hidden_norm,
    H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program t writes out[t], [2 * H] bf16, from embedding [V, H], ids [T] and x [T, H] fp32.

    It never releases the next kernel early: later ones read ahead, in KV that was just written.
    """
    t, k = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(H))
    first, second = _load_norm(final_norm, k, H), _load_norm(hidden_norm, k, H)
    own = _load_norm(embedding_norm, k, H)
    wait(PDL)  # The kernel before may be sampling the ids.
    token = tl.maximum(tl.load(ids + t), 0).to(tl.int64)
    embedded = tl.load(embedding + token * H + k, k < H, 0.0).to(tl.float32)
    hidden = _normed(_normed(tl.load(x + t * H + k, k < H, 0.0), first, H), second, H)
    tl.store(out + 2 * t * H + k, narrow(_normed(embedded, own, H), out), k < H)
    tl.store(out + (2 * t + 1) * H + k, narrow(hidden, out), k < H)


def join_rows(
    launch: Launcher, embedding: Tensor, ids: Tensor, x: Tensor, norm: Norm, join: Join
) -> Tensor:
    T, H = x.shape
    assert ids.shape == (T,) and ids.is_contiguous() and x.is_contiguous()
    norms = [(n.gain, n.offset, n.eps) for n in (norm, join.embedding_norm, join.hidden_norm)]
    joined, out = embedding.new_empty(T, 2 * H), torch.empty_like(x)
    tile = Tile(warps=bucket(H // 256, 1, 16))
    launch(_join_kernel, (T,), tile, embedding, ids, x, joined, *norms, H=H)
    project(launch, joined, join.fc, out)
    return out
