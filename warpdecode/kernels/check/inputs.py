"""Random inputs for the kernels. Gains, scales and pages all differ, so that a mix-up shows."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from warpdecode.kernels.ops import Batch, Cache, Kernels, KvScales, Norm, Rope, Routing
from warpdecode.kernels.reference import rotated_heads, without_gates
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState, Settings
from warpdecode.weights.formats import E4M3, Format, Weight
from warpdecode.weights.quantize import fill_random

_PAGE_SIZE = 16
# One for each way through the sampling kernels.
_SETTINGS = (
    Settings(),
    Settings(0.9, 20, 0.8, math.log(0.05), 1.3, 0.2, 0.4),
    Settings(1.2, math.inf, frequency_penalty=0.5),
)


@dataclass(frozen=True, slots=True)
class Shape:
    name: str
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_experts: int
    top_k: int
    expert_width: int
    vocab_size: int
    qk_norm: bool = True
    renormalize: bool = True
    rotary_dim: int | None = None  # By default, the whole head.
    # Key heads, value heads and their size. With them come gated attention and a shared expert.
    deltanet: tuple[int, int, int] | None = None

    @property
    def is_hybrid(self) -> bool:
        return self.deltanet is not None

    @property
    def qkv_size(self) -> int:
        return ((1 + self.is_hybrid) * self.num_heads + 2 * self.num_kv_heads) * self.head_dim

    def num_bytes(self, format: Format) -> int:
        """About what checking this shape takes: the experts, and the twin's FP32 head."""
        experts = 3 * self.num_experts * self.expert_width * (format.bits + 1) // 8
        return self.hidden_size * (experts + 14 * self.vocab_size)


@dataclass(frozen=True, slots=True)
class Step:
    """A step's rows: the position of each decode row, then (start, length) of each prefill."""

    decode: tuple[int, ...] = ()
    prefill: tuple[tuple[int, int], ...] = ()
    num_padding: int = 0
    num_drafts: int = 0  # Further decode rows of the first sequence.

    def __str__(self) -> str:
        return f"{self.num_decode} decode + {sum(n for _, n in self.prefill)} prefill"

    @property
    def num_decode(self) -> int:
        return len(self.decode) + self.num_drafts

    @property
    def prefills(self) -> tuple[range, ...]:
        return tuple(range(start, start + length) for start, length in self.prefill)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Each sequence's first position and number of rows."""
        decode = [(start, 1 + self.num_drafts * (i == 0)) for i, start in enumerate(self.decode)]
        return decode + list(self.prefill)


def _avoid_ties(qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, gated: bool) -> None:
    """Zero the few queries and keys that FP32's last bits could round either way.

    Both ways are right, yet in a long context they can move a row by more than the tolerance.
    """
    q, k, _ = rotated_heads(without_gates(qkv, cache)[0] if gated else qkv, rope, cache, batch)

    def has_tie(heads: Tensor, dtype: torch.dtype) -> Tensor:
        low, high = ((heads * factor).to(dtype).float() for factor in (1 - 1e-6, 1 + 1e-6))
        return (low != high).any(-1)

    queries = has_tie(q, qkv.dtype).repeat_interleave(1 + gated, dim=1)
    tied = torch.cat([queries, has_tie(k / cache.scales.key, cache.entries.dtype)], 1)
    qkv.unflatten(1, (-1, q.shape[2]))[:, : tied.shape[1]][tied] = 0


