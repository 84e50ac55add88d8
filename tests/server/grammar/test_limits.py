"""A grammar past a limit is refused by name, and a large one within them can be followed."""

import json

import jsonschema_rs
import pytest

from tests.server.calls import written
from tests.server.grammar.follower import FORCED, forced, keys
from warpdecode.server.conversation import CallSyntax, Constraint
from warpdecode.server.errors import ApiError
from warpdecode.server.fields.constraints import ConstraintFields
from warpdecode.server.grammar.reply import MAX_SCHEMA_BYTES


def chain(name, length, body="{}", end='"a"'):
    rules = [f"{name}{i}: {body.replace('{}', f'{name}{i + 1}')}" for i in range(length)]
    return "\n".join([f"start: {name}0", *rules, f"{name}{length}: {end}"])


def references(length):
    rules = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": rules | {str(length): {}}}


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
        ConstraintFields(regex="a").constraint(Constraint("json", {}, "response_format"))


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
