"""What is drafted and when: the real loop and scheduler, over a device that plays a script.

Time is counted by the cost model, for the Qwen3-30B-A3B shape.
"""

import gc
import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import CONFIGS
from support.driving import random_tokens, run, tokens_of
from warpdecode.engine.engine import Engine
from warpdecode.engine.masks.grammar import Grammars
from warpdecode.engine.plan import ChunkResult
from warpdecode.engine.runner.pending import accepted
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager
from warpdecode.engine.scheduler.scheduler import Scheduler
from warpdecode.engine.speculative import ngram
from warpdecode.engine.speculative.ngram import Drafter
from warpdecode.engine.speculative.policy import SPEEDS, Speculator, StepCosts
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.model.transformer import Transformer
from warpdecode.protocol import EngineInfo, Request

VOCAB_SIZE = 151936


def text(length, seed=0):
    return random_tokens(length, seed, VOCAB_SIZE)


OUTPUT = text(1000)


@cache
def costs():
    config = load_config(CONFIGS / "Qwen3-30B-A3B")
    weights = load.dummy_weights(config, torch.bfloat16, torch.device("meta"))
    return StepCosts.of(Transformer(config, weights, None, None), SPEEDS["cuda"])


class ScriptedRunner:
    def __init__(self, outputs):
        self.outputs, self.seconds, self.num_idle, self.num_in_flight = outputs, 0.0, 0, 0

    def launch(self, plan):
        if plan.chunks[-1].ids is None:
            self.seconds += costs().seconds(sum(len(chunk.positions) for chunk in plan.chunks))
            for chunk in plan.chunks:
                each_s = costs().context_s + len(chunk.drafts) * costs().attention_s
                self.seconds += chunk.positions.start * each_s
            self.seconds += 0 if self.num_in_flight else costs().idle_s
            self.num_idle += not self.num_in_flight
        self.num_in_flight += 1
        return SimpleNamespace(plan=plan, unsampled=None)

    def finish(self, step):
        plan = step.plan
        self.num_in_flight -= 1
        sampled = ([self.outputs[int(c.seq.request.id)][i] for i in c.samples] for c in plan.chunks)
        return [
            ChunkResult(accepted(c.drafts, d)) for c, d in zip(plan.chunks, sampled, strict=True)
        ]


def play(outputs, predictions=(), prompt=(1, 2, 3)):
    """Return the speed-up over plain decode, and what the engine did."""
    runner, scheduler = ScriptedRunner(outputs), Scheduler(KVCacheManager(8192), 128, 2**17)
    info = EngineInfo(2**17, VOCAB_SIZE, 2**17, "", "")
    grammars = Grammars(CONFIGS / "no tokenizer", VOCAB_SIZE)
    engine = Engine(info, scheduler, runner, grammars, Speculator(costs(), 63, 128))
    given = dict(enumerate(predictions))
    requests = [
        Request(str(i), list(prompt), len(output), prediction=given.get(i, []))
        for i, output in enumerate(outputs)
    ]
    replies = run(engine, *requests)
    assert list(map(tokens_of, replies)) == outputs
    context_s = len(outputs) * (len(prompt) + len(outputs[0]) / 2) * costs().context_s
    plain_s = (len(outputs[0]) - 1) * (costs().seconds(len(outputs)) + context_s)
    return SimpleNamespace(
        speed_up=plain_s / runner.seconds,
        num_idle=runner.num_idle,
        num_draft_tokens=scheduler.num_draft_tokens,
        num_predicted=sum(delta.num_predicted_tokens for delta in replies[0]),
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
