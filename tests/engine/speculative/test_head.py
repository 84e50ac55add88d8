"""The draft head in the real engine, on the CPU and in float32."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from support.checkpoints import END_TOKEN, HYBRIDS, QWEN4, DraftOracle, write_tiny
from support.driving import GREEDY, cpu_engine, drain, has_drafts, random_tokens, run, tokens_of
from tests.engine.masks.test_grammar import constrained
from tests.engine.speculative.test_speculation import assert_same_reply
from tests.engine.test_engine import SAMPLINGS, assert_idle
from tests.engine.test_hybrid import TEXT, TOLERANCE, asking, frequent_snapshots  # noqa: F401
from tests.engine.test_hybrid import poisoned_engine as engine_of
from warpdecode.engine.plan import FROM_HEAD
from warpdecode.engine.runner.inputs import Download
from warpdecode.engine.speculative import policy
from warpdecode.engine.startup.memory import MemoryBudget
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.protocol import Sampling, StartupError, ThinkingBudget

DEPTH = 3
_REPLIES = {}


@functools.cache
def plain_engine(folder):
    return cpu_engine(folder, max_draft_tokens=0, max_model_len=224)


def plain_replies(folder, *requests):
    """Many cases ask the same."""
    if (key := (folder, *(repr(replace(r, id="")) for r in requests))) not in _REPLIES:
        _REPLIES[key] = run(plain_engine(folder), *requests)
    return _REPLIES[key]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def write(kind, family=HYBRIDS[0]):
        return write_tiny(tmp_path_factory.mktemp(kind), family, draft_head=kind)

    return write


@pytest.fixture(params=["random", "right"])
def folder(request, tiny):
    return tiny(request.param)


def always_drafting(engine, depth=DEPTH):
    """The policy would soon give up on a random head. Return the plans that are launched."""

    def propose(running):
        decoding = [seq for seq in running if not seq.num_to_prefill]
        rooms = (seq.request.max_tokens - seq.num_sampled - seq.num_unsure - 1 for seq in decoding)
        most = min(depth, engine.runner.max_rows_with_drafts // max(len(running), 1) - 1)
        return {s: (FROM_HEAD,) * min(most, room) for s, room in zip(decoding, rooms, strict=True)}

    engine.speculator.propose, launch, plans = propose, engine.runner.launch, []
    engine.runner.launch = lambda plan: plans.append(plan) or launch(plan)
    return plans


def steering(engine, output, counts):
    """Make each cycle accept the next of `counts`. Return their places, drafts and logits."""
    head, cycles = engine.runner.head, []
    logits, draft = head.model.logits, head.draft

    def start(plan, *args):
        if (chunk := plan.chunks[0]).has_head_drafts:
            lead = int(engine.runner.sampler.state.num_accepted[chunk.slot]) * plan.is_ahead
            cycles.append((chunk.sample + lead, next(counts), [], []))
        draft(plan, *args)

    def steered(y):
        num_known, count, drafts, rows = cycles[-1]
        rows.append(logits(y)[0])
        drafts.append(output[num_known + len(drafts)] ^ (len(drafts) == count))
        return torch.eye(len(rows[-1]))[drafts[-1:]]

    head.draft, head.model.logits = start, steered
    return cycles


@pytest.mark.parametrize(
    ("family", "with_graphs"), [(HYBRIDS[0], True), (HYBRIDS[1], False), (QWEN4[1], True)]
)
def test_each_depth_matches_transformers_after_any_hit_and_any_count(tiny, family, with_graphs):
    folder = tiny("random", family)
    oracle, engine = DraftOracle(folder), engine_of(folder, with_graphs, max_num_batched_tokens=23)
    plans, head = always_drafting(engine), engine.runner.head
    first = asking(TEXT[:50], 24, Sampling(seed=1), branch_points=(33,))
    reply = tokens_of(*plain_replies(folder, first))
    # The last leaves the first at a page's end, whose last row in the head read the next token.
    prompts = {0: first.prompt, 64: first.prompt + reply, 32: [*TEXT[:33], 1], 16: [*TEXT[:32], 1]}
    for num_cached, prompt in prompts.items():
        request = replace(first, prompt=prompt)
        output = tokens_of(*plain_replies(folder, request))
        cycles = steering(engine, output, iter([0, 1, 2, 3, 3, 0, 2, 1, *[3] * 9]))
        [deltas] = run(engine, request)
        assert (tokens_of(deltas), deltas[0].num_cached_tokens) == (output, num_cached)
        assert {len(delta.token_ids) - 1 for delta in deltas} == {0, 1, 2, 3}
        for num_known, _, drafts, rows in cycles:
            expected = oracle.logits(prompt + output[:num_known], len(drafts), drafts)
            torch.testing.assert_close(torch.stack(rows), expected, atol=TOLERANCE, rtol=0)
        del head.draft, head.model.logits
    assert sum(plan.is_ahead for plan in plans) > 10


def test_the_heads_cache_is_right_after_plain_steps_and_the_hosts_drafts(tiny):
    folder = tiny("random")
    engine, request = engine_of(folder), asking(TEXT[:20], 20, Sampling(seed=2))
    output = tokens_of(*plain_replies(folder, request))
    script = {4: (*output[4:6], output[6] ^ 1), 14: (FROM_HEAD,) * 2}
    engine.speculator.propose = lambda running: {s: script.get(s.num_sampled, ()) for s in running}
    cycles = steering(engine, output, iter([2]))
    assert tokens_of(*run(engine, request)) == output
    [(num_known, _, drafts, rows)] = cycles
    expected = DraftOracle(folder).logits(request.prompt + output[:num_known], 2, drafts)
    torch.testing.assert_close(torch.stack(rows), expected, atol=TOLERANCE, rtol=0)
    assert engine.scheduler.num_accepted_tokens == 4


def test_sequences_of_unequal_depths_each_get_the_heads_likeliest_tokens(tiny):
    folder, depths = tiny("random"), {11: 1, 12: 0, 13: 4, 14: 2}  # By the prompt's length.
    engine, oracle, seen = engine_of(folder, with_graphs=True), DraftOracle(folder), []
    engine.speculator.propose = lambda running: {
        s: (FROM_HEAD,) * depths[len(s.request.prompt)] for s in running if 0 < s.num_sampled < 4
    }
    sample = engine.runner.sampler.sample

    def recording(kernels, logits, chunks, rows):
        sizes = [len(chunk.samples) for chunk in chunks]
        columns = rows.drafts.split(sizes), rows.indices.split(sizes)
        for chunk, drafts, indices in zip(chunks, *columns, strict=True):
            seen.append((chunk.seq.request.prompt, int(indices[0]), drafts[1:].tolist()))
        return sample(kernels, logits, chunks, rows)

    engine.runner.sampler.sample = recording
    requests = [asking(TEXT[n : 2 * n], 12) for n in depths]
    replies = map(tokens_of, assert_plain_replies(folder, engine, *requests))
    outputs = {len(r.prompt): tokens for r, tokens in zip(requests, replies, strict=True)}
    assert {len(drafts) for *_, drafts in seen} == set(depths.values())
    for prompt, num_known, drafts in seen:
        if drafts:
            known = prompt + outputs[len(prompt)][:num_known]
            assert oracle.logits(known, len(drafts), drafts).argmax(-1).tolist() == drafts


def assert_plain_replies(folder, engine, *requests):
    replies, expected = run(engine, *requests), plain_replies(folder, *requests)
    for deltas, alone in zip(replies, expected, strict=True):
        assert_same_reply(deltas, alone)
    assert_idle(engine)
    return replies


@pytest.mark.parametrize(
    "options",
    [
        {"with_graphs": True},
        {"max_num_batched_tokens": 21},
        {"is_tight": True, "max_num_batched_tokens": 37},
        {"is_tight": True, "host_cache_gib": 0.01},
    ],
    ids=["batched", "chunked", "preempted", "with a host cache"],
)
def test_greedy_and_seeded_replies_are_those_of_plain_decode(folder, options):
    engine = engine_of(folder, **options)
    plans = always_drafting(engine)
    lengths = zip([15, 1, 62, 31, 16], [30, 17, 9, 24, 20], SAMPLINGS, strict=True)
    assert_plain_replies(folder, engine, *(asking(random_tokens(n), *rest) for n, *rest in lengths))
    assert bool(engine.scheduler.num_preemptions) == ("is_tight" in options)
    assert any(plan.is_ahead for plan in plans) or "is_tight" in options
    if "max_num_batched_tokens" in options:
        assert any(has_drafts(plan) and plan.chunks[-1].ids for plan in plans)


def test_a_head_that_is_right_drafts_with_no_flag_and_seldom_waits_for_the_host(tiny, monkeypatch):
    monkeypatch.setattr(policy, "_HEAD_LAYERS", 0.6)  # As against the 35B's 40 layers.
    engine = engine_of(tiny("right"), enable_prefix_caching=False, max_draft_tokens=DEPTH)
    launch, plans = engine.runner.launch, []
    engine.runner.launch = lambda plan: plans.append(plan) or launch(plan)
    [deltas] = assert_plain_replies(tiny("right"), engine, asking(TEXT[:9], 60))
    assert len(deltas) < 30 and "MTP" in engine.info.kernel_path
    assert sum(plan.is_ahead for plan in plans) > len(plans) * 0.7


def test_no_draft_tokens_means_no_head(tiny):
    engine = plain_engine(tiny("right"))
    assert engine.runner.model.weights.draft is None
    assert len(engine.runner.cache) == len(cpu_engine(tiny("right")).runner.cache) - 1


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ([0], {}),
        ([2**30, 2**30, 0], {}),
        ([2**30, 2**30, 2**17], {"max_total_tokens": 500}),
        ([2**30, 2**30, 2**17], {"max_model_len": 500}),
        ([2**30, torch.OutOfMemoryError], {}),
    ],
    ids=["weights", "any cache", "pool", "context", "allocation"],
)
def test_what_does_not_fit_beside_a_head_names_its_flag(tiny, monkeypatch, sizes, options):
    for max_draft_tokens in (3, 0):
        monkeypatch.setattr(MemoryBudget, "available", mock.Mock(side_effect=sizes))
        with pytest.raises(StartupError) as error:
            cpu_engine(tiny("right"), max_draft_tokens=max_draft_tokens, **options)
        assert ("--max-draft-tokens 0" in str(error.value)) == bool(max_draft_tokens)


def test_a_reply_ends_at_a_stop_id_among_accepted_drafts_but_not_before_min_tokens(tiny):
    folder = tiny("right")
    engine, request = engine_of(folder), asking(TEXT[:9], 15)
    output = tokens_of(*plain_replies(folder, request))
    always_drafting(engine)
    for index in range(6, 10):
        for min_tokens in (index, index + 1):
            stopping = replace(request, stop_ids=frozenset({output[index]}), min_tokens=min_tokens)
            assert_plain_replies(folder, engine, stopping)


def test_a_thinking_budget_closes_the_reasoning_where_plain_decode_does(tiny):
    engine = engine_of(tiny("right"))
    always_drafting(engine)
    budgets = [ThinkingBudget(max_tokens, None, close_id=0) for max_tokens in range(6, 11)]
    for budget in budgets:
        request = asking(TEXT[:9], 14, thinking_budget=budget)
        [deltas] = assert_plain_replies(tiny("right"), engine, request)
        assert tokens_of(deltas).index(0) == budget.max_tokens


def test_the_head_drafts_under_a_grammar(folder):
    engine, grammar = engine_of(folder), 'start: "<" /[ -~]{30}/ ">" /[0-9]{5}/'
    plans = always_drafting(engine)
    requests = [constrained(str(i), grammar, SAMPLINGS[i], num_logprobs=1) for i in (0, 3)]
    replies = assert_plain_replies(folder, engine, *requests)
    assert all(tokens_of(deltas)[-1] == END_TOKEN for deltas in replies)
    assert any(plan.is_ahead for plan in plans)
    assert engine.scheduler.num_accepted_tokens or folder.name.startswith("random")


def test_the_wait_for_drafts_makes_no_mask_late(tiny, monkeypatch):
    clock, wait = mock.Mock(**{"monotonic.return_value": 0}), Download.wait

    def slowly(download):
        clock.monotonic.return_value += 1
        return wait(download)

    monkeypatch.setattr(Download, "wait", slowly)
    monkeypatch.setattr("warpdecode.engine.engine.time", clock)
    monkeypatch.setattr("warpdecode.engine.masks.grammar.time", clock)
    monkeypatch.setattr("warpdecode.engine.masks.matcher.SLOW_MASK_S", 60)
    engine = engine_of(tiny("right"))
    always_drafting(engine)
    run(engine, constrained("a", "start: /[ -~]{6}/"))
    assert engine.scheduler.num_drafts and not engine.scheduler.num_preemptions


def test_the_warm_up_an_abort_and_a_failed_row_leave_nothing_to_the_next_request(tiny):
    folder = tiny("right")
    engine, request = engine_of(folder, max_num_seqs=1, max_draft_tokens=5), asking(TEXT[:9], 20)
    warm_up(engine.runner, 8)
    plans, [expected] = always_drafting(engine), plain_replies(folder, request)
    engine.add(request)
    while not (plans and plans[-1].is_ahead):
        engine.step()
    engine.abort(request.id)
    engine.add(other := asking(TEXT[9:30], 20))
    assert_same_reply(drain(engine)[other.id], *plain_replies(folder, other))
    output = tokens_of(expected)
    index = next(i for i in range(6, 20) if output[i] not in request.prompt + output[:i])
    engine.runner.model.weights.embedding[output[index]] = torch.nan
    [deltas] = run(engine, request)
    assert "NaN" in deltas[-1].error  # It spreads to the earlier rows of its step.
    assert tokens_of(deltas) in [output[: index + 1 - lost] for lost in range(DEPTH + 1)]
    assert_idle(engine)


def test_a_nan_in_the_head_changes_no_reply(tiny):
    engine = engine_of(tiny("right"))
    engine.runner.model.weights.draft.layers[0].mixer.norm.gain.fill_(torch.nan)
    always_drafting(engine)
    assert_plain_replies(tiny("right"), engine, asking(TEXT[:40], 12), asking(TEXT[:9], 12, GREEDY))
