"""The twin against the recurrence written out, and the kernels against the twin."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.kernels.deltanet.reference import state_rows
from warpdecode.kernels.ops import Batch, DeltaRule, Norm, State
from warpdecode.kernels.reference import ReferenceKernels

TWIN = ReferenceKernels()
KEYS, HEADS, D, NUM_STATES, TABLE_WIDTH = 1, 2, 16, 6, 6


class Case:
    """A layer whose states lie on shuffled pages, which are NaN until they are written."""

    def __init__(self, device, length):
        torch.manual_seed(0)
        self.device = device
        with device:
            conv = torch.randn((2 * KEYS + HEADS) * D, 4).bfloat16() / 2
            rates = torch.tensor([0.002, 0.3]).log()
            self.rule = DeltaRule(conv, rates, torch.randn(HEADS), Norm(torch.rand(D) + 0.5, 1e-3))
            self.qkvz = torch.randn(length, 2 * (KEYS + HEADS) * D).bfloat16()
            self.ba = torch.randn(length, 2 * HEADS)
            self.table = torch.randperm(NUM_STATES * TABLE_WIDTH).int().view(NUM_STATES, -1)
            self.state = State(torch.full((3, self.table.numel(), 4, D), torch.nan), first_row=16)

    def batch(self, runs, decodes=False, num_padding=0, **fields):
        """`runs` gives each slot's positions. A position always has the same input."""
        rows = [(position, slot) for slot, positions in runs.items() for position in positions]
        positions, slots = torch.tensor(rows, dtype=torch.int32).T.contiguous().to(self.device)
        num_live = slots.new_tensor([len(rows) - num_padding])
        prefills = () if decodes else runs.values()
        batch = Batch(positions, slots, slots[None], 16, num_live)
        return replace(batch, prefills=tuple(prefills), state_table=self.table, **fields)

    def run(self, kernels, batch):
        inputs = self.qkvz[batch.positions], self.ba[batch.positions]
        return kernels.deltanet(*inputs, self.rule, self.state, batch)

    def recurrence(self):
        mixed, z = self.qkvz.double().tensor_split([-HEADS * D], dim=1)
        mixed = F.conv1d(
            F.pad(mixed.T, (3, 0)), self.rule.conv.double()[:, None], groups=len(mixed.T)
        )
        q, k, v = F.silu(mixed).T.unflatten(1, (-1, D)).split([KEYS, KEYS, HEADS], dim=1)
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        b, a = self.ba.double().chunk(2, dim=1)
        kept = torch.exp(-self.rule.log_rate.exp() * F.softplus(a + self.rule.rate_bias))
        S, reads = v.new_zeros(HEADS, D, D), []
        for t in range(len(v)):
            S = S * kept[t, :, None, None]
            u = b[t, :, None].sigmoid() * (v[t] - (k[t, :, :, None] * S).sum(1))
            S = S + k[t, :, :, None] * u[:, None]
            reads.append((q[t, :, :, None] * S).sum(1) / D**0.5)
        normed = F.rms_norm(torch.stack(reads), (D,), self.rule.norm.gain.double(), 1e-3)
        return normed.flatten(1) * F.silu(z)


def steps(case):
    """Every way in which a state is made, copied, advanced and left alone."""
    accepted = torch.tensor([1, 1, 0, 0, 1, 0, 0, 0], dtype=torch.int32, device=case.device)
    drafts = {0: range(152, 156), 1: range(4, 5), 2: range(3, 5), 5: range(1)}
    return [
        case.batch({0: range(150), 1: range(1), 2: range(2)}, snapshots=((70, 3), (150, 4))),
        case.batch({0: range(150, 151), 5: range(1)}, True),
        case.batch({1: range(1, 3)}, snapshots=((1, 4),)),
        case.batch({3: range(70, 140), 4: range(2, 9)}),
        case.batch({0: range(151, 152), 1: range(3, 4), 2: range(2, 3), 5: range(1)}, True, 1),
        case.batch(drafts, True, 1, has_drafts=True),
        case.batch(drafts, True, 1, has_drafts=True, accepted=accepted),
        case.batch({0: range(154, 155), 1: range(5, 6), 2: range(3, 4), 5: range(1, 2)}, True),
    ]


def taken(batch):
    live = torch.arange(len(batch.slots), device=batch.slots.device) < batch.num_live
    return live if batch.accepted is None else batch.accepted.bool()


def test_the_twin_follows_the_recurrence_however_the_rows_are_cut():
    case = Case(torch.device("cpu"), 160)
    expected = case.recurrence()
    for batch in steps(case):
        out, rows = case.run(TWIN, batch), taken(batch)
        assert row_error(out[rows], expected[batch.positions[rows]]) < 1e-5


def test_the_kernels_match_the_twin_and_write_only_their_states(triton_kernels, triton_device):
    ours, twin = Case(triton_device, 160), Case(triton_device, 160)
    for batch in steps(ours):
        out, expected, rows = ours.run(triton_kernels, batch), twin.run(TWIN, batch), taken(batch)
        if batch.accepted is None:  # An update has no output.
            assert row_error(out[rows], expected[rows]) < TOLERANCE
            assert not out[int(batch.num_live) :].any()
        assert torch.equal(ours.state.pool.isnan(), twin.state.pool.isnan())
        every = torch.cat([state_rows(ours.state, ours.rule, batch, i) for i in range(NUM_STATES)])
        held = (case.state.pool.view(-1, D)[every].nan_to_num(1) for case in (ours, twin))
        assert row_error(*held) < TOLERANCE


@pytest.mark.parametrize("b", [-8.0, 8.0])
def test_one_token_repeated_stays_accurate(triton_kernels, triton_device, b):
    """Equal keys that never fade are the hardest case for the triangular inverse."""
    case = Case(triton_device, 130)
    case.qkvz[1:], case.ba[:, :HEADS], case.ba[:, HEADS:] = case.qkvz[0], b, -20
    out = case.run(triton_kernels, case.batch({0: range(130)}))
    assert row_error(out, case.recurrence()) < TOLERANCE
