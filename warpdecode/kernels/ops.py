"""The ops that the model calls, and the data they share.

Shapes: T tokens, H hidden, I expert width, E experts, K experts per token, D head size.
The residual stream `x` is FP32. Every other activation has the model's dtype.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.weights.formats import Weight


@dataclass(frozen=True, slots=True)
class Batch:
    """Where a step's rows belong. A sequence's rows are adjacent, at consecutive positions.

    Position p of the sequence in slot s is cached at
    `page_table[s, p // page_size] * page_size + p % page_size`.
    """

    positions: Tensor  # [T] int32
    slots: Tensor  # [T] int32
    page_table: Tensor  # [slots, pages] int32
    page_size: int
    num_live: Tensor  # [1] int32. Later rows pad a CUDA graph, and make no further expert active.
    num_decode: int  # The leading rows that decode. The rest are prefill.
    has_drafts: bool = False  # Whether a sequence may have several of the decoding rows.
    prefills: tuple[range, ...] = ()  # Each prefilling sequence's positions, in the rows' order.

    def rows(self, part: slice) -> "Batch":
        return replace(self, positions=self.positions[part], slots=self.slots[part])


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm over the last axis."""

    gain: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Rope:
    """What q and k go through: their norms, if the model has them, and then the rotation."""

    table: Tensor  # [positions, D] fp32: each position's cosines, then its sines.
    norms: tuple[Norm, Norm] | None

    @property
    def gains(self) -> tuple[Tensor | None, Tensor | None]:
        return (self.norms[0].gain, self.norms[1].gain) if self.norms else (None, None)

    @property
    def eps(self) -> float | None:
        return self.norms[0].eps if self.norms else None


@dataclass(frozen=True, slots=True)
class KvScales:
    """An FP8 cache holds keys and values divided by these."""

    key: float = 1.0
    value: float = 1.0


@dataclass(frozen=True, slots=True)
class Cache:
    """One layer's keys and values."""

    entries: Tensor  # [2 * KV heads, capacity, D], keys first, in the model's dtype or in FP8
    scales: KvScales = KvScales()


@dataclass(frozen=True, slots=True)
class Router:
    weight: Weight  # [E, H]
    top_k: int
    renormalize: bool  # Whether a token's K gates sum to one.


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Weight  # [E * 2 * I, H], each expert's gate rows before its up rows
    down: Weight  # [E * H, I]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, H and I."""
        (num_rows, width), hidden_size = self.down.shape, self.gate_up.shape[1]
        return num_rows // hidden_size, hidden_size, width


@dataclass(frozen=True, slots=True)
class Routing:
    hidden: Tensor  # [T, H], normed: the experts' input
    ids: Tensor  # [T, K] int32. Valid and distinct in each row, even for NaN input.
    gates: Tensor  # [T, K] fp32

    def rows(self, part: slice) -> "Routing":
        return Routing(self.hidden[part], self.ids[part], self.gates[part])


class Kernels(Protocol):
    """Implemented by `TritonKernels` on a GPU, and by its twin `ReferenceKernels` on the CPU."""

    @property
    def name(self) -> str:
        """The kernel path, for the start-up log."""

    def norm_project(
        self,
        x: Tensor,
        norm: Norm,
        weight: Weight,
        dtype: torch.dtype,
        scale: float = 1.0,
        upcoming: Weight | None = None,
    ) -> Tensor:
        """Return `scale * norm(x) @ weight.T` as `dtype`. `upcoming` is a hint for the L2 cache."""

    def project_add(
        self,
        x: Tensor,
        hidden: Tensor,
        weight: Weight,
        scale: float,
        upcoming: Weight | None = None,
    ) -> None:
        """Add `scale * hidden @ weight.T` to x."""

    def attend(self, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float) -> Tensor:
        """Cache k and v, and return causal attention within each sequence, as [T, heads * D]."""

    def route(
        self, x: Tensor, norm: Norm, router: Router, batch: Batch, upcoming: Weight | None = None
    ) -> Routing:
        """Norm x and choose each row's experts."""

    def experts_add(
        self, x: Tensor, routing: Routing, experts: Experts, batch: Batch, scale: float
    ) -> None:
        """Add `scale` times each row's gated sum of its experts to x. Padding may get none."""

    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState) -> Tensor:
        """Return each row's token or FAILED, as [R] int32, and record those that are accepted."""
