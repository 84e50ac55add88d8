"""Runs the HTTP server beside the engine process, until a signal or a failure ends both."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from starlette.types import ASGIApp

from warpdecode.cli.access import address_family
from warpdecode.engine.process.client import EngineProcess
from warpdecode.engine.process.placement import place_engines
from warpdecode.engine.process.replicas import Replicas
from warpdecode.options import EngineOptions, ServerOptions
from warpdecode.protocol import StartupError
from warpdecode.server.allocator import limit_kept_memory
from warpdecode.server.app import create_app
from warpdecode.server.http.auth import KeyGuard, OriginGuard, with_cors
from warpdecode.server.http.drain import DrainingServer
from warpdecode.server.http.metrics import Metrics
from warpdecode.server.http.monitor import Monitor
from warpdecode.server.http.uploads import Connection

logger = logging.getLogger(__name__)
# Longer than clients keep an idle connection, so that none is closed just as it is reused.
_KEEP_ALIVE_S = 120

Engines = EngineProcess | Replicas


async def run_server(
    options: ServerOptions, engine_options: EngineOptions, fetch: Callable[[], object] | None
) -> str | None:
    """Return why the engine failed, or None after a signal."""
    _allow_more_connections()
    limit_kept_memory()
    each, environments = place_engines(engine_options, options.data_parallel_size)
    engine = Replicas(each, environments, fetch) if environments else EngineProcess(each, fetch)
    with _listen(options.host, options.port) as listener:
        config = uvicorn.Config(
            build_app(options, engine),
            http=Connection,
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=options.shutdown_timeout,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        server = DrainingServer(config)
        gc.freeze()  # A full collection over the libraries' objects would stall every stream.
        for number in (signal.SIGINT, signal.SIGTERM):  # Uvicorn raises them again after draining.
            signal.signal(number, server.handle_exit)
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        logger.info("Listening at %s, with 503 until the model is loaded.", url)
        with engine:
            announcer = asyncio.create_task(_announce_ready(engine, options, url))
            watcher = asyncio.create_task(_stop_on_failure(engine, server))
            await server.serve([listener])
            announcer.cancel()
            watcher.cancel()
            return engine.failure


def build_app(options: ServerOptions, engine: Engines) -> ASGIApp:
    """The API with its metrics, inside its guard and CORS, inside the request log."""
    metrics = Metrics(options.served_model_name, lambda: engine.stats)
    for series in (engine.up, engine.sent) if isinstance(engine, Replicas) else ():
        metrics.registry.register(series)
    monitor = Monitor(engine, metrics, options)
    app = create_app(options, monitor, monitor.preparing)
    app.add_api_route("/metrics", metrics.scrape)
    if options.api_keys:  # CORS goes outside: a preflight has no key, and a page must see its 401.
        return monitor.watch(with_cors(KeyGuard(app, options.api_keys), options.allowed_origins))
    return monitor.watch(OriginGuard(with_cors(app, options.allowed_origins), options))


def _allow_more_connections() -> None:
    """With the usual 1,024 open files, connections would fail before the queue is full."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # Some systems refuse the maximum that they report.
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(host: str, port: int) -> socket.socket:
    """Bind before the model loads, so that a port in use is found at once."""
    try:
        listener = socket.create_server((host, port), family=address_family(host))
    except OSError as error:
        raise StartupError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener


async def _announce_ready(engine: Engines, options: ServerOptions, url: str) -> None:
    await engine.ready.wait()
    info = engine.info
    assert info is not None
    logger.info("Device: %s. Kernels: %s.", info.device, info.kernel_path)
    logger.info(
        "Context: %d tokens. KV cache: %d tokens.", info.max_model_len, info.kv_capacity_tokens
    )
    logger.info("Ready: serving %s at %s/v1", options.served_model_name, url)


async def _stop_on_failure(engine: Engines, server: uvicorn.Server) -> None:
    """A supervisor restarts a process that exits, but not one that answers 503 for ever."""
    await engine.failed.wait()
    server.should_exit = True
