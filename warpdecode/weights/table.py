"""Qwen4's n-gram table: how it is stored, a rank's rows of it, and its place in host memory."""

import logging
import math
import weakref
from collections.abc import Mapping
from itertools import count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from warpdecode.weights.checkpoint import Entry
from warpdecode.weights.layouts import FLOAT_TYPES, LayoutError, Shape, find, require_shape

logger = logging.getLogger(__name__)


class Table(NamedTuple):
    data: Tensor  # Plain, or FP8.
    own: range  # The rows that it holds.
    num_rows: int  # On all ranks.
    scale: float = 1.0

    def rows(self, indices: Tensor) -> Tensor:
        """Return them unscaled, with zeros for those of other ranks."""
        local = indices - self.own.start
        inside = local.clamp(0, len(self.own) - 1)
        return self.data.index_select(0, inside).float() * (inside == local)[:, None]


def stored_shards(entries: Mapping[str, Entry], module: str, shape: Shape) -> dict[str, int]:
    """Each tensor's count of rows, in order. All have the type of the first."""
    spellings = f"{module}.shard_0.weight", f"{module}.weight"
    first = find(entries, spellings, (*FLOAT_TYPES, "F8_E4M3"))
    numbered = (f"{module}.shard_{index}.weight" for index in count())
    names = list(takewhile(entries.__contains__, numbered)) or [first]
    for name in names:
        find(entries, [name], [entries[first].dtype])
        require_shape(entries, name, (*entries[name].shape[:1], shape[1]))
    heights = {name: entries[name].shape[0] for name in names}
    if (total := sum(heights.values())) != shape[0]:  # All later rows would shift.
        raise LayoutError(
            f"{module} has {total} rows up to {names[-1]}, but ngram_heads_offsets and the sizes "
            f"imply {shape[0]}: a shard is missing or has the wrong height"
        )
    return heights


def fill_shard(table: Table, first: int, shard: Tensor) -> None:
    start, stop = max(first, table.own.start), min(first + len(shard), table.own.stop)
    if start < stop:
        table.data[start - table.own.start :][: stop - start] = shard[start - first : stop - first]


class _Pinned:
    """PyTorch's own pinned memory would round the size up to a power of two."""

    def __init__(self, size: int) -> None:
        self._host, runtime = torch.empty(size, dtype=torch.uint8), torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(address := self._host.data_ptr(), size, 0))
        weakref.finalize(self, runtime.cudaHostUnregister, address).atexit = False
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False)}
        self.__cuda_array_interface__ = layout | {"version": 2}


def in_host_memory(shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A GPU's tensor whose bytes lie on the host. Kernels read them straight over PCIe."""
    logger.info("The n-gram table stays in host memory, to leave room for the KV cache.")
    pinned = _Pinned(math.prod(shape) * dtype.itemsize)
    return torch.as_tensor(pinned, device=device).view(dtype).view(shape)
