"""The key, the queue's limit, the metrics and the log, over a socket and a scripted engine."""

import asyncio
import importlib.metadata
import logging
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from support import harness
from support.serving import read_metrics
from warpdecode.cli.serve import build_app
from warpdecode.options import ServerOptions
from warpdecode.protocol import EngineStats
from warpdecode.server import generate
from warpdecode.server.app import create_app
from warpdecode.server.http.drain import DrainingServer
from warpdecode.server.tokenizer import Tokenizer

KEY = "sk-very-secret"
COMPLETIONS = "/v1/completions"


class Engine(harness.ScriptedEngine):
    stats = EngineStats(num_slots=2)


@pytest.fixture
def folder(tmp_path):
    return harness.write_byte_checkpoint(tmp_path)


@contextmanager
def served(folder, **options):
    engine = Engine()
    app = build_app(ServerOptions(folder, "tiny", **options), engine)
    with harness.serve(app) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        yield engine, http


def test_the_key_guards_every_route_but_health(folder):
    routes = create_app(ServerOptions(folder, "tiny"), Engine()).routes
    paths = {route.path for route in routes} - {"/health"}
    paths |= {"/metrics", "/absent", "/health/", "/healthz", "/health%2F..%2Fmetrics", "/v1/health"}
    with served(folder, api_keys=(KEY,)) as (engine, http):
        assert http.get("/health").status_code == 200
        for path in paths:
            for method in ("GET", "POST", "OPTIONS"):
                reply = http.request(method, path, json={"prompt": "a"})
                assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
                assert "API key" in reply.json()["error"]["message"]
                assert ("type" in reply.json()) == path.startswith("/v1/messages")
    assert COMPLETIONS in paths and not engine.requests


def test_the_key_is_taken_from_either_header_and_only_whole(folder):
    right = [
        {"Authorization": f"Bearer {KEY}"},
        {"Authorization": f"bearer  {KEY}"},
        {"X-Api-Key": KEY},
        {"X-Api-Key": KEY, "Authorization": "Bearer placeholder"},
        {"X-Api-Key": "placeholder", "Authorization": f"Bearer {KEY}"},
    ]
    wrong = [{"Authorization": value} for value in (KEY, f"Basic {KEY}", "Bearer", "Bearer x")]
    wrong += [{"X-Api-Key": value} for value in ("", KEY[:-1], KEY + "x", KEY.upper(), b"\xff")]
    with served(folder, api_keys=(KEY,)) as (_, http):
        statuses = [http.get("/v1/models", headers=h).status_code for h in right + wrong]
    assert statuses == [200] * len(right) + [401] * len(wrong)


def test_every_key_works_and_has_a_prefix_cache_of_its_own(folder):
    def salt(key, **fields):
        reply = http.post(COMPLETIONS, json={"prompt": "a"} | fields, headers={"x-api-key": key})
        assert reply.status_code == 200
        return engine.requests[-1].cache_salt

    with served(folder, api_keys=("alice", "bob")) as (engine, http):
        engine.script = [1] * 16
        alices = [salt("alice"), salt("alice", cache_salt="x"), salt("alice", cache_salt="None")]
        bobs = [salt("bob"), salt("bob", cache_salt="x"), salt("bob", cache_salt=alices[0])]
        assert len({*alices, *bobs}) == 6
        assert [salt("alice"), salt("bob", cache_salt="x")] == [alices[0], bobs[1]]
        assert http.get("/v1/models", headers={"x-api-key": "alicebob"}).status_code == 401


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gives_503_until_there_is_room(folder, stream):
    body = {"prompt": "a", "max_tokens": 1, "stream": stream}
    with served(folder, max_queued_requests=2) as (engine, http):
        engine.script = []
        with ExitStack() as streams:
            for _ in range(3):
                streams.enter_context(
                    http.stream("POST", COMPLETIONS, json=body | {"stream": True})
                )
            refused = http.post(COMPLETIONS, json=body | {"n": 2})
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "3")
            assert "--max-queued-requests is 2" in refused.json()["error"]["message"]
            assert len(engine.running) == 3
        harness.wait_until(lambda: not engine.running)
        engine.script = [1]
        assert http.post(COMPLETIONS, json=body | {"n": 4}).status_code == 200
        assert http.post(COMPLETIONS, json=body | {"n": 5}).json()["error"]["param"] == "n"
        engine.stats = EngineStats(num_slots=100, num_waiting=2)  # As when pages run out.
        assert http.post(COMPLETIONS, json=body).status_code == 503


