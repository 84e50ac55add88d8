"""Runs each kernel against its twin on random inputs: `warpdecode check`, and the kernel tests."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from warpdecode.kernels.check_draws import DrawCase
from warpdecode.kernels.ops import (
    Batch,
    Cache,
    Experts,
    Kernels,
    KvScales,
    Norm,
    Rope,
    Router,
    Routing,
)
from warpdecode.kernels.reference import ReferenceKernels, rotated_heads
from warpdecode.weights.quantize import fill_random
from warpdecode.weights.weight import E4M3, PLAIN, Format, Weight

# The worst row's relative error against the FP32 twin. One rounding to BF16 costs about 2e-3, an op
# has at most two, and the worst of many short rows comes to three times the mean.
TOLERANCE = 1e-2
_PAGE_SIZE = 16
_TWIN = ReferenceKernels()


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

    def num_bytes(self, format: Format) -> int:
        """About what checking this shape takes: the experts, and the head as the twin widens it."""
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


@dataclass(frozen=True, slots=True)
class Result:
    op: str
    error: float
    repeatable: bool

    @property
    def passed(self) -> bool:
        return self.repeatable and self.error <= TOLERANCE  # NaN fails.


SHAPES = (
    Shape("granite-3.1-1b-a400m", 1024, 16, 8, 64, 32, 8, 512, 49155, qk_norm=False),
    Shape("Qwen3-30B-A3B", 2048, 32, 4, 128, 128, 8, 768, 151936),
    Shape("Qwen3-235B-A22B", 4096, 64, 4, 128, 128, 8, 1536, 151936),
    Shape("Qwen3-Coder-480B-A35B", 6144, 96, 8, 128, 160, 8, 2560, 151936),
)
# A row count in every power of two up to where the tiles stop changing, so every variant runs.
STEPS = (
    Step((5000,)),
    *(Step(tuple(i * 997 % 1500 for i in range(n))) for n in (2, 3, 7, 16, 17, 64, 100, 130)),
    *(Step((40,) * n + (41, 0, 0), num_padding=2) for n in (1, 21, 69)),  # In each expert form.
    Step((3000, 15, 200), num_drafts=20),
    Step((15, 16, 700), ((0, 1), (3000, 37), (0, 150))),
    *(Step((), ((0, n), (64, 3))) for n in (5, 400, 900, 2000, 3000, 8000)),
    Step((9,), ((0, 30), (13000, 5200), (19000, 1100), (25000, 1100), (2100, 1100))),
)


def row_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of any row, so that one bad row cannot hide among good ones."""
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())


