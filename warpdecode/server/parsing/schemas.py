"""Looks into a tool's JSON schema. Clients send all sorts, so no shape is taken for granted."""

from typing import Any

from warpdecode.server.conversation import Json

_TYPE_NAMES = {
    bool: "boolean",
    dict: "object",
    float: "number",
    int: "integer",
    list: "array",
    str: "string",
}
_ALL_TYPES = frozenset([*_TYPE_NAMES.values(), "null"])
_MAX_COPIED_KEYS = 4096  # In spelling one schema out: references may form a cycle.


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def properties(schema: Json, root: Json) -> Json:
    """The parameters that an object schema lists, through references and unions."""
    listed = (_as_object(branch.get("properties")) for branch in branches(schema, root))
    return {name: item for part in listed for name, item in part.items()}


def parameter_types(root: Json, name: str, text: str | None = None) -> set[str]:
    """The JSON types that a parameter may have, which is all of them if the schema does not say.

    Given its `text`, a list of allowed strings counts only if that is one of them.
    """
    objects = _with_all_of(branches(root, root), root)
    schemas = [listed[name] for o in objects if name in (listed := _as_object(o.get("properties")))]
    if not schemas:  # A client's patterns are not run, since one could take for ever.
        schemas = [s for o in objects for s in _as_object(o.get("patternProperties")).values()]
        schemas += [o["additionalProperties"] for o in objects if o.get("additionalProperties")]
    types: set[str] = set()
    for branch in branches({"anyOf": schemas}, root):
        stated = set[str]().union(*map(_stated_types, _with_all_of([branch], root))) or _ALL_TYPES
        values = listed_values(branch)
        is_unlisted = text is not None and values is not None and text not in values
        types |= stated - {"string"} if is_unlisted else stated
    return types or set(_ALL_TYPES)


def _with_all_of(schemas: list[Json], root: Json) -> list[Json]:
    parts = [part for s in schemas if isinstance(s.get("allOf"), list) for part in s["allOf"]]
    return schemas + (branches({"anyOf": parts}, root) if parts else [])


def _stated_types(schema: Json) -> set[str]:
    if (kind := str(schema.get("type")).lower()) in _ALL_TYPES:  # Gemini's tools use capitals.
        return {kind, "null"} if schema.get("nullable") is True else {kind}
    if values := listed_values(schema):
        return set(map(type_name, values))
    return {kind for key, kind in (("properties", "object"), ("items", "array")) if key in schema}


def listed_values(schema: Json) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def branches(schema: Any, root: Json) -> list[Json]:
    """Spell a schema out as alternatives, none of which is a reference, union or list of types."""
    found: list[Json] = []
    waiting, budget = [schema], _MAX_COPIED_KEYS
    while waiting:
        branch = _as_object(waiting.pop())
        keyword, options = _options(branch, root)
        if not keyword:
            found.append(branch)
        elif (budget := budget - sum(len(branch) + len(option) for option in options)) >= 0:
            rest = {key: value for key, value in branch.items() if key != keyword}
            waiting += [rest | option for option in reversed(options)]
        else:
            break
    return found


def _as_object(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else {}


def _options(schema: Json, root: Json) -> tuple[str, list[Json]]:
    """The first keyword that stands for other schemas, or "", and those schemas."""
    for keyword in ("$ref", "anyOf", "oneOf", "allOf", "type"):
        match keyword, schema.get(keyword):
            case "$ref", str(pointer) if (target := _resolve(pointer, root)) is not None:
                options = [target]
            case "anyOf" | "oneOf", list(options):
                pass
            case "allOf", [only]:
                options = [only]
            case "type", list(kinds):
                options = [{"type": kind} for kind in kinds if isinstance(kind, str)]
            case _:
                continue
        return keyword, list(map(_as_object, options))
    return "", []


def _resolve(pointer: str, root: Json) -> Any:
    start, *steps = pointer.split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
