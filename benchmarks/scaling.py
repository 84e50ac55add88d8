"""Measures how the HTTP process's CPU time and peak memory grow with a history and with a reply.

python -m benchmarks.scaling

The engine is scripted and the tokenizer and template are Qwen's. Ten times the tokens may cost ten
times as much, with some room for noise and caches; a quadratic step would cost a hundred times.
Linux only. It exits with 1 if a case grows faster.
"""

import json
import multiprocessing
import re
import socket
import sys
import tempfile
import uuid
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import httpx
import tokenizers
import uvicorn

from benchmarks.turn import cpu_seconds
from support import harness
from warpdecode.cli.serve import build_app
from warpdecode.options import ServerOptions
from warpdecode.protocol import EngineStats
from warpdecode.server.allocator import limit_kept_memory, release_free_memory

MAX_RATIO = 15
LINE = "    total = add(total, values[index])  # Keep a running sum.\n"
ROUTES = {"chat/completions": "messages", "messages": "messages", "responses": "input"}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = {
    "chat/completions": {"type": "function", "function": {"name": "write", "parameters": SCHEMA}},
    "messages": {"name": "write", "input_schema": SCHEMA},
    "responses": {"type": "function", "name": "write", "parameters": SCHEMA},
}


class Rig:
    """Forks a server for each measurement, so that none inherits another's free memory."""

    def __init__(self, folder: Path) -> None:
        self.engine = harness.ScriptedEngine()
        self.engine.info = replace(self.engine.info, max_model_len=262_144)
        self.engine.stats = EngineStats(num_slots=1)
        self.engine.requests = deque(maxlen=0)  # Its record of them is no part of the server.
        self.app = build_app(ServerOptions(folder, "scripted"), self.engine)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def code(self, num_tokens: int) -> str:
        return LINE * (num_tokens // len(self.tokenizer.encode(LINE).ids))

    def serve(self, listener: socket.socket, reply: list[int]) -> None:
        self.engine.script = lambda request: [*reply * (request.max_tokens > 100), harness.IM_END]
        limit_kept_memory()
        release_free_memory()
        uvicorn.Server(uvicorn.Config(self.app, log_config=None)).run([listener])

    def measure(self, route: str, body: dict, reply: str) -> tuple[float, float]:
        """Return a request's CPU milliseconds, and the MiB that it adds at its peak."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            arguments = listener, self.tokenizer.encode(reply).ids
            child = multiprocessing.get_context("fork").Process(target=self.serve, args=arguments)
            child.start()
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/{route}"
                return measure_process(child.pid, url, body, request_body(route, ["Hi"], 1))
            finally:
                child.kill()
                child.join()


def measure_process(pid: int, url: str, body: dict, warm_up: dict) -> tuple[float, float]:
    """The time is the least of three, as other work on the machine only ever adds to it."""

    def cpu_ms(content: dict) -> float:
        content = content | {"cache_salt": uuid.uuid4().hex}  # Each is a first turn.
        start_s = cpu_seconds(pid)
        httpx.post(url, json=content, timeout=120, trust_env=False).raise_for_status()
        return (cpu_seconds(pid) - start_s) * 1e3

    def peak_mib() -> float:
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024

    cpu_ms(warm_up)
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again from here.
    before_mib, first_ms = peak_mib(), cpu_ms(body)
    added_mib = peak_mib() - before_mib
    return min(first_ms, cpu_ms(body), cpu_ms(body)), added_mib


def request_body(route: str, turns: list[str], max_tokens: int, stream: bool = True) -> dict:
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
    limit = "max_output_tokens" if route == "responses" else "max_tokens"
    fields = {"model": "any", "stream": stream, "tools": [TOOLS[route]]}
    return fields | {ROUTES[route]: messages, limit: max_tokens}


def cases(rig: Rig, route: str, scale: int) -> Iterator[tuple[str, dict, str]]:
    """Yield a name, a body and the text of the reply."""
    yield "history", request_body(route, [rig.code(200)] * (100 * scale + 1), 1), ""
    text = rig.code(2000 * scale)
    call = json.dumps({"name": "write", "arguments": {"text": text}})
    yield "streamed reply", request_body(route, ["Hi"], 30_000), text
    yield "whole reply", request_body(route, ["Hi"], 30_000, stream=False), text
    yield "tool call", request_body(route, ["Hi"], 30_000), f"<tool_call>\n{call}\n</tool_call>"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(harness.write_qwen_checkpoint(Path(folder)))
    print("Histories of 20K and 200K tokens; replies of 2K and 20K.")
    is_linear = True
    for route in ROUTES:
        for small, large in zip(cases(rig, route, 1), cases(rig, route, 10), strict=True):
            (ms, mib), (more_ms, more_mib) = (rig.measure(route, *c[1:]) for c in (small, large))
            # The allocator's own slack hides differences below a MiB.
            passed = more_ms <= MAX_RATIO * ms and more_mib <= MAX_RATIO * max(mib, 1)
            is_linear &= passed
            print(
                f"{'ok  ' if passed else 'FAIL'} {route:17}{small[0]:15}"
                f"{ms:5.0f} to {more_ms:5.0f} ms ({more_ms / ms:4.1f}x), "
                f"{mib:5.1f} to {more_mib:5.1f} MiB",
                flush=True,
            )
    sys.exit(0 if is_linear else 1)


if __name__ == "__main__":
    main()
