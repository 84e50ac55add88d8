"""Decides, for each format that declares quantised activations, whether long prefills use them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

from warpdecode.check.compare import compare_quantized
from warpdecode.check.models import dry_run, forward_inputs, shortened
from warpdecode.check.steps import Step
from warpdecode.engine.startup.device import graph_microseconds
from warpdecode.kernels.runtime.card import Card
from warpdecode.model.parallel import LoneRank
from warpdecode.model.transformer import SHORT_PREFILL, Transformer
from warpdecode.weights.formats import Weight

if TYPE_CHECKING:
    from warpdecode.kernels.triton_ops import TritonKernels

logger = logging.getLogger(__name__)


def choose_activations(
    model: Transformer, steps: Sequence[Step], log: Callable[[int, str], None] = logger.log
) -> Transformer:
    """Log each choice, as a warning if the kernels are faulty. Every rank calls this at once."""
    kernels, longest = cast("TritonKernels", model.kernels), max(steps, key=lambda s: s.num_rows)
    matrices = [weight for layer in model.weights.layers for weight in layer.large_matrices]
    declared = model.config.quantization.quantized_inputs
    for name in sorted(declared & {weight.format.name for weight in matrices}):
        tried, level, wins = replace(model, quantized=model.quantized | {name}), logging.INFO, False
        weights = [weight for weight in matrices if weight.format.name == name]
        if not (why := _obstacle(kernels.launch.card, weights, longest)):
            logger.info("Trying quantised activations, which --prefill-activations bf16 skips.")
            try:
                wins, why = _race(kernels, model, tried, steps, longest)
            except Exception as error:  # On a new card, a compiler or a library may raise anything.
                level, why = logging.WARNING, f"the quantised kernels fail ({str(error)[-200:]!r})"
        is_used = model.rank.minimum(int(wins), model.rotary.device)
        why += ", but not on every rank" if wins and not is_used else ""
        model, kind = (tried, "quantised") if is_used else (model, "BF16")
        log(level, f"Long prefills in {name} take {kind} activations: {why}.")
    return model


def _race(
    kernels: "TritonKernels", old: Transformer, new: Transformer, steps: Sequence[Step], timed: Step
) -> tuple[bool, str]:
    """Return whether `new` wins, and why. It may fail on one rank, so no rank waits for another."""
    old, new = (replace(each, rank=LoneRank(old.rank.index, old.rank.size)) for each in (old, new))
    with kernels.compiling() as compilers:
        dry_run(replace(new, kernels=compilers), [step for step in steps if step.prefill], ())
    worst = max(compare_quantized(new, steps), key=lambda result: (not result.passed, result.error))
    if not worst.passed:
        raise ValueError(worst)
    inputs, (old, new) = forward_inputs(new, timed), map(shortened, (old, new))
    totals = (graph_microseconds(partial(each.forward, *inputs), replays=3) for each in (old, new))
    before, after = (total / len(new.weights.layers) for total in totals)
    times = f"at a {timed} take {after:.0f} µs a layer against {before:.0f}"
    wins = after < before or kernels.launch.card.is_hopper  # There only a busy card says otherwise.
    return wins, f"the quantised kernels match ({worst.error:.1e}), and {times}"


def _obstacle(card: Card, weights: list[Weight], longest: Step) -> str:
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
    return ""
