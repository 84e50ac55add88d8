"""Times one expert layer in each format, and the dense and prefill GEMMs beside cuBLAS's.

python -m benchmarks.kernels [--shape 235B] [--formats bf16 fp8] [--skew 1] [--moe-kernel grouped]
python -m benchmarks.kernels --routing ibm-granite/granite-3.1-1b-a400m-instruct --formats bf16 fp8

With --routing, both expert kernels are timed at that checkpoint's shape, as it routes code.
Calls take turns over enough copies of the weights that each is read from memory, not from L2.
"""

import argparse
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import routing
from benchmarks.table.floor import read_rate, size_of
from warpdecode.check.models import SHAPES
from warpdecode.check.steps import Step
from warpdecode.cli.hub import find_model
from warpdecode.engine.startup.device import (
    choose_device,
    describe,
    gpu_kernels,
    graph_microseconds,
)
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import Experts, Routing
from warpdecode.model.config import ModelConfig, load_config
from warpdecode.options import MoeKernel
from warpdecode.weights.formats import FORMATS, PLAIN, Format, Weight
from warpdecode.weights.quantize import fill_random

DECODE_ROWS, PREFILL_ROWS = (1, 4, 8, 32, 64, 128), (1024, 8192)
ROUTED_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
_COLD_BYTES = 256 << 20  # Read between two uses of the same weights.


def random_weight(format: Format, num_rows: int, width: int) -> Weight:
    weight = Weight.empty(format, num_rows, width, torch.bfloat16, torch.device("cuda"))
    fill_random(weight, 0.02)
    return weight


def copies_of(weight: Weight, count: int) -> list[Weight]:
    parts = {
        n: t for n in ("data", "scales", "row_scales") if (t := getattr(weight, n)) is not None
    }
    return [replace(weight, **{n: t.clone() for n, t in parts.items()}) for _ in range(count)]


def in_turn(call: Callable[[Any], object], arguments: list[Any]) -> float:
    return graph_microseconds(lambda: [call(each) for each in arguments]) / len(arguments)


def choices(shape: ModelConfig, num_rows: int, skew: float) -> Tensor:
    """Each row's distinct experts. The nth most popular is chosen in proportion to n ** -skew."""
    ranks = torch.randperm(shape.num_experts) + 1.0
    return torch.multinomial((ranks**-skew).expand(num_rows, -1), shape.top_k)


def routings(shape: ModelConfig, num_rows: int, expert_bytes: float, skew: float) -> list[Routing]:
    """A few tokens' choices take each expert in turn, so that none is met again soon."""
    E, K = shape.num_experts, shape.top_k
    hidden = torch.randn(num_rows, shape.hidden_size, device="cuda").bfloat16()
    gates = torch.full((num_rows, K), 1 / K, device="cuda")
    ids = choices(shape, num_rows, skew).cuda()
    if len(active := ids.unique()) * expert_bytes >= _COLD_BYTES:
        return [Routing(hidden, ids.int(), gates)] * 2
    dense = torch.searchsorted(active, ids.contiguous())
    turns = range(0, max(E - len(active), 0) + 1, len(active))
    return [Routing(hidden, (dense + first).int(), gates) for first in turns]


def time_experts(
    kernels: Kernels, shape: ModelConfig, format: Format, rate: float, skew: float
) -> list[str]:
    E, H, I = shape.num_experts, shape.hidden_size, shape.expert_width
    gate_up, down = random_weight(format, E * 2 * I, H), random_weight(format, E * H, I)
    count = math.ceil(2 * _COLD_BYTES / size_of(gate_up, down))
    layers = list(map(Experts, copies_of(gate_up, count), copies_of(down, count)))
    expert_bytes = size_of(gate_up, down) / E

    def cell(num_rows: int) -> str:
        x = torch.zeros(num_rows, H, device="cuda")
        step = Step((0,) * num_rows) if num_rows in DECODE_ROWS else Step.prompt(num_rows)
        batch = step.blank_batch(x.device)
        turns = [*product(routings(shape, num_rows, expert_bytes, skew), layers)]
        time = in_turn(lambda turn: kernels.experts_add(x, *turn, batch, 1.0), turns)
        floor = len(turns[0][0].ids.unique()) * expert_bytes / rate * 1e6
        return f"{time:.0f}" if batch.prefills else f"{time:.1f} ({floor:.1f})"

    return [cell(num_rows) for num_rows in DECODE_ROWS + PREFILL_ROWS]


def time_grouped_gemms(shape: ModelConfig, num_rows: int, skew: float) -> float:
    """PyTorch's two grouped GEMMs alone, on tokens that are already sorted."""
    E, H, I = shape.num_experts, shape.hidden_size, shape.expert_width
    gate_up, down = (
        random_weight(PLAIN, E * n, k).data.view(E, n, k) for n, k in ((2 * I, H), (H, I))
    )
    hidden, act = (gate_up.new_empty(num_rows * shape.top_k, n).normal_() for n in (H, I))
    ends = choices(shape, num_rows, skew).flatten().bincount(minlength=E).cumsum(0).int().cuda()
    pairs = [(hidden, gate_up.mT), (act, down.mT)]
    return 2 * in_turn(lambda pair: F.grouped_mm(*pair, offs=ends), pairs)


