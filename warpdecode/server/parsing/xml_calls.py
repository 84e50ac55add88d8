"""Reads the parameters of a Qwen3-Coder call, and passes them on as one JSON object."""

import re

from warpdecode.server.conversation import Json
from warpdecode.server.parsing.reader import Reader, Reading, Sink, Trimmed
from warpdecode.server.parsing.schemas import parameter_types, properties
from warpdecode.server.parsing.syntax import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
)
from warpdecode.server.parsing.xml_types import to_json, typed
from warpdecode.server.parsing.xml_values import (
    OpenValue,
    clean_name,
    find_end,
    without_wrong_closer,
)

_NAME = re.compile(r"[^<>\n]*")
_KEY = re.compile(r"[^<>=\n]*")
_CALL_ENDS = (FUNCTION_CLOSE, "</function_invocation>")
AFTER_VALUE = (PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
_TAGS = (PARAMETER_OPEN, "</parameter", FUNCTION_OPEN, "</function", CALL_OPEN, CALL_CLOSE)
_BEFORE_NEXT_CALL = f"{FUNCTION_CLOSE}\n{CALL_CLOSE}\n{CALL_OPEN}\n{FUNCTION_OPEN}"


def read_name(reader: Reader, opener: str) -> Reading[str]:
    """The name in a tag such as `<function=NAME>`, or "" if there is no such tag."""
    if not (yield from reader.accept(opener)):
        return ""
    name = clean_name((yield from reader.span(_KEY if opener == PARAMETER_OPEN else _NAME)))
    if (yield from reader.accept(">", "=")):
        return name
    # The model sometimes drops the `>`. With a space, the line may hold the value too.
    return name if " " not in name and (yield from reader.sees("\n")) else ""


def read_arguments(reader: Reader, schema: Json, sink: Sink) -> Reading[bool]:
    """Say whether the call is whole. One that breaks off is left as unfinished JSON.

    What was read of the place where it broke is then in the reader's recording.
    """
    sink("{")
    values: dict[str, str] = {}
    listed = properties(schema, schema)
    while True:
        reader.record()
        yield from reader.space()
        if (yield from _read_call_end(reader, has_values=bool(values))):
            reader.stop_recording()
            sink("}")
            return True
        if not (name := (yield from read_name(reader, PARAMETER_OPEN))):
            return False
        is_framed = bool((yield from reader.accept("\n")))
        if name in values:  # A value ends before a repeated name only if the value repeats too.
            repeats = (f"{values[name]}{frame}{PARAMETER_CLOSE}" for frame in ("\n", ""))
            if not (yield from reader.accept(*repeats)):
                return False
            continue
        reader.stop_recording()
        sink(f"{', ' if values else ''}{to_json(name)}: ")
        value = OpenValue(name, is_framed, values, listed)
        text = yield from _read_typed(reader, value, schema, sink)
        if text is None:
            return False
        values[name] = text


def _read_call_end(reader: Reader, *, has_values: bool) -> Reading[bool]:
    if (yield from reader.accept(*_CALL_ENDS)) or (yield from reader.sees(CALL_CLOSE)):
        return True
    return has_values and not (yield from reader.peek()) and not reader.is_cut


def _read_typed(reader: Reader, value: OpenValue, schema: Json, sink: Sink) -> Reading[str | None]:
    """A string is passed on as it comes, and any other value once it is whole."""
    if parameter_types(schema, value.name) == {"string"}:
        sink('"')
        text, is_whole = yield from _read_value(reader, value, lambda t: sink(to_json(t)[1:-1]))
        sink('"' if is_whole else "")
    else:
        text, is_whole = yield from _read_value(reader, value, lambda _: None)
        types = parameter_types(schema, value.name, text)
        sink(typed(text, types) if is_whole else to_json(text)[:-1])
    return text if is_whole else None


def _read_value(reader: Reader, value: OpenValue, sink: Sink) -> Reading[tuple[str, bool]]:
    """Return the text without the newline that frames each end, and whether it was closed."""
    pieces: list[str] = []

    def add(text: str) -> None:
        pieces.append(text)
        sink(text)

    lines = Trimmed(add, "\n")
    yield from reader.until((*_TAGS, f"</{value.name}>"), lines)
    held = lines.take_held()
    is_in_place = held or not pieces or not value.is_framed
    if is_in_place and (yield from _read_plain_closer(reader, value)):
        add(held.removesuffix("\n"))
        return "".join(pieces), True
    # Only the rest of the output can tell whether this tag is the call's own.
    sent = "".join(pieces)
    output = sent + held + (yield from reader.rest())
    end = find_end(output, value, is_cut=reader.is_cut)
    if end is None:
        add(output[len(sent) :])
        return output, False
    text = output[:end].removesuffix("\n")
    reader.put_back(output[end:])
    if not (yield from reader.accept(PARAMETER_CLOSE)):
        text = without_wrong_closer(text, value.name)
    add(text[len(sent) :])
    return text, True


def _read_plain_closer(reader: Reader, value: OpenValue) -> Reading[bool]:
    """The usual case, which needs no waiting: a closer, and then a new parameter or a new call."""
    reader.record()
    is_closer = False
    if (yield from reader.accept(f"{PARAMETER_CLOSE}\n")):
        name = yield from read_name(reader, PARAMETER_OPEN)
        is_closer = (
            value.is_new(name) if name else bool((yield from reader.sees(_BEFORE_NEXT_CALL)))
        )
    reader.put_back(reader.stop_recording().removeprefix(PARAMETER_CLOSE if is_closer else ""))
    return is_closer
