"""The host cache in the scheduler's simulation, where a transfer takes several steps."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.engine.scheduler.simulation import NAN_TOKEN, Simulation, continuation
from tests.engine.scheduler.test_scheduler import fresh, random_traffic
from tests.engine.scheduler.test_snapshots import branch, next_turn
from warpdecode.engine.plan import PAGE_SIZE
from warpdecode.engine.scheduler import snapshots
from warpdecode.protocol import Request

both_kinds = pytest.mark.parametrize("state_size", [0, 3], ids=["attention", "hybrid"])


@both_kinds
def test_random_traffic_keeps_every_reply_and_off_the_pages_in_flight(monkeypatch, state_size):
    for name, value in {"PROMPT_TAIL": 5, "DECODE_INTERVAL": 32, "KEPT_INTERVAL": 48}.items():
        monkeypatch.setattr(snapshots, name, value)
    sizes = {1: 40, 2: 9, 3: 100, 4: 2, 6: 20, 7: 9, 11: 60}
    runs = (random_traffic(seed, 0.2, 0.03, state_size, rows) for seed, rows in sizes.items())
    seen = sum(runs, Counter())
    assert all(seen[event] for event in ["abort in a transfer", "NaN", "preemption"]), seen
    assert all(seen[event] >= 50 for event in ["restored", "wait", "hit"]), seen


def hit_rate(state_size, num_pages, host_rows):
    """Twelve sessions of 2,560 tokens, or 1,920 pages, take turns two at a time."""
    sim = Simulation(num_pages, 2, 4096, state_size=state_size, host_rows=host_rows)
    sim.check_state = lambda: None  # It looks at every page.
    sessions = [fresh(str(i), 2560, max_tokens=2) for i in range(12)]
    sim.run(*sessions)
    num_cached = num_tokens = 0
    for turn in range(3):
        sessions = [next_turn(s, f"{s.id} {turn}", 20) for s in sessions]
        num_cached += sum(sim.run(*sessions))
        num_tokens += sum(len(s.prompt) for s in sessions)
        assert all(sim.tokens(s.id) == continuation(s) for s in sessions)
    return num_cached / num_tokens


@both_kinds
def test_sessions_of_twice_the_pool_keep_hitting(state_size):
    assert hit_rate(state_size, 960, host_rows=1440) > 0.95


@both_kinds
def test_a_host_cache_that_is_smaller_than_the_pool_adds_to_it(state_size):
    assert hit_rate(state_size, 1600, host_rows=800) > 0.95
    assert hit_rate(state_size, 1600, host_rows=0) < 0.5


def with_an_evicted_history(state_size):
    sim = Simulation(100, 8, 2048, state_size=state_size, host_rows=300)
    sim.run(history := fresh("history", 40 * PAGE_SIZE + 1))
    sim.run(fresh("evicts it", 95 * PAGE_SIZE))
    return sim, history, 38 * PAGE_SIZE if state_size else 40 * PAGE_SIZE


@both_kinds
def test_others_decode_and_start_during_a_restore_which_its_choices_share(state_size):
    sim, history, num_cached = with_an_evicted_history(state_size)
    sim.scheduler.add(fresh("stream", 10, max_tokens=100))
    for _ in range(10):
        sim.step()
    sim.transfer_steps, sim.num_waits = 20, 0
    for name in "ab":
        sim.scheduler.add(replace(history, id=name))
    assert [sim.step() for _ in range(18)] == [{"stream": 1}] * 18
    sim.scheduler.add(fresh("short", 5))
    assert sim.step() == {"stream": 1, "short": 5} and not sim.num_waits
    sim.run()
    assert [sim.deltas[name][0].num_cached_tokens for name in "ab"] == [num_cached] * 2
    assert sim.cache.num_restored == num_cached // PAGE_SIZE + state_size


@both_kinds
def test_only_the_same_salt_finds_a_history_in_host_memory(state_size):
    sim, history, num_cached = with_an_evicted_history(state_size)
    assert sim.run(replace(history, id="other", cache_salt="other")) == [0]
    assert sim.run(replace(history, id="same")) == [num_cached]


@both_kinds
def test_a_nan_leaves_nothing_in_host_memory(state_size):
    sim = Simulation(20, max_step_tokens=512, state_size=state_size, host_rows=100)
    sim.run(Request("sick", [*fresh("a", 200).prompt, NAN_TOKEN], 1))
    sim.run(fresh("takes every page", (20 - state_size) * PAGE_SIZE - 1, max_tokens=0))
    assert not sim.cache.host.row_of


def test_the_snapshots_of_short_requests_do_not_push_a_history_out_of_host_memory():
    sim = Simulation(60, max_step_tokens=1024, state_size=10, host_rows=200)
    sim.run(history := fresh("history", 640))
    for i in range(40):
        sim.run(fresh(str(i), 50))
    assert sim.run(replace(history, id="again")) == [608] and sim.cache.num_restored


def test_snapshots_in_the_middle_of_histories_leave_host_memory_before_pages(monkeypatch):
    monkeypatch.setattr(snapshots, "KEPT_INTERVAL", 64)
    sim = Simulation(80, max_step_tokens=128, state_size=8, host_rows=200)
    sessions = [fresh(name, 640) for name in "abcd"]
    assert [sim.run(session) for session in sessions] == [[0]] * 4
    assert sim.run(replace(sessions[0], id="again")) == [608]


def test_the_reserve_takes_no_snapshot_before_it_can_be_stored():
    sim = Simulation(70, max_step_tokens=1024, state_size=8, host_rows=200)
    sim.run(history := fresh("history", 640, branch_points=(320,)))
    assert sim.run(branch(history, "branch", 330), replace(history, id="again")) == [320, 608]


def test_short_requests_never_starve_one_that_needs_a_restore():
    sim, history, _ = with_an_evicted_history(0)
    sim.scheduler.add(next_turn(history, "long", 58 * PAGE_SIZE))
    for step in range(20):
        sim.scheduler.add(fresh(str(step), 40, max_tokens=9))
        sim.step()
    assert sim.has_ended("long")


def test_rejected_drafts_evict_nothing():
    sim, history = Simulation(12, max_step_tokens=256), fresh("history", 10 * PAGE_SIZE + 1)
    sim.run(history)
    sim.scheduler.add(fresh("guesses", 5, max_tokens=9))
    sim.step()
    assert sim.step(lambda seq: (50,) * 63) == {"guesses": 2 * PAGE_SIZE - 5}
    assert sim.run(replace(history, id="again")) == [10 * PAGE_SIZE]


def test_a_full_pool_keeps_pages_empty_for_drafts():
    sim = Simulation(640, max_step_tokens=8192)
    sim.run(fresh("a", 400 * PAGE_SIZE))
    sim.run(fresh("b", 400 * PAGE_SIZE))
    sim.scheduler.add(request := fresh("guesses", 5, max_tokens=400))
    sim.step()
    reply = continuation(request)
    for _ in range(6):
        assert sim.step(lambda seq: tuple(reply[seq.num_sampled :][:63])) == {"guesses": 64}
