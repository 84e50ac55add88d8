"""Tensor parallelism: a rank's shard of the model, and the collectives that join the shards."""

import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Rank:
    """Every rank must call the same collectives in the same order."""

    index: int = 0
    size: int = 1
    # [rows, H] in symmetric memory, which every rank can read. Sums that fit it skip NCCL.
    buffer: Tensor | None = field(default=None, compare=False)

    def shard(self, count: int, unit: int = 1) -> range:
        """This rank's part of `count` things, each `unit` long.

        All parts are equally long, so they overlap where `size` does not divide `count`. That is
        how KV heads repeat, and how an odd vocabulary needs no padding.
        """
        start = self.index * count // self.size
        return range(start * unit, (start + math.ceil(count / self.size)) * unit)

    def start_sum(self, x: Tensor) -> None:
        """Before each rank adds its partial sum to x: only one may keep what x already holds."""
        if self.index:
            x.zero_()

    def finish_sum(self, x: Tensor) -> None:
        if self.buffer is not None and len(x) <= len(self.buffer):
            # The sum is in the ranks' order, so their bits agree. Its `_copy_out` form has a race:
            # a block's first warp tells the peers to read while its other warps may still copy.
            group = dist.group.WORLD.group_name  # type: ignore[union-attr]
            shared = self.buffer[: len(x)].copy_(x)
            torch.ops.symm_mem.one_shot_all_reduce_out(shared, "sum", group, x)
        elif self.size > 1:
            dist.all_reduce(x)

    def broadcast(self, tensor: Tensor) -> None:
        """Give every rank the values of rank 0."""
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def gather(self, columns: Tensor, count: int) -> Tensor:
        """Join each rank's shard of `count` columns, without the overlaps."""
        if self.size == 1:
            return columns
        shards = columns.new_empty(self.size, *columns.shape)
        dist.all_gather_into_tensor(shards.flatten(0, 1), columns)
        starts = [index * count // self.size for index in range(self.size + 1)]
        return torch.cat([s[:, : starts[i + 1] - starts[i]] for i, s in enumerate(shards)], dim=1)

    def minimum(self, value: int, device: torch.device) -> int:
        if self.size == 1:
            return value
        values = torch.tensor([value], device=device)
        dist.all_reduce(values, dist.ReduceOp.MIN)
        return int(values)


class LoneRank(Rank):
    """One of several ranks, running its layers without the others."""

    def finish_sum(self, x: Tensor) -> None:
        pass

    def minimum(self, value: int, device: torch.device) -> int:
        return value


ALONE = Rank()
