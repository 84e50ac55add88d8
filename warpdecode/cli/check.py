"""`warpdecode check`: runs the kernel comparison on the GPU in hand, and prints its findings."""

import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from warpdecode.engine.startup.device import choose_device, explaining_triton_errors, gpu_kernels
from warpdecode.engine.startup.memory import gib
from warpdecode.kernels.check.compare import SHAPES, STEPS, TOLERANCE, Result, Rig, row_error
from warpdecode.kernels.check.inputs import Shape, Step
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import FORMATS, PLAIN, Format

if TYPE_CHECKING:
    from warpdecode.kernels.triton_ops import TritonKernels

_WORKING_BYTES = 6 << 30  # For the longest prefill's activations, in the kernels and the twins.


def run_check(shape_name: str | None = None, format_name: str | None = None) -> bool:
    """Return whether every kernel matched. What the card cannot run is named and left out."""
    part = rf"(?<!\d){re.escape(shape_name or '')}"  # 35B is no part of 235B.
    shapes = [shape for shape in SHAPES if re.search(part, shape.name, re.IGNORECASE)]
    formats = [format for format in FORMATS.values() if format_name in (None, format.name)]
    if not shapes or not formats:
        known = FORMATS if shapes else [shape.name for shape in SHAPES]
        flag = "--format" if shapes else "--shape"
        raise StartupError(f"{flag} takes one of {', '.join(known)}.")
    device = choose_device("auto")
    if device.type != "cuda":
        raise StartupError("No CUDA GPU was found, so there are no kernels to check.")
    kernels = gpu_kernels(device)
    name = kernels.launch.card.name
    print(f"{name}, torch {torch.__version__}. Worst row errors, limit {TOLERANCE}:")
    with explaining_triton_errors(device):
        verdicts = [
            _report(kernels, shape, format, device) for format in formats for shape in shapes
        ]
    if all(verdict is None for verdict in verdicts):
        raise StartupError("Nothing could be checked on this GPU.")
    return False not in verdicts


def _report(
    kernels: "TritonKernels", shape: Shape, format: Format, device: torch.device
) -> bool | None:
    print(f"{shape.name:<22} {format.name:<12}", end="", flush=True)
    torch.cuda.empty_cache()
    needed = shape.num_bytes(format) + _WORKING_BYTES
    if needed > torch.cuda.mem_get_info(device)[0]:
        print(f"NOT CHECKED: it needs {gib(needed)} of free GPU memory")
        return None
    if format is not PLAIN and not kernels.launch.card.has_fp8:
        print("NOT CHECKED: it needs compute capability 8.9")
        return None
    worst = check_shape(kernels, shape, format, device).values()
    failed = [(step, result) for step, result in worst if not result.passed]
    print("FAILED" if failed else f"ok  {max(result.error for _, result in worst):.1e}")
    for step, result in failed:
        fault = "differs from its twin" if result.repeatable else "changes from run to run"
        print(f"  {result.op} {fault}: {result.error:.1e} at {step}")
    return not failed


def check_shape(
    kernels: "TritonKernels", shape: Shape, format: Format, device: torch.device
) -> dict[str, tuple[Step, Result]]:
    """Run every step, and return each op's worst."""
    torch.manual_seed(0)
    rig = Rig(shape, device, format)
    with kernels.compiling() as compilers:
        for step in STEPS:
            rig.layers(step)(compilers)
    results = [(step, result) for step in STEPS for result in rig.compare(kernels, step)]
    results += [(step, _overlapped(kernels, rig, step)) for step in STEPS]
    worst_last = sorted(results, key=lambda pair: (not pair[1].passed, pair[1].error))
    return {result.op: (step, result) for step, result in worst_last}


def _overlapped(kernels: "TritonKernels", rig: Rig, step: Step) -> Result:
    """Kernels that overlap in a CUDA graph must give the bits of ones that run in turn."""

    def run_alone(*args: Any, **options: Any) -> None:
        kernels.launch.run(*args, **options)
        torch.cuda.synchronize()

    layers = rig.layers(step)
    expected = layers(replace(kernels, launch=replace(kernels.launch, run=run_alone)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = layers(kernels)
    for _ in range(10):
        graph.replay()
        if not torch.equal(actual, expected):
            return Result("layers in a graph", row_error(actual, expected), repeatable=False)
    return Result("layers in a graph", 0.0, repeatable=True)
