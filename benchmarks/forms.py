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

from warpdecode.cli.timing import Trial, graph_microseconds
from warpdecode.engine.startup.device import describe, gpu_kernels
from warpdecode.kernels.attention import cudnn as long_attention
from warpdecode.kernels.attention import paged as attention
from warpdecode.kernels.moe import grouped_tma as moe_bulk
from warpdecode.kernels.runtime import tiles
from warpdecode.kernels.runtime.precompile import compiling
from warpdecode.kernels.runtime.tiles import Tile
from warpdecode.kernels.warp_decode import tiles as expert_tiles
from warpdecode.model.config import load_config
from warpdecode.weights.formats import FORMATS

Swap = Callable[[], AbstractContextManager[Any]]
_PREFILL_FROM = 256
_projection = tiles.projection


class Case(NamedTuple):
    form: str
    neighbour: str
    swap: Swap  # Makes the neighbour run in the form's place.
    steps: dict[str, tuple[int, ...]]  # For each format, the rows of steps that use the form.
    context: int = 1024


def experts_as(form: tiles.Form) -> Swap:
    return partial(patch.object, expert_tiles, "warp_form", lambda *_: Tile(form=form))


def projections_as(old: tiles.Form, num_tokens: int | None) -> Swap:
    """Those in the `old` form get the rule's tile for `num_tokens`, or else plain tiles."""

    def projection(count: int, rows: int, width: int, format: Any, *card: int) -> Tile:
        if (tile := _projection(count, rows, width, format, *card)).form != old:
            return tile
        if num_tokens:
            return _projection(num_tokens, rows, width, format, *card)
        return tiles._matmul(max(count, 16), rows, width, format, card[1])

    return partial(patch.object, tiles, "projection", projection)


def never(module: Any) -> Swap:
    return partial(patch.object, module, "suits", lambda *_: False)


ROWS_ATTENTION = partial(patch.object, attention, "_attend_tokens", attention._attend_rows)
CASES = [
    Case("experts per token", "fragments", experts_as("fragments"), {"bf16": (1,), "fp8": (1,)}),
    Case("experts in fragments", "tiles", experts_as("tiles"), {"bf16": (16,), "fp8": (16, 32)}),
    Case("experts in fragments", "per token", experts_as("rows"), {"bf16": (16,), "fp8": (16, 32)}),
    Case("experts in tiles", "fragments", experts_as("fragments"), {"nvfp4": (32, 128)}),
    Case("experts with TMA", "plain loads", never(moe_bulk), {"bf16": (8192,), "fp8": (8192,)}),
    Case("projections by rows", "fragments", projections_as("rows", 16), {"fp8": (1,)}),
    Case("projections in fragments", "rows", projections_as("fragments", 1), {"nvfp4": (8,)}),
    Case("projections in fragments", "tiles", projections_as("fragments", None), {"nvfp4": (8,)}),
    Case("projections in tiles", "fragments", projections_as("tiles", 16), {"fp8": (64,)}),
    Case("projections with TMA", "plain loads", projections_as("bulk", None), {"fp8": (8192,)}),
    Case("projections by cuBLAS", "tiles", projections_as("cublas", None), {"bf16": (8192,)}),
    Case("attention per token", "by rows", ROWS_ATTENTION, {"fp8": (1,)}),
    Case("attention by cuDNN", "by rows", never(long_attention), {"bf16": (8192,)}, 8192),
]


def time_format(model: Path, format: str, device: torch.device) -> None:
    kernels = gpu_kernels(device).with_tiles({})
    trial = Trial(load_config(model), FORMATS[format], kernels, device)
    runs = [
        (case, rows, trial.step(rows, case.context, rows >= _PREFILL_FROM))
        for case in CASES
        for rows in case.steps.get(format, ())
    ]
    with compiling(kernels) as compilers:
        for case, _, step in runs:
            for swap in (nullcontext, case.swap):
                with swap():
                    step(compilers.with_tiles({}))
    for case, rows, step in runs:
        times = []
        for swap in (nullcontext, case.swap):
            with swap():  # A copy of the kernels has chosen no tiles yet.
                run = partial(step, kernels.with_tiles({}))
                times.append(graph_microseconds(run, max(8 // rows, 1), 15) / trial.num_layers)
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
