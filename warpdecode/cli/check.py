"""`warpdecode check`: runs the kernel comparison on the GPU in hand, and prints its findings."""

import logging
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from warpdecode.check.compare import TOLERANCE, Result, compare, row_error
from warpdecode.check.models import SHAPES, SHARDS, dry_run, forward_inputs, random_model
from warpdecode.check.steps import STEPS, Step, Steps
from warpdecode.engine.startup.activations import choose_activations
from warpdecode.engine.startup.device import choose_device, gpu_kernels
from warpdecode.engine.startup.memory import gib
from warpdecode.model.config import ModelConfig
from warpdecode.model.quantization import StoredQuantization
from warpdecode.model.transformer import Transformer
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import FORMATS, PLAIN, Format

if TYPE_CHECKING:
    from warpdecode.kernels.triton_ops import TritonKernels

_SHAPES = SHAPES | SHARDS
_WORKING_BYTES = 6 << 30  # For the longest prefill's activations, in the kernels and the twins.


def run_check(shape_name: str | None = None, format_name: str | None = None) -> bool:
    """Return whether every kernel matched. What the card cannot run is named and left out."""
    part = rf"(?<!\d){re.escape(shape_name or '')}"  # 35B is no part of 235B.
    shapes = [shape for shape in _SHAPES if re.search(part, shape, re.IGNORECASE)]
    formats = [format for format in FORMATS.values() if format_name in (None, format.name)]
    if not shapes or not formats:
        known = FORMATS if shapes else _SHAPES
        flag = "--format" if shapes else "--shape"
        raise StartupError(f"{flag} takes one of {', '.join(known)}.")
    device = choose_device("auto")
    if device.type != "cuda":
        raise StartupError("No CUDA GPU was found, so there are no kernels to check.")
    kernels = gpu_kernels(device)
    name = kernels.launch.card.name
    print(f"{name}, torch {torch.__version__}. Worst row errors, limit {TOLERANCE}:")
    with kernels.explaining_errors():
        verdicts = [
            _report(kernels, shape, format, device) for format in formats for shape in shapes
        ]
    if all(verdict is None for verdict in verdicts):
        raise StartupError("Nothing could be checked on this GPU.")
    return False not in verdicts


def _report(
    kernels: "TritonKernels", shape: str, format: Format, device: torch.device
) -> bool | None:
    print(f"{shape:<24} {format.name:<12}", end="", flush=True)
    torch.cuda.empty_cache()
    needed = _num_bytes(_SHAPES[shape], format)
    if needed > torch.cuda.mem_get_info(device)[0]:
        print(f"NOT CHECKED: it needs {gib(needed)} of free GPU memory")
        return None
    if format is not PLAIN and not kernels.launch.card.has_fp8:
        print("NOT CHECKED: it needs compute capability 8.9")
        return None
    worst = check_shape(kernels, _SHAPES[shape], format, device)
    failed = [result for result in worst if not result.passed]
    print("FAILED" if failed else f"ok  {max(result.error for result in worst):.1e}")
    for result in failed:
        print(f"  {result}")
    is_right = format is PLAIN or check_activations(kernels, _SHAPES[shape], format, device)
    return is_right and not failed


def check_activations(
    kernels: "TritonKernels", config: ModelConfig, format: Format, device: torch.device
) -> bool:
    """Print what start-up would choose if a checkpoint declared them. Return if all is right."""
    declared = StoredQuantization(quantized_inputs=frozenset({format.name}))
    model = random_model(config, format, kernels, device)
    model = replace(model, config=replace(config, quantization=declared))
    steps, findings = [step for step in STEPS if step.prefill], []
    model = choose_activations(model, steps, lambda *finding: findings.append(finding))
    overlapped = [_overlapped(kernels, model, step) for step in steps if model.quantized]
    findings += [(logging.WARNING, str(result)) for result in overlapped if not result.passed]
    for level, text in findings:
        print(f"  {'FAILED: ' if level > logging.INFO else ''}{text}")
    return all(level == logging.INFO for level, _ in findings)


def _num_bytes(config: ModelConfig, format: Format) -> int:
    """About what checking a shape takes: the experts, and ample room for embedding and head."""
    experts = 3 * config.num_experts * config.expert_width * (format.bits + 1) // 8
    return config.hidden_size * (experts + 14 * config.vocab_size) + _WORKING_BYTES


def check_shape(
    kernels: "TritonKernels", config: ModelConfig, format: Format, device: torch.device
) -> list[Result]:
    """Run every step, and return each op's worst."""
    torch.manual_seed(0)
    model, steps = random_model(config, format, kernels, device), Steps.alike(*STEPS)
    with kernels.compiling() as compilers:
        dry_run(replace(model, kernels=compilers), STEPS, steps.head)
    results = [*compare(model, steps), *(_overlapped(kernels, model, step) for step in STEPS)]
    worst_last = sorted(results, key=lambda result: (not result.passed, result.error))
    return list({result.op: result for result in worst_last}.values())


def _overlapped(kernels: "TritonKernels", model: Transformer, step: Step) -> Result:
    """Kernels that overlap in a CUDA graph must give the bits of ones that run in turn."""

    def run_alone(*args: Any, **options: Any) -> None:
        kernels.launch.run(*args, **options)
        torch.cuda.synchronize()

    in_turn = replace(kernels, launch=replace(kernels.launch, run=run_alone))
    ids, batch, cache = forward_inputs(model, step)
    batch = replace(batch, snapshots=step.snapshots)
    expected = replace(model, kernels=in_turn).forward(ids, batch, cache.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = model.forward(ids, batch, cache.clone())
    for _ in range(10):
        graph.replay()
        if not torch.equal(actual, expected):
            return Result("layers in a graph", step, row_error(actual, expected), repeatable=False)
    return Result("layers in a graph", step, 0.0, repeatable=True)
