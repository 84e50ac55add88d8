"""The ops that the model calls, and the data they share.

Shapes: T tokens, H hidden, I expert width, E experts, K experts per token, D head size.
The residual stream `x` is FP32. Every other activation has the model's dtype.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.weights.formats import Weight
from warpdecode.weights.table import Table

CONV_WIDTH = 4  # DeltaNet convolves each token with the three before it.
# Qwen4 has four residual streams, and chooses among groups of four tokens. See `split_row`.
STREAMS, TAIL, GROUP, MAX_SPARSE_CONTEXT = 4, 16, 4, 2**20
NOTE_SIZE = 1 + STREAMS  # For its n-grams: a token's id and its gates, in FP32.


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

    @property
    def matrices(self) -> list[Weight]:
        return []


@dataclass(frozen=True, slots=True, kw_only=True)
class Mix(Norm):
    """Makes a block's input from four streams. With n their norms, each by its part of `gain`:

    input = mean over the streams of n * sigmoid(up silu(down n / 4))
    """

    # [rank, 4 * H]. The next four rows, if any, give the gates, 2 * sigmoid(row n / 4), by which
    # each stream takes the block's result. Neither matrix is ever packed.
    down: Weight
    up: Weight  # [4 * H, rank]

    @property
    def matrices(self) -> list[Weight]:
        return [self.down, self.up]


def split_row(x: Tensor) -> tuple[Tensor, Tensor]:
    """View rows of 4 * H + TAIL as their streams, [T, 4, H], and their gates, [T, 4, 1]."""
    return x[:, :-TAIL].unflatten(1, (STREAMS, -1)), x[:, -TAIL : STREAMS - TAIL, None]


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
class Notes:
    """A few more values for each cached token. They fill its row of one plane, then of the next."""

    planes: Tensor  # [planes, capacity, any width]

    @property
    def size(self) -> int:
        return len(self.planes) * self.planes.shape[2]

    def read(self, locations: Tensor, count: int, first: int = 0) -> Tensor:
        return self.planes[self._cells(locations, count, first)]

    def write(self, locations: Tensor, values: Tensor, first: int = 0) -> None:
        self.planes[self._cells(locations, values.shape[1], first)] = values.to(self.planes.dtype)

    def _cells(self, locations: Tensor, count: int, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """A negative `first` counts from the end."""
        cells = torch.arange(first, first + count, device=locations.device)
        return cells // self.planes.shape[2], locations[..., None], cells % self.planes.shape[2]


@dataclass(frozen=True, slots=True)
class Ngrams:
    table: Table
    multipliers: Tensor  # [3] int64, for a token and the two before it
    heads: Tensor  # [2, 2, heads] int64: counts of rows, then first rows, for 2-grams and 3-grams
    end_id: int  # It stands for the tokens before the start, or before itself.
    key: Weight  # [4 * H, the heads' rows joined]
    value: Weight  # [H, the same]
    norms: list[Norm]  # Of the key, the streams and the convolution's input: [4, H], offset by 1.
    conv: Tensor  # [4, H, CONV_WIDTH]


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


@dataclass(frozen=True, slots=True)
class Join:
    """How a draft head makes one row of a token's embedding and a hidden state."""

    embedding_norm: Norm
    hidden_norm: Norm
    fc: Weight  # [H, 2 * H], or in Qwen4 [2 * H, H]. The first half takes the embedding.


def by_format(routing: Routing, experts: Experts) -> list[tuple[Routing, Experts]]:
    """Take a shared expert in another format for a layer of its own."""
    if not experts.shared:
        return [(routing, experts)]
    hidden, ids, gates = routing.hidden, routing.ids, routing.gates
    own_ids, own_gates = ids[:, :-1].contiguous(), gates[:, :-1].contiguous()
    routed = Routing(hidden, own_ids, own_gates, quantized=routing.quantized)
    shared = Routing(hidden, torch.zeros_like(ids[:, -1:]), gates[:, -1:].contiguous())
    return [(routed, replace(experts, shared=None)), (shared, experts.shared)]


class Kernels(Protocol):
    """Implemented by `TritonKernels` on a GPU, and by its twin `ReferenceKernels` on the CPU."""

    @property
    def name(self) -> str:
        """The kernel path, for the start-up log."""

    def norm_project(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Weight,
        dtype: torch.dtype,
        scale: float = 1.0,
        upcoming: Weight | None = None,
        normed: Tensor | None = None,
    ) -> Tensor:
        """Return `scale * norm(x) @ weight.T` as `dtype`. `upcoming` is a hint for the L2 cache.

        `normed` gets norm(x), which a further call can take as its x, with no norm.
        """

    def project_add(
        self, x: Tensor, hidden: Tensor, weight: Weight, scale: float, upcoming: Weight | None
    ) -> None:
        """Add `scale * hidden @ weight.T` to x."""

    def attend(self, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float) -> Tensor:
        """Cache k and v, and return causal attention within each sequence, as [T, heads * D]."""

    def store(self, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch) -> Tensor:
        """Only cache k and v, and return q. Each KV head must still have a query or more."""

    def join(self, embedding: Tensor, ids: Tensor, x: Tensor, norm: Norm, join: Join) -> Tensor:
        """Return [T, H] fp32 from each row's `embedding[id]` and `norm(x)`. Ids below 0 count as 0.

        No later kernel starts until all before this op have finished.
        """

    def deltanet(
        self, qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: State, batch: Batch
    ) -> Tensor:
        """Advance each sequence's state, and return its normed, gated output: [T, value heads * D].

        qkvz holds every head's q, then k, v and the gate z. ba is [T, 2 * value heads] fp32: the
        logits of how strongly each head writes, then of how much it forgets. Padding gets zeros.
        """

    def route(
        self,
        x: Tensor,
        norm: Norm | None,
        router: Router,
        batch: Batch,
        upcoming: Weight | None = None,
    ) -> Routing:
        """Norm x and choose each row's experts.

        Given their gate_up as `upcoming`, it may leave a lone decode row's choice to `experts_add`.
        """

    def experts_add(
        self, x: Tensor, routing: Routing, experts: Experts, batch: Batch, scale: float
    ) -> None:
        """Add `scale` times each row's gated sum of its experts to x. Padding may get none."""

    def mix(self, x: Tensor, mix: Mix, added: Tensor | None, out: Tensor) -> Tensor:
        """Return a block's input, [T, H], and give `out` that block's gates.

        `added` is the last block's result, [T, H] fp32. The streams take it first, as they go from
        x to another `out`, and it is left zero. Without it, `out` is x.
        """

    def index(self, qk: Tensor, rope: Rope, notes: Notes, batch: Batch) -> Tensor:
        """Keep the indexer's keys in the notes, and return its queries, [T, heads, D]."""

    def choose(self, q: Tensor, budget: int, notes: Notes, batch: Batch) -> Batch:
        """Return a batch in which row t has slot t, whose sequence is just the tokens that it sees.

        Its pages are groups: row t of the table has the chosen ones in order, then the open one.
        """

    def look_up(self, x: Tensor, ngrams: Ngrams, notes: Notes, batch: Batch) -> Tensor:
        """Note the ids. Return this rank's rows for 0, 3, 6 and 9 tokens back: [4 * T, width]."""

    def recall(
        self, x: Tensor, keys: Tensor, values: Tensor, ngrams: Ngrams, notes: Notes, batch: Batch
    ) -> None:
        """Note the gates, and add the values to the streams. Only the newest rows have keys."""

    def sample(self, logits: Tensor, samples: SampleRows, state: SamplerState) -> Tensor:
        """Return each row's token or FAILED, as [R] int32, and record those that are accepted."""
