"""The q and k norms, the rotary embedding, the KV write and the output gate.

A row of qkv holds HEADS queries, then KV_HEADS keys and as many values, each of D elements. If
GATED, D gate logits follow each query. The first R elements of a query or a key turn.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.attention.softmax import context_of, entry_of
from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.ops import Batch, Cache, Rope
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket


@triton.jit
def heads_of(
    qkv, t, head, kv_head,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Return pointers to token t's numbered queries, and to one of its keys."""
    row = qkv + t * ((1 + GATED) * HEADS + 2 * KV_HEADS) * D
    return row + head * ((1 + GATED) * D), row + ((1 + GATED) * HEADS + kv_head) * D


@triton.jit
def load_gates(qkv, row, d, mask, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr):
    """Return the factors of elements d of the result, whose rows count every token's heads."""
    query, _ = heads_of(qkv, (row // HEADS).to(tl.int64), row % HEADS, 0, HEADS, KV_HEADS, D, 1)
    return tl.sigmoid(tl.load(query + D + d, mask).to(tl.float32))


@triton.jit
def _partners(D: tl.constexpr, R: tl.constexpr):
    d = tl.arange(0, D)[None, :]
    return tl.max_contiguous(tl.multiple_of(d ^ (R // 2), [1, R // 2]), [1, R // 2])


@triton.jit
def load_rope(rotary, position, gain, D: tl.constexpr, R: tl.constexpr):
    """Return the factors, [1, D], of each element of a head and of its partner, gains included."""
    d = tl.arange(0, D)[None, :]
    angles = rotary + position.to(tl.int64) * R + d % (R // 2)
    own, other = tl.load(angles), tl.load(angles + R // 2) * tl.where(d < R // 2, -1.0, 1.0)
    if R < D:
        own, other = tl.where(d < R, own, 1.0), tl.where(d < R, other, 0.0)
    if gain is not None:
        values, offset = gain
        own *= tl.load(values + d).to(tl.float32) + offset
        other *= tl.load(values + _partners(D, R)).to(tl.float32) + offset
    return own, other, _partners(D, R)


@triton.jit
def apply_rope(heads, factors, eps):
    """Load and rotate heads, from pointers [n, 1]. With an `eps`, they are normed first."""
    own, other, partners = factors
    D: tl.constexpr = own.shape[1]
    values = tl.load(heads + tl.arange(0, D)[None, :]).to(tl.float32)
    turned = values * own + tl.load(heads + partners).to(tl.float32) * other
    if eps is not None:
        turned *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / D + eps)
    return turned


@triton.jit
def _as_cached(values, scale, cache):
    if cache.dtype.element_ty == tl.float8e4nv:
        values = tl.clamp(values / scale, -448, 448, tl.PropagateNan.ALL)
    return narrow(values, cache)


@triton.jit
def cache_token(context, entry, key, factors, eps, key_scale, value_scale, KV_HEADS: tl.constexpr):
    """Cache the k that `key` points to in qkv, and its v. Return both as they are stored."""
    _, keys, values, _ = context
    D: tl.constexpr = entry.shape[1]
    key += tl.zeros((1, 1), tl.int32)
    v = tl.load(key + KV_HEADS * D + tl.arange(0, D)[None, :]).to(tl.float32)
    k = _as_cached(apply_rope(key, factors, eps), key_scale, keys)
    v = _as_cached(v, value_scale, values)
    tl.store(keys + entry, k)
    tl.store(values + entry, v)
    return k, v


@triton.jit(do_not_specialize=["positions", "slots", "capacity", "table_width"])
def _rope_kernel(
    qkv, q_gain, k_gain, rotary, positions, slots, page_table, q, cache,
    eps, key_scale, value_scale, capacity, table_width,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    R: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, kv head) owns token t's q heads of that group, and its k and v.

    q [T, HEADS, D], cache [2 * KV_HEADS, capacity, D].
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    t, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    m, d = tl.arange(0, triton.next_power_of_2(GROUP))[:, None], tl.arange(0, D)[None, :]
    position, slot = tl.load(positions + t), tl.load(slots + t)
    context = context_of(qkv, cache, page_table, slot, kv_head, capacity, table_width, KV_HEADS, D)
    entry = entry_of(context, position, D, PAGE)
    q_rope = load_rope(rotary, position, q_gain, D, R)
    k_rope = load_rope(rotary, position, k_gain, D, R)
    head = kv_head * GROUP + tl.minimum(m, GROUP - 1)
    query, key = heads_of(qkv, t, head, kv_head, HEADS, KV_HEADS, D, GATED)
    wait(PDL)
    queries = narrow(apply_rope(query, q_rope, eps), qkv).to(tl.float32)  # Even for an FP16 q.
    cache_token(context, entry, key, k_rope, eps, key_scale, value_scale, KV_HEADS)
    tl.store(q + (t * HEADS + head) * D + d, narrow(queries, q), m < GROUP)


def query_shape(qkv: Tensor, rope: Rope, cache: Cache) -> tuple[int, int, int]:
    num_cached_heads, _, D = cache.entries.shape
    return len(qkv), (qkv.shape[1] // D - num_cached_heads) // (1 + rope.gated), D


def rope_and_cache(
    launch: Launcher, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, q: Tensor | None = None
) -> Tensor:
    """Cache k and v, and return q. A new one has the type that `softmax.operand` wants."""
    (T, num_heads, D), num_kv = query_shape(qkv, rope, cache), len(cache.entries) // 2
    if q is None:
        dtype = torch.float16 if cache.entries.itemsize == 1 else None
        q = qkv.new_empty(T, num_heads, D, dtype=dtype)
    tile = Tile(warps=bucket(num_heads // num_kv * max(D, 128) // 1024, 1, 8))
    launch(
        _rope_kernel, (T, num_kv), tile,
        qkv, *rope.gains, rope.table, batch.positions, batch.slots, batch.page_table, q,
        cache.entries, rope.eps, cache.scales.key, cache.scales.value, cache.entries.shape[1],
        batch.page_table.shape[1], HEADS=num_heads, KV_HEADS=num_kv, D=D, PAGE=batch.page_size,
        R=rope.table.shape[1], GATED=rope.gated,
    )  # fmt: skip
    return q
