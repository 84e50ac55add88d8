"""The grammars that the server writes, followed by the engine's own masks."""

import json
import random
from dataclasses import replace

import jsonschema_rs
import numpy as np
import pytest

from support.harness import ScriptedEngine, write_granite_checkpoint
from tests.server.calls import ARGUMENTS, CHAT_TOOLS, EDIT_SCHEMA, written
from warpdecode.engine.masks.grammar import Grammars
from warpdecode.options import ServerOptions
from warpdecode.protocol import Request, TokenDelta
from warpdecode.server.api import chat, messages, responses
from warpdecode.server.body import validate
from warpdecode.server.conversation import OutputSchema, ReplyFormat, ToolArguments, ToolChoice
from warpdecode.server.errors import ApiError
from warpdecode.server.fields.constraints import ConstraintFields
from warpdecode.server.grammar.build import MAX_SCHEMA_BYTES, reply_grammar
from warpdecode.server.parsing.parser import Parser
from warpdecode.server.parsing.syntax import CallSyntax, Thinking
from warpdecode.server.prompt.served_model import load_served_model
from warpdecode.server.prompt.template import ChatTemplate

ASK = [{"role": "user", "content": "Hi"}]
EDIT_CALL, NOW_CALL = ("edit", ARGUMENTS), ("now", {})
FORCED = {"tools": CHAT_TOOLS, "tool_choice": "required"}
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


class Follower:
    def __init__(self, folder, vocab_size):
        self.model = load_served_model(ServerOptions(folder, "test-model"))
        self.info = replace(ScriptedEngine().info, max_model_len=2**17, vocab_size=vocab_size)
        self.grammars = Grammars(folder / "tokenizer.json", vocab_size)

    def start(self, fields, dialect=chat, **changes):
        body = {"messages": ASK, "input": ASK} | fields
        self.job, _ = dialect.accept(body, replace(self.model, **changes), self.info)
        self._follow(self.job.requests[0])

    def constrain(self, fields, thinking=Thinking.NEVER):
        constraint = validate(ConstraintFields, fields).constraint(None)
        grammar = reply_grammar(
            ReplyFormat(thinking), ToolChoice(), constraint, self.model.tokenizer
        )
        self._follow(Request("a", [0], 1, stop_ids=frozenset(self.model.end_ids), grammar=grammar))

    def _follow(self, request):
        self.grammars.add(request)
        [self.request], _ = self.grammars.take_compiled(60)

    def allowed(self):
        [mask] = self.grammars.masks(self.request, ())
        bits = np.frombuffer(mask, np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def take(self, token):
        self.grammars.advance([TokenDelta(self.request.id, [token])])

    def accepts(self, text, fields, dialect=chat, **changes):
        self.start(fields, dialect, **changes)
        return self.takes(text)

    def fits(self, text, fields, thinking=Thinking.NEVER):
        self.constrain(fields, thinking)
        return self.takes(text)

    def walk(self, seed, num_tokens):
        """The text of random tokens, and whether it is whole."""
        rng, ids = random.Random(seed), []
        while len(ids) < num_tokens:
            if (token := int(rng.choice(self.allowed()))) in self.request.stop_ids:
                break
            self.take(token)
            ids.append(token)
        return self.model.tokenizer.decode(ids), len(ids) < num_tokens

    def takes(self, text):
        ids = self.model.tokenizer.encode(text, add_special_tokens=False)
        for token in [*ids, max(self.request.stop_ids)]:
            if token not in self.allowed():
                return False
            self.take(token)
        return True


@pytest.fixture(scope="module")
def follower(qwen_folder):
    return Follower(qwen_folder, ScriptedEngine().info.vocab_size)


@pytest.fixture(scope="module")
def bytewise(tmp_path_factory):
    return Follower(write_granite_checkpoint(tmp_path_factory.mktemp("granite")), 300)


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
    for dialect, fields, text in [
        (responses, {"text": {"format": schema}}, '{"path": "a"}'),
        (messages, {"output_config": {"format": schema}}, '{"path": "a"}'),
        (responses, {"tools": [named], "tool_choice": named}, call),
        (messages, {"tools": tools, "tool_choice": {"type": "any"}}, call),
    ]:
        assert follower.accepts(text, fields, dialect)
        assert not follower.accepts("{}", fields, dialect)


@pytest.mark.parametrize("syntax", [CallSyntax.JSON, CallSyntax.XML])
def test_keyword_that_cannot_be_enforced_is_refused_only_for_a_strict_tool(follower, syntax):
    def force(**fields):
        schema = {"properties": {"a": {"type": "string", "format": "colour"}}}
        tools = [{"function": {"name": "f", "parameters": schema, **fields}}]
        follower.start(FORCED | {"tools": tools}, call_syntax=syntax)

    force()
    with pytest.raises(ApiError, match="format"):
        force(strict=True)


def forced(schema, **fields):
    return FORCED | {"tools": [{"function": {"name": "f", "parameters": schema, **fields}}]}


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


def chain(name, length, link="{}", end='"a"'):
    links = [f"{name}{i}: {link.replace('{}', f'{name}{i + 1}')}" for i in range(length)]
    return "\n".join([f"start: {name}0", *links, f"{name}{length}: {end}"])


def references(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {}}}


def keys(count, **keywords):
    return {
        "type": "object",
        "properties": {f"k{i}": {"type": "integer"} for i in range(count)},
    } | keywords


