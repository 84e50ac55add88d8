"""A field that would change a reply is honoured, or refused by name."""

import pytest
from openai.types.responses import Response

from support.harness import events
from tests.server.apis import (
    ASK,
    BODY,
    CHAT,
    MESSAGES,
    RESPONSES,
    TOOLS,
    Reply,
    ask,
    every_api,
    streamed_or_not,
)
from warpdecode.protocol import ThinkingBudget

COMPLETIONS = "/v1/completions"
BODIES = dict.fromkeys(TOOLS, BODY) | {COMPLETIONS: {"prompt": "Hi"}}
every_route = pytest.mark.parametrize("route", [*TOOLS, COMPLETIONS])
CONTINUE = {CHAT: {"continue_final_message": True, "add_generation_prompt": False}, MESSAGES: {}}


@every_route
def test_each_spelling_of_a_constraint_reaches_the_engine(http, engine, route):
    schema, rules = {"const": "marker"}, 'root ::= "marker"'
    for fields in [
        {"structured_outputs": {"json": schema}},
        {"structured_outputs": {"choice": ["marker"]}},
        {"guided_json": schema},
        {"guided_regex": "marker"},
        {"guided_grammar": rules},
        {"regex": "marker"},
        {"ebnf": rules},
        {"json_schema": '{"const": "marker"}'},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ]:
        http.post(route, json=BODIES[route] | fields).raise_for_status()
        assert "marker" in engine.requests[-1].grammar, fields


@every_route
def test_each_apis_name_for_a_limit_or_a_stop_works_on_all(http, engine, says, route):
    for limit in ["max_tokens", "max_completion_tokens", "max_output_tokens"]:
        for stop in ["stop", "stop_sequences"]:
            says("one. second")
            reply = http.post(
                route, json=BODIES[route] | {limit: 7, stop: ["."], "min_tokens": 1}
            ).text
            assert '"one"' in reply and "second" not in reply
            assert (engine.requests[-1].max_tokens, engine.requests[-1].min_tokens) == (7, 1)


@every_route
def test_another_servers_setting_is_refused_by_name(http, engine, route):
    for name, value in [("typical_p", 0.5), ("stop_regex", "a"), ("bad_words", ["a"])]:
        assert http.post(route, json=BODIES[route] | {name: value}).json()["error"]["param"] == name


def test_completions_refuses_what_needs_a_template(http, engine):
    for name, value in [("enable_thinking", False), ("thinking_token_budget", 5), ("tools", [{}])]:
        assert (
            http.post(COMPLETIONS, json=BODIES[COMPLETIONS] | {name: value}).json()["error"][
                "param"
            ]
            == name
        )


@every_api
def test_thinking_is_switched_by_any_clients_field(http, engine, prompt, route):
    for fields, thinks in [
        ({"enable_thinking": False}, False),
        ({"enable_thinking": True}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "between_tools"}}, True),
        ({"reasoning": {"enabled": False}}, False),
        ({"thinking": {"budget_tokens": 5}}, True),
        ({"reasoning_budget": 5}, True),
        ({"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}}, True),
    ]:
        http.post(route, json=BODY | fields).raise_for_status()
        assert prompt().endswith("assistant\n" if thinks else "</think>\n\n"), fields


@every_api
def test_a_thinking_budget_reaches_the_engine(http, engine, ids, route):
    for fields, budget in [
        ({"thinking_token_budget": 5}, ThinkingBudget(5, *ids("<think>", "</think>"))),
        ({"thinking_token_budget": -1}, None),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            ThinkingBudget(9, *ids("<think>", "</think>")),
        ),
        ({"thinking_token_budget": 5, "enable_thinking": False}, None),
    ]:
        http.post(route, json=BODY | {"enable_thinking": True} | fields).raise_for_status()
        assert engine.requests[-1].thinking_budget == budget


@streamed_or_not
def test_chat_counts_reasoning_tokens_as_responses_does(http, says, stream):
    says(*["<think>\nOne two three.\n</think>\n\nYes"] * 2)
    expected = http.post(RESPONSES, json=BODY).json()["usage"]["output_tokens_details"]
    reply = http.post(CHAT, json=BODY | {"stream": stream, "stream_options": {"include_usage": 1}})
    usage = (list(events(reply))[-2] if stream else reply.json())["usage"]
    assert usage["completion_tokens_details"] == expected == {"reasoning_tokens": 6}


@pytest.mark.parametrize("token", ["<|im_start|>", "<|im_end|>"])
def test_messages_names_a_stop_sequence_that_spells_a_token(http, says, token):
    says(f"one{token} two")
    reply = http.post(MESSAGES, json=BODY | {"stop_sequences": [token]}).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", token)
    assert reply["content"] == [{"type": "text", "text": "one"}]


@pytest.mark.parametrize("route", CONTINUE)
@streamed_or_not
@pytest.mark.parametrize(
    ("start", "ending", "reply"),
    [
        ("It is ", "<think>\n\n</think>\n\nIt is ", Reply("", " more</think>Yes")),
        ("<think>\nA\n</think>\n\nB", "<think>\nA\n</think>\n\nB", Reply("", " more</think>Yes")),
        ("<think>\nLet me", "<think>\nLet me", Reply(" more", "Yes")),
    ],
)
def test_the_reply_goes_on_from_a_given_start(
    http, says, prompt, route, stream, start, ending, reply
):
    says(" more</think>Yes")
    messages = [ASK, {"role": "assistant", "content": start}]
    assert ask(http, route, stream, messages=messages, **CONTINUE[route]) == reply
    assert prompt().endswith(f"Fix it<|im_end|>\n<|im_start|>assistant\n{ending}")


@pytest.mark.parametrize("mark", ["prefix", "partial"])
def test_a_message_may_mark_itself_as_the_start(http, prompt, mark):
    http.post(CHAT, json={"messages": [ASK, {"role": "assistant", "content": "It", mark: True}]})
    assert prompt().endswith("</think>\n\nIt")


def test_counting_routes_see_the_given_start_too(coder, engine):
    body = {"messages": [ASK, {"role": "assistant", "content": "{"}]}
    coder.post(MESSAGES, json=body).raise_for_status()
    [request] = engine.requests
    assert coder.post("/tokenize", json=body | CONTINUE[CHAT]).json()["tokens"] == request.prompt
    counted = coder.post(f"{MESSAGES}/count_tokens", json=body).json()
    assert counted == {"input_tokens": len(request.prompt)}
    assert coder.post(MESSAGES, json=body | {"regex": "a"}).json()["error"]["param"] == "regex"


@streamed_or_not
def test_a_response_has_every_field_that_the_sdk_requires(http, says, stream):
    says("<think>Hm</think>Hi\n<tool_call>\n" + '{"name": "f", "arguments": {"input": "a"}}')
    space = {"type": "namespace", "name": "n", "description": "", "tools": TOOLS[RESPONSES]}
    tools = [*TOOLS[RESPONSES], {"type": "custom", "name": "f"}, space]
    reply = http.post(RESPONSES, json=BODY | {"tools": tools, "stream": stream})
    bodies = [e["response"] for e in events(reply) if "response" in e] if stream else [reply.json()]
    *_, last = map(Response.model_validate, bodies)
    assert [tool.name for tool in last.tools] == ["edit", "f", "n"]
    assert [item.type for item in last.output] == ["reasoning", "message", "custom_tool_call"]
