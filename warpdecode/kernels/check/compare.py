"""Runs each kernel against its twin on random inputs: `warpdecode check`, and the kernel tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from warpdecode.kernels.check.deltanet import DeltaNetCase, random_rule
from warpdecode.kernels.check.inputs import RandomInputs, SamplingCase, Shape, Step
from warpdecode.kernels.ops import Batch, Cache, Experts, Kernels, Norm, Router
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.weights.formats import E4M3, PLAIN, Format, Weight

# The worst row's relative error against the FP32 twin. One rounding to BF16 costs about 2e-3, an op
# has at most two, and the worst of many short rows comes to three times the mean.
TOLERANCE = 1e-2
_TWIN = ReferenceKernels()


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
    Shape("Qwen3.6-35B-A3B", 2048, 16, 2, 256, 256, 8, 512, 248320, True, True, 64, (16, 32, 128)),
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


def row_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The largest relative error of any row, so that one bad row cannot hide among good ones.

    A row counts as having a norm of at least `floor`.
    """
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=floor)).max())


def cached_rows(cache: Cache) -> Tensor:
    """A row for each entry, with ones where it is unwritten.

    An FP8 cache is one row, as a value that rounds the other way can move its own by a hundredth.
    """
    entries = cache.entries.float().nan_to_num(1)
    return entries[None] if cache.entries.dtype == E4M3 else entries.transpose(0, 1)


def routed(
    x: Tensor, norm: Norm, router: Router, batch: Batch, upcoming: Weight, kernels: Kernels
) -> tuple[Tensor, ...]:
    """Route, in a form that can be compared although rounding may swap two experts in a near-tie.

    Ids are judged by the probability that the twin gives them, and a repeated id by their count.
    """
    every = replace(router, top_k=router.weight.shape[0] - router.has_shared)
    full = _TWIN.route(x, norm, every, batch)
    ours = kernels.route(x, norm, router, batch, upcoming)
    by_id = torch.zeros_like(full.gates).scatter_(1, full.ids.long(), full.gates)
    distinct = torch.zeros_like(by_id).scatter_(1, ours.ids.long(), 1.0).sum(1, keepdim=True)
    chosen = by_id.gather(1, ours.ids.long())  # A shared expert's gate would drown the others.
    return ours.hidden, ours.gates, chosen, chosen[:, : router.top_k], distinct


