"""Soaks a real server, which it starts on loopback, in mixed, cancelled and malformed requests.

python -m benchmarks.soak
python -m benchmarks.soak --host-cache-gib 0.01 --pool-pages 32 --turns
python -m benchmarks.soak --data-parallel-size 2 --seconds 90
python -m benchmarks.soak --device cuda --seconds 120 --shape tests/data/configs/Qwen3-30B-A3B

With several engines, it kills one on the way.
It prints each check, and exits with 1 if any fails.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from benchmarks.traffic import Call, calls
from support.checkpoints import edit_config, write_byte_tokenizer, write_tiny
from support.serving import Server, has_ended, serving

POOL_PAGES = 96  # Far too few for the clients, so that pages are evicted and sequences preempted.
NUM_COMPARED = 300
KILL_AFTER_S = 10
MAX_GROWTH_MIB = {"server": 8, "engine": 32, "GPU": 64}


@dataclass
class Tally:
    kinds: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    killed_s: list[float] = field(default_factory=list)  # When each that a kill ended was sent.
    passed_s: list[tuple[float, float]] = field(default_factory=list)  # The others' start and end.
    greedy: list[tuple[Call, list[int]]] = field(default_factory=list)
    memory_mib: list[dict[str, float]] = field(default_factory=list)


async def send(http: httpx.AsyncClient, call: Call) -> list[int]:
    """Return the token ids that the reply shows, or raise ValueError if it is not as it must be."""
    content = call.raw or json.dumps(call.body)
    response = await http.post(call.path, content=content)
    if response.status_code != (400 if call.kind == "malformed" else 200):
        raise ValueError(f"{response.status_code} {response.text[:200]}")
    if call.kind == "malformed":
        return []
    if call.body["stream"]:
        lines = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        if not any(end in lines[-1] for end in call.stream_ends):
            raise ValueError(f"the stream ended in {lines[-1]}")
        parts = [json.loads(line) for line in lines if line != "[DONE]"]
    else:
        parts = [response.json()]
    choices = [choice for part in parts for choice in part.get("choices", ())]
    return [token for choice in choices for token in choice.get("token_ids", ())]


async def client(url: str, work: Iterator[Call], tally: Tally) -> None:
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
        for call in work:
            tally.kinds[call.kind] += 1
            start_s = time.monotonic()
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(call.cancel_after_s):
                        tokens = await send(http, call)
                    tally.passed_s.append((start_s, time.monotonic()))
                    if call.kind == "greedy":
                        tally.greedy.append((call, tokens))
            except (ValueError, httpx.HTTPError) as error:
                if "The engine was killed" in str(error):
                    tally.killed_s.append(start_s)
                else:
                    tally.failures.append(f"{call.kind} {call.path}: {error!r}"[:300])


async def soak(url: str, work: Iterator[Call], num_clients: int, memory: Callable) -> Tally:
    tally = Tally()
    clients = {asyncio.create_task(client(url, work, tally)) for _ in range(num_clients)}
    while (await asyncio.wait(clients, timeout=0.5))[1]:
        tally.memory_mib.append(await asyncio.to_thread(memory))
    await asyncio.gather(*clients)
    return tally


def nvidia_smi(query: str) -> list[list[str]]:
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    return [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]


def gpu_reader(pid: int) -> Callable[[], float]:
    def by_process() -> dict[str, float]:
        rows = nvidia_smi("--query-compute-apps=pid,used_memory")
        return {row[0]: float(row[-1]) for row in rows if row[-1].isdecimal()}

    if str(pid) in by_process():
        print("GPU memory is that of the engine's process.")
        return lambda: by_process()[str(pid)]
    print("The driver does not list the engine's process, so GPU memory is the whole machine's.")
    return lambda: sum(float(row[0]) for row in nvidia_smi("--query-gpu=memory.used"))


def memory_reader(server: Server, device: str) -> Callable[[], dict[str, float]]:
    parent = psutil.Process(server.process.pid)
    engine = server.ranks()[0]
    readers = {
        "server": lambda: parent.memory_info().rss / 2**20,
        "engine": lambda: engine.memory_info().rss / 2**20,
    }
    if device == "cuda":
        readers["GPU"] = gpu_reader(engine.pid)
    return lambda: {name: read() for name, read in readers.items()}


def check(passed: bool, text: str) -> bool:
    print(f"{'ok  ' if passed else 'FAIL'} {text}", flush=True)
    return passed


def check_server(server: Server, tally: Tally, args: argparse.Namespace) -> Iterator[bool]:
    yield check(not tally.failures, f"{len(tally.failures)} failures {tally.failures[:3]}")
    yield check("Traceback" not in server.log, "no traceback in the log")
    metrics = server.wait_for_metrics(
        lambda m: not m["vllm:num_requests_running"] and not m["vllm:num_requests_waiting"]
    )
    used, cached, empty = (
        int(metrics[f"warpdecode:kv_pages_{state}"]) for state in ("used", "cached", "empty")
    )
    state = re.search(r"A state or a snapshot takes (\d+) tokens", server.log)
    num_pages = (args.pool_pages + (int(state[1]) // 16 if state else 0)) * args.data_parallel_size
    yield check(
        (used, cached + empty) == (0, num_pages),
        f"pages: {used} used, {cached} cached and {empty} empty, of {num_pages}",
    )
    if args.host_cache_gib:
        restored = metrics["warpdecode:kv_pages_restored_total"]
        num_hit = metrics["vllm:prefix_cache_hits_total"] / 16
        yield check(restored > 0, f"{restored:.0f} pages restored, and {num_hit:.0f} hit")
    if args.turns:
        counts = re.findall(r"cached_tokens=(\d+) output_tokens=[1-9]", server.log)
        hits = [int(count) > 0 for count in counts]
        yield check(2 * sum(hits) > len(hits), f"{sum(hits)} of {len(hits)} turns hit the cache")
    for name in ("num_preemptions_total", "prefix_cache_hits_total", "request_success_total abort"):
        yield check(metrics[f"vllm:{name}"] > 0, f"{name}: {metrics[f'vllm:{name}']:.0f}")
    quarter = max(len(tally.memory_mib) // 4, 1)  # The first is the warm-up.
    for name in tally.memory_mib[0]:
        series = [sample[name] for sample in tally.memory_mib]
        early, late = map(statistics.median, (series[quarter : 2 * quarter], series[-quarter:]))
        yield check(
            late - early <= MAX_GROWTH_MIB[name],
            f"{name} memory: {early:.1f} MiB in the second quarter, {late:.1f} in the last",
        )


def kill_last_engine(server: Server, index: int) -> tuple[float, float, float]:
    """Return when it was killed and seen to be down, and how many sequences it had been sent."""
    time.sleep(KILL_AFTER_S)
    kill_s = time.monotonic()
    server.ranks()[-1].kill()
    metrics = server.wait_for_metrics(lambda m: not m[f"warpdecode:engine_up {index}"])
    return kill_s, time.monotonic(), metrics[f"warpdecode:engine_sequences_total {index}"]


def check_kill(server: Server, tally: Tally, index: int, killing: Future) -> Iterator[bool]:
    kill_s, down_s, num_sent = killing.result()
    num_spared = sum(start_s < kill_s and down_s < end_s for start_s, end_s in tally.passed_s)
    yield check(
        bool(tally.killed_s) and max(tally.killed_s) < down_s and num_spared > 0,
        f"the kill failed {len(tally.killed_s)} open requests, and {num_spared} others went on",
    )
    yield check(server.log.count(" is down.") == 1, "no other engine went down")
    num_later = server.metrics()[f"warpdecode:engine_sequences_total {index}"] - num_sent
    yield check(num_later > 0, f"it served {num_later:.0f} sequences after its restart")


def check_ended(processes: list[psutil.Process], signal_name: str) -> bool:
    deadline = time.monotonic() + 30
    while (left := [p for p in processes if not has_ended(p)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    return check(not left, f"{signal_name} left {len(left)} of {len(processes)} processes")


async def check_lone_runs(url: str, greedy: list[tuple[Call, list[int]]]) -> bool:
    sample = random.Random(0).sample(greedy, min(NUM_COMPARED, len(greedy)))
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http:
        num_equal = sum([bool(ids) and await send(http, call) == ids for call, ids in sample])
    text = f"{num_equal} of {len(sample)} greedy replies equal their lone runs without the cache"
    return check(0 < num_equal == len(sample), text)


def write_model(folder: Path, args: argparse.Namespace) -> list[object]:
    """Return the server's flags."""
    flags = ["--device", args.device, "--max-num-seqs", 32, "--max-num-batched-tokens", 128]
    if args.shape:
        shutil.copyfile(args.shape / "config.json", folder / "config.json")
        edit_config(folder, num_hidden_layers=args.layers)
        write_byte_tokenizer(folder)
        flags += ["--load-format", "dummy"]
    else:
        write_tiny(folder, args.family)
    flags += ["--data-parallel-size", args.data_parallel_size]
    if args.host_cache_gib is not None:
        flags += ["--host-cache-gib", args.host_cache_gib]
    return [*flags, "--max-total-tokens", args.pool_pages * 16]


