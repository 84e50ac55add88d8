"""Constrained requests beside free ones, on a tiny random model."""

import json
import re
import shutil
import threading
from dataclasses import replace

import pytest
import tokenizers

from support.checkpoints import END_TOKEN
from support.driving import GREEDY, cpu_engine, drain, random_tokens, run, tokens_of
from tests.engine.test_engine import assert_idle
from warpdecode.engine.masks import grammar as grammar_module
from warpdecode.engine.masks.grammar import Grammars
from warpdecode.engine.masks.matcher import Matcher
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.protocol import Request, Sampling

SCHEMA = {
    "type": "object",
    "properties": {
        "n": {"type": "integer", "minimum": 0, "maximum": 999},
        "s": {"enum": ["é", "b"]},
    },
    "required": ["n", "s"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
GRAMMAR = f"start: %json {json.dumps(SCHEMA)}"
SAMPLINGS = [GREEDY, Sampling(), Sampling(top_k=20, top_p=0.8, repetition_penalty=1.1)]


def constrained(name, grammar=GRAMMAR, sampling=GREEDY, **fields):
    prompt = random_tokens(12, name)
    return Request(name, prompt, 40, sampling, frozenset({END_TOKEN}), grammar=grammar, **fields)


def free(name="free"):
    return Request(name, random_tokens(9), 30, GREEDY)


def text_of(folder, deltas):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens_of(deltas))


def assert_fits_schema(folder, deltas):
    value = json.loads(text_of(folder, deltas))
    assert value.keys() == {"n", "s"} and 0 <= value["n"] <= 999 and value["s"] in ("é", "b")
    assert deltas[-1].finish_reason == "stop"


def test_outputs_fit_through_chunking_and_preemption_and_neighbours_are_unchanged(qwen):
    engine = cpu_engine(qwen, max_total_tokens=96, max_num_batched_tokens=8)
    [alone] = run(engine, free())
    run(engine, constrained("compiled"))
    requests = [constrained(str(i), sampling=SAMPLINGS[i % 3]) for i in range(9)]
    beside, *outputs = run(engine, free(), *requests)
    assert tokens_of(beside) == tokens_of(alone) and engine.scheduler.num_preemptions
    for deltas in outputs:
        assert_fits_schema(qwen, deltas)


def test_logprobs_are_those_of_the_unmasked_logits(qwen):
    engine = cpu_engine(qwen)
    [masked] = run(engine, constrained("a", num_logprobs=3))
    [plain] = run(engine, constrained("a", grammar=None, num_logprobs=3))
    assert dict(masked[0].logprobs[0].top) == pytest.approx(dict(plain[0].logprobs[0].top))
    assert masked[0].token_ids != plain[0].token_ids


def test_steps_go_on_while_a_grammar_compiles_and_an_abort_ends_the_wait(qwen, monkeypatch):
    may_finish, compile_now = threading.Event(), Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda *a: may_finish.wait(20) and compile_now(*a))
    engine = cpu_engine(qwen)
    for request in (constrained("slow"), constrained("aborted"), free()):
        engine.add(request)
    deltas = [delta for _ in range(40) for delta in engine.step()]
    assert {delta.id for delta in deltas} == {"free"} and deltas[-1].is_final
    engine.abort("aborted")
    may_finish.set()
    [(name, deltas)] = drain(engine).items()
    assert name == "slow"
    assert_fits_schema(qwen, deltas)


def test_grammar_past_the_limits_of_a_step_goes_on_outside_it(qwen):
    wide = 'start: "ab" (' + " | ".join(f'"{i:04}" "x"' for i in range(3000)) + ")"
    [deltas] = run(cpu_engine(qwen), constrained("wide", wide))
    assert re.fullmatch(r"ab[0-2]\d{3}x", text_of(qwen, deltas))
    assert deltas[-1].finish_reason == "stop"


@pytest.fixture
def gate(monkeypatch):
    """Every grammar is slow from its first mask, and each mask waits for a `release`."""
    gate, start, masks = threading.Semaphore(0), Matcher.__init__, Matcher.masks_with_retry

    def start_slow(self, *args):
        start(self, *args)
        self.is_slow = True

    monkeypatch.setattr(Matcher, "__init__", start_slow)
    monkeypatch.setattr(
        Matcher, "masks_with_retry", lambda m: gate.acquire(timeout=20) and masks(m)
    )
    monkeypatch.setattr(grammar_module, "THREAD_WAIT_S", 0)
    return gate


