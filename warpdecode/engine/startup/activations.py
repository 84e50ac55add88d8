"""Decides, for each format that declares quantised activations, whether long prefills use them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from warpdecode.check.compare import compare_quantized
from warpdecode.check.models import distinct_layers, dry_run
from warpdecode.check.steps import Step
from warpdecode.engine.startup.device import graph_microseconds
from warpdecode.kernels.runtime.card import Card
from warpdecode.model.parallel import ALONE
from warpdecode.model.transformer import SHORT_PREFILL, Transformer
from warpdecode.weights.formats import Weight

logger = logging.getLogger(__name__)


def choose_activations(
    model: Transformer, steps: Sequence[Step], log: Callable[[int, str], None] = logger.log
) -> Transformer:
    """Log each choice, as a warning if the kernels are faulty. Every rank calls this at once."""
    matrices = [weight for layer in model.weights.layers for weight in layer.large_matrices]
    declared = model.config.quantization.quantized_inputs
    for name in sorted(declared & {weight.format.name for weight in matrices}):
        tried = replace(model, quantized=model.quantized | {name})
        weights = [weight for weight in matrices if weight.format.name == name]
        is_right, is_faster, why = _try(model, tried, weights, steps)
        is_used = model.rank.minimum(int(is_faster), model.rotary.device)
        why += ", but not on every rank" if is_faster and not is_used else ""
        model, kind = (tried, "quantised") if is_used else (model, "BF16")
        level = logging.INFO if is_right else logging.WARNING
        log(level, f"Long prefills in {name} take {kind} activations: {why}.")
    return model


def _try(
    model: Transformer, tried: Transformer, weights: list[Weight], steps: Sequence[Step]
) -> tuple[bool, bool, str]:
    """Return whether the kernels are free of faults, whether they win, and the reason."""
    from triton.errors import TritonError

    from warpdecode.kernels.triton_ops import TritonKernels

    kernels, longest = model.kernels, max(steps, key=lambda step: step.num_rows)
    assert isinstance(kernels, TritonKernels)
    if obstacle := _obstacle(kernels.launch.card, weights, longest):
        return True, False, obstacle
    try:
        with kernels.compiling() as compilers:
            dry_run(replace(tried, kernels=compilers, rank=ALONE), steps, ())
        results = list(compare_quantized(tried, steps))
    except TritonError as error:
        return False, False, f"the quantised kernels do not compile ({str(error)[-200:]!r})"
    if failed := [result for result in results if not result.passed]:
        return False, False, str(failed[0])
    before, after = (_microseconds(each, longest) for each in (model, tried))
    worst = max(result.error for result in results)
    times = f"at a {longest} take {after:.0f} µs a layer against {before:.0f}"
    wins = after < before or kernels.launch.card.is_hopper  # There only a busy card says otherwise.
    return True, wins, f"the quantised kernels match ({worst:.1e}), and {times}"


def _obstacle(card: Card, weights: list[Weight], longest: Step) -> str | None:
    if not card.has_tma or (weights[0].format.is_block_scaled and not card.has_tensor_memory):
        return "there are no kernels for them on this GPU"
    if longest.num_rows <= SHORT_PREFILL:
        return f"no step has more than {SHORT_PREFILL} rows"
    for weight in weights:
        format = weight.format
        block = (format.block_rows, format.block_columns) if format.name == "fp8" else ()
        if any(size % 64 for size in (*weight.shape, *block)):
            return f"64 does not divide the sizes of a matrix, {[*weight.shape, *block]}"
        if weight.input_scale is not None and not weight.input_scale > 0:
            return "a matrix has no input_scale"
    return None


def _microseconds(model: Transformer, step: Step) -> float:
    """Of a layer's projections and experts."""
    layers, device = distinct_layers(model.weights), model.rotary.device
    model = replace(model, weights=replace(model.weights, layers=layers), rank=ALONE)
    x = torch.randn(step.num_rows, model.config.hidden_size, device=device)
    mixed = [x.new_empty(len(x), ly.mixer.output.shape[1]).normal_().bfloat16() for ly in layers]
    batch = step.blank_batch(device)

    def run() -> None:
        for index, own in enumerate(mixed):
            model.start_layer(index, x, batch)
            model.finish_layer(index, x.clone(), own, batch)

    return graph_microseconds(run, replays=3) / len(layers)
