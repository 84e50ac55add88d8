"""Models with recurrent states in the real engine, on the CPU, against Transformers."""

import functools
import uuid
from dataclasses import replace

import pytest
import torch

from support.checkpoints import END_TOKEN, HYBRIDS, QWEN4, oracle, write_tiny
from support.driving import (
    GREEDY,
    cpu_engine,
    drain,
    has_drafts,
    random_tokens,
    replay_on_cpu,
    run,
    tokens_of,
)
from tests.engine.masks.test_grammar import constrained, gate  # noqa: F401
from tests.engine.test_engine import SAMPLINGS, assert_idle
from warpdecode.engine.scheduler import snapshots
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.protocol import Request, Sampling

TOLERANCE = 1e-4  # On log-probabilities. Both sides are float32, and sum in different orders.
# Qwen4's n-grams stop at an end token. Some lie just before page ends, where prompts resume.
TEXT = [END_TOKEN if i in (5, 6, 15, 46, 111) else t for i, t in enumerate(random_tokens(200))]
loaded = functools.cache(oracle)


@pytest.fixture(scope="module", params=(*HYBRIDS, QWEN4[0]))
def hybrid(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "DECODE_INTERVAL", 32)


def poisoned_engine(folder, with_graphs=False, is_tight=False, **options):
    if is_tight:  # Three sequences with six pages among them fill the pool.
        num_pages = 6 + 2 * cpu_engine(folder).runner.num_state_pages
        options |= {"max_total_tokens": 16 * num_pages, "max_model_len": None}
    engine = cpu_engine(folder, **{"max_model_len": 224} | options)
    if with_graphs:
        replay_on_cpu(engine)
    engine.runner.cache.view(torch.uint8).fill_(255)  # NaN in every type.
    return engine


def asking(prompt, max_tokens, sampling=GREEDY, **fields):
    return Request(uuid.uuid4().hex, prompt, max_tokens, sampling, num_logprobs=5, **fields)


def assert_matches_transformers(folder, request, deltas):
    assert deltas[-1].finish_reason
    tokens = torch.tensor(request.prompt + tokens_of(deltas))
    entries = (deltas[0].prompt_logprobs or []) + [e for delta in deltas for e in delta.logprobs]
    logits = loaded(folder)(tokens[None, :-1], use_cache=False).logits
    expected = logits[0, -len(entries) :].log_softmax(-1)
    pairs = [[(t, e.chosen), *e.top] for t, e in zip(tokens[-len(entries) :], entries, strict=True)]
    ids, actual = torch.tensor(pairs).unbind(2)
    torch.testing.assert_close(actual, expected.gather(1, ids.long()), atol=TOLERANCE, rtol=0)


def checked_run(folder, engine, *requests):
    replies = run(engine, *requests)
    for request, deltas in zip(requests, replies, strict=True):
        assert_matches_transformers(folder, request, deltas)
    assert_idle(engine)
    return replies


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 1},
        {"with_graphs": True, "max_num_seqs": 16},
        {"max_num_batched_tokens": 13},
        {"is_tight": True, "max_num_batched_tokens": 37},
        {"is_tight": True, "enable_prefix_caching": False},
    ],
    ids=["alone", "batched", "chunked", "preempted", "preempted with no cache"],
)
def test_every_way_to_share_steps_matches_transformers(hybrid, options):
    lengths = [1, 70] if options.get("max_num_seqs") == 1 else [15, 14, 62, 1, 2, 3, 16, 33, 90]
    requests = [
        asking(random_tokens(length), 6, SAMPLINGS[i % 5], score_prompt=i % 4 == 1)
        for i, length in enumerate(lengths)
    ]
    engine = poisoned_engine(hybrid, **options)
    checked_run(hybrid, engine, *requests)
    assert bool(engine.scheduler.num_preemptions) == ("is_tight" in options)


def test_every_kind_of_snapshot_is_hit_and_matches_transformers(hybrid):
    engine = poisoned_engine(hybrid, max_num_batched_tokens=50)

    def ask(prompt, max_tokens=2, **fields):
        [deltas] = checked_run(hybrid, engine, asking(prompt, max_tokens, **fields))
        return deltas[0].num_cached_tokens, tokens_of(deltas)

    num_cached, reply = ask(TEXT[:155], 8, branch_points=(20,))
    assert num_cached == 0
    assert ask([*TEXT[:155], *reply, 1])[0] == 160  # From the reply,
    assert ask([*TEXT[:150], 1, 2])[0] == 112  # from before the prompt's end,
    assert ask([*TEXT[:20], 1, 2])[0] == 16  # from a point that the request named,
    assert ask([*TEXT[:85], 1, 2])[0] == 16
    assert ask([*TEXT[:85], 3, 4])[0] == 80  # and from where another prompt left it.


def test_choices_share_their_prompt_and_match_transformers(hybrid):
    engine = poisoned_engine(hybrid, max_num_batched_tokens=24)
    choices = [asking(TEXT[:150], 3, Sampling(seed=seed)) for seed in range(3)]
    first, *others = (d[0].num_cached_tokens for d in checked_run(hybrid, engine, *choices))
    assert first == 0 and min(others) >= 112 - 24


def test_drafts_beside_a_prefill_leave_both_states_and_its_snapshots_right(hybrid):
    engine = poisoned_engine(hybrid, True, max_draft_tokens=3, max_num_batched_tokens=16)
    first, launch, plans = asking(TEXT[190:], 60), engine.runner.launch, []
    first = replace(first, prediction=tokens_of(run(engine, first)[0]))
    engine.runner.launch = lambda plan: plans.append(plan) or launch(plan)
    checked_run(hybrid, engine, first, asking(TEXT[:70], 2))
    assert any(has_drafts(plan) and plan.states.saves for plan in plans)
    [[again, _]] = checked_run(hybrid, engine, asking(TEXT[:80], 2))
    assert again.num_cached_tokens == 32


