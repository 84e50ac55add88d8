"""Turns any content of a message into text.

A client resends its whole history with every turn, so one refused part would end a session for
good. Media become a note, and a part of an unknown type is shown as JSON.
"""

import base64
import json
import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

from warpdecode.server.conversation import Json

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "image"),
    **dict.fromkeys(("document", "file", "input_file"), "file"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video"), "video"),
}
_TEXT_TYPE = re.compile(r"text/|application/(?:json|xml|(?:x-)?yaml|javascript)\b")
_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")
_ENCODED = re.compile(r"(?:data:[^,]{0,200},)?[A-Za-z0-9+/_=-]{1000,}")
_UNSHOWN_KEYS = ("id", "cache_control", "signature", "encrypted_content", "encrypted_index")


def part_text(part: Any) -> str:
    """For content that may only be text."""
    match part:
        case str(text):
            return text
        case {"type": kind, "text": str(text)} if kind in _TEXT_PARTS:
            return text
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            raise ValueError(f"takes only text, not a part of type {kind[:40]!r}")
    raise ValueError('each part must be {"type": "text", "text": "..."}')


def any_part_text(part: Any) -> str:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} is now available."
        case {"type": str(kind)} if kind in _MEDIA:
            document = _document_text(part)
            return _omitted(_MEDIA[kind]) if document is None else document
        case {"type": str(kind)} if kind not in _TEXT_PARTS:
            return as_json(part)
        case dict() if "type" not in part:  # A tool's own data.
            return json.dumps(part, ensure_ascii=False)
    return part_text(part)


def join_parts(value: Any) -> Any:
    if isinstance(value, dict):
        return any_part_text(value)
    return "\n".join(map(any_part_text, value)) if isinstance(value, list) else value


def as_json(item: Json) -> str:
    """What a model can read of an item. With `<` escaped, no marker in it can become a token."""
    return json.dumps(_readable(item), ensure_ascii=False).replace("<", r"\u003c")


def _omitted(kind: str) -> str:
    return f"[{kind} omitted: you cannot see it, because you can read only text]"


def _readable(value: Any) -> Any:
    match value:
        case {"type": str(kind)} if kind in _MEDIA:
            return any_part_text(value)
        case dict():
            return {key: _readable(item) for key, item in value.items() if key not in _UNSHOWN_KEYS}
        case list():
            return [_readable(item) for item in value]
        case str() if _ENCODED.fullmatch(value):  # It could fill the context.
            return _omitted("file")
    return value


def _document_text(part: Json) -> str | None:
    """A plain-text document's name and text."""
    part = part["file"] if isinstance(part.get("file"), dict) else part  # Chat nests it.
    text = None
    match part:
        case {"source": {"type": "text", "data": str(data)}}:
            text = data
        case {"source": {"type": "content", "content": str() | list() as content}}:
            text = join_parts(content)
        case {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            text = _decoded(media_type, data)
        case {"file_data": str(url)} if head := _DATA_URL.match(url):
            text = _decoded(head[1], url[head.end() :])
    if text is None:
        return None
    labels = (part.get(key) for key in ("title", "filename", "context"))
    return "\n".join([*(label for label in labels if isinstance(label, str) and label), text])


def _decoded(media_type: str, data: str) -> str | None:
    with suppress(ValueError):
        if _TEXT_TYPE.match(media_type):
            return base64.b64decode(data).decode("utf-8-sig", errors="replace")
    return None


AnyText = Annotated[str, BeforeValidator(join_parts, json_schema_input_type=str | list[str | Json])]
