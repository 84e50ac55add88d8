"""What is drafted and when: the real loop and scheduler, over a device that plays a script.

Time is counted by the cost model, for the Qwen3-30B-A3B shape, or with a head for Qwen3.6-35B-A3B.
"""

import gc
import operator
import random
from collections import Counter
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import CONFIGS
from support.driving import random_tokens, run, tokens_of
from warpdecode.engine.engine import Engine
from warpdecode.engine.masks.grammar import Grammars
from warpdecode.engine.plan import FROM_HEAD, ChunkResult
from warpdecode.engine.runner.pending import accepted
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager
from warpdecode.engine.scheduler.scheduler import Scheduler
from warpdecode.engine.speculative import ngram
from warpdecode.engine.speculative.acceptance import PUBLISHED_RATE
from warpdecode.engine.speculative.ngram import Drafter
from warpdecode.engine.speculative.policy import SPEEDS, Speculator, StepCosts
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.model.transformer import Transformer
from warpdecode.protocol import EngineInfo, Request
from warpdecode.weights.formats import FORMATS, PLAIN

VOCAB_SIZE = 151936


def text(length, seed=0):
    return random_tokens(length, seed, VOCAB_SIZE)


OUTPUT = text(1000)


@cache
def costs(has_head=False):
    config = load_config(CONFIGS / ("Qwen3.6-35B-A3B" if has_head else "Qwen3-30B-A3B"))
    format = FORMATS["fp8"] if has_head else PLAIN
    weights = load.Loader(config, torch.bfloat16, format).dummy_weights(torch.device("meta"))
    return StepCosts.of(Transformer(config, weights, None, None), SPEEDS["cuda"])


class ScriptedRunner:
    """`head(request, index)` is the chance that the head guesses that token of that reply."""

    def __init__(self, outputs, head):
        self.outputs, self.seconds, self.num_idle, self.num_in_flight = outputs, 0.0, 0, 0
        self.head, self.costs, self.rng = head, costs(bool(head)), random.Random(0)
        self.depths = Counter()

    def step_s(self, chunks):
        """With a device that never idles."""
        own, depth = self.costs, max(c.drafts.count(FROM_HEAD) for c in chunks)
        seconds = own.seconds(sum(len(c.positions) for c in chunks)) + depth * (own.head_s or 0)
        seconds += len(chunks) * own.state_s * (2 + any(c.drafts for c in chunks))
        for chunk in chunks:
            draft_s = own.attention_s + chunk.has_head_drafts * own.head_context_s
            seconds += chunk.positions.start * (own.context_s + len(chunk.drafts) * draft_s)
        return seconds

    def launch(self, plan):
        if plan.chunks[-1].ids is None:
            self.seconds += self.step_s(plan.chunks)
            self.seconds += 0 if self.num_in_flight else self.costs.idle_s
            self.num_idle += not self.num_in_flight
        self.num_in_flight += 1
        return SimpleNamespace(plan=plan, unsampled=None, wait=lambda: self.finish(plan))

    def finish(self, plan):
        self.num_in_flight -= 1
        return [ChunkResult(self.tokens(chunk)) for chunk in plan.chunks]

    def tokens(self, chunk):
        request, drafts = int(chunk.seq.request.id), chunk.drafts
        sampled = [self.outputs[request][i] for i in chunk.samples]
        if chunk.has_head_drafts:
            self.depths[len(drafts)] += 1
            misses = (self.rng.random() >= self.head(request, i) for i in chunk.samples)
            drafts = tuple(map(operator.xor, sampled, misses))
        return accepted(drafts, sampled)


