"""Closes connections that never get to a request.

Uvicorn has no deadline for a first request, and any byte cancels its deadline for a later one.
"""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

FIRST_HEADERS_TIMEOUT_S = 30.0


class Connection(H11Protocol):
    """A request's headers must be whole in time: after a response, within the keep-alive time."""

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