def test_a_full_queue_spends_no_time_on_a_prompt_and_still_counts_tokens(folder, monkeypatch):
    texts = []
    monkeypatch.setattr(Tokenizer, "encode", lambda _, text, **__: texts.append(text) or [1])
    with served(folder, max_queued_requests=2) as (engine, http):
        engine.stats = EngineStats(num_slots=2, num_waiting=2)
        assert http.post(COMPLETIONS, json={"prompt": "refused"}).status_code == 503
        assert http.post("/tokenize", json={"prompt": "counted"}).status_code == 200
    assert texts == ["counted"]


def test_bodies_that_are_being_tokenized_hold_places_in_the_queue(folder, monkeypatch):
    texts, may_finish = [], threading.Event()

    def encode(_, text, **__):
        texts.append(text)
        may_finish.wait(60 if text != "late" else 0)
        return [1] if text else []

    def status(prompt):
        return http.post(COMPLETIONS, json={"prompt": prompt, "max_tokens": 1}).status_code

    monkeypatch.setattr(Tokenizer, "encode", encode)
    with served(folder, max_queued_requests=1) as (engine, http), ThreadPoolExecutor(3) as clients:
        engine.script = [1]
        held = clients.map(status, ["a", "b", ""])
        harness.wait_until(lambda: len(texts) == 3)
        refused = status("late")
        may_finish.set()
        assert (refused, *held) == (503, 200, 200, 400) and "late" not in texts
        assert list(clients.map(status, "abc")) == [200] * 3


def test_metrics_count_tokens_and_tell_endings_apart(folder):
    letter = harness.byte_tokenizer().token_to_id("x")
    with served(folder) as (engine, http):
        engine.stats = EngineStats(8, 3, 4, 10, 20, 10, 5, 6, 70, 60)
        engine.script = [letter] * 3
        http.post(COMPLETIONS, json={"prompt": "four", "max_tokens": 3, "n": 2})
        engine.script = [letter]
        http.post(COMPLETIONS, json={"prompt": "a", "stop": "x"})
        with http.stream("POST", COMPLETIONS, json={"prompt": "a", "stream": True}) as reply:
            next(reply.iter_lines())
        engine.script = ["NaN"]
        http.post(COMPLETIONS, json={"prompt": "a"})
        http.post(COMPLETIONS, json={})
        harness.wait_until(lambda: not engine.running)
        text = http.get("/metrics").text
    expected = {
        "vllm:num_requests_running": 3,
        "vllm:num_requests_waiting": 4,
        "vllm:kv_cache_usage_perc": 0.25,
        "vllm:num_preemptions_total": 5,
        "vllm:spec_decode_num_drafts_total": 6,
        "vllm:spec_decode_num_draft_tokens_total": 70,
        "vllm:spec_decode_num_accepted_tokens_total": 60,
        "vllm:prompt_tokens_total": 10,
        "vllm:generation_tokens_total": 8,
        "vllm:time_to_first_token_seconds_count": 4,
        "vllm:inter_token_latency_seconds_count": 4,
        "vllm:e2e_request_latency_seconds_count": 3,
        "vllm:request_decode_time_seconds_count": 3,
        "vllm:request_time_per_output_token_seconds_count": 3,
        "vllm:request_max_num_generation_tokens_sum": 4,
        "vllm:request_prompt_tokens_sum": 9,
        "vllm:request_generation_tokens_sum": 7,
        "vllm:request_success_total length": 2,
        "vllm:request_success_total stop": 1,
        "vllm:request_success_total abort": 1,
        "vllm:request_success_total error": 1,
        "warpdecode:kv_pages_cached": 20,
        "warpdecode:http_responses_total 400": 1,
    }
    assert {name: read_metrics(text)[name] for name in expected} == expected
    assert 'vllm:num_requests_running{model_name="tiny"} 3.0' in text


