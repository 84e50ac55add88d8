"""Drafts through the kernels and CUDA graphs, on a few layers of real models' shapes."""

import gc
from dataclasses import replace

import pytest
import torch

from support.driving import drain, forced_logits, median_error, run, tokens_of
from tests.gpu.test_engine import HYBRID, PACKED, SAMPLINGS, gpu_engine, rows
from tests.gpu.test_grammar import without_waiting
from warpdecode.check.compare import TOLERANCE
from warpdecode.protocol import Request, Sampling

pytestmark = pytest.mark.gpu
PROMPT_LENGTH = 75


def drafting(engine, tokens, length):
    """Have each sequence i draft the next `length` of `tokens[i]`, whatever that costs."""

    def drafts(seq):
        return tuple(tokens[int(seq.request.id)][seq.length : seq.length + length])

    engine.speculator.propose = lambda running: {seq: drafts(seq) for seq in running}
    return engine


@pytest.mark.parametrize("options", [{}, HYBRID], ids=["attention", "hybrid"])
def test_drafts_give_the_logits_of_plain_decode_and_graphs_those_of_eager_steps(options):
    engine = gpu_engine(**options)
    for layer in engine.runner.cache:
        layer.fill_(torch.nan)
    graphs, speculator = engine.runner.graphs, engine.speculator
    for count, length in [
        *((1, n) for n in (1, 2, 4, 7, 11, 16, 40, 63)),
        (3, 5),
        (2, 63),
        (32, 2),
    ]:
        tokens = rows(count, PROMPT_LENGTH + 70)
        engine.runner.graphs, engine.speculator = graphs, None
        plain = forced_logits(engine, tokens, PROMPT_LENGTH)
        engine.speculator, num_accepted = speculator, engine.scheduler.num_accepted_tokens
        replayed = forced_logits(drafting(engine, tokens, length), tokens, PROMPT_LENGTH)
        assert engine.scheduler.num_accepted_tokens >= num_accepted + 30 * count
        # Each side rounds on its own. The median, since a near-tie may route a token otherwise.
        assert median_error(replayed, plain) < 2 * TOLERANCE, (count, length)
        engine.runner.graphs = None
        assert torch.equal(replayed, forced_logits(engine, tokens, PROMPT_LENGTH)), (count, length)


def test_rejected_drafts_leave_no_trace_in_a_state():
    engine, tokens = gpu_engine(**HYBRID), rows(3, PROMPT_LENGTH + 70)
    speculator, engine.speculator = engine.speculator, None
    plain = forced_logits(engine, tokens, PROMPT_LENGTH)
    engine.speculator = speculator
    wrong = [[t ^ (i % (n + 1) == 0) for i, t in enumerate(row)] for n, row in enumerate(tokens)]
    drafted = forced_logits(drafting(engine, wrong, 5), tokens, PROMPT_LENGTH)
    stats = engine.scheduler.stats
    assert 50 < stats.num_accepted_tokens < stats.num_draft_tokens / 2
    assert median_error(drafted, plain) < 2 * TOLERANCE


@pytest.mark.parametrize("options", [{}, PACKED, HYBRID], ids=["bf16", "packed", "hybrid"])
def test_predictions_change_no_token_compile_nothing_and_never_wait(options, monkeypatch):
    import triton

    for kernel in gc.get_objects():  # Forget what other tests compiled.
        if type(kernel) is triton.JITFunction:
            kernel.device_caches.clear()
    engine, compiled = gpu_engine(**options), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **c: compiled.append(c["repr"])
    )
    engine.runner.launch = without_waiting(engine.runner.launch)
    for count in (1, 3, 20):
        # Noise this strong decides each token, so rounding in the logits cannot.
        requests = [
            Request(str(i), prompt, 200, Sampling(1e6, seed=i, presence_penalty=1), num_logprobs=1)
            for i, prompt in enumerate(rows(count, PROMPT_LENGTH))
        ]
        plain = [tokens_of(deltas) for deltas in run(engine, *requests)]
        changed = ([t ^ (i % 45 == 44) for i, t in enumerate(output)] for output in plain)
        predicted = [replace(r, prediction=p) for r, p in zip(requests, changed, strict=True)]
        assert [tokens_of(deltas) for deltas in run(engine, *predicted)] == plain
    stats = engine.scheduler.stats
    assert 1000 < stats.num_accepted_tokens < stats.num_draft_tokens
    tokens = rows(3, PROMPT_LENGTH + 60)
    for length in (1, 2, 5, 10, 20, 40):
        for i, sampling in enumerate(SAMPLINGS):
            engine.add(Request(str(i), tokens[i][:PROMPT_LENGTH], 61, sampling))
        finals = drain(drafting(engine, tokens, length)).values()
        assert [deltas[-1].finish_reason for deltas in finals] == ["length"] * 3
    assert not compiled
