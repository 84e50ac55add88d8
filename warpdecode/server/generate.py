"""Runs a Job on the engine and turns its TokenDeltas into Events."""

import asyncio
from contextlib import suppress

from warpdecode.protocol import EngineClient, TokenDelta
from warpdecode.server.conversation import Content, Done, Event, Job, Tokens
from warpdecode.server.errors import ApiError
from warpdecode.server.parser import Parser
from warpdecode.server.stops import StopScanner
from warpdecode.server.syntax import CALL_TOKENS, REASONING_TOKENS, THINK_CLOSE, Thinking
from warpdecode.server.tokenizer import Detokenizer, Tokenizer

MAX_BACKLOG_BYTES = 32 * 2**20
_BYTES_PER_TOKEN, _BYTES_PER_ALTERNATIVE = 400, 120  # Roughly, as Python objects.


class Generation:
    """Entering submits every choice, and leaving, for whatever reason, aborts those still open."""

    def __init__(self, job: Job, engine: EngineClient, tokenizer: Tokenizer) -> None:
        self._requests = job.requests
        self._engine = engine
        self._open = {
            request.id: _Choice(number, job, tokenizer)
            for number, request in enumerate(job.requests)
        }
        self._waiting: list[TokenDelta] = []
        num_alternatives = job.conversation.num_logprobs or 0
        token_bytes = _BYTES_PER_TOKEN + num_alternatives * _BYTES_PER_ALTERNATIVE
        self._num_waiting_tokens, self._max_waiting_tokens = 0, MAX_BACKLOG_BYTES // token_bytes
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    def __enter__(self) -> None:
        if self._engine.failure is not None:  # It may have died while the prompt was tokenized.
            raise engine_gone(self._engine.failure)
        try:
            for request in self._requests:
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
        choice = self._open.get(delta.id)
        if choice is None or self._error is not None:
            return []  # The engine runs ahead of a stop string.
        if delta.error is not None:
            self.fail(ApiError(f"Generation failed: {delta.error}", status=500))
            return []
        events = choice.read(delta)
        if isinstance(events[-1], Done):
            del self._open[delta.id]
            if not delta.is_final:
                self._engine.abort(delta.id)
        return events


def engine_gone(failure: str) -> ApiError:
    return ApiError(f"The engine has stopped: {failure}", status=503)


class _Choice:
    """One sequence's way from tokens to text, reasoning and calls."""

    def __init__(self, number: int, job: Job, tokenizer: Tokenizer) -> None:
        conversation, reply = job.conversation, job.reply_format
        self._number = number
        self._min_tokens = conversation.min_tokens
        markers = [*CALL_TOKENS] if reply.syntax else []
        markers += REASONING_TOKENS if reply.thinking is not Thinking.NEVER else ()
        self._detokenizer = Detokenizer(
            tokenizer, skip_special_tokens=conversation.skip_special_tokens, keep=markers
        )
        self._stops = StopScanner(conversation.stop_strings)
        self._parser = Parser(reply, number)
        # Where the tag is a token, that alone ends the reasoning, as it does for a grammar.
        self._think_close_id = tokenizer.added.get(THINK_CLOSE)
        self._parser.may_end_reasoning = self._think_close_id is None
        self._num_tokens = self._num_reasoning_tokens = self._num_cached_tokens = 0
        self._num_predicted_tokens = 0

    def read(self, delta: TokenDelta) -> list[Event]:
        """Goes token by token, so that the result does not depend on how tokens were grouped."""
        self._num_cached_tokens += delta.num_cached_tokens
        content: list[Content] = []
        num_read = 0
        for token_id in delta.token_ids:
            num_read += 1
            self._num_tokens += 1
            self._num_reasoning_tokens += self._parser.is_reasoning
            self._parser.may_end_reasoning |= token_id == self._think_close_id
            is_stop_id = delta.finish_reason == "stop" and num_read == len(delta.token_ids)
            if not is_stop_id:
                content += self._parser.feed(self._scan(self._detokenizer.add(token_id)))
            if self._has_stopped:
                break
        # A delta of many tokens is a run of right guesses, and a stop string may cut it short.
        num_unread = len(delta.token_ids) - num_read
        self._num_predicted_tokens += max(delta.num_predicted_tokens - num_unread, 0)
        ids, logprobs = delta.token_ids[:num_read], (delta.logprobs or [])[:num_read]
        tokens = Tokens(self._number, ids, logprobs, delta.prompt_logprobs or [])
        if self._has_stopped or delta.finish_reason:
            return [tokens, *content, *self._finish(delta)]
        return [tokens, *content]

    @property
    def _has_stopped(self) -> bool:
        return self._stops.has_matched or self._parser.is_finished

    def _finish(self, delta: TokenDelta) -> list[Event]:
        rest = ""
        if not self._has_stopped:
            rest = self._scan(self._detokenizer.flush()) + self._stops.flush()
        is_cut = delta.finish_reason == "length" and not self._has_stopped
        content = self._parser.feed(rest, is_last=True)
        # However it broke off: some clients would run what they can make of a partial call.
        is_cut |= self._parser.num_whole_calls < self._parser.num_calls
        done = Done(
            self._number,
            "length" if is_cut else "tool_calls" if self._parser.num_calls else "stop",
            self._num_tokens,
            self._num_reasoning_tokens,
            self._num_cached_tokens,
            self._stops.match,
            self._num_predicted_tokens,
        )
        return [*content, done]

    def _scan(self, text: str) -> str:
        return self._stops.add(text, may_stop=self._num_tokens > self._min_tokens)
