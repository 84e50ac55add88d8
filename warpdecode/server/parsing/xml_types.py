"""Turns a Qwen3-Coder value, which is untyped text, into JSON of a type that its schema allows."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

from warpdecode.server.body import parse_json
from warpdecode.server.parsing.schemas import type_name

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # The template writes these.


def typed(text: str, types: set[str]) -> str:
    """Text that is not of the parameter's type stays a string, for the client to complain of."""
    with suppress(ValueError):
        if "string" not in types:
            return _repaired(text.strip())
        # It may be meant as text, as `1.10` is. Convert only what would be written back the same.
        written = _PYTHON_WORDS.get(text, text)
        parsed = parse_json(written)
        kind = type_name(parsed)
        fits = kind in types or (kind == "integer" and "number" in types)
        if fits and kind != "string" and to_json(parsed) == written:
            return written
    return to_json(text)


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
        return to_json(parse_json(json.dumps(_loosely(text))))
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


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
