"""The least time that a decode step can take: the bytes it must read, at the device's read rate."""

import time

import torch
import triton
import triton.language as tl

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


def step_bytes(model: Transformer, num_experts: float, num_cached: float) -> float:
    """Every dense matrix, `num_experts` of each layer, and the KV of `num_cached` tokens."""
    dense, experts = model.weights.matrices()
    total = size_of(*dense) + num_cached * sum(kv.nbytes for kv in model.new_cache(1))
    return total + size_of(*experts) * num_experts / model.config.num_experts


def size_of(*weights: Weight) -> int:
    return sum(weight.nbytes for weight in weights)
