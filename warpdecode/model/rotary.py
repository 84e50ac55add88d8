"""The table of rotary cosines and sines, with YaRN's stretch where the config asks for it."""

import math

import torch
from torch import Tensor

from warpdecode.model.config import ModelConfig, Yarn


def rotary_table(config: ModelConfig, num_positions: int, device: torch.device) -> Tensor:
    """Return [positions, R] fp32: each position's R / 2 cosines, then its sines."""
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
    frequencies, magnitude = 1 / config.rope_theta**exponents, 1.0
    if yarn := config.yarn:
        frequencies = frequencies.lerp(frequencies / yarn.factor, _ramp(config, yarn))
        magnitude = yarn.attention_factor
    positions = torch.arange(num_positions, dtype=torch.float32, device=device)
    angles = positions.outer(frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(magnitude)


def _ramp(config: ModelConfig, yarn: Yarn) -> Tensor:
    """How far each frequency is slowed: not at all for fast ones, and fully for slow ones."""

    def index_that_turns(times: float) -> float:
        wavelength = yarn.original_length / times
        return config.rotary_dim / 2 * math.log(wavelength / math.tau, config.rope_theta)

    low, high = index_that_turns(yarn.beta_fast), index_that_turns(yarn.beta_slow)
    if yarn.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, config.rotary_dim - 1)
    return ((torch.arange(config.rotary_dim // 2) - low) / (high - low or 1e-3)).clamp(0, 1)