def play(outputs, predictions=(), prompt=(1, 2, 3), head=None, batch=None):
    """Return the speed-up over plain decode, and what the engine did. `batch` run at a time."""
    runner, batch = ScriptedRunner(outputs, head), batch or len(outputs)
    scheduler, own = Scheduler(KVCacheManager(8192, True, 0), 128, 2**17, bool(head)), runner.costs
    info = EngineInfo(2**17, VOCAB_SIZE, 2**17, "", "")
    grammars = Grammars(CONFIGS / "no tokenizer", VOCAB_SIZE)
    engine = Engine(info, scheduler, runner, grammars, Speculator(own, 63, 128))
    given = dict(enumerate(predictions))
    requests = [
        Request(str(i), list(prompt), len(output), prediction=given.get(i, []))
        for i, output in enumerate(outputs)
    ]
    waves = [requests[start : start + batch] for start in range(0, len(requests), batch)]
    replies = [reply for wave in waves for reply in run(engine, *wave)]
    assert list(map(tokens_of, replies)) == outputs
    each_s = (len(prompt) + len(outputs[0]) / 2) * own.context_s + 2 * own.state_s
    plain_s = len(waves) * (len(outputs[0]) - 1) * (own.seconds(batch) + batch * each_s)
    return SimpleNamespace(
        speed_up=plain_s / runner.seconds,
        num_idle=runner.num_idle,
        num_draft_tokens=scheduler.num_draft_tokens,
        num_predicted=sum(delta.num_predicted_tokens for delta in replies[0]),
        head_depths=runner.depths,
    )


def edited(tokens, edit, period=100):
    pieces = (tokens[start : start + period] for start in range(0, len(tokens), period))
    return [token for piece in pieces for token in edit(piece)]


EDITS = {
    "change": lambda piece: [*piece[:-1], 0],
    "insertion": lambda piece: piece + text(30, piece[0]),
    "deletion": lambda piece: piece[:-5],
}


def test_the_cost_of_a_step_follows_the_bytes_that_it_reads():
    floors_ms = {1: 1.93, 4: 5.01, 16: 12.9, 32: 17.7, 64: 20.8}  # With 1K of context, on an H100.
    for num_rows, floor_ms in floors_ms.items():
        assert 1e3 * costs().seconds(num_rows) == pytest.approx(floor_ms, rel=0.1, abs=0.6)


def test_a_right_prediction_is_four_times_as_fast():
    result = play([OUTPUT], [OUTPUT])
    assert result.speed_up >= 4 and result.num_predicted == len(OUTPUT)


@pytest.mark.parametrize("edit", EDITS)
def test_the_place_is_found_again_after_each_edit(edit):
    guess = edited(OUTPUT, EDITS[edit])
    predicted, looked_up = play([OUTPUT], [guess]), play([OUTPUT], prompt=guess)
    assert predicted.speed_up >= 2.5 and looked_up.speed_up >= 2.5
    assert (predicted.num_predicted, looked_up.num_predicted) == (len({*guess} & {*OUTPUT}), 0)


def test_with_nothing_to_look_up_every_step_overlaps_the_last():
    result = play([OUTPUT], prompt=text(2000))
    assert (result.num_idle, result.num_draft_tokens) == (0, 0)


@pytest.mark.parametrize("run_length", [0, 3, 4, 5, 6, 8, 12, 20])
def test_matches_that_soon_break_off_cost_at_most_three_percent(run_length):
    guess = edited(OUTPUT, EDITS["change"], run_length + 1)
    assert play([OUTPUT], [guess]).speed_up >= 0.97
    assert play([OUTPUT], prompt=guess).speed_up >= 0.97


@pytest.mark.parametrize("fraction_right", [0.5, 0.7, 0.8, 0.9, 0.95])
def test_guesses_that_fail_at_random_cost_at_most_three_percent(fraction_right):
    rng = random.Random(0)
    guess = [token if rng.random() < fraction_right else 0 for token in OUTPUT]
    assert play([OUTPUT], [guess]).speed_up >= 0.97


def test_a_batch_drafts_more_where_attention_takes_much_of_a_step():
    outputs = [text(300, seed) for seed in range(8)]
    short, long = (play(outputs, outputs[:2], text(length)) for length in (1, 15_000))
    assert costs().context_s * SPEEDS["cuda"].bytes_per_s == pytest.approx(96 << 10)
    assert long.num_draft_tokens > 1.3 * short.num_draft_tokens and long.speed_up >= 1.15


def test_drafts_shrink_as_the_batch_fills():
    outputs = [text(200, seed) for seed in range(32)]
    alone, crowded = (play(outputs[:n], outputs[:1]).num_draft_tokens for n in (1, 32))
    assert alone > 150 and crowded == 0


