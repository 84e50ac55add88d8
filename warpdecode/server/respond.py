"""Sends a generation to the client, streamed or whole, and stops it if the client leaves."""

import asyncio
import json
import time
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Writer
from warpdecode.server.generate import Generation

IS_WHOLE = "warpdecode.is_whole"  # In a request's scope: whether every choice came to its end.
REASON = "warpdecode.reason"  # There too: why it failed, for the log.
KEEP_ALIVE_S = 10.0
RETRY_AFTER_S = 3
_FAREWELL_TIMEOUT_S = 1.0
_STATUS_HEADERS = {408: {"Connection": "close"}, 503: {"Retry-After": str(RETRY_AFTER_S)}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]
# ASCII only, since some clients split an event at U+2028 or U+0085.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def json_response(value: Json, status: int = 200) -> Response:
    headers = _STATUS_HEADERS.get(status)
    return Response(to_json(value), status, headers, media_type="application/json")


def error_response(error: ApiError, scope: Scope) -> Response:
    """The error in the form of the API that the request's path belongs to."""
    scope[REASON] = error.reason
    body = error.anthropic_body() if "/v1/messages" in scope["path"] else error.body()
    return json_response(body, error.status)


class GenerationResponse(Response):
    """On shutdown an open request runs on until uvicorn cancels it, and then ends in an error.

    sse-starlette would close a stream cleanly at the signal, which clients take for a whole reply.
    """

    def __init__(self, generation: Generation, writer: Writer) -> None:
        super().__init__()
        self._generation = generation
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._generation.job.body.stream:
                await self._stream(scope, send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            scope[IS_WHOLE] = not self._generation.is_running

    async def _watch(self, receive: Receive) -> None:
        """It also wakes a silent stream, which is cheaper than a timeout on each token."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_S / 10):
                    if (await receive())["type"] == "http.disconnect":
                        break
            self._generation.wake()
        self._generation.fail(ApiError("The client closed the connection.", status=499))

    async def _whole(self) -> Response:
        try:
            with self._generation.submitted():
                while self._generation.is_running:
                    await self._generation.advance()
            parts = self._generation.take_parts()
            # With log-probabilities, writing a long reply would hold up every stream.
            return await asyncio.to_thread(lambda: json_response(self._writer.whole(parts)))
        except asyncio.CancelledError:
            raise shutting_down() from None

    async def _stream(self, scope: Scope, send: Send) -> None:
        generation, writer = self._generation, self._writer
        with generation.submitted():
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                await _write(send, writer.opening())
                # In this task, each token would resume the frames of every middleware.
                await asyncio.create_task(self._relay(send))
                ending, timeout_s = writer.closing(), None
            except ApiError as error:
                scope[REASON] = error.reason
                ending, timeout_s = writer.failure(error), None
            except asyncio.CancelledError:
                scope[REASON] = shutting_down().reason
                # A client that has stopped reading must not hold up the exit.
                ending, timeout_s = writer.failure(shutting_down()), _FAREWELL_TIMEOUT_S
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await _write(send, ending, is_last=True)

    async def _relay(self, send: Send) -> None:
        """Tokens that the parser holds back are silence to the client, like no tokens at all."""
        generation, writer, sent_s = self._generation, self._writer, time.monotonic()
        is_scored = generation.job.requests[0].score_prompt
        while generation.is_running:
            await generation.advance()
            parts = generation.take_parts()
            if is_scored and any(part.prompt_logprobs for part in parts):
                chunks = await asyncio.to_thread(writer.chunks, parts)  # As long as the prompt.
            else:
                chunks = writer.chunks(parts)
            if chunks or (generation.is_running and time.monotonic() - sent_s >= KEEP_ALIVE_S):
                await _write(send, chunks or writer.keep_alive())
                sent_s = time.monotonic()


def shutting_down() -> ApiError:
    return ApiError("The server is shutting down.", status=503)


async def _write(send: Send, text: str, *, is_last: bool = False) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
