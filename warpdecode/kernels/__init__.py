"""The ops that the model calls: in PyTorch (`reference.py`), and in Triton (`triton_ops.py`)."""

from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from warpdecode.kernels.reference import ReferenceKernels
    from warpdecode.kernels.triton_ops import TritonKernels

Kernels: TypeAlias = "ReferenceKernels | TritonKernels"
