"""Histories that come back from host memory, in the real engine on the CPU."""

import threading
import weakref
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from support.checkpoints import HYBRIDS, QWEN4, write_tiny
from support.driving import cpu_engine, drain, random_tokens, run, tokens_of
from support.harness import wait_until
from tests.engine.test_engine import assert_idle
from warpdecode.engine.plan import Transfer
from warpdecode.engine.runner import transfers
from warpdecode.engine.startup import host_memory, memory
from warpdecode.model import load
from warpdecode.model.parallel import Rank
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling, StartupError

NOISE = Sampling(1e6, seed=1)  # It alone decides each token, so rounding in the logits cannot.


def small_pool(family):
    """It holds one history beside a stream, and not three."""
    return {"max_total_tokens": 256 if family == "qwen3_moe" else 480, "host_cache_gib": 0.01}


def reply_of(deltas):
    scores = [entry.chosen for delta in deltas for entry in delta.logprobs]
    return deltas[0].num_cached_tokens, tokens_of(deltas), scores


def assert_replies_come_back(engine, length=149, num_sessions=3, stream_length=4, tolerance=1e-4):
    """Ask for each history beside a stream and alone: before it has left the device, and after.

    Steps that are shared round otherwise, by up to `tolerance` of the scores' spread.
    """

    def ask(history):
        stream = Request("stream", [1, 2], stream_length, NOISE, num_logprobs=0)
        num_restored = engine.scheduler.stats.num_restored_pages
        *shared, alone = map(reply_of, [*run(engine, stream, history), *run(engine, history)])
        return shared, alone, engine.scheduler.stats.num_restored_pages - num_restored

    prompts = (random_tokens(length, seed) for seed in range(num_sessions))
    histories = [Request("history", prompt, 3, NOISE, num_logprobs=0) for prompt in prompts]
    stayed = [run(engine, history) and ask(history) for history in histories]
    spread = torch.tensor([alone[2] for _, alone, _ in stayed]).std()
    for history, (shared, alone, num_restored) in zip(histories, stayed, strict=True):
        shared_again, alone_again, num_restored_again = ask(history)
        assert num_restored < length // 32 < num_restored_again
        assert alone_again == alone and alone[0] >= length - 48
        for (*actual, scores), (*expected, wanted) in zip(shared_again, shared, strict=True):
            scores, wanted = torch.tensor([scores, wanted])
            assert actual == expected
            assert (scores - wanted).abs().median() < tolerance * spread
    assert_idle(engine)


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [("qwen3_moe", "auto"), ("qwen3_moe", "fp8"), (HYBRIDS[0], "auto"), (QWEN4[0], "fp8")],
)
def test_replies_from_host_memory_equal_those_that_never_left(tmp_path, family, kv_cache_dtype):
    engine = cpu_engine(
        write_tiny(tmp_path, family), kv_cache_dtype=kv_cache_dtype, **small_pool(family)
    )
    engine.runner.cache.view(torch.uint8).fill_(255)  # NaN in every type.
    assert_replies_come_back(engine)


def test_a_stream_goes_on_during_a_slow_restore_whose_abort_harms_no_later_turn(qwen, monkeypatch):
    engine, may_copy = cpu_engine(qwen, **small_pool("qwen3_moe")), threading.Event()
    history = Request("history", random_tokens(100), 3, NOISE, num_logprobs=0)
    run(engine, history)
    expected = reply_of(*run(engine, history))
    run(engine, Request("evicts it", random_tokens(250), 1))
    engine.add(Request("stream", [1], 14))
    deltas = [delta for _ in range(3) for delta in engine.step()]
    engine.runner.transfers.has_ended(None)
    copy = transfers.Transfers._run
    monkeypatch.setattr(transfers.Transfers, "_run", lambda *a: may_copy.wait(20) and copy(*a))
    engine.add(history)
    deltas += [delta for _ in range(20) for delta in engine.step()]
    assert {delta.id for delta in deltas} == {"stream"} and deltas[-1].is_final
    engine.abort(history.id)
    engine.add(replace(history, id="retry"))
    may_copy.set()
    assert reply_of(drain(engine)["retry"]) == expected


def test_scattered_rows_move_through_several_pieces(monkeypatch):
    cache = torch.randn(2, 4, 20 * 16, 8)
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 3 * cache.nbytes // 20)
    mover, pages = transfers.Transfers(cache, num_rows=11), cache.unflatten(2, (20, 16))
    stores, expected = {4: 7, 0: 3, 1: 19, 2: 1, 3: 2, 10: 5, 8: 6}, pages.clone()
    mover.start(Transfer(stores, {}, is_awaited=False))
    mover.start(Transfer({}, {row: row + 1 for row in stores}, is_awaited=True))
    expected[:, :, [row + 1 for row in stores]] = expected[:, :, list(stores.values())]
    assert torch.equal(pages, expected)


