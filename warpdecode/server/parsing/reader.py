"""Lets a parser read top to bottom through text that has not all arrived.

A parser is a generator. It calls these methods with `yield from`, and they yield whenever their
answer depends on text still to come, so how the text is split cannot change the result.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_PLAIN = re.compile(r"[^<]*")


class Reader:
    def __init__(self) -> None:
        self.is_closed = False  # No more text will come.
        self.is_cut = False  # And a limit ended it, rather than the model.
        self._text, self._place = "", 0
        self._recording: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._place = self._text[self._place :] + text, 0

    def put_back(self, text: str) -> None:
        self._text, self._place = text + self._text[self._place :], 0

    def record(self) -> None:
        """Keep what is read from now on, in case it turns out to be plain text."""
        self._recording = []

    def stop_recording(self) -> str:
        pieces, self._recording = self._recording or [], None
        return "".join(pieces)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self._place == len(self._text) and not self.is_closed:
            yield
        return self._text[self._place : self._place + 1]

    def character(self) -> Reading[str]:
        return self._take(len((yield from self.peek())))

    def sees(self, *literals: str) -> Reading[str]:
        """The literal that comes next, or "". Of two that begin alike, it may be either."""
        while True:
            ahead = self._text[self._place : self._place + max(map(len, literals))]
            if found := next(filter(ahead.startswith, literals), ""):
                return found
            if self.is_closed or not any(literal.startswith(ahead) for literal in literals):
                return ""
            yield

    def accept(self, *literals: str) -> Reading[str]:
        """Like `sees`, and moves past it."""
        return self._take(len((yield from self.sees(*literals))))

    def stream(self, run: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on a run of characters as it arrives. The pattern has the form `[...]*`."""
        while True:
            match = run.match(self._text, self._place)
            if match and match[0]:
                sink(self._take(len(match[0])))
            if self._place < len(self._text) or self.is_closed:
                return
            yield

    def read_run(self, run: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.stream(run, pieces.append)
        return "".join(pieces)

    def space(self) -> Reading[str]:
        return self.read_run(_SPACE)

    def until(self, tags: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Pass text on up to a tag, which begins with <. Return it unread, or "" at the end."""
        while True:
            yield from self.stream(_PLAIN, sink)
            if tags and (tag := (yield from self.sees(*tags))):
                return tag
            if not (character := (yield from self.character())):
                return ""
            sink(character)

    def _take(self, length: int) -> str:
        text = self._text[self._place : self._place + length]
        self._place += length
        if self._recording is not None:
            self._recording.append(text)
        return text


class Trimmed:
    """A sink that holds trailing whitespace back, since it may only be the frame of a tag."""

    def __init__(self, sink: Sink, characters: str | None = None) -> None:
        self._sink, self._characters = sink, characters
        self._held: list[str] = []

    def __call__(self, text: str) -> None:
        if kept := text.rstrip(self._characters):
            self._sink(self.take_held() + kept)
        self._held.append(text[len(kept) :])

    def take_held(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
