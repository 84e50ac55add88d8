"""Follows each HTTP request through the engine: the queue's limit, the metrics and the log line."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warpdecode.protocol import EngineInfo, ReportingEngine, Request, TokenDelta
from warpdecode.server.errors import ApiError
from warpdecode.server.http.metrics import Metrics

logger = logging.getLogger(__name__)
_PROBES = ("/health", "/metrics")


@dataclass(slots=True)
class _Progress:
    """How far one sequence has come. It has no `reason` if the server ended it."""

    num_prompt_tokens: int
    num_cached_tokens: int = 0
    num_tokens: int = 0
    first_s: float | None = None
    last_s: float = 0.0
    reason: str | None = None


@dataclass(slots=True)
class _Exchange:
    """One HTTP request and its response."""

    scope: Scope
    id: str = field(default_factory=lambda: f"req_{uuid.uuid4().hex}")
    start_s: float = field(default_factory=time.monotonic)
    sequences: list[_Progress] = field(default_factory=list)
    status: int = 500
    is_complete: bool = False
    was_cut: bool = False


class Monitor:
    """An `EngineClient` around another. The app that uses it must be wrapped by `watch`."""

    def __init__(self, engine: ReportingEngine, metrics: Metrics, max_queued: int) -> None:
        self._engine, self._metrics, self._max_queued = engine, metrics, max_queued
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
            self._record(delta, progress, exchange)
            deliver(delta)
            # An abort from inside `deliver` is the server dropping a client that does not read.
            exchange.was_cut |= not delta.is_final and delta.id not in self._open

        exchange.sequences.append(progress)
        self._open.add(request.id)
        self._engine.submit(request, record_and_deliver)

    def abort(self, request_id: str) -> None:
        self._open.discard(request_id)
        self._engine.abort(request_id)

    def watch(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                await self._follow(app, scope, receive, send)
            else:
                await app(scope, receive, send)

        return watched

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
        stats, limit = self._engine.stats, f"--max-queued-requests is {self._max_queued}"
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
            metrics.first_token_s.observe(now_s - exchange.start_s)
            metrics.prompt_tokens.inc(progress.num_prompt_tokens)
            metrics.cache_queries.inc(progress.num_prompt_tokens)
            metrics.cache_hits.inc(delta.num_cached_tokens)
        else:
            metrics.inter_token_s.observe(now_s - progress.last_s)
        progress.last_s = now_s
        progress.num_tokens += len(delta.token_ids)
        metrics.generation_tokens.inc(len(delta.token_ids))

    async def _follow(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = _Exchange(scope)

        async def receive_and_note() -> Message:
            message = await receive()
            exchange.was_cut |= message["type"] == "http.disconnect" and not exchange.is_complete
            return message

        async def note_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", exchange.id.encode())]
            else:
                exchange.is_complete = not message.get("more_body")
            await send(message)

        token = self._exchange.set(exchange)
        try:
            await app(scope, receive_and_note, note_and_send)
        finally:
            self._exchange.reset(token)
            task = asyncio.current_task()  # Shutdown cancels it, and the app still ends its reply.
            exchange.was_cut |= not exchange.is_complete or bool(task and task.cancelling())
            if scope["path"] not in _PROBES or exchange.status in (401, 403):
                self._finish(exchange)

    def _finish(self, exchange: _Exchange) -> None:
        metrics, sequences, scope = self._metrics, exchange.sequences, exchange.scope
        has_failed = exchange.status != 200 or any(seq.reason == "error" for seq in sequences)
        for seq in sequences:
            # In a reply that went well, only a stop string makes the server end a sequence.
            seq.reason = seq.reason or ("abort" if exchange.was_cut or has_failed else "stop")
            metrics.ended[seq.reason].inc()
            if seq.reason in ("stop", "length") and seq.first_s is not None:
                metrics.request_s.observe(seq.last_s - exchange.start_s)
                metrics.prompt_length.observe(seq.num_prompt_tokens)
                metrics.reply_length.observe(seq.num_tokens)
        metrics.count_response(exchange.status)
        # The route as declared: the client's own path might hold a key, or forge a line.
        route = f"{scope['method']} {scope['route'].path}" if "route" in scope else "-"
        logger.info("%s %s %d %s", exchange.id, route, exchange.status, _summary(exchange))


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
