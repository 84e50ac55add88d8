"""Loading, failure, silence, disconnects and shutdown, each over a real socket."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import anthropic
import httpx
import openai
import pytest

from support.harness import (
    IM_END,
    MAX_MODEL_LEN,
    ScriptedEngine,
    events,
    make_app,
    serve,
    wait_until,
)
from warpdecode.server import respond
from warpdecode.server.errors import ApiError
from warpdecode.server.tokenizer import Tokenizer

BODY = {"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ROUTES = [("GET", "/health"), ("GET", "/v1/models"), ("POST", CHAT), ("POST", COMPLETIONS)]


def test_ready_server_lists_its_model(client, http, engine):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == ("test-model", MAX_MODEL_LEN)
    assert http.get("/health").status_code == 200


def test_the_model_list_is_also_a_whole_page_of_anthropics(http, engine):
    page = http.get("/v1/models").json()
    [model] = map(anthropic.types.ModelInfo.model_validate, page["data"])
    assert (model.display_name, model.max_input_tokens) == ("test-model", MAX_MODEL_LEN)
    assert model.created_at.timestamp() == page["data"][0]["created"]
    assert (page["has_more"], page["first_id"], page["last_id"]) == (False, model.id, model.id)


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (400, "invalid_request_error"),
        (401, "authentication_error"),
        (403, "permission_error"),
        (404, "not_found_error"),
        (408, "timeout_error"),
        (413, "invalid_request_error"),
        (500, "api_error"),
        (503, "overloaded_error"),
    ],
)
def test_errors_of_messages_have_anthropics_types(http, engine, monkeypatch, status, kind):
    def refuse(request, deliver):
        raise ApiError("No.", "field", status=status, code="why")

    monkeypatch.setattr(engine, "submit", refuse)
    reply = http.post("/v1/messages", json=BODY | {"max_tokens": 1})
    error = {"message": "No.", "type": kind, "param": "field", "code": "why"}
    assert (reply.status_code, reply.json()) == (status, {"type": "error", "error": error})
    assert kind in get_args(anthropic.types.ErrorType)


@pytest.mark.parametrize(("method", "path"), ROUTES)
@pytest.mark.parametrize(
    ("state", "value", "reason"), [("info", None, "loading"), ("failure", "no memory", "no memory")]
)
def test_loading_or_dead_engine_gives_503(http, engine, method, path, state, value, reason):
    setattr(engine, state, value)
    response = http.request(method, path, json=BODY)
    assert (response.status_code, response.headers["retry-after"]) == (503, "3")
    assert reason in response.json()["error"]["message"]


def test_engine_that_dies_during_tokenizing_gives_503(http, engine, monkeypatch):
    def encode(*args, **kwargs):
        engine.failure = "no memory"
        return [1]

    monkeypatch.setattr(Tokenizer, "encode", encode)
    assert http.post(COMPLETIONS, json=BODY | {"stream": True}).status_code == 503


@pytest.mark.parametrize("stream", [False, True])
def test_refused_choice_gives_its_status_and_aborts_the_others(http, engine, monkeypatch, stream):
    def submit_two(request, deliver, submit=engine.submit):
        if len(engine.requests) == 2:
            raise ApiError("The queue is full.", status=503)
        submit(request, deliver)

    monkeypatch.setattr(engine, "submit", submit_two)
    response = http.post(CHAT, json=BODY | {"n": 3, "stream": stream})
    assert (response.status_code, response.headers["retry-after"]) == (503, "3")
    assert engine.aborted == [request.id for request in engine.requests] != []


def test_our_own_fault_gets_the_error_body(http, engine, monkeypatch):
    monkeypatch.setattr(engine, "submit", None)
    response = http.post(COMPLETIONS, json=BODY, headers={"Connection": "close"})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


def test_failure_mid_stream_ends_in_an_error_event(client, http, engine, ids):
    engine.script = [*ids("Hi"), "logits are NaN"]
    *chunks, last = events(http.post(COMPLETIONS, json=BODY | {"stream": True}))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert [(choice["text"], choice["finish_reason"]) for choice in choices] == [("Hi", None)]
    assert last["error"]["type"] == "server_error"
    with pytest.raises(openai.APIError, match="logits are NaN"):
        list(client.chat.completions.create(model="any", messages=BODY["messages"], stream=True))


def test_one_failed_choice_fails_the_request_and_aborts_the_rest(http, engine):
    scripts = iter([[1], [1, "logits are NaN"]])
    engine.script = lambda request: next(scripts)
    response = http.post(CHAT, json=BODY | {"n": 2})
    assert response.status_code == 500 and "logits are NaN" in response.json()["error"]["message"]
    assert engine.aborted == [engine.requests[0].id]


@pytest.mark.parametrize(("path", "empty"), [(CHAT, {"delta": {}}), (COMPLETIONS, {"text": ""})])
def test_silence_is_filled_with_real_events(http, engine, monkeypatch, path, empty):
    monkeypatch.setattr(respond, "KEEP_ALIVE_S", 0.02)
    engine.script = [0.3, IM_END]
    *chunks, last, _ = events(http.post(path, json=BODY | {"stream": True}))
    fillers = [chunk["choices"] for chunk in chunks if chunk.get("keep_alive")]
    assert len(fillers) >= 2 and last["choices"][0]["finish_reason"] == "stop"
    assert fillers[0] == [{"index": 0, "logprobs": None, "finish_reason": None, **empty}]


def test_headers_and_first_event_do_not_wait_for_the_engine(http, engine):
    engine.script = []
    with http.stream("POST", CHAT, json=BODY | {"stream": True}, timeout=5) as response:
        assert next(events(response))["choices"][0]["delta"]["role"] == "assistant"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [[], [1, 0.05] * 400], ids=["queued", "decoding"])
def test_disconnect_aborts_every_choice(http, engine, caplog, stream, script):
    engine.script = script
    body = json.dumps(BODY | {"n": 2, "stream": stream})
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: len(engine.requests) == 2)
    wait_until(lambda: len(engine.aborted) == 2, timeout_s=5)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_disconnect_is_still_noticed_after_a_long_silence(http, engine, monkeypatch):
    monkeypatch.setattr(respond, "KEEP_ALIVE_S", 0.02)
    engine.script = []
    with http.stream("POST", COMPLETIONS, json=BODY | {"stream": True}) as response:
        assert next(events(response))["keep_alive"]
    wait_until(lambda: len(engine.aborted) == 1, timeout_s=5)


def test_a_prompt_being_tokenized_does_not_freeze_other_requests(http, engine, monkeypatch):
    started, may_finish, encode = threading.Event(), threading.Event(), Tokenizer.encode

    def held_encode(*args, **kwargs):
        started.set()
        may_finish.wait(60)
        return encode(*args, **kwargs)

    monkeypatch.setattr(Tokenizer, "encode", held_encode)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(http.post, COMPLETIONS, json={"prompt": "hello"})
        try:
            assert started.wait(30) and http.get("/health", timeout=30).status_code == 200
        finally:
            may_finish.set()
    assert held.result().status_code == 200


def test_shutdown_lets_short_requests_finish_and_fails_the_rest(byte_folder):
    engine = ScriptedEngine()
    engine.script = [1, 0.3, 1]
    bodies = [{"max_tokens": 2, "stream": True}, {"stream": True}, {}]
    with serve(make_app(byte_folder, engine)) as server, ThreadPoolExecutor() as pool:
        url = server.url + COMPLETIONS
        calls = [pool.submit(httpx.post, url, json=BODY | b, trust_env=False) for b in bodies]
        wait_until(lambda: len(engine.requests) == 3)
        server.should_exit = True
        short, streamed, whole = (call.result() for call in calls)
    assert list(events(short))[-1] == "[DONE]"
    *chunks, last = events(streamed)
    assert "shutting down" in last["error"]["message"]
    assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)
    assert whole.status_code == 503 and len(engine.aborted) == 2


def test_shutdown_fails_requests_that_are_still_arriving_or_being_tokenized(
    byte_folder, monkeypatch
):
    """With a 503, on which a proxy tries another replica."""
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(Tokenizer, "encode", lambda *_, **__: has_begun.set() or may_end.wait(30))
    with serve(make_app(byte_folder, ScriptedEngine())) as server, ThreadPoolExecutor() as pool:
        url = httpx.URL(server.url + COMPLETIONS)
        with socket.create_connection((url.host, url.port), 30) as arriving:
            head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n"
            arriving.sendall(head.encode())
            tokenizing = pool.submit(httpx.post, url, json=BODY, timeout=30, trust_env=False)
            assert has_begun.wait(30)
            server.should_exit = True
            replies = arriving.recv(12), tokenizing.result().status_code
            may_end.set()
    assert replies == (b"HTTP/1.1 503", 503)
