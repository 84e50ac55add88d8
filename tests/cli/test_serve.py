"""The real command, with its real engine process, over a socket."""

import json
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import openai
import pytest
import torch
from tokenizers import Tokenizer

from support.checkpoints import CONFIGS, END_TOKEN, oracle
from support.harness import wait_until
from support.serving import COMMAND, has_ended, launched, read_metrics, serving
from warpdecode.cli import main
from warpdecode.cli.serve import _allow_more_connections

MESSAGES = [{"role": "user", "content": "héllo"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "stream": True}
LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 100000}']
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"


def client_of(server):
    return openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, timeout=60)


def sent(server, body):
    """Send a completion request, and return its connection without reading from it."""
    url, text = httpx.URL(server.url), json.dumps(body)
    connection = socket.create_connection((url.host, url.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(text)}\r\n\r\n"
    connection.sendall((head + text).encode())
    return connection


def hub_cache_of(folder, root):
    """The Hub's layout, in which each file is a link, with JSON files as Notepad saves them."""
    cached = root / "my models" / "models--org--tiny"
    for part in ("blobs", "refs", "snapshots/0a1b"):
        (cached / part).mkdir(parents=True)
    (cached / "refs" / "main").write_text("0a1b")
    for number, file in enumerate(folder.iterdir()):
        content = file.read_bytes()
        if file.suffix == ".json":
            content = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")
        (cached / "blobs" / str(number)).write_bytes(content)
        (cached / "snapshots/0a1b" / file.name).symlink_to(f"../../blobs/{number}")
    return cached


def fails(*arguments):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120
    )
    assert done.returncode and "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


