"""Chooses between NCCL and PyTorch's symmetric memory for small all-reduces, by trying both."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor

from warpdecode.engine.process.group import deadline
from warpdecode.engine.startup.device import graph_microseconds
from warpdecode.model.parallel import Rank

logger = logging.getLogger(__name__)
_ROWS = [1 << n for n in range(8)]  # Each rank reads all the others' rows, so large sums lose.
_REPEATS = 32


class _UnusableError(Exception):
    """Every rank raises it, or none."""


def choose_all_reduce(rank: Rank, width: int, device: torch.device, is_disabled: bool) -> Rank:
    """Every rank calls this at once. It gets a buffer for as many rows as beat NCCL."""
    try:
        if is_disabled:
            raise _UnusableError("is turned off by --disable-custom-all-reduce")
        with deadline():
            return _faster(rank, _shared_buffer(rank, width, device))
    except _UnusableError as reason:
        if rank.index == 0:
            logger.warning("All-reduces go through NCCL, as symmetric memory %s.", reason)
        return rank


def _shared_buffer(rank: Rank, width: int, device: torch.device) -> Tensor:
    os.environ["TORCH_SYMM_MEM_DISABLE_MULTICAST"] = "1"  # It is not used, and its set-up can hang.
    peers = set(range(torch.cuda.device_count())[: rank.size]) - {device.index}
    if not all(_gather(all(torch.cuda.can_device_access_peer(device, peer) for peer in peers))):
        raise _UnusableError("needs peer access between the GPUs")
    with _together():  # No rank may wait at the rendezvous for one that has no buffer.
        buffer = symmetric.empty(_ROWS[-1], width, dtype=torch.float32, device=device)
    with _together():
        symmetric.rendezvous(buffer, dist.group.WORLD)  # type: ignore[arg-type]
    return buffer


@contextmanager
def _together() -> Iterator[None]:
    problem = ""
    try:
        yield
    except RuntimeError as error:
        problem = repr(error)
    if problem := max(_gather(problem)):
        raise _UnusableError(f"cannot be set up: {problem}")


def _faster(nccl: Rank, buffer: Tensor) -> Rank:
    ours, generator = replace(nccl, buffer=buffer), torch.Generator().manual_seed(nccl.index)
    times_us = []
    for num_rows in _ROWS:
        x = torch.randn(num_rows, buffer.shape[1], generator=generator).to(buffer.device)
        nccl.finish_sum(expected := x.clone())
        with _together():
            ours.finish_sum(x)
        nccl.broadcast(first := x.clone())  # Ranks that differ by a bit may choose other experts.
        if not all(_gather(torch.allclose(x, expected, atol=1e-5) and torch.equal(x, first))):
            raise _UnusableError(f"gave a wrong sum of {num_rows} rows")
        sums = [partial(way.finish_sum, x.zero_()) for way in (ours, nccl)]
        times_us.append([max(_gather(graph_microseconds(run, _REPEATS))) for run in sums])
    timing = "takes {:.1f} µs for one row, and NCCL {:.1f}".format(*times_us[0])
    if not (num_wins := [a < b for a, b in [*times_us, (0, 0)]].index(False)):
        raise _UnusableError(timing)
    most = _ROWS[num_wins - 1]
    logger.info("All-reduces of up to %d rows go through symmetric memory, which %s.", most, timing)
    return replace(nccl, buffer=buffer[:most])


def _gather(value: Any) -> list[Any]:
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values
