"""Turns the bytes of a request into a checked object, or into a 4xx that names the fault."""

import json
import math
import re
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError, invalid

MAX_BODY_BYTES = 32 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_VALUES, MAX_JSON_CONTAINERS = 2**21, 2**17

# An escaped backslash and a whole pair are matched only to step over them.
_LONE_SURROGATE = re.compile(
    r"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


class Fields(BaseModel):
    """An object in a request. Unknown fields are ignored, and null means absent."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Json:
        if not isinstance(value, dict):
            raise ValueError("must be an object")
        return {name: item for name, item in value.items() if item is not None}


FieldsT = TypeVar("FieldsT", bound=Fields)


def parse_body(raw: bytearray) -> Json:
    """Pydantic's parser is three times as fast. `parse_json` mends or explains what it refuses."""
    if len(raw) < MAX_JSON_VALUES and raw.count(b"[") + raw.count(b"{") <= MAX_JSON_CONTAINERS:
        with suppress(ValueError):
            payload = from_json(raw, cache_strings=False)  # Its cache would keep clients' text.
            if isinstance(payload, dict) and not _is_too_deep(payload):
                return payload
    try:
        payload = parse_json(raw.decode(json.detect_encoding(raw)))
    except UnicodeDecodeError as error:
        raise ApiError(f"The request body is not valid UTF-8 at byte {error.start}.") from None
    except ValueError as error:
        raise ApiError(f"The request body is not valid JSON: {error}.") from None
    if not isinstance(payload, dict):
        raise ApiError("The request body must be a JSON object.")
    return payload


def parse_json(text: str, *, is_finite: bool = False) -> Any:
    """Parse JSON within the limits. NaN and infinities are allowed, unless `is_finite`.

    Half a surrogate pair becomes U+FFFD, since a client would resend it with every later turn.
    """
    if _is_crowded(text) and _is_crowded(_without_strings(text)):
        raise ValueError(
            f"it has too many parts; the limits are {MAX_JSON_CONTAINERS} arrays and objects, "
            f"and {MAX_JSON_VALUES} values"
        )
    text = _LONE_SURROGATE.sub(lambda match: r"\ufffd" if match[1] else match[0], text)
    with suppress(RecursionError):
        value = _FINITE_JSON.decode(text) if is_finite else json.loads(text)
        if not _is_too_deep(value):
            return value
    raise ValueError(f"it is nested too deeply; the limit is {MAX_JSON_DEPTH} levels")


def _is_crowded(text: str) -> bool:
    """Parsing holds the GIL, so a body of millions of parts would stop every stream for seconds."""
    return (
        text.count(",") >= MAX_JSON_VALUES
        or text.count("[") + text.count("{") > MAX_JSON_CONTAINERS
    )


def _without_strings(text: str) -> str:
    """A value and its key have four quotes at most, so strings past the limit are left in."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    return "".join(unescaped.split('"', 4 * MAX_JSON_VALUES)[::2])


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


# Built once, since every turn parses the arguments of all past calls.
_FINITE_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_JSON_DEPTH + 1):
        items = chain.from_iterable(c.values() if isinstance(c, dict) else c for c in level)
        if not (level := [item for item in items if isinstance(item, (dict, list))]):
            return False
    return True


def validate(fields: type[FieldsT], payload: Json) -> FieldsT:
    try:
        return fields.model_validate(payload)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        steps = (step for step in first["loc"] if step != "[key]")
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] == "union_tag_invalid":
            tag, known = first["ctx"]["tag"][:40], first["ctx"]["expected_tags"]
            problem = f"this server does not support the type {tag!r}, only {known}"
        refusal = invalid(path[1:], f"{problem[0].lower()}{problem[1:]}.")
        if "[key]" in first["loc"]:  # The path then ends in the client's own text.
            refusal.logged_as(f"{first['loc'][0]}: one of its keys is not valid.")
        raise refusal from None
