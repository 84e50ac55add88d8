"""Estimates the time of a decode step from the model's shape, for choosing how much to draft.

It is a formula and not a clock, so that the same requests always make the same steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

from warpdecode.model.transformer import Transformer


class Speeds(NamedTuple):
    """Only their ratios matter, and those differ little between cards."""

    bytes_per_s: float
    flops_per_s: float
    layer_s: float  # What a layer takes besides its bytes and its arithmetic.
    idle_s: float  # How long the device idles when a step is planned only after the last has ended.


# An H100, and one core of a server's CPU.
SPEEDS = {"cuda": Speeds(3.2e12, 6e14, 12e-6, 300e-6), "cpu": Speeds(1e10, 5e10, 1e-3, 0.0)}


@dataclass(frozen=True, slots=True)
class StepCosts:
    """Attention is left out. Its reads are the same with drafts, so it only makes them cheaper."""

    dense_s: float  # Paid once a step.
    experts_s: float  # For reading every expert.
    expert_share: float  # Of those, what one row wakes.
    row_s: float
    idle_s: float

    @classmethod
    def of(cls, model: Transformer, speeds: Speeds) -> "StepCosts":
        dense, experts = model.weights.matrices()
        dense_bytes, expert_bytes = sum(w.nbytes for w in dense), sum(w.nbytes for w in experts)
        dense_size, expert_size = (
            sum(weight.shape[0] * weight.shape[1] for weight in weights)
            for weights in (dense, experts)
        )
        share = model.config.top_k / model.config.num_experts
        return cls(
            dense_s=dense_bytes / speeds.bytes_per_s + model.config.num_layers * speeds.layer_s,
            experts_s=expert_bytes / speeds.bytes_per_s,
            expert_share=share,
            row_s=2 * (dense_size + share * expert_size) / speeds.flops_per_s,
            idle_s=speeds.idle_s,
        )

    def seconds(self, num_rows: int) -> float:
        """Under uniform routing, which wakes the most experts."""
        woken = 1 - (1 - self.expert_share) ** num_rows
        return self.dense_s + woken * self.experts_s + num_rows * self.row_s
