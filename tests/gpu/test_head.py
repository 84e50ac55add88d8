"""The draft head's cycle through the kernels and CUDA graphs, on four layers at full width."""

import gc

import pytest
import torch

from support.driving import run, tokens_of
from tests.engine.speculative.test_head import always_drafting
from tests.gpu.test_engine import HYBRID, QWEN4, SAMPLINGS, gpu_engine, rows
from tests.gpu.test_grammar import without_waiting
from warpdecode.protocol import Request, Sampling

pytestmark = pytest.mark.gpu


def agreeing(engine):
    """Make the verifier take the drafts up to a depth that changes with each step.

    Return each step's logits and drafts.
    """
    sample, steps = type(engine.runner.sampler).sample, []

    def forcing(kernels, logits, chunks, samples):
        places = [(int(chunk.seq.request.id), len(chunk.samples)) for chunk in chunks]
        steps.append((places, logits.clone(), samples.drafts.clone(), samples.indices.clone()))
        is_taken = (samples.depths.roll(-1) > 0) & (samples.depths < len(steps) % 4)
        logits.scatter_add_(1, samples.drafts.roll(-1).long()[:, None], 1e4 * is_taken[:, None])
        return sample(engine.runner.sampler, kernels, logits, chunks, samples)

    engine.runner.sampler.sample = forcing
    return steps


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "fp8"}, QWEN4], ids=["bf16", "fp8", "Qwen4"]
)
def test_a_cycle_that_runs_ahead_in_graphs_equals_eager_ones_that_wait(options):
    engine = gpu_engine(**HYBRID | options)
    engine.runner.cache.view(torch.uint8).fill_(255)  # NaN in every type.
    plans, runner = always_drafting(engine), engine.runner
    graphs, runner._prefill_graphs = (runner.graphs, runner.head.graphs), None
    for count in (1, 4):
        requests = [Request(str(i), p, 70, SAMPLINGS[0]) for i, p in enumerate(rows(count, 75))]
        ahead, num_plans = agreeing(engine), len(plans)
        replies = [tokens_of(deltas)[:50] for deltas in run(engine, *requests)]
        assert sum(plan.is_ahead for plan in plans[num_plans:]) > 15
        runner.graphs, runner.head.graphs = None, None
        engine.scheduler.can_plan_ahead = lambda: False
        waiting = agreeing(engine)
        assert [tokens_of(deltas)[:50] for deltas in run(engine, *requests)] == replies
        # Near a reply's end the two cut their drafts differently.
        for ours, theirs in zip(ahead[:20], waiting[:20], strict=True):
            assert ours[0] == theirs[0] and all(map(torch.equal, ours[1:], theirs[1:]))
        runner.graphs, runner.head.graphs = graphs
        del engine.scheduler.can_plan_ahead


@pytest.mark.parametrize(
    "options",
    [{}, {"quantization": "nvfp4", "kv_cache_dtype": "fp8"}, QWEN4],
    ids=["bf16", "nvfp4", "Qwen4"],
)
def test_the_head_changes_no_token_compiles_nothing_and_never_waits(options, monkeypatch):
    import triton

    for kernel in gc.get_objects():  # Forget what other tests compiled.
        if type(kernel) is triton.JITFunction:
            kernel.device_caches.clear()
    engine, compiled = gpu_engine(**HYBRID | options, enable_prefix_caching=True), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **c: compiled.append(c["repr"])
    )
    engine.runner.launch = without_waiting(engine.runner.launch)
    speculator, plans = engine.speculator, always_drafting(engine)
    for count, length in [(1, 250), (3, 3000), (20, 75), (60, 9)]:
        # Noise this strong decides each token, so rounding in the logits cannot.
        requests = [
            Request(str(i), prompt, 40, Sampling(1e6, seed=i, presence_penalty=1), num_logprobs=1)
            for i, prompt in enumerate(rows(count, length))
        ]
        engine.speculator = None
        plain = [tokens_of(deltas) for deltas in run(engine, *requests)]
        engine.speculator = speculator
        assert [tokens_of(deltas) for deltas in run(engine, *requests)] == plain
    assert sum(plan.is_ahead for plan in plans) > 100 and not compiled
