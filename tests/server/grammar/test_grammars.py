"""The grammars that the server writes, followed by the engine's own masks."""

import json
import random

import jsonschema_rs
import pytest

from tests.server.calls import ARGUMENTS, CHAT_TOOLS, EDIT_SCHEMA, written
from tests.server.grammar.follower import FORCED, forced, keys
from tests.server.prompt.test_templates import template_of
from warpdecode.server.api import messages, responses
from warpdecode.server.conversation import CallSyntax, Thinking
from warpdecode.server.errors import ApiError
from warpdecode.server.events import ToolArguments
from warpdecode.server.parsing.parser import Parser
from warpdecode.server.prompt.template import ChatTemplate

EDIT_CALL, NOW_CALL = ("edit", ARGUMENTS), ("now", {})
ANY_OBJECT = {"response_format": {"type": "json_object"}}
BOUNDED = {
    "type": "object",
    "properties": {
        "s": {"type": "string", "minLength": 1, "maxLength": 4},
        "n": {"type": ["integer", "null"], "minimum": 3, "maximum": 40},
        "e": {"enum": ["1", 'a"b']},
        "l": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
    },
    "required": ["s", "l"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": "boolean"}},
}


@pytest.mark.parametrize("syntax", CallSyntax)
def test_forced_calls_are_in_the_models_own_syntax(follower, bytewise, syntax):
    def accepts(*calls, before="", **fields):
        chosen = bytewise if syntax is CallSyntax.GRANITE else follower
        return chosen.accepts(before + written(syntax, *calls), FORCED | fields, call_syntax=syntax)

    assert accepts(EDIT_CALL, NOW_CALL)
    assert not accepts(EDIT_CALL, before="Sure.")
    assert not accepts(("other", {})) and not accepts(("edit", {}))
    assert not accepts(("edit", {"path": "a", "line": "five"}))
    assert not accepts(NOW_CALL, NOW_CALL, parallel_tool_calls=False)
    named = {"type": "function", "function": {"name": "now"}}
    assert accepts(NOW_CALL, tool_choice=named) and not accepts(EDIT_CALL, tool_choice=named)


@pytest.mark.parametrize("syntax", CallSyntax)
def test_any_forced_call_parses_and_fits_its_schema(bytewise, syntax):
    rng, tools = random.Random(0), [{"function": {"name": "f", "parameters": BOUNDED}}]
    for _ in range(30):
        bytewise.start(FORCED | {"tools": tools, "parallel_tool_calls": False}, call_syntax=syntax)
        ids = []
        while (token := int(rng.choice(bytewise.allowed()))) not in bytewise.request.stop_ids:
            bytewise.take(token)
            ids.append(token)
        text = bytewise.model.tokenizer.decode(ids)
        _, *pieces = Parser(bytewise.job.reply_format).feed(text, is_last=True)
        assert all(isinstance(piece, ToolArguments) for piece in pieces)
        jsonschema_rs.validate(BOUNDED, json.loads("".join(piece.text for piece in pieces)))


def test_constraint_starts_after_any_reasoning(follower):
    thought = "Use <tool_call>? No, é.\n</think>\n\n"
    assert follower.accepts("{}", ANY_OBJECT)
    assert follower.accepts(f"<think>\n{thought}{{}}", ANY_OBJECT)
    assert not follower.accepts(f"<think>\n{thought}Hi", ANY_OBJECT)
    assert not follower.accepts("<think>\nHm.", ANY_OBJECT)
    assert not follower.accepts(
        f"<think>\n{thought}{{}}", ANY_OBJECT | {"reasoning_effort": "none"}
    )
    opened = ChatTemplate("<think>\n", {})
    assert follower.accepts(f"{thought}{{}}", ANY_OBJECT, template=opened)
    assert not follower.accepts("{}", ANY_OBJECT, template=opened)


def test_forced_call_follows_open_reasoning_and_may_use_pythons_words(follower):
    schema = {"b": {"type": "boolean"}, "n": {"type": ["integer", "null"]}, "e": {"const": False}}
    fields = forced({"type": "object", "properties": schema}, strict=True)
    changes = {"template": template_of("qwen3_5_think"), "call_syntax": CallSyntax.XML}

    def reply(before="Hm.\n</think>\n\n", **values):
        return before + written(CallSyntax.XML, ("f", values))

    for text in [reply(b="True", n="None", e="False"), reply(b=True, n=None, e=False)]:
        assert follower.accepts(text, fields, **changes)
        _, _, *pieces = Parser(follower.job.reply_format).feed(text, is_last=True)
        assert "".join(piece.text for piece in pieces) == '{"b": true, "n": null, "e": false}'
    for text in [reply(b="None"), reply(n="True"), reply(e="True"), reply(before="")]:
        assert not follower.accepts(text, fields, **changes)
    assert follower.accepts(reply(before=""), fields | {"enable_thinking": False}, **changes)


def test_whitespace_is_bounded_whatever_the_schema_asks(follower):
    schema = {"x-guidance": {"whitespace_pattern": r"\s+"}}
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert follower.accepts(json.dumps({"a": [{"b": [1, 2]}]}, indent=4), fields)
    for space in (" " * 99, "\n" * 9, "\n \n \n"):
        assert not follower.accepts(f'{{"a":{space}1}}', fields)


def test_tools_stay_callable_beside_an_output_schema(follower):
    fields = ANY_OBJECT | {"tools": CHAT_TOOLS}
    assert follower.accepts(written(CallSyntax.JSON, NOW_CALL), fields)
    assert follower.accepts("{}", fields) and not follower.accepts("Hi", fields)


def test_other_apis_constrain_through_their_own_fields(follower):
    schema = {"type": "json_schema", "schema": EDIT_SCHEMA}
    call, tools = written(CallSyntax.JSON, NOW_CALL), [{"name": "now"}]
    named = {"type": "function", "name": "now"}
    for api, fields, text in [
        (responses, {"text": {"format": schema}}, '{"path": "a"}'),
        (messages, {"output_config": {"format": schema}}, '{"path": "a"}'),
        (responses, {"tools": [named], "tool_choice": named}, call),
        (messages, {"tools": tools, "tool_choice": {"type": "any"}}, call),
    ]:
        assert follower.accepts(text, fields, api)
        assert not follower.accepts("{}", fields, api)


@pytest.mark.parametrize("syntax", [CallSyntax.JSON, CallSyntax.XML])
def test_keyword_that_cannot_be_enforced_is_refused_only_for_a_strict_tool(follower, syntax):
    def force(**fields):
        schema = {"properties": {"a": {"type": "string", "format": "colour"}}}
        tools = [{"function": {"name": "f", "parameters": schema, **fields}}]
        follower.start(FORCED | {"tools": tools}, call_syntax=syntax)

    force()
    with pytest.raises(ApiError, match="format"):
        force(strict=True)


def test_reasoning_can_be_closed_in_the_middle_of_a_character(follower):
    tokenizer = follower.model.tokenizer
    follower.constrain({"guided_choice": ["a"]}, Thinking.OPEN)
    follower.take(tokenizer.token_id("Ã"))  # The first byte of é.
    assert follower.takes("</think>\n\na")


def test_required_call_is_made_beside_a_constraint_which_is_still_checked(follower):
    assert follower.accepts(written(CallSyntax.JSON, NOW_CALL), FORCED | ANY_OBJECT)
    assert not follower.accepts("{}", FORCED | ANY_OBJECT)
    bad = {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}
    with pytest.raises(ApiError, match=r"^response_format"):
        follower.start(FORCED | {"response_format": bad})


PAIR = {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
SQL_GBNF = """
    # A query.
    root ::= "SELECT " column-name ("," column-name){0,2}
        | "é\\n" [^a-z\\]] . ( | "\\x41\\u0042")
    column-name ::= [a-z]+ "s"
"""
NESTED_GBNF = 'root ::= "(" root ")" | word "s" "ab"?\nword ::= [a-z]+'
SQL_LARK = """
    ?start: "SELECT " rule_0 ("," rule_0)*  // Uses <names> of ours.
    ?rule_0: /[a-z]+/ | %json {"type": "integer"}
"""
INJECTION = 'a/ | "b" | /c\nrule_0: "d'
HONOURED = [
    ({"structured_outputs": {"json": PAIR}}, ["[1, 2]"], ["[1]"]),
    ({"structured_outputs": {"json": json.dumps(PAIR)}}, ["[1, 2]"], ["[1]"]),
    ({"structured_outputs": {"json_object": True, "disable_fallback": True}}, ["{}"], ["[]"]),
    ({"structured_outputs": {"json": PAIR, "disable_any_whitespace": True}}, ["[1,2]"], ["[1, 2]"]),
    ({"structured_outputs": {"json": PAIR, "whitespace_pattern": " *"}}, ["[1,   2]"], ["[\n1,2]"]),
    ({"guided_json": PAIR, "guided_whitespace_pattern": r"\t?"}, ["[1,\t2]", "[1,2]"], ["[1, 2]"]),
    ({"json_schema": json.dumps(PAIR), "grammar": ""}, ["[1, 2]"], ["[1]"]),
    ({"json_schema": {}}, ["1"], ["a"]),
    ({"structured_outputs": {"regex": r"^\d+/\w\.$"}}, ["12/é."], ["12/é", "٣/a."]),
    ({"guided_regex": "b|a{1000000000}"}, ["b"], ["aaa"]),
    ({"guided_regex": "a*"}, ["", "aaa"], ["b"]),
    ({"regex": INJECTION}, ["a/ ", ' "b" ', ' /c\nrule_0: "d'], ["a", "b"]),
    ({"structured_outputs": {"choice": ["a", "ab", ""]}}, ["a", "ab", ""], ["b"]),
    ({"guided_choice": [INJECTION, "\\\x7f\0🦩", "<think"]}, [INJECTION, "\\\x7f\0🦩"], ["a", "b"]),
    ({"structured_outputs": {"grammar": SQL_GBNF}}, ["SELECT cats,dogs"], ["SELECT cat"]),
    ({"ebnf": SQL_GBNF}, ["é\n1\nAB", "é\n1x"], ["é\n]x"]),
    ({"grammar": NESTED_GBNF}, ["((cats))", "assab"], ["(cats", "cat"]),
    ({"grammar": 'start: a INT\na[lazy]: ["x"] "y"\n%import common.INT'}, ["xy1", "y23"], ["x1"]),
    ({"guided_grammar": SQL_LARK}, ["SELECT a,1"], ["SELECT A"]),
]


@pytest.mark.parametrize(("fields", "good", "bad"), HONOURED)
def test_each_field_constrains_the_answer(bytewise, fields, good, bad):
    assert [text for text in good + bad if bytewise.fits(text, fields)] == good


def test_users_grammar_starts_after_the_reasoning_and_cannot_reach_it(follower):
    fields = {"guided_grammar": 'start: "a" B\nB: "b"\nSPACE: " "\n%ignore SPACE'}
    assert follower.fits("<think>\nb a\n</think>\n\na b", fields, Thinking.MAYBE)
    assert not follower.fits(" <think>\n</think>ab", fields, Thinking.MAYBE)


EXAMPLE = written(
    CallSyntax.XML, ("g", {"x": "1", "path": written(CallSyntax.XML, ("h", {"y": 2}))})
)


@pytest.mark.parametrize(
    "text",
    [
        f"Example:\n{EXAMPLE}\nThe rest.",
        "<think>a</think><|im_start|><tool_call>",
        "Write <parameter=NAME> and then\n</parameter>\n\nto close it.",
        '<parameter name="a">1</parameter>\n</config>',
    ],
)
def test_forced_xml_call_carries_a_file_about_its_syntax(follower, text):
    schema = {"properties": {"text": {"type": "string"}, "path": {"type": "string"}}}
    fields = forced(schema | {"required": ["text", "path"]})
    for arguments in ({"text": text, "path": "a"}, {"text": text}):
        call = written(CallSyntax.XML, ("f", arguments))
        assert follower.accepts(call, fields, call_syntax=CallSyntax.XML) == ("path" in arguments)
        _, *pieces = Parser(follower.job.reply_format).feed(call, is_last=True)
        assert json.loads("".join(piece.text for piece in pieces)) == arguments


NUMBER = {"type": "integer"}
XML_SCHEMAS = [
    ({"additionalProperties": NUMBER}, {"any": 1, "other": 2}, {"any": "a"}),
    (
        {"anyOf": [keys(1, required=["k0"]), {"properties": {"b": NUMBER}, "required": ["b"]}]},
        {"b": 1},
        {},
    ),
    (
        {"properties": {"n": NUMBER, "more": {"type": "array", "items": {"$ref": "#"}}}},
        {"more": [{"n": 1}]},
        {"more": [{"n": "a"}]},
    ),
    ({"properties": {"a": NUMBER, "b": False}}, {"a": 1}, {"b": 1}),
]


@pytest.mark.parametrize(("schema", "good", "bad"), XML_SCHEMAS)
def test_forced_xml_call_follows_the_whole_schema(bytewise, schema, good, bad):
    for arguments in (good, bad):
        call = written(CallSyntax.XML, ("f", arguments))
        assert bytewise.accepts(call, forced(schema), call_syntax=CallSyntax.XML) == (
            arguments is good
        )
    with pytest.raises(ApiError, match="minProperties"):
        bytewise.start(
            forced(schema | {"minProperties": 1}, strict=True), call_syntax=CallSyntax.XML
        )
