"""Thinking budgets, on a tiny random model."""

from dataclasses import replace
from unittest import mock

import pytest
import tokenizers

from support.checkpoints import END_TOKEN
from support.driving import GREEDY, cpu_engine, random_tokens, run, tokens_of
from tests.engine.test_engine import assert_idle
from warpdecode.protocol import Request, Sampling, ThinkingBudget

OPEN, CLOSE = 259, 260  # Ids with no text.
RELUCTANT = replace(GREEDY, logit_bias={CLOSE: -100})


def thinking(budget, open_id=None, sampling=RELUCTANT, name="a", **fields):
    budget = None if budget is None else ThinkingBudget(budget, open_id, CLOSE)
    return Request(name, random_tokens(14, name), 30, sampling, thinking_budget=budget, **fields)


@pytest.fixture(scope="module")
def engine(qwen):
    return cpu_engine(qwen)


def output(engine, request):
    return tokens_of(run(engine, request)[0])


@pytest.mark.parametrize("budget", [0, 1, 7, 29])
def test_reasoning_closes_at_its_budget_and_the_model_goes_on_from_there(engine, budget):
    request = thinking(budget)
    start = [*output(engine, thinking(None))[:budget], CLOSE]
    rest = replace(thinking(None), prompt=request.prompt + start, max_tokens=29 - budget)
    assert output(engine, request) == start + output(engine, rest)


def test_reasoning_that_closes_in_time_is_left_alone(engine):
    plain = output(engine, thinking(None))
    request = replace(thinking(None), thinking_budget=ThinkingBudget(8, None, plain[3]))
    assert output(engine, request) == plain


@pytest.mark.parametrize("budget", [0, 3])
@pytest.mark.parametrize(("before", "opens"), [("", True), (" \n", True), (" a", False)])
def test_reasoning_opens_only_at_the_start(qwen, engine, budget, before, opens):
    start = [*tokenizers.Tokenizer.from_file(str(qwen / "tokenizer.json")).encode(before).ids, OPEN]
    script = " ".join(f"<[{token}]>" for token in start)
    ids = output(engine, thinking(budget, OPEN, grammar=f"start: {script} <[^{END_TOKEN}]>*"))
    assert ids[: len(start)] == start
    assert [i for i, token in enumerate(ids) if token == CLOSE] == [len(start) + budget] * opens


def test_budget_costs_nothing_until_it_is_near(engine):
    plain = output(engine, thinking(None))
    with mock.patch.object(engine, "_sample_masked", wraps=engine._sample_masked) as masked:
        [far] = run(engine, thinking(32000, prediction=plain))
        [unbounded] = run(engine, thinking(None, prediction=plain))
        assert [d.token_ids for d in far] == [d.token_ids for d in unbounded] and len(far) < 15
        assert not masked.called
        run(engine, thinking(10))
        assert 1 <= masked.call_count <= 2


@pytest.mark.parametrize("options", [{}, {"max_total_tokens": 80, "max_num_batched_tokens": 8}])
def test_drafts_and_preemption_change_nothing(qwen, engine, options):
    sampled = Sampling(seed=1, top_p=0.9, presence_penalty=0.5, logit_bias={CLOSE: -100})
    requests = [thinking(b, sampling=sampled, name=str(b)) for b in (2, 9, 19)]
    expected = [output(engine, request) for request in requests]
    assert [ids.index(CLOSE) for ids in expected] == [2, 9, 19]
    # One prediction runs on past the budget, and the other has the closing token.
    unbounded = [output(engine, replace(r, thinking_budget=None)) for r in requests]
    busy = cpu_engine(qwen, **options)
    for predictions in (unbounded, expected):
        drafted = [replace(r, prediction=p) for r, p in zip(requests, predictions, strict=True)]
        assert [*map(tokens_of, run(busy, *drafted))] == expected
    assert busy.scheduler.num_accepted_tokens and (busy.scheduler.num_preemptions or not options)
    assert_idle(busy)


def test_min_tokens_delays_only_a_closing_token_that_would_stop_the_reply(engine):
    assert output(engine, thinking(2, min_tokens=9, stop_ids=frozenset({OPEN}))).index(CLOSE) == 2
    assert output(engine, thinking(2, min_tokens=9, stop_ids=frozenset({CLOSE})))[9:] == [CLOSE]


def test_grammar_goes_on_after_the_forced_token(engine):
    grammar = f"start: <[^{CLOSE}]>* <[{CLOSE}]> <[1]> <[2]>"
    request = thinking(5, grammar=grammar, stop_ids=frozenset({END_TOKEN}))
    assert output(engine, request)[5:] == [CLOSE, 1, 2, END_TOKEN]


def test_markers_outside_the_vocabulary_are_refused(engine):
    with pytest.raises(ValueError, match="Token ids"):
        engine.add(thinking(1, open_id=999))