def run(folder: Path, args: argparse.Namespace) -> Iterator[bool]:
    flags, last = write_model(folder, args), args.data_parallel_size - 1
    with serving(folder, *flags) as server, ThreadPoolExecutor(1) as pool:
        print(server.wait_for("Device: .*")[0], flush=True)
        memory, start = memory_reader(server, args.device), time.monotonic()
        count = None if args.seconds else args.requests
        work = calls(
            args.seed, count, args.seconds, with_grammars=not args.shape, as_turns=args.turns
        )
        killing = pool.submit(kill_last_engine, server, last) if last else None
        tally = asyncio.run(soak(server.url, work, args.clients, memory))
        elapsed_s = time.monotonic() - start
        print(f"{tally.kinds.total()} requests in {elapsed_s:.0f} s: {dict(tally.kinds)}")
        if killing:
            yield from check_kill(server, tally, last, killing)
        yield from check_server(server, tally, args)
        children = psutil.Process(server.process.pid).children(recursive=True)
    yield check_ended(children, "SIGTERM")
    if args.device == "cpu":  # In BF16, a batch rounds differently from a lone run.
        with serving(folder, *flags, "--no-enable-prefix-caching") as server:
            yield asyncio.run(check_lone_runs(server.url, tally.greedy))
            children = psutil.Process(server.process.pid).children(recursive=True)
            server.process.kill()
            yield check_ended(children, "SIGKILL")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, help="run for this long, whatever --requests is")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--shape", type=Path, help="a folder with config.json; by default, tiny")
    parser.add_argument("--layers", type=int, default=4, help="of --shape")
    parser.add_argument("--family", default="qwen3_moe", help="of the tiny model")
    parser.add_argument("--turns", action="store_true", help="the prompts of 12 sessions grow")
    parser.add_argument("--pool-pages", type=int, default=POOL_PAGES)
    parser.add_argument("--host-cache-gib", type=float)
    parser.add_argument("--data-parallel-size", "-dp", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # More only fight with the clients for cores.
    with tempfile.TemporaryDirectory() as folder:
        results = list(run(Path(folder), args))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
