"""Measures whether the HTTP process keeps up with eight engines, and what routing a prompt costs.

python -m benchmarks.streams
python -m benchmarks.streams --tokens-per-s 60000 --route messages

The server is the real one, with Qwen's tokenizer and a process for each engine. In those, a clock
replaces the model: each step gives every stream one token of prose. The clients read raw sockets,
to leave the server its core. It exits with 1 if a stream is not whole, or ends late. Linux only.
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import pydoc_data.topics
import random
import selectors
import socket
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import httpx
import tokenizers

from benchmarks.turn import ROUTES, cpu_seconds
from support import harness
from support.serving import free_port
from warpdecode.cli.serve import run_server
from warpdecode.engine.process import client
from warpdecode.engine.process.router import Router
from warpdecode.options import EngineOptions, ServerOptions
from warpdecode.protocol import EngineStats, Request, TokenDelta

MAX_LAG_S = 0.25  # From an engine's last token to the client.


def play(reply: list[int], step_s: float, end_s, pipe: Connection, *_: object) -> None:
    """In place of `run_worker`. `end_s` is when the latest step of any engine was due."""
    pipe.send(replace(harness.ScriptedEngine().info, max_model_len=262_144))
    stats, places, due_s = tuple(EngineStats(num_slots=128)), {}, 0.0
    with suppress(EOFError):
        while True:
            while not places or pipe.poll(max(due_s - time.monotonic(), 0)):
                request = pipe.recv()
                due_s = due_s if places else time.monotonic()
                places[request.id] = 0
            deltas = [
                TokenDelta(name, [reply[n]], finish_reason="stop" if n + 1 == len(reply) else None)
                for name, n in places.items()
            ]
            places = {name: n + 1 for name, n in places.items() if n + 1 < len(reply)}
            end_s.value, due_s = due_s, due_s + step_s
            pipe.send((stats, [tuple(delta) for delta in deltas]))


def serve(options: ServerOptions, worker: partial) -> None:
    client.run_worker = worker
    logging.basicConfig(filename=os.devnull, level=logging.INFO)  # Request lines take time too.
    asyncio.run(run_server(options, EngineOptions(options.model, device="cpu"), None))


def is_ready(port: int) -> bool:
    with suppress(httpx.ConnectError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


def open_stream(port: int, route: str, number: int) -> socket.socket:
    messages = [{"role": "user", "content": f"{number}: explain Python."}]
    fields = {"messages": messages, "max_tokens": 100_000}
    if route == "responses":
        fields = {"input": messages}
    body = json.dumps({"model": "any", "stream": True} | fields)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n"
    stream = socket.create_connection(("127.0.0.1", port))
    stream.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return stream


def read_all(streams: list[socket.socket]) -> tuple[list[bytearray], list[float]]:
    """Return each stream's bytes, and the pauses between all reads of one."""
    selector, replies, last_s, pauses_s = selectors.DefaultSelector(), [], {}, []
    for stream in streams:
        replies.append(bytearray())
        selector.register(stream, selectors.EVENT_READ, replies[-1])
    while selector.get_map():
        for key, _ in selector.select():
            key.data.extend(data := os.read(key.fd, 2**16))
            now_s = time.monotonic()
            pauses_s.append(now_s - last_s.get(key.fd, now_s))
            last_s[key.fd] = now_s
            if not data:
                selector.unregister(key.fileobj)
        time.sleep(0.002)
    return replies, pauses_s


def measure(folder: Path, args: argparse.Namespace) -> bool:
    step_s = args.streams / args.tokens_per_s
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    prose = tokenizer.encode("".join(pydoc_data.topics.topics.values())).ids
    reply = [*prose[: round(args.seconds / step_s)], harness.IM_END]
    port = free_port()
    options = ServerOptions(folder, "scripted", port=port, data_parallel_size=args.engines)
    end_s = multiprocessing.RawValue("d")
    worker = partial(play, reply, step_s, end_s)
    server = multiprocessing.get_context("fork").Process(target=serve, args=(options, worker))
    server.start()
    try:
        harness.wait_until(partial(is_ready, port), 120)
        start_s, start_cpu_s = time.monotonic(), cpu_seconds(server.pid)
        streams = [open_stream(port, args.route, number) for number in range(args.streams)]
        replies, pauses_s = read_all(streams)
        now_s, cpu_s = time.monotonic(), cpu_seconds(server.pid) - start_cpu_s
    finally:
        server.terminate()
        server.join()
    ends = (b"[DONE]", b'"message_stop"', b'"response.completed"')
    num_whole = sum(any(end in reply for end in ends) for reply in replies)
    rate = args.streams * len(reply) / (now_s - start_s)
    events = sum(reply.count(b"data: ") for reply in replies) / (args.streams * len(reply))
    percentiles = statistics.quantiles(pauses_s, n=100)
    print(f"{num_whole} of {args.streams} streams are whole, with {events:.2f} events a token.")
    print(f"{rate:,.0f} tokens a second, with the time to open the streams.")
    print(f"The last token came {(now_s - end_s.value) * 1e3:.0f} ms after its step.")
    print(f"Pauses: median {percentiles[49] * 1e3:.0f} ms, p99 {percentiles[98] * 1e3:.0f} ms.")
    print(f"The HTTP process used {cpu_s / (now_s - start_s):.2f} of a core.")
    return num_whole == args.streams and now_s - end_s.value < MAX_LAG_S


def routing_ms(num_tokens: int) -> float:
    """The median over a session's turns."""
    router, tokens, times_s = Router(128), random.choices(range(150_000), k=2 * num_tokens), []
    for length in range(num_tokens, num_tokens + 20_000, 400):
        request, start_s = Request("", tokens[:length], 1), time.perf_counter()
        router.choose(request, dict.fromkeys(range(8), 0))
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engines", type=int, default=8)
    parser.add_argument("--streams", type=int, default=512)
    parser.add_argument("--tokens-per-s", type=float, default=32_000, help="over all streams")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--route", choices=ROUTES, default=ROUTES[0])
    args = parser.parse_args()
    print(f"Routing a prompt of 100,000 tokens takes {routing_ms(90_000):.2f} ms.")
    with tempfile.TemporaryDirectory() as name:
        keeps_up = measure(harness.write_qwen_checkpoint(Path(name)), args)
    sys.exit(0 if keeps_up else 1)


if __name__ == "__main__":
    main()
