"""The least time that a decode step can take: the bytes it must read, at the device's read rate."""

import time

import torch
import triton
import triton.language as tl

from warpdecode.kernels.qwen4.reference import GROUP
from warpdecode.model.transformer import Transformer
from warpdecode.weights.formats import Weight

_TILE, _NUM_READS = 4096, 10


@triton.jit
def _sum_tiles(values, sums, TILE: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    tl.store(sums + tile, tl.sum(tl.load(values + tile * TILE + tl.arange(0, TILE))))


def read_rate(device: str) -> float:
    """Bytes a second, over a buffer far larger than any cache."""
    values = torch.randn(2**30 if device == "cuda" else 2**24, device=device)
    sums = values.new_empty(len(values) // _TILE)

    def seconds() -> float:
        start = time.perf_counter()
        for _ in range(_NUM_READS):
            if device == "cuda":
                _sum_tiles[(len(sums),)](values, sums, _TILE, num_warps=8)
            else:
                torch.sum(values.view(-1, _TILE), 1, out=sums)
        sums[0].item()  # Waits for the device.
        return time.perf_counter() - start

    return values.nbytes * _NUM_READS / min(seconds() for _ in range(5))


def uniform_experts(model: Transformer, batch: int) -> float:
    """How many distinct experts of a layer are active if tokens choose them uniformly."""
    count = model.config.num_experts
    return count * (1 - (1 - model.config.top_k / count) ** batch)


def step_bytes(model: Transformer, num_experts: float, batch: int, context: int) -> float:
    """The dense matrices, each layer's `num_experts` and shared one, and each sequence's cache.

    A recurrent state is written as well as read.
    """
    (dense, experts), ffn = model.weights.matrices(), model.weights.layers[0].ffn
    is_stacked = ffn.router.has_shared and not ffn.experts.shared
    fraction = (num_experts + is_stacked) / (model.config.num_experts + is_stacked)
    state = 2 * model.num_state_pages(1) * model.new_cache(1).nbytes
    each = state + _context_bytes(model, context)
    return size_of(*dense) + size_of(*experts) * fraction + batch * each


def _context_bytes(model: Transformer, context: int) -> int:
    """Sparse attention reads only the chosen KV, and past its budget each group's key."""
    cache, sparse = model.new_cache(1), model.config.streams
    if not sparse:
        return context * cache.nbytes
    kv = model.cache_of(model.weights.layers[-1].mixer, cache[0]).entries.nbytes
    keys = context // GROUP * 2 * sparse.index_dim if context > GROUP * sparse.budget else 0
    return len(cache) * (min(context, GROUP * sparse.budget) * kv + keys)


def size_of(*weights: Weight) -> int:
    return sum(weight.nbytes for weight in weights)
