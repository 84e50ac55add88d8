"""Writes the grammar of a forced call in Qwen3-Coder's syntax."""

import json
import re
from typing import Any

from warpdecode.server.conversation import Json, Tool
from warpdecode.server.grammar.lark import Lark, literal
from warpdecode.server.grammar.limits import check_schema
from warpdecode.server.parsing import syntax
from warpdecode.server.parsing.schemas import branches, listed_values, properties

_VALUE_END = f"\n{syntax.PARAMETER_CLOSE}"
_ANY_TEXT, _NAME = "/(?s:.*)/", r"/[^<>\s\"']+/"
# Some templates write past calls with these, so the model does too.
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
# The keywords that llguidance does not see, because this module writes these two levels itself.
_UNMET_ANYWHERE = {"$ref", "allOf", "if", "not"}
_UNMET_IN_TEXT = _UNMET_ANYWHERE | {"format", "pattern"}
_UNMET_IN_CALL = _UNMET_ANYWHERE | {
    *("const", "dependencies", "dependentRequired", "dependentSchemas", "enum"),
    *("maxProperties", "minProperties", "patternProperties", "propertyNames"),
}


def xml_call(lark: Lark, tool: Tool) -> str:
    """Parameters come in the schema's order, as llguidance has them in JSON."""
    check_schema(tool.parameters)
    forms = [_parameters(lark, form, tool) for form in branches(tool.parameters, tool.parameters)]
    head = literal(f"{syntax.FUNCTION_OPEN}{tool.name}>\n")
    return lark.rule(f"{head} ({' | '.join(forms)}) {literal(syntax.FUNCTION_CLOSE)}")


def _parameters(lark: Lark, schema: Json, tool: Tool) -> str:
    _refuse_unmet(schema, _UNMET_IN_CALL, tool)
    listed = schema.get("required")
    required = [name for name in listed if isinstance(name, str)] if type(listed) is list else []
    known, others = properties(schema, tool.parameters), schema.get("additionalProperties")
    parts = []
    for name in dict.fromkeys([*known, *required]):
        if known.get(name) is not False:
            head = literal(f"{syntax.PARAMETER_OPEN}{name}>\n")
            rule = lark.rule(rf'{head} ({_value(lark, known.get(name, others), tool)}) "\n"')
            parts.append(rule if name in required else f"{rule}?")
    if others not in (None, False) or (others is None and schema and "properties" not in schema):
        taken = " | ".join(map(literal, ["", *known, *required]))
        other_name = f"({_NAME} & ~({taken}))"
        head = lark.rule(rf'{literal(syntax.PARAMETER_OPEN)} {other_name} ">\n"', "[lazy]")
        parts.append(rf'({head} ({_value(lark, others, tool)}) "\n")*')
    return " ".join(parts)


def _value(lark: Lark, schema: Any, tool: Tool) -> str:
    """A value with its closing tag. A string is written bare, and anything else as JSON."""
    texts, options = [], []
    for branch in branches(schema, tool.parameters):
        if (values := listed_values(branch)) is not None:
            texts += [value if isinstance(value, str) else json.dumps(value) for value in values]
            texts += [str(value) for value in values if isinstance(value, bool | None)]
        elif branch.get("type") in ("string", None):
            return _text(lark, branch, tool)  # Free text can spell the other branches too.
        else:
            whole = lark.json(_standalone(branch, tool.parameters), is_strict=tool.is_strict)
            options.append(f"{whole} {literal(_VALUE_END)}")
            if not branch.keys() & _UNMET_ANYWHERE:
                texts += _PYTHON_WORDS.get(str(branch["type"]), ())
    if texts:  # As one lexeme, however many there are.
        options.append(
            lark.rule(f"({' | '.join(map(literal, texts))}) {literal(_VALUE_END)}", "[lazy]")
        )
    if not options:
        raise ValueError(f"a parameter of {tool.name} has a schema that no value fits")
    return " | ".join(options)


def _standalone(schema: Json, root: Json) -> Json:
    """A part of `root` as a schema of its own, with what its references point to."""
    if '"$ref": "#' not in json.dumps(schema):
        return schema
    used = set(re.findall(r'"\$ref": "#/?([^/"]*)', json.dumps(root)))
    kept = {key: value for key, value in root.items() if key in used or "" in used}
    text = json.dumps(schema | {"$defs": {"root": kept}})
    return dict(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))


def _text(lark: Lark, schema: Json, tool: Tool) -> str:
    _refuse_unmet(schema, _UNMET_IN_TEXT, tool)
    least, most = (n if type(n := schema.get(k)) is int else "" for k in ("minLength", "maxLength"))
    if least or most != "":  # Only a single lexeme can count characters.
        return lark.rule(f"/(?s:.{{{least or 0},{most}}})/ {literal(_VALUE_END)}", "[lazy]")
    return _free_text(lark)


def _free_text(lark: Lark) -> str:
    """It may hold added tokens and whole parameters, and a closing tag that no tag follows."""
    to_opener = lark.rule(rf"{_ANY_TEXT} {literal(syntax.PARAMETER_OPEN)} /[^<>\n]+>\n/", "[lazy]")
    to_closer = lark.rule(f"{_ANY_TEXT} {literal(syntax.PARAMETER_CLOSE)}", "[lazy]")
    to_end = lark.rule(f"{_ANY_TEXT} {literal(_VALUE_END)}", "[lazy]")
    to_more_text = lark.rule(r"/\s*[^<\s]/", "[lazy]")
    to_marker = f"/(?s:.+)/? {marker} | " if (marker := lark.any_marker()) else ""
    quoted = lark.rule(f"{to_marker}{to_opener} quoted* {to_closer}", name="quoted")
    return lark.rule(f"({quoted} | {to_end} {to_more_text})* {to_end}")


def _refuse_unmet(schema: Json, keywords: set[str], tool: Tool) -> None:
    if tool.is_strict and (unmet := schema.keys() & keywords):
        problem = f"this model's calls cannot be held to {min(unmet)!r} there"
        raise ValueError(f"{problem}; drop it from {tool.name}, or turn strict off")
