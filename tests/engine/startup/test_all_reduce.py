"""The choice of an all-reduce by two ranks over Gloo, with a stand-in for symmetric memory."""

import logging
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.engine.process.test_ranks import on_ranks  # noqa: F401
from warpdecode.engine.process.group import join_group
from warpdecode.engine.startup import all_reduce
from warpdecode.model.parallel import Rank
from warpdecode.protocol import StartupError

CPU = torch.device("cpu")


def choose(case, options, peers):
    """Only rank 1 has the fault. Return the buffer's rows, a later sum, and the log."""
    rank, fault = Rank(peers.rank, 2), case if peers.rank else None
    join_group(CPU, rank, peers)

    def one_shot(shared, op, group, out):
        assert dist.distributed_c10d._resolve_process_group(group) is dist.group.WORLD
        assert torch.equal(shared, out)  # The buffer is whole before any rank is told so.
        dist.all_reduce(out)
        if case == "wrong" and len(out) == 4:
            out[3, 0] += 0.01
        if fault == "one bit":
            out.view(torch.int32)[0, 0] ^= 1

    def microseconds(run, repeats):
        rank, [x] = run.func.__self__, run.args
        if rank.buffer is None:
            return 20
        return 30 if fault == "slow" or (fault == "slow at 16" and len(x) == 16) else 5

    def failing_if(name, works):
        return mock.Mock(side_effect=RuntimeError(f"No {name}") if fault == name else works)

    stand_ins = [
        (torch.ops.symm_mem, "one_shot_all_reduce_out", one_shot),
        (all_reduce, "graph_microseconds", microseconds),
        (torch.cuda, "device_count", lambda: 2),
        (torch.cuda, "can_device_access_peer", lambda *_: fault != "peers"),
        (all_reduce.symmetric, "empty", failing_if("memory", torch.empty)),
        (all_reduce.symmetric, "rendezvous", meet := failing_if("handle", None)),
        (all_reduce.logger, "handle", log := mock.Mock()),
    ]
    all_reduce.logger.setLevel(logging.WARNING if peers.rank else logging.INFO)
    with ExitStack() as stack:
        for stand_in in stand_ins if case != "real" else stand_ins[-1:]:
            stack.enter_context(mock.patch.object(*stand_in))
        rank = all_reduce.choose_all_reduce(rank, 8, CPU, is_disabled=case == "off")
        assert meet.called == (case not in ("off", "peers", "memory", "real"))
        rank.finish_sum(x := torch.ones(2, 8))
    lines = [call.args[0].getMessage() for call in log.call_args_list]
    return 0 if rank.buffer is None else len(rank.buffer), x.unique().tolist(), lines


@pytest.mark.parametrize(
    ("case", "num_rows", "words"),
    [
        ("fast", 128, "up to 128 rows go through symmetric memory, which takes 5.0 µs for one row"),
        ("slow at 16", 8, "up to 8 rows go through symmetric memory"),
        ("slow", 0, "NCCL, as symmetric memory takes 30.0 µs for one row, and NCCL 20.0."),
        ("wrong", 0, "NCCL, as symmetric memory gave a wrong sum of 4 rows."),
        ("one bit", 0, "NCCL, as symmetric memory gave a wrong sum of 1 rows."),
        ("off", 0, "NCCL, as symmetric memory is turned off by --disable-custom-all-reduce."),
        ("peers", 0, "NCCL, as symmetric memory needs peer access"),
        ("memory", 0, "NCCL, as symmetric memory cannot be set up: RuntimeError('No memory')."),
        ("handle", 0, "NCCL, as symmetric memory cannot be set up: RuntimeError('No handle')."),
        ("real", 0, "NCCL, as symmetric memory cannot be set up"),
    ],
)
def test_ranks_choose_alike_and_one_says_why(on_ranks, qwen, case, num_rows, words):  # noqa: F811
    (*first, [line]), (*second, lines) = on_ranks(2, partial(choose, case), qwen)
    assert first == second == [num_rows, [2]]
    assert words in line and not lines


def join_with_a_lost_shard(options, peers):
    with mock.patch.object(dist, "all_reduce"), pytest.raises(StartupError, match="wrong sum"):
        join_group(CPU, Rank(peers.rank, 2), peers)
    dist.barrier()


def test_a_group_whose_first_sum_is_wrong_is_refused(on_ranks, qwen):  # noqa: F811
    on_ranks(2, join_with_a_lost_shard, qwen)
