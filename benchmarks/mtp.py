"""Times the draft head's cycle in the real engine, with random weights.

python -m benchmarks.mtp tests/data/configs/Qwen3.6-35B-A3B

A random head is never right. So for a cycle this script makes the verifier agree with it, as often
as the published head is right on code. Then the head is left as it is, under the engine's own
policy. Compare those steps with the same rows of `benchmarks.decode`, which has no head.

With `--vllm`, it times vLLM's cycle instead. That drafts as many whether or not they pass, so with
its random head the time for a token is the time for a cycle.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

from benchmarks import decode
from benchmarks.table import ours, profiling
from benchmarks.table.method import Method
from benchmarks.table.results import Job
from benchmarks.table.rows import Row
from warpdecode.engine.engine import Engine
from warpdecode.engine.plan import FROM_HEAD, Drafts, Sequence
from warpdecode.engine.speculative.ngram import Drafter
from warpdecode.engine.startup.build import start_engine
from warpdecode.kernels.sampling.reference import SampleRows
from warpdecode.options import EngineOptions

DEPTH, ACCEPTED = 3, (2, 3, 2, 3, 2)
TOKENS_PER_CYCLE = 1 + sum(ACCEPTED) / len(ACCEPTED)


@contextmanager
def forced(engine: Engine) -> Iterator[None]:
    """One sequence drafts DEPTH tokens a cycle, and accepts the next count of ACCEPTED."""
    sample, counts = engine.runner.sampler.sample, cycle(ACCEPTED)

    def agreeing(kernels: Any, logits: Tensor, chunks: Any, rows: SampleRows) -> Tensor:
        if count := rows.max_depth and min(next(counts), rows.max_depth):
            logits.scatter_(1, rows.drafts[1 : count + 1, None].long(), 1e4)
        return sample(kernels, logits, chunks, rows)

    def propose(running: list[Sequence]) -> Drafts:
        return {seq: (FROM_HEAD,) * DEPTH for seq in running if not seq.num_to_prefill}

    with (
        patch.object(engine.runner.sampler, "sample", agreeing),
        patch.object(engine.speculator, "propose", propose),
    ):
        yield


def time_cycle(engine: Engine, prompts: list[list[int]], num_cycles: int) -> float:
    """Return the ms for TOKENS_PER_CYCLE tokens, so the short cycles at snapshots count too."""
    ours.start_decoding(engine, prompts, (DEPTH + 1) * num_cycles)
    engine.step()
    start = time.perf_counter()
    num_tokens = sum(len(delta.token_ids) for _ in range(num_cycles) for delta in engine.step())
    seconds = time.perf_counter() - start
    ours.stop(engine, 1)
    return 1e3 * seconds / num_tokens * TOKENS_PER_CYCLE


def time_vllm(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        fields = str(args.model.resolve()), args.device, "", f"{folder}/cycle.json"
        job = Job("vllm", args.format, ["decode-1x1k"], [], *fields, num_drafts=DEPTH)
        if decode.run([("peer", job)], args.vllm_path):
            sys.exit("vLLM did not finish.")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("model", type=Path, help="a folder with the config.json of a model that has a head")
    add("--format", default="fp8")
    add("--cycles", nargs="*", default=["1k", "100k"], help="their contexts")
    add("--batches", nargs="*", default=[1, 8, 64], help="for the head that is never right")
    add("--num-cycles", type=int, default=150)
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--vllm", action="store_true")
    add("--vllm-path", type=Path, help="a folder of packages, for vLLM's process alone")
    return parser.parse_args()


def time_ours(args: argparse.Namespace) -> None:
    engine = start_engine(
        EngineOptions(
            args.model,
            device=args.device,
            load_format="dummy",
            quantization=None if args.format == "bf16" else args.format,
            gpu_memory_utilization=ours.memory_fraction(args.format),
            host_cache_gib=0,
        )
    )
    if not engine.runner.head:
        sys.exit("This model has no draft head.")
    print(f"{engine.info.device}: {engine.info.kernel_path}", flush=True)
    patch.object(Drafter, "guess", lambda *_: None).start()  # Random replies repeat themselves.
    method = Method(partial(ours.generate, engine), engine.info.vocab_size, has_states=True)
    for row, figures in method.measure([Row.parse(f"decode-{n}x1k") for n in args.batches]):
        print(f"{row.name}, a head that is never right: {figures['ms']:.3f} ms", flush=True)
    stats = engine.scheduler.stats
    print(f"It had {stats.num_accepted_tokens} of {stats.num_draft_tokens} drafts accepted.")
    prompts = {context: method.cache(Row.parse(f"decode-1x{context}")) for context in args.cycles}
    with forced(engine):
        for context, prompt in prompts.items():
            ms = min(time_cycle(engine, prompt, args.num_cycles) for _ in range(3))
            experts = ours.distinct_experts(engine, prompt, 0, tokens_per_step=DEPTH + 1)
            print(f"cycle at {context}: {ms:.3f} ms, {experts:.1f} experts a layer", flush=True)
        for context, prompt in prompts.items():  # Last, since launches stay slower after it.
            ours.start_decoding(engine, prompt, 20 * (DEPTH + 1))
            print(context, profiling.describe(profiling.profile(engine.step, 10, args.device)))
            ours.stop(engine, 1)


if __name__ == "__main__":
    arguments = parse_arguments()
    (time_vllm if arguments.vllm else time_ours)(arguments)