@pytest.mark.parametrize("with_graphs", [False, True], ids=["eager", "padded"])
def test_every_count_of_accepted_drafts_matches_transformers(hybrid, with_graphs):
    engine = poisoned_engine(hybrid, with_graphs, max_num_seqs=16)
    requests = [asking(TEXT[:length], 20, Sampling(seed=1)) for length in (20, 25)]
    outputs = {r.id: tokens_of(d) for r, d in zip(requests, run(engine, *requests), strict=True)}
    counts = {r.id: iter(c) for r, c in zip(requests, ([0, 1, 2, 3], [4, 1, 5]), strict=True)}
    num_drafts = engine.scheduler.num_drafts

    @functools.cache
    def drafts(seq, num_sampled):
        guess, count = outputs[seq.request.id][num_sampled:-1][:5], next(counts[seq.request.id], 0)
        return tuple(
            (token + (i == count)) % engine.info.vocab_size for i, token in enumerate(guess)
        )

    engine.speculator.propose = lambda running: {
        seq: drafts(seq, seq.num_sampled) for seq in running if seq.num_sampled
    }
    replies = checked_run(hybrid, engine, *requests)
    assert [tokens_of(deltas) for deltas in replies] == list(outputs.values())
    assert {len(delta.token_ids) - 1 for deltas in replies for delta in deltas} == set(range(6))
    assert engine.scheduler.num_drafts > num_drafts + 7


def test_a_predicted_reply_leaves_a_snapshot_for_the_next_turn(hybrid):
    engine = poisoned_engine(hybrid)
    request = asking(TEXT[:10], 30, Sampling(1e6, seed=1))
    reply = tokens_of(*run(engine, replace(request, cache_salt="apart")))
    [deltas] = checked_run(hybrid, engine, replace(request, prediction=reply))
    assert tokens_of(deltas) == reply and len(deltas) < 15
    [deltas] = checked_run(hybrid, engine, asking(request.prompt + reply, 2))
    assert deltas[0].num_cached_tokens == 32


@pytest.mark.parametrize("first_late", [0, 3], ids=["in prefill", "in decode"])
def test_late_masks_preempt_once_and_match_transformers(hybrid, gate, first_late):  # noqa: F811
    engine = poisoned_engine(hybrid)
    fields = {"sampling": Sampling(seed=1), "num_logprobs": 5}
    requests = [
        constrained(str(i), "start: /[a-z]{6}/", score_prompt=not i, **fields) for i in (0, 1)
    ]
    grammars, deltas = engine._grammars, []
    masks = grammars.masks

    def on_time_at_first(request, drafts, start):
        if len(grammars._matchers[request.id].output) < first_late:
            gate.release()
            start += 20
        return masks(request, drafts, start)

    grammars.masks = on_time_at_first
    for request in requests:
        engine.add(request)
    while engine.has_work:
        deltas += engine.step()
        if len(grammars.late) == len(engine.scheduler.sequences) + len(grammars.compiling) > 0:
            gate.release(len(grammars.late))
            for future in grammars.late.values():
                future.result()
    for request in requests:
        own = [delta for delta in deltas if delta.id == request.id]
        assert len(tokens_of(own)) == 7
        assert_matches_transformers(hybrid, request, own)
    assert engine.scheduler.num_preemptions == 2
    assert_idle(engine)


def test_a_hit_in_an_fp8_cache_gives_the_reply_of_a_cold_run(hybrid):
    engine, request = poisoned_engine(hybrid, kv_cache_dtype="fp8"), asking(TEXT[:100], 4)
    cold, warm = (run(engine, request)[0] for _ in range(2))
    assert (tokens_of(warm), warm[0].num_cached_tokens) == (tokens_of(cold), 64)
    scores, expected = ([d.logprobs[0].chosen for d in deltas] for deltas in (warm, cold))
    assert scores == pytest.approx(expected, abs=TOLERANCE)


def test_the_warm_up_a_nan_and_an_abort_leave_no_bad_state(hybrid):
    engine = poisoned_engine(hybrid, max_num_seqs=2, max_draft_tokens=1)
    warm_up(engine.runner, 4)
    engine.runner.model.weights.embedding[260] = torch.nan
    [[failed]] = run(engine, asking([*TEXT[:60], 260, *TEXT[:30]], 2))
    assert "NaN" in failed.error
    engine.add(aborted := asking(TEXT[:90], 2))
    engine.step()
    engine.abort(aborted.id)
    engine.add(healthy := asking(TEXT[:90], 2, replace(GREEDY, logit_bias={260: -100})))
    deltas = drain(engine)[healthy.id]
    assert deltas[0].num_cached_tokens == 0
    assert_matches_transformers(hybrid, healthy, deltas)


def test_a_lone_request_can_fill_the_tokens_that_were_asked_for(hybrid):
    engine = poisoned_engine(hybrid, max_total_tokens=96, max_model_len=None)
    assert (engine.info.max_model_len, engine.info.kv_capacity_tokens) == (96, 96)
    for length in (64, 60, 92):  # Each evicts what the last left, and the second resumes from it.
        checked_run(hybrid, engine, asking(TEXT[:length], 4))
    assert not engine.scheduler.num_preemptions