ITSELF = {
    "properties": {"a": {"$ref": "#/$defs/a"}},
    "$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}},
}
REFUSED = [
    (
        "structured_outputs.structural_tag",
        {"structured_outputs": {"structural_tag": "{}"}},
        "not permitted",
    ),
    (
        "structured_outputs.disable_additional_properties",
        {"structured_outputs": {"disable_additional_properties": True}},
        "not support",
    ),
    ("regex", {"guided_json": {}, "regex": "a"}, "with guided_json"),
    ("grammar_lazy", {"grammar_lazy": True}, "not support"),
    ("guided_choice", {"guided_choice": []}, "at least 1"),
    ("guided_choice", {"guided_choice": ["a" * MAX_SCHEMA_BYTES]}, "128 KiB"),
    ("json_schema", {"json_schema": "{"}, "not valid JSON"),
    ("json_schema", {"json_schema": keys(1001)}, "1000 keys"),
    ("json_schema", {"json_schema": ITSELF}, "as itself"),
    ("json_schema", {"json_schema": {"pattern": "a?" * 60000}}, "1000 groups"),
    (
        "json_schema",
        {
            "json_schema": {
                "type": "integer",
                "multipleOf": 99991,
                "minimum": 10**9,
                "maximum": 10**15,
            }
        },
        "too complex",
    ),
    ("regex", {"regex": "("}, "cannot be compiled"),
    ("regex", {"regex": "a\\"}, "backslash"),
    ("regex", {"regex": "a?" * 60000}, "1000 groups"),
    ("regex", {"regex": r"a[^\s\S]"}, "dead end"),
    ("ebnf", {"ebnf": 'a ::= "a"'}, "no rule 'root'"),
    ("ebnf", {"ebnf": 'root ::= "a'}, "line 1"),
    ("ebnf", {"ebnf": 'root ::= "\\d"'}, "unknown escape"),
    ("ebnf", {"ebnf": 'root ::= "\\ud800" ('}, "cannot be compiled"),
    ("ebnf", {"ebnf": 'root ::= [ab] a\na ::= a "x"'}, "dead end"),
    ("grammar", {"grammar": "hello"}, "cannot be compiled"),
    ("grammar", {"grammar": "start: <|end|>"}, "name a token"),
    ("grammar", {"grammar": "start: @embedded_0"}, "another grammar"),
    ("grammar", {"grammar": "start: a\na[temperature=1]: /a+/"}, "temperature"),
    ("grammar", {"grammar": '%llguidance {"allow_invalid_utf8": true}\nstart: /./'}, "not support"),
    ("grammar", {"grammar": chain("a", 5000)}, "1000 rules"),
    ("grammar", {"grammar": chain("A", 16, "{} {}", "/a?/")}, "written out"),
    ("grammar", {"grammar": f"start: %json {json.dumps(references(2500))}"}, "levels deep"),
    ("grammar", {"grammar": "start: %json " + "[" * 99999}, "nested too deeply"),
]


@pytest.mark.parametrize(("param", "fields", "problem"), REFUSED)
def test_bad_constraint_is_refused_by_name(bytewise, param, fields, problem):
    with pytest.raises(ApiError, match=problem) as refusal:
        bytewise.constrain(fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_constraint_beside_the_apis_own_format_is_refused():
    with pytest.raises(ApiError, match=r"^regex: .* response_format"):
        ConstraintFields(regex="a").constraint(OutputSchema({}, "response_format"))


def test_deepest_grammar_within_the_limits_fits_the_stack(bytewise):
    grammar = chain("a", 997, end=f"%json {json.dumps(references(265))}")
    assert bytewise.fits("1", {"grammar": grammar})


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("syntax", [None, *CallSyntax])
def test_object_of_a_thousand_optional_keys_can_be_written(follower, syntax, is_open):
    schema, value = keys(1000, additionalProperties=is_open), {"k1": 1, "k57": 2, "k999": 3}
    value |= {"other": "a"} if is_open else {}
    if syntax is None:
        assert follower.fits(json.dumps(value), {"guided_json": schema})
        return
    assert follower.accepts(written(syntax, ("f", value)), forced(schema), call_syntax=syntax)
    with pytest.raises(ApiError, match="1000 keys"):
        follower.start(forced(keys(1001)), call_syntax=syntax)


LARGE = {
    "enum": {"enum": [f"word {i}" for i in range(9000)]},
    "branches": {"anyOf": [keys(0, required=[f"k{i}"], maxProperties=1) for i in range(300)]},
    "lengths": {
        "anyOf": [{"type": "string", "minLength": i, "maxLength": i + 5} for i in range(999)]
    },
    "pattern": {"type": "string", "pattern": "^(.*a.{30}){20}$"},
    "items": {"type": "array", "items": {"type": "string", "maxLength": 10**9}, "maxItems": 10**9},
}


@pytest.mark.parametrize("name", LARGE)
def test_random_walk_through_a_large_schema_never_fails(follower, name):
    follower.constrain({"guided_json": LARGE[name]})
    text, is_whole = follower.walk(0, 25)
    assert text and (not is_whole or jsonschema_rs.is_valid(LARGE[name], json.loads(text)))


def test_string_may_outgrow_the_lexers_cache_of_states(bytewise):
    bytewise.constrain({"guided_json": {"type": "string", "maxLength": 10**6}})
    for token in bytewise.model.tokenizer.encode('"' + "a" * 260_000, add_special_tokens=False):
        bytewise.take(token)
    assert bytewise.takes('"')


@pytest.mark.parametrize("syntax", CallSyntax)
def test_any_of_many_tools_with_a_long_enum_can_be_called(follower, syntax):
    tools = [{"function": {"name": f"t{i}"}} for i in range(2500)]
    schema = {"properties": {"a": {"enum": [f"w{i}" for i in range(5000)]}}}
    fields = FORCED | {"tools": tools + forced(schema)["tools"]}
    calls = written(syntax, ("t2499", {}), ("f", {"a": "w4999"}))
    assert follower.accepts(calls, fields, call_syntax=syntax)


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