def test_a_client_that_is_dropped_for_not_reading_counts_as_an_abort(folder, monkeypatch):
    monkeypatch.setattr(generate, "MAX_BACKLOG_BYTES", 0)
    with served(folder) as (engine, http):
        engine.script = [1, 2]
        assert "too far behind" in http.post(COMPLETIONS, json={"prompt": "a", "stream": True}).text
        assert read_metrics(http.get("/metrics").text)["vllm:request_success_total abort"] == 1


def test_each_request_logs_one_line_without_its_prompt_or_key(folder, caplog):
    caplog.set_level(logging.INFO, "warpdecode")
    with served(folder, api_keys=("sk-very", KEY)) as (engine, http):
        engine.script = [1, 0.01, 2, 3]
        http.post(f"/{KEY}", headers={"x-api-key": "wrong-secret"})
        http.headers["x-api-key"] = KEY
        http.post(f"{COMPLETIONS}?key={KEY}", json={"prompt": "secret", "top_p": "secret"})
        reply = http.post(COMPLETIONS, json={"prompt": "secret", "max_tokens": 3})
        http.get("/health")
        http.get("/metrics")
    unknown, refused, answered = caplog.messages
    assert " POST /*** 401 caller=127.0.0.1 total_s=" in unknown and "key is missing" in unknown
    assert " POST /v1/completions 400 caller=127.0.0.1 key=2 " in refused
    assert 'error="top_p: input should be a valid number' in refused
    assert re.fullmatch(
        rf"{reply.headers['x-request-id']} POST /v1/completions 200 caller=127.0.0.1 key=2 "
        r"total_s=\S+ finish=length prompt_tokens=6 cached_tokens=0 output_tokens=3 "
        r"first_token_s=\S+ tokens_per_s=\S+",
        answered,
    )
    assert "secret" not in caplog.text


def test_a_failure_logs_its_reason_but_no_text_that_its_message_quotes(folder, caplog):
    caplog.set_level(logging.INFO, "warpdecode")
    template = folder / "quoting.jinja"
    template.write_text("{{ raise_exception(messages[0].content) }}")
    chat = {"messages": [{"role": "user", "content": "secret"}]}
    tool = {"type": "bash_'\"secret"}
    cases = [
        ("/v1/chat/completions", chat, "messages: the chat template refused them."),
        ("/v1/messages", chat | {"tools": [tool]}, "tools[0]: a tool of type ... needs"),
        (COMPLETIONS, {"prompt": "a", "regex": "(secret"}, "not a usable schema or grammar"),
        (COMPLETIONS, {"prompt": "a", "logit_bias": {"secret": 1}}, "logit_bias: one of its keys"),
        (COMPLETIONS, {"prompt": "a"}, "The grammar failed"),
        (COMPLETIONS, {"prompt": "a", "stream": True}, "The grammar failed"),
    ]
    with served(folder, chat_template=template) as (engine, http):
        engine.script = ["The grammar failed: after secret"]
        for path, body, _ in cases:
            assert "secret" in http.post(path, json=body).text
    for line, (*_, reason) in zip(caplog.messages, cases, strict=True):
        assert reason in line.partition(" error=")[2] and "secret" not in line


