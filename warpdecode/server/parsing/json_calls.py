"""Reads the tool calls of Qwen3 and Granite, which are `{"name": ..., "arguments": {...}}`."""

import json
import re
from contextlib import suppress

from warpdecode.server.body import parse_json
from warpdecode.server.parsing.collector import Collector
from warpdecode.server.parsing.reader import Reader, Reading, Sink
from warpdecode.server.parsing.syntax import CALL_CLOSE, CALL_OPEN, GRANITE_CALLS

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*')
_BETWEEN_STRINGS = re.compile(r'[^{}"<]*')
_IN_STRING = re.compile(r'[^"\\]*')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(32)}  # Models write these bare.


def read_calls(found: Collector) -> Reading[None]:
    """From the marker that opens them, read one call or a list of calls."""
    reader = found.reader
    reader.record()
    yield from reader.accept(CALL_OPEN, GRANITE_CALLS)
    yield from reader.space()
    is_list = yield from reader.accept("[")
    while (yield from _read_call(reader, found.start_call, found.add_arguments)):
        found.num_whole_calls += 1
        if found.has_enough_calls:
            return
        yield from found.skip("}")
        reader.record()
        yield from reader.space()
        if not (is_list and (yield from reader.accept(","))):
            found.text(reader.stop_recording())
            if is_list:
                yield from found.skip("]")
            yield from found.skip(CALL_CLOSE)
            return
    found.text(reader.stop_recording())


def _read_call(reader: Reader, start: Sink, add_arguments: Sink) -> Reading[bool]:
    """Say whether a whole call was read. If it streamed, its own closing brace is still unread."""
    yield from reader.space()
    if not (yield from reader.accept("{")):
        return False
    pieces = ["{"]
    brace = yield from _read_to_brace(reader, pieces.append)
    if brace == "{" and (head := _HEAD.fullmatch("".join(pieces))):
        start(head[1])
        return (yield from _read_braces(reader, add_arguments, depth=0))
    # Any other layout is rare, and is read whole.
    yield from _read_braces(reader, pieces.append, depth=1)
    if call := _whole_call("".join(pieces)):
        start(call[0])
        add_arguments(call[1])
    return call is not None


def _whole_call(text: str) -> tuple[str, str] | None:
    with suppress(ValueError):
        call = parse_json(text)
        name, arguments = call.pop("name", None), call.pop("arguments", None)
        if arguments is None:
            arguments = call.pop("parameters", {})
        if isinstance(arguments, str):
            arguments = parse_json(arguments)
        if name and isinstance(name, str) and isinstance(arguments, dict) and not call:
            return name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return None


def _read_braces(reader: Reader, sink: Sink, depth: int) -> Reading[bool]:
    """Pass text on until the braces balance, and say whether they did."""
    while brace := (yield from _read_to_brace(reader, sink)):
        sink((yield from reader.character()))
        depth += 1 if brace == "{" else -1
        if depth == 0:
            return True
    return False


def _read_to_brace(reader: Reader, sink: Sink) -> Reading[str]:
    """Return the next brace outside strings, unread, or "" if a tag or the end comes first."""
    while True:
        yield from reader.stream(_BETWEEN_STRINGS, sink)
        ahead = yield from reader.peek()
        if ahead != '"':
            return ahead.strip("<")
        sink((yield from reader.character()))
        yield from _read_rest_of_string(reader, sink)


def _read_rest_of_string(reader: Reader, sink: Sink) -> Reading[None]:
    while True:
        yield from reader.stream(_IN_STRING, lambda text: sink(text.translate(_ESCAPES)))
        if not (yield from reader.accept("\\")):
            break
        sink("\\" + (yield from reader.character()))
    if (yield from reader.accept('"')):
        sink('"')
