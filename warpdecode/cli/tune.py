"""`warpdecode tune`: times other tiles on the GPU in hand, and keeps those that win."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from triton.errors import TritonError

from warpdecode.check.compare import compare, compare_quantized
from warpdecode.check.models import NUM_TIMED_LAYERS, forward_inputs, random_layers
from warpdecode.check.steps import Step, Steps
from warpdecode.engine.startup.activations import choose_activations
from warpdecode.engine.startup.device import choose_device, choose_kernels, graph_microseconds
from warpdecode.kernels import Kernels
from warpdecode.kernels.runtime.tiles import Form, Tile, tile_name
from warpdecode.kernels.runtime.tuned import save_tuned, tuned_path
from warpdecode.kernels.triton_ops import TritonKernels
from warpdecode.model.config import load_config, require_divisible
from warpdecode.model.load import target_format
from warpdecode.model.transformer import Transformer
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError

Tiles = Mapping[str, Tile]

_CONTEXT = 2048
_GAIN = 0.995  # A smaller one is noise.
# The sizes that a kernel can take other values of: by its rule, or for a projection by its form.
_SIZES = {
    "per_token": ("rows", "warps", "ahead"),
    "mma": ("depth", "warps", "ahead"),
    **dict.fromkeys(["tiled", "tma"], ("rows", "tokens", "depth", "splits", "warps", "stages")),
    "token_attention": ("depth", "splits", "warps"),
    "rows_attention": ("depth", "warps", "stages"),
    **dict.fromkeys(["mix_down", "mix_up"], ("rows", "warps")),
    "chosen_attention": ("depth", "splits", "warps", "stages"),
    "deltanet_step": ("warps",),
    "deltanet_scan": ("rows", "warps", "stages"),
    "per_token_gate_up": ("rows", "depth", "warps"),
    "per_token_down": ("rows", "warps"),
    **dict.fromkeys(["mma_gate_up", "mma_down"], ("depth", "warps")),
    **dict.fromkeys(["tiled_gate_up", "tiled_down"], ("rows", "depth", "warps", "stages")),
    **dict.fromkeys(["grouped_gate_up", "grouped_down"], ("rows", "tokens", "warps", "stages")),
    "scaled": ("rows", "tokens", "warps", "stages"),
}


def neighbours(name: str, tile: Tile) -> Iterator[Tile]:
    """The tiles that differ in one size. Those that a kernel cannot take do not compile."""
    rule, *args = name.split()
    if rule == "warp_form" and (count := int(args[0])) <= 128 and int(args[1]) % 8 == 0:
        forms: dict[Form, bool] = {"per_token": count < 32, "mma": True, "tiled": count >= 8}
        yield from (replace(tile, form=f) for f, fits in forms.items() if fits and f != tile.form)
    if rule == "lone_top_k":
        yield replace(tile, form="tiled" if tile.form == "per_token" else "per_token")
    sizes = _SIZES.get(tile.form if rule == "projection" or tile.form == "scaled" else rule, ())
    if tile.form == "mma" and (rule == "token_attention" or tile.tail):  # It needs its four warps.
        sizes = ("splits",) if rule == "token_attention" else ("depth",)
    for size in sizes:
        now = getattr(tile, size)
        values = (now - 1, now + 1) if size == "stages" else (now // 2, 2 * now or 2)
        low = {"ahead": 0, "depth": 16, "tokens": 16, "stages": 2}.get(size, 1)
        low = 8 if (rule, size) == ("token_attention", "splits") else low
        high = {"warps": 16, "tokens": 256}.get(size, 4096)
        if (rule, size) == ("deltanet_scan", "rows"):
            low, high = 16, int(args[1])  # Columns of a head.
        for value in values:
            if value != now and low <= value <= high:
                yield replace(tile, **{size: value})  # type: ignore[arg-type]


def step_of(num_rows: int, context: int) -> Step:
    """After `context` tokens, a row for each sequence, or if there are many, one's prefill."""
    return Step((context,) * num_rows) if num_rows < 256 else Step.prompt(num_rows, context)


