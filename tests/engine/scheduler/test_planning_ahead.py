"""Steps that are planned while the head's drafts are in flight, in the simulation."""

from collections import Counter

import pytest

from tests.engine.scheduler.test_scheduler import random_traffic
from warpdecode.engine.scheduler import snapshots


@pytest.mark.parametrize("host_rows", [0, 24])
def test_random_traffic_keeps_every_invariant_and_every_reply(monkeypatch, host_rows):
    monkeypatch.setattr(snapshots, "DECODE_INTERVAL", 32)
    monkeypatch.setattr(snapshots, "KEPT_INTERVAL", 64)
    options = {"state_size": 2, "host_rows": host_rows, "head_rate": 0.9}
    seen = sum((random_traffic(seed, 0.1, 0.02, **options) for seed in range(16)), Counter())
    events = ["abort among drafts", "preemption", "hit", "copied state", "paused in the queue"]
    assert all(seen[event] >= 5 for event in events), seen
    assert min(seen["ahead"], seen["accepted"], seen["rejected"]) >= 500, seen
