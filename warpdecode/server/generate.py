"""Submits a `Job` to the engine, and turns the tokens that come back into events."""

import asyncio
from contextlib import suppress

from warpdecode.protocol import EngineClient, TokenDelta
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Done, Event
from warpdecode.server.parsing.sequence import SequenceParser
from warpdecode.server.prompt.prepare import Job

MAX_BACKLOG_BYTES = 32 * 2**20
_BYTES_PER_TOKEN, _BYTES_PER_ALTERNATIVE = 400, 120  # Roughly, as Python objects.


class Generation:
    """A context manager: entering submits every choice, and leaving aborts those still open."""

    def __init__(self, job: Job, engine: EngineClient) -> None:
        self.job = job
        self._engine = engine
        self._open = {
            request.id: SequenceParser(choice, job.body, job.reply_format, job.model.tokenizer)
            for choice, request in enumerate(job.requests)
        }
        self._waiting: list[TokenDelta] = []
        num_alternatives = job.requests[0].num_logprobs or 0
        token_bytes = _BYTES_PER_TOKEN + num_alternatives * _BYTES_PER_ALTERNATIVE
        self._num_waiting_tokens, self._max_waiting_tokens = 0, MAX_BACKLOG_BYTES // token_bytes
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    def __enter__(self) -> None:
        if self._engine.failure is not None:  # It may have died while the prompt was tokenized.
            raise engine_gone(self._engine.failure)
        try:
            for request in self.job.requests:
                self._engine.submit(request, self._deliver)
        except BaseException:  # Such as a full queue, after some of the choices got in.
            self._abort()
            raise

    def __exit__(self, *exception: object) -> None:
        self._error = None  # Its traceback leads back here, and that cycle would keep the prompt.
        self._abort()

    def _abort(self) -> None:
        for request_id in self._open:
            self._engine.abort(request_id)

    @property
    def is_running(self) -> bool:
        return bool(self._open)

    def fail(self, error: ApiError) -> None:
        """Make `next_events` raise `error`."""
        self._error = error
        self._has_news.set()

    async def next_events(self, timeout_s: float | None = None) -> list[Event]:
        """All that has happened since the last call, which is nothing after a timeout.

        One failed choice fails them all, by raising `ApiError` once earlier events are out.
        """
        events: list[Event] = []
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not events and self._error is None:
                    await self._has_news.wait()
                    self._has_news.clear()
                    deltas, self._waiting, self._num_waiting_tokens = self._waiting, [], 0
                    events = [event for delta in deltas for event in self._read(delta)]
        if self._error is not None and not events:
            raise self._error
        return events

    def _deliver(self, delta: TokenDelta) -> None:
        self._waiting.append(delta)
        self._has_news.set()
        self._num_waiting_tokens += len(delta.token_ids)
        if self._num_waiting_tokens > self._max_waiting_tokens:  # The sender is stuck in a write.
            self._waiting.clear()
            self.fail(ApiError("The client fell too far behind in reading the reply.", status=408))
            self._abort()

    def _read(self, delta: TokenDelta) -> list[Event]:
        parser = self._open.get(delta.id)
        if parser is None or self._error is not None:
            return []  # The engine runs ahead of a stop string.
        if delta.error is not None:
            status = 400 if delta.is_grammar_error else 500  # Clients retry a 500.
            self.fail(ApiError(f"Generation failed: {delta.error}", status=status))
            return []
        events = parser.read(delta)
        if isinstance(events[-1], Done):
            del self._open[delta.id]
            if not delta.is_final:
                self._engine.abort(delta.id)
        return events


def engine_gone(failure: str) -> ApiError:
    return ApiError(f"The engine has stopped: {failure}", status=503)