def forward_with(model: Transformer, step: Step) -> Callable[[Kernels], object]:
    inputs = forward_inputs(model, step)
    return lambda kernels: replace(model, kernels=kernels).forward(*inputs)


class _Timer:
    """Runs one step of the layers with any tiles."""

    def __init__(self, kernels: TritonKernels, model: Transformer, step: Step) -> None:
        self._kernels, self._step = kernels, forward_with(model, step)
        self._repeats = max(4 // step.num_rows, 1)

    def used(self, tuned: Tiles) -> Tiles:
        self._step(kernels := self._kernels.with_tiles(tuned))
        return {tile_name(*key): tile for key, tile in kernels.launch.chosen.items()}

    def prepare(self, candidates: list[Tiles]) -> None:
        with self._kernels.compiling() as compilers:
            for tuned in candidates:
                self._step(compilers.with_tiles(tuned))

    def measure(self, tuned: Tiles) -> float:
        try:
            run = partial(self._step, self._kernels.with_tiles(tuned))
            return graph_microseconds(run, self._repeats) / NUM_TIMED_LAYERS
        except TritonError:  # The kernel or the card cannot take that tile.
            return float("inf")


def improve(tuned: Tiles, timer: _Timer, settled: set[str]) -> Tiles:
    """Move each tile that a step uses to its best neighbour, until none is better.

    Tiles that steps share are `settled` by the first of them.
    """
    while unsettled := {n: tile for n, tile in timer.used(tuned).items() if n not in settled}:
        timer.prepare(
            [{**tuned, name: t} for name, now in unsettled.items() for t in neighbours(name, now)]
        )
        for name, now in unsettled.items():
            candidates = [{**tuned, name: tile} for tile in neighbours(name, now)]
            best = min(candidates, key=timer.measure, default=None)
            # It is measured again, or luck would win.
            if best and timer.measure(best) < _GAIN * timer.measure(tuned):
                tuned = best
            else:
                settled.add(name)
    return tuned


def run_tune(options: EngineOptions, row_counts: list[int]) -> None:
    config = load_config(options.model, options.hf_overrides)
    require_divisible(config, options.tensor_parallel_size)
    device = choose_device("cuda")
    kernels = choose_kernels(config, device, replace(options, max_model_len=1))  # It serves none.
    assert isinstance(kernels, TritonKernels)
    card, format = kernels.launch.card.name, target_format(config, options.quantization)
    try:
        model = random_layers(config, format, kernels, device, options.tensor_parallel_size)
    except torch.OutOfMemoryError:
        raise StartupError(f"The {card} has no room for the layers to time.") from None
    model = replace(model, fp8_cache=options.kv_cache_dtype == "fp8")
    steps = [step_of(count, _CONTEXT) for count in row_counts]
    if options.prefill_activations == "auto":
        model = choose_activations(model, steps, lambda _, finding: print(finding))
    tuned, settled = kernels.launch.tuned, set[str]()
    print(f"{card}, µs a layer:")
    for step in steps:
        timer = _Timer(kernels, model, step)
        with kernels.explaining_errors():
            timer.prepare([tuned])
            better = improve(tuned, timer, settled)
            before, after = timer.measure({}), timer.measure(better)
            _verify(replace(model, kernels=kernels.with_tiles(better)), step)
        print(f"{step!s:>26}: {before:8.1f} by rule, {after:8.1f} tuned", flush=True)
        save_tuned(path := tuned_path(card), dict(tuned := better))
    print(f"Saved {len(tuned)} tiles in {path}, where `serve` will find them.")


def _verify(model: Transformer, step: Step) -> None:
    """No tile is kept until its kernel has matched the twin, on this rank's shapes."""
    results = [*compare(model, Steps.alike(step)), *compare_quantized(model, [step])]
    if failed := [result.op for result in results if not result.passed]:
        raise StartupError(
            f"With the fastest tiles at {step}, {' and '.join(failed)} did not match the twin, so "
            "they were not saved. Run `warpdecode check`."
        )