def _avoid_ties(qkv: Tensor, rope: Rope, cache: Cache, batch: Batch) -> None:
    """Zero the few queries and keys that FP32's last bits could round either way.

    Both ways are right, yet in a long context they can move a row by more than the tolerance.
    """
    q, k, _ = rotated_heads(qkv, rope, batch, len(cache.entries) // 2)

    def has_tie(heads: Tensor, dtype: torch.dtype) -> Tensor:
        low, high = ((heads * factor).to(dtype).float() for factor in (1 - 1e-6, 1 + 1e-6))
        return (low != high).any(-1)

    tied = torch.cat([has_tie(q, qkv.dtype), has_tie(k / cache.scales.key, cache.entries.dtype)], 1)
    qkv.unflatten(1, (-1, q.shape[2]))[:, : tied.shape[1]][tied] = 0


class Rig:
    """One random layer of a shape. Gains, scales and pages all differ, so that a mix-up shows."""

    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        format: Format = PLAIN,
        fp8_cache: bool | None = None,
    ) -> None:
        """By default the cache is FP8 if the weights are packed."""
        self.fp8_cache = format is not PLAIN if fp8_cache is None else fp8_cache
        self.shape, self.device, self.format = shape, device, format
        H, D, E, I = shape.hidden_size, shape.head_dim, shape.num_experts, shape.expert_width
        self.norm = self._norm(H)
        self.qk_norms = (self._norm(D), self._norm(D)) if shape.qk_norm else None
        self.qkv = self._weight(format, (shape.num_heads + 2 * shape.num_kv_heads) * D, H)
        self.output = self._weight(format, H, shape.num_heads * D)
        self.head = self._weight(format, shape.vocab_size, H)
        self.router = Router(self._weight(PLAIN, E, H), shape.top_k, shape.renormalize)
        self.experts = Experts(self._weight(format, I, H, 2 * E), self._weight(format, H, I, E))

    def _random(self, *size: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device).normal_(0, std)

    def _weight(self, format: Format, num_rows: int, width: int, count: int = 1) -> Weight:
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

    def _norm(self, size: int) -> Norm:
        return Norm(self._random(size, std=0.3) + 1, eps=0.25)

    def rope(self, batch: Batch) -> Rope:
        table = self._random(batch.page_table.shape[1] * _PAGE_SIZE, self.shape.head_dim, std=0.7)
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
        cache = self._random(2 * self.shape.num_kv_heads, len(written), self.shape.head_dim)
        cache.masked_fill_(~written.to(self.device)[:, None], math.nan)
        rows = [(p, slot) for slot, (start, n) in enumerate(runs) for p in range(start, start + n)]
        positions, slots = torch.tensor(rows, dtype=torch.int32).T.contiguous().to(self.device)
        num_live = positions.new_tensor([len(rows) - step.num_padding])
        table = table.to(self.device)
        batch = Batch(
            positions,
            slots,
            table,
            _PAGE_SIZE,
            num_live,
            step.num_decode,
            bool(step.num_drafts),
            step.prefills,
        )
        if not self.fp8_cache:
            return batch, Cache(cache)
        return batch, Cache((16 * cache).to(E4M3), KvScales(key=0.07, value=0.05))

    def ops(self, step: Step) -> dict[str, Callable[[Kernels], tuple[Tensor, ...]]]:
        """Return each op as a function of the implementation, on inputs that stay fixed."""
        batch, cache = self.batch(step)
        shape, T = self.shape, len(batch.positions)
        x = self._random(T, shape.hidden_size, dtype=torch.float32)
        qkv, attended = self._random(T, self.qkv.shape[0]), self._random(T, self.output.shape[1])
        rope = self.rope(batch)
        _avoid_ties(qkv, rope, cache, batch)
        ids = self._random(T, shape.num_experts).topk(shape.top_k).indices.int()
        gates = self._random(T, shape.top_k, dtype=torch.float32).softmax(-1)
        routing = Routing(self._random(T, shape.hidden_size), ids, gates)

        def added(op: Callable[..., None], *args: object) -> tuple[Tensor]:
            result = x.clone()
            op(result, *args)
            return ((result - x)[: T - step.num_padding],)

        def attention(k: Kernels) -> tuple[Tensor, Tensor]:
            after = replace(cache, entries=cache.entries.clone())
            out = k.attend(qkv, rope, after, batch, 2 * shape.head_dim**-0.5)
            # In FP8 one value that rounds the other way can move its own row by a hundredth.
            entries = after.entries.float().nan_to_num(1)
            return out, entries[None] if self.fp8_cache else entries.transpose(0, 1)

        def route(k: Kernels) -> tuple[Tensor, ...]:
            # Rounding may swap two experts in a near-tie. So the ids are judged by the
            # probability that the twin gives them, and a repeated id by the count of them.
            every = replace(self.router, top_k=shape.num_experts)
            full = _TWIN.route(x, self.norm, every, batch)
            ours = k.route(x, self.norm, self.router, batch, self.experts.gate_up)
            by_id = torch.zeros_like(full.gates).scatter_(1, full.ids.long(), full.gates)
            distinct = (
                torch.zeros_like(by_id).scatter_(1, ours.ids.long(), 1.0).sum(1, keepdim=True)
            )
            return ours.hidden, ours.gates, by_id.gather(1, ours.ids.long()), distinct

        return {
            "norm + qkv": lambda k: (k.norm_project(x, self.norm, self.qkv, torch.bfloat16),),
            "rope + attention": attention,
            "output + residual": lambda k: added(k.project_add, attended, self.output, 0.7),
            "routing": route,
            "experts": lambda k: added(k.experts_add, routing, self.experts, batch, 0.7),
            "norm + head": lambda k: (
                k.norm_project(x[:256], self.norm, self.head, torch.float32, 0.3),
            ),
        } | ({"draw": DrawCase(shape.vocab_size, self.device)} if T == 1 else {})

    def layers(self, step: Step) -> Callable[[Kernels], Tensor]:
        """Return three whole layers as a function of the implementation."""
        batch, cache = self.batch(step)
        start = self._random(len(batch.slots), self.shape.hidden_size, dtype=torch.float32)
        rope = self.rope(batch)

        def run(k: Kernels) -> Tensor:
            x = start.clone()
            for _ in range(3):
                qkv = k.norm_project(x, self.norm, self.qkv, torch.bfloat16, 1.0, self.output)
                k.project_add(x, k.attend(qkv, rope, cache, batch, 0.1), self.output, 1.0, self.qkv)
                routing = k.route(x, self.norm, self.router, batch, self.experts.gate_up)
                k.experts_add(x, routing, self.experts, batch, 1.0)
            return x

        return run

    def compare(self, kernels: Kernels, step: Step, num_runs: int = 3) -> Iterator[Result]:
        """Judge every op. Later runs must repeat the first bit for bit, or there is a race."""
        for name, op in self.ops(step).items():
            expected = op(_TWIN)
            first = op(kernels)
            errors = torch.tensor([row_error(*pair) for pair in zip(first, expected, strict=True)])
            repeats = (all(map(torch.equal, first, op(kernels))) for _ in range(num_runs - 1))
            yield Result(name, float(errors.max()), all(repeats))
