"""Follows each HTTP request through the engine: the queue's limit, the metrics and the log line."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpdecode.options import ServerOptions
from warpdecode.protocol import EngineClient, EngineInfo, Request, TokenDelta
from warpdecode.server.errors import ApiError
from warpdecode.server.http.auth import KEY_INDEX
from warpdecode.server.http.metrics import Metrics
from warpdecode.server.respond import IS_WHOLE, REASON

logger = logging.getLogger(__name__)
_PROBES = ("/health", "/metrics")
_MAX_LOGGED = 300  # Characters of each field that a client has a say in.


@dataclass(slots=True)
class _Progress:
    """How far one sequence has come. It has no `reason` if the server ended it."""

    num_prompt_tokens: int
    queued_s: float = field(default_factory=time.monotonic)
    admitted_s: float = 0.0
    num_cached_tokens: int = 0
    num_tokens: int = 0
    first_s: float | None = None
    last_s: float = 0.0
    reason: str | None = None


@dataclass(slots=True)
class _Exchange:
    """One HTTP request and its response."""

    id: str
    start_s: float = field(default_factory=time.monotonic)
    sequences: list[_Progress] = field(default_factory=list)
    status: int = 500


class Monitor:
    """An `EngineClient` around another. The app that uses it must be wrapped by `watch`."""

    def __init__(self, engine: EngineClient, metrics: Metrics, options: ServerOptions) -> None:
        self._engine, self._metrics, self._max_queued = engine, metrics, options.max_queued_requests
        self._keys = sorted(options.api_keys, key=len, reverse=True)  # One may hold another.
        self._exchange: ContextVar[_Exchange] = ContextVar("exchange")
        self._open: set[str] = set()
        self._num_preparing = 0

    @property
    def info(self) -> EngineInfo | None:
        return self._engine.info

    @property
    def failure(self) -> str | None:
        return self._engine.failure

    def submit(self, request: Request, deliver: Callable[[TokenDelta], None]) -> None:
        """Raises `ApiError` if the queue is full."""
        exchange, progress = self._exchange.get(), _Progress(len(request.prompt))
        self._require_room(len(self._open), len(exchange.sequences))

        def record_and_deliver(delta: TokenDelta) -> None:
            if delta.admitted_s:  # The first counts: a preempted sequence is admitted again.
                progress.admitted_s = progress.admitted_s or delta.admitted_s
                return
            self._record(delta, progress, exchange)
            deliver(delta)

        exchange.sequences.append(progress)
        self._open.add(request.id)
        self._engine.submit(request, record_and_deliver)

    def abort(self, request_id: str) -> None:
        self._open.discard(request_id)
        self._engine.abort(request_id)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Hold a place in the queue until a body is tokenized, or raise `ApiError`."""
        self._require_room(len(self._open) + self._num_preparing)
        self._num_preparing += 1
        try:
            yield
        finally:
            self._num_preparing -= 1

    def _require_room(self, num_held: int, num_earlier_choices: int = 0) -> None:
        """The engine's count is a step old, so a burst is held to the queue plus the batch."""
        stats, limit = self._metrics.stats(), f"--max-queued-requests is {self._max_queued}"
        capacity = self._max_queued + stats.num_slots
        if num_earlier_choices >= capacity:  # No retry would succeed.
            raise ApiError(f"n: this server holds at most {capacity} choices, as {limit}.", "n")
        if num_held >= capacity or stats.num_waiting >= self._max_queued:
            raise ApiError(f"The queue is full: {limit}.", status=503, code="queue_full")

    def _record(self, delta: TokenDelta, progress: _Progress, exchange: _Exchange) -> None:
        metrics, now_s = self._metrics, time.monotonic()
        if delta.is_final:
            self._open.discard(delta.id)
            progress.reason = delta.finish_reason or "error"
        if delta.error is not None:
            return
        if progress.first_s is None:
            progress.first_s, progress.num_cached_tokens = now_s, delta.num_cached_tokens
            progress.admitted_s = max(progress.admitted_s, progress.queued_s)
            metrics.first_token_s.observe(now_s - exchange.start_s)
            metrics.prompt_tokens.inc(progress.num_prompt_tokens)
            metrics.cache_queries.inc(progress.num_prompt_tokens)
            metrics.cache_hits.inc(delta.num_cached_tokens)
        else:
            metrics.inter_token_s.observe(now_s - progress.last_s)
        progress.last_s = now_s
        progress.num_tokens += len(delta.token_ids)
        metrics.generation_tokens.inc(len(delta.token_ids))

    def watch(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            async def note_and_send(message: Message) -> None:
                if message["type"] == "http.response.start":
                    exchange.status = message["status"]
                    MutableHeaders(scope=message)["x-request-id"] = exchange.id
                await send(message)

            given = Headers(raw=scope.get("headers", [])).get("x-request-id")
            token = self._exchange.set(exchange := _Exchange(given or f"req_{uuid.uuid4().hex}"))
            try:
                await app(scope, receive, note_and_send)
            finally:
                self._exchange.reset(token)
                if scope["type"] == "http":
                    self._finish(exchange, scope)

        return watched

    def _finish(self, exchange: _Exchange, scope: Scope) -> None:
        if scope["path"] in _PROBES and exchange.status not in (401, 403):
            return
        metrics, lengths = self._metrics, []
        for seq in exchange.sequences:
            # In a whole reply, only a stop string makes the server end a sequence.
            seq.reason = seq.reason or ("stop" if scope[IS_WHOLE] else "abort")
            metrics.ended.labels(seq.reason).inc()
            if seq.reason in ("stop", "length") and seq.first_s is not None:
                metrics.request_s.observe(seq.last_s - exchange.start_s)
                metrics.prompt_length.observe(seq.num_prompt_tokens)
                metrics.reply_length.observe(seq.num_tokens)
                metrics.queue_s.observe(seq.admitted_s - seq.queued_s)
                metrics.prefill_s.observe(seq.first_s - seq.admitted_s)
                metrics.decode_s.observe(decode_s := seq.last_s - seq.first_s)
                metrics.token_s.observe(decode_s / max(seq.num_tokens - 1, 1))
                lengths.append(seq.num_tokens)
        if lengths:
            metrics.longest_reply.observe(max(lengths))
        metrics.responses.labels(exchange.status).inc()
        self._log(exchange, scope)

    def _log(self, exchange: _Exchange, scope: Scope) -> None:
        line = " ".join(map(self._shown, (exchange.id, scope["method"], scope["path"])))
        line += f" {exchange.status} caller={self._shown((scope['client'] or '-')[0])}"
        if KEY_INDEX in scope:
            line += f" key={scope[KEY_INDEX] + 1}"
        reason = f" error={json.dumps(scope[REASON][:_MAX_LOGGED])}" if REASON in scope else ""
        logger.info("%s %s%s", line, _summary(exchange), reason)

    def _shown(self, text: str) -> str:
        """A client's text as one word with no key in it, so that it forges no field or line."""
        for key in self._keys:
            text = text.replace(key, "***")
        return quote(text[:_MAX_LOGGED], safe="/:@+*")


def _summary(exchange: _Exchange) -> str:
    sequences = exchange.sequences
    text = f"total_s={time.monotonic() - exchange.start_s:.3f}"
    if sequences:
        text += (
            f" finish={','.join(sorted({str(seq.reason) for seq in sequences}))}"
            f" prompt_tokens={sum(seq.num_prompt_tokens for seq in sequences)}"
            f" cached_tokens={sum(seq.num_cached_tokens for seq in sequences)}"
            f" output_tokens={sum(seq.num_tokens for seq in sequences)}"
        )
    if starts := [seq.first_s for seq in sequences if seq.first_s is not None]:
        text += f" first_token_s={min(starts) - exchange.start_s:.3f}"
        num_later_tokens = sum(seq.num_tokens for seq in sequences) - len(starts)
        duration_s = max(seq.last_s for seq in sequences) - min(starts)
        if num_later_tokens > 0 and duration_s:
            text += f" tokens_per_s={num_later_tokens / duration_s:.1f}"
    return text
