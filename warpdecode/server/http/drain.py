"""Keeps the port open while open requests finish, so that probes and scrapes get an answer."""

import asyncio
import socket
import time

import uvicorn

IS_DRAINING = "warpdecode.is_draining"  # In the `state` of a request's scope.


class DrainingServer(uvicorn.Server):
    """Uvicorn's own closes its port first, or with a lame duck waits even when it is idle."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.lifespan.state[IS_DRAINING] = True  # Each later request gets a copy.
        deadline = time.monotonic() + (self.config.timeout_graceful_shutdown or 0)
        earlier = set(self.server_state.tasks)
        while earlier & self.server_state.tasks and time.monotonic() < deadline:
            if self.force_exit:  # A second Ctrl-C. Uvicorn would leave without ending the streams.
                self.force_exit, deadline = False, 0
            await asyncio.sleep(0.05)
        # What is left of the time lets the last bytes reach slow readers.
        self.config.timeout_graceful_shutdown = round(max(deadline - time.monotonic(), 0))
        await super().shutdown(sockets)
