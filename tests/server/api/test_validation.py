import json

import pytest

from support.harness import MAX_MODEL_LEN, VOCAB_SIZE
from warpdecode.protocol import EngineInfo
from warpdecode.server.body import MAX_BODY_BYTES, parse_body
from warpdecode.server.grammar.reply import MAX_SCHEMA_BYTES

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, COMPLETIONS: {"prompt": "Hi"}}
TOOLS = [{"type": "function", "function": {"name": "f"}}]

LINKS = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(3400)}
CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": LINKS | {"3400": {}},
}  # Enough to overflow llguidance's stack.


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


BAD_ON_BOTH = [
    ({"temperature": float("nan")}, "temperature"),
    ({"temperature": -0.1}, "temperature"),
    ({"temperature": 10**400}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": 1.1}, "top_p"),
    ({"top_k": -2}, "top_k"),
    ({"min_p": float("inf")}, "min_p"),
    ({"seed": 2**64}, "seed"),
    ({"presence_penalty": 3}, "presence_penalty"),
    ({"frequency_penalty": float("nan")}, "frequency_penalty"),
    ({"repetition_penalty": 1e-40}, "repetition_penalty"),
    ({"logit_bias": {"5": float("nan")}}, "logit_bias.5"),
    ({"logit_bias": {"five": 1}}, "logit_bias.five"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {str(VOCAB_SIZE): 1}}, "logit_bias"),
    ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
    ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids"),
    ({"stop": ["x"] * 65}, "stop"),
    ({"stop": "x" * 1025}, "stop[0]"),
    ({"stop": ["x", 5]}, "stop[1]"),
    ({"n": 0}, "n"),
    ({"n": 129}, "n"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": 1.5}, "max_tokens"),
    ({"max_tokens": 4, "min_tokens": 5}, "min_tokens"),
    ({"stream_options": True}, "stream_options"),
    ({"best_of": 2}, "best_of"),
    ({"response_format": {"type": "yaml"}}, "response_format.type"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"schema": 1}}},
        "response_format.json_schema.schema",
    ),
    ({"response_format": {"type": "json_schema", "schema": 1}}, "response_format.schema"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"response_format": schema_format({"$ref": "#/nowhere"})}, "response_format"),
    ({"response_format": schema_format(CHAIN)}, "response_format"),
    ({"response_format": schema_format({"uniqueItems": True})}, "response_format"),
    ({"response_format": schema_format({"title": "x" * MAX_SCHEMA_BYTES})}, "response_format"),
    ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
    ({"response_format": {"type": "json_object"}, "min_tokens": 9}, "min_tokens"),
    ({"regex": "a", "stop_token_ids": [64]}, "stop_token_ids"),
    ({"output_format": {"type": "json_schema"}}, "output_format"),
    ({"cache_salt": ""}, "cache_salt"),
    ({"guided_json": "{"}, "guided_json"),
    ({"prompt_logprobs": 0}, "prompt_logprobs"),
    ({"use_beam_search": True}, "use_beam_search"),
]
BAD_ON_CHAT = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"role": "user", "text": "Hi"}]}, "messages[0]"),
    ({"messages": [{"role": "wizard", "content": "Hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
    ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages[0].content"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ({"tools": [{"type": "custom"}]}, "tools[0].type"),
    ({"tools": [{"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
    (
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "g"}}},
        "tool_choice",
    ),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"continue_final_message": True}, "continue_final_message"),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs.chat_template"),
    ({"chat_template_kwargs": {"tools": TOOLS}}, "chat_template_kwargs.tools"),
]
BAD_PROMPTS = [None, "", [], [[]], ["a", ""], [-1], [VOCAB_SIZE], [1, "a"], [True], 5, ["a"] * 1025]
BAD_ON_COMPLETIONS = [
    *(({"prompt": prompt}, "prompt") for prompt in BAD_PROMPTS),
    ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
    ({"logprobs": 21}, "logprobs"),
    ({"suffix": "tail", "echo": True}, "suffix"),
    ({"suffix": "tail", "prompt": [1]}, "suffix"),
]


def post(http, route, **fields):
    return http.post(route, content=json.dumps(VALID[route] | fields))


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [(CHAT, *case) for case in BAD_ON_BOTH + BAD_ON_CHAT]
    + [(COMPLETIONS, *case) for case in BAD_ON_BOTH + BAD_ON_COMPLETIONS],
)
def test_bad_field_is_named_before_any_stream_starts(http, engine, route, fields, param):
    response = post(http, route, stream=True, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param and error["message"].startswith(f"{param}: ")
    assert not engine.requests


@pytest.mark.parametrize("route", VALID)
def test_nulls_and_harmless_fields_change_nothing(http, engine, route):
    nulls = dict.fromkeys(
        name
        for fields, _ in BAD_ON_BOTH + BAD_ON_CHAT + BAD_ON_COMPLETIONS
        for name in [*fields, "model", "stream", "echo"]
        if name not in VALID[route]
    )
    harmless = {"store": False, "user": "me", "best_of": 1, "suffix": "", "bad_words": []}
    harmless |= {"response_format": {"type": "text"}, "stream_options": {"include_usage": None}}
    extras = [{}, nulls, harmless, {"tools": [], "tool_choice": "auto"}]
    for fields in [*extras, {"tool_choice": "none", "n": 1, "typical_p": 1.0}]:
        assert post(http, route, **fields).status_code == 200
    plain, *others = [(r.prompt, r.sampling, r.max_tokens) for r in engine.requests]
    assert others == [plain] * 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("length", "maximum"), [(600, 512), (512, 511)])
def test_overflow_has_the_body_that_makes_agents_compact(http, engine, stream, length, maximum):
    response = post(http, COMPLETIONS, prompt=[[1], [1] * length], stream=stream)
    assert response.status_code == 400
    assert response.json()["error"] == {
        "type": "invalid_request_error",
        "param": None,
        "code": "context_length_exceeded",
        "message": f"prompt is too long: {length} tokens > {maximum} maximum. "
        f"This model's maximum context length is {MAX_MODEL_LEN} tokens.",
    }
    assert not engine.requests


def test_ids_beyond_a_narrow_output_head_never_reach_the_engine(http, engine):
    engine.info = EngineInfo(MAX_MODEL_LEN, 8, 4096, "cpu", "reference")
    engine.script = [1]
    assert post(http, CHAT).json()["error"]["param"] == "messages"
    nothing_to_draw = post(http, COMPLETIONS, prompt=[1], min_tokens=1, stop_token_ids=[*range(8)])
    assert nothing_to_draw.json()["error"]["param"] == "stop_token_ids"
    assert post(http, COMPLETIONS, prompt=[1], max_tokens=1).status_code == 200
    assert [request.stop_ids for request in engine.requests] == [frozenset()]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "Hi"', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "caf\xe9"}', "not valid UTF-8"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_unreadable_body_gets_a_400(http, engine, content, problem):
    response = http.post(COMPLETIONS, content=content)
    assert response.status_code == 400 and problem in response.json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_is_read_as_the_standard_library_reads_it(encoding):
    numbers = f"-0, -0.0, 1E5, 0.1, 5e-324, 1e999, NaN, -Infinity, {10**40}"
    text = f'{{"a": 1, "b": [{numbers}], "a": "é\\u0000\\/\\ud83e\\udda9"}}'
    assert repr(parse_body(bytearray(text, encoding))) == repr(json.loads(text))


def test_body_is_bounded_even_without_a_length(http, engine):
    def padded(size):
        yield from (b" " * (size - 15), b'{"prompt":"Hi"}')

    assert http.post(COMPLETIONS, content=padded(MAX_BODY_BYTES)).status_code == 200
    response = http.post(COMPLETIONS, content=padded(MAX_BODY_BYTES + 1))
    assert response.status_code == 413 and "32 MiB" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        ("a\ud83d", "a\ufffd"),
        ("\ude00\ud83d😀", "\ufffd\ufffd😀"),
        ("\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
    ids=["half", "halves and a whole", "backslashes"],
)
def test_half_an_emoji_becomes_a_replacement_character(http, engine, ids, sent, read):
    assert post(http, COMPLETIONS, prompt=sent).status_code == 200
    assert engine.requests[0].prompt == ids(read)


@pytest.mark.parametrize(("path", "status"), [("/v1/nothing", 404), (CHAT, 405)])
def test_unknown_route_or_method_gets_the_error_body(http, engine, path, status):
    response = http.get(path)
    assert response.status_code == status and path in response.json()["error"]["message"]
