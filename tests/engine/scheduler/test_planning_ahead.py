"""Steps that are planned while the head's drafts are in flight, in the simulation."""

from collections import Counter
from dataclasses import replace

import pytest

from tests.engine.scheduler.simulation import Simulation, continuation
from tests.engine.scheduler.test_scheduler import random_traffic
from warpdecode.engine.scheduler import snapshots
from warpdecode.protocol import Request


@pytest.mark.parametrize("host_rows", [0, 24])
def test_random_traffic_keeps_every_invariant_and_every_reply(monkeypatch, host_rows):
    monkeypatch.setattr(snapshots, "DECODE_INTERVAL", 32)
    monkeypatch.setattr(snapshots, "KEPT_INTERVAL", 64)
    options = {"state_size": 2, "host_rows": host_rows, "head_rate": 0.9}
    seen = sum((random_traffic(seed, 0.1, 0.02, **options) for seed in range(16)), Counter())
    events = ["abort among drafts", "preemption", "hit", "copied state", "paused in the queue"]
    assert all(seen[event] >= 5 for event in events), seen
    assert min(seen["ahead"], seen["accepted"], seen["rejected"]) >= 500, seen


def test_a_reply_with_no_drafts_takes_its_snapshots_and_never_waits(monkeypatch):
    monkeypatch.setattr(snapshots, "DECODE_INTERVAL", 32)
    sim, first = Simulation(40, state_size=2, head=lambda *_: ()), Request("a", [1, 2, 3], 70)
    for request in (first, replace(first, id="twin")):
        sim.scheduler.add(request)
    while sim.scheduler.sequences:
        assert sim.scheduler.can_plan_ahead()
        sim.step()
    sim.run(Request("next", first.prompt + continuation(first), 1))
    assert sim.deltas["next"][0].num_cached_tokens == 64
    assert sorted(snapshot.position for snapshot in sim.cache._snapshots.values()) == [32, 64]
