"""Writes the grammar, in llguidance's Lark, of a reply that must be JSON or a tool call."""

import json
from typing import Any

from warpdecode.server.constraints import Constraint
from warpdecode.server.conversation import Json, OutputSchema, ReplyFormat, Tool, ToolChoice
from warpdecode.server.errors import invalid
from warpdecode.server.schemas import branches, listed_values, properties, reference_depth
from warpdecode.server.syntax import (
    CALL_CLOSE,
    CALL_OPEN,
    FUNCTION_CLOSE,
    FUNCTION_OPEN,
    GRANITE_CALLS,
    PARAMETER_CLOSE,
    PARAMETER_OPEN,
    THINK_CLOSE,
    THINK_OPEN,
    CallSyntax,
    Thinking,
)
from warpdecode.server.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 128 * 2**10
# llguidance follows references by recursion. At 2,000 levels it overflows its stack and the
# process dies; at 1,000 it does not.
MAX_REFERENCE_DEPTH = 800
# Room for a line break and deep indentation, but not for a model to loop in.
_WHITESPACE = r"[ \t]|\n[ \t]{0,40}"
_VALUE_END = f"\n{PARAMETER_CLOSE}"


def reply_grammar(
    reply: ReplyFormat, choice: ToolChoice, output: Constraint | None, tokenizer: Tokenizer
) -> str | None:
    """None if the reply is free. A schema that llguidance cannot compile gets a 400."""
    if choice.mode == "required":
        output = None
    elif output is None:
        return None
    lark, answers = _Lark(tokenizer), []
    if output:
        lark.param = output.param
        if not isinstance(output, OutputSchema):
            raise invalid(output.param, "this server does not support it; leave it out.")
        answers.append(lark.json(output.schema, is_strict=True))
        lark.compile(answers[0])
    if reply.syntax:  # Beside an output schema, the model may still call a tool instead.
        lark.param = "tools"
        tools = [tool for tool in reply.tools if choice.name in (None, tool.name)]
        answers.append(_calls(lark, reply.syntax, tools, reply.allows_several_calls))
    return lark.compile(f"{_reasoning(lark, reply.thinking)} ({' | '.join(answers)})")


