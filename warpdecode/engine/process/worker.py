"""The main function of each rank's process.

In: a `Request` to add, or an id to abort. Out: an `EngineInfo` once ready, and a `Report` after
each step, which also shows that the engine is alive. A string is a fatal error, and is all that
the ranks after the first ever send.
"""

import ctypes
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from warpdecode.engine.process.pipes import RankPipes
from warpdecode.logs import configure_logging
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, StartupError, TokenDelta

if TYPE_CHECKING:
    from warpdecode.engine.engine import Engine

logger = logging.getLogger(__name__)
_PR_SET_PDEATHSIG = 1

# An `EngineStats` and the step's `TokenDelta`s, as plain tuples because those pickle fastest.
Report = tuple[tuple[int, ...], list[tuple[Any, ...]]]


def run_worker(
    pipe: Connection, options: EngineOptions, fetch: Callable[[], object] | None, peers: RankPipes
) -> None:
    if sys.platform == "linux":  # `_receive` cannot end an engine that hangs holding the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    configure_logging(logging.WARNING if peers.rank else logging.INFO)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which our SIGKILL would leak.
    inbox: SimpleQueue[Request | str] = SimpleQueue()
    threading.Thread(target=_receive, args=(pipe, inbox), daemon=True).start()
    try:
        gc.disable()  # Collecting as torch's objects pile up would add a third to the import.
        from warpdecode.engine.startup.build import start_engine  # The server never imports torch.

        gc.freeze()
        gc.enable()
        engine = start_engine(options, fetch, peers)
        gc.freeze()  # A full collection over torch's objects would stall every stream.
        if peers.rank:
            engine.runner.follow(peers)
        pipe.send(_report(engine, []))
        pipe.send(engine.info)
        while True:
            pipe.send(_report(engine, _step(engine, inbox)))
    except StartupError as error:
        pipe.send(str(error))
    except (BrokenPipeError, EOFError):  # The server or a rank has gone, which is the real news.
        return
    except Exception as error:
        logger.exception("The engine failed.")
        pipe.send(f"The engine failed: {type(error).__name__}: {error}")


def _report(engine: "Engine", deltas: list[TokenDelta]) -> Report:
    return tuple(engine.scheduler.stats), [tuple(delta) for delta in deltas]


def _receive(pipe: Connection, inbox: SimpleQueue[Request | str]) -> None:
    """Keep the pipe drained. It closes when the server dies, even by SIGKILL, and then so do we."""
    try:
        while True:
            inbox.put(pipe.recv())
    finally:
        os._exit(1)


def _step(engine: "Engine", inbox: SimpleQueue[Request | str]) -> list[TokenDelta]:
    """Apply what has arrived, waiting only while idle, and run a step. Refusals come first."""
    refusals: list[TokenDelta] = []
    for _ in range(max(inbox.qsize(), 0 if engine.has_work else 1)):
        message = inbox.get()
        if isinstance(message, str):
            engine.abort(message)
            continue
        try:
            engine.add(message)
        except ValueError as error:
            refusals.append(TokenDelta(message.id, [], error=str(error)))
    start_s, deltas = time.monotonic(), engine.step()
    # Only the engine knows when a request leaves the queue. An empty delta tells the server.
    return refusals + [TokenDelta(id, [], admitted_s=start_s) for id in engine.admitted] + deltas
