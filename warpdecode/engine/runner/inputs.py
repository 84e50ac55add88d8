"""Lays a step's integers out as columns, and copies between host and device without waiting.

That is safe since torch reuses a pinned buffer only after the copy that used it has finished.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from warpdecode.engine.plan import Chunk

LAST_SAMPLED = -1  # As a row's input: its slot's last token, which the host may not know yet.
SPARE = 1  # An entry of the packed columns that nothing reads, since the first has one value.
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_download_stream = cache(torch.cuda.Stream)


def forward_columns(chunks: list[Chunk], num_padding: int, padding_slot: int) -> list[list[int]]:
    """The count of live rows, then each row's position, slot and input."""
    positions, slots, ids = (list[int]() for _ in range(3))
    for chunk in chunks:
        positions += chunk.positions
        slots += [chunk.slot] * len(chunk.positions)
        ids += [LAST_SAMPLED, *chunk.drafts] if chunk.ids is None else chunk.ids
    # Among drafts, adjacent rows of one slot are one sequence, so their positions must count up.
    has_drafts = any(chunk.drafts for chunk in chunks)
    positions += range(num_padding) if has_drafts else [0] * num_padding
    return [[len(slots)], positions, slots + [padding_slot] * num_padding, ids + [0] * num_padding]


def sample_columns(chunks: list[Chunk]) -> list[list[int]]:
    """The columns of `SampleRows`, and those rows' positions."""
    slots, indices, depths, drafts, positions = columns = [list[int]() for _ in range(5)]
    for chunk in chunks:
        if chunk.samples:
            slots += [chunk.slot] * len(chunk.samples)
            indices += chunk.samples
            depths += range(len(chunk.samples))
            drafts += [0, *chunk.drafts]
            positions += chunk.positions[-len(chunk.samples) :]
    return columns


def max_packed_length(num_rows: int) -> int:
    return _ALIGNMENT + 8 * (num_rows + _ALIGNMENT)


def pack(columns: Iterable[list[int]]) -> list[int]:
    packed: list[int] = []
    for column in columns:
        packed += column
        packed += [0] * (-len(column) % _ALIGNMENT)
    return packed


def unpack(packed: Tensor, lengths: Iterable[int]) -> list[Tensor]:
    """Return views of the leading columns."""
    columns, start = [], 0
    for length in lengths:
        columns.append(packed[start : start + length])
        start += length + -length % _ALIGNMENT
    return columns


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    host = torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


def write(target: Tensor, values: Sequence[Any]) -> None:
    """Upload into the start of a tensor that must stay where it is."""
    host = torch.tensor(values, dtype=target.dtype, pin_memory=target.is_cuda)
    target[: len(values)].copy_(host, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. Read it only after an event that was recorded later."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Download:
    """Integers on their way to the host, behind all that was queued before them.

    The copy has its own stream, so it holds up no later step. Nothing may overwrite the tensor.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._host, self._done = tensor, None
        if tensor.is_cuda:
            stream = _download_stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._host, self._done = download(tensor), stream.record_event()
            tensor.record_stream(stream)

    def wait(self) -> list[int]:
        if self._done:
            self._done.synchronize()
        return self._host.tolist()
