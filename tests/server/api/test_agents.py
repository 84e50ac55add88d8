"""The official clients, with tools and reasoning, on all three APIs."""

import json

import anthropic
import pytest

from support.harness import IM_END, events
from tests.server.apis import (
    ASK,
    BODY,
    CHAT,
    MESSAGES,
    MESSAGES_TOOLS,
    RESPONSES,
    RESPONSES_TOOLS,
    TOOLS,
    streamed_or_not,
)
from tests.server.calls import ARGUMENTS, CHAT_TOOLS, EDIT, written
from warpdecode.server import respond
from warpdecode.server.conversation import CallSyntax

CALLS = [("edit", ARGUMENTS), ("edit", {"path": "b"})]
FIRST_TURN = f"<think>\nHm é.\n</think>\n\nOn it.\n{written(CallSyntax.JSON, *CALLS)}"


@pytest.fixture
def two_turns(says, prompt):
    """The second prompt must hold the first turn just as the model wrote it, then the results."""
    says(FIRST_TURN, "Done.")
    yield
    results = "\n".join(f"<tool_response>\nok {i}\n</tool_response>" for i in range(2))
    assert json.dumps(CHAT_TOOLS[0], ensure_ascii=False) in prompt()
    assert prompt().endswith(
        f"<|im_start|>user\nFix it<|im_end|>\n<|im_start|>assistant\n{FIRST_TURN}<|im_end|>\n"
        f"<|im_start|>user\n{results}<|im_end|>\n<|im_start|>assistant\n"
    )


@pytest.fixture(scope="module")
def claude(running):
    transport = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(
        base_url=running[1], api_key="unused", max_retries=0, http_client=transport
    ) as client:
        yield client


@streamed_or_not
def test_two_turns_of_chat(client, two_turns, stream):
    def ask(messages):
        fields = {"model": "any", "messages": messages, "tools": TOOLS[CHAT]}
        if not stream:
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as reply:
            return reply.get_final_completion().choices[0]

    first = ask([ASK])
    message, calls = first.message, first.message.tool_calls
    assert (first.finish_reason, message.content) == ("tool_calls", "On it.")
    assert message.reasoning == message.reasoning_content == "Hm é."
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == CALLS
    assert len({call.id for call in calls}) == 2 and calls[0].id.count("call_") == 1
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": f"ok {i}"} for i, c in enumerate(calls)
    ]
    second = ask([ASK, message, *results])
    assert (second.finish_reason, second.message.content) == ("stop", "Done.")


@streamed_or_not
def test_two_turns_of_responses(client, two_turns, stream):
    def ask(items):
        fields = {"model": "any", "input": items, "tools": RESPONSES_TOOLS}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as reply:
            deltas = [event.delta for event in reply if event.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.get_final_response().output_text
            return reply.get_final_response()

    first = ask("Fix it")
    reasoning, _, *calls = first.output
    assert (first.status, reasoning.content[0].text) == ("completed", "Hm é.")
    assert first.output_text == "On it." and first.usage.output_tokens_details.reasoning_tokens == 6
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"ok {i}"}
        for i, call in enumerate(calls)
    ]
    assert ask([ASK, *first.output, *results]).output_text == "Done."


@streamed_or_not
def test_two_turns_of_messages(claude, two_turns, stream):
    def ask(messages):
        fields = {"model": "any", "messages": messages, "tools": MESSAGES_TOOLS}
        fields["thinking"] = {"type": "adaptive"}
        if stream:
            with claude.messages.stream(**fields, max_tokens=999) as events:
                reply = events.get_final_message()
        else:
            reply = claude.messages.create(**fields, max_tokens=999)
        assert claude.messages.count_tokens(**fields).input_tokens == reply.usage.input_tokens
        return reply

    first = ask([ASK])
    thinking, text, *calls = first.content
    assert (first.stop_reason, thinking.thinking, text.text) == ("tool_use", "Hm é.", "On it.")
    assert [(call.name, call.input) for call in calls] == CALLS
    results = [
        {"type": "tool_result", "tool_use_id": c.id, "content": f"ok {i}"}
        for i, c in enumerate(calls)
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = ask([ASK, *turns])
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "Done.")


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        (CHAT, {"parallel_tool_calls": False}),
        (RESPONSES, {"parallel_tool_calls": False}),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
    ],
)
def test_reply_ends_with_the_first_call_if_only_one_is_allowed(http, engine, ids, route, fields):
    engine.set_context(2048)
    engine.script = ids(written(CallSyntax.JSON, ("first", {"a": 1}), ("second", {})))
    reply = http.post(route, json=BODY | {"tools": TOOLS[route]} | fields).text
    assert "first" in reply and "second" not in reply and len(engine.aborted) == 1


@pytest.mark.parametrize(
    ("route", "label"),
    [(CHAT, '"finish_reason":"length"'), (RESPONSES, 'incomplete"'), (MESSAGES, '"max_tokens"')],
)
@streamed_or_not
@pytest.mark.parametrize("limit", [16, None], ids=["by the limit", "by an end token"])
def test_cut_call_is_labelled_as_cut(http, says, route, label, stream, limit):
    says(written(CallSyntax.JSON, *CALLS)[:70])
    limits = {"max_tokens": limit, "max_output_tokens": limit, "stream": stream}
    reply = http.post(route, json=BODY | {"tools": TOOLS[route]} | limits).text
    assert '"name":"edit"' in reply and label in reply and '"completed"' not in reply


