"""What one request can cost the server."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest
import uvicorn

from support.harness import MAX_MODEL_LEN, ScriptedEngine, make_app, serve, wait_until
from warpdecode.server import app, generate
from warpdecode.server.body import (
    MAX_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)
from warpdecode.server.http import uploads
from warpdecode.server.http.uploads import Connection
from warpdecode.server.tokenizer import Tokenizer

COMPLETIONS = "/v1/completions"
SMALL, LARGE = b'{"prompt": "a"}', 600_000  # A body, and a size to pad it to.


def send_head(connection, length):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())


def test_large_body_is_refused_before_it_is_sent(http, engine):
    with socket.create_connection((http.base_url.host, http.base_url.port), 5) as connection:
        send_head(connection, MAX_BODY_BYTES + 1)
        assert connection.recv(12) == b"HTTP/1.1 413"


def trickle_until_answered(connection):
    """Send a space every 10 ms, and return all that the server says before it hangs up."""
    for _ in range(2000):
        if select.select([connection], [], [], 0.01)[0]:
            break
        with suppress(ConnectionError):
            connection.sendall(b" ")
    else:
        pytest.fail("The server is still listening.")
    answer = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(4096):
            answer += piece
    return answer


@pytest.mark.parametrize("num_sent", [0, 2**20])
def test_a_body_that_stops_arriving_gets_408(http, engine, monkeypatch, num_sent):
    monkeypatch.setattr(uploads, "MAX_PAUSE_S", 0.2)
    with socket.create_connection((http.base_url.host, http.base_url.port), 20) as connection:
        send_head(connection, 2**21)
        connection.sendall(b" " * num_sent)
        with connection.makefile("rb") as stream:
            answer = stream.read()  # To the end, so the server must hang up.
    assert answer.startswith(b"HTTP/1.1 408") and b"stopped arriving" in answer
    monkeypatch.undo()
    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", 2**20)  # It has given every byte back.
    assert http.post(COMPLETIONS, content=SMALL.ljust(2**20)).status_code == 200


def test_a_body_that_trickles_gets_408(http, engine, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PAUSE_S", 0.2)
    with socket.create_connection((http.base_url.host, http.base_url.port), 20) as connection:
        send_head(connection, 2**21)
        assert trickle_until_answered(connection).startswith(b"HTTP/1.1 408")


@pytest.fixture
def hold(monkeypatch):
    """Bodies of `LARGE` bytes wait in their threads until `hold.release()`."""
    may_end, parse = threading.Event(), app.parse_body
    hold = SimpleNamespace(bodies=[], release=may_end.set)

    def held_parse(raw):
        if len(raw) == LARGE:
            hold.bodies.append(raw)
            may_end.wait(60)
        return parse(raw)

    monkeypatch.setattr(app, "parse_body", held_parse)
    yield hold
    hold.release()


def test_bodies_share_a_budget_that_small_ones_pass(http, engine, monkeypatch, hold):
    def status(size):
        return http.post(COMPLETIONS, content=SMALL.ljust(size)).status_code

    monkeypatch.setattr(uploads, "MAX_HELD_BYTES", LARGE)
    with ThreadPoolExecutor(1) as clients:
        held = clients.submit(status, LARGE)
        wait_until(lambda: hold.bodies)
        statuses = [status(uploads.SMALL_BODY_BYTES + 1), status(uploads.SMALL_BODY_BYTES)]
        hold.release()
    assert [*statuses, held.result(), status(LARGE)] == [503, 200, 200, 200]
    assert not any(hold.bodies)  # Freed, though we still refer to them.


def test_smaller_bodies_are_answered_while_large_ones_fill_their_lane(http, engine, hold):
    """33 are more than the threads that asyncio has on any machine."""
    with ExitStack() as stack:
        address = http.base_url.host, http.base_url.port
        large = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(33)]
        for connection in large:
            send_head(connection, LARGE)
            connection.sendall(SMALL.ljust(LARGE))
        wait_until(lambda: len(hold.bodies) >= 2)
        for size in (0, 200_000):
            assert http.post(COMPLETIONS, content=SMALL.ljust(size)).status_code == 200
        assert len(hold.bodies) == 2
        hold.release()
        assert {connection.recv(12) for connection in large} == {b"HTTP/1.1 200"}


def test_a_connection_that_never_gets_to_a_request_is_closed(byte_folder, monkeypatch):
    def config(*args, make=uvicorn.Config, **settings):
        return make(*args, **settings | {"http": Connection, "timeout_keep_alive": 0.5})

    monkeypatch.setattr(uvicorn, "Config", config)
    monkeypatch.setattr(uploads, "FIRST_HEADERS_TIMEOUT_S", 0.5)
    engine, endless = ScriptedEngine(), b"GET /health HTTP/1.1\r\nHost: test\r\nName:"
    engine.script = [0.7, *[1] * 16]  # A request outlasts the deadline.
    with serve(make_app(byte_folder, engine)) as server, ExitStack() as stack:
        address = server.servers[0].sockets[0].getsockname()
        silent, first, second = (
            stack.enter_context(socket.create_connection(address, 20)) for _ in range(3)
        )
        send_head(second, len(SMALL))
        second.sendall(SMALL)
        first.sendall(endless)
        assert trickle_until_answered(first) == silent.recv(1) == b""
        with HTTPResponse(second) as reply:
            reply.begin()
            assert reply.status == 200 and reply.read()
        second.sendall(endless)
        assert trickle_until_answered(second) == b""


def test_nesting_is_limited(http, engine):
    def post(depth):
        nested = "[" * (depth - 1) + "]" * (depth - 1)
        return http.post(COMPLETIONS, content=f'{{"prompt": "a", "extra": {nested}}}')

    assert post(MAX_JSON_DEPTH).status_code == 200
    assert (
        f"limit is {MAX_JSON_DEPTH} levels" in post(MAX_JSON_DEPTH + 1).json()["error"]["message"]
    )


@pytest.mark.parametrize(
    ("part", "limit"), [([], MAX_JSON_CONTAINERS), ({}, MAX_JSON_CONTAINERS), (1, MAX_JSON_VALUES)]
)
def test_the_parts_of_a_body_are_limited_but_not_the_text_in_its_strings(http, engine, part, limit):
    def post(extra):
        body = {"prompt": '"a\\', "extra": extra}
        return http.post(COMPLETIONS, content=json.dumps(body, separators=(",", ":")))

    assert post([part] * (limit - 2)).status_code == 200
    refused = post([part] * limit)
    assert refused.status_code == 400 and f" {limit} " in refused.json()["error"]["message"]
    assert post(json.dumps([part] * limit)).status_code == 200


def test_hopeless_text_is_refused_after_a_small_part_is_tokenized(http, engine, monkeypatch):
    lengths, encode = [], Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda self, t, **k: lengths.append(len(t)) or encode(self, t, **k)
    )
    error = http.post(COMPLETIONS, json={"prompt": " cat" * 1_000_000}).json()["error"]
    assert error["code"] == "context_length_exceeded" and sum(lengths) < 100_000
    assert f"1000000 tokens > {MAX_MODEL_LEN} maximum" in error["message"]


def test_long_text_of_few_tokens_is_served(http, engine, ids):
    engine.set_context(len(ids(text := " " * 200_000)) + 1)
    assert http.post(COMPLETIONS, json={"prompt": text}).status_code == 200


def test_client_that_stops_reading_loses_its_request(http, engine, monkeypatch):
    monkeypatch.setattr(generate, "MAX_BACKLOG_BYTES", 2**20)
    engine.set_context(100_000)
    engine.script = [1] * 90_000
    body = json.dumps({"prompt": "a", "max_tokens": 90_000, "logprobs": 20, "stream": True})
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect((http.base_url.host, http.base_url.port))
        send_head(connection, len(body))
        connection.sendall(body.encode())
        wait_until(lambda: engine.aborted, timeout_s=60)
        connection.settimeout(10)
        lines = connection.makefile("rb")
        assert any(b"fell too far behind" in line for line in lines)
        lines.close()
