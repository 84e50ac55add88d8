"""The real command with several engines."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest
from typer.testing import CliRunner

from support.driving import run, tokens_of
from support.harness import wait_until
from support.serving import has_ended, serving
from warpdecode.cli.main import app
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling

LONG = {"max_position_embeddings": 100_000}
FLAGS = ["--device", "cpu", "--hf-overrides", json.dumps(LONG), "--max-total-tokens", 2**16]
ENDLESS = {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True, "stream": True}


def one_engine(folder):
    """Return a function like `complete`, over one large engine in this process."""
    engine = start_engine(EngineOptions(folder, LONG, "cpu", max_total_tokens=2**18))

    def complete(prompts, length):
        greedy = Sampling(temperature=0)
        requests = [Request(str(n), prompt, length, greedy) for n, prompt in enumerate(prompts)]
        return [(tokens_of(d), d[0].num_cached_tokens) for d in run(engine, *requests)]

    return complete


def over_http(http):
    """Return a function that sends prompts at once, and gives each one's reply and cache hits."""

    def one(prompt, length):
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        reply = http.post("/completions", json=body | {"return_token_ids": True}).json()
        num_cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["token_ids"], num_cached

    def complete(prompts, length):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(one, prompts, [length] * len(prompts)))

    return complete


def hits_of_sessions(complete):
    rng, num_hits = random.Random(0), 0
    histories = [rng.choices(range(256), k=300)] * 16
    for _ in range(10):
        prompts = [history + rng.choices(range(256), k=30) for history in histories]
        replies, hits = zip(*complete(prompts, 2), strict=True)
        histories = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        num_hits += sum(hits)
    return num_hits


def of_each(metrics, name):
    return [value for key, value in metrics.items() if key.startswith(f"warpdecode:{name} ")]


def test_four_engines_keep_sessions_cached_and_outlive_one_of_them(qwen):
    with (
        serving(qwen, *FLAGS, "-dp", 4) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        assert hits_of_sessions(over_http(http)) >= 0.95 * hits_of_sessions(one_engine(qwen))
        turns = of_each(server.metrics(), "engine_sequences_total")
        assert sum(turns) == 160 and max(turns) <= 60 and {count % 10 for count in turns} == {0}
        assert "libtorch" not in str(psutil.Process(server.process.pid).memory_maps())
        children = psutil.Process(server.process.pid).children()
        kill_one_under_streams(server, http)
        server.wait_for("Restarting engine")
        wait_until(lambda: len(server.ranks()) == 4, 30)
        children += server.ranks()
        server.process.kill()
    wait_until(lambda: all(map(has_ended, children)), 30)


def kill_one_under_streams(server, http):
    before = of_each(server.metrics(), "engine_sequences_total")[2]
    with ExitStack() as stack:
        for _ in range(8):  # No engine gets more than two over the fewest, so each has one.
            stack.enter_context(http.stream("POST", "/completions", json=ENDLESS))
        metrics = server.wait_for_metrics(lambda m: m["vllm:num_requests_running"] == 8)
        assert (num_own := of_each(metrics, "engine_sequences_total")[2] - before)
        server.ranks()[2].kill()
        server.wait_for_metrics(lambda m: of_each(m, "engine_up") == [1, 1, 0, 1])
        assert len(over_http(http)([[1], [2], [3], [4]], 2)) == 4
    ended = "vllm:request_success_total"
    metrics = server.wait_for_metrics(lambda m: m[f"{ended} abort"] + m[f"{ended} error"] == 8)
    assert metrics[f"{ended} error"] == num_own
    server.wait_for_metrics(lambda metrics: not metrics["vllm:num_requests_running"])


def test_two_engines_of_two_ranks_reply_as_one_and_with_neither_left_it_exits(qwen):
    prompts = [list(letter.encode() * 20) for letter in string.ascii_letters[:8]]
    with (
        serving(qwen, *FLAGS, "-dp", 2, "-tp", 2) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as http,
    ):
        assert over_http(http)(prompts, 12) == one_engine(qwen)(prompts, 12)
        assert min(of_each(server.metrics(), "engine_sequences_total")) > 0
        children = psutil.Process(server.process.pid).children()
        for rank in server.ranks()[1:3]:
            rank.kill()
        assert server.process.wait(30) == 1 and "Error: No engine is left." in server.log
    wait_until(lambda: all(map(has_ended, children)), 30)


@pytest.mark.parametrize("size", ["0", "-1", "all", "2.0", "", "1000"])
def test_a_bad_size_is_refused(qwen, size):
    result = CliRunner().invoke(app, ["serve", str(qwen), "-dp", size])
    assert result.exit_code == 2 and "must be auto, or from 1" in result.output