def time_dense(shape: ModelConfig, format: Format, project: Callable[..., object]) -> list[str]:
    """The attention's output projection, added to the residual stream."""
    weight = random_weight(format, shape.hidden_size, shape.num_heads * shape.head_dim)
    weights = copies_of(weight, math.ceil(_COLD_BYTES / size_of(weight)))

    def cell(num_rows: int) -> str:
        x = torch.zeros(num_rows, weight.shape[0], device="cuda")
        hidden = torch.randn(num_rows, weight.shape[1], device="cuda").bfloat16()
        return f"{in_turn(partial(project, x, hidden), weights):.1f}"

    return [cell(num_rows) for num_rows in DECODE_ROWS + PREFILL_ROWS]


def cublas(x: Tensor, hidden: Tensor, weight: Weight) -> None:
    torch.addmm(x, hidden, weight.data.T, out_dtype=x.dtype, out=x)


def show(label: str, cells: list[Any]) -> None:
    print(f"| {label} | {' | '.join(map(str, cells))} |", flush=True)


def time_routed(
    shape: ModelConfig, format: Format, steps: list[Tensor], rate: float, device: torch.device
) -> list[str]:
    """A cell for each of `steps`, which are [steps, layers, rows, K]. Layers share no weights."""
    E, H, I = shape.num_experts, shape.hidden_size, shape.expert_width
    gate_up, down = random_weight(format, E * 2 * I, H), random_weight(format, E * H, I)
    layers = [*map(Experts, *(copies_of(weight, shape.num_layers) for weight in (gate_up, down)))]
    both = [gpu_kernels(device, name) for name in get_args(MoeKernel)]

    def calls(kernels: Kernels, ids: Tensor) -> list[Callable[[], None]]:
        batch = Step((0,) * ids.shape[2]).blank_batch(device)
        x = torch.zeros(ids.shape[2], H, device=device)
        hidden = torch.randn_like(x).bfloat16()
        gates = torch.full(ids.shape[2:], 1 / shape.top_k, device=device)
        return [
            partial(kernels.experts_add, x, Routing(hidden, own.clone(), gates), layer, batch, 1.0)
            for step in ids.to(device)
            for own, layer in zip(step, layers, strict=True)
        ]

    with both[0].compiling() as compilers:
        for kernels, ids in product(both, steps):
            calls(replace(compilers, moe_kernel=kernels.moe_kernel), ids[:1])[0]()

    def cell(ids: Tensor) -> str:
        times = [f"{in_turn(operator.call, calls(kernels, ids)):.1f}" for kernels in both]
        floor = routing.unevenness(ids, E)[0] * size_of(gate_up, down) / E / rate * 1e6
        return f"{', '.join(times)} ({floor:.1f})"

    return [*map(cell, steps)]


def show_routed(shape: ModelConfig, recorded: Tensor, formats: list[str]) -> None:
    device, rate = choose_device("cuda"), read_rate("cuda")
    # Small steps differ the most from each other, so more of them are timed.
    real = [routing.decode_steps(recorded, rows, max(4, 48 // rows)) for rows in ROUTED_ROWS]
    uniform = [choices(shape, ids[..., 0].numel(), 0).view_as(ids) for ids in real]
    print(f"{describe(device)}, {rate / 1e12:.2f} TB/s, {shape.num_experts} experts.")
    print("µs with warp decode, then grouped (the memory floor):")
    show("Rows", [*ROUTED_ROWS])
    for label, steps in (("real", real), ("uniform", uniform)):
        figures = [routing.unevenness(ids, shape.num_experts) for ids in steps]
        show(f"Active experts, {label}", [f"{active:.1f}" for active, _ in figures])
        show(f"Rows that take the busiest, {label}", [f"{busiest:.0%}" for _, busiest in figures])
    for name in formats:
        show(f"Experts, `{name}`", time_routed(shape, FORMATS[name], real, rate, device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=["granite", "30B", "235B", "480B"], default="30B")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=[*FORMATS])
    parser.add_argument("--skew", type=float, default=0, help="0 routes uniformly, 1 by Zipf's law")
    parser.add_argument("--moe-kernel", choices=get_args(MoeKernel), default="warp")
    parser.add_argument("--routing", metavar="MODEL", help="a small checkpoint's name or folder")
    args = parser.parse_args()
    if args.routing:
        folder, fetch = find_model(args.routing, None)
        if fetch:
            fetch()
        tokens = routing.excerpts(folder, max(ROUTED_ROWS))
        recorded = routing.record(folder, tokens, choose_device("cuda"))
        show_routed(load_config(folder), recorded, args.formats)
        return
    model, shape = next(item for item in SHAPES.items() if args.shape in item[0])
    device = choose_device("cuda")
    kernels, rate = gpu_kernels(device, args.moe_kernel), read_rate("cuda")
    torch.manual_seed(0)
    print(f"{describe(device)}, {rate / 1e12:.2f} TB/s, {model}.")
    print(f"{kernels.name}, skew {args.skew:g}. µs (the memory floor):")
    show("Rows", [*DECODE_ROWS, *PREFILL_ROWS])
    for name in args.formats:
        show(f"Experts, `{name}`", time_experts(kernels, shape, FORMATS[name], rate, args.skew))
    grouped = [f"{time_grouped_gemms(shape, rows, args.skew):.0f}" for rows in PREFILL_ROWS]
    show("PyTorch's grouped GEMMs alone", [""] * len(DECODE_ROWS) + grouped)
    for name in args.formats:
        ours = partial(kernels.project_add, scale=1.0, upcoming=None)
        show(f"Output projection, `{name}`", time_dense(shape, FORMATS[name], ours))
    show("Output projection, cuBLAS", time_dense(shape, PLAIN, cublas))


if __name__ == "__main__":
    main()