class RandomInputs:
    def __init__(self, shape: Shape, device: torch.device, fp8_cache: bool) -> None:
        self.shape, self.device, self.fp8_cache = shape, device, fp8_cache
        D = shape.head_dim
        self.qk_norms = (self.random_norm(D), self.random_norm(D)) if shape.qk_norm else None

    def random(self, *size: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device).normal_(0, std)

    def random_weight(self, format: Format, num_rows: int, width: int, count: int = 1) -> Weight:
        format = format.splitting_at([num_rows])
        weight = Weight.empty(format, count * num_rows, width, torch.bfloat16, self.device)
        if self.device.type == "meta":
            return weight
        fill_random(weight, width**-0.5)
        for scales in weight.tensors[1:]:  # Those of normal weights are nearly all alike.
            if scales.dtype == torch.float32:
                scales *= torch.empty_like(scales).uniform_(0.5, 1.5)
            elif scales.dtype == torch.uint8:
                scales -= torch.randint_like(scales, 2)
        return weight

    def random_norm(self, size: int) -> Norm:
        offset = float(self.shape.is_hybrid)
        return Norm(self.random(size, std=0.3) + (1 - offset), 0.25, offset)

    def rope(self, batch: Batch) -> Rope:
        width = self.shape.rotary_dim or self.shape.head_dim
        table = self.random(batch.page_table.shape[1] * _PAGE_SIZE, width, std=0.7)
        return Rope(table.float(), self.qk_norms)

    def batch(self, step: Step) -> tuple[Batch, Cache]:
        """Return a batch on shuffled pages, and a cache that is NaN wherever it is unwritten."""
        runs = step.runs
        counts = [math.ceil((start + length) / _PAGE_SIZE) for start, length in runs]
        pages = torch.randperm(sum(counts)) + 1
        table = torch.zeros(len(runs), max(counts), dtype=torch.int32)
        written = torch.zeros((sum(counts) + 1) * _PAGE_SIZE, dtype=torch.bool)
        for slot, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
            table[slot, :count] = pages[end - count : end]
            locations = table[slot, :count, None] * _PAGE_SIZE + torch.arange(_PAGE_SIZE)
            written[locations.flatten()[: runs[slot][0]]] = True
        cache = self.random(2 * self.shape.num_kv_heads, len(written), self.shape.head_dim)
        cache.masked_fill_(~written.to(self.device)[:, None], math.nan)
        rows = [(p, slot) for slot, (start, n) in enumerate(runs) for p in range(start, start + n)]
        positions, slots = torch.tensor(rows, dtype=torch.int32).T.contiguous().to(self.device)
        num_live = positions.new_tensor([len(rows) - step.num_padding])
        table = table.to(self.device)
        batch = Batch(positions, slots, table, _PAGE_SIZE, num_live, step.num_decode)
        batch = replace(batch, has_drafts=step.num_drafts > 0, prefills=step.prefills)
        if not self.fp8_cache:
            return batch, Cache(cache)
        return batch, Cache((16 * cache).to(E4M3), KvScales(key=0.07, value=0.05))

    def for_attention(self, step: Step) -> tuple[Tensor, Rope, Cache, Batch]:
        (batch, cache), shape = self.batch(step), self.shape
        qkv, rope = self.random(len(batch.slots), shape.qkv_size), self.rope(batch)
        _avoid_ties(qkv, rope, cache, batch, shape.is_hybrid)
        return qkv, rope, cache, batch

    def routing(self, num_tokens: int) -> Routing:
        shape = self.shape
        ids = self.random(num_tokens, shape.num_experts).topk(shape.top_k).indices.int()
        if shape.is_hybrid:
            ids = torch.nn.functional.pad(ids, (0, 1), value=shape.num_experts)
        gates = self.random(*ids.shape, dtype=torch.float32).softmax(-1)
        return Routing(self.random(num_tokens, shape.hidden_size), ids, gates, shape.is_hybrid)


class SamplingCase:
    """Rows to sample from: three sequences on shuffled slots, one with a draft."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.state = SamplerState.empty(len(_SETTINGS), vocab_size, device)
        self.state.settings.copy_(torch.tensor(_SETTINGS, device=device))
        self.state.seeds.random_()
        self.state.history.random_(6)
        self.logits = torch.randn(4, vocab_size, device=device)
        columns = ([2, 1, 1, 0], [0, 7, 8, 3], [0, 0, 1, 0], [0, 0, 5, 0])
        slots, indices, depths, drafts = torch.tensor(columns, dtype=torch.int32, device=device)
        self.samples = SampleRows(slots, indices, depths, drafts, max_depth=1)

    def __call__(self, kernels: Kernels) -> tuple[Tensor]:
        """Return the tokens and what was recorded as one-hot rows, so that any other id shows."""
        state, vocab_size = deepcopy(self.state), self.logits.shape[1]
        tokens = torch.cat([kernels.sample(self.logits, self.samples, state), state.last_tokens])
        one_hot = tokens[:, None] == torch.arange(vocab_size, device=tokens.device)
        return (torch.cat([one_hot, state.history - self.state.history]),)
