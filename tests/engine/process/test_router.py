"""Where requests go, for traffic in the shapes that agents send."""

import random
from collections import Counter

import pytest

from warpdecode.engine.process import router
from warpdecode.engine.process.router import Router
from warpdecode.protocol import Request

IDLE = dict.fromkeys(range(4), 0)


@pytest.fixture
def text():
    rng = random.Random(0)
    return lambda length: rng.choices(range(150_000), k=length)


def send(to, prompt, loads=IDLE, **fields):
    return to.choose(Request("", prompt, 1, **fields), loads)


@pytest.mark.parametrize("system", [0, 200, 10_000, 25_000])
@pytest.mark.parametrize("turn", [40, 1500])
@pytest.mark.parametrize("dropped", [0, 4, 700], ids=["kept", "opener", "note"])
def test_sessions_spread_and_each_stays_on_its_engine(text, system, turn, dropped):
    """The last `dropped` tokens of a prompt are gone from the next."""
    subject, shared = Router(128), text(system)
    histories, homes = [shared + text(turn) for _ in range(16)], [set() for _ in range(16)]
    for _ in range(6):
        for history, home in zip(histories, homes, strict=True):
            home.add(send(subject, history + text(dropped), branch_points=(len(history),)))
            history += text(turn)
    assert all(len(home) == 1 for home in homes)
    assert set(Counter(min(home) for home in homes).values()) == {4}


def test_a_long_history_stays_through_retries_and_edits(text):
    subject, history = Router(128), text(100_000)
    prompts = [history] * 5 + [history[:99_000] + text(300) for _ in range(4)]
    assert len({send(subject, prompt) for prompt in prompts}) == 1


@pytest.mark.parametrize(("num_slots", "most"), [(128, 22), (2, 16)])
def test_a_session_leaves_a_much_busier_or_dead_engine_and_stays_away(text, num_slots, most):
    subject, prompt = Router(num_slots), text(600)
    assert send(subject, prompt) == 0
    assert send(subject, prompt, {0: most, 1: 10}) == 0
    assert send(subject, prompt, {0: most + 1, 1: 10}) == 1
    assert send(subject, prompt) == 1
    assert send(subject, prompt, {0: 9, 2: 0, 5: 3}) == 2


def test_what_cannot_hit_a_cache_goes_by_load_alone(text):
    prompt, salted, scored, uncached = text(600), Router(128), Router(128), Router(128, False)
    assert {send(salted, prompt, cache_salt=salt) for salt in (None, "", "None", "a")} == {*IDLE}
    assert {send(scored, prompt, score_prompt=True) for _ in IDLE} == {*IDLE}
    assert {send(uncached, prompt) for _ in IDLE} == {*IDLE}


def test_it_forgets_the_least_recently_used(text, monkeypatch):
    monkeypatch.setattr(router, "_MAX_RUNS", 20)
    monkeypatch.setattr(router, "_MAX_PAGES", 200)
    subject, kept, lost = Router(128), text(2000), text(2000)
    assert send(subject, lost, {0: 0}) == 0
    for _ in range(30):
        assert send(subject, kept, {0: 1, 1: 0}) == 1
        send(subject, text(2000), {0: 0})
    assert (len(subject._runs), len(subject._pages)) == (20, 200)
    assert send(subject, lost, {0: 5, 1: 0}) == 1