class Rig(RandomInputs):
    """One random layer of a shape."""

    def __init__(
        self,
        shape: Shape,
        device: torch.device,
        format: Format = PLAIN,
        fp8_cache: bool | None = None,
    ) -> None:
        """By default the cache is FP8 if the weights are packed."""
        super().__init__(shape, device, format is not PLAIN if fp8_cache is None else fp8_cache)
        self.format = format
        H, D, I = shape.hidden_size, shape.head_dim, shape.expert_width
        E = shape.num_experts + shape.is_hybrid
        self.norm = self.random_norm(H)
        self.qkv = self.random_weight(format, shape.qkv_size, H)
        self.output = self.random_weight(format, H, shape.num_heads * D)
        self.head = self.random_weight(format, shape.vocab_size, H)
        router = self.random_weight(PLAIN, E, H)
        self.router = Router(router, shape.top_k, shape.renormalize, shape.is_hybrid)
        self.experts = Experts(
            self.random_weight(format, I, H, 2 * E), self.random_weight(format, H, I, E)
        )
        self.mixed = self.experts  # The same, but with any shared expert in BF16.
        if shape.is_hybrid and format is not PLAIN:
            gate_up, down = self.experts.gate_up, self.experts.down
            shared = Experts(self.random_weight(PLAIN, 2 * I, H), self.random_weight(PLAIN, H, I))
            self.mixed = Experts(
                gate_up.rows(0, (E - 1) * 2 * I), down.rows(0, (E - 1) * H), shared
            )
        if shape.deltanet:
            num_keys, num_heads, size = shape.deltanet
            self.rule, self.ba = random_rule(self), self.random_weight(PLAIN, 2 * num_heads, H)
            self.qkvz = self.random_weight(format, 2 * (num_keys + num_heads) * size, H)
            self.deltanet_output = self.random_weight(format, H, num_heads * size)

    def ops(self, step: Step) -> dict[str, Callable[[Kernels], tuple[Tensor, ...]]]:
        """Return each op as a function of the implementation, on inputs that stay fixed."""
        qkv, rope, cache, batch = self.for_attention(step)
        shape, T = self.shape, len(batch.positions)
        x = self.random(T, shape.hidden_size, dtype=torch.float32)
        attended, routing = self.random(T, self.output.shape[1]), self.routing(T)

        def added(op: Callable[..., None], *args: object) -> tuple[Tensor]:
            result = x.clone()
            op(result, *args)
            return ((result - x)[: T - step.num_padding],)

        def attention(k: Kernels) -> tuple[Tensor, Tensor]:
            after = replace(cache, entries=cache.entries.clone())
            out = k.attend(qkv, rope, after, batch, 2 * shape.head_dim**-0.5, shape.is_hybrid)
            return out, cached_rows(after)

        ops: dict[str, Callable[[Kernels], tuple[Tensor, ...]]] = {
            "norm + qkv": lambda k: (k.norm_project(x, self.norm, self.qkv, torch.bfloat16),),
            "rope + attention": attention,
            "output + residual": lambda k: added(k.project_add, attended, self.output, 0.7),
            "routing": lambda k: routed(x, self.norm, self.router, batch, self.experts.gate_up, k),
            "experts": lambda k: added(k.experts_add, routing, self.experts, batch, 0.7),
            "norm + head": lambda k: (
                k.norm_project(x[:256], self.norm, self.head, torch.float32, 0.3),
            ),
        }
        if T == 1:
            ops["sample"] = SamplingCase(shape.vocab_size, self.device)
        if self.mixed.shared:
            ops["mixed experts"] = lambda k: added(k.experts_add, routing, self.mixed, batch, 0.7)
        if shape.deltanet:
            ops["norm + qkvz and ba"] = partial(self.deltanet_inputs, x)
            ops["deltanet"] = DeltaNetCase(self, self.rule, step, batch)
        return ops

    def deltanet_inputs(self, x: Tensor, k: Kernels) -> tuple[Tensor, Tensor]:
        ba = k.norm_project(x, self.norm, self.ba, torch.float32)
        return k.norm_project(x, self.norm, self.qkvz, torch.bfloat16, 1.0, self.output), ba

    def layers(self, step: Step) -> Callable[[Kernels], Tensor]:
        """Return three whole layers as a function of the implementation.

        Of a hybrid shape, the second has DeltaNet and the mixed experts.
        """
        batch, cache = self.batch(step)
        start = self.random(len(batch.slots), self.shape.hidden_size, dtype=torch.float32)
        rope, gated = self.rope(batch), self.shape.is_hybrid
        case = DeltaNetCase(self, self.rule, step, batch) if gated else None

        def run(k: Kernels) -> Tensor:
            x, state = start.clone(), case.fresh_state() if case else None
            for i in range(3):
                if case and state and i == 1:
                    out = k.deltanet(*self.deltanet_inputs(x, k), self.rule, state, case.batch)
                    k.project_add(x, out, self.deltanet_output, 1.0, self.qkv)
                else:
                    qkv = k.norm_project(x, self.norm, self.qkv, torch.bfloat16, 1.0, self.output)
                    out = k.attend(qkv, rope, cache, batch, 0.1, gated)
                    k.project_add(x, out, self.output, 1.0, self.qkv)
                routing = k.route(x, self.norm, self.router, batch, self.experts.gate_up)
                k.experts_add(x, routing, self.mixed if i == 1 else self.experts, batch, 1.0)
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