def test_codex_gets_namespaces_back_and_its_instructions_merged(http, says, prompt):
    says(written(CallSyntax.JSON, ("wait", {}), ("agents__edit", {}), ("edit", {}), ("other", {})))
    inner = [{"type": "function", "name": name} for name in ("wait", "edit")]
    tools = [*RESPONSES_TOOLS, {"type": "namespace", "name": "agents", "tools": inner}]
    past = {"type": "function_call", "namespace": "agents", "name": "edit", "arguments": "{}"}
    rules = [{"role": "developer", "content": [{"type": "input_text", "text": t}]} for t in "BC"]
    body = {"instructions": "A", "input": [*rules, ASK, past, rules[0]]}
    output = http.post(RESPONSES, json=body | {"tools": [*tools, {"type": "web_search"}]}).json()
    names = [(item.get("namespace"), item["name"]) for item in output["output"]]
    assert names == [("agents", "wait"), ("agents", "edit"), (None, "edit"), (None, "other")]
    assert prompt().startswith("<|im_start|>system\nA\nB\nC\n\n# Tools") and "web_" not in prompt()
    assert (
        '"agents__edit", "arguments": {}}\n</tool_call><|im_end|>\n<|im_start|>system\nB'
        in prompt()
    )


def test_claude_codes_prompt_is_stable(http, says, prompt):
    says("a", "b")
    prompts = []
    for build, note in enumerate(["Note", [{"type": "text", "text": "Note"}]]):
        system = [
            {"type": "text", "text": t} for t in (f"x-anthropic-billing-header: {build}", "Be")
        ]
        body = {"system": system, "messages": [ASK, {"role": "system", "content": note}]}
        http.post(f"{MESSAGES}?beta=true", json=body).raise_for_status()
        prompts.append(prompt())
    assert prompts[0] == prompts[1] and prompts[0].startswith("<|im_start|>system\nBe<|im_end|>")
    assert "Fix it<|im_end|>\n<|im_start|>system\nNote<|im_end|>" in prompts[0]


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES, {"tools": [{"type": "functoin", **EDIT}]}, "tools[0]"),
        (RESPONSES, {"n": 2}, "n"),
        (RESPONSES, {"system": "Be brief."}, "system"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0]"),
        (MESSAGES, {"tools": MESSAGES_TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice"),
        (MESSAGES, {"system": "word " * 600}, None),
    ],
)
def test_what_cannot_be_honoured_is_refused(http, engine, route, fields, param):
    response = http.post(route, json=BODY | fields | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert response.json().get("type") == ("error" if route == MESSAGES else None)


@pytest.mark.parametrize(
    ("route", "fields", "thinks"),
    [
        (RESPONSES, {"reasoning": {"effort": "none"}}, False),
        (RESPONSES, {"reasoning": {"summary": "auto"}}, True),
        (MESSAGES, {}, False),
        (MESSAGES, {"thinking": {"type": "disabled"}}, False),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        (MESSAGES, {"chat_template_kwargs": {"enable_thinking": True}}, True),
    ],
)
def test_each_api_switches_thinking_with_its_own_field(http, engine, prompt, route, fields, thinks):
    http.post(route, json=BODY | fields).raise_for_status()
    assert prompt().endswith("assistant\n" if thinks else "</think>\n\n")


def test_messages_names_the_stop_sequence(http, says):
    says("one. two")
    reply = http.post(MESSAGES, json=BODY | {"stop_sequences": ["!", "."]}).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", ".")


@pytest.mark.parametrize(
    ("route", "filler", "failure"),
    [(RESPONSES, "response.in_progress", "response.failed"), (MESSAGES, "ping", "error")],
)
def test_held_back_text_is_covered_by_keep_alives_and_failure_ends_the_stream(
    http, engine, ids, monkeypatch, route, filler, failure
):
    monkeypatch.setattr(respond, "KEEP_ALIVE_S", 0.05)
    engine.set_context(2048)
    engine.script = [*[*ids(" "), 0.01] * 30, "logits are NaN"]
    response = http.post(route, json=BODY | {"tools": TOOLS[route], "stream": True})
    _, *fillers, last = events(response)
    assert {event["type"] for event in fillers} == {filler} and len(fillers) >= 3
    assert last["type"] == failure and "logits are NaN" in json.dumps(last)


@pytest.mark.parametrize("route", [*TOOLS, "/v1/completions"])
@streamed_or_not
def test_salt_goes_in_and_the_cached_count_comes_out(http, engine, route, stream):
    engine.num_cached_tokens = 4
    body = BODY if route in TOOLS else {"prompt": "a b c d e f"}
    body = body | {
        "cache_salt": "team",
        "n": 1 if route in (RESPONSES, MESSAGES) else 2,
        "stream": stream,
    }
    response = http.post(route, json=body | {"stream_options": {"include_usage": True}})
    last = list(events(response))[-1 if route == RESPONSES else -2] if stream else response.json()
    usage = last.get("response", last)["usage"]
    assert {request.cache_salt for request in engine.requests} == {"team"}
    if route == MESSAGES:
        assert usage["cache_read_input_tokens"] == 4
        assert usage["input_tokens"] == len(engine.requests[0].prompt) - 4
    else:
        details = "input_tokens_details" if route == RESPONSES else "prompt_tokens_details"
        written = {"cache_write_tokens": 0} if route == RESPONSES else {}
        assert usage[details] == {"cached_tokens": 4} | written


def test_reasoning_that_quotes_its_closing_tag_stays_out_of_the_answer(http, engine, ids):
    pieces = ["<think>", "It ends at `</", "think", ">` here.", "</think>", "Yes"]
    engine.script = [*(token for piece in pieces for token in ids(piece)), IM_END]
    message = http.post(CHAT, json=BODY).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("It ends at `</think>` here.", "Yes")
