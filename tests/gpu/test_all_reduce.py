"""Symmetric memory between two processes on one card.

NCCL refuses two ranks on a card, so Gloo is their group and the reference. The processes take
turns on the card, so the times mean nothing.
"""

import math
import multiprocessing.connection
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from warpdecode.engine.process.group import join_group
from warpdecode.engine.process.pipes import connect_ranks
from warpdecode.engine.runner.graphs import capture
from warpdecode.engine.startup import all_reduce
from warpdecode.engine.startup.device import graph_microseconds
from warpdecode.model.parallel import Rank

pytestmark = pytest.mark.gpu
WIDTH, TIMEOUT_S = 4096, 90


def two_sums(rank, x):
    """As in a layer, the second reuses the buffer at once, and depends on the first."""
    rank.finish_sum(x)
    rank.finish_sum(x.mul_(rank.index + 2))


def sums_match_gloo(peers):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    gloo, device = Rank(peers.rank, 2), torch.device("cuda", 0)
    torch.cuda.set_device(device)
    join_group(torch.device("cpu"), gloo, peers)

    def microseconds(run, repeats):
        """No graph can hold Gloo. It wins from 128 rows on."""
        rank, [x] = run.func.__self__, run.args
        if rank.buffer is None:
            return math.inf if len(x) < 128 else 0
        return graph_microseconds(run, repeats) if len(x) == 1 else 1

    with mock.patch.object(all_reduce, "graph_microseconds", microseconds):
        rank = all_reduce.choose_all_reduce(gloo, WIDTH, device, is_disabled=False)
    assert rank.buffer is not None and len(rank.buffer) == 64
    torch.manual_seed(peers.rank)
    stream = torch.zeros(65, WIDTH, device=device)
    replays = capture({(n, 0): lambda n=n: two_sums(rank, stream[:n]) for n in (1, 7, 64)})
    for num_rows, in_graph in [(n, g) for g in (False, True, True) for n in (1, 64, 7)] + [(65, 0)]:
        stream.copy_(expected := torch.randn(65, WIDTH))
        two_sums(gloo, expected[:num_rows])
        if in_graph:
            replays[num_rows, 0][0].replay()
        else:
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as plain:
                two_sums(rank, stream[:num_rows])
            assert plain.called == (num_rows > 64)
        # Two terms have one sum in either order, so every bit must match, on both ranks.
        assert torch.equal(stream.cpu(), expected), (num_rows, in_graph)
    dist.barrier()


def test_symmetric_memory_sums_as_gloo_does_eagerly_and_in_graphs():
    context = multiprocessing.get_context("spawn")
    children = [context.Process(target=sums_match_gloo, args=(p,)) for p in connect_ranks(2)]
    try:
        for child in children:
            child.start()
        multiprocessing.connection.wait([child.sentinel for child in children], TIMEOUT_S)
        for child in children:
            child.join(10)
        assert [child.exitcode for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
