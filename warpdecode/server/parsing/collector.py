"""Holds the text of one reply, and turns what the readers of a syntax find in it into events."""

import uuid

from warpdecode.server.conversation import ReplyFormat
from warpdecode.server.events import Event, Text, ToolArguments, ToolStart
from warpdecode.server.parsing.reader import Reader, Reading, Trimmed


class Collector:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self.reader = Reader()
        self.schemas = {tool.name: tool.parameters for tool in reply_format.tools}
        self.text = Trimmed(self.add_text)  # Whitespace around a call is not part of the answer.
        self.events: list[Event] = []
        self.num_calls = self.num_whole_calls = 0
        self.ends_in_call = False
        self._format = reply_format

    def skip(self, *closers: str) -> Reading[bool]:
        """Step over a tag that follows a call's arguments, and say whether it was there."""
        self.text((yield from self.reader.space()))
        if closer := (yield from self.reader.accept(*closers)):
            self.text.take_held()
        return bool(closer)

    @property
    def has_enough_calls(self) -> bool:
        return self.num_calls > 0 and not self._format.allows_several_calls

    def start_call(self, name: str) -> None:
        self.reader.stop_recording()
        self.text.take_held()
        self.ends_in_call = True
        # Claude Code drops a call whose id it has seen in an earlier turn.
        call_id = f"call_{uuid.uuid4().hex[:24]}"
        self.events.append(ToolStart(self.num_calls, call_id, name))
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        if text:
            self.events.append(ToolArguments(self.num_calls - 1, text))

    def add_text(self, text: str) -> None:
        if text:
            self.ends_in_call = False
            self.events.append(Text(text))
