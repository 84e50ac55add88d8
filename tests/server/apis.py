"""The three chat APIs behind one function, so that a test can hold on all of them."""

import json
from typing import NamedTuple

import pytest

from support.harness import events
from tests.server.calls import CHAT_TOOLS, EDIT, EDIT_SCHEMA

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"role": "user", "content": "Fix it"}
BODY = {"messages": [ASK], "input": [ASK]}
RESPONSES_TOOLS = [{"type": "function", **EDIT}]
MESSAGES_TOOLS = [{"name": "edit", "description": EDIT["description"], "input_schema": EDIT_SCHEMA}]
TOOLS = {CHAT: CHAT_TOOLS[:1], RESPONSES: RESPONSES_TOOLS, MESSAGES: MESSAGES_TOOLS}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])
every_api = pytest.mark.parametrize("route", TOOLS)


class Reply(NamedTuple):
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()  # Of (name, the arguments' JSON).
    is_cut: bool = False

    @property
    def loaded(self):
        return [(name, json.loads(text, object_pairs_hook=_once)) for name, text in self.calls]


def _once(pairs):
    assert len(dict(pairs)) == len(pairs), "a key was sent twice"
    return dict(pairs)


def tools_for(route, name, schema, description=""):
    function = {"name": name, "description": description}
    if route == MESSAGES:
        return [function | {"input_schema": schema}]
    function["parameters"] = schema
    return [{"type": "function"} | ({"function": function} if route == CHAT else function)]


def ask(http, route, stream, **fields):
    """A stream is read from its deltas alone."""
    body = BODY | {"stream": stream} | fields
    response = http.post(route, json=body)
    assert response.status_code == 200, response.text
    read = {CHAT: _chat, RESPONSES: _responses, MESSAGES: _messages}[route]
    texts, calls, is_cut = {"reasoning": "", "text": ""}, [], False
    for payload in events(response) if stream else [response.json()]:
        for kind, value in read(payload) if payload != "[DONE]" else ():
            if kind == "call":
                calls.append((value, ""))
            elif kind == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + value)
            elif kind == "is_cut":
                is_cut |= value
            else:
                texts[kind] += value
    return Reply(**texts, calls=tuple(calls), is_cut=is_cut)


def _chat(payload):
    [choice] = payload["choices"]
    message = choice.get("message") or choice["delta"]
    yield "reasoning", message.get("reasoning", "")
    yield "text", message.get("content") or ""
    for call in message.get("tool_calls", ()):
        if "id" in call:
            yield "call", call["function"]["name"]
        yield "arguments", call["function"]["arguments"]
    yield "is_cut", choice["finish_reason"] == "length"


def _responses(payload):
    kinds = {"reasoning_text": "reasoning", "output_text": "text"}
    match payload:
        case {"output": items, "status": status}:
            for item in items:
                if "call_id" in item:
                    yield "call", item["name"]
                    yield "arguments", item.get("arguments", item.get("input"))
                yield from ((kinds[part["type"]], part["text"]) for part in item.get("content", ()))
            yield "is_cut", status == "incomplete"
        case {"type": "response.output_item.added", "item": {"call_id": _, "name": name}}:
            yield "call", name
        case {"type": kind, "delta": delta}:
            yield kinds.get(kind.split(".")[1], "arguments"), delta
        case {"type": "response.incomplete"}:
            yield "is_cut", True


def _messages(payload):
    for part in payload.get("content") or [
        payload.get("content_block") or payload.get("delta", {})
    ]:
        if "name" in part:
            yield "call", part["name"]
            yield "arguments", json.dumps(part["input"]) if "content" in payload else ""
        if "partial_json" in part:
            yield "arguments", part["partial_json"]
        yield from (("reasoning", part.get("thinking", "")), ("text", part.get("text", "")))
    yield "is_cut", payload.get("delta", payload).get("stop_reason") == "max_tokens"
