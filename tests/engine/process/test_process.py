"""The real engine process, with a fault put into its forward pass."""

import asyncio
import ctypes
import time

import psutil
import pytest

from warpdecode.engine.process import client
from warpdecode.engine.process.client import EngineProcess
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request

STALL_TIMEOUT_S = 1.0
HEALTHY, SLOW, HANGS, RAISES = range(4)


def install_faults():
    """Runs in the child, in place of a download. A prompt's first token chooses the fault."""
    from warpdecode.engine.runner.runner import Runner

    launch = Runner.launch

    def faulty_launch(runner, plan):
        faults = {chunk.ids[0] for chunk in plan.chunks if chunk.ids}
        deadline = time.monotonic() + 2 * STALL_TIMEOUT_S
        while SLOW in faults and time.monotonic() < deadline:
            pass
        if HANGS in faults:
            time.sleep(600)
        if RAISES in faults:
            raise RuntimeError("an illegal memory access")
        return launch(runner, plan)

    Runner.launch = faulty_launch
    time.sleep(1.5 * STALL_TIMEOUT_S)


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(client, "STALL_TIMEOUT_S", STALL_TIMEOUT_S)


def with_engine(folder, scenario):
    async def main():
        options = EngineOptions(folder, device="cpu")
        with EngineProcess(options, install_faults) as engine:
            child = psutil.Process(engine._children[0].pid)
            async with asyncio.timeout(120):
                await engine.ready.wait()
                await scenario(engine)
        assert not child.is_running()

    asyncio.run(main())


def start(engine, fault, max_tokens=1):
    """Return a future of the request's last delta."""
    last = asyncio.Future()
    request = Request(str(fault), [fault], max_tokens)
    engine.submit(request, lambda delta: delta.is_final and last.set_result(delta))
    return last


def test_a_hang_is_a_stall_but_loading_idling_and_a_slow_step_are_not(qwen, monkeypatch):
    """Even a process that hangs uses a little CPU, which must not buy it the CPU's patience."""
    used = client._cpu_seconds
    monkeypatch.setattr(client, "_cpu_seconds", lambda r: used(r) + time.monotonic() / 300)
    monkeypatch.setattr(client, "_CPU_PATIENCE", 10**6)

    async def scenario(engine):
        assert (await start(engine, SLOW)).finish_reason == "length"
        await asyncio.sleep(1.5 * STALL_TIMEOUT_S)
        assert engine.failure is None
        beside = start(engine, HEALTHY, max_tokens=500)
        assert "stalled" in (await start(engine, HANGS)).error
        assert "stalled" in (await beside).error and engine.failed.is_set()

    with_engine(qwen, scenario)


def test_a_forward_pass_that_raises_fails_open_and_new_requests(qwen, monkeypatch):
    monkeypatch.setattr(client, "_READ_BYTES", 3)  # Every message comes in pieces, its length too.

    async def scenario(engine):
        assert (await start(engine, HEALTHY)).finish_reason == "length"
        ends = [start(engine, HEALTHY, max_tokens=500), start(engine, RAISES)]
        await engine.failed.wait()
        for end in [*ends, start(engine, HEALTHY)]:
            assert "illegal memory access" in (await end).error

    with_engine(qwen, scenario)


class HangingSum:
    """Unpickling it, as a rank starts, makes the rank's first all-reduce hang with the GIL held."""

    def __reduce__(self):
        return hang_in_the_first_sum, ()


def hang_in_the_first_sum():
    import torch.distributed as dist

    from warpdecode.engine.process import group

    group.MEETING_TIMEOUT_S = 3
    dist.all_reduce = lambda _: ctypes.PyDLL(None).sleep(600)


def test_ranks_that_hang_as_they_meet_end_start_up_with_advice(qwen):
    async def main():
        options = EngineOptions(qwen, device="cpu", tensor_parallel_size=2)
        with EngineProcess(options, HangingSum()) as engine:
            await asyncio.wait_for(engine.failed.wait(), 100)
            return engine.failure

    failure = asyncio.run(main())
    assert "hung" in failure and "NCCL_DEBUG=INFO" in failure and "NCCL_NVLS_ENABLE=0" in failure
