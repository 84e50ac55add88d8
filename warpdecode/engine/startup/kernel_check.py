"""At start-up, compares every kernel variant that the model will launch with its PyTorch twin.

The projections and the experts use the model's own weights, on random inputs. They treat each token
on its own, so the slow twin runs once, on a few hundred tokens that steps of every size then reuse.
Attention, DeltaNet, routing and sampling use random values throughout.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from warpdecode.engine.plan import PAGE_SIZE
from warpdecode.engine.runner.runner import Runner
from warpdecode.engine.startup.device import describe
from warpdecode.engine.startup.warmup import most_decode_rows, most_head_rows
from warpdecode.kernels.check.compare import TOLERANCE, Result, cached_rows, routed, row_error
from warpdecode.kernels.check.deltanet import DeltaNetCase, random_rule
from warpdecode.kernels.check.inputs import RandomInputs, SamplingCase, Shape, Step
from warpdecode.kernels.ops import Batch, Experts, Kernels, Norm, Router, Routing, State
from warpdecode.kernels.reference import ReferenceKernels, without_gates
from warpdecode.model.transformer import DeltaNet, Transformer
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import Weight

logger = logging.getLogger(__name__)

# Trained weights can have one direction that outweighs the rest, so that rounding errors do not
# average out over a row as they do with random ones.
LIMIT = 2 * TOLERANCE
_TWIN = ReferenceKernels()
_NUM_TOKENS = 251  # A prime, so that no tile's size is a multiple of it.
_TWIN_ROWS = 16  # Of a step's attention. The twin takes its sequences in turn, on the host.
_DEQUANTIZED_ROWS = 8192  # Of a weight at a time, which bounds the twin's memory.
_MOST_DECODE_ROWS, _MOST_PREFILL_ROWS = 512, 1024  # Past these, attention's tiles stay the same.
_MOST_DELTANET_ROWS = 8  # Of decode, likewise.
_CONTEXT = 4500  # No split of the context is empty.
_LONG_PREFIX, _LONG_ROWS = 12350, 8192  # For cuDNN: a causal block, and three of the prefix.

Outputs = tuple[Tensor, ...]
Op = Callable[[Tensor, Batch], Outputs]  # Of the tokens with these indices.


def check_kernels(runner: Runner, max_step_tokens: int) -> None:
    """Each rank checks its own shard, with no collective."""
    started, card, errors = time.perf_counter(), describe(runner.device), []
    for result in comparisons(runner, max_step_tokens):
        if not result.error <= LIMIT:  # NaN fails.
            fault = f"differs from its PyTorch twin by {result.error:.1e} (the limit is {LIMIT})"
        elif not result.repeatable:
            fault = "changes from run to run"
        else:
            errors.append(result.error)
            continue
        raise StartupError(
            f"The kernels are wrong on the {card}: {result.op} {fault}. "
            "Run `warpdecode check`, and report its output with this message."
        )
    logger.info(
        "The kernels match their twins in %d comparisons, run twice: worst error %.1e, %.1f s.",
        len(errors),
        max(errors),
        time.perf_counter() - started,
    )


def comparisons(runner: Runner, max_step_tokens: int) -> Iterator[Result]:
    """Layers that are stored alike launch the same variants, so one stands for them all."""
    torch.manual_seed(0)
    model, check = runner.model, _Check(runner.model)
    weights, sizes = model.weights, _ragged_sizes(max_step_tokens)
    mixers, ffns = [ly.mixer for ly in weights.layers], [ly.ffn for ly in weights.layers]
    for weight, mixer in {_form(w, m.output): (w, m) for m in mixers for w in m.inputs}.values():
        yield from check.norm_project("qkv", mixer.norm, weight, mixer.output, sizes)
    for mixer in {_form(m.ba): m for m in mixers if isinstance(m, DeltaNet)}.values():
        yield from check.norm_project("ba", mixer.norm, mixer.ba, None, sizes)
    outputs = zip((mixer.output for mixer in mixers), weights.upcoming, strict=True)
    for output, upcoming in {_form(*pair): pair for pair in outputs}.values():
        yield from check.project_add(output, upcoming, sizes)
    for ffn in {_form(f.router.weight, f.experts.gate_up): f for f in ffns}.values():
        yield from check.route(ffn.router, ffn.experts.gate_up, sizes)
    steps = [Step((0,) * size) for size in _ragged_sizes(most_decode_rows(runner))]
    steps += _prefills(sizes)
    for ffn in {_experts_form(f.experts): f for f in ffns}.values():
        yield from check.experts(ffn.experts, steps)
    yield from map(check.attention, _attention_steps(runner.num_slots, max_step_tokens))
    if model.config.deltanet:
        yield from check.deltanet(model, _deltanet_steps(runner, max_step_tokens))
    head_sizes = _ragged_sizes(most_head_rows(runner, max_step_tokens))
    yield from check.norm_project("head", weights.final_norm, weights.head, None, head_sizes)
    sample = SamplingCase(model.config.vocab_size, runner.device)
    yield _twice("sampling", partial(sample, model.kernels), sample(_TWIN))


def rank_shape(model: Transformer) -> Shape:
    config, (_, H, I) = model.config, model.weights.layers[0].ffn.experts.sizes
    heads, kv_heads = (len(model.rank.shard(n)) for n in (config.num_heads, config.num_kv_heads))
    D, K, V = config.head_dim, config.top_k, config.vocab_size
    mixers = (layer.mixer for layer in model.weights.layers)
    sizes = next((mixer.rule.sizes for mixer in mixers if isinstance(mixer, DeltaNet)), None)
    shape = Shape("", H, heads, kv_heads, D, config.num_experts, K, I, V, config.qk_norm)
    return replace(shape, rotary_dim=config.rotary_dim, deltanet=sizes)


def _form(*weights: Weight) -> tuple[object, ...]:
    return tuple((weight.shape, weight.format) for weight in weights)


def _experts_form(experts: Experts) -> tuple[object, ...]:
    return _form(experts.gate_up, experts.down), experts.shared and _experts_form(experts.shared)


def _ragged_sizes(largest: int) -> list[int]:
    """One size in each power of two, like the warm-up's, but one short so that masks matter."""
    powers = (1 << n for n in range((largest - 1).bit_length() + 1))
    return [min(size - 1 if size > 2 else size, largest) for size in powers]


