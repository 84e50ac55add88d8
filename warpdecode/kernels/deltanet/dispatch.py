"""Divides a step's rows between the DeltaNet kernels."""

from torch import Tensor

from warpdecode.kernels.ops import Batch, DeltaRule, State
from warpdecode.kernels.runtime.launch import Launcher


def deltanet(
    launch: Launcher, qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: State, batch: Batch
) -> Tensor:
    raise NotImplementedError
