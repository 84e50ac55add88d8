import pytest

from support.harness import (
    END_OF_TEXT,
    IM_END,
    MAX_MODEL_LEN,
    events,
    logprob_of,
    within,
)
from warpdecode.protocol import Logprobs, Sampling
from warpdecode.server.api.chat import accept
from warpdecode.server.events import Done, Part, Reasoning, Text, ToolArguments, ToolStart

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def chat(client):
    return lambda **fields: client.chat.completions.create(model="any", messages=HELLO, **fields)


def test_whole_reply(chat, engine, ids):
    engine.script = [*ids("Hi there!"), IM_END]
    reply = chat()
    [choice] = reply.choices
    assert (reply.object, reply.model) == ("chat.completion", "test-model")
    assert (choice.message.role, choice.message.content) == ("assistant", "Hi there!")
    assert (choice.finish_reason, choice.logprobs) == ("stop", None)
    prompt = ids("<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n")
    assert engine.requests[0].prompt == prompt
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (9, 4, 13)


def test_stream_has_role_then_text_then_finish_then_usage(http, engine, ids):
    engine.script = [*ids("Hi"), 0.02, *ids(" there"), END_OF_TEXT]
    body = {"messages": HELLO, "stream": True, "stream_options": {"include_usage": True}}
    response = http.post("/v1/chat/completions", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, usage, done = events(response)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    assert "".join(choice["delta"]["content"] for choice in choices) == "Hi there"
    assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + ["stop"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")
    assert len({(chunk["id"], chunk["object"]) for chunk in [*chunks, usage]}) == 1


def test_stream_has_no_usage_chunk_unless_asked(chat, engine):
    assert all(chunk.choices and chunk.usage is None for chunk in chat(stream=True))


def test_client_assembles_several_streamed_choices(client, engine, ids):
    scripts = iter(["one", "two and two", "three"])
    engine.script = lambda request: [*ids(next(scripts)), IM_END]
    with client.chat.completions.stream(
        model="any", messages=HELLO, n=3, stream_options={"include_usage": True}
    ) as stream:
        reply = stream.get_final_completion()
    assert [c.message.content for c in reply.choices] == ["one", "two and two", "three"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 8)


def test_each_choice_has_its_own_repeatable_seed(chat, engine):
    for seed in (7, 7, 8, -2, 2**64 - 1):
        chat(n=3, seed=seed)
    seeds = [request.sampling.seed for request in engine.requests]
    assert seeds[0] == 7 and seeds[:3] == seeds[3:6]
    assert len(set(seeds[3:])) == 12
    assert all(0 <= seed < 2**63 for seed in seeds)


def test_sampling_defaults_come_from_the_checkpoint(chat, engine):
    chat()
    [request] = engine.requests
    assert request.sampling == Sampling(0.7, top_p=0.8, top_k=20, repetition_penalty=1.05)
    assert request.stop_ids == {IM_END, END_OF_TEXT}


def test_request_overrides_every_sampling_default(chat, engine):
    fields = {"temperature": 1.5, "top_p": 1, "top_k": 5, "min_p": 0.1, "seed": 0}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": -1, "repetition_penalty": 1}
    chat(extra_body=fields, logit_bias={"13": -100})
    assert engine.requests[0].sampling == Sampling(**fields, logit_bias={13: -100})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 0}, {"top_k": 0}),
        ({"top_k": 2**70}, {"top_k": 0}),
        ({"temperature": 1e-300}, {"temperature": 0}),
        ({"temperature": 1e-4}, {"temperature": 1e-4}),
        ({"top_p": 0}, {"temperature": 0, "top_p": 1}),
        ({"seed": -1}, {"seed": None}),
    ],
)
def test_extreme_sampling_reaches_the_engine_in_a_safe_form(chat, engine, given, expected):
    chat(extra_body=given)
    assert {name: getattr(engine.requests[0].sampling, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "max_tokens", "min_tokens"),
    [
        ({}, MAX_MODEL_LEN - 9, 0),
        ({"max_tokens": 32000, "min_tokens": 1000}, MAX_MODEL_LEN - 9, MAX_MODEL_LEN - 9),
        ({"max_tokens": 5, "min_tokens": 2}, 5, 2),
        ({"max_tokens": 5, "max_completion_tokens": 7}, 7, 0),
    ],
)
def test_reply_is_clamped_to_the_room_left(chat, engine, fields, max_tokens, min_tokens):
    chat(extra_body=fields)
    [request] = engine.requests
    assert (request.max_tokens, request.min_tokens) == (max_tokens, min_tokens)


def test_logprobs_carry_the_bytes_of_partial_characters(chat, engine, ids):
    engine.script = [*ids("a🦩"), IM_END]
    entries = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert len(entries) > 3
    assert bytes(b for entry in entries for b in entry.bytes).decode() == "a🦩<|im_end|>"
    assert [entry.logprob for entry in entries] == [logprob_of(i) for i in engine.script]
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("!", -1), ('"', -2)]
    chunks = chat(logprobs=True, top_logprobs=2, stream=True)
    streamed = [e for c in chunks if c.choices[0].logprobs for e in c.choices[0].logprobs.content]
    assert streamed == entries


def test_token_ids_are_returned_in_vllms_places(chat, engine, ids):
    engine.script = [*ids("Hi there"), IM_END]
    reply = chat(extra_body={"return_token_ids": True})
    assert reply.prompt_token_ids == engine.requests[0].prompt
    assert reply.choices[0].token_ids == engine.script
    first, *rest = chat(stream=True, extra_body={"return_token_ids": True})
    assert first.prompt_token_ids == engine.requests[0].prompt
    assert [i for chunk in rest for i in chunk.choices[0].token_ids] == engine.script


@pytest.mark.parametrize(
    "fields", [{"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}]
)
def test_thinking_can_be_switched_off(chat, engine, qwen, fields):
    chat(extra_body=fields)
    assert qwen.decode(engine.requests[0].prompt).endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize("fields", [{}, {"return_token_ids": True}, {"logprobs": True}])
def test_a_chunk_is_the_same_alone_as_among_others(model, fields):
    body = {"messages": HELLO, "stream": True, "n": 2} | fields
    _, writer = accept(body, within(model))
    said = [Reasoning("\0"), Reasoning('"é'), Text("\u2028"), Text("\0")]
    for index in range(2):
        said += [ToolStart(index, "id", "f"), ToolArguments(index, "{"), ToolArguments(index, "}")]
    said += [ToolArguments(0, " ")]
    logprobs = [Logprobs(-1.0, [])] if "logprobs" in fields else []
    parts = [Part(choice, [event], [1], logprobs) for choice in range(2) for event in said]
    parts += [Part(0, [ToolArguments(0, " ")], [1], logprobs, done=done) for done in (None, Done())]
    assert "".join(writer.chunks([part]) for part in parts) == writer.chunks(parts)
