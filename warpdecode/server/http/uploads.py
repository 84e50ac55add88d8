"""Receives requests, within limits on their size, their pace and their memory together."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from warpdecode.server.body import MAX_BODY_BYTES
from warpdecode.server.errors import ApiError

MAX_PAUSE_S = 30.0
MIN_BYTES_PER_S = 8 * 2**10
MAX_HELD_BYTES = 512 * 2**20
SMALL_BODY_BYTES = 64 * 2**10  # No more than its connection buffers anyway, so it always has room.
FIRST_HEADERS_TIMEOUT_S = 30.0
# The largest body that each thread pool takes, and its threads. Parsing, rendering and tokenizing
# take time and memory in proportion to a body, so it waits only for others of about its size.
_POOLS = {SMALL_BODY_BYTES: 8, 512 * 2**10: 4, MAX_BODY_BYTES: 2}


class Connection(H11Protocol):
    """Closes unless a request's headers come in time: after a response, the keep-alive time.

    Uvicorn has no deadline for a first request, and any byte cancels its deadline for a later one.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(FIRST_HEADERS_TIMEOUT_S, self._close_unless_busy)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._timer.cancel()
        if not self.transport.is_closing():
            self._timer = self.loop.call_later(self.timeout_keep_alive, self._close_unless_busy)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_unless_busy(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()


class Uploads:
    """Counts the bytes of all the bodies that are arriving, or are still to be tokenized."""

    def __init__(self) -> None:
        self._num_bytes = 0
        self._pools = {size: ThreadPoolExecutor(threads) for size, threads in _POOLS.items()}

    def pool_for(self, raw: bytearray) -> ThreadPoolExecutor:
        return next(pool for size, pool in self._pools.items() if len(raw) <= size)

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytearray]:
        """Yield the whole body, and free it on leaving, even if a traceback still refers to it."""
        length = request.headers.get("content-length", "")
        if length.isdecimal() and int(length) > MAX_BODY_BYTES:
            raise _too_large()
        raw = bytearray()
        try:
            await self._receive(request, raw)
            yield raw
        finally:
            self._num_bytes -= len(raw)
            raw.clear()

    async def _receive(self, request: Request, raw: bytearray) -> None:
        now_s = asyncio.get_running_loop().time
        start_s = now_s()
        try:
            async with asyncio.timeout(MAX_PAUSE_S) as timeout:
                async for piece in request.stream():
                    self._append(raw, piece)
                    due_s = start_s + len(raw) / MIN_BYTES_PER_S
                    timeout.reschedule(min(now_s(), due_s) + MAX_PAUSE_S)
        except ClientDisconnect:
            raise ApiError("The request body was cut short.") from None
        except TimeoutError:
            message = (
                f"The request body stopped arriving for {MAX_PAUSE_S:g} s, "
                f"or came slower than {MIN_BYTES_PER_S // 2**10} KiB a second."
            )
            raise ApiError(message, status=408) from None

    def _append(self, raw: bytearray, piece: bytes) -> None:
        size = len(raw) + len(piece)
        if size > MAX_BODY_BYTES:
            raise _too_large()
        if piece and size > SMALL_BODY_BYTES and self._num_bytes + len(piece) > MAX_HELD_BYTES:
            message = f"Request bodies already fill their {MAX_HELD_BYTES // 2**20} MiB of memory."
            raise ApiError(message, status=503, code="queue_full")
        raw += piece
        self._num_bytes += len(piece)


def _too_large() -> ApiError:
    return ApiError(f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB.", status=413)
