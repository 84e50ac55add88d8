"""Recurrent states and their snapshots in the scheduler's simulation."""

from collections import Counter
from dataclasses import replace

from tests.engine.scheduler.simulation import NAN_TOKEN, Simulation, continuation
from tests.engine.scheduler.test_scheduler import fresh, random_traffic
from warpdecode.engine.scheduler import snapshots
from warpdecode.protocol import Request


def positions(sim, superseded=False):
    cache = sim.cache
    keys = (key for key in cache._snapshots if (key in cache._superseded) == superseded)
    return sorted(cache._snapshots[key].position for key in keys)


def next_turn(request, name, num_new, **fields):
    prompt = request.prompt + continuation(request) + fresh(name, num_new).prompt
    return replace(request, id=name, prompt=prompt, **fields)


def branch(request, name, num_shared):
    return Request(name, request.prompt[:num_shared] + fresh(name, 9).prompt, 1)


def test_random_traffic_keeps_every_state_and_every_reply(monkeypatch):
    for name, value in {"PROMPT_TAIL": 5, "DECODE_INTERVAL": 32, "KEPT_INTERVAL": 48}.items():
        monkeypatch.setattr(snapshots, name, value)
    runs = (random_traffic(seed, 0.3, 0.03, state_size=1 + seed % 3) for seed in range(12))
    seen = sum(runs, Counter())
    rare = ["abort among drafts", "abort when preempted", "paused in the queue", "NaN", "sharing"]
    common = [
        "copied state",
        "saved state",
        "hit",
        "eviction",
        "preemption",
        "accepted",
        "rejected",
    ]
    assert all(seen[event] >= 5 for event in rare), seen
    assert all(seen[event] >= 50 for event in common), seen


def test_a_prompt_takes_its_snapshots_in_the_steps_that_it_needs_anyway():
    sim = Simulation(1200, max_step_tokens=7000, state_size=3)
    sim.scheduler.add(fresh("a", 17000, branch_points=(5, 1000, 16500)))
    assert [sim.step() for _ in range(4)] == [{"a": 7000}, {"a": 7000}, {"a": 3000}, {}]
    assert positions(sim) == [992, 8192, 16384, 16496, 16960]


def test_a_session_keeps_the_snapshots_that_it_may_return_to():
    sim = Simulation(200, max_step_tokens=512, state_size=3)
    first = fresh("first", 200, max_tokens=320, branch_points=(100,))
    sim.run(first)
    assert (positions(sim), positions(sim, superseded=True)) == ([96, 160, 512], [256])
    assert sim.run(next_turn(first, "second", 100, max_tokens=1)) == [512]
    assert (positions(sim), positions(sim, superseded=True)) == ([96, 512, 576], [160, 256])


def test_an_observed_branch_outlives_later_turns():
    sim, first = Simulation(200, max_step_tokens=512, state_size=3), fresh("first", 600)
    sim.run(first)
    assert sim.run(branch(first, "second", 300)) == [0]
    sim.run(next_turn(first, "later", 100))
    assert 288 in positions(sim) and sim.run(branch(first, "third", 300)) == [288]


def test_superseded_snapshots_go_first_then_idle_pages_and_last_those_of_busy_pages():
    sim = Simulation(44, num_slots=2, max_step_tokens=512, state_size=4)
    sim.run(first := fresh("first", 100, branch_points=(20,)))
    sim.run(second := next_turn(first, "second", 60, branch_points=()))
    assert (positions(sim), positions(sim, superseded=True)) == ([64, 128], [16])
    sim.scheduler.add(fresh("grows", 17 * 16, max_tokens=360))
    history = []
    while sim.scheduler.sequences:
        sim.step()
        if (now := (positions(sim, superseded=True), positions(sim))) not in history:
            history.append(now)
    assert history[:3] == [([], [64, 128, 240]), ([], [64, 240]), ([], [240])]
    assert history[-1] == ([], []) and not sim.scheduler.num_preemptions
    assert sim.run(replace(second, id="again")) == [0]


def test_sessions_whose_pages_fit_do_not_lose_them_to_each_others_spare_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "KEPT_INTERVAL", 64)
    sim = Simulation(220, max_step_tokens=128, state_size=8)
    sessions = [fresh(name, 640) for name in "abc"]
    assert [sim.run(session) for session in sessions] == [[0]] * 3
    assert min(sim.run(next_turn(s, f"{s.id} next", 50)) for s in sessions) == [608]


def test_short_requests_do_not_push_a_session_out_until_it_is_long_unused(monkeypatch):
    monkeypatch.setattr(snapshots, "RECENT_REQUESTS", 20)
    sim, session = Simulation(160, max_step_tokens=512, state_size=10), fresh("session", 400)
    sim.run(session)
    for num_requests, num_cached in ((18, 368), (30, 0)):
        for i in range(num_requests):
            sim.run(short := fresh(f"{num_requests} {i}", 50))
        assert sim.run(replace(short, id=f"{num_requests} short again")) == [16]
        assert sim.run(replace(session, id=f"{num_requests} again")) == [num_cached]


def test_the_pages_of_short_requests_do_not_outlast_newer_snapshots():
    sim = Simulation(160, max_step_tokens=512, state_size=10)
    requests = [fresh(str(i), 100) for i in range(40)]
    for request in requests:
        sim.run(request)
    assert [sim.run(replace(r, id=f"{r.id} again")) for r in requests[-6:]] == [[64]] * 6


def test_a_new_snapshot_ranks_only_those_along_its_own_tokens():
    sim = Simulation(200, max_step_tokens=512, state_size=1)
    sim.run(*(fresh(str(i), 50) for i in range(20)))
    sim.cache._snapshots.items = sim.cache._snapshots.values = None
    sim.check_state = lambda: None  # It looks at every snapshot.
    sim.run(fresh("a", 250, max_tokens=10))
    assert positions(sim)[20:] == [208, 256]


def test_a_snapshot_that_no_logits_vouch_for_is_not_used():
    sim, first = Simulation(200, max_step_tokens=512, state_size=2), fresh("first", 600)
    sim.run(first)  # It vouches for the pages under the next prompt's snapshot.
    sim.scheduler.add(Request("sick", [*first.prompt[:300], NAN_TOKEN], 1))
    sim.step()
    assert sim.run(healthy := branch(first, "healthy", 300)) == [0]
    assert sim.tokens("healthy") == continuation(healthy)


def test_a_preempted_sequence_resumes_from_its_last_snapshot():
    sim = Simulation(60, max_step_tokens=512, state_size=2)
    sim.scheduler.add(fresh("a", 250, max_tokens=30))
    for _ in range(12):
        sim.step()
    sim.pause(lambda chunks: chunks[0])
    assert sim.step() == {}
    sim.resume()
    assert sim.step() == {"a": 250 + 11 - 256}


def test_with_no_prefix_cache_there_are_no_snapshots_and_drafts_are_not_cut():
    for caches_prefixes, num_rows in ((True, 6), (False, 21)):
        sim = Simulation(60, 4, 512, caches_prefixes, state_size=2)
        sim.scheduler.add(fresh("a", 250, max_tokens=30))
        sim.step()
        assert sim.step(lambda seq: (1,) * 20) == {"a": num_rows}
        assert bool(positions(sim)) == caches_prefixes
