"""Splits a model's output into reasoning, text and tool calls, for streamed and whole replies."""

import re
from dataclasses import replace
from itertools import islice

from warpdecode.server.conversation import CallSyntax, ReplyFormat, Thinking
from warpdecode.server.events import Event, Reasoning, Text
from warpdecode.server.parsing import json_calls, syntax, xml_calls
from warpdecode.server.parsing.collector import Collector
from warpdecode.server.parsing.reader import Reading, Sink, Trimmed

_NEWLINES = re.compile(r"\n*")
_MAX_CALL_TRIES = 32  # Each reads the rest of the reasoning again.
# For each syntax, the markers that may start a call, and the function that reads on from one.
_SYNTAXES = {
    CallSyntax.JSON: ((syntax.CALL_OPEN,), json_calls.read_calls),
    CallSyntax.XML: ((syntax.CALL_OPEN, syntax.FUNCTION_OPEN), xml_calls.read_call),
    CallSyntax.GRANITE: ((syntax.CALL_OPEN, syntax.GRANITE_CALLS), json_calls.read_calls),
}


class Parser:
    """A call starts once its name is known. What fails to parse before that comes out as text."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.found = Collector(reply_format)
        self.is_reasoning = reply_format.thinking is Thinking.OPEN
        self.is_in_call = False
        self.may_end_reasoning = True  # While this is off, the closing tag is only being quoted.
        self.is_finished = False  # Before the end, this means that the one call allowed is over.
        self._format, self._reader = reply_format, self.found.reader
        self._openers = _SYNTAXES[reply_format.syntax][0] if reply_format.syntax else ()
        self._reading = self._read()

    def feed(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Event]:
        """`is_cut` says that a limit made this text the last, rather than the model."""
        self._reader.feed(text)
        self._reader.is_closed, self._reader.is_cut = is_last, is_cut
        try:
            next(self._reading)
        except StopIteration:
            self.is_finished = True
        events, self.found.events = self.found.events, []
        return events

    def _read(self) -> Reading[None]:
        found = self.found
        if self._format.thinking is not Thinking.NEVER:
            yield from self._read_reasoning()
        if self._format.syntax is None:
            found.add_text(found.text.take_held())
            yield from self._reader.until((), found.add_text)
            return
        _, read_calls = _SYNTAXES[self._format.syntax]
        while (yield from self._reader.until(self._openers, found.text)):
            self.is_in_call = True
            yield from read_calls(found)
            self.is_in_call = False
            if found.has_enough_calls:
                return
        if not found.ends_in_call:
            found.add_text(found.text.take_held())

    def _read_reasoning(self) -> Reading[None]:
        reader = self._reader
        space = yield from reader.space()
        if (yield from reader.accept(syntax.THINK_OPEN)):
            self.is_reasoning = True
            yield from reader.space()
        elif self.is_reasoning:
            reader.put_back(space.lstrip("\n"))  # It may continue a client's own sentence.
        else:
            self.found.text(space)
            return
        reasoning = Trimmed(lambda text: self.found.events.append(Reasoning(text)), "\n")
        if not (yield from self._read_to_reasoning_end(reasoning, self._openers)):
            # The model may have forgotten to close its reasoning, so this could be a real call.
            self.is_in_call = True
            pieces: list[str] = []
            is_closed = yield from self._read_to_reasoning_end(pieces.append)
            held = "".join(pieces)
            start = len(held) if is_closed or reader.is_cut else self._start_of_final_calls(held)
            reasoning(held[:start])
            reader.put_back(held[start:])
        self.is_reasoning = self.is_in_call = False
        yield from reader.read_run(_NEWLINES)

    def _read_to_reasoning_end(self, sink: Sink, others: tuple[str, ...] = ()) -> Reading[bool]:
        """Say whether the closing tag came before any of the other tags, and before the end."""
        closer = syntax.THINK_CLOSE
        while (yield from self._reader.until((closer, *others), sink)) == closer:
            yield from self._reader.accept(closer)
            if self.may_end_reasoning:
                return True
            sink(closer)
        return False

    def _start_of_final_calls(self, text: str) -> int:
        """Where nothing but whole calls remains of the text. A quoted call has words after it."""
        answer = replace(self._format, thinking=Thinking.NEVER, allows_several_calls=True)
        openers = "|".join(map(re.escape, self._openers))
        for opener in islice(re.finditer(openers, text), _MAX_CALL_TRIES) if text else ():
            parser = Parser(answer)
            events = parser.feed(text[opener.start() :], is_last=True)
            has_text = any(isinstance(event, Text) for event in events)
            if not has_text and parser.found.num_whole_calls == parser.found.num_calls:
                return opener.start()
        return len(text)