def _attention_steps(num_slots: int, max_step_tokens: int) -> Iterator[Step]:
    """Drafts take the kernels of a short prefill."""
    for size in _ragged_sizes(min(num_slots, _MOST_DECODE_ROWS)):
        yield Step((_CONTEXT, *(1 + 37 * i % 100 for i in range(1, size))))
    for size in _ragged_sizes(min(max_step_tokens, _MOST_PREFILL_ROWS)):
        prefills = ((_CONTEXT, size - size // 3), (5, size // 3))
        yield Step((), tuple((start, length) for start, length in prefills if length))
    yield Step((), ((_LONG_PREFIX, min(max_step_tokens, _LONG_ROWS)),))


def _deltanet_steps(runner: Runner, max_step_tokens: int) -> Iterator[Step]:
    """Only the numbers of rows matter, and whether a sequence starts at position 0."""
    for size in _ragged_sizes(min(runner.num_slots, _MOST_DELTANET_ROWS)):
        yield Step(tuple(range(size, 0, -1)), num_padding=size // 3)
    for size in _ragged_sizes(min(max(runner.max_rows_with_drafts, 1), _MOST_DELTANET_ROWS))[1:]:
        yield Step((1, 0)[: size - 1], num_drafts=max(size - 2, 1))
    size = min(max_step_tokens, _MOST_PREFILL_ROWS // 4)
    yield Step((1,), ((5, size), (0, size // 2 + 1)))


def _twice(op: str, run: Callable[[], Outputs], expected: Outputs, floor: float = 0.0) -> Result:
    """The second run must repeat the first bit for bit. Outputs past `expected` do only that."""
    first = run()
    errors = torch.tensor([row_error(*pair, floor) for pair in zip(first, expected, strict=False)])
    return Result(op, float(errors.max()), all(map(torch.equal, first, run())))


class _Check:
    def __init__(self, model: Transformer) -> None:
        config, self._device = model.config, model.rotary.device
        self._config, self._kernels, self._shape = config, model.kernels, rank_shape(model)
        self._inputs = RandomInputs(self._shape, self._device, model.fp8_cache)
        self._x = self._inputs.random(_NUM_TOKENS, config.hidden_size, dtype=torch.float32)

    def norm_project(
        self, name: str, norm: Norm, weight: Weight, upcoming: Weight | None, sizes: list[int]
    ) -> Iterator[Result]:
        """Only those with FP32 results, such as the head, prefetch nothing."""
        dtype, scale = torch.bfloat16, 1.0
        if upcoming is None:
            dtype, scale = torch.float32, self._config.logit_scale
        count = math.lcm(_DEQUANTIZED_ROWS, weight.format.block_rows)
        pieces = (weight.rows(start, count) for start in range(0, weight.shape[0], count))
        parts = [_TWIN.norm_project(self._x, norm, w, torch.float32, scale) for w in pieces]

        def run(tokens: Tensor, batch: Batch) -> Outputs:
            x = self._x[tokens]
            return (self._kernels.norm_project(x, norm, weight, dtype, scale, upcoming),)

        op = f"norm + {name} in {weight.format.name}"
        return self._by_token(op, run, torch.cat(parts, dim=1), _prefills(sizes))

    def project_add(self, weight: Weight, upcoming: Weight, sizes: list[int]) -> Iterator[Result]:
        hidden = self._inputs.random(_NUM_TOKENS, weight.shape[1])
        expected, scale = torch.zeros_like(self._x), self._config.residual_scale
        _TWIN.project_add(expected, hidden, weight, scale)

        def run(tokens: Tensor, batch: Batch) -> Outputs:
            x = self._x[tokens]
            self._kernels.project_add(x, hidden[tokens], weight, scale, upcoming)
            return (x.sub_(self._x[tokens]),)

        op = f"output + residual in {weight.format.name}"
        return self._by_token(op, run, expected, _prefills(sizes))

    def experts(self, experts: Experts, steps: list[Step]) -> Iterator[Result]:
        routing = self._inputs.routing(_NUM_TOKENS)
        expected, scale = torch.zeros_like(self._x), self._config.residual_scale
        _TWIN.experts_add(expected, routing, experts, self._batch(_NUM_TOKENS), scale)

        def run(tokens: Tensor, batch: Batch) -> Outputs:
            x = self._x[tokens]
            rows = routing.hidden[tokens], routing.ids[tokens], routing.gates[tokens]
            chosen = Routing(*rows, routing.has_shared)
            self._kernels.experts_add(x, chosen, experts, batch, scale)
            return (x.sub_(self._x[tokens]),)

        return self._by_token(f"experts in {experts.down.format.name}", run, expected, steps)

    def _by_token(self, op: str, run: Op, expected: Tensor, steps: list[Step]) -> Iterator[Result]:
        """A row's error counts against the typical row at least, since its own terms may cancel.

        It also counts against a thousandth of the residual, which FP32 would round a tiny sum into.
        """
        floor = max(float(expected.norm(dim=1).median()), 1e-3 * expected.shape[1] ** 0.5)
        for step in steps:
            size = sum(length for _, length in step.runs)
            # Each step starts at another token, so what the last left in memory is no answer.
            tokens = torch.arange(size, 2 * size, device=self._device) % _NUM_TOKENS
            again = partial(run, tokens, self._batch(size, step.num_decode))
            yield _twice(f"{op} at {step}", again, (expected[tokens],), floor)

    def _batch(self, size: int, num_decode: int = 0) -> Batch:
        """Outside attention, only the counts of rows matter."""
        zeros = torch.zeros(size, dtype=torch.int32, device=self._device)
        return Batch(zeros, zeros, zeros[None], PAGE_SIZE, zeros[:1] + size, num_decode)

    def route(self, router: Router, upcoming: Weight, sizes: list[int]) -> Iterator[Result]:
        """With random weights, since a trained router's large logits magnify any rounding."""
        format, norm = router.weight.format, self._inputs.random_norm(self._shape.hidden_size)
        router = replace(router, weight=self._inputs.random_weight(format, *router.weight.shape))
        for size, step in zip(sizes, _prefills(sizes), strict=True):
            x = self._inputs.random(size, self._shape.hidden_size, dtype=torch.float32)
            run = partial(routed, x, norm, router, self._batch(size), upcoming)
            op = f"routing in {format.name} at {step}"
            yield _twice(op, partial(run, self._kernels), run(_TWIN))

    def attention(self, step: Step) -> Result:
        """The twin gives the whole cache, and the output of a few rows."""
        qkv, rope, cache, batch = self._inputs.for_attention(step)
        gated = self._shape.is_hybrid
        scale, last = 2 * self._shape.head_dim**-0.5, len(qkv) - 1
        places = sorted({last * i // (_TWIN_ROWS - 1) for i in range(_TWIN_ROWS)})
        rows = torch.tensor(places, device=self._device)

        def run(kernels: Kernels) -> Outputs:
            after = replace(cache, entries=cache.entries.clone())
            out = kernels.attend(qkv, rope, after, batch, scale, gated)
            return out[rows], cached_rows(after), out

        written = replace(cache, entries=cache.entries.clone())
        _TWIN.rope_and_cache(without_gates(qkv, cache)[0] if gated else qkv, rope, written, batch)
        few = replace(batch, positions=batch.positions[rows], slots=batch.slots[rows])
        expected = _TWIN.attend(qkv[rows], rope, written, few, scale, gated), cached_rows(written)
        return _twice(f"rope + attention at {step}", partial(run, self._kernels), expected)

    def deltanet(self, model: Transformer, steps: Iterator[Step]) -> Iterator[Result]:
        """The kernels are compiled for the model's own layout of pages."""
        rule = random_rule(self._inputs)
        pool = State.within(model.new_cache(PAGE_SIZE), PAGE_SIZE, rule.sizes[2], 0).pool
        layout = len(pool), pool.shape[2], model.num_state_pages(PAGE_SIZE)
        for step in steps:
            case = DeltaNetCase(self._inputs, rule, step, self._inputs.batch(step)[0], layout)
            yield _twice(f"deltanet at {step}", partial(case, self._kernels), case(_TWIN))


def _prefills(sizes: list[int]) -> list[Step]:
    return [Step((), ((0, size),)) for size in sizes]
