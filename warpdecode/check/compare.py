"""Runs each of a model's ops at some steps, and compares it with its twin.

The projections and the experts use the model's own weights, on random inputs. They treat each token
on its own, so the slow twin runs once, on a few hundred tokens that steps of every size then reuse.
Attention, DeltaNet, routing and sampling use random values, though a lone row's experts are routed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from warpdecode.check.deltanet import DeltaNetCase
from warpdecode.check.inputs import RandomInputs, SamplingCase
from warpdecode.check.models import form_of
from warpdecode.check.steps import Step, Steps
from warpdecode.check.streams import IndexerCase, NgramCase
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import Norm, Router
from warpdecode.kernels.qwen4.reference import Mix, split_row
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.draft import DraftModel
from warpdecode.model.streams import NgramDeltaNet, SparseAttention
from warpdecode.model.transformer import DeltaNet, DraftHead, MoE, Transformer, Weights
from warpdecode.weights.formats import E4M3, FORMATS, Weight

# The worst row's relative error against the twin. One rounding to BF16 costs about 2e-3, an op
# has at most two, and the worst of many short rows comes to three times the mean.
TOLERANCE = 1e-2
# With quantised inputs, by a code's bits. A value near a tie may round the other way than in the
# twin, by up to an eighth or a half. In the experts, that moves further values across ties.
QUANTIZED_TOLERANCES = {8: 8e-2, 4: 0.15}
_TWIN = ReferenceKernels()
_NUM_TOKENS = 251  # A prime, so that no tile's size is a multiple of it.
_DEQUANTIZED_ROWS = 8192  # Of a head at a time, which bounds the twin's memory.
_START_UP_ROWS = 16  # Of a step's attention. The twin takes its sequences in turn, on the host.
_ROUNDED_AWAY = 1e-3  # Of the residual: FP32 would round a smaller sum into it.
_STORE_STEPS = 3  # That kernel has one variant for any number of rows.

Outputs = tuple[Tensor, ...]
ByToken = Callable[[Tensor, Step, Kernels], Tensor]  # An op on the tokens with these indices.


@dataclass(frozen=True, slots=True)
class Result:
    op: str
    step: Step
    error: float
    repeatable: bool
    tolerance: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.repeatable and self.error <= self.tolerance  # NaN fails.

    def __str__(self) -> str:
        fault = f"differs from its PyTorch twin by {self.error:.1e} (the limit is {self.tolerance})"
        is_race = not self.repeatable and self.error <= self.tolerance
        return f"{self.op} at {self.step} {'changes from run to run' if is_race else fault}"


@dataclass(frozen=True, slots=True)
class Case:
    """An op as a function of the implementation, on inputs that stay fixed."""

    op: str
    step: Step
    run: Callable[[Kernels], Outputs]
    expected: Outputs | None = None  # By default, the twin's. Further outputs need only repeat.
    floor: float = 0.0

    def judge(self, kernels: Kernels, num_runs: int) -> Result:
        """Later runs must repeat the first bit for bit, or there is a race."""
        expected, first = self.expected or self.run(_TWIN), self.run(kernels)
        errors = [row_error(*pair, self.floor) for pair in zip(first, expected, strict=False)]
        repeats = (all(map(torch.equal, first, self.run(kernels))) for _ in range(num_runs - 1))
        return Result(self.op, self.step, float(torch.tensor(errors).max()), all(repeats))


def compare(model: Transformer, steps: Steps, at_start_up: bool = False) -> Iterator[Result]:
    """Start-up has little time, and allows for trained weights."""
    judge = partial(Case.judge, kernels=model.kernels, num_runs=2 if at_start_up else 3)
    return map(judge, Cases(model, at_start_up).at(steps))  # A loop would keep a case alive.


def compare_quantized(model: Transformer, steps: Sequence[Step]) -> Iterator[Result]:
    """At the steps that quantise. The weights are random, as trained ones would magnify a tie."""
    steps = [step for step in steps if model.quantizes(step.num_rows, bool(step.prefill))]
    if not steps:
        return
    random = cache(RandomInputs(model.config, model.rotary.device, False, model.rank).random_weight)

    def like(weight: Weight, **changes: Any) -> Weight:
        return replace(random(weight.format, *weight.shape), **changes)

    layers = [layer.quantizing(model.quantized, like) for layer in model.weights.layers]
    model = replace(model, weights=replace(model.weights, layers=layers))
    tolerance = max(QUANTIZED_TOLERANCES[FORMATS[name].bits] for name in model.quantized)
    for case in Cases(model).layers(model, Steps.alike(*steps)):
        yield replace(case.judge(model.kernels, 3), tolerance=tolerance)


def row_error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """The largest relative error of any row, so that one bad row cannot hide among good ones.

    A row counts as having a norm of at least `floor`. One of zeros must match exactly.
    """
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    errors, norms = (actual - expected).norm(dim=1), expected.norm(dim=1).clamp(min=floor)
    return float((errors / norms).masked_fill_(errors == 0, 0).max())


class Cases:
    def __init__(self, model: Transformer, at_start_up: bool = False) -> None:
        self._model, self._device, self._at_start_up = model, model.rotary.device, at_start_up
        self._inputs = RandomInputs(model.config, self._device, model.fp8_cache, model.rank)
        self._x = self._inputs.random(_NUM_TOKENS, model.config.hidden_size, dtype=torch.float32)
        self._rows = self._x  # Of the residual stream.
        if model.config.streams:
            self._rows = self._inputs.random(_NUM_TOKENS, model.width, dtype=torch.float32)

    def at(self, steps: Steps) -> Iterator[Case]:
        weights = self._model.weights
        yield from self.layers(self._model, steps)
        for step in steps.attention:
            yield from self._attention(step)
        if self._model.config.streams:
            yield from self._streams(weights, steps)
        for step in steps.deltanet if self._model.config.deltanet else ():
            yield Case("deltanet", step, DeltaNetCase(self._inputs, self._model, step))
        yield from self._head(weights, steps.head)
        if any(step.num_rows == 1 for step in steps.head):  # Its kernels have no other variant.
            sample = SamplingCase(self._model.config.vocab_size, self._device)
            yield Case("sampling", Step((0,) * 3, num_drafts=1), sample)
        for case in self._draft_head(weights.draft, steps) if weights.draft else ():
            yield replace(case, op=f"draft head's {case.op}")

    def layers(self, model: Transformer, steps: Steps) -> Iterator[Case]:
        """Layers that are stored alike launch the same variants, so one stands for them all."""
        dense, weights = [replace(step, num_padding=0) for step in steps.dense], model.weights
        mixers, ffns = [ly.mixer for ly in weights.layers], [ly.ffn for ly in weights.layers]
        for index in {form_of(mixer): i for i, mixer in enumerate(mixers)}.values():
            yield from self._mixer_inputs(model, index, dense)
        outputs = [(mixer.output, weights.upcoming(i)) for i, mixer in enumerate(mixers)]
        for output, upcoming in {form_of(*pair): pair for pair in outputs}.values():
            yield from self._project_add(output, upcoming, dense)
        for ffn in {form_of(f.router.weight, f.experts.gate_up): f for f in ffns}.values():
            yield from self._route(ffn.router, ffn.experts.gate_up, steps.dense)
        for ffn in {form_of(f.experts): f for f in ffns}.values():
            yield from self._experts(ffn, steps.experts)

    def _draft_head(self, head: DraftHead, steps: Steps) -> Iterator[Case]:
        """Every step stores its keys and values, but only decodes run the rest of its layer."""
        draft, weights = DraftModel(self._model), self._model.weights
        ids = torch.randint(len(weights.embedding), (_NUM_TOKENS,), device=self._device).int()

        def join(tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            model = replace(self._model, kernels=kernels)
            return model.join(ids[tokens], self._rows[tokens], weights.final_norm, head.join)

        yield from self._by_token("join", join, steps.dense)
        yield from self._mixer_inputs(draft.kv_model, 0, steps.dense, "kv")
        num_columns = sum(w.shape[0] for w in draft.kv_model.weights.layers[0].mixer.inputs)
        yield from (self._store(step, num_columns) for step in steps.attention[:_STORE_STEPS])
        if steps.draft:
            yield from self.layers(draft.model, Steps.alike(*steps.draft))
            yield from self._head(draft.model.weights, steps.draft)

    def _mixer_inputs(
        self, model: Transformer, index: int, steps: Sequence[Step], name: str = "qkv"
    ) -> Iterator[Case]:
        def run(part: int, tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            return replace(model, kernels=kernels).start_layer(index, self._rows[tokens])[part]

        mixer = model.weights.layers[index].mixer
        weights = {name: mixer.inputs[0]}
        if isinstance(mixer, DeltaNet):
            weights = {"qkvz": mixer.inputs[0], "ba": mixer.ba}
        elif isinstance(mixer, SparseAttention):
            weights["indexer"] = mixer.index
        for part, (label, weight) in enumerate(weights.items()):
            op = f"norm + {label} in {weight.format.name}"
            yield from self._by_token(op, partial(run, part), steps)

    def _streams(self, weights: Weights, steps: Steps) -> Iterator[Case]:
        for mix in (weights.layers[0].ffn.norm, weights.final_norm):
            yield from self._mix(cast(Mix, mix), steps.dense)
        for mixer in (ly.mixer for ly in weights.layers if isinstance(ly.mixer, NgramDeltaNet)):
            for weight in (mixer.ngrams.key, mixer.ngrams.value):
                yield from self._project_add(weight, None, steps.dense)
            for step in steps.deltanet:
                case = NgramCase(self._inputs, self._model, step.batch(self._device), mixer.ngrams)
                yield Case("n-grams", step, case)

    def _mix(self, mix: Mix, steps: Sequence[Step]) -> Iterator[Case]:
        """A block's mix takes in the last one's result. The head's has none to take."""
        has_gates = mix.down.shape[0] > mix.up.shape[1]

        def run(part: int, tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            x, added = self._rows[tokens], self._x[tokens]
            out = torch.zeros_like(x) if has_gates else x
            hidden = kernels.mix(x, mix, added if has_gates else None, out)
            return (hidden, torch.cat([out, added], 1), split_row(out)[1][..., 0])[part]

        labels = ("mix", "streams", "streams' gates") if has_gates else ("last mix",)
        for part, label in enumerate(labels):
            yield from self._by_token(label, partial(run, part), steps)

    def _head(self, weights: Weights, steps: Sequence[Step]) -> Iterator[Case]:
        norm, weight, scale = _own(weights.final_norm), weights.head, self._model.config.logit_scale
        count = math.lcm(_DEQUANTIZED_ROWS, weight.format.block_rows)
        pieces = (weight.rows(start, count) for start in range(0, weight.shape[0], count))
        parts = [_TWIN.norm_project(self._x, norm, w, torch.float32, scale) for w in pieces]

        def run(tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            return kernels.norm_project(self._x[tokens], norm, weight, torch.float32, scale)

        op = f"norm + head in {weight.format.name}"
        return self._by_token(op, run, steps, torch.cat(parts, dim=1))

    def _project_add(
        self, weight: Weight, upcoming: Weight | None, steps: Sequence[Step]
    ) -> Iterator[Case]:
        hidden = self._inputs.random(_NUM_TOKENS, weight.shape[1])

        def run(tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            if self._model.config.streams:  # The next mix adds it.
                return kernels.norm_project(hidden[tokens], None, weight, torch.float, 1, upcoming)
            x, scale = self._x[tokens], self._model.config.residual_scale
            kernels.project_add(x, hidden[tokens], weight, scale, upcoming)
            return x.sub_(self._x[tokens])

        return self._by_token(f"output + residual in {weight.format.name}", run, steps)

    def _experts(self, ffn: MoE, steps: Sequence[Step]) -> Iterator[Case]:
        routing, experts = self._inputs.routing(_NUM_TOKENS), ffn.experts

        def run(tokens: Tensor, step: Step, kernels: Kernels) -> Tensor:
            batch = step.blank_batch(self._device)
            x, scale = self._x[tokens], self._model.config.residual_scale
            own = routing.rows(tokens)
            if experts.gate_up.quantizes:  # The norm writes their input, but the choice is fixed.
                normed = kernels.route(x, _own(ffn.norm), ffn.router, batch, experts.gate_up)
                # Under one dominant gate, a single tie can move a row by 6e-2 on an H100.
                own = replace(normed, ids=own.ids, gates=own.gates**0.25)
            kernels.experts_add(x, own, experts, batch, scale)
            return x.sub_(self._x[tokens])

        name = "mixed experts" if experts.shared else "experts"
        least = _ROUNDED_AWAY * self._x.shape[1] ** 0.5
        for case in self._by_token(f"{name} in {experts.down.format.name}", run, steps):
            if case.step.decode and case.step.num_rows == 1:
                case = Case(case.op, case.step, self._routed(ffn), floor=min(case.floor, least))
            yield case

    def _routed(self, ffn: MoE) -> Callable[[Kernels], Outputs]:
        """A lone row's expert kernels may choose for themselves. This row is far from a tie."""
        router, K = ffn.router, ffn.router.top_k
        every = replace(router, top_k=router.weight.shape[0] - router.has_shared)
        batch = Step.prompt(_NUM_TOKENS).blank_batch(self._device)
        gates = _TWIN.route(self._x, _own(ffn.norm), every, batch, None).gates
        row = self._x[int((gates[:, K - 1] - gates[:, K : K + 1].sum(1)).argmax()), None]

        def run(kernels: Kernels) -> Outputs:
            x, batch = row.clone(), Step((0,)).blank_batch(self._device)
            routing = kernels.route(x, _own(ffn.norm), router, batch, ffn.experts.gate_up)
            # Trained experts would magnify this rounding, if the twin did without it.
            routing = replace(routing, hidden=routing.hidden.bfloat16())
            kernels.experts_add(x, routing, ffn.experts, batch, self._model.config.residual_scale)
            return (x.sub_(row),)

        return run

    def _by_token(
        self, op: str, run: ByToken, steps: Sequence[Step], expected: Tensor | None = None
    ) -> Iterator[Case]:
        """With trained weights a row's terms may cancel, so it counts as at least the median."""
        if expected is None:
            every = torch.arange(_NUM_TOKENS, device=self._device)
            expected = run(every, Step.prompt(_NUM_TOKENS), _TWIN)
        floor = max(float(expected.norm(dim=1).median()), _ROUNDED_AWAY * expected.shape[1] ** 0.5)

        def case(step: Step) -> Case:
            # Each step starts at another token, so what the last left in memory is no answer.
            size, live = step.num_rows, slice(step.num_rows - step.num_padding)
            tokens = torch.arange(size, 2 * size, device=self._device) % _NUM_TOKENS
            wanted, least = (expected[tokens[live]],), floor if self._at_start_up else 0.0
            return Case(op, step, lambda k: (run(tokens, step, k)[live],), wanted, least)

        return map(case, steps)

    def _route(self, router: Router, upcoming: Weight, steps: Sequence[Step]) -> Iterator[Case]:
        """With random weights, since a trained router's large logits magnify any rounding.

        Rounding may still swap two experts in a near-tie. So ids are judged by the probability that
        the twin gives them, and a repeated id by their count.
        """
        format, (E, H) = router.weight.format, router.weight.shape
        router = replace(router, weight=self._inputs.random_weight(format, E, H))
        norm = None if self._model.config.streams else self._inputs.random_norm(H)
        every = replace(router, top_k=E - router.has_shared)

        def run(x: Tensor, step: Step, kernels: Kernels) -> Outputs:
            batch = (step if len(x) > 1 else Step.prompt(1)).blank_batch(x.device)  # See `_routed`.
            full = _TWIN.route(x, norm, every, batch, None)
            ours = kernels.route(x, norm, router, batch, upcoming)
            by_id = torch.zeros_like(full.gates).scatter_(1, full.ids.long(), full.gates)
            count = torch.zeros_like(by_id).scatter_(1, ours.ids.long(), 1.0).sum(1, keepdim=True)
            chosen = by_id.gather(1, ours.ids.long())  # A shared expert's gate drowns the others.
            return ours.hidden, ours.gates, chosen, chosen[:, : router.top_k], count

        for step in steps:
            x = self._inputs.random(step.num_rows, H, dtype=torch.float if norm else torch.bfloat16)
            yield Case(f"routing in {format.name}", step, partial(run, x, step))

    def _attention(self, step: Step) -> Iterator[Case]:
        """The twin gives the whole cache, and at start-up the output of only a few rows."""
        qkv, rope, cache, batch = self._inputs.for_attention(step)
        count = min(len(qkv), _START_UP_ROWS) if self._at_start_up else len(qkv)
        rows = torch.arange(count, device=self._device) * (len(qkv) - 1) // max(count - 1, 1)
        scale = 2 * self._model.config.head_dim**-0.5
        if self._model.config.streams:
            indexer = IndexerCase(self._inputs, self._model, batch, rope.table)
            yield Case("indexer's keys", step, indexer.index)
            yield Case("indexer's choice", step, indexer.choose)
            batch = replace(batch, seen=indexer.seen)

        def run(kernels: Kernels) -> Outputs:
            after = replace(cache, entries=cache.entries.clone())
            out = kernels.attend(qkv, rope, after, batch, scale)
            return out[rows], _cached_rows(after.entries), out

        written = replace(cache, entries=cache.entries.clone())
        _TWIN.store(qkv, rope, written, batch)
        few = _TWIN.attend(qkv[rows], rope, written, batch.rows(rows), scale)
        yield Case("rope + attention", step, run, (few, _cached_rows(written.entries)))

    def _store(self, step: Step, num_columns: int) -> Case:
        qkv, rope, cache, batch = self._inputs.for_attention(step)
        qkv, rope = qkv[:, -num_columns:].clone(), replace(rope, gated=False)

        def run(kernels: Kernels) -> Outputs:
            after = replace(cache, entries=cache.entries.clone())
            kernels.store(qkv, rope, after, batch)
            return (_cached_rows(after.entries),)

        return Case("rope + store", step, run)


def _cached_rows(entries: Tensor) -> Tensor:
    """A row for each entry, with ones where it is unwritten.

    An FP8 cache is one row, as a value that rounds the other way can move its own by a hundredth.
    """
    values = entries.float().nan_to_num(1)
    return values[None] if entries.dtype == E4M3 else values.transpose(0, 1)


def _own(norm: Norm) -> Norm | None:
    """The norm that the op after it applies. A mix is an op itself."""
    return None if isinstance(norm, Mix) else norm