def test_a_clients_request_id_is_echoed_and_forges_nothing_in_the_log(folder, caplog):
    caplog.set_level(logging.INFO, "warpdecode")
    given = [b"trace-1/a", b'a 200 key=1 "%s\t\xe9\x1b[0m', b"x" * 2000]
    with served(folder) as (_, http):
        for value in given:
            headers = {"X-Request-Id": value, "X-Forwarded-For": "a key=1"}
            assert (b"x-request-id", value) in http.get("/v2%0Aa b", headers=headers).headers.raw
    assert caplog.messages[0].startswith("trace-1/a GET /v2%0Aa%20b 404 caller=")
    for line in caplog.messages:
        assert re.fullmatch(r'[!-~]{1,300} GET \S+ 404 \S+ total_s=\S+ error="Not Found"', line)


def test_a_caller_that_left_before_its_address_was_read_is_logged(folder, caplog):
    caplog.set_level(logging.INFO, "warpdecode")
    app = build_app(ServerOptions(folder, "tiny"), Engine())
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app, client=None))
    assert asyncio.run(http.get("http://localhost/version")).status_code == 200
    assert " GET /version 200 caller=- " in caplog.text


def test_decode_time_leaves_out_the_wait_for_the_first_token(folder):
    with served(folder) as (engine, http):
        engine.script = [0.02, 1, 0.01, 2, 3]
        http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 3})
        metrics = read_metrics(http.get("/metrics").text)
    first, whole, decode, token = (
        metrics[f"vllm:{name}_seconds_sum"]
        for name in (
            "time_to_first_token",
            "e2e_request_latency",
            "request_decode_time",
            "request_time_per_output_token",
        )
    )
    assert decode == pytest.approx(whole - first) == 2 * token and token > 0


def test_every_panel_of_vllms_grafana_dashboard_has_its_series(folder):
    """The names are those that examples/observability/prometheus_grafana/grafana.json queries."""
    histograms = """e2e_request_latency_seconds inter_token_latency_seconds
        request_time_per_output_token_seconds time_to_first_token_seconds request_prompt_tokens
        request_generation_tokens request_queue_time_seconds request_prefill_time_seconds
        request_decode_time_seconds request_max_num_generation_tokens"""
    others = """prompt_tokens_total generation_tokens_total num_requests_running
        num_requests_waiting kv_cache_usage_perc request_success_total"""
    names = [f"{name}_{part}" for name in histograms.split() for part in ("bucket", "sum", "count")]
    with served(folder) as (_, http):
        found = re.findall(r'^vllm:(\w+)\{.*model_name="tiny"', http.get("/metrics").text, re.M)
    assert not {*names, *others.split()} - set(found)


def test_version_head_of_health_and_each_models_own_page(folder):
    with served(folder, model_aliases=("org/other",)) as (engine, http):
        assert http.get("/version").json() == {"version": importlib.metadata.version("warpdecode")}
        cards = http.get("/v1/models").json()["data"]
        assert [card["id"] for card in cards] == ["tiny", "org/other"]
        assert http.get("/v1/models/").json()["data"] == cards
        pages = [http.get(f"/v1/models/{name}") for name in ("tiny", "org/other", "org%2Fother")]
        assert [page.json() for page in pages] == [*cards, cards[1]]
        absent = http.get("/v1/models/org")
        assert (absent.status_code, absent.json()["error"]["code"]) == (404, "model_not_found")
        assert http.head("/health").status_code == 200
        engine.info = None
        assert (http.head("/health").status_code, http.get("/version").status_code) == (503, 200)


def test_a_second_ctrl_c_ends_the_drain_with_an_error_for_open_streams(folder, monkeypatch):
    monkeypatch.setattr(harness.uvicorn, "Server", DrainingServer)
    engine, body = Engine(), {"prompt": "a", "stream": True}
    engine.script = []
    with (
        harness.serve(build_app(ServerOptions(folder, "tiny"), engine)) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
        http.stream("POST", COMPLETIONS, json=body) as reply,
    ):
        server.config.timeout_graceful_shutdown = 600
        server.should_exit = True
        harness.wait_until(lambda: http.head("/health").status_code == 503)
        assert http.get("/metrics").status_code == 200 and engine.running
        server.force_exit = True
        assert b"shutting down" in reply.read()
