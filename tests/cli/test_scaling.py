"""The real command on several ranks, and as replicas behind nginx."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import httpx
import psutil
import pytest
import yaml
from typer.main import get_command
from typer.testing import CliRunner

from support.harness import wait_until
from support.serving import free_port, has_ended, launched, serving
from warpdecode.cli import check_ranks
from warpdecode.cli.main import app

NGINX = shutil.which("nginx", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
FLAGS = ["--device", "cpu", "--hf-overrides", '{"max_position_embeddings": 100000}']
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
ENDLESS = SHORT | {"max_tokens": 90000, "stream": True}
GENERATED = "vllm:generation_tokens_total"


def test_a_killed_rank_fails_its_streams_and_the_command_and_leaves_no_process(qwen):
    with serving(qwen, *FLAGS, "-tp", 2) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        with httpx.stream("POST", f"{server.url}/completions", json=ENDLESS, timeout=60) as reply:
            lines = reply.iter_lines()
            next(lines)
            server.ranks()[1].kill()
            assert '"error"' in [line for line in lines if line][-1]
        assert server.process.wait(20) == 1
    wait_until(lambda: all(map(has_ended, children)), 5)


def test_the_check_passes_good_ranks_and_fails_a_mismatch(monkeypatch):
    serve, runs = check_ranks._serve, []

    async def recorded(options):
        runs.append(await serve(options))
        return runs[-1]

    async def faulty(options):
        path, logprobs = runs.pop(0)
        logprobs[-1, 1] += 1e-3 * options.tensor_parallel_size
        return path, logprobs

    command = ["check", "--tensor-parallel-size", "2", "--device", "cpu"]
    monkeypatch.setattr(check_ranks, "_serve", recorded)
    good = CliRunner().invoke(app, command)
    assert good.exit_code == 0 and re.search(r"2 ranks.*\nprefill +ok.*\ndecode +ok", good.output)
    monkeypatch.setattr(check_ranks, "_serve", faulty)
    bad = CliRunner().invoke(app, command)
    assert bad.exit_code == 1 and re.search(r"prefill +ok.*\ndecode +FAILED", bad.output)


@contextmanager
def nginx(folder, replicas):
    """Run the shipped configuration with only its addresses changed, and yield a client."""
    folder.mkdir()
    address = f"127.0.0.1:{free_port()}"
    text = (Path(__file__).parents[2] / "deploy" / "nginx.conf").read_text()
    text = text.replace("listen 8000", f"listen {address}")
    text = re.sub(rf"server 127.0.0.1:800[{len(replicas) + 1}-8].*", "", text)
    text = re.sub(r"127.0.0.1:800([1-8])", lambda m: replicas[int(m[1]) - 1], text)
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}"
        f"http {{ access_log off; {paths} add_header X-Tried $upstream_addr always;\n{text}}}"
    )
    process = subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "error.log"])
    try:
        while not (folder / "pid").exists():  # It is written once the port is open.
            assert process.poll() is None
            time.sleep(0.02)
        with httpx.Client(base_url=f"http://{address}/v1", trust_env=False, timeout=60) as http:
            yield http
    finally:
        process.terminate()
        process.wait(10)


def tried(http, session=None, **fields):
    """Complete a request, and return the replicas that nginx went to."""
    headers = {"X-Session-Id": session} if session else {}
    reply = http.post("/completions", json=SHORT | fields, headers=headers).raise_for_status()
    assert reply.json()["usage"]["completion_tokens"] == 2
    return tuple(reply.headers["x-tried"].split(", "))


@contextmanager
def paused(server):
    """Stop a replica's engine. Its server goes on."""
    [engine] = server.ranks()
    engine.suspend()
    try:
        yield
    finally:
        engine.resume()


