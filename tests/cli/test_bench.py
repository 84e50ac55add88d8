import json
import shutil
import socket
import statistics
from collections import Counter
from itertools import count, pairwise
from random import Random

import pytest
from fastapi import FastAPI, Request, Response
from typer.testing import CliRunner

from support import harness
from support.checkpoints import write_tiny
from support.serving import serving
from tests.cli.test_operations import served as monitored
from warpdecode.cli import main
from warpdecode.cli.bench import sessions
from warpdecode.cli.bench.client import BenchError, Run, Timing, _is_output
from warpdecode.cli.bench.results import SessionsResult, format_json, format_table
from warpdecode.cli.bench.run import BenchOptions, run_bench
from warpdecode.protocol import EngineStats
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
    @app.post("/v1/chat/completions")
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
    assert result.tokens_per_step is None


def test_tokens_a_step_come_from_the_servers_counters_during_each_level(tmp_path):
    numbers = count()

    def script(request):
        if (n := next(numbers)) < 4:  # The probe, a warm-up and the first level.
            engine.stats = EngineStats(1, num_drafts=4 * n, num_accepted_tokens=3 * n * n)
        return [1] * 4

    with monitored(harness.write_byte_checkpoint(tmp_path), api_keys=("key",)) as (engine, http):
        engine.script = script
        results = bench(str(http.base_url), concurrency=(1, 1), num_requests=2, api_key="key")
    assert [level["tokens_per_step"] for level in json.loads(format_json(results))] == [4, None]
    assert format_table(results).endswith("a step with drafts gave 4.00 tokens.")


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


TEMPLATES = harness.QWEN / "chat_templates"


@pytest.fixture
def small_sessions(monkeypatch):
    """The tokenizers here have a token for each byte."""
    monkeypatch.setattr(sessions, "_CHARACTERS_PER_TOKEN", 0.02)
    monkeypatch.setattr(sessions, "_REPLY_TOKENS", (3, 6))


@pytest.fixture
def coder(tmp_path, small_sessions):
    engine = harness.ScriptedEngine()
    engine.set_context(8192)
    engine.script = [harness.PADDING_ID] * 8
    folder, template = harness.write_byte_checkpoint(tmp_path), TEMPLATES / "qwen3_coder.jinja"
    with harness.serve(harness.make_app(folder, engine, chat_template=template)) as server:
        yield engine, server.url


def replay(url, **options):
    defaults = {"agents": True, "history_tokens": 11_000, "turns": 3, "seed": 0}
    return run_bench(BenchOptions(url, **defaults | options))


def test_sessions_share_a_system_prompt_and_grow_by_a_call_and_its_result():
    script = sessions.Sessions(Random(0))
    bodies, [other] = script.session(24_000, 300), script.session(24_000, 0)
    first = bodies[0]
    assert (first["tools"], first["messages"][0]) == (other["tools"], other["messages"][0])
    assert first["messages"][1] != other["messages"][1]
    sizes = []
    for before, after in pairwise(bodies):
        *history, reply, result = after["messages"]
        assert history == before["messages"] and 60 <= after["max_tokens"] <= 400
        assert reply["tool_calls"][0]["id"] == result["tool_call_id"]
        sizes.append(len(result["content"]) / sessions._CHARACTERS_PER_TOKEN)
    assert 500 < statistics.median(sizes) < 700 and 3000 < max(sizes) <= 8000


def test_sizes_suit_the_real_tokenizer(tmp_path):
    engine = harness.ScriptedEngine()
    engine.set_context(65536)
    engine.script, engine.tokens_per_delta = [1] * 400, 400
    folder, template = harness.write_qwen_checkpoint(tmp_path), TEMPLATES / "qwen3_coder.jinja"
    with harness.serve(harness.make_app(folder, engine, chat_template=template)) as server:
        [result] = replay(server.url, history_tokens=24_000, turns=1)
    # Excerpts differ in density, and with the version of Python.
    assert len(engine.requests[0].prompt) == pytest.approx(10_000, rel=0.2)
    assert result.history_tokens == pytest.approx(24_000, rel=0.2)


def test_a_seed_gives_the_same_requests_whatever_the_replies(coder):
    engine, url = coder
    runs = []
    for seed, token in [(1, 65), (1, 66), (2, 65)]:
        engine.script, engine.requests = [token] * 8, []
        replay(url, concurrency=(2,), turns=2, seed=seed)
        runs.append(sorted((r.prompt, r.max_tokens) for r in engine.requests))
    assert runs[0] == runs[1] != runs[2]


