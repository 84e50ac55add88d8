"""Times each kernel form against its neighbour, in whole layers on the GPU in hand.

python -m benchmarks.forms tests/data/configs/Qwen3-30B-A3B

A form is worth its code only if replacing it costs 3% somewhere.
"""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from warpdecode.check.models import NUM_TIMED_LAYERS, random_layers
from warpdecode.cli.tune import forward_with, step_of
from warpdecode.engine.startup.device import describe, gpu_kernels, graph_microseconds
from warpdecode.kernels.attention import cudnn, paged
from warpdecode.kernels.gemm.tiles import projection, tiled_projection
from warpdecode.kernels.moe import grouped
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.tiles import Form, Tile
from warpdecode.model.config import load_config
from warpdecode.weights.formats import FORMATS, Format

Swap = Callable[[], AbstractContextManager[Any]]


class Case(NamedTuple):
    form: str
    neighbour: str
    swap: Swap  # Makes the neighbour run in the form's place.
    steps: dict[str, tuple[int, ...]]  # For each format, the rows of steps that use the form.
    context: int = 1024


def experts_as(form: Form) -> Swap:
    rules = dict.fromkeys(["warp_form", "lone_top_k"], lambda *_: Tile(form=form))
    return partial(patch.multiple, "warpdecode.kernels.triton_ops", **rules)


def projections_as(old: Form, num_tokens: int | None) -> Swap:
    """Those in the `old` form get the rule's tile for `num_tokens`, or else the tiled form."""

    def swapped(count: int, rows: int, width: int, format: Format, card: Card) -> Tile:
        if (tile := projection(count, rows, width, format, card)).form != old:
            return tile
        if num_tokens:
            return projection(num_tokens, rows, width, format, card)
        return tiled_projection(max(count, 16), rows, width, format, card)

    return partial(patch, "warpdecode.kernels.gemm.tiles.projection", swapped)


NO_TMA = partial(patch.object, grouped, "suits_tma", lambda *_: False)
NO_CUDNN = partial(patch.object, cudnn, "share", lambda *_: range(0))
ROWS_ATTENTION = partial(patch.object, paged, "_is_by_token", lambda _: False)
CASES = [
    Case("experts per token", "mma", experts_as("mma"), {"bf16": (1,), "fp8": (1,)}),
    Case("experts by mma", "tiled", experts_as("tiled"), {"bf16": (16,), "fp8": (16, 32, 64)}),
    Case("experts by mma", "per token", experts_as("per_token"), {"bf16": (16,), "fp8": (16, 32)}),
    Case("experts tiled", "mma", experts_as("mma"), {"nvfp4": (32, 128)}),
    Case("experts with TMA", "plain loads", NO_TMA, {"bf16": (8192,), "fp8": (8192,)}),
    Case("projections per token", "mma", projections_as("per_token", 16), {"fp8": (1,)}),
    Case("projections by mma", "per token", projections_as("mma", 1), {"nvfp4": (8,)}),
    Case("projections by mma", "tiled", projections_as("mma", None), {"nvfp4": (8,)}),
    Case("projections tiled", "mma", projections_as("tiled", 16), {"fp8": (64,)}),
    Case("projections with TMA", "plain loads", projections_as("tma", None), {"fp8": (8192,)}),
    Case("projections by cuBLAS", "tiled", projections_as("cublas", None), {"bf16": (8192,)}),
    Case("attention per token", "by rows", ROWS_ATTENTION, {"fp8": (1,)}),
    Case("attention by cuDNN", "by rows", NO_CUDNN, {"bf16": (8192,)}, 8192),
]


def time_format(model: Path, format: str, device: torch.device) -> None:
    kernels = gpu_kernels(device).with_tiles({})
    layers = random_layers(load_config(model), FORMATS[format], kernels, device)
    runs = [
        (case, rows, forward_with(layers, step_of(rows, case.context)))
        for case in CASES
        for rows in case.steps.get(format, ())
    ]
    with kernels.compiling() as compilers:
        for case, _, step in runs:
            for swap in (nullcontext, case.swap):
                with swap():
                    step(compilers.with_tiles({}))
    for case, rows, step in runs:
        times = []
        for swap in (nullcontext, case.swap):
            with swap():  # A copy of the kernels has chosen no tiles yet.
                run = partial(step, kernels.with_tiles({}))
                total = graph_microseconds(run, max(8 // rows, 1), 15)
                times.append(total / NUM_TIMED_LAYERS)
        own, other = times
        cells = case.form, case.neighbour, format, rows, f"{own:.1f}", f"{other:.1f}"
        print("|", " | ".join(map(str, cells)), f"| {other / own - 1:+.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    model, device = parser.parse_args().model, torch.device("cuda", 0)
    print(f"{describe(device)}: form, neighbour, format, rows, µs a layer with each, the change")
    for format in ("bf16", "fp8", "nvfp4"):
        time_format(model, format, device)


if __name__ == "__main__":
    main()
