"""Chooses each token's experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.linear import project
from warpdecode.kernels.ops import Batch, Norm, Router, Routing
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile
from warpdecode.weights.formats import Weight

_TILE = Tile(warps=1, early=True)


@triton.jit(do_not_specialize=["num_live"])
def _top_k_kernel(
    logits, num_live, ids, gates,
    E: tl.constexpr, K: tl.constexpr, RENORMALIZE: tl.constexpr, SHARED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Program t writes ids[t] and gates[t], best first, from logits [T, E + SHARED] fp32.

    E and K count only the routed experts. A SHARED one follows them in all three tensors.
    A padding row copies the last live row's choice, so it makes no further expert active.
    """
    release(PDL)
    t = tl.program_id(0)
    e = tl.arange(0, triton.next_power_of_2(E))
    rank = tl.arange(0, triton.next_power_of_2(K))
    source = tl.minimum(t, tl.load(num_live) - 1)
    wait(PDL)
    scores = tl.load(logits + source * (E + SHARED) + e, e < E, -float("inf"))
    if SHARED:
        shared_logit = tl.load(logits + source * (E + 1) + E)
    # Integers in the floats' order, NaN too. Their last bits name the expert, so none are equal.
    # That moves a logit by under 1e-4 of itself, far less than rounding its inputs to BF16 would.
    LOW: tl.constexpr = triton.next_power_of_2(E) - 1
    keys = tl.where(e < E, _flip(scores.to(tl.int32, bitcast=True)), -(2**31)) & ~LOW | LOW - e
    best, top = tl.full((), -(2**31), tl.int32), tl.zeros_like(rank)
    for i in tl.static_range(K):  # Wrapping around, the key just below the last is the furthest.
        best += tl.max((keys - best).to(tl.uint32)).to(tl.int32)
        top = tl.where(rank == i, best, top)
    chosen = LOW - (top & LOW)
    peak = _flip(tl.max(keys)).to(tl.float32, bitcast=True)
    weights = tl.exp(_flip(top).to(tl.float32, bitcast=True) - peak)
    if RENORMALIZE:
        total = tl.sum(tl.where(rank < K, weights, 0.0))
    else:
        total = tl.sum(tl.exp(scores - peak))
    tl.store(ids + t * (K + SHARED) + rank, chosen, rank < K)
    tl.store(gates + t * (K + SHARED) + rank, weights / total, rank < K)
    if SHARED:
        tl.store(ids + t * (K + 1) + K, E)
        tl.store(gates + t * (K + 1) + K, tl.sigmoid(shared_logit))


@triton.jit
def _flip(bits):
    """Turn a float's bits into an integer that sorts like the float, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def route(
    launch: Launcher, x: Tensor, norm: Norm, router: Router, batch: Batch, upcoming: Weight | None
) -> Routing:
    shared = router.has_shared
    T, E, K = len(x), router.weight.shape[0], router.top_k + shared
    hidden, logits = torch.empty_like(x, dtype=torch.bfloat16), x.new_empty(T, E)
    routing = Routing(hidden, x.new_empty(T, K, dtype=torch.int32), x.new_empty(T, K), shared)
    project(launch, x, router.weight, logits, norm=norm, normed=hidden, upcoming=upcoming)
    launch(
        _top_k_kernel, (T,), _TILE, logits, batch.num_live, routing.ids, routing.gates,
        E=E - shared, K=K - shared, RENORMALIZE=router.renormalize, SHARED=int(shared),
    )  # fmt: skip
    return routing
