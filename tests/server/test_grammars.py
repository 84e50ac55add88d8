"""The grammars that the server writes, followed by the engine's own masks."""

import json
import random
from dataclasses import replace

import jsonschema_rs
import numpy as np
import pytest

from tests.server.calls import ARGUMENTS, CHAT_TOOLS, EDIT_SCHEMA, written
from tests.server.harness import ScriptedEngine, write_granite_checkpoint
from warpdecode.engine.grammar import Grammars
from warpdecode.options import ServerOptions
from warpdecode.protocol import TokenDelta
from warpdecode.server import chat, messages, responses
from warpdecode.server.checkpoint import load_served_model
from warpdecode.server.conversation import ToolArguments
from warpdecode.server.errors import ApiError
from warpdecode.server.parser import Parser
from warpdecode.server.syntax import CallSyntax
from warpdecode.server.template import ChatTemplate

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
        self.info = replace(ScriptedEngine().info, max_model_len=4096, vocab_size=vocab_size)
        self.grammars = Grammars(folder / "tokenizer.json", vocab_size)

    def start(self, fields, dialect=chat, **changes):
        body = {"messages": ASK, "input": ASK} | fields
        self.job, _ = dialect.accept(body, replace(self.model, **changes), self.info)
        self.grammars.add(self.job.requests[0])
        [self.request], _ = self.grammars.take_compiled(60)

    def allowed(self):
        [mask] = self.grammars.masks(self.request, ())
        bits = np.frombuffer(mask, np.uint8)
        return np.flatnonzero(np.unpackbits(bits, bitorder="little"))

    def take(self, token):
        self.grammars.advance([TokenDelta(self.request.id, [token])])

    def accepts(self, text, fields, dialect=chat, **changes):
        self.start(fields, dialect, **changes)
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
