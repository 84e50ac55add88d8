"""Turns one sequence's tokens into events: decodes them, parses them and finds stop strings."""

from collections.abc import Iterator

from warpdecode.protocol import TokenDelta
from warpdecode.server.conversation import ReplyFormat, Thinking
from warpdecode.server.events import Done, Event, Part, Text, ToolStart
from warpdecode.server.fields.common import ReplyFields
from warpdecode.server.parsing.parser import Parser
from warpdecode.server.parsing.syntax import CALL_TOKENS, REASONING_TOKENS, THINK_CLOSE
from warpdecode.server.tokenizer import Detokenizer, Tokenizer


class SequenceParser:
    def __init__(self, body: ReplyFields, reply: ReplyFormat, tokenizer: Tokenizer) -> None:
        self._min_tokens = body.min_tokens
        markers = [*CALL_TOKENS] if reply.syntax else []
        markers += REASONING_TOKENS if reply.thinking is not Thinking.NEVER else ()
        self._stop_strings, self._tokenizer = body.stop, tokenizer
        if stops := " ".join(self._stop_strings):  # A stop string may spell a special token.
            markers += [marker for marker in tokenizer.special if marker in stops]
        self._detokenizer = Detokenizer(
            tokenizer, skip_special_tokens=body.skip_special_tokens, keep=markers
        )
        self._stops = StopScanner(body.stop)
        self._parser = Parser(reply)
        # Where the tag is a token, that alone ends the reasoning, as it does for a grammar.
        self._think_close_id = tokenizer.added.get(THINK_CLOSE)
        self._parser.may_end_reasoning = self._think_close_id is None
        self._done = Done()
        self._num_calls = 0

    def read(self, delta: TokenDelta, part: Part) -> None:
        """Add to `part` token by token, so that it does not matter how tokens were grouped."""
        self._done.num_cached_tokens += delta.num_cached_tokens
        num_read = 0
        for token_id in delta.token_ids:
            num_read += 1
            self._done.num_tokens += 1
            self._done.num_reasoning_tokens += self._parser.is_reasoning
            self._parser.may_end_reasoning |= token_id == self._think_close_id
            is_stop_id = delta.finish_reason == "stop" and num_read == len(delta.token_ids)
            if not is_stop_id:
                # A call's arguments may be a file that mentions any token.
                text = self._detokenizer.add(token_id, may_skip=not self._parser.is_in_call)
                part.events += self._until_stop(self._parser.feed(text))
            if self._has_stopped:
                break
        # A delta of many tokens is an accepted draft, and a stop string may cut it short.
        num_unread = len(delta.token_ids) - num_read
        self._done.num_predicted_tokens += max(delta.num_predicted_tokens - num_unread, 0)
        part.token_ids += delta.token_ids[:num_read]
        part.logprobs += (delta.logprobs or [])[:num_read]
        part.prompt_logprobs += delta.prompt_logprobs or []
        if self._has_stopped or delta.finish_reason:
            self._finish(delta, part)

    @property
    def _has_stopped(self) -> bool:
        return self._stops.match is not None or self._parser.is_finished

    def _finish(self, delta: TokenDelta, part: Part) -> None:
        parser = self._parser
        is_cut = delta.finish_reason == "length" and not self._has_stopped
        if not self._has_stopped:
            rest = parser.feed(self._detokenizer.flush(), is_last=True, is_cut=is_cut)
            part.events += self._until_stop(rest)
        part.events += _text(self._stops.flush())
        # A partial call always counts as cut, or some clients would run what they can make of it.
        has_partial_call = parser.found.num_whole_calls < self._num_calls
        is_cut = has_partial_call or (is_cut and not self._stops.match)
        self._done.reason = "length" if is_cut else "tool_calls" if self._num_calls else "stop"
        self._done.stop_string = self._stops.match or self._spelled_stop(delta)
        part.done = self._done

    def _spelled_stop(self, delta: TokenDelta) -> str | None:
        """The stop string that spells the token at which the engine stopped, if there is one."""
        if delta.finish_reason != "stop" or not delta.token_ids:
            return None
        spelling = self._tokenizer.decode(delta.token_ids[-1:])
        return spelling if spelling in self._stop_strings else None

    def _until_stop(self, events: list[Event]) -> Iterator[Event]:
        """Stop strings end the answer, but neither the reasoning nor a call's arguments."""
        for event in events:
            if isinstance(event, Text):
                may_stop = self._done.num_tokens > self._min_tokens
                yield from _text(self._stops.add(event.text, may_stop=may_stop))
                if self._stops.match:
                    return
            else:
                self._num_calls += isinstance(event, ToolStart)
                yield from _text(self._stops.flush())
                yield event


def _text(text: str) -> list[Event]:
    return [Text(text)] if text else []


class StopScanner:
    """Passes text on at once, but for a tail that could still become a stop string."""

    def __init__(self, stop_strings: list[str]) -> None:
        self._stops = stop_strings
        self._initials = {stop[0] for stop in stop_strings}
        self._held = ""
        self.match: str | None = None

    def add(self, text: str, *, may_stop: bool) -> str:
        """Return what can be delivered. Only a match that ends within `text` counts."""
        if not self._stops or not text:
            return text
        window, first_end = self._held + text, len(self._held) + 1
        found = ((window.find(stop, max(0, first_end - len(stop))), stop) for stop in self._stops)
        if may_stop and (matches := [match for match in found if match[0] >= 0]):
            start, self.match = min(matches)
            self._held = ""
            return window[:start]
        start = self._earliest_partial_match(window)
        self._held = window[start:]
        return window[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _earliest_partial_match(self, window: str) -> int:
        for start, character in enumerate(window):
            if character in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