class _Lark:
    """Collects rules. Each method returns an expression to use in another rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.param = ""  # The field to blame.
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._size = 0

    def rule(self, body: str, attributes: str = "") -> str:
        self._size += len(body)
        if self._size > MAX_SCHEMA_BYTES:
            limit = f"{MAX_SCHEMA_BYTES // 2**10} KiB"
            raise invalid(
                self.param, f"the schema is larger than {limit}, the limit for a grammar."
            )
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def json(self, schema: Json, *, is_strict: bool) -> str:
        """Unless strict, keywords that llguidance lacks are passed over."""
        options = {"whitespace_pattern": _WHITESPACE, "lenient": not is_strict}
        options["coerce_one_of"] = not is_strict
        rule = self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")
        if reference_depth(schema) > MAX_REFERENCE_DEPTH:
            problem = f"the schema's references could nest over {MAX_REFERENCE_DEPTH} levels deep"
            raise invalid(self.param, f"{problem}; use fewer definitions.")
        return rule

    def token(self, marker: str) -> str | None:
        """To llguidance an added token is not text, so it has to be named by its id."""
        token_id = self._tokenizer.added.get(marker)
        return None if token_id is None else f"<[{token_id}]>"

    def marker(self, marker: str) -> str:
        return self.token(marker) or _literal(marker)

    def compile(self, start: str) -> str:
        from llguidance import LLMatcher

        grammar = "\n".join([f"start: {start}", *self._rules])
        if error := LLMatcher.validate_grammar(grammar):
            problem = error.partition("\n")[0].split("JSON schema: ")[-1][:400]
            raise invalid(self.param, f"the schema cannot be compiled: {problem}")
        return grammar


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _reasoning(lark: _Lark, thinking: Thinking) -> str:
    if thinking is Thinking.NEVER:
        return ""
    if close := lark.token(THINK_CLOSE):
        words = filter(None, ["/(?s:.+)/", lark.token(CALL_OPEN), lark.token(CALL_CLOSE)])
        rest = f"({' | '.join(words)})* {close}"
    else:
        rest = lark.rule(f"/(?s:.*)/ {_literal(THINK_CLOSE)}", "[lazy]")
    rest += r" /\n{1,2}/?"
    return rest if thinking is Thinking.OPEN else f"({lark.marker(THINK_OPEN)} {rest})?"


def _calls(lark: _Lark, syntax: CallSyntax, tools: list[Tool], allows_several: bool) -> str:
    write = _xml_call if syntax is CallSyntax.XML else _json_call
    call = lark.rule(" | ".join(write(lark, tool) for tool in tools))
    if syntax is CallSyntax.GRANITE:
        more = f'(", " {call})*' if allows_several else ""
        return f'{lark.marker(GRANITE_CALLS)} "[" {call} {more} "]"'
    call = lark.rule(rf'{lark.marker(CALL_OPEN)} "\n" {call} "\n" {lark.marker(CALL_CLOSE)}')
    return rf'{call} ("\n" {call})*' if allows_several else call


def _json_call(lark: _Lark, tool: Tool) -> str:
    head = _literal(f'{{"name": "{tool.name}", "arguments": ')
    schema = tool.parameters or {"additionalProperties": False}
    return f'{head} {lark.json(schema | {"type": "object"}, is_strict=tool.is_strict)} "}}"'


def _xml_call(lark: _Lark, tool: Tool) -> str:
    """Parameters come in the schema's order, as llguidance has them in JSON."""
    schema = next(iter(branches(tool.parameters, tool.parameters)), {})
    listed = schema.get("required")
    required = [name for name in listed if isinstance(name, str)] if type(listed) is list else []
    parameters = properties(schema, tool.parameters)
    parts = [_literal(f"{FUNCTION_OPEN}{tool.name}>\n")]
    for name in dict.fromkeys([*parameters, *required]):
        head = _literal(f"{PARAMETER_OPEN}{name}>\n")
        rule = lark.rule(rf'{head} ({_xml_value(lark, parameters.get(name), tool)}) "\n"')
        parts.append(rule if name in required else f"{rule}?")
    return lark.rule(" ".join([*parts, _literal(FUNCTION_CLOSE)]))


def _xml_value(lark: _Lark, schema: Any, tool: Tool) -> str:
    """A value with its closing tag. A string is written bare, and anything else as JSON."""
    shared = {
        key: tool.parameters[key] for key in ("$defs", "definitions") & tool.parameters.keys()
    }
    options = []
    for branch in branches(schema, tool.parameters):
        kind, values = branch.get("type"), listed_values(branch)
        if values is not None:
            texts = (value if isinstance(value, str) else json.dumps(value) for value in values)
            options += [_literal(text + _VALUE_END) for text in texts]
        elif kind in ("string", None):
            return _xml_text(lark, branch, tool)  # Free text can spell the other branches too.
        else:
            whole = shared | branch if kind in ("array", "object") else branch
            options.append(f"{lark.json(whole, is_strict=tool.is_strict)} {_literal(_VALUE_END)}")
    if not options:
        raise invalid("tools", f"a parameter of {tool.name} has a schema that no value fits.")
    return " | ".join(options)


def _xml_text(lark: _Lark, schema: Json, tool: Tool) -> str:
    if tool.is_strict and (unmet := schema.keys() & {"$ref", "allOf", "format", "not", "pattern"}):
        problem = f"this model's calls cannot be held to a parameter's {min(unmet)!r}"
        raise invalid("tools", f"{problem}; drop it from {tool.name}, or turn strict off.")
    least, most = (n if type(n := schema.get(k)) is int else "" for k in ("minLength", "maxLength"))
    return lark.rule(f"/(?s:.{{{least or 0},{most}}})/ {_literal(_VALUE_END)}", "[lazy]")
