"""Measures the HTTP process's CPU time for an agent's turn, with a history of 100K tokens.

python -m benchmarks.turn

The server is the real one, with its pipe to the engine's process, where a script replaces the
model. The tokenizer and templates are Qwen's. The text is Python's standard library: 10K tokens of
instructions and tools, then calls whose results have a median of 600 tokens. A turn adds a call and
its result, and streams a reply of 200 tokens, one every 2 ms. Linux only.
"""

import asyncio
import ctypes
import json
import multiprocessing
import os
import random
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import tokenizers

from support import harness
from support.serving import free_port
from warpdecode.cli.serve import run_server
from warpdecode.engine.process import client
from warpdecode.options import EngineOptions, ServerOptions
from warpdecode.protocol import EngineStats, TokenDelta

TEMPLATES = ("qwen3_coder", "qwen3_6_v2")
ROUTES = ("chat/completions", "messages", "responses")
NUM_TOKENS, NUM_TURNS, NUM_REPLY_TOKENS, STEP_S = 100_000, 15, 200, 0.002
CHARACTERS_PER_TOKEN = 4


class Session:
    """The same growing history in the form of any API."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-m]*.py"))
        self._source = "".join(path.read_text() for path in files)
        self._rng = random.Random(0)
        self.system = self.text(6000)
        self.tools = [self._tool(number) for number in range(16)]
        self.rounds: list[tuple[str, dict, str]] = []  # What is said, the arguments, the result.
        num_tokens = 11_000
        while num_tokens < NUM_TOKENS:
            said, arguments, result = self.new_round()
            self.rounds.append((said, arguments, result))
            num_tokens += len(tokenizer.encode(said + arguments["a"] + result).ids) + 50
        self.rounds += [self.new_round() for _ in range(NUM_TURNS)]
        call = f"<function=tool_0>\n<parameter=a>\n{self.text(120)}\n</parameter>\n</function>"
        words = tokenizer.encode(self.text(400)).ids
        ending = tokenizer.encode(f"</think>\n\n<tool_call>\n{call}\n</tool_call>").ids
        self.reply = words[: NUM_REPLY_TOKENS - len(ending)] + ending

    def text(self, num_tokens: float) -> str:
        length = int(num_tokens * CHARACTERS_PER_TOKEN)
        start = self._rng.randrange(len(self._source) - length)
        return self._source[start : start + length]

    def new_round(self) -> tuple[str, dict, str]:
        result = self.text(600 * self._rng.lognormvariate(0, 0.8))
        return self.text(60), {"a": self.text(80), "b": "src/main.py"}, result

    def _tool(self, number: int) -> dict:
        properties = {name: {"type": "string", "description": self.text(20)} for name in "abc"}
        schema = {"type": "object", "properties": properties, "required": ["a"]}
        return {"name": f"tool_{number}", "description": self.text(150), "parameters": schema}

    def body(self, route: str, turn: int) -> dict:
        history = [{"role": "user", "content": "Fix the failing test."}]
        for number, parts in enumerate(self.rounds[: len(self.rounds) - NUM_TURNS + turn]):
            history += round_items(route, f"call_{number}", *parts)
        if route == "messages":
            tools = [dict(tool) for tool in self.tools]
            for tool in tools:
                tool["input_schema"] = tool.pop("parameters")
            return {"system": self.system, "messages": history, "tools": tools, "stream": True}
        if route == "responses":
            tools = [{"type": "function"} | tool for tool in self.tools]
            return {"instructions": self.system, "input": history, "tools": tools, "stream": True}
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        messages = [{"role": "system", "content": self.system}, *history]
        return {"messages": messages, "tools": tools, "stream": True}


def round_items(route: str, call_id: str, said: str, arguments: dict, result: str) -> list[dict]:
    call = {"name": "tool_0", "arguments": json.dumps(arguments)}
    if route == "messages":
        use = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
        return [
            {"role": "assistant", "content": [{"type": "text", "text": said}, use]},
            {"role": "user", "content": [answer]},
        ]
    if route == "responses":
        return [
            {"role": "assistant", "content": [{"type": "output_text", "text": said}]},
            {"type": "function_call", "call_id": call_id} | call,
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    calls = [{"id": call_id, "type": "function", "function": call}]
    return [
        {"role": "assistant", "content": said, "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def cpu_seconds(pid: int) -> float:
    """Over all the threads of a process, and none of its children."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def play(reply: list[int], submitted_s, num_tokens, pipe: Connection, *_: object) -> None:
    """In place of `run_worker`. It notes the server's CPU time as each request arrives."""
    stats = tuple(EngineStats(num_slots=1))
    pipe.send(replace(harness.ScriptedEngine().info, max_model_len=262_144))
    while True:
        request = pipe.recv()
        submitted_s.value, num_tokens.value = cpu_seconds(os.getppid()), len(request.prompt)
        deltas = [TokenDelta(request.id, [token]) for token in reply]
        for delta in [*deltas, TokenDelta(request.id, [harness.IM_END], finish_reason="stop")]:
            time.sleep(STEP_S)
            pipe.send((stats, [tuple(delta)]))


