"""From a model's output to reasoning, text and calls."""

import json
import random
import re
from textwrap import indent
from typing import NamedTuple

import pytest

from tests.server.calls import ARGUMENTS, EDIT_SCHEMA, written
from warpdecode.server.conversation import CallSyntax, ReplyFormat, Thinking, Tool
from warpdecode.server.events import Reasoning, Text, ToolStart
from warpdecode.server.parsing.parser import Parser

JSON, XML, GRANITE = CallSyntax
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>", "<function="]
TAGS += ["</function>", "<parameter=", "</parameter>"]
SCRAPS = [*TAGS, *'<>{}[]",:\\ \n\n', "<function=edit>", "<parameter=text>", "<parameter=line>"]
SCRAPS += ['{"name": "edit", "arguments": {', '"name"', "</param", "é🦩", "NaN", "1e999", "True"]


class Parsed(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # Of (name, the arguments' JSON).

    @property
    def loaded(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def parse(
    pieces, syntax, thinking=Thinking.MAYBE, several=True, schema=EDIT_SCHEMA, end=True, cut=False
):
    parser = Parser(ReplyFormat(thinking, syntax, [Tool("edit", schema, {})], several))
    events = [event for piece in pieces for event in parser.feed(piece)]
    reasoning, text, calls = "", "", []
    for event in events + parser.feed("", is_last=end, is_cut=cut):
        if isinstance(event, Reasoning):
            reasoning += event.text
        elif isinstance(event, Text):
            text += event.text
        elif isinstance(event, ToolStart):
            calls.append((event.name, ""))
        else:
            assert event.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    return Parsed(reasoning, text, tuple(calls))


def split(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 12)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def damaged(syntax, rng):
    """A good reply with scraps of syntax thrown in, parts cut out, and numbered words."""
    text = "<think>\nHm.\n</think>\n\nOK.\n" * rng.randint(0, 1)
    text += written(syntax or XML, *[("edit", ARGUMENTS)] * rng.randint(1, 2))
    pieces = re.findall(r"<[^<>]*>|\\.|.", text, re.DOTALL)
    for _ in range(rng.randint(0, 6)):
        place = rng.randint(0, len(pieces))
        pieces[place : place + rng.choice([0, 0, 1, 20, 500])] = rng.choices(SCRAPS, k=3)
    for number in range(rng.randint(0, 4)):
        pieces.insert(rng.randint(0, len(pieces)), f"word{number}")
    return "".join(pieces)


@pytest.mark.parametrize("syntax", [None, *CallSyntax])
def test_any_output_parses_the_same_however_it_is_split_and_loses_no_word(syntax):
    rng = random.Random(str(syntax))
    for _ in range(500):
        text, thinking = damaged(syntax, rng), rng.choice(list(Thinking))
        several = rng.random() < 0.8
        whole = parse([text], syntax, thinking, several)
        for pieces in (text, split(text, rng)):
            assert parse(pieces, syntax, thinking, several) == whole, text
        if several:
            kept, sent = (sorted(re.findall(r"word\d", s)) for s in (repr(whole), text))
            assert kept == sent, text
        if not whole.calls and thinking is Thinking.NEVER:
            assert whole.text == text


@pytest.mark.parametrize("syntax", CallSyntax)
def test_any_string_argument_arrives_exactly(syntax):
    rng = random.Random(0)
    # In XML, a closing tag before another tag does end the value.
    scraps = [f for f in SCRAPS if syntax is not XML or f != "</parameter>"]
    for _ in range(300):
        value = "".join(rng.choices([*scraps, "</parameter> x"], k=rng.randint(0, 8)))
        calls = [("edit", ARGUMENTS | {"text": value}), ("unlisted", {})]
        output = f"<think>\nA\n\nB\n</think>\n\n  Sure.\n\n{written(syntax, *calls)}\n"
        parsed = parse(split(output, rng), syntax)
        assert (parsed.reasoning, parsed.text, parsed.loaded) == ("A\n\nB", "  Sure.", calls)


LINES = ["<tool_call>", "<function=edit>", "<parameter=path>", "<parameter=line>", "<parameter=x>"]
LINES += ["</parameter>", "</parameter>", "</function>", "</tool_call>", "</text>", "prose", ""]
# The list in docs/tools.md. Each of these reads as a call that is complete without the rest.
UNCARRIED = re.compile(
    r"</parameter>\s*<parameter=(?!(path|text)>)"
    r"|</(function|tool_call)>.*(<function=|<tool_call>\s*\{)"
    r"|^<parameter=(line|force|ranges|note)\b"
    r"|<tool_call>\n<function=[^<>\n]+>\n<parameter="
    r"|</parameter>\s*<parameter=text>\s*(</parameter>|$)",
    re.DOTALL | re.MULTILINE,
)


def quoted_call(rng, depth=2):
    values = [quoted_call(rng, depth - 1) if depth and rng.random() < 0.3 else "1" for _ in "abc"]
    names = rng.sample(["path", "text", "line", "x"], rng.randint(0, 3))
    return written(XML, ("edit", dict(zip(names, values, strict=False))))


def carries(value, rng):
    """In a middle or last parameter, of a first or last call."""
    calls = [("edit", {"path": "a", "text": value} | rng.choice([{}, {"force": True}]))]
    calls.insert(rng.randint(0, 1), ("edit", rng.choice([{}, {"path": "b", "line": 2}])))
    calls = calls if rng.random() < 0.5 else [call for call in calls if "text" in call[1]]
    parsed = parse(split(written(XML, *calls), rng), XML)
    return (parsed.text, parsed.loaded) == ("", calls)


def test_any_text_but_the_documented_few_is_carried_as_an_xml_value():
    rng, num_tried = random.Random(0), 0
    for _ in range(6000):
        pieces = rng.choices(rng.choice([LINES, LINES + SCRAPS]), k=rng.randint(0, 9))
        value = "".join(piece + rng.choice(["\n", "\n", "\n", "", " "]) for piece in pieces)
        if not UNCARRIED.search(value):
            num_tried += 1
            assert carries(value, rng), value
    assert num_tried > 4000


def test_any_text_whose_tags_pair_up_is_carried_as_an_xml_value():
    rng = random.Random(0)
    mentions = ["Use <parameter=x> here.", "`</parameter>`, `</function>`", "<function=f> opens."]
    for _ in range(1000):
        parts = [rng.choice([quoted_call(rng), *mentions]) for _ in range(rng.randint(1, 4))]
        value = "\n".join(parts)
        value = rng.choice([value, value, value.replace("\n", "\r\n"), indent(value, "    ")])
        assert carries(value, rng), value


def test_a_call_that_breaks_off_after_a_quoted_call_is_never_valid():
    output = written(XML, ("edit", {"text": f"A\n{written(XML, ('edit', ARGUMENTS))}\nThe rest."}))
    for length in range(output.index("<parameter="), output.index("The rest.") + 9):
        for cut in [True, False] if length > output.index("The rest.") else [True]:
            [(_, arguments)] = parse([output[:length]], XML, cut=cut).calls
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@pytest.mark.parametrize("syntax", CallSyntax)
def test_arguments_stream_and_a_cut_call_is_never_valid(syntax):
    output = written(syntax, ("edit", {"line": 12, "text": "one two"}))
    [(_, so_far)] = parse(output[: output.index(" two")], syntax, end=False).calls
    assert so_far == '{"line": 12, "text": "one'
    end = output.index("</function>") + 10 if syntax is XML else output.index("}")
    for length in range(end + 1):
        parsed = parse([output[:length]], syntax, cut=True)
        if not parsed.calls:
            assert parsed.text == output[:length]
            continue
        with pytest.raises(json.JSONDecodeError):
            json.loads(parsed.calls[0][1] or "{}")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/name"}, "true", "true"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"allOf": [{"$ref": "#/$defs/name"}, {"minLength": 1}]}, "7", "7"),
        ({"anyOf": [{"enum": ["[3]"]}, {"type": "array"}]}, "[1,2]", [1, 2]),
        ({"anyOf": [{"enum": ["[1,2]"]}, {"type": "array"}]}, "[1,2]", "[1,2]"),
        ({"type": "STRING"}, "7", "7"),
        ({"properties": {}}, '{"a": 1}', {"a": 1}),
        ({"type": "integer", "nullable": True}, "null", None),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "array"}, "('a', None, True,)", ["a", None, True]),
        ({"type": "array"}, "['\\d', '\\ud83d']", ["\\d", "\ufffd"]),
        ({"type": "array"}, '["a\nb"]', ["a\nb"]),
        ({"type": "array"}, "[1e999]", "[1e999]"),
        ({"type": "array"}, "[open('a')]", "[open('a')]"),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"type": "object"}, "{'a': true}", {"a": True}),
        ({"type": "object"}, "{1, 2}", "{1, 2}"),
        ({"type": "number"}, "5", 5),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "five", "five"),
        ({"type": "boolean"}, "False", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "7", 7),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, '["a"]', ["a"]),
        ({"type": 5, "anyOf": "nonsense"}, '{"a": 1}', {"a": 1}),
        (True, "plain", "plain"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_xml_values_get_the_types_of_the_schema(schema, text, value):
    root = {"properties": {"x": schema}, "$defs": {"name": {"type": "string"}}}
    [(_, arguments)] = parse(written(XML, ("edit", {"x": text})), XML, schema=root).calls
    assert json.dumps(json.loads(arguments)) == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("syntax", "output", "text", "calls"),
    [
        (XML, "Now.\n<function=edit>\n</function>\n</tool_call>", "Now.", [("edit", {})]),
        (
            XML,
            "<function=edit><parameter=path>a</parameter></tool_call>",
            "",
            [("edit", {"path": "a"})],
        ),
        (XML, "A\n<function=edit></function>\nB", "A\nB", [("edit", {})]),
        (XML, "Write <function=other></function>\n", None, []),
        (XML, "A <tool_call> tag", None, []),
        (XML, "I would write `<function=edit>` here. <function=edit> Shall I?", None, []),
        (JSON, '<tool_call>{"name": "f", "arguments": {"a": "x\ny"}}', "", [("f", {"a": "x\ny"})]),
        (
            JSON,
            '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>',
            "",
            [("f", {"a": 1})],
        ),
        (JSON, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [("f", {"a": 1})]),
        (JSON, '<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        (JSON, '<tool_call>\n{"name": "f", "arguments": {}\n</tool_call>', "", [("f", {})]),
        (JSON, "<tool_call>\n{name: f}\n</tool_call> ", None, []),
        (GRANITE, '<tool_call>[{"name": "f", "arguments": {}}]', "", [("f", {})]),
        (GRANITE, "<|tool_call|>[]", None, []),
        (None, written(JSON, ("edit", {})), None, []),
    ],
)
def test_irregular_calls_are_read_or_left_as_text(syntax, output, text, calls):
    parsed = parse(output, syntax)
    assert (parsed.text, parsed.loaded) == (output if text is None else text, calls)


@pytest.mark.parametrize(
    ("thinking", "output", "reasoning", "text"),
    [
        (Thinking.OPEN, "Hm.\n</think>\n\nYes", "Hm.", "Yes"),
        (Thinking.OPEN, "Cut sho", "Cut sho", ""),
        (Thinking.MAYBE, "<think>\n<function=edit></thi", "<function=edit></thi", ""),
        (Thinking.MAYBE, "<think>\n\n</think>\n\nYes", "", "Yes"),
        (Thinking.MAYBE, "\n Use <think>a</think>", "", "\n Use <think>a</think>"),
        (Thinking.NEVER, "<think>a</think>", "", "<think>a</think>"),
    ],
)
def test_reasoning_is_only_what_opens_the_reply(thinking, output, reasoning, text):
    assert parse(output, XML, thinking) == Parsed(reasoning, text)
