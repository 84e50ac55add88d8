"""Copies between host and device that wait for nothing.

Torch's pinned allocator reuses a buffer only after the copy that used it has finished.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def staged(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a host tensor that `device` can copy from asynchronously."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


def upload_bytes(data: bytearray, device: torch.device) -> Tensor:
    host = torch.frombuffer(data, dtype=torch.uint8)
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. Read it only after an event that was recorded later."""
    return tensor.to("cpu", non_blocking=True)