@pytest.mark.skipif(not NGINX, reason="needs nginx: apt-get install nginx-light")
def test_nginx_streams_keeps_sessions_and_passes_over_loading_and_draining_replicas(qwen, tmp_path):
    flags = [*FLAGS, "--shutdown-timeout", 60, "--max-draft-tokens", 0]  # Streams must last.
    with launched(qwen, *flags) as other, launched(qwen, *flags) as own:
        with paused(own):
            for server in (own, other):
                server.url = server.wait_for(r"Listening at (\S+),")[1]
            a, b = (server.url.removeprefix("http://") for server in (own, other))
            other.wait_for("Ready")
            with nginx(tmp_path / "loading", [a, b]) as http:
                sessions = {tried(http, str(n)): str(n) for n in range(30)}
        assert sessions.keys() == {(b,), (a, b)}
        own.wait_for("Ready")
        with nginx(tmp_path / "ready", [a, b]) as http:
            assert {tried(http, sessions[a, b]) for _ in range(10)} == {(a,)}
            assert {tried(http) for _ in range(30)} == {(a,), (b,)}
            assert tried(http, user="x" * 2**21)  # Past nginx's default limit on a body.
            assert stop_in_mid_stream(http, sessions[a, b], own) == {(a,), (a, b)}
            assert crash_under_a_request(http, sessions[b,], other) == (500, b)  # Not retried.


@pytest.mark.skipif(not NGINX, reason="needs nginx: apt-get install nginx-light")
def test_nginx_hashes_each_session_header_and_tries_two_replicas_at_most(tmp_path):
    names = ["X-Session-Id", "session-id", "X-Claude-Code-Session-Id"]
    with ExitStack() as stack:
        closed = [stack.enter_context(socket.socket()) for _ in range(4)]
        for port in closed:
            port.bind(("127.0.0.1", 0))  # It never listens, so it refuses connections.
        addresses = [f"127.0.0.1:{port.getsockname()[1]}" for port in closed]
        http = stack.enter_context(nginx(tmp_path / "nginx", addresses))

        def route(headers):
            first, _ = http.post("/completions", headers=headers).headers["x-tried"].split(", ")
            return first

        for place, name in enumerate(names):
            lesser = (dict.fromkeys(names[place + 1 :], str(n)) for n in range(20))
            assert len({route({name: "ada"} | others) for others in lesser}) == 1
            assert len({route({name: str(n)}) for n in range(20)}) > 1


def test_the_manifest_has_flags_that_exist_and_time_to_drain():
    text = (Path(__file__).parents[2] / "deploy" / "kubernetes.yaml").read_text()
    pod = next(yaml.safe_load_all(text))["spec"]["template"]["spec"]
    [container] = pod["containers"]
    flags = get_command(app).commands["serve"].make_context("serve", container["args"]).params
    drain_s = container["lifecycle"]["preStop"]["sleep"]["seconds"] + flags["shutdown_timeout"]
    assert flags["data_parallel_size"] == "auto" and drain_s < pod["terminationGracePeriodSeconds"]


def stop_in_mid_stream(http, session, replica):
    """Send SIGTERM under a stream and a run of other requests, and return the routes they took."""
    body = ENDLESS | {"max_tokens": 300, "logit_bias": {"70": 100}}  # Each token is one letter.
    before = replica.metrics()[GENERATED]
    with (
        ThreadPoolExecutor(4) as pool,
        http.stream("POST", "/completions", json=body, headers={"X-Session-Id": session}) as reply,
    ):
        events = (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {"))
        letters = (letter for event in events for letter in event["choices"][0]["text"])
        received = [next(letters)]
        with paused(replica):  # Every token so far must arrive, with no more to push it through.
            received += islice(letters, int(replica.metrics()[GENERATED] - before) - 1)
            assert len(received) < 300
        routes = [pool.submit(tried, http, session)]
        routes[0].result()
        routes += [pool.submit(tried, http, session) for _ in range(20)]
        replica.process.send_signal(signal.SIGTERM)
        received += letters
    assert len(received) == 300 and replica.process.wait(30) == 0
    return {route.result() for route in routes} | {tried(http, session)}


def crash_under_a_request(http, session, replica):
    """Kill the engine before a reply has begun, and return its status and the replicas tried."""
    body, before = ENDLESS | {"stream": False}, replica.metrics()[GENERATED]
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(http.post, "/completions", json=body, headers={"X-Session-Id": session})
        while replica.metrics()[GENERATED] == before and not reply.done():
            time.sleep(0.02)
        replica.ranks()[0].kill()
    return reply.result().status_code, reply.result().headers["x-tried"]