@pytest.fixture
def refused(monkeypatch, capsys):
    """Like `fails`, but in this process, for a command that stops before it starts anything."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["warpdecode", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
        monkeypatch.setattr(main, "configure_logging", lambda: None)
        with pytest.raises(SystemExit) as stopped:
            main.main()
        errors = capsys.readouterr().err
        assert stopped.value.code and "Traceback" not in errors
        return errors.splitlines()[-1]

    return run


@pytest.fixture(scope="module")
def server(qwen):
    flags = ["--device", "cpu", "--served-model-name", "tiny", "--max-num-seqs", 2, *LONG_CONTEXT]
    flags += ["--enable-auto-tool-choice", "--language-model-only"]  # As on Qwen's model cards.
    with serving(qwen, *flags) as server:
        yield server


def test_start_up_says_what_is_served(server):
    for fact in (
        "Device: CPU",
        "PyTorch reference, float32",
        "Context: 100000",
        "KV cache: 200000",
    ):
        assert fact in server.log
    [model] = client_of(server).models.list()
    assert (model.id, model.max_model_len) == ("tiny", 100000)
    assert httpx.get(server.url.replace("/v1", "/health")).status_code == 200
    assert "--language-model-only has no effect: it is always on." in server.log


def test_chat_gives_the_reply_of_transformers_streamed_or_not(server, qwen):
    tokenizer = Tokenizer.from_file(str(qwen / "tokenizer.json"))
    prompt = tokenizer.encode("user: héllo<|end|>assistant: ").ids
    ids = oracle(qwen).generate(torch.tensor([prompt]), max_new_tokens=24)[0, len(prompt) :]
    request = {"model": "any", "messages": MESSAGES, "temperature": 0, "max_tokens": 24}
    create = client_of(server).chat.completions.create
    whole = create(**request, extra_body={"return_token_ids": True})
    assert whole.choices[0].token_ids == ids.tolist()
    assert whole.choices[0].message.content == tokenizer.decode(ids.tolist())
    *chunks, last = create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == tokenizer.decode(
        ids.tolist()
    )
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens == len(prompt)
    assert last.usage.completion_tokens == whole.usage.completion_tokens == len(ids)
    assert last.usage.prompt_tokens_details.cached_tokens == 16  # The first request's full page.


def test_the_end_token_stops_a_reply(server):
    reply = client_of(server).chat.completions.create(
        model="", messages=MESSAGES, logit_bias={END_TOKEN: 100}, extra_body={"min_tokens": 3}
    )
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 4)


def test_echo_scores_prompts_as_transformers_does(server, qwen):
    prompts = [[5, 9, 200, 31], [7, 7]]
    reply = client_of(server).completions.create(
        model="", prompt=prompts, echo=True, logprobs=1, max_tokens=0
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        logprobs = oracle(qwen)(torch.tensor([prompt])).logits[0].log_softmax(-1)
        expected = [None] + [float(logprobs[i, token]) for i, token in enumerate(prompt[1:])]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)


def test_logprobs_false_asks_for_none(server):
    reply = httpx.post(f"{server.url}/completions", json={"prompt": "a", "logprobs": False})
    assert reply.json()["choices"][0]["logprobs"] is None


def test_seeded_choices_differ_and_repeat_under_load(server):
    def texts(_):
        reply = client_of(server).completions.create(model="", prompt="a", n=3, seed=4)
        return tuple(choice.text for choice in reply.choices)

    with ThreadPoolExecutor(4) as pool:
        [choices] = set(pool.map(texts, range(4)))
    assert len(set(choices)) == 3


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_a_repeated_prompt_is_a_cache_hit_in_usage_metrics_and_log(server, route):
    text = "c" * 22  # The template brings it to 40 tokens.
    inputs = {"completions": {"prompt": [9] * 40}, "responses": {"input": text}}
    body = inputs.get(route, {"messages": [{"role": "user", "content": text}]})
    body |= {"max_tokens": 1, "max_output_tokens": 1}
    before = server.metrics()
    for salt, num_cached in [(route, 0), (route, 32), (f"not {route}", 0)]:
        reply = httpx.post(f"{server.url}/{route}", json=body | {"cache_salt": salt}, timeout=60)
        usage = reply.json()["usage"]
        if route == "messages":
            assert usage["cache_read_input_tokens"] == 40 - usage["input_tokens"] == num_cached
        else:
            details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
            assert details["cached_tokens"] == num_cached
        server.wait_for(f"{reply.headers['x-request-id']} .* cached_tokens={num_cached} ")
    after = server.metrics()
    for name, count in [("queries", 120), ("hits", 32)]:
        series = f"vllm:prefix_cache_{name}_total"
        assert after[series] - before[series] == count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("state", ["queued", "prefilling", "decoding"])
def test_a_disconnect_frees_the_engine(server, state, stream):
    """Left running, any of these would hold its slot for minutes."""
    body = ENDLESS | {"stream": stream, "prompt": "b" * (90_000 if state == "prefilling" else 1)}
    num_ahead, started = 2 * (state == "queued"), "vllm:time_to_first_token_seconds_count"
    num_started = server.metrics()[started] + num_ahead + (state == "decoding")

    def has(running, waiting):
        return lambda m: (m[RUNNING], m[WAITING], m[started]) == (running, waiting, num_started)

    with ExitStack() as ahead:
        for _ in range(num_ahead):
            ahead.enter_context(sent(server, ENDLESS))
        server.wait_for_metrics(lambda metrics: metrics[RUNNING] == num_ahead)
        with sent(server, body):
            server.wait_for_metrics(has(2, 1) if num_ahead else has(1, 0))
        server.wait_for_metrics(has(num_ahead, 0))
    assert server.wait_for_metrics(has(0, 0))["warpdecode:kv_pages_used"] == 0


def test_a_wait_for_a_slot_counts_as_queue_time_and_not_as_prefill(server):
    names = ("request_queue_time", "request_prefill_time", "time_to_first_token")
    with ThreadPoolExecutor() as pool, ExitStack() as ahead:
        for _ in range(2):
            ahead.enter_context(sent(server, ENDLESS))
        before = server.wait_for_metrics(lambda m: m[RUNNING] == 2)
        late = pool.submit(client_of(server).completions.create, model="", prompt="c", max_tokens=1)
        server.wait_for_metrics(lambda metrics: metrics[WAITING] == 1)
        time.sleep(0.5)
    assert late.result().usage.completion_tokens == 1
    count = "vllm:request_queue_time_seconds_count"
    after = server.wait_for_metrics(lambda metrics: metrics[count] == before[count] + 1)
    queue_s, prefill_s, first_s = (
        after[key] - before[key] for key in map("vllm:{}_seconds_sum".format, names)
    )
    assert queue_s >= 0.5 and 0 < prefill_s < first_s - queue_s


def test_the_engines_log_lines_have_the_date_too(server):
    assert re.search(r"^\d{4}-\d\d-\d\d \S+ INFO Loading about", server.log, re.MULTILINE)


def test_bench_measures_the_server(server):
    flags = ["--concurrency", "1,3", "--prompt-tokens", "8", "--max-tokens", "5", "--json"]
    levels = json.loads(subprocess.check_output([*COMMAND, "bench", server.url, *flags]))
    assert [(level["concurrency"], level["output_tokens"]) for level in levels] == [
        (1, 40),
        (3, 60),
    ]


def test_a_dead_engine_fails_its_streams_and_the_command(qwen):
    with serving(qwen, "--device", "cpu", *LONG_CONTEXT) as server:
        with httpx.stream("POST", f"{server.url}/completions", json=ENDLESS) as reply:
            lines = reply.iter_lines()
            next(lines)
            server.ranks()[0].kill()
            assert "engine was killed" in [line for line in lines if line][-1]
        assert server.process.wait(20) == 1


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
@pytest.mark.parametrize("is_ready", [False, True], ids=["loading", "ready"])
def test_the_engine_ends_with_the_server(qwen, is_ready, number, status):
    with launched(qwen, "--device", "cpu") as server:
        server.wait_for("Ready" if is_ready else "Listening")
        [engine] = server.ranks()
        wait_until(lambda: engine.num_threads() > 1, 60)  # It has begun to watch the server.
        engine.suspend()  # Like one that hangs, it cannot help by noticing anything.
        server.process.send_signal(number)
        assert server.process.wait(20) == status
        wait_until(lambda: has_ended(engine), 20)
        assert "Traceback" not in server.log and "Warning" not in server.log


def test_a_life_from_a_hub_cache_folder_to_sigterm_in_mid_stream(
    server, qwen, tmp_path, monkeypatch
):
    monkeypatch.setenv("WARPDECODE_API_KEY", "sk-secret")
    flags = ["--device", "cpu", "--shutdown-timeout", 3, "--no-enable-prefix-caching"]
    greedy = {"prompt": "a secret prompt of two pages or so", "temperature": 0, "max_tokens": 30}
    expected = client_of(server).completions.create(model="", **greedy).choices[0].text
    with launched(hub_cache_of(qwen, tmp_path), *flags, *LONG_CONTEXT) as own, ExitStack() as stack:
        url, key = own.wait_for(r"Listening at (\S+),")[1], {"x-api-key": "sk-secret"}
        http = stack.enter_context(httpx.Client(base_url=url, headers=key, timeout=60))
        for number in (signal.SIGINT, signal.SIGTERM):  # A terminal or systemd signals all.
            own.ranks()[0].send_signal(number)
        loading = http.post("/v1/completions", json=greedy)
        assert (loading.status_code, loading.headers["retry-after"]) == (503, "3")
        own.wait_for("Ready")
        assert httpx.get(f"{url}/metrics").status_code == 401
        assert http.post("/v1/completions", json=greedy).json()["choices"][0]["text"] == expected
        endless, short = (
            stack.enter_context(http.stream("POST", "/v1/completions", json=body)).iter_lines()
            for body in (ENDLESS, greedy | {"stream": True})
        )
        own.process.terminate()
        assert [line for line in short if line][-1] == "data: [DONE]"
        wait_until(lambda: http.get("/health").status_code == 503)
        late = http.post("/v1/completions", json=greedy)
        assert (late.status_code, late.headers["connection"]) == (503, "close")
        assert read_metrics(http.get("/metrics").text)[RUNNING] >= 1
        assert "shutting down" in [line for line in endless if line][-1]
        assert own.process.wait(20) == 0
        assert re.search(r"(?m)^\d{4}-\d\d-\d\d .* 200 .*error=.The server is shutting", own.log)
        assert own.log.count("finish=length prompt_tokens=34 cached_tokens=0") == 2
        assert "finish=abort" in own.log
        assert "secret" not in own.log and "Traceback" not in own.log


def test_a_low_limit_on_open_files_is_raised():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        _allow_more_connections()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == limits[1]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_an_empty_key_in_the_environment_does_not_open_the_server(qwen, monkeypatch):
    monkeypatch.setenv("WARPDECODE_API_KEY", "")
    assert "WARPDECODE_API_KEY is empty" in fails("serve", qwen, "--port", 0)


def test_start_up_failures_are_one_plain_message(qwen, tmp_path, refused):
    assert "is neither a folder nor" in refused("serve", tmp_path / "absent")
    assert "is neither a folder nor" in refused("serve", "~nobody-at-all/model")
    dense = ("--hf-overrides", '{"model_type": "qwen3_5"}')
    assert "Qwen/Qwen3.6-35B-A3B-FP8" in refused("serve", CONFIGS / "Qwen3.6-35B-A3B", *dense)
    assert "not valid JSON" in refused("serve", qwen, "--hf-overrides", "{rope")
    assert "above 0" in refused("serve", qwen, "--gpu-memory-utilization", "nan")
    deeper = ["--port", 0, "--hf-overrides", '{"num_hidden_layers": 3}']
    assert "layers.2.input_layernorm.weight is missing" in fails("serve", qwen, *deeper)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in fails("serve", qwen, "--port", taken.getsockname()[1])


def test_asking_for_a_missing_gpu_fails_plainly(qwen, monkeypatch, refused):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("WARPDECODE_DEVICE", "cuda")
    assert "pass --device cpu" in fails("serve", qwen, "--port", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "No CUDA GPU" in refused("check")


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (
            "warpdecode.cli.main, warpdecode.cli.serve, warpdecode.model.config",
            {"torch", "transformers"},
        ),
        ("warpdecode.engine.startup.build", {"fastapi", "pydantic", "transformers", "tokenizers"}),
    ],
)
def test_neither_process_imports_the_others_libraries(modules, unwanted):
    program = f"import os, sys, {modules}; print(*sys.modules, flush=True); os._exit(0)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unwanted & set(loaded)


def test_as_pid_1_sigterm_ends_the_command_from_its_first_import():
    script = """
import os, signal, sys, types
from warpdecode.__main__ import main
os.getpid = lambda: 1
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # As Linux treats the default there.
stop = types.SimpleNamespace(find_spec=lambda *_: signal.raise_signal(signal.SIGTERM))
sys.meta_path.insert(0, stop)
main()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 143
