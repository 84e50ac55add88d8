"""Tools, and calls to them as each model writes them."""

import json

from warpdecode.server.conversation import CallSyntax

EDIT_SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Où <écrire> & 'quoi'"},
        "text": {"type": "string"},
        "line": {"type": "integer"},
        "force": {"type": "boolean"},
        "ranges": {"type": "array", "items": {"$ref": "#/$defs/range"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"range": {"type": "object", "properties": {"to": {"type": "number"}}}},
}
EDIT = {"name": "edit", "description": "Change un fichier", "parameters": EDIT_SCHEMA}
CHAT_TOOLS = [{"type": "function", "function": f} for f in (EDIT, {"name": "now"})]
ARGUMENTS = {"path": "123", "text": '\n\t"é🦩" \\ {\n\n', "line": 5, "force": True}
ARGUMENTS |= {"ranges": [{"to": 1.5}]}


def written(syntax, *calls):
    """Each call is (name, arguments)."""
    objects = [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in calls]
    if syntax is CallSyntax.GRANITE:
        return f"<|tool_call|>[{', '.join(objects)}]"
    bodies = objects if syntax is CallSyntax.JSON else [_xml(*call) for call in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _xml(name, arguments):
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in texts.items())
    return f"<function={name}>\n{parameters}</function>"
