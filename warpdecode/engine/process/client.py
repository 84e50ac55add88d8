"""Runs the engine in a child process for each rank, and is the server's `EngineClient` for it.

In a thread, the engine would wait up to 5 ms for the GIL after every step.
"""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import signal
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self

import psutil

from warpdecode.engine.process.pipes import MEETING_TIMEOUT_S, connect_ranks
from warpdecode.engine.process.worker import Report, run_worker
from warpdecode.options import EngineOptions
from warpdecode.protocol import EngineInfo, EngineStats, Request, TokenDelta

STALL_TIMEOUT_S = 120.0  # A GPU's longest step takes seconds.
_READ_BYTES = 2**18  # All that a pipe holds.
_CHECKS_PER_TIMEOUT = 10
_CPU_PATIENCE = 30  # A CPU's step may take minutes, so a busy one gets this many timeouts.
_BUSY_LOAD = 0.02  # Of a core. The threads of a rank that only waits use a few thousandths.


class EngineProcess:
    """Enter it on the event loop to start the engine. Leaving it ends the engine."""

    def __init__(self, options: EngineOptions, fetch: Callable[[], object] | None = None) -> None:
        self.info: EngineInfo | None = None
        self.failure: str | None = None
        self.stats = EngineStats()
        self.ready, self.failed = asyncio.Event(), asyncio.Event()
        self._options, self._fetch = options, fetch
        self._children: list[BaseProcess] = []  # These two are indexed by rank.
        self._pipes: list[Connection] = []
        # In order, and a long prompt never blocks the loop. `_receive` reports a broken pipe.
        self._sender = ThreadPoolExecutor(1)
        self.open: dict[str, Callable[[TokenDelta], None]] = {}
        self._owes_report = False  # A report stays due even if every request is aborted.
        self._num_silent_checks = 0.0

    def __enter__(self) -> Self:
        context, self._loop = multiprocessing.get_context("spawn"), asyncio.get_running_loop()
        try:
            for peers in connect_ranks(self._options.tensor_parallel_size):
                pipe, child_pipe = context.Pipe()
                args = (child_pipe, self._options, self._fetch, peers)
                _start_with_signals_blocked(child := context.Process(target=run_worker, args=args))
                self._children.append(child)
                child_pipe.close()
                peers.close()
                self._pipes.append(pipe)
                self._loop.add_reader(pipe, self._receive, peers.rank, bytearray())
        except OSError as error:
            self._fail(f"The engine's process cannot be started: {error}.")
        self._watchdog = asyncio.create_task(self._fail_on_stall())
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self.join()

    def kill(self) -> None:
        self._watchdog.cancel()
        for child, pipe in zip(self._children, self._pipes, strict=True):
            self._loop.remove_reader(pipe)
            child.kill()  # It has nothing to save. Whoever gave `fetch` cleans up after it.

    def join(self) -> None:
        for child in self._children:
            child.join()
        self._sender.shutdown(cancel_futures=True)

    def submit(self, request: Request, deliver: Callable[[TokenDelta], None]) -> None:
        if self.failure:
            deliver(TokenDelta(request.id, [], error=self.failure))
            return
        self.open[request.id] = deliver
        self._owes_report = True
        self._sender.submit(self._pipes[0].send, request)

    def abort(self, request_id: str) -> None:
        if self.open.pop(request_id, None):
            self._sender.submit(self._pipes[0].send, request_id)

    async def _fail_on_stall(self) -> None:
        """Counts checks and not seconds, so that a suspended machine is not taken for a stall."""
        await self.ready.wait()
        # Waiting for a GPU that hangs keeps a core busy too, so there it is no sign of progress.
        is_on_cpu = self.info is not None and self.info.device == "CPU"
        with contextlib.suppress(psutil.NoSuchProcess):  # `_receive` reports a dead engine.
            ranks = [psutil.Process(child.pid) for child in self._children]
            period_s = STALL_TIMEOUT_S / _CHECKS_PER_TIMEOUT
            while self._num_silent_checks < _CHECKS_PER_TIMEOUT:
                before_s = _cpu_seconds(ranks)
                await asyncio.sleep(period_s)
                is_computing = is_on_cpu and _cpu_seconds(ranks) - before_s > _BUSY_LOAD * period_s
                if self._owes_report:
                    self._num_silent_checks += 1 / _CPU_PATIENCE if is_computing else 1
            self._fail("The engine stalled: it has work, but has stopped finishing steps.")

    def _receive(self, rank: int, unread: bytearray) -> None:
        """Take what has come. `recv` would block the loop, and a thread costs more at each step."""
        child, pipe, data = self._children[rank], self._pipes[rank], b""
        with contextlib.suppress(OSError):
            data = os.read(pipe.fileno(), _READ_BYTES)
        unread += data
        # `Connection.send` puts four bytes of length before each pickle.
        while len(unread) >= (end := 4 + int.from_bytes(unread[:4])):
            message, unread[:end] = unread[4:end], b""
            self._handle(pickle.loads(message))
        if not data:
            self.ready.clear()  # Now, as a process can take seconds more to exit.
            self._loop.remove_reader(pipe)
            exited = self._loop.run_in_executor(None, child.join)
            who = f"Rank {rank} of the engine" if rank else "The engine"
            exited.add_done_callback(lambda _: self._fail(f"{who} {_describe_exit(child)}"))

    def _handle(self, message: EngineInfo | str | Report) -> None:
        if isinstance(message, EngineInfo):
            self.info = message
            self.ready.set()
        elif isinstance(message, str):
            self._fail(message)
        else:
            stats, deltas = message
            self.stats = EngineStats(*stats)
            for fields in deltas:
                self._deliver(TokenDelta(*fields))
            self._owes_report, self._num_silent_checks = bool(self.open), 0

    def _deliver(self, delta: TokenDelta) -> None:
        deliver = self.open.pop(delta.id, None) if delta.is_final else self.open.get(delta.id)
        if deliver:
            deliver(delta)

    def _fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        for request_id in list(self.open):
            self._deliver(TokenDelta(request_id, [], error=self.failure))
        self.failed.set()


def _start_with_signals_blocked(child: BaseProcess) -> None:
    """Ctrl-C and supervisors signal the whole group, but the engine must outlast the draining.

    A child inherits blocked signals, so this holds even while its interpreter starts.
    """
    resource_tracker.ensure_running()  # Starting it unblocks them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        child.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _cpu_seconds(ranks: list[psutil.Process]) -> float:
    """The mean, so that many waiting ranks do not add up to a busy one."""
    return statistics.fmean(sum(rank.cpu_times()[:2]) for rank in ranks)


def _describe_exit(child: BaseProcess) -> str:
    if (exit_code := child.exitcode or 0) == -signal.SIGKILL:
        return "was killed (SIGKILL). The machine may have run out of memory."
    if exit_code == -signal.SIGALRM:
        return (
            f"hung for {MEETING_TIMEOUT_S} s as the ranks met. NCCL_DEBUG=INFO shows where. "
            "Try NCCL_NVLS_ENABLE=0, or --disable-custom-all-reduce."
        )
    if exit_code < 0:
        return f"died of a signal: {signal.strsignal(-exit_code)}."
    return f"exited with status {exit_code}."
