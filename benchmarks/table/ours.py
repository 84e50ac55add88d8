"""The process that measures our engine, in one format."""

import json
import statistics
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.table import floor, profiling
from benchmarks.table.method import SHORT, Method, Reply
from benchmarks.table.results import MEMORY_FRACTION, Job, Record
from benchmarks.table.rows import Row
from support.fp8 import SETTINGS
from warpdecode.engine.engine import Engine
from warpdecode.engine.startup.build import start_engine
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import Routing
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling

_COUNTED_STEPS, _PROFILED_STEPS = 4, 10


def submit(engine: Engine, prompts: list[list[int]], length: int) -> None:
    for index, prompt in enumerate(prompts):
        engine.add(Request(str(index), prompt, length, Sampling(temperature=0)))


def generate(engine: Engine, prompts: list[list[int]], length: int) -> list[Reply]:
    submit(engine, prompts, length)
    tokens: list[list[int]] = [[] for _ in prompts]
    num_cached = [0] * len(prompts)
    while engine.has_work:
        for delta in engine.step():
            tokens[int(delta.id)] += delta.token_ids
            num_cached[int(delta.id)] += delta.num_cached_tokens
    return list(map(Reply, tokens, num_cached))


def start_decoding(engine: Engine, prompts: list[list[int]], num_steps: int) -> None:
    """Return with the whole batch decoding, and at least `num_steps` from its end."""
    submit(engine, prompts, SHORT + num_steps)
    while len(engine.step()) < len(prompts) and engine.has_work:
        pass


def stop(engine: Engine, batch: int) -> None:
    for index in range(batch):
        engine.abort(str(index))
    while engine.has_work:
        engine.step()


class RoutingCounter:
    """Wraps the kernels, to count the distinct experts that are active in each layer."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self.counts: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def route(self, *args: Any) -> Routing:
        routing = self._kernels.route(*args[:4], None)  # Without `upcoming`, it writes the ids.
        self.counts.append(len(routing.ids[:, : args[2].top_k].unique()))  # Less a shared one.
        return routing


def distinct_experts(
    engine: Engine, prompts: list[list[int]], position: int, tokens_per_step: int = 1
) -> float:
    """The mean over the layers of a few eager steps, `position` tokens into the replies."""
    runner = engine.runner
    model, graphs, counter = runner.model, runner.graphs, RoutingCounter(runner.model.kernels)
    start_decoding(engine, prompts, (position + _COUNTED_STEPS) * tokens_per_step)
    for _ in range(position):
        engine.step()
    runner.model, runner.graphs = replace(model, kernels=counter), None
    for _ in range(_COUNTED_STEPS):
        engine.step()
    runner.model, runner.graphs = model, graphs
    stop(engine, len(prompts))
    return statistics.fmean(counter.counts)


def traffic(engine: Engine, method: Method, row: Row, timed: Record, rate: float) -> Record:
    model, position = engine.runner.model, SHORT + timed["num_steps"] // 2
    active = distinct_experts(engine, method.cache(row), position)
    uniform = floor.uniform_experts(model, row.batch)
    sizes = row.batch, row.num_cached + position
    return {
        "experts": active,
        "uniform_experts": uniform,
        "floor_ms": floor.step_bytes(model, uniform, *sizes) / rate * 1e3,
        "tb_per_s": floor.step_bytes(model, active, *sizes) / timed["ms"] / 1e9,
        "read_tb_per_s": rate / 1e12,
    }


def profile(engine: Engine, method: Method, row: Row, device: str) -> profiling.Profile:
    prompts = method.extend(row, method.cache(row))
    if not row.is_decode:
        return profiling.profile(partial(generate, engine, prompts, 1), 1, device)
    start_decoding(engine, prompts, _PROFILED_STEPS)
    kernels = profiling.profile(engine.step, _PROFILED_STEPS, device)
    stop(engine, row.batch)
    return kernels


def memory_fraction(format: str) -> float:
    """Only BF16 needs more than the default, which also decides where Qwen4's table goes."""
    return MEMORY_FRACTION if format == "bf16" else EngineOptions.gpu_memory_utilization


def run(job: Job) -> bool:
    rate = floor.read_rate(job.device)
    torch.cuda.empty_cache()
    options = EngineOptions(
        Path(job.model),
        # FP8 declares its activations, as Qwen's checkpoints do, and as the config for vLLM does.
        hf_overrides={"quantization_config": SETTINGS} if job.format == "fp8" else {},
        device=job.device,
        load_format="dummy",
        moe_kernel="grouped" if job.engine == "grouped" else "warp",
        quantization=None if job.format in ("bf16", "fp8") else job.format,
        prefill_activations=job.prefill_activations,
        gpu_memory_utilization=memory_fraction(job.format),
        host_cache_gib=0,  # Or a row could be timed while an earlier one is copied out.
        max_draft_tokens=0,
    )
    engine = start_engine(options)
    card, records = engine.info.device, {}
    print(f"{engine.info.kernel_path}, {engine.info.kv_capacity_tokens} tokens of KV", flush=True)
    has_states = engine.runner.model.config.deltanet is not None
    method = Method(partial(generate, engine), engine.info.vocab_size, has_states)
    for row, figures in method.measure([*map(Row.parse, job.rows)]):
        if row.is_decode and job.engine == "warpdecode":
            figures |= traffic(engine, method, row, figures, rate)
        job.save(row.name, card, figures)
        records[row] = figures
    for row, figures in records.items():  # Last, since launches stay slower after a profile.
        if row.name in job.profiled:
            kernels = profile(engine, method, row, job.device)
            job.save(row.name, card, figures | {"profile": kernels})
            print(profiling.describe(kernels), flush=True)
    return not method.has_failed


if __name__ == "__main__":
    sys.exit(0 if run(Job(**json.loads(sys.argv[1]))) else 1)
