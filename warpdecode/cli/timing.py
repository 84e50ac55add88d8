"""A few random layers of a model, on which kernels are timed in their real order."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from warpdecode.check.models import forward_inputs
from warpdecode.check.steps import Step
from warpdecode.kernels import Kernels
from warpdecode.model import load
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import LoneRank
from warpdecode.model.rotary import rotary_table
from warpdecode.model.streams import model_class
from warpdecode.model.transformer import Transformer
from warpdecode.weights.formats import Format

NUM_LAYERS = 4  # Enough that a layer's weights have left L2 before its next turn.


def random_layers(
    config: ModelConfig, format: Format, kernels: Kernels, device: torch.device, num_ranks: int = 1
) -> Transformer:
    config, rank = replace(config, num_layers=NUM_LAYERS), LoneRank(0, num_ranks)
    if config.deltanet:  # Three to one, as in the whole model.
        config = replace(config, deltanet=replace(config.deltanet, layers=frozenset(range(3))))
    if config.streams:
        config = replace(config, streams=replace(config.streams, ngram_layer=None))
    weights = load.Loader(config, torch.bfloat16, format, rank).dummy_weights(device)
    for layer in weights.layers:  # With equal gains, comparing with the twin would miss a mix-up.
        layer.mixer.norm.gain.add_(torch.randn_like(layer.mixer.norm.gain), alpha=0.3)
    return model_class(config)(
        config, weights, rotary_table(config, 2**16, device), kernels, rank=rank
    )


def step_of(num_rows: int, context: int) -> Step:
    """After `context` tokens, a row for each sequence, or if there are many, one's prefill."""
    return Step((context,) * num_rows) if num_rows < 256 else Step.prompt(num_rows, context)


def forward_with(model: Transformer, step: Step) -> Callable[[Kernels], Tensor]:
    inputs = forward_inputs(model, step)
    return lambda kernels: replace(model, kernels=kernels).forward(*inputs)
