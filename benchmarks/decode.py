"""Times decode, prefill and start-up beside vLLM, on one card, with random weights.

python -m benchmarks.decode tests/data/configs/Qwen3.6-35B-A3B
python -m benchmarks.decode MODEL --engines warpdecode --formats fp8 --rows decode-16x1k --profile

Each engine and format runs in a process of its own, one after the other. A figure goes into the
JSON as soon as it is measured, and the file keeps whatever this run does not measure again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from fnmatch import fnmatch
from importlib.machinery import PathFinder
from pathlib import Path

import triton

from benchmarks.table import peer_setup, results
from benchmarks.table.report import markdown
from benchmarks.table.results import Job
from benchmarks.table.rows import START_LIMITS_S, TARGETS, Row, choose, peer_format

ROOT = Path(__file__).resolve().parents[1]
ENGINES = ["warpdecode", "vllm", "grouped"]
_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH")
_VLLM_SETTINGS = peer_setup.ENVIRONMENT | {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # In one process, as our engine is here.
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # The untimed runs compile the shapes that are used.
}


def plan(args: argparse.Namespace) -> Iterator[tuple[str, Job]]:
    """Yield each process's module and job, with those that the ratios need first."""
    chosen = {f: choose(args.model.resolve().name, f, args.rows) for f in args.formats}
    timed = {f: [name for name in chosen[f] if name not in START_LIMITS_S] for f in chosen}
    starts = [name for name in START_LIMITS_S if name in chosen.get("bf16", ())]
    parts = [("starting", "warpdecode", "bf16", [*START_LIMITS_S] if starts else [])]
    parts += [("ours", "warpdecode", format, names) for format, names in timed.items()]
    for peer in ("bf16", "fp8"):
        names = [name for f in chosen if peer_format(f) == peer for name in chosen[f]]
        names = [name for name in dict.fromkeys(names) if name != "start-warm"]
        parts.append(("peer", "vllm", peer, names))
    for format in ("bf16", "fp8"):
        rows = map(Row.parse, timed.get(format, ()))
        names = [row.name for row in rows if row.is_decode and row.num_cached <= 1024]
        parts.append(("ours", "grouped", format, names))
    patterns = [] if args.profile is None else args.profile or ["*"]
    common = str(args.model.resolve()), args.device, args.commit, str(args.out.resolve())
    for module, engine, format, names in parts:
        if names and engine in args.engines:
            profiled = [name for name in names if any(fnmatch(name, p) for p in patterns)]
            job = Job(engine, format, names, profiled, *common)
            yield module, replace(job, prefill_activations=args.prefill_activations)


def environment(job: Job, vllm_path: Path | None, caches: Path | None) -> dict[str, str]:
    settings = dict(os.environ)
    if job.engine == "vllm":
        settings |= _VLLM_SETTINGS | ({"PYTHONPATH": str(vllm_path.resolve())} if vllm_path else {})
    if caches:
        owner = "vllm" if job.engine == "vllm" else "warpdecode"
        settings |= {name: str(caches / owner / name) for name in _CACHES}
    return settings


def copy_tuned(folder: Path) -> None:
    """`warpdecode tune` keeps its tiles in Triton's cache, so an empty one would drop them."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in Path(triton.knobs.cache.dir).glob("warpdecode-*.json"):
        shutil.copy(path, folder)


def run(jobs: list[tuple[str, Job]], vllm_path: Path | None) -> list[str]:
    """Return the jobs that failed. If start-up is timed, the compilers' caches begin empty."""
    is_cold, failures = any("start-cold" in job.rows for _, job in jobs), []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        for module, job in jobs:
            start_s = time.time()
            fields = json.dumps(asdict(replace(job, launch_time_s=start_s)))
            command = [sys.executable, "-m", f"benchmarks.table.{module}", fields]
            settings = environment(job, vllm_path, Path(caches) if is_cold else None)
            if is_cold and job.engine != "vllm":
                copy_tuned(Path(settings["TRITON_CACHE_DIR"]))
            if subprocess.run(command, cwd=ROOT, env=settings).returncode:
                failures.append(f"{job.engine} in {job.format}")
            print(f"{job.engine} {job.format} took {time.time() - start_s:.0f} s", flush=True)
    return failures


def head_commit(parser: argparse.ArgumentParser) -> str:
    if not (ROOT / ".git").exists():
        parser.error("this is no git checkout, so --commit is needed")
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    return subprocess.check_output(describe, cwd=ROOT, text=True).strip()


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", type=Path, help="a folder with the config.json of an unquantised model")
    add("--out", type=Path, default=Path("decode.json"), help="is added to, if it exists")
    add("--engines", nargs="+", choices=ENGINES, help="grouped is --moe-kernel grouped")
    add("--formats", nargs="+", choices=[*TARGETS, "mxfp8", "mxfp4"], default=[*TARGETS])
    add("--prefill-activations", choices=["auto", "bf16"], default="auto", help="ours, in fp8")
    add("--rows", nargs="+", default=["*"], help="'decode-*', prefill-512+32k, 'start-*' and so on")
    add("--profile", nargs="*", metavar="ROW", help="time each kernel of these rows, or of all")
    add("--vllm-path", type=Path, help="a folder of packages, for vLLM's process alone")
    add("--commit", help="by default, git's HEAD")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args(words)
    has_vllm = PathFinder.find_spec("vllm", [str(args.vllm_path)] if args.vllm_path else None)
    if not has_vllm and (args.vllm_path or "vllm" in (args.engines or ())):
        parser.error("vLLM is not importable")
    if not has_vllm and not args.engines:
        print("vLLM is not importable, so it is left out.")
    args.engines = args.engines or [name for name in ENGINES if has_vllm or name != "vllm"]
    args.commit = args.commit or head_commit(parser)
    if others := {each["model"] for each in results.load(args.out)} - {args.model.resolve().name}:
        parser.error(f"{args.out} holds figures of {others.pop()}: choose another --out")
    return args


def main() -> None:
    args = parse_arguments()
    try:
        jobs = list(plan(args))
    except ValueError as error:
        sys.exit(f"--rows: {error}.")
    if not jobs:
        sys.exit("These engines, formats and rows leave nothing to measure.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    failures = run(jobs, args.vllm_path)
    if records := results.load(args.out):
        print(markdown(records))
    if failures:
        sys.exit(f"These did not finish: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
