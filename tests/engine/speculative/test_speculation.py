"""The real engine on the CPU, in float32: drafts change no output."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from support.checkpoints import END_TOKEN, oracle
from support.driving import (
    GREEDY,
    cpu_engine,
    drain,
    random_tokens,
    replay_on_cpu,
    run,
    tokens_of,
)
from tests.engine.masks.test_grammar import constrained
from tests.engine.test_engine import SAMPLINGS, assert_idle
from warpdecode.engine.runner import pending
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.protocol import Request, Sampling

PREDICTIONS = {
    "right": lambda output: output,
    "wrong": lambda output: [(token + 1) % 256 for token in output],
    "wrong after its start": lambda output: output[:3] + random_tokens(50),
    "changed": lambda output: [token ^ (i % 19 == 18) for i, token in enumerate(output)],
    "with an insertion": lambda output: output[:17] + random_tokens(9) + output[17:],
    "with a deletion": lambda output: output[:14] + output[22:],
    "too long": lambda output: (output + random_tokens(9))[:80],
    "empty": lambda output: [],
}
CONTEXT = 80
# Each fills the context, and they meet the edges of pages at different points of their drafts.
REQUESTS = [
    Request(str(i), random_tokens(length), CONTEXT - length, sampling, num_logprobs=2)
    for i, (length, sampling) in enumerate(zip([15, 16, 17, 31, 2], SAMPLINGS, strict=True))
]


def plain_engine(folder):
    return cpu_engine(folder, max_draft_tokens=0)


def predicting(request, deltas, kind="right"):
    return replace(request, prediction=PREDICTIONS[kind](tokens_of(deltas)))


def assert_same_reply(deltas, expected):
    assert tokens_of(deltas) == tokens_of(expected)
    assert deltas[-1].finish_reason == expected[-1].finish_reason
    ours, theirs = ([e for delta in d for e in delta.logprobs or ()] for d in (deltas, expected))
    assert [e.chosen for e in ours] == pytest.approx([e.chosen for e in theirs], abs=1e-4)
    assert [e.top[0][0] for e in ours] == [e.top[0][0] for e in theirs]


@pytest.fixture(scope="module")
def plain(qwen):
    return run(plain_engine(qwen), *REQUESTS)


@pytest.mark.parametrize("kind", PREDICTIONS)
def test_greedy_output_is_that_of_plain_decode(qwen, plain, kind):
    engine = cpu_engine(qwen, max_total_tokens=CONTEXT)
    for layer in engine.runner.cache:
        layer.fill_(torch.nan)
    [deltas] = run(engine, predicting(REQUESTS[0], plain[0], kind))
    assert_same_reply(deltas, plain[0])
    stats = engine.scheduler.stats
    assert len(deltas) + stats.num_accepted_tokens == len(plain[0])
    if kind not in ("wrong", "empty"):
        assert stats.num_accepted_tokens >= (1 if kind == "wrong after its start" else 35)
        assert (stats.num_draft_tokens > stats.num_accepted_tokens) == (
            kind not in ("right", "too long")
        )
    assert_idle(engine)


@pytest.mark.parametrize(
    "options",
    [{}, {"max_draft_tokens": 3}, {"max_total_tokens": 160}, {"max_num_batched_tokens": 12}],
    ids=["roomy", "short drafts", "preempted", "small steps"],
)
@pytest.mark.parametrize("with_graphs", [False, True], ids=["eager", "padded"])
def test_a_mixed_batch_gives_the_replies_of_plain_decode(qwen, plain, options, with_graphs):
    engine = cpu_engine(qwen, max_model_len=CONTEXT, **options)
    if with_graphs:
        replay_on_cpu(engine)
    kinds = ["changed", "with an insertion", "right", "with a deletion", "empty"]
    replies = run(engine, *map(predicting, REQUESTS, plain, kinds))
    for deltas, expected in zip(replies, plain, strict=True):
        assert_same_reply(deltas, expected)
        assert max(len(d.token_ids) for d in deltas) <= 1 + options.get("max_draft_tokens", 63)
    stats = engine.scheduler.stats
    assert 50 <= stats.num_accepted_tokens < stats.num_draft_tokens
    assert bool(stats.num_preemptions) == ("max_total_tokens" in options)
    assert_idle(engine)


def test_a_reply_that_repeats_itself_is_drafted_with_no_prediction(granite):
    request = Request("a", [1, 2], 100, replace(GREEDY, logit_bias={7: 100.0}))
    [deltas] = run(cpu_engine(granite), request)
    assert tokens_of(deltas) == [7] * 100 and len(deltas) < 15


def test_a_stop_id_in_a_prediction_ends_the_reply_but_not_before_min_tokens(qwen):
    sampling = replace(GREEDY, logit_bias={7: 100.0})
    request = Request("a", [1, 2], 40, sampling, frozenset({7}), min_tokens=20)
    [expected] = run(plain_engine(qwen), request)
    [deltas] = run(cpu_engine(qwen), predicting(request, expected, "too long"))
    assert_same_reply(deltas, expected)
    assert deltas[-1].finish_reason == "stop" and len(deltas[-1].token_ids) > 1


@pytest.mark.parametrize("kind", ["right", "changed", "wrong after its start"])
def test_drafts_keep_to_a_grammar(qwen, kind):
    grammar = 'start: "<" /[a-z]{30}/ ">" /[0-9]{5}/'
    requests = [constrained(str(i), grammar, SAMPLINGS[i], num_logprobs=1) for i in (0, 3)]
    expected, engine = run(plain_engine(qwen), *requests), cpu_engine(qwen)
    replies = run(engine, *map(predicting, requests, expected, [kind] * 2))
    for deltas, alone in zip(replies, expected, strict=True):
        assert_same_reply(deltas, alone)
        assert tokens_of(deltas)[-1] == END_TOKEN
    assert engine.scheduler.num_accepted_tokens


def test_a_grammar_that_fails_after_a_draft_fails_where_plain_decode_does(qwen):
    request = constrained("a", 'start: /[a-z]{12}/ /[-+]/ loop\nloop: loop "x"')
    [expected], engine = run(plain_engine(qwen), request), cpu_engine(qwen)
    [deltas] = run(engine, predicting(request, expected, "too long"))
    assert tokens_of(deltas) == tokens_of(expected) and engine.scheduler.num_accepted_tokens
    assert "The grammar failed" in deltas[-1].error == expected[-1].error


def test_the_prefix_cache_holds_accepted_tokens_and_no_rejected_ones(qwen, plain):
    engine, request = cpu_engine(qwen), predicting(REQUESTS[0], plain[0], "changed")
    run(engine, request)
    for continued, num_cached in [(tokens_of(plain[0]), 64), (request.prediction, 32)]:
        turn = Request("next", request.prompt + continued, 3, GREEDY, num_logprobs=1)
        [deltas] = run(engine, turn)
        assert deltas[0].num_cached_tokens == num_cached
        assert_same_reply(deltas, run(plain_engine(qwen), turn)[0])


def test_an_abort_during_a_draft_leaves_nothing_to_the_next_request(qwen, plain):
    engine = cpu_engine(qwen, max_num_seqs=1)
    engine.add(predicting(REQUESTS[2], plain[2]))
    engine.step(), engine.step()
    assert any(chunk.drafts for chunk in engine._pending.plan.chunks)
    engine.abort(REQUESTS[2].id)
    engine.add(REQUESTS[3])
    [deltas] = drain(engine).values()
    assert_same_reply(deltas, plain[3])
    assert_idle(engine)


def test_warm_up_covers_every_kind_of_step_that_a_graph_holds(qwen):
    runner, seen = cpu_engine(qwen, max_draft_tokens=20).runner, set()
    decode = runner._decode

    def recording(size, has_drafts):
        seen.add((size, has_drafts))
        return decode(size, has_drafts)

    runner._decode = recording
    warm_up(runner, 32)
    assert {size for size, has_drafts in seen if has_drafts} == {2, 4, 8, 16, 21}
    assert {size for size, has_drafts in seen if not has_drafts} >= {1, 2, 4, 8}


PROMPT, TOKENS, NUM_REPLIES = [5, 6], [10, 20], 320
CHI_SQUARE_LIMIT = 40  # With 7 degrees of freedom, chance exceeds this about once in a million.


@pytest.fixture(scope="module")
def chances(qwen):
    """Of each reply of three tokens, from Transformers, when only two tokens can be sampled."""
    replies = torch.cartesian_prod(*[torch.arange(2)] * 3)
    ids = torch.cat([torch.tensor([PROMPT] * 8), torch.tensor(TOKENS)[replies]], dim=1)
    probabilities = (oracle(qwen)(ids).logits[:, 1:-1, TOKENS] / 2).softmax(-1)
    chances = probabilities.gather(2, replies[:, :, None]).prod(1).flatten()
    return dict(zip(map(tuple, ids[:, 2:].tolist()), chances.tolist(), strict=True))


def chi_square(folder, chances):
    engine = cpu_engine(folder, max_num_seqs=32, max_draft_tokens=63)
    # The second token is a draft in every reply, whatever the first was and however full the batch.
    engine.speculator.propose = lambda running: {s: (10,) for s in running if s.num_sampled == 1}
    sampling = Sampling(temperature=2, top_k=2, logit_bias=dict.fromkeys(TOKENS, 100.0))
    requests = [Request(str(i), PROMPT, 3, replace(sampling, seed=i)) for i in range(NUM_REPLIES)]
    batches = (run(engine, *requests[i : i + 32]) for i in range(0, NUM_REPLIES, 32))
    counts = Counter(tuple(tokens_of(deltas)) for batch in batches for deltas in batch)
    assert engine.scheduler.num_draft_tokens == NUM_REPLIES
    return sum((counts[r] - NUM_REPLIES * p) ** 2 / (NUM_REPLIES * p) for r, p in chances.items())


def test_sampled_replies_keep_their_distribution(qwen, chances):
    assert chi_square(qwen, chances) < CHI_SQUARE_LIMIT


def test_the_distribution_test_catches_a_lenient_acceptance_rule(qwen, chances, monkeypatch):
    def lenient(drafts, sampled):
        """Takes a draft whenever the row after it samples the same token."""
        is_taken = drafts and drafts[0] in sampled
        return [*drafts, sampled[-1]] if is_taken else sampled[:1]

    monkeypatch.setattr(pending, "accepted", lenient)
    assert chi_square(qwen, chances) > CHI_SQUARE_LIMIT
