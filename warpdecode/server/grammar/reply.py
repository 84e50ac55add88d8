"""Writes the grammar of a reply that must fit a constraint or be a tool call."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

from warpdecode.server.conversation import CallSyntax, Constraint, ReplyFormat, Thinking, Tool
from warpdecode.server.errors import invalid
from warpdecode.server.grammar import gbnf
from warpdecode.server.grammar.forced_xml import xml_call
from warpdecode.server.grammar.lark import Lark, literal
from warpdecode.server.parsing import syntax
from warpdecode.server.tokenizer import Tokenizer

MAX_SCHEMA_BYTES = 128 * 2**10


def reply_grammar(
    reply: ReplyFormat, output: Constraint | None, tokenizer: Tokenizer
) -> str | None:
    """None if the reply is free. Whatever the engine could not follow gets a 400."""
    if output is None and not reply.forced_tools:
        return None
    lark, answers = Lark(tokenizer), []
    if output:
        with _blaming(output.param):
            answers.append(_answer(lark, output))
            lark.check(answers[0])
    if reply.forced_tools:  # The call is made, so there is no answer to constrain.
        lark, answers = Lark(tokenizer), []
    if reply.syntax:  # Beside a constraint, the model may still call a tool instead.
        with _blaming("tools"):
            answers.append(_calls(lark, reply))
            lark.check(" | ".join(answers))
    return lark.grammar(f"{_reasoning(lark, reply.thinking)} ({' | '.join(answers)})")


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        refusal = invalid(param, f"{str(error).rstrip('.:')}.")
        raise refusal.logged_as(f"{param}: it is not a usable schema or grammar.") from None
    except RecursionError:
        raise invalid(param, "it is nested too deeply.") from None


def _check_size(source: object) -> None:
    if len(json.dumps(source, ensure_ascii=False).encode()) > MAX_SCHEMA_BYTES:
        limit_kib = MAX_SCHEMA_BYTES // 2**10
        raise ValueError(f"it is larger than {limit_kib} KiB, the limit for a grammar")


def _answer(lark: Lark, output: Constraint) -> str:
    source, whitespace = output.source, output.whitespace
    _check_size(source if output.kind == "json" and whitespace is None else [source, whitespace])
    match output.kind:
        case "json":
            return lark.json(source, is_strict=True, whitespace=whitespace)
        case "regex":
            return lark.embed(f"start: /{_regex(source)}/")
        case "choice":  # A terminal is one lexeme, however many choices it has.
            return lark.embed(f"start: CHOICE\nCHOICE: {' | '.join(map(literal, source))}")
        case "grammar":
            return lark.embed(gbnf.to_lark(source))


def _regex(regex: str) -> str:
    from llguidance import regex_to_lark

    if regex.replace("\\\\", "").endswith("\\"):  # llguidance would drop it.
        raise ValueError("the regex ends with a backslash")
    return regex_to_lark(regex, use_ascii="d")


def _reasoning(lark: Lark, thinking: Thinking) -> str:
    if thinking is Thinking.NEVER:
        return ""
    if (close := lark.added.get(syntax.THINK_CLOSE)) is not None:
        # Tokens and not text, so that a thinking budget can close it in the middle of a character.
        rest = f"<[^{close}]>* <[{close}]>"
    else:
        rest = lark.rule(f"/(?s:.*)/ {literal(syntax.THINK_CLOSE)}", "[lazy]")
    rest += r" /\n{1,2}/?"
    return rest if thinking is Thinking.OPEN else f"({lark.marker(syntax.THINK_OPEN)} {rest})?"


def _calls(lark: Lark, reply: ReplyFormat) -> str:
    tools = reply.forced_tools or reply.tools
    _check_size([[tool.name, tool.parameters] for tool in tools])
    write = xml_call if reply.syntax is CallSyntax.XML else _json_call
    call = lark.rule(" | ".join(write(lark, tool) for tool in tools))
    if reply.syntax is CallSyntax.GRANITE:
        more = f'(", " {call})*' if reply.allows_several_calls else ""
        return f'{lark.marker(syntax.GRANITE_CALLS)} "[" {call} {more} "]"'
    opener, closer = lark.marker(syntax.CALL_OPEN), lark.marker(syntax.CALL_CLOSE)
    call = lark.rule(rf'{opener} "\n" {call} "\n" {closer}')
    return rf'{call} ("\n" {call})*' if reply.allows_several_calls else call


def _json_call(lark: Lark, tool: Tool) -> str:
    head = literal(f'{{"name": "{tool.name}", "arguments": ')
    schema = tool.parameters or {"additionalProperties": False}
    return f'{head} {lark.json(schema | {"type": "object"}, is_strict=tool.is_strict)} "}}"'
