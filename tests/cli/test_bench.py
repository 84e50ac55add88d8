import json
import socket
from itertools import count

import pytest
from fastapi import FastAPI, Request, Response
from typer.testing import CliRunner

from support import harness
from warpdecode.cli import main
from warpdecode.cli.bench import BenchError, BenchOptions, format_json, format_table, run_bench
from warpdecode.server import respond

TOKEN = {"choices": [{"text": "a\u2028b", "finish_reason": None}]}
LAST = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}


@pytest.fixture
def served(tmp_path):
    """Our own server, whose every token has empty text."""
    engine = harness.ScriptedEngine()
    engine.script = [harness.PADDING_ID] * 8
    with harness.serve(harness.make_app(harness.write_byte_checkpoint(tmp_path), engine)) as server:
        yield engine, server.url


def bench(url, **options):
    return run_bench(BenchOptions(url, **{"prompt_tokens": 32, "max_tokens": 4} | options))


def other_server(chunks):
    """A server that wants a key, refuses unknown fields, and frames its events differently."""
    app = FastAPI()

    @app.post("/v1/completions")
    async def complete(request: Request):
        if request.headers.get("authorization") != "Bearer key":
            return Response("Unauthorized", 401)
        if "ignore_eos" in await request.json():
            return Response('{"error": {"message": "Unknown argument: ignore_eos"}}', 400)
        lines = [f"data:{json.dumps(chunk, ensure_ascii=False)}" for chunk in chunks]
        return Response("\r\n\r\n".join([": ping", *lines, "data: [DONE]", ""]))

    return harness.serve(app)


def test_times_tokens_without_text_and_ignores_keep_alives(served, monkeypatch):
    engine, url = served
    monkeypatch.setattr(respond, "KEEP_ALIVE_S", 0.01)
    engine.script = [0.2, *[harness.PADDING_ID, 0.05] * 4]
    [result] = bench(url, concurrency=(2,), num_requests=2)
    assert 200 <= result.ttft_median_ms <= result.ttft_p99_ms
    assert 25 < result.tpot_median_ms <= result.tpot_p99_ms < 110
    assert result.output_tokens_per_s == pytest.approx(8 / result.duration_s)


def test_counts_tokens_from_usage_and_sends_distinct_prompts(served):
    engine, url = served
    engine.tokens_per_delta = 3
    results = bench(f"{url}/v1/", concurrency=(1, 3), temperature=0.5)
    assert [(r.num_requests, r.output_tokens) for r in results] == [(8, 32), (12, 48)]
    assert results[1].prompt_tokens == sum(len(r.prompt) for r in engine.requests[-12:])
    assert len(engine.requests) == 1 + (1 + 8) + (3 + 12)  # A probe, and a warm-up for each level.
    assert len({tuple(r.prompt[:40]) for r in engine.requests}) == len(engine.requests)
    assert {(r.sampling.temperature, r.stop_ids) for r in engine.requests} == {(0.5, frozenset())}
    assert [level["concurrency"] for level in json.loads(format_json(results))] == [1, 3]
    assert "12 of 12" in format_table(results).splitlines()[2]


def test_keeps_the_given_number_of_requests_open(served):
    engine, url = served
    num_open = []
    engine.script = lambda request: num_open.append(len(engine.running) + 1) or [0.1, 1, 1, 1, 1]
    bench(url, concurrency=(3,), num_requests=6)
    assert max(num_open[-6:]) == 3


def test_prompts_repeat_between_runs_only_with_a_seed(served):
    engine, url = served
    prompts = []
    for seed in (1, 1, None, None):
        bench(url, num_requests=1, seed=seed)
        prompts.append(engine.requests[-1].prompt)
    assert prompts[0] == prompts[1] and prompts[2] != prompts[3]


@pytest.mark.parametrize(("num_good", "num_failed"), [(3, 3), (1, 4)])
def test_failed_requests_are_reported(served, num_good, num_failed):
    engine, url = served
    numbers = count()
    engine.script = lambda request: [1] * 4 if next(numbers) < num_good else [1, "no memory"]
    [result] = bench(url, num_requests=4)
    assert (result.num_failed, result.output_tokens) == (num_failed, 4 * (4 - num_failed))
    summary = format_table([result]).splitlines()[-1]
    assert summary.startswith(f"{num_failed} failed at concurrency 1") and "no memory" in summary


def test_works_against_a_strict_server():
    with other_server([TOKEN, LAST, USAGE]) as server:
        [result] = bench(server.url.removeprefix("http://"), model="m", api_key="key")
    assert (result.num_failed, result.prompt_tokens, result.output_tokens) == (0, 56, 40)


@pytest.mark.parametrize(
    ("chunks", "options", "problem"),
    [
        ([TOKEN, LAST], {}, "no usage"),
        ([TOKEN, USAGE], {}, "without a finish reason"),
        (["text"], {}, "not a JSON object"),
        ([], {"api_key": None}, "401: Unauthorized"),
        ([], {"model": None}, "models answered 404"),
    ],
)
def test_unusable_server_stops_the_run(chunks, options, problem):
    with other_server(chunks) as server, pytest.raises(BenchError, match=problem):
        bench(server.url, **{"model": "m", "api_key": "key"} | options)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({}, "No answer from"),
        ({"concurrency": (4,), "num_requests": 3}, "cannot keep 4 clients busy"),
        ({"temperature": float("nan")}, "temperature"),
        ({"api_key": "clé\n"}, "API key"),
    ],
)
def test_bad_options_or_no_server_give_a_plain_message(options, problem):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(BenchError, match=problem):
            bench(f"http://127.0.0.1:{unused.getsockname()[1]}", **options)


@pytest.mark.parametrize(
    ("flag", "value"), [("--concurrency", "1,0"), ("--max-tokens", "0"), ("--prompt-tokens", "0")]
)
def test_a_count_below_one_is_refused_before_any_request(served, flag, value):
    engine, url = served
    result = CliRunner().invoke(main.app, ["bench", url, flag, value])
    assert result.exit_code == 2 and flag in result.output and not engine.requests


@pytest.mark.parametrize("url", ["http://127.0.0.1:port", "http://127.0.0.1:80000"])
def test_bad_url_gives_a_plain_message(url):
    with pytest.raises(BenchError, match="not a valid URL"):
        bench(url)
