"""What one request can cost the server."""

import json
import socket

import pytest

from tests.server.harness import MAX_MODEL_LEN, wait_until
from warpdecode.server import generate
from warpdecode.server.body import (
    MAX_BODY_BYTES,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
    MAX_JSON_VALUES,
)
from warpdecode.server.tokenizer import Tokenizer

COMPLETIONS = "/v1/completions"


def send_head(connection, length):
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n"
    connection.sendall(head.encode())


def test_large_body_is_refused_before_it_is_sent(http, engine):
    with socket.create_connection((http.base_url.host, http.base_url.port), 5) as connection:
        send_head(connection, MAX_BODY_BYTES + 1)
        assert connection.recv(12) == b"HTTP/1.1 413"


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
    engine.widen(len(ids(text := " " * 200_000)) + 1)
    assert http.post(COMPLETIONS, json={"prompt": text}).status_code == 200


def test_client_that_stops_reading_loses_its_request(http, engine, monkeypatch):
    monkeypatch.setattr(generate, "MAX_BACKLOG_BYTES", 2**20)
    engine.widen(100_000)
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
