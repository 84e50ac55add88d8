"""The benchmark of the draft head's cycle, on a tiny model. No test looks at a real time."""

from benchmarks import mtp
from benchmarks.table import ours
from support.checkpoints import HYBRIDS, write_tiny
from support.driving import cpu_engine, random_tokens


def test_a_forced_cycle_accepts_the_published_counts_from_a_random_head(tmp_path):
    engine = cpu_engine(write_tiny(tmp_path, HYBRIDS[0], draft_head="random"))
    with mtp.forced(engine):
        assert mtp.time_cycle(engine, [random_tokens(20)], num_cycles=2) > 0
        ours.start_decoding(engine, [random_tokens(21)], 40)
        engine.step()
        counts = [len(delta.token_ids) - 1 for _ in mtp.ACCEPTED for delta in engine.step()]
    assert sorted(counts) == sorted(mtp.ACCEPTED)
