"""Times a coding agent's turns over HTTP, beside vLLM, with random FP8 weights.

python -m benchmarks.agents tests/data/configs/Qwen3.6-35B-A3B --engine warpdecode
python -m benchmarks.agents tests/data/configs/Qwen3.6-35B-A3B --engine vllm

A run starts one server and replays the sessions of `warpdecode bench --agents`, which are the same
for every engine. Each row goes into the JSON as soon as it is measured, and the table shows the
whole file. The two `small-pool` engines are ours, with half the KV cache that their sessions need.
"""

import argparse
import asyncio
import json
import os
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.decode import head_commit
from benchmarks.table import peer_setup, results, servers, turns
from benchmarks.table.turns import Row
from warpdecode.cli.bench.client import BenchError, Body, Load, connect
from warpdecode.cli.bench.results import LevelResult, SessionsResult
from warpdecode.cli.bench.run import BenchOptions, run_bench

MODEL, TEMPERATURE = "random", 0.7
# Kernels are compiled for a range of step sizes, and some also for whether the size is even.
WARM_UP_LENGTHS = [size + odd for size in (40, 300, 1200, 2200, 3000, 4000, 8000) for odd in (0, 1)]
WARM_UP = Row(8, 11_000, 1)
_VERSIONS = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"


def bench(url: str, row: Row, seed: int) -> LevelResult:
    if row.is_one_at_a_time:
        return asyncio.run(_one_at_a_time(url, row.scripts(seed)))
    sessions = {"agents": True, "history_tokens": row.history_tokens, "turns": row.num_turns}
    options = BenchOptions(
        url, MODEL, (row.num_sessions,), temperature=TEMPERATURE, seed=seed, **sessions
    )
    return run_bench(options)[0]


async def _one_at_a_time(url: str, scripts: list[list[Body]]) -> LevelResult:
    """No turn waits for another's pages, so its first token shows what its own history costs."""
    first, *later = zip(*scripts, strict=True)
    async with connect(url, None) as client:
        load = Load(client, MODEL, TEMPERATURE)
        cold = await load.run([[body | {"max_tokens": 8} for body in first]])
        if cold.errors:
            raise BenchError(next(iter(cold.errors)))
        return SessionsResult(cold, await load.run([[body for turn in later for body in turn]]))


def warm_up(url: str, engine: str) -> None:
    """vLLM compiles some kernels at their first use. Ours compiles all before it is ready."""

    async def prefill_each_length() -> None:
        rng = random.Random(0)
        async with connect(url, None) as client:
            load = Load(client, MODEL, TEMPERATURE)
            for length in WARM_UP_LENGTHS:
                await load.probe({"prompt": rng.choices(range(1000), k=length), "max_tokens": 2})

    asyncio.run(prefill_each_length())
    if engine in turns.COMPARED:
        bench(url, WARM_UP, seed=0)


def launch_settings(args: argparse.Namespace, shape: servers.Shape) -> tuple[list[str], list[str]]:
    """The words that go before the model's folder, and the flags that tune the server."""
    pool_tokens = args.kv_cache_gib and int(args.kv_cache_gib * 2**30 / shape.bytes_per_token)
    if args.engine == "vllm":
        program = ["vllm.entrypoints.openai.api_server", "--model"]
        return program, servers.vllm_flags(shape, pool_tokens)
    if args.engine not in turns.COMPARED:
        pool_tokens = turns.small_pool_tokens()
    flags = ["--device", args.device, *servers.our_flags(pool_tokens)]
    flags += ["--host-cache-gib", "0"] if args.engine == turns.NO_HOST_CACHE else []
    return ["warpdecode", "serve"], flags


def environment(args: argparse.Namespace) -> dict[str, str]:
    settings = dict(os.environ, PYTHONUNBUFFERED="1")
    if args.engine == "vllm":
        settings |= peer_setup.ENVIRONMENT
        settings |= {"PYTHONPATH": str(args.vllm_path.resolve())} if args.vllm_path else {}
    return settings


def provenance(args: argparse.Namespace) -> results.Record:
    packages = ["torch", "triton", *["vllm"] * (args.engine == "vllm")]
    command = [sys.executable, "-c", _VERSIONS, *packages]
    versions = subprocess.check_output(command, env=environment(args), text=True).split()
    card = "CPU"
    if args.device == "cuda":
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        card = subprocess.check_output(query, text=True).splitlines()[0]
    record = {"model": args.model.resolve().name, "engine": args.engine, "format": "fp8"}
    record |= {"card": card, "commit": args.commit}
    return record | {"versions": dict(zip(packages, versions, strict=True))}


def measure(url: str, args: argparse.Namespace, common: results.Record) -> None:
    for row, seed in args.seeds.items():
        start_s, num_logged = time.time(), args.log.stat().st_size
        result = bench(url, row, seed)
        if result.errors:
            raise BenchError(f"{row.name}: {next(iter(result.errors))}")
        logged = args.log.read_bytes()[num_logged:]
        compiled = {"num_compiled": logged.count(b" during inference: ")}  # vLLM's words.
        record = common | {"row": row.name, "seed": seed} | vars(result) | compiled
        results.store(args.out, record)
        print(f"{turns.summary(record)} ({time.time() - start_s:.0f} s)", flush=True)


def run(args: argparse.Namespace, folder: Path) -> None:
    shape = servers.Shape(json.loads((args.model / "config.json").read_text()))
    servers.write_model(folder, shape)
    program, flags = launch_settings(args, shape)
    flags += shlex.split(args.flags)
    common, start_s = provenance(args) | {"flags": shlex.join(flags)}, time.time()
    command = [sys.executable, "-m", *program, str(folder), *flags]
    command += ["--load-format", "dummy", "--served-model-name", MODEL]
    with servers.serving(command, environment(args), args.log) as url:
        print(f"{args.engine} is ready after {time.time() - start_s:.0f} s.", flush=True)
        warm_up(url, args.engine)
        print(f"{args.engine} is warm after {time.time() - start_s:.0f} s.", flush=True)
        measure(url, args, common)


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", type=Path, help="a folder with the config.json of an unquantised Qwen model")
    add("--engine", choices=turns.ROWS, help="without one, the table is only printed")
    add("--rows", nargs="+", help="by default, all of the engine's")
    add("--out", type=Path, default=Path("agents.json"), help="is added to, if it exists")
    add("--kv-cache-gib", type=float, help="by default, the server fills the card")
    add("--flags", default="", help="more for the server, as in --flags='--kv-cache-dtype fp8'")
    add("--vllm-path", type=Path, help="a folder of packages, for vLLM's process alone")
    add("--timeout", type=int, default=1200, help="seconds for the whole run")
    add("--commit", help="by default, git's HEAD")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args(words)
    if args.engine:
        known = {row.name: row for row in turns.ROWS[args.engine]}
        if set(args.rows or ()) - known.keys():
            parser.error(f"the rows of {args.engine} are {', '.join(known)}")
        args.seeds = {known[name]: known[name].typical_seed() for name in args.rows or known}
        args.commit = args.commit or head_commit(parser)
        args.log = args.out.with_name(f"{args.model.resolve().name}-{args.engine}.log")
    return args


def main() -> None:
    args = parse_arguments()
    if args.engine:
        # An exception, unlike the signal's default action, also stops the server.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated."))
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"Not done after {args.timeout} s."))
        signal.alarm(args.timeout)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            run(args, Path(folder))
    print(turns.markdown(results.load(args.out), args.model.resolve().name))


if __name__ == "__main__":
    main()