class Server:
    """The HTTP process, which starts the engine's."""

    def __init__(self, options: ServerOptions, reply: list[int]) -> None:
        self._submitted_s, self.num_tokens = map(multiprocessing.RawValue, "di")
        self._worker = partial(play, reply, self._submitted_s, self.num_tokens)
        self._options = replace(options, port=free_port())
        url = f"http://127.0.0.1:{self._options.port}/v1"
        self._http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.process = multiprocessing.get_context("fork").Process(target=self._run)

    def _run(self) -> None:
        client.run_worker = self._worker
        asyncio.run(run_server(self._options, EngineOptions(self._options.model), None))

    def is_ready(self) -> bool:
        with suppress(httpx.ConnectError):
            return self._http.get("models").is_success
        return False

    def cpu_ms(self, route: str, body: dict) -> tuple[float, float]:
        """Up to the submission, and up to the end of the reply."""
        start_s = cpu_seconds(self.process.pid)
        self._http.post(route, json=body).raise_for_status()
        end_s = cpu_seconds(self.process.pid)
        return (self._submitted_s.value - start_s) * 1e3, (end_s - start_s) * 1e3


def medians(server: Server, route: str, bodies: Iterator[dict]) -> str:
    prompt_ms, turn_ms = zip(*(server.cpu_ms(route, body) for body in bodies), strict=True)
    return f"{statistics.median(prompt_ms):5.1f}, {statistics.median(turn_ms):5.1f}"


def measure(server: Server, session: Session, route: str) -> str:
    own = {"cache_salt": route}  # Or it would find the turns that another route has sent.
    server.cpu_ms(route, session.body(route, 0) | own)
    first = (session.body(route, 0) | {"cache_salt": f"{route} {i}"} for i in range(5))
    later = (session.body(route, turn) | own for turn in range(1, NUM_TURNS + 1))
    cold = f"{server.num_tokens.value} tokens, first turn {medians(server, route, first)}"
    return f"{route:17}{cold}; later turns {medians(server, route, later)}"


def main() -> None:
    print("Median CPU milliseconds: up to the submission, and with the reply.")
    with tempfile.TemporaryDirectory() as name:
        folder = harness.write_qwen_checkpoint(Path(name))
        session = Session(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")))
        for template in TEMPLATES:
            path = harness.QWEN / "chat_templates" / f"{template}.jinja"
            server = Server(ServerOptions(folder, "scripted", chat_template=path), session.reply)
            server.process.start()
            try:
                harness.wait_until(server.is_ready, 60)
                for route in ROUTES:
                    print(f"{template:12}{measure(server, session, route)}", flush=True)
            finally:
                server.process.terminate()
                server.process.join()


if __name__ == "__main__":
    main()
