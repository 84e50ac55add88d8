"""What the ops take and return. Each op is described at its twin, in a `reference.py`.

Shapes: T tokens, H hidden, I expert width, E experts, K experts per token, D head size.
The residual stream `x` is FP32. Every other activation has the model's dtype.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise, starmap

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.weights.formats import Weight

CONV_WIDTH = 4  # DeltaNet convolves each token with the three before it.


@dataclass(frozen=True, slots=True)
class Batch:
    """Where the rows of a decode or a prefill belong. A sequence's are adjacent and in order.

    Position p of the sequence in slot s is cached at
    `page_table[s, p // page_size] * page_size + p % page_size`.
    """

    positions: Tensor  # [T] int32
    slots: Tensor  # [T] int32
    page_table: Tensor  # [slots, pages] int32
    page_size: int
    num_live: Tensor  # [1] int32. Later rows pad a CUDA graph, and make no further expert active.
    has_drafts: bool = False  # Whether a sequence may have several rows of a decode.
    prefills: tuple[range, ...] = ()  # Each prefilling sequence's positions, in the rows' order.
    state_table: Tensor | None = None  # [states, pages] int32. State s is that of slot s.
    # (r, s), in order: state s gets a copy of a prefill's state as it is after the rows before r.
    snapshots: tuple[tuple[int, int], ...] = ()
    # A step with drafts leaves the states alone. DeltaNet then runs again with this, [T] int32,
    # and takes each sequence's rows up to its first zero. That pass leaves its result unset,
    # and waits for no kernel of ours: a PyTorch op must come between the step and its first layer.
    accepted: Tensor | None = None
    seen: "Batch | None" = None  # From `choose`: the only tokens that attention takes.

    def rows(self, part: slice | Tensor) -> "Batch":
        seen = self.seen and self.seen.rows(part)
        return replace(self, positions=self.positions[part], slots=self.slots[part], seen=seen)

    def sequences(self) -> list[tuple[int, slice]]:
        """Each one's slot and rows. It waits for the device, so only the twins use it."""
        slots, counts = (t.tolist() for t in self.slots.unique_consecutive(return_counts=True))
        return list(zip(slots, starmap(slice, pairwise([0, *accumulate(counts)])), strict=True))

    def locations(self, slots: Tensor | int, positions: Tensor) -> Tensor:
        pages = self.page_table[slots, positions // self.page_size]
        return pages.long() * self.page_size + positions % self.page_size


@dataclass(frozen=True, slots=True)
class Norm:
    """An RMS norm over the last axis, which multiplies by `gain + offset` in FP32."""

    gain: Tensor
    eps: float
    offset: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], eps=self.eps) * (self.gain.float() + self.offset)


@dataclass(frozen=True, slots=True)
class Rope:
    """What q and k go through: their norms, if the model has them, and then the rotation."""

    # [positions, R] fp32: each position's cosines, then its sines. A head's first R elements turn.
    table: Tensor
    norms: tuple[Norm, Norm] | None
    gated: bool = False  # Whether D values follow each query, whose sigmoids multiply its result.

    @property
    def gains(self) -> list[tuple[Tensor, float] | None]:
        return [(norm.gain, norm.offset) for norm in self.norms] if self.norms else [None, None]

    @property
    def eps(self) -> float | None:
        return self.norms[0].eps if self.norms else None

    def turn(self, heads: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self.table[positions, None].chunk(2, dim=-1)
        low, high, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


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
class DeltaRule:
    """A Gated DeltaNet layer's small weights. Key and value heads have the same size, D."""

    conv: Tensor  # [(2 * key heads + value heads) * D, CONV_WIDTH], for q, k and v
    log_rate: Tensor  # [value heads] fp32: how fast each head forgets
    rate_bias: Tensor  # [value heads] fp32
    norm: Norm  # Of each head's output, with no offset.
    sigmoid_gate: bool = False  # Else SiLU.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Key heads, value heads and D."""
        num_heads, D = len(self.log_rate), len(self.norm.gain)
        return (len(self.conv) // D - num_heads) // 2, num_heads, D

    @property
    def num_state_rows(self) -> int:
        """Each value head's matrix, then each one's last three q, k and v, to a multiple of 16."""
        _, num_heads, D = self.sizes
        return -(-num_heads * (D + 3 * (CONV_WIDTH - 1)) // 16) * 16


def pages_of(cache: Tensor, page_size: int) -> Tensor:
    """View the whole cache, of any type, as [planes, pages, elements of a piece].

    `cache` is [attention layers, 2 * KV heads, capacity, their head size].
    """
    return cache.view(len(cache) * cache.shape[1], cache.shape[2] // page_size, -1)


@dataclass(frozen=True, slots=True)
class State:
    """Where one DeltaNet layer keeps its rows. States lie in pages, beside the keys and values.

    A page has a piece in every plane. A state's rows fill each piece of its first page, then those
    of its second page, and so on.
    """

    pool: Tensor  # [planes, pages, rows in a piece, D] fp32
    first_row: int

    @classmethod
    def within(cls, cache: Tensor, page_size: int, head_dim: int, first_row: int) -> "State":
        pieces = pages_of(cache, page_size).view(torch.float32)
        return cls(pieces.unflatten(2, (-1, head_dim)), first_row)


@dataclass(frozen=True, slots=True)
class Router:
    weight: Weight  # [E, H]
    top_k: int
    renormalize: bool  # Whether the chosen experts' gates sum to one.
    # Whether the last expert is shared. Each token then takes it last, besides its top k, with the
    # sigmoid of its logit for a gate. E and K count it.
    has_shared: bool = False


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Weight  # [E * 2 * I, H], each expert's gate rows before its up rows
    down: Weight  # [E * H, I]
    shared: "Experts | None" = None  # The last expert, if its format keeps it out of these two.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, H and I."""
        (num_rows, width), hidden_size = self.down.shape, self.gate_up.shape[1]
        return num_rows // hidden_size + bool(self.shared), hidden_size, width


@dataclass(frozen=True, slots=True)
class Routing:
    hidden: Tensor  # [T, H], normed: the experts' input
    ids: Tensor  # [T, K] int32. Valid and distinct in each row, even for NaN input.
    gates: Tensor  # [T, K] fp32
    has_shared: bool = False  # As in `Router`.
    choice: object = None  # If set, ids and gates are unwritten: `experts_add` chooses from this.
    quantized: Weight | None = None  # `hidden` as the experts take it, if the norm wrote that too.

    def rows(self, part: slice | Tensor) -> "Routing":
        assert not self.choice
        return Routing(self.hidden[part], self.ids[part], self.gates[part], self.has_shared)

    def by_format(self, experts: Experts) -> list[tuple["Routing", Experts]]:
        """Take a shared expert in another format for a layer of its own."""
        if not experts.shared:
            return [(self, experts)]
        ids, gates = self.ids[:, :-1].contiguous(), self.gates[:, :-1].contiguous()
        routed = Routing(self.hidden, ids, gates, quantized=self.quantized)
        shared = Routing(self.hidden, ids.new_zeros(len(ids), 1), self.gates[:, -1:].contiguous())
        return [(routed, replace(experts, shared=None)), (shared, experts.shared)]


@dataclass(frozen=True, slots=True)
class Join:
    """How a draft head makes one row of a token's embedding and a hidden state."""

    embedding_norm: Norm
    hidden_norm: Norm
    fc: Weight  # [H, 2 * H], or in Qwen4 [2 * H, H]. The first half takes the embedding.
