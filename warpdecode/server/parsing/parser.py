"""Splits a model's output into reasoning, text and tool calls, for streamed and whole replies."""

import re
import uuid
from dataclasses import replace
from itertools import islice

from warpdecode.server.conversation import (
    Content,
    Reasoning,
    ReplyFormat,
    Text,
    ToolArguments,
    ToolStart,
)
from warpdecode.server.parsing import json_calls, xml_calls
from warpdecode.server.parsing.reader import Reader, Reading, Sink, Trimmed
from warpdecode.server.parsing.syntax import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    GRANITE_CALLS,
    THINK_CLOSE,
    THINK_OPEN,
    CallSyntax,
    Thinking,
)

_NEWLINES = re.compile(r"\n*")
_MAX_CALL_TRIES = 32  # Each reads the rest of the reasoning again.
_OPENERS: dict[CallSyntax | None, tuple[str, ...]] = {
    None: (),
    CallSyntax.JSON: (CALL_OPEN,),
    CallSyntax.XML: (CALL_OPEN, FUNCTION_OPEN),
    CallSyntax.GRANITE: (CALL_OPEN, GRANITE_CALLS),
}


class Parser:
    """A call starts once its name is known. Up to there, what fails to parse comes out as text."""

    def __init__(self, reply_format: ReplyFormat, choice: int = 0) -> None:
        self.num_calls = self.num_whole_calls = 0
        self.is_reasoning = reply_format.thinking is Thinking.OPEN
        self.is_in_call = False
        self.may_end_reasoning = True  # While this is off, the closing tag is only being quoted.
        self.is_finished = False  # Before the end, this means that the one call allowed is over.
        self._format, self._choice = reply_format, choice
        self._schemas = {tool.name: tool.parameters for tool in reply_format.tools}
        self._events: list[Content] = []
        self._reader = Reader()
        self._text = Trimmed(self._add_text)
        self._ends_in_call = False
        self._reading = self._read()

    def feed(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Content]:
        """`is_cut` says that a limit made this text the last, rather than the model."""
        self._reader.feed(text)
        self._reader.is_closed, self._reader.is_cut = is_last, is_cut
        try:
            next(self._reading)
        except StopIteration:
            self.is_finished = True
        events, self._events = self._events, []
        return events

    def _read(self) -> Reading[None]:
        if self._format.thinking is not Thinking.NEVER:
            yield from self._read_reasoning()
        syntax = self._format.syntax
        if syntax is None:
            self._add_text(self._text.take_held())
            yield from self._reader.until((), self._add_text)
            return
        while (yield from self._reader.until(_OPENERS[syntax], self._text)):
            self.is_in_call = True
            if syntax is CallSyntax.XML:
                yield from self._read_xml_call()
            else:
                yield from self._read_json_calls()
            self.is_in_call = False
            if self._has_enough_calls:
                return
        if not self._ends_in_call:
            self._add_text(self._text.take_held())

    def _read_reasoning(self) -> Reading[None]:
        reader, syntax = self._reader, self._format.syntax
        space = yield from reader.space()
        if (yield from reader.accept(THINK_OPEN)):
            self.is_reasoning = True
            yield from reader.space()
        elif self.is_reasoning:
            reader.put_back(space.lstrip("\n"))  # It may continue a client's own sentence.
        else:
            self._text(space)
            return
        reasoning = Trimmed(self._add_reasoning, "\n")
        if not (yield from self._read_to_reasoning_end(reasoning, _OPENERS[syntax])):
            # The model may have forgotten to close its reasoning, so this could be a real call.
            self.is_in_call = True
            pieces: list[str] = []
            is_closed = yield from self._read_to_reasoning_end(pieces.append)
            held = "".join(pieces)
            start = len(held) if is_closed or reader.is_cut else self._start_of_final_calls(held)
            reasoning(held[:start])
            reader.put_back(held[start:])
        self.is_reasoning = self.is_in_call = False
        yield from reader.span(_NEWLINES)

    def _read_to_reasoning_end(self, sink: Sink, others: tuple[str, ...] = ()) -> Reading[bool]:
        """Say whether the closing tag came before any of the other tags, and before the end."""
        while (yield from self._reader.until((THINK_CLOSE, *others), sink)) == THINK_CLOSE:
            yield from self._reader.accept(THINK_CLOSE)
            if self.may_end_reasoning:
                return True
            sink(THINK_CLOSE)
        return False

    def _start_of_final_calls(self, text: str) -> int:
        """Where nothing but whole calls remains of the text. A quoted call has words after it."""
        answer = replace(self._format, thinking=Thinking.NEVER, allows_several_calls=True)
        openers = "|".join(map(re.escape, _OPENERS[answer.syntax]))
        for opener in islice(re.finditer(openers, text), _MAX_CALL_TRIES) if text else ():
            parser = Parser(answer)
            events = parser.feed(text[opener.start() :], is_last=True)
            has_text = any(isinstance(event, Text) for event in events)
            if not has_text and parser.num_whole_calls == parser.num_calls:
                return opener.start()
        return len(text)

    def _read_xml_call(self) -> Reading[None]:
        reader = self._reader
        reader.record()
        has_opener = yield from reader.accept(CALL_OPEN)
        yield from reader.space()
        if (yield from reader.sees("{")):  # It slips into Qwen3's syntax at times.
            reader.put_back(reader.stop_recording())
            yield from self._read_json_calls()
            return
        name = yield from xml_calls.read_name(reader, FUNCTION_OPEN)
        is_call = bool(name and has_opener)
        if name in self._schemas and not has_opener:
            # Qwen3-Coder often omits the opener, but prose about the syntax must stay prose.
            yield from reader.space()
            is_call = bool((yield from reader.sees(*xml_calls.AFTER_VALUE)))
        if not is_call:
            self._text(reader.stop_recording())
            return
        self._start_call(name)
        schema = self._schemas.get(name, {})
        if (yield from xml_calls.read_arguments(reader, schema, self._add_arguments)):
            self.num_whole_calls += 1
        self._text(reader.stop_recording())
        if not self._has_enough_calls:
            while (yield from self._skip(CALL_CLOSE, FUNCTION_CLOSE)):  # It may double them.
                pass

    def _read_json_calls(self) -> Reading[None]:
        reader = self._reader
        reader.record()
        yield from reader.accept(CALL_OPEN, GRANITE_CALLS)
        yield from reader.space()
        is_list = yield from reader.accept("[")
        while (yield from json_calls.read_call(reader, self._start_call, self._add_arguments)):
            self.num_whole_calls += 1
            if self._has_enough_calls:
                return
            yield from self._skip("}")
            reader.record()
            yield from reader.space()
            if not (is_list and (yield from reader.accept(","))):
                self._text(reader.stop_recording())
                if is_list:
                    yield from self._skip("]")
                yield from self._skip(CALL_CLOSE)
                return
        self._text(reader.stop_recording())

    def _skip(self, *closers: str) -> Reading[bool]:
        """The arguments are whole by now, so a closer that the model forgets costs nothing."""
        self._text((yield from self._reader.space()))
        if closer := (yield from self._reader.accept(*closers)):
            self._text.take_held()
        return bool(closer)

    @property
    def _has_enough_calls(self) -> bool:
        return self.num_calls > 0 and not self._format.allows_several_calls

    def _start_call(self, name: str) -> None:
        self._reader.stop_recording()
        self._text.take_held()
        self._ends_in_call = True
        # Claude Code drops a call whose id it has seen in an earlier turn.
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self._events.append(ToolStart(self._choice, self.num_calls, call_id, name))
        self.num_calls += 1

    def _add_arguments(self, text: str) -> None:
        if text:
            self._events.append(ToolArguments(self._choice, self.num_calls - 1, text))

    def _add_reasoning(self, text: str) -> None:
        self._events.append(Reasoning(self._choice, text))

    def _add_text(self, text: str) -> None:
        if text:
            self._ends_in_call = False
            self._events.append(Text(self._choice, text))
