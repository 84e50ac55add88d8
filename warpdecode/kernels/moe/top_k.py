"""Chooses each token's experts: in a launch of its own, or inside a lone token's expert kernels."""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.linear import project
from warpdecode.kernels.gemm.quantize import quantize_inputs
from warpdecode.kernels.ops import Batch, Norm, Router, Routing
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile
from warpdecode.weights.formats import Weight

_TILE = Tile(warps=1, early=True)
_LOWEST = tl.constexpr(-(2**31))


class Choice(NamedTuple):
    """What a token's experts follow from. E and K count only the routed ones."""

    logits: Tensor  # [T, E + SHARED] fp32
    E: tl.constexpr
    K: tl.constexpr
    SHARED: tl.constexpr
    RENORMALIZE: tl.constexpr


@triton.jit
def _flip(bits):
    """Turn a float's bits into an integer that sorts like the float, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _load_keys(logits, E: tl.constexpr, WIDTH: tl.constexpr):
    """Integers in the floats' order, NaN too. Their last bits name the expert, so none are equal.

    That moves a logit by under 1e-4 of itself, far less than rounding its inputs to BF16 would.
    In pieces of WIDTH 32, every warp has them all, and none waits for another.
    """
    LOW: tl.constexpr = triton.next_power_of_2(E) - 1
    keys = ()  # type: tuple[tl.tensor, ...]
    for first in tl.static_range(0, E, WIDTH):
        e = first + tl.arange(0, WIDTH)
        bits = tl.load(logits + e, e < E, 0.0).to(tl.int32, bitcast=True)
        keys += (tl.where(e < E, _flip(bits) & ~LOW | LOW - e, _LOWEST),)
    return keys


@triton.jit
def _key_below(keys, last):
    """Wrapping around, the key just below the last is the furthest above it."""
    gaps = (keys[0] - last).to(tl.uint32)
    for i in tl.static_range(1, len(keys)):
        gaps = tl.maximum(gaps, (keys[i] - last).to(tl.uint32))
    return last + tl.max(gaps).to(tl.int32)


@triton.jit
def _weight_of(key, peak):
    score, best = _flip(key).to(tl.float32, bitcast=True), _flip(peak).to(tl.float32, bitcast=True)
    return tl.exp(score - best)


@triton.jit
def expert_at(choice, rank):
    """The first token's expert of one rank. The best has rank 0."""
    keys, key = _load_keys(choice.logits, choice.E, 32), tl.full((), _LOWEST, tl.int32)
    for _ in range(rank + 1):
        key = _key_below(keys, key)
    return ~key & (triton.next_power_of_2(choice.E) - 1)


@triton.jit
def choose(choice, t, rank, WIDTH: tl.constexpr):
    """Return token t's experts of a tensor of ranks, and their gates."""
    keys = _load_keys(choice.logits + t * (choice.E + choice.SHARED), choice.E, WIDTH)
    peak = _key_below(keys, tl.full((), _LOWEST, tl.int32))
    key, top, total = peak, tl.zeros_like(rank) + peak, 1.0
    for i in tl.static_range(1, choice.K):
        key = _key_below(keys, key)
        top, total = tl.where(rank == i, key, top), total + _weight_of(key, peak)
    for i in tl.static_range(0 if choice.RENORMALIZE else len(keys)):
        is_left = (keys[i] < key) & (keys[i] != _LOWEST)
        total += tl.sum(tl.where(is_left, _weight_of(keys[i], peak), 0.0))
    return ~top & (triton.next_power_of_2(choice.E) - 1), _weight_of(top, peak) / total


@triton.jit
def shared_gate(choice, t):
    return tl.sigmoid(tl.load(choice.logits + t * (choice.E + 1) + choice.E))


@triton.jit(do_not_specialize=["num_live"])
def _top_k_kernel(choice, num_live, ids, gates, PDL: tl.constexpr):
    """Program t writes ids[t] and gates[t], best first. A shared expert follows the others.

    A padding row copies the last live row's choice, so it makes no further expert active.
    """
    release(PDL)
    K: tl.constexpr = choice.K
    t, rank = tl.program_id(0), tl.arange(0, triton.next_power_of_2(K))
    source, first = tl.minimum(t, tl.load(num_live) - 1), t * (K + choice.SHARED)
    wait(PDL)
    if choice.SHARED:
        last_gate = shared_gate(choice, source)
    chosen, weights = choose(choice, source, rank, triton.next_power_of_2(choice.E))
    tl.store(ids + first + rank, chosen, rank < K)
    tl.store(gates + first + rank, weights, rank < K)
    if choice.SHARED:
        tl.store(ids + first + K, choice.E)
        tl.store(gates + first + K, last_gate)


def route(
    launch: Launcher, x: Tensor, norm: Norm | None, router: Router, batch: Batch,
    upcoming: Weight | None, experts_choose: bool,
) -> Routing:  # fmt: skip
    shared = router.has_shared
    T, E, K = len(x), router.weight.shape[0], router.top_k + shared
    hidden = torch.empty_like(x, dtype=torch.bfloat16) if norm else x.bfloat16()
    normed, logits = hidden if norm else None, x.new_empty(T, E, dtype=torch.float32)
    routing = Routing(hidden, x.new_empty(T, K, dtype=torch.int32), logits.new_empty(T, K), shared)
    if upcoming and upcoming.quantizes:
        routing = replace(routing, quantized=quantize_inputs(launch, x, upcoming, norm, normed))
        project(launch, hidden, router.weight, logits)
    else:
        x = x if norm else hidden
        project(launch, x, router.weight, logits, norm=norm, normed=normed, upcoming=upcoming)
    sizes = E - shared, router.top_k, int(shared), router.renormalize
    choice = Choice(logits, *map(tl.constexpr, sizes))
    if experts_choose:
        return replace(routing, choice=choice)
    launch(_top_k_kernel, (T,), _TILE, choice, batch.num_live, routing.ids, routing.gates)
    return routing