def test_steps_go_on_without_a_late_mask_and_an_abort_ends_the_wait(qwen, gate):
    engine = cpu_engine(qwen)
    engine.add(constrained("slow"))
    while not engine._grammars.late:
        assert not engine.step()
    engine.add(free())
    deltas = [delta for _ in range(40) for delta in engine.step()]
    assert {delta.id for delta in deltas} == {"free"} and deltas[-1].is_final
    engine.abort("slow")
    gate.release()
    assert not drain(engine)
    assert_idle(engine)


@pytest.fixture(scope="module")
def on_time(qwen):
    sampling = Sampling(seed=1, frequency_penalty=0.5)
    fields = {"sampling": sampling, "num_logprobs": 1}
    requests = [constrained(str(i), score_prompt=i == 0, **fields) for i in range(5)]
    requests.append(replace(free(), max_tokens=60))
    outputs = run(cpu_engine(qwen), *requests)
    return [
        replace(r, prediction=tokens_of(o)) for r, o in zip(requests, outputs, strict=True)
    ], outputs


@pytest.mark.parametrize("options", [{}, {"max_total_tokens": 96, "max_num_batched_tokens": 8}])
def test_late_masks_change_no_reply(qwen, on_time, gate, options):
    (requests, expected), engine = on_time, cpu_engine(qwen, **options)
    for request in requests:
        engine.add(request)
    deltas = []
    while engine.has_work:
        deltas += engine.step()
        if engine._grammars.late:
            gate.release()
    for request, alone in zip(requests, expected, strict=True):
        assert tokens_of(d for d in deltas if d.id == request.id) == tokens_of(alone)
    scores = next(delta.prompt_logprobs for delta in deltas if delta.id == "0")
    assert [s.chosen for s in scores] == pytest.approx(
        [s.chosen for s in expected[0][0].prompt_logprobs], abs=1e-4
    )
    assert engine.scheduler.num_preemptions if options else engine.scheduler.num_drafts
    assert_idle(engine)


def test_masks_that_a_step_has_no_time_for_come_later(qwen, on_time, monkeypatch):
    monkeypatch.setattr(grammar_module, "STEP_MASKS_S", -1)
    monkeypatch.setattr(grammar_module, "THREAD_WAIT_S", 0)
    requests, expected = on_time
    assert [*map(tokens_of, run(cpu_engine(qwen), *requests))] == [*map(tokens_of, expected)]


@pytest.mark.parametrize(
    ("grammar", "num_tokens"),
    [("start: nothing", 0), ('start: "ab" /[cd]/ loop\nloop: loop "x"', 1)],
    ids=["does not compile", "dead end"],
)
def test_failed_grammar_ends_only_its_own_request(qwen, grammar, num_tokens):
    engine = cpu_engine(qwen)
    bad, good, plain = run(engine, constrained("bad", grammar), constrained("good"), free())
    assert "The grammar failed" in bad[-1].error and len(tokens_of(bad)) >= num_tokens
    assert sum(delta.is_final for delta in bad) == 1 and bad[-1].is_grammar_error
    assert_fits_schema(qwen, good)
    assert plain[-1].finish_reason == "length"


def test_engine_without_a_tokenizer_warms_up_and_fails_only_grammars(qwen, tmp_path):
    folder = shutil.copytree(qwen, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    engine = cpu_engine(folder)
    warm_up(engine.runner, 16)
    bad, plain = run(engine, constrained("bad"), free())
    assert "tokenizer.json" in bad[-1].error and plain[-1].finish_reason == "length"
    assert not bad[-1].is_grammar_error


def test_tokenizer_is_indexed_at_start_up_and_one_that_cannot_be_is_reported(
    qwen, tmp_path, caplog
):
    folder = shutil.copytree(qwen, tmp_path / "copy")
    engine = cpu_engine(folder)
    (folder / "tokenizer.json").write_text("{}")
    assert_fits_schema(qwen, *run(engine, constrained("good")))
    bad, plain = run(cpu_engine(folder), constrained("bad"), free())
    assert "forced calls will fail" in caplog.text
    assert "The grammar failed" in bad[-1].error and plain[-1].finish_reason == "length"