def test_a_full_batch_gains_from_right_predictions_and_loses_little_to_poor_ones():
    outputs = [text(200, seed) for seed in range(32)]
    assert play(outputs, outputs).speed_up >= 2
    for period in (1, 4, 5, 8):
        poor = [edited(output, EDITS["change"], period) for output in outputs]
        assert play(outputs, poor).speed_up >= 0.97


@pytest.mark.parametrize(("batch", "num_requests"), [(1, 6), (8, 32), (64, 64)])
def test_a_head_that_is_never_right_costs_under_one_percent(batch, num_requests):
    outputs = [text(200, seed) for seed in range(num_requests)]
    result = play(outputs, head=lambda *_: 0, batch=batch)
    assert result.num_draft_tokens and result.speed_up > 0.99


def test_a_head_at_the_published_rate_drafts_three_or_four_and_never_waits():
    result = play([OUTPUT], head=lambda *_: PUBLISHED_RATE)
    assert {depth for depth, _ in result.head_depths.most_common(2)} == {3, 4}
    assert result.speed_up > 1.6 and result.num_idle == 0


def test_a_run_of_luck_does_not_make_a_long_draft():
    assert max(play([OUTPUT], head=lambda _, index: index < 20).head_depths) == 7


def test_a_head_that_turns_good_is_taken_up_in_a_reply_or_in_a_later_one():
    assert play([OUTPUT], head=lambda _, index: PUBLISHED_RATE * (index >= 200)).speed_up > 1.35
    outputs = [text(200, seed) for seed in range(10)]
    assert play(outputs, head=lambda i, _: PUBLISHED_RATE * (i >= 5), batch=1).speed_up > 1.18


def test_a_good_prediction_or_lookup_beats_the_head_and_a_poor_one_leaves_it_to_draft():
    drafting = partial(play, [OUTPUT], head=lambda *_: PUBLISHED_RATE)
    for result in (drafting([OUTPUT]), drafting(prompt=OUTPUT)):
        assert result.speed_up > 6 and result.head_depths.total() < 10
    assert drafting(prompt=edited(OUTPUT, EDITS["change"], 5)).speed_up > 1.55


def test_a_pass_of_the_head_costs_what_an_h100_takes():
    """There the layer takes 42 µs, the output projection 100 and the small ops 45."""
    assert costs(has_head=True).head_s == pytest.approx(187e-6, rel=0.05)


def test_the_heads_layer_of_the_kv_is_read_by_its_passes_alone():
    own, speed = costs(has_head=True), SPEEDS["cuda"].bytes_per_s
    assert [speed * own.context_s, speed * own.head_context_s] == pytest.approx([20 << 10, 2 << 10])


def guess_after(output, prompt, prediction=()):
    drafter = Drafter(prompt, prediction)
    drafter.advance(output)
    return drafter.guess(0, 4)[0]


def test_the_longest_match_wins():
    prompt = [8, 1, 2, 3, 40, 41, 42, 43, 9, 1, 2, 3, 50, 51, 52, 53, 7, 1, 2, 3, 60, 61, 62, 63]
    assert guess_after([0, 9, 1, 2, 3], prompt) == [50, 51, 52, 53]


def test_among_equal_matches_the_next_after_the_edit_wins():
    lines = [[1, 2, 3, *text(20, line)] for line in range(40)]
    output = [token for line in lines[:30] for token in line] + [0, 1, 2, 3]
    assert guess_after(output, [5], [t for line in lines for t in line]) == lines[30][3:7]


def test_a_token_takes_few_comparisons_however_long_the_context(monkeypatch):
    calls, rank = [], ngram.Follower._rank
    monkeypatch.setattr(ngram.Follower, "_rank", lambda *a: calls.append(1) or rank(*a))
    prompt = [token for i in range(10_000) for token in (1, 2, 3, 10 + i)]
    guess_after([1, 2, 3], prompt)
    assert 0 < len(calls) <= 24


def test_a_prediction_is_found_from_the_first_tokens_of_the_reply():
    assert play([OUTPUT[:200]], [OUTPUT[50:]]).num_predicted == 150


def test_a_long_reply_leaves_the_garbage_collector_nothing_more_to_visit():
    drafter, output = Drafter([1], []), text(5000)
    gc.collect(1)
    gc.disable()
    try:
        drafter.advance(output)
        gc.collect(0)
        assert len(gc.get_objects(1)) < len(output) // 10
    finally:
        gc.enable()