def test_the_copying_threads_keep_no_cache_alive():
    mover = transfers.Transfers(torch.randn(2, 4, 16, 8), num_rows=1)
    mover.start(Transfer({0: 0}, {}, is_awaited=True))
    alive, mover = weakref.ref(mover), None
    wait_until(lambda: alive() is None, 5)


@pytest.mark.parametrize(
    ("device", "pool_gib", "options", "expected_gib"),
    [
        ("cuda", 40, {}, 30),
        ("cuda", 2, {}, 6),
        ("cuda", 40, {"num_engines": 4}, 7.5),
        ("cuda", 40, {"num_engines": 4, "host_cache_gib": 10}, 1.25),
        ("cuda", 2, {"num_engines": 4}, 6),
        ("cuda", 40, {"host_cache_gib": 100}, 50),
        ("cuda", 40, {"host_cache_gib": 0}, 0),
        ("cuda", 40, {"enable_prefix_caching": False}, 0),
        ("cpu", 2, {}, 0),
        ("cpu", 2, {"host_cache_gib": 3}, 1.5),
    ],
)
def test_two_ranks_share_the_containers_limit(
    monkeypatch, tmp_path, device, pool_gib, options, expected_gib
):
    (tmp_path / "memory.max").write_text(f"{120 << 30}\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "psutil", psutil := Mock())
    psutil.virtual_memory().available, psutil.Process().memory_info().rss = 1 << 40, 0
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    monkeypatch.setattr(Rank, "minimum", lambda rank, value, device: value)
    options = EngineOptions(tmp_path, **options)
    budget = memory.MemoryBudget(torch.device(device), options, Rank(0, 2))
    assert budget.host_cache(1 << 20, pool_gib << 10).num_rows == expected_gib * 1024


@pytest.mark.parametrize(
    ("line", "limit", "stat"),
    [
        ("0::/", "memory.max", "anon {0}\nanon_thp {0}\nfile {0}\nshmem {0}\n"),
        ("0::/job/step", "job/memory.max", "anon {0}\nshmem {0}\n"),
        (
            "5:cpu:/\n4:memory:/job\n0::/",
            "memory/job/memory.limit_in_bytes",
            "rss {0}\nshmem {0}\ntotal_cache {0}\ntotal_rss {0}\ntotal_shmem {0}\n",
        ),
    ],
    ids=["container", "group above", "version 1"],
)
def test_a_limit_is_shared_with_the_groups_other_processes(
    monkeypatch, tmp_path, line, limit, stat
):
    (limit := tmp_path / limit).parent.mkdir(parents=True, exist_ok=True)
    limit.write_text(f"{(200 << 30) + 1000}\n")
    limit.with_name("memory.stat").write_text(stat.format(100 << 30))
    (own := tmp_path / "own").write_text(f"{line}\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_OWN_CGROUPS", own)
    assert host_memory.host_available(2) == 500


def test_replicas_stop_growing_before_the_host_runs_out(monkeypatch, tmp_path):
    def available(num_ranks):
        return (64 << 30) - sum(len(replica.row_of) << 24 for replica in replicas)

    replicas = []
    monkeypatch.setattr(memory, "host_available", available)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    budget = memory.MemoryBudget(torch.device("cuda"), EngineOptions(tmp_path), Rank())
    replicas = [budget.host_cache(1 << 24, 4096) for _ in range(4)]
    for page in range(2048):
        for replica in replicas:
            replica.store(page, page)
    assert available(1) == 16 << 30 and all(2047 in replica.row_of for replica in replicas)


def test_the_engines_parts_together_must_fit_the_containers_limit(monkeypatch, tmp_path):
    (tmp_path / "memory.max").write_text(str(101 << 30))
    (tmp_path / "memory.stat").write_text(f"anon {100 << 30}")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    options = EngineOptions(tmp_path, host_cache_gib=1.5, num_engines=2)
    with pytest.raises(StartupError, match=r"--host-cache-gib 1\.5 does not fit the 1\.0 GiB"):
        memory.MemoryBudget(torch.device("cpu"), options, Rank()).require_host_cache()


@pytest.mark.parametrize("size", [1e6, -1, float("inf"), float("nan")])
def test_a_size_that_does_not_fit_stops_start_up_at_once(qwen, size, monkeypatch):
    monkeypatch.setattr(load.Loader, "load_weights", Mock(side_effect=AssertionError))
    with pytest.raises(StartupError, match=r"--host-cache-gib .* does not fit the .* GiB"):
        cpu_engine(qwen, host_cache_gib=size)
