"""Checks two real servers behind the router smg, all on loopback, with a tiny model and a key.

python -m venv /tmp/router && /tmp/router/bin/pip install smg==1.13.0
python -m benchmarks.two_servers /tmp/router/bin/smg launch

Further arguments go to the router. It prints each check, and exits with 1 if any fails.
"""

import os
import random
import string
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from benchmarks.soak import check
from benchmarks.traffic import Call
from support.checkpoints import write_tiny
from support.harness import wait_until
from support.serving import Server, free_port, read_metrics, serving

KEY = "a-key-for-this-check-alone"
ROUTES = ("chat/completions", "completions", "responses", "messages")
NUM_SESSIONS, NUM_TURNS = 8, 5


@contextmanager
def routing(command: list[str], servers: list[Server]) -> Iterator[httpx.Client]:
    def is_ready() -> bool:
        with suppress(httpx.ConnectError):
            return http.get("models").is_success
        return False

    urls, port = [server.url.removesuffix("/v1") for server in servers], str(free_port())
    flags = ["--worker-urls", *urls, "--host", "127.0.0.1", "--port", port]
    flags += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    flags += ["--policy", "cache_aware", "--api-key", KEY, "--retry-max-retries", "2"]
    flags += ["--log-level", "error"]
    process = subprocess.Popen([*command, *flags])
    url, key = f"http://127.0.0.1:{port}/v1", {"Authorization": f"Bearer {KEY}"}
    try:
        with httpx.Client(base_url=url, headers=key, timeout=60, trust_env=False) as http:
            wait_until(is_ready, 60)
            yield http
    finally:
        process.terminate()
        process.wait(60)


def body(route: str, texts: list[str], stream: bool) -> dict:
    """`texts` are a system prompt, and then the user's and the assistant's in turn."""
    system, *rest = texts
    turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(rest)]
    fields = {
        "chat/completions": {"messages": [{"role": "system", "content": system}, *turns]},
        "completions": {"prompt": "".join(texts)},
        "responses": {"instructions": system, "input": turns},
        "messages": {"system": system, "messages": turns},
    }[route]
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    return fields | {"model": "tiny", "stream": stream, limit: 16, "temperature": 0}


def counts(servers: list[Server]) -> list[float]:
    url, key = "{}/metrics", {"Authorization": f"Bearer {KEY}"}
    pages = [httpx.get(url.format(s.url[:-3]), headers=key, trust_env=False) for s in servers]
    return [read_metrics(page.text)["vllm:prompt_tokens_total"] for page in pages]


def check_route(http: httpx.Client, servers: list[Server], route: str) -> Iterator[bool]:
    rng = random.Random(route)

    def text(length: int) -> str:
        return "".join(rng.choices(string.ascii_letters, k=length))

    system, num_whole = text(100), 0
    sessions = [([system], set()) for _ in range(NUM_SESSIONS)]
    for turn in range(NUM_TURNS):
        for texts, homes in sessions:
            texts.append(text(50 if turn else 600))
            before, stream = counts(servers), bool(turn % 2)
            reply = http.post(route, json=body(route, texts, stream))
            has_end = not stream or any(end in reply.text for end in Call.stream_ends)
            num_whole += reply.is_success and has_end
            homes |= {n for n, count in enumerate(counts(servers)) if count > before[n]}
            texts.append(text(20))
    yield check(num_whole == NUM_SESSIONS * NUM_TURNS, f"{route}: {num_whole} whole replies")
    kept = [min(homes) for _, homes in sessions if len(homes) == 1]
    split = f"{kept.count(0)} on one server and {kept.count(1)} on the other"
    yield check(len(kept) == NUM_SESSIONS, f"{route}: of {NUM_SESSIONS} sessions, {split} stayed")


def run(folder: Path, command: list[str]) -> Iterator[bool]:
    write_tiny(folder, "qwen3_moe", max_position_embeddings=4096)
    flags = ["--device", "cpu", "--served-model-name", "tiny", "--api-key", KEY]
    with (
        serving(folder, *flags) as first,
        serving(folder, *flags) as second,
        routing(command, [first, second]) as http,
    ):
        for route in ROUTES:
            yield from check_route(http, [first, second], route)
            short, wrong = body(route, ["a", "b"], stream=False), {"Authorization": "Bearer no"}
            status = http.post(route, json=short, headers=wrong).status_code
            yield check(status == 401, f"{route}: a wrong key gets {status}")
        first.process.terminate()
        bodies = (body(ROUTES[0], [str(n), "b"], stream=False) for n in range(40))
        num_served = sum(http.post(ROUTES[0], json=each).is_success for each in bodies)
        yield check(num_served == 40, f"{num_served} of 40 are served while a server stops")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as folder:
        results = list(run(Path(folder), sys.argv[1:]))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
