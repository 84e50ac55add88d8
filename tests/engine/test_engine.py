"""The real engine on the CPU, in float32: no request is changed by its neighbours."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from support.checkpoints import oracle
from support.driving import (
    GREEDY,
    cpu_engine,
    drain,
    random_tokens,
    replay_on_cpu,
    run,
    tokens_of,
)
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.protocol import Request, Sampling, StartupError

SAMPLINGS = [
    GREEDY,
    Sampling(seed=1),
    Sampling(temperature=0, repetition_penalty=1.6, presence_penalty=0.5),
    Sampling(temperature=0.8, top_k=9, top_p=0.9, seed=2, frequency_penalty=1.0),
    Sampling(min_p=0.1, seed=3, logit_bias={5: 3.0}),
]
REQUESTS = [
    Request(str(i), random_tokens(length), 40, SAMPLINGS[i % 5], num_logprobs=2, score_prompt=True)
    for i, length in enumerate([1, 15, 16, 17, 31, 32, 33, 47, 56, 2])
]


def scores_of(deltas):
    generated = [entry for delta in deltas for entry in delta.logprobs]
    return [entry.chosen for entry in deltas[0].prompt_logprobs + generated]


def assert_idle(engine):
    scheduler = engine.scheduler
    assert scheduler.cache.num_free == scheduler.cache.num_pages
    assert len(set(scheduler.free_slots)) == engine.runner.num_slots


@pytest.fixture(scope="module")
def lone(tiny):
    return [run(cpu_engine(tiny), request)[0] for request in REQUESTS]


@pytest.mark.parametrize(
    ("options", "preempts"),
    [
        ({"max_num_seqs": 16}, False),
        ({"max_num_seqs": 3}, False),
        ({"max_num_batched_tokens": 16}, False),
        ({"max_num_batched_tokens": 1}, False),
        ({"max_total_tokens": 96}, True),
        ({"max_total_tokens": 128, "max_num_batched_tokens": 5}, True),
    ],
    ids=["batched", "slots reused", "chunked", "token by token", "preempted", "both"],
)
def test_a_shared_run_gives_the_tokens_of_a_lone_run(tiny, lone, options, preempts):
    engine = cpu_engine(tiny, max_draft_tokens=0, **options)
    for layer in engine.runner.cache:
        layer.fill_(torch.nan)
    for shared, alone in zip(run(engine, *REQUESTS), lone, strict=True):
        assert tokens_of(shared) == tokens_of(alone)
        assert scores_of(shared) == pytest.approx(scores_of(alone), abs=1e-4)
        assert [delta.finish_reason for delta in shared] == [None] * 39 + ["length"]
    assert bool(engine.scheduler.num_preemptions) == preempts
    assert_idle(engine)


def test_steps_padded_for_graphs_give_the_tokens_of_a_lone_run(tiny, lone):
    engine = replay_on_cpu(cpu_engine(tiny, max_num_seqs=16, max_draft_tokens=0))
    padded = run(engine, *REQUESTS[:9])
    assert list(map(tokens_of, padded)) == list(map(tokens_of, lone[:9]))
    assert engine.runner.graphs._replays[10, False][0].replay.call_count == 39
    pieces = engine.runner._prefill_graphs._graphs._replays.values()
    assert sum(graph.replay.called for graph, _ in pieces) > engine.runner.model.config.num_layers


@pytest.mark.parametrize("penalty", [1.0, 1.4])
def test_greedy_output_is_that_of_transformers(tiny, penalty):
    prompt = random_tokens(20)
    expected = oracle(tiny).generate(
        torch.tensor([prompt]), max_new_tokens=30, eos_token_id=None, repetition_penalty=penalty
    )
    request = Request("a", prompt, 30, replace(GREEDY, repetition_penalty=penalty))
    assert tokens_of(run(cpu_engine(tiny), request)[0]) == expected[0, 20:].tolist()


def test_log_probabilities_are_those_of_the_raw_logits(tiny):
    sampling = Sampling(temperature=0.5, top_k=3, logit_bias={9: 4.0}, repetition_penalty=2)
    request = Request("a", random_tokens(300), 5, sampling, num_logprobs=4, score_prompt=True)
    [deltas] = run(cpu_engine(tiny), request)
    tokens = torch.tensor(request.prompt + tokens_of(deltas))
    expected = oracle(tiny)(tokens[None, :-1]).logits[0].log_softmax(-1)
    chosen = expected.gather(1, tokens[1:, None]).flatten()
    assert scores_of(deltas) == pytest.approx(chosen.tolist(), abs=2e-4)
    assert [token for token, _ in deltas[-1].logprobs[0].top] == expected[-1].topk(4)[1].tolist()


def test_a_prompt_that_fills_the_context_can_be_scored(qwen):
    engine = cpu_engine(qwen, max_total_tokens=32, max_num_batched_tokens=10)
    [[delta]] = run(engine, Request("a", random_tokens(32), 0, num_logprobs=0, score_prompt=True))
    assert (delta.token_ids, delta.finish_reason, len(delta.prompt_logprobs)) == ([], "length", 31)


def test_a_stop_id_ends_the_request_but_not_before_min_tokens(qwen):
    engine, sampling = cpu_engine(qwen), replace(GREEDY, logit_bias={7: 100.0})
    request = Request("a", [1, 2], 20, sampling, stop_ids=frozenset({7}))
    at_once, later = run(engine, request, replace(request, id="b", min_tokens=4))
    assert (tokens_of(at_once), at_once[-1].finish_reason) == ([7], "stop")
    assert (tokens_of(later).index(7), len(later), later[-1].finish_reason) == (4, 5, "stop")
    assert_idle(engine)


@pytest.mark.parametrize("num_steps", [0, 1, 3, 8])
def test_an_abort_in_any_state_harms_no_other_request(qwen, num_steps):
    engine = cpu_engine(qwen, max_num_batched_tokens=8, max_num_seqs=1)
    [expected] = run(engine, REQUESTS[3])
    engine.add(REQUESTS[5])
    for _ in range(num_steps):
        engine.step()
    engine.abort(REQUESTS[5].id)
    engine.add(REQUESTS[3])
    assert drain(engine) == {REQUESTS[3].id: expected}
    assert_idle(engine)


def test_a_request_whose_logits_turn_nan_fails_alone(qwen):
    engine = cpu_engine(qwen)
    healthy = Request("healthy", [1, 2, 3], 5, SAMPLINGS[3])
    [expected] = run(engine, healthy)
    engine.runner.model.weights.embedding[260] = torch.nan
    sick = [Request(str(i), [260, 1], 5, sampling) for i, sampling in enumerate(SAMPLINGS)]
    *failed, beside = run(engine, *sick, healthy)
    assert all(len(deltas) == 1 and "NaN" in deltas[0].error for deltas in failed)
    assert beside == run(engine, healthy)[0] == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"prompt": []},
        {"prompt": [263]},
        {"prompt": [-1]},
        {"prompt": [2**32]},
        {"prediction": [-1]},
        {"max_tokens": 512},
        {"prediction": [263]},
        {"prediction": [1] * 513},
        {"stop_ids": frozenset({999})},
        {"sampling": Sampling(logit_bias={263: 1.0})},
    ],
    ids=str,
)
def test_a_request_that_would_break_the_engine_is_refused(qwen, changes):
    engine = cpu_engine(qwen)
    with pytest.raises(ValueError):
        engine.add(replace(Request("a", [1], 1), **changes))
    assert not engine.has_work


def test_the_context_defaults_to_the_longest_that_fits(qwen):
    assert cpu_engine(qwen).info.max_model_len == 512
    engine = cpu_engine(qwen, max_total_tokens=100)
    assert (engine.info.max_model_len, engine.info.kv_capacity_tokens) == (100, 100)
    assert len(tokens_of(run(engine, Request("a", [1], 99))[0])) == 99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_len": 513}, "exceeds the model's 512 positions"),
        ({"max_model_len": 200, "max_total_tokens": 64}, "exceeds the KV cache's 64 tokens"),
        ({"max_num_batched_tokens": 10**14}, "ran out of memory during start-up"),
        ({"max_total_tokens": 10**12}, "--max-total-tokens 1000000000000 takes"),
    ],
)
def test_sizes_that_cannot_work_stop_start_up(qwen, options, message):
    with pytest.raises(StartupError, match=message):
        cpu_engine(qwen, **options)


def test_the_kernels_are_told_each_prefills_positions(qwen):
    engine, batches = cpu_engine(qwen, max_num_batched_tokens=24), []
    attend = ReferenceKernels.attend

    def recording(kernels, qkv, rope, cache, batch, *rest):
        batches.append(batch)
        return attend(kernels, qkv, rope, cache, batch, *rest)

    with mock.patch.object(ReferenceKernels, "attend", recording):
        run(engine, *(Request(str(n), random_tokens(n), 6, GREEDY) for n in (3, 40, 70)))
    assert any(len(batch.prefills) == 2 for batch in batches)
    for batch in (batch for batch in batches if batch.prefills):
        told = [position for positions in batch.prefills for position in positions]
        assert told == batch.positions.tolist()