def test_json_counts_only_the_turns_after_every_cold_one(coder):
    engine, url = coder
    engine.num_cached_tokens = 100
    flags = ["--agents", "--history-tokens", "11000", "--turns", "3", "--concurrency", "2"]
    output = CliRunner().invoke(main.app, ["bench", url, *flags, "--json"])
    [result], (_, cold, other_cold, *turns) = json.loads(output.stdout), engine.requests
    assert (output.exit_code, result["num_requests"], len(turns)) == (0, 6, 6)
    assert result["history_tokens"] == (len(cold.prompt) + len(other_cold.prompt)) // 2
    assert result["hit_rate"] == 600 / sum(len(turn.prompt) for turn in turns)
    assert result["output_tokens"] == sum(turn.max_tokens for turn in turns)
    assert result["num_short_replies"] == 0


def test_turn_figures_follow_from_the_chunks():
    cold = Run([Timing([9.0, 19.0], 1000, 2, 0, False)], Counter(), 19)
    turns = [Timing([1, 1.5, 3], 1500, 3, 1000, False), Timing([5], 2500, 4, 2000, True)]
    result = SessionsResult(cold, Run(turns, Counter(), 8))
    assert (result.turn_mean_ms, result.longest_pause_ms, result.hit_rate) == (4000, 1500, 0.75)
    assert (result.ttft_median_ms, result.tpot_median_ms) == (3000, 1000)
    _, row, short, bundled = format_table([result]).splitlines()
    assert row.split()[-4:] == ["1000", "75.0%", "1500.0", "4000.0"]
    assert "1 replies ended early" in short and "3 tokens had no chunk" in bundled


@pytest.mark.parametrize(
    ("choice", "is_output"),
    [
        ({"delta": {"role": "assistant", "content": ""}}, False),
        ({"delta": {"role": "assistant"}, "finish_reason": "length"}, True),
        ({"delta": {"role": "assistant", "content": "a"}}, True),
        ({"delta": {"reasoning": "a"}}, True),
        ({"delta": {"tool_calls": [{"index": 0}]}}, True),
        ({"delta": {"content": ""}}, True),
    ],
)
def test_a_chunk_with_only_the_role_is_no_token(choice, is_output):
    assert _is_output({"choices": [choice]}) is is_output


def test_a_server_that_holds_the_reply_back_and_reports_no_hits_is_named(small_sessions):
    role = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
    last = {"choices": [{"delta": {}, "finish_reason": "length"}]}
    with other_server([role, last, USAGE]) as server:
        [result] = replay(server.url, model="m", api_key="key")
    assert (result.hit_rate, result.tpot_median_ms, result.longest_pause_ms) == (None, None, None)
    table = format_table([result])
    assert "did not report cached tokens" in table and "12 tokens had no chunk" in table


def test_a_small_context_gives_the_servers_message(coder):
    engine, url = coder
    [result] = replay(url)
    engine.set_context(result.history_tokens + 8)  # Only the cold turn fits.
    flags = ["--agents", "--history-tokens", "11000", "--turns", "3", "--seed", "0"]
    output = CliRunner().invoke(main.app, ["bench", url, *flags])
    assert output.exit_code == 1 and "0 of 3" in output.stdout
    assert "maximum context length" in output.stdout
    with pytest.raises(BenchError, match="maximum context length"):
        replay(url, history_tokens=20_000)


@pytest.mark.parametrize(
    "flags",
    [
        ["--turns", "10"],
        ["--history-tokens", "20000"],
        ["--max-tokens", "256", "--agents"],
        ["--history-tokens", "9999", "--agents"],
        ["--turns", "0", "--agents"],
        ["--turns", "1001", "--agents"],
        ["--history-tokens", "1048577", "--agents"],
    ],
)
def test_a_flag_that_would_not_apply_is_refused(flags):
    result = CliRunner().invoke(main.app, ["bench", "http://127.0.0.1:port", *flags])
    assert result.exit_code == 2 and flags[0] in result.output


def test_a_hybrid_model_prefills_only_what_a_turn_adds(tmp_path, small_sessions, monkeypatch):
    monkeypatch.setattr(sessions, "_TOOLS", ("read",))
    folder = write_tiny(tmp_path, "qwen3_5_moe", max_position_embeddings=4096)
    tokenizer = harness.byte_tokenizer()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(TEMPLATES / "qwen3_6_v2.jinja", folder / "chat_template.jinja")
    with serving(folder, "--device", "cpu") as server:
        [result] = replay(server.url, turns=1)
    assert (result.num_failed, result.num_short_replies) == (0, 0)
    # A snapshot lies at most 47 tokens before the end of the cold prompt.
    assert 0 <= result.history_tokens - round(result.hit_rate * result.prompt_tokens) <= 47
