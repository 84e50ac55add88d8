"""Reads Qwen3-Coder's tool calls: `<function=NAME>`, then a `<parameter=NAME>` for each value.

The values are untyped text. They get their types from the tool's schema, and go out as JSON.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from warpdecode.server.body import parse_json
from warpdecode.server.conversation import Json
from warpdecode.server.parsing import json_calls, xml_value_end
from warpdecode.server.parsing.collector import Collector
from warpdecode.server.parsing.reader import Reader, Reading, Sink, Trimmed
from warpdecode.server.parsing.schemas import parameter_types, properties, type_name
from warpdecode.server.parsing.syntax import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
)
from warpdecode.server.parsing.xml_value_end import OpenValue

_NAME = re.compile(r"[^<>\n]*")
_KEY = re.compile(r"[^<>=\n]*")
_REST = re.compile(r".*", re.DOTALL)
_CALL_ENDS = (FUNCTION_CLOSE, "</function_invocation>")
_AFTER_VALUE = (PARAMETER_OPEN, FUNCTION_CLOSE, CALL_CLOSE)
_TAGS = (PARAMETER_OPEN, "</parameter", FUNCTION_OPEN, "</function", CALL_OPEN, CALL_CLOSE)
_BEFORE_NEXT_CALL = f"{FUNCTION_CLOSE}\n{CALL_CLOSE}\n{CALL_OPEN}\n{FUNCTION_OPEN}"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The template writes these.


def read_call(found: Collector) -> Reading[None]:
    """From the marker that opens it, read one call."""
    reader = found.reader
    reader.record()
    has_opener = yield from reader.accept(CALL_OPEN)
    yield from reader.space()
    if (yield from reader.sees("{")):  # The model slips into Qwen3's syntax at times.
        reader.put_back(reader.stop_recording())
        yield from json_calls.read_calls(found)
        return
    name = yield from _read_name(reader, FUNCTION_OPEN)
    is_call = bool(name and has_opener)
    if name in found.schemas and not has_opener:
        # Qwen3-Coder often omits the opener, but prose about the syntax must stay prose.
        yield from reader.space()
        is_call = bool((yield from reader.sees(*_AFTER_VALUE)))
    if not is_call:
        found.text(reader.stop_recording())
        return
    found.start_call(name)
    schema = found.schemas.get(name, {})
    if (yield from _read_arguments(reader, schema, found.add_arguments)):
        found.num_whole_calls += 1
    found.text(reader.stop_recording())
    if not found.has_enough_calls:
        while (yield from found.skip(CALL_CLOSE, FUNCTION_CLOSE)):  # The model may double them.
            pass


def _read_name(reader: Reader, opener: str) -> Reading[str]:
    """The name in a tag such as `<function=NAME>`, or "" if there is no such tag."""
    if not (yield from reader.accept(opener)):
        return ""
    written = yield from reader.read_run(_KEY if opener == PARAMETER_OPEN else _NAME)
    name = xml_value_end.clean_name(written)
    if (yield from reader.accept(">", "=")):
        return name
    # The model sometimes drops the `>`. With a space, the line may hold the value too.
    return name if " " not in name and (yield from reader.sees("\n")) else ""


def _read_arguments(reader: Reader, schema: Json, sink: Sink) -> Reading[bool]:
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
        if not (name := (yield from _read_name(reader, PARAMETER_OPEN))):
            return False
        is_framed = bool((yield from reader.accept("\n")))
        if name in values:  # A value ends before a repeated name only if the value repeats too.
            repeats = (f"{values[name]}{frame}{PARAMETER_CLOSE}" for frame in ("\n", ""))
            if not (yield from reader.accept(*repeats)):
                return False
            continue
        reader.stop_recording()
        sink(f"{', ' if values else ''}{_to_json(name)}: ")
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
        text, is_whole = yield from _read_value(reader, value, lambda t: sink(_to_json(t)[1:-1]))
        sink('"' if is_whole else "")
    else:
        text, is_whole = yield from _read_value(reader, value, lambda _: None)
        types = parameter_types(schema, value.name, text)
        sink(_typed(text, types) if is_whole else _to_json(text)[:-1])
    return text if is_whole else None


def _read_value(reader: Reader, value: OpenValue, sink: Sink) -> Reading[tuple[str, bool]]:
    """Return the text without the newline that frames each end, and whether it was closed."""
    pieces: list[str] = []

    def add(text: str) -> None:
        pieces.append(text)
        sink(text)

    trimmed = Trimmed(add, "\n")
    yield from reader.until((*_TAGS, f"</{value.name}>"), trimmed)
    held = trimmed.take_held()
    is_in_place = held or not pieces or not value.is_framed
    if is_in_place and (yield from _read_plain_closer(reader, value)):
        add(held.removesuffix("\n"))
        return "".join(pieces), True
    # Only the rest of the output can tell whether this tag is the call's own.
    sent = "".join(pieces)
    output = sent + held + (yield from reader.read_run(_REST))
    end = xml_value_end.find_end(output, value, is_cut=reader.is_cut)
    if end is None:
        add(output[len(sent) :])
        return output, False
    text = output[:end].removesuffix("\n")
    reader.put_back(output[end:])
    if not (yield from reader.accept(PARAMETER_CLOSE)):
        text = xml_value_end.without_wrong_closer(text, value.name)
    add(text[len(sent) :])
    return text, True


def _read_plain_closer(reader: Reader, value: OpenValue) -> Reading[bool]:
    """The usual case, which needs no waiting: a closer, and then a new parameter or a new call."""
    reader.record()
    is_closer = False
    if (yield from reader.accept(f"{PARAMETER_CLOSE}\n")):
        name = yield from _read_name(reader, PARAMETER_OPEN)
        is_closer = (
            value.is_new(name) if name else bool((yield from reader.sees(_BEFORE_NEXT_CALL)))
        )
    reader.put_back(reader.stop_recording().removeprefix(PARAMETER_CLOSE if is_closer else ""))
    return is_closer


def _typed(text: str, types: set[str]) -> str:
    """A value's text as JSON of one of these types, or as a string for the client to reject."""
    with suppress(ValueError):
        if "string" not in types:
            return _repaired(text.strip())
        # It may be meant as text, as `1.10` is. Convert only what would be written back the same.
        written = _PYTHON_WORDS.get(text, text)
        parsed = parse_json(written)
        kind = type_name(parsed)
        fits = kind in types or (kind == "integer" and "number" in types)
        if fits and kind != "string" and _to_json(parsed) == written:
            return written
    return _to_json(text)


def _repaired(text: str) -> str:
    """JSON stays as it was written. The model also writes Python, and bare line breaks."""
    with suppress(ValueError):
        parse_json(text, is_finite=True)
        return text
    if text.lower() in ("true", "false", "null", "none"):
        return text.lower().replace("none", "null")
    if not text.startswith(("[", "{", "(")):
        raise ValueError("not a list or an object")
    try:
        return _to_json(parse_json(json.dumps(_loosely(text))))
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError("not a literal that JSON can hold") from error


def _loosely(text: str) -> Any:
    with suppress(ValueError):
        return json.loads(text, strict=False)
    with warnings.catch_warnings(action="ignore"):  # Of escapes such as `\d`, which stay.
        return ast.literal_eval(_JsonWords().visit(ast.parse(text, mode="eval")))


class _JsonWords(ast.NodeTransformer):
    """Reads `true`, `false` and `null` in Python. Any other name raises ValueError."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(json.loads(node.id))


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
