"""Data parallelism: several engines that the server sees as one, each restarted when it dies."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from prometheus_client import Counter, Gauge

from warpdecode.engine.process.client import EngineProcess
from warpdecode.engine.process.placement import Environments
from warpdecode.engine.process.router import Router
from warpdecode.options import EngineOptions
from warpdecode.protocol import EngineInfo, EngineStats, Request, TokenDelta

logger = logging.getLogger(__name__)
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 60.0
_STABLE_S = 600.0  # After an engine has lasted this long, the pauses start again from the first.
_LEVELS = ("slots", "running", "waiting", "used_pages", "cached_pages", "empty_pages", "host_pages")


class Replicas:
    """Used like an `EngineProcess`. It is ready once each engine has loaded or has failed to."""

    def __init__(
        self, options: EngineOptions, environments: Environments, fetch: Callable[[], object] | None
    ) -> None:
        self.failure: str | None = None
        self.ready, self.failed = asyncio.Event(), asyncio.Event()
        self._options, self._environments, self._fetch = options, environments, fetch
        self._router = Router(options.max_num_seqs, options.enable_prefix_caching)
        self._engines: dict[int, EngineProcess] = {}
        self._loading = set(range(len(environments)))
        self._past = EngineStats()  # The totals of dead engines, since a counter must not fall.
        self.up = Gauge("warpdecode:engine_up", "1 while it serves.", ["engine"], registry=None)
        self.sent = Counter("warpdecode:engine_sequences", "Sent to it.", ["engine"], registry=None)

    def __enter__(self) -> Self:
        self._tasks = [asyncio.create_task(self._keep_running(index)) for index in self._loading]
        return self

    def __exit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        for engine in self._engines.values():
            engine.kill()  # All at once, as each may take seconds to free its memory.

    @property
    def info(self) -> EngineInfo | None:
        infos = [engine.info for engine in self._serving().values() if engine.info]
        if not (infos and self.ready.is_set()):
            return None
        shortest = min(infos, key=lambda info: info.max_model_len)
        return replace(shortest, kv_capacity_tokens=sum(info.kv_capacity_tokens for info in infos))

    @property
    def stats(self) -> EngineStats:
        each = [self._past, *(engine.stats for engine in self._engines.values())]
        return EngineStats(*map(sum, zip(*each, strict=True)))

    def submit(self, request: Request, deliver: Callable[[TokenDelta], None]) -> None:
        """A request goes to one engine only, since it may be what kills that one."""
        if not (loads := {index: len(e.open) for index, e in self._serving().items()}):
            deliver(TokenDelta(request.id, [], error=self.failure or "No engine is left."))
            return
        index = self._router.choose(request, loads)
        self.sent.labels(index).inc()
        self._engines[index].submit(request, deliver)

    def abort(self, request_id: str) -> None:
        for engine in self._engines.values():
            engine.abort(request_id)

    def _serving(self) -> dict[int, EngineProcess]:
        return {n: e for n, e in self._engines.items() if e.ready.is_set() and not e.failure}

    async def _keep_running(self, index: int) -> None:
        self.up.labels(index).set(0)
        self.sent.labels(index)
        pause_s = _FIRST_PAUSE_S
        while not self.failure:
            stable_s = time.monotonic() + _STABLE_S
            await self._run(index)
            pause_s = _FIRST_PAUSE_S if time.monotonic() > stable_s else pause_s
            await asyncio.sleep(pause_s)
            logger.info("Restarting engine %d, after a pause of %g s.", index, pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _run(self, index: int) -> None:
        """From an engine's start until its processes have ended, and so have freed their GPUs."""
        os.environ.update(self._environments[index])  # For the children. Nothing here reads them.
        options = self._options
        if self.ready.is_set() and (gib := options.host_cache_gib):  # Only its part is still free.
            options = replace(options, host_cache_gib=gib / options.num_engines, num_engines=1)
        with EngineProcess(options, self._fetch) as engine:
            self._engines[index] = engine
            announcer = asyncio.create_task(self._announce(index, engine))
            await engine.failed.wait()
            announcer.cancel()
            logger.error("Engine %d is down. %s", index, engine.failure)
            del self._engines[index]
            totals = engine.stats._replace(**{f"num_{name}": 0 for name in _LEVELS})
            self._past = EngineStats(*map(sum, zip(self._past, totals, strict=True)))
            self._settle(index, engine.failure)
            engine.kill()
            await asyncio.to_thread(engine.join)

    async def _announce(self, index: int, engine: EngineProcess) -> None:
        await engine.ready.wait()
        logger.info("Engine %d is serving.", index)
        self._settle(index, None)

    def _settle(self, index: int, failure: str | None) -> None:
        """An engine has loaded or failed. Those that are restarting do not count as left."""
        self.up.labels(index).set(failure is None)
        self._loading.discard(index)
        if self._loading:
            return
        if self._serving():
            self.ready.set()
        elif failure:
            self.failure = self.failure or f"No engine is left. {failure}"
            self.failed.set()
