"""Starts, failures and restarts, with processes that load no model."""

import asyncio
import os
import time

import pytest

from warpdecode.engine.process import client, replicas
from warpdecode.engine.process.replicas import Replicas
from warpdecode.options import EngineOptions
from warpdecode.protocol import EngineInfo, EngineStats, Request, TokenDelta

HEALTHY, FATAL = range(2)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setenv("ROLE", "")
    monkeypatch.setattr(client, "run_worker", stand_in)
    monkeypatch.setattr(replicas, "_FIRST_PAUSE_S", 0.01)
    monkeypatch.setattr(replicas, "_LONGEST_PAUSE_S", 0.04)


def stand_in(pipe, options, fetch, _):
    """Its role is its context, or else the message with which it fails."""
    role = os.environ["ROLE"]
    with (options.model / "starts").open("a") as starts:
        print(role, options.host_cache_gib, options.num_engines, file=starts)
    if not role.isdecimal():
        return pipe.send(role)
    while fetch and role == "500" and not (options.model / "go").exists():
        time.sleep(0.01)
    pipe.send((tuple(EngineStats(num_slots=4, num_preemptions=1)), []))
    pipe.send(EngineInfo(int(role), 300, 1000, "CPU", "none"))
    while (request := pipe.recv()).prompt != [FATAL]:
        delta = TokenDelta(request.id, [int(role)], finish_reason="length")
        pipe.send((tuple(EngineStats(num_slots=4, num_preemptions=1)), [tuple(delta)]))


def run(folder, roles, scenario, fetch=None):
    async def main():
        options = EngineOptions(folder, host_cache_gib=8, num_engines=len(roles))
        with Replicas(options, [{"ROLE": role} for role in roles], fetch) as engines:
            async with asyncio.timeout(60):
                await scenario(engines)

    asyncio.run(main())
    return (folder / "starts").read_text().splitlines()


async def ask(engines, token):
    engines.submit(Request("a", [token], 1), (reply := asyncio.Future()).set_result)
    return await reply


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_all_engines_load_first_and_a_fatal_request_kills_one_which_comes_back(tmp_path):
    async def scenario(engines):
        await until(lambda: engines.stats.num_slots)
        assert engines.info is None  # Or the first engine to load would get every session.
        (tmp_path / "go").touch()
        await engines.ready.wait()
        assert (engines.info.max_model_len, engines.info.kv_capacity_tokens) == (500, 2000)
        assert "exited" in (await ask(engines, FATAL)).error
        assert (await ask(engines, HEALTHY)).token_ids == [500]
        assert (engines.stats.num_slots, engines.stats.num_preemptions) == (4, 2)
        await until(lambda: engines.info.kv_capacity_tokens == 2000)
        assert {(await ask(engines, HEALTHY)).token_ids[0] for _ in range(2)} == {500, 600}
        assert engines.failure is None

    *first, again = run(tmp_path, ["600", "500"], scenario, print)
    # The other engine may have filled its half of the host cache, so a restart asks for one half.
    assert (sorted(first), again) == (["500 8 2", "600 8 2"], "600 4.0 1")


def test_an_engine_that_cannot_start_is_tried_ever_less_often(tmp_path, caplog, monkeypatch):
    def refuse(_):
        raise OSError("no memory")

    def pauses_s():
        return [record.args[1] for record in caplog.records if "Restarting" in record.msg]

    async def scenario(engines):
        await asyncio.sleep(0)
        monkeypatch.setattr(client, "_start_with_signals_blocked", refuse)
        await engines.ready.wait()
        await until(lambda: len(pauses_s()) >= 4)
        assert pauses_s()[:4] == [0.01, 0.02, 0.04, 0.04]
        assert "0 is down. A bad card." in caplog.text and "started: no memory" in caplog.text
        assert (await ask(engines, HEALTHY)).token_ids == [500]
        assert (await ask(engines, FATAL)).error
        await engines.failed.wait()
        assert "No engine is left" in engines.failure
        assert (await ask(engines, HEALTHY)).error == engines.failure

    caplog.set_level("INFO", "warpdecode")
    run(tmp_path, ["A bad card.", "500"], scenario)


def test_a_bad_first_card_does_not_keep_the_others_from_downloading(tmp_path):
    async def scenario(engines):
        await until(lambda: engines.ready.is_set() or engines.failure)
        assert (await ask(engines, HEALTHY)).token_ids == [600]

    run(tmp_path, ["A bad card.", "600"], scenario, print)


def test_a_start_up_error_in_every_engine_is_the_end(tmp_path):
    async def scenario(engines):
        await engines.failed.wait()
        assert engines.failure.endswith("Too large.") and not engines.ready.is_set()

    run(tmp_path, ["Too large.", "Too large."], scenario)
