"""Submits a `Job` to the engine, and turns the tokens that come back into parts of the reply."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from warpdecode.protocol import EngineClient, TokenDelta
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Part
from warpdecode.server.parsing.sequence import SequenceParser
from warpdecode.server.prompt.prepare import Job

MAX_BACKLOG_BYTES = 32 * 2**20
_BYTES_PER_TOKEN, _BYTES_PER_ALTERNATIVE = 400, 120  # Roughly, as Python objects.


class Generation:
    def __init__(self, job: Job, engine: EngineClient) -> None:
        self.job, self._engine = job, engine
        self._open = {
            request.id: (choice, SequenceParser(job.body, job.reply_format, job.model.tokenizer))
            for choice, request in enumerate(job.requests)
        }
        self._parts: dict[int, Part] = {}
        self._waiting: list[TokenDelta] = []
        num_alternatives = job.requests[0].num_logprobs or 0
        token_bytes = _BYTES_PER_TOKEN + num_alternatives * _BYTES_PER_ALTERNATIVE
        self._num_waiting_tokens, self._max_waiting_tokens = 0, MAX_BACKLOG_BYTES // token_bytes
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    @contextmanager
    def submitted(self) -> Iterator[None]:
        """Entering submits every choice, and leaving aborts those still open."""
        if self._engine.failure is not None:  # It may have died while the prompt was tokenized.
            raise engine_gone(self._engine.failure)
        try:
            for request in self.job.requests:
                self._engine.submit(request, self._deliver)
            yield
        finally:
            self._error = None  # Its traceback leads back here: a cycle that would keep the prompt.
            self._abort()

    def _abort(self) -> None:
        for request_id in self._open:
            self._engine.abort(request_id)

    @property
    def is_running(self) -> bool:
        return bool(self._open)

    def wake(self) -> None:
        """Make `advance` return, even with no tokens."""
        self._has_news.set()

    def fail(self, error: ApiError) -> None:
        """Make `advance` raise `error`."""
        self._error = error
        self._has_news.set()

    async def advance(self) -> None:
        """Wait for tokens, and add them to the parts. One failed choice fails them all.

        That raises `ApiError` in the next call, so that the tokens before it can still be sent.
        """
        if self._error is not None:
            raise self._error
        await self._has_news.wait()
        self._has_news.clear()
        deltas, self._waiting, self._num_waiting_tokens = self._waiting, [], 0
        for delta in deltas:
            if delta.id in self._open and self._error is None:  # The engine runs ahead of a stop.
                self._read(delta)

    def take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, {}
        return [parts[choice] for choice in sorted(parts)]

    def _deliver(self, delta: TokenDelta) -> None:
        self._waiting.append(delta)
        self._has_news.set()
        self._num_waiting_tokens += len(delta.token_ids)
        if self._num_waiting_tokens > self._max_waiting_tokens:  # The sender is stuck in a write.
            self._waiting.clear()
            self.fail(ApiError("The client fell too far behind in reading the reply.", status=408))
            self._abort()

    def _read(self, delta: TokenDelta) -> None:
        if delta.error is not None:
            status = 400 if delta.is_grammar_error else 500  # Clients retry a 500.
            error = ApiError(f"Generation failed: {delta.error}", status=status)
            self.fail(error.logged_as(delta.error.partition(": ")[0]))  # The rest may quote text.
            return
        choice, parser = self._open[delta.id]
        part = self._parts.setdefault(choice, Part(choice))
        parser.read(delta, part)
        if part.done:
            del self._open[delta.id]
            if not delta.is_final:
                self._engine.abort(delta.id)


def engine_gone(failure: str) -> ApiError:
    return ApiError(f"The engine has stopped: {failure}", status=503)
