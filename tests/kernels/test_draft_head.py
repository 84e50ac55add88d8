"""The draft head's kernels against their twins, and what checks and compiles them."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.kernels.rig import Rig, hybrid, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.models import dry_run, forward_inputs
from warpdecode.check.steps import Step
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import DeltaNetConfig
from warpdecode.model.draft import DraftModel
from warpdecode.weights.formats import FORMATS

SHAPE = shape_of(96, 6, 2, 32, num_experts=3, top_k=2, expert_width=32, vocab_size=37)
SHAPE = hybrid(SHAPE, 1, 2, 16, rotary_dim=8, has_draft_head=True)
CPU, TWIN = torch.device("cpu"), ReferenceKernels()


def rig_for(device, format="bf16", shape=SHAPE):
    torch.manual_seed(0)
    return Rig(shape, device, FORMATS[format])


@pytest.mark.parametrize(
    ("format", "step"),
    [("bf16", Step((15,))), ("fp8", Step((3, 40), num_drafts=2)), ("bf16", Step.prompt(19, 7))],
    ids=str,
)
def test_joining_and_storing_match_their_twins(format, step, triton_kernels, triton_device):
    cases = rig_for(triton_device, format).cases(step)
    for op in ("join", "norm + kv", "rope + store"):
        assert cases[f"draft head's {op}"].judge(triton_kernels, num_runs=1).passed


def test_a_failed_rows_id_reads_nothing_before_the_embedding(triton_kernels, triton_device):
    weights = rig_for(triton_device).model.weights
    weights.embedding[0] = torch.nan
    ids = torch.tensor([-1, 35], dtype=torch.int32, device=triton_device)
    x = torch.randn(2, SHAPE.hidden_size, device=triton_device)
    inputs = weights.embedding[1:], ids, x, weights.final_norm, weights.draft.join
    assert row_error(triton_kernels.join(*inputs), TWIN.join(*inputs)) <= TOLERANCE


@pytest.mark.parametrize("step", [Step((9, 0), num_drafts=2), Step.prompt(20, 5)], ids=str)
def test_states_lie_in_the_pages_of_eleven_layers(step, triton_kernels, triton_device):
    """As in the 35B, and with a state of several pages."""
    deltanet = DeltaNetConfig(frozenset({1}), 1, 6, 32)
    shape = replace(SHAPE, num_layers=11, num_kv_heads=1, head_dim=16, deltanet=deltanet)
    case = rig_for(triton_device, "fp8", shape).cases(step)["deltanet"]
    assert len(case.run.state.pool) == 2 * 11 and case.run.batch.state_table.shape[1] > 1
    assert case.judge(triton_kernels, num_runs=1).passed


def launches(kernels, run):
    """Each launch's kernel and constants, in order. None of them runs."""
    found = []

    def note(kernel, grid, *args, **options):
        found.append((kernel.fn.__name__, *options.items()))

    run(replace(kernels, launch=replace(kernels.launch, run=note)))
    return found


def test_remembering_one_row_takes_four_launches(triton_kernels):
    model = rig_for(CPU).model
    ids, batch, cache = forward_inputs(model, Step((5,)))

    def remember(kernels):
        draft = DraftModel(replace(model, kernels=kernels))
        draft.remember(model.embed(ids), ids.int(), batch, cache)

    assert len(launches(triton_kernels, remember)) == 4


def test_a_dry_run_reaches_the_variants_of_a_head_in_another_format(triton_kernels):
    other = rig_for(CPU, shape=replace(SHAPE, expert_width=64, vocab_size=48)).model.weights.draft
    model, steps = rig_for(CPU, "fp8").model, [Step((5,)), Step((3, 4, 5)), Step.prompt(20)]
    model = replace(model, weights=replace(model.weights, draft=other))

    def serve(kernels):
        draft = DraftModel(replace(model, kernels=kernels))
        for step in steps:
            ids, batch, cache = forward_inputs(model, step)
            draft.remember(model.embed(ids), ids.int(), batch, cache)
            if step.decode:
                draft.logits(draft.forward(model.embed(ids), ids.int(), batch, cache, depth=1))

    dry = launches(triton_kernels, lambda k: dry_run(replace(model, kernels=k), steps, []))
    assert set(launches(triton_kernels, serve)) <= set(dry)


@dataclass(frozen=True)
class Faulty(ReferenceKernels):
    """A join that skips the final norm's gain, a store that forgets to turn, and wrong experts."""

    experts: object = None

    def join(self, embedding, ids, x, norm, join):
        return super().join(embedding, ids, x, replace(norm, gain=0 * norm.gain), join)

    def store(self, qkv, rope, cache, batch):
        turned = rope if rope.gated else replace(rope, table=rope.table.flip(0))  # Not attention's.
        return super().store(qkv, turned, cache, batch)

    def experts_add(self, x, routing, experts, batch, scale):
        super().experts_add(x, routing, experts, batch, scale * (1 + (experts is self.experts)))


def test_the_comparison_catches_faults_in_the_head_alone():
    rig = rig_for(CPU)
    weights, own = rig.model.weights, rig_for(CPU).model.weights.draft
    rig.model = replace(rig.model, weights=replace(weights, draft=own))
    results = rig.compare(Faulty(experts=own.layers[0].ffn.experts), Step((4, 30)), num_runs=1)
    failed = {result.op for result in results if not result.passed}
    assert failed == {f"draft head's {op}" for op in ("join", "rope + store", "experts")}
