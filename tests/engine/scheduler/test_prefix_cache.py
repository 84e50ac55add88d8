"""The prefix cache under the real model, in float32: a hit changes nothing but the work."""

from dataclasses import replace

import pytest
import torch

from support.driving import GREEDY, cpu_engine, random_tokens, run, tokens_of
from warpdecode.protocol import Request, Sampling

CHUNK = 24
BOUNDARIES = [edge + step for edge in (16, CHUNK, 32, 48, 64, 72) for step in (-1, 0, 1)]
TEXT = random_tokens(80)
PENALIZED = Sampling(seed=1, repetition_penalty=1.5, frequency_penalty=0.5)


def request_for(prompt, max_tokens=4):
    sampling = PENALIZED if len(prompt) % 2 else GREEDY
    return Request(str(len(prompt)), prompt, max_tokens, sampling, num_logprobs=0)


def assert_same(deltas, expected):
    assert tokens_of(deltas) == tokens_of(expected)
    scores, wanted = ([d.logprobs[0].chosen for d in reply] for reply in (deltas, expected))
    assert scores == pytest.approx(wanted, abs=1e-4)


def caching_engine(folder, **options):
    engine = cpu_engine(folder, max_num_batched_tokens=CHUNK, **options)
    for layer in engine.runner.cache:
        layer.fill_(torch.nan)
    return engine


@pytest.fixture(scope="module")
def cold(tiny):
    """Runs one request alone and in one chunk, without the cache."""
    engine = cpu_engine(tiny, enable_prefix_caching=False)

    def run_alone(request):
        [deltas] = run(engine, request)
        assert not deltas[0].num_cached_tokens
        return deltas

    return run_alone


def test_a_hit_gives_the_reply_of_a_cold_run_around_every_boundary(tiny, cold):
    engine = caching_engine(tiny)
    for length in BOUNDARIES:
        request = replace(request_for(TEXT[:length]), cache_salt=str(length))
        expected = cold(request)
        for num_cached in (0, (length - 1) // 16 * 16):
            [deltas] = run(engine, request)
            assert_same(deltas, expected)
            assert [delta.num_cached_tokens for delta in deltas] == [num_cached, 0, 0, 0]


def test_the_next_turn_finds_the_earlier_reply(tiny, cold):
    engine, prompt, num_computed = caching_engine(tiny), TEXT[:10], 0
    for num_tokens in (6, 15, 15, 16, 4):  # The last sampled token is never computed.
        request = request_for(prompt, num_tokens)
        [deltas] = run(engine, request)
        assert_same(deltas, cold(request))
        assert deltas[0].num_cached_tokens == num_computed // 16 * 16
        num_computed = len(prompt) + num_tokens - 1
        prompt = [*prompt, *tokens_of(deltas), 7, 8]


def test_shared_prefixes_survive_preemption_and_eviction(tiny, cold):
    engine = caching_engine(tiny, max_total_tokens=144)
    requests = [request_for(TEXT[:length], max_tokens=20) for length in BOUNDARIES]
    replies = run(engine, *requests)
    for request, deltas in zip(requests, replies, strict=True):
        assert_same(deltas, cold(request))
    stats = engine.scheduler.stats
    assert stats.num_preemptions and any(deltas[0].num_cached_tokens for deltas in replies)
    assert stats.num_cached_pages + stats.num_empty_pages == 144 // 16


@pytest.mark.parametrize("aborts", [False, True])
def test_a_nan_leaves_no_poisoned_page_for_a_prompt_that_shares_its_start(qwen, aborts):
    engine, healthy = caching_engine(qwen), request_for(TEXT[:40])
    [expected] = run(engine, replace(healthy, cache_salt="apart"))
    engine.runner.model.weights.embedding[260] = torch.nan
    engine.add(Request("sick", [*TEXT[:40], 260, *TEXT], 4))
    for _ in range(3 if aborts else 20):  # The third step commits the chunk with the NaN.
        engine.step()
    engine.abort("sick")
    [deltas] = run(engine, healthy)
    assert_same(deltas, expected)
    assert deltas[0].num_cached_tokens == 16
