"""Finds NaN and infinity in a weight's tensors, without making a copy of them."""

import torch
from torch import Tensor

from warpdecode.weights.weight import E4M3

E8M0_NAN = 255


def is_finite(tensor: Tensor) -> bool:
    """Plain bytes are taken for E8M0 scales. FP4 values need no test, as every code is a number."""
    if tensor.dtype == E4M3:  # Its NaNs are the largest signed byte and the largest unsigned one.
        return bool(tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255)
    if tensor.itemsize == 1:
        return bool(tensor.view(torch.uint8).max() < E8M0_NAN)
    return bool(torch.stack(tensor.aminmax()).isfinite().all())
