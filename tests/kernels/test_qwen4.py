"""The kernels of Qwen4's streams, sparse attention and n-grams, against their twins."""

from dataclasses import dataclass, replace

import pytest
import torch

from tests.kernels.rig import Rig, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.models import dry_run, forward_inputs, random_model
from warpdecode.check.steps import Step
from warpdecode.check.streams import IndexerCase, NgramCase
from warpdecode.kernels.attention import paged
from warpdecode.kernels.qwen4 import index
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import DeltaNetConfig
from warpdecode.model.streams_config import StreamsConfig
from warpdecode.weights.formats import E4M3, FORMATS

SHAPE = replace(
    shape_of(96, 6, 2, 32, num_experts=3, top_k=2, expert_width=32, vocab_size=37),
    rotary_dim=8, residual_scale=1.0, logit_scale=1.0, has_draft_head=True,
    deltanet=DeltaNetConfig(frozenset({1}), 1, 2, 16, sigmoid_gate=True),
    streams=StreamsConfig(48, 4, 32, 4, 1, 2, 32, 11, 1, 0),
)  # fmt: skip
OWN = (
    *("mix", "last mix", "streams", "streams' gates"),
    *("indexer's keys", "indexer's choice", "n-grams"),
)
CHANGED = ("rope + attention", "deltanet", "norm + indexer", "routing", "draft head's join")


def rig_for(device, format="bf16"):
    torch.manual_seed(0)
    return Rig(SHAPE, device, FORMATS[format])


@pytest.mark.parametrize(
    ("format", "step"),
    [
        ("bf16", Step((703,))),
        ("fp8", Step((18, 0, 3, 19, 259), num_drafts=5)),
        ("bf16", Step((), ((0, 22), (301, 7)))),
    ],
    ids=str,
)
def test_each_op_matches_its_twin(format, step, triton_kernels, triton_device):
    cases = rig_for(triton_device, format).cases(step)
    results = [cases[op].judge(triton_kernels, num_runs=1) for op in OWN + CHANGED]
    assert not [str(result) for result in results if not result.passed]


def test_a_lone_row_takes_whole_layers_as_the_twins_do(triton_kernels, triton_device):
    model = rig_for(triton_device).model
    ids, batch, cache = forward_inputs(model, Step((11,)))
    models = (replace(model, kernels=k) for k in (triton_kernels, ReferenceKernels(torch.bfloat16)))
    assert (
        row_error(*(m.logits(m.forward(ids, batch, cache.clone())) for m in models)) < 5 * TOLERANCE
    )


@pytest.mark.parametrize("step", [Step((255, 256, 259, 260)), Step.prompt(5, 1030)], ids=str)
def test_the_choice_is_exact_in_each_search_and_in_pieces(
    step, triton_kernels, triton_device, monkeypatch
):
    """Up to 64 groups need no search of blocks, and with this limit 257 need the long one."""
    if triton_device.type == "cpu":
        monkeypatch.setattr(index, "_MOST_BLOCKS", type(index._MOST_BLOCKS)(64))
    monkeypatch.setattr(index, "_MOST_SCORES", 2048)
    rig = rig_for(triton_device)
    case = IndexerCase(rig, rig.model, step.batch(triton_device), rig.model.rotary)
    assert all(same.all() for same in case.choose(triton_kernels))


def test_attention_takes_many_rows_in_pieces(triton_kernels, triton_device, monkeypatch):
    monkeypatch.setattr(paged, "_MOST_SPARSE_ROWS", 4)
    case = rig_for(triton_device).cases(Step.prompt(6, 30))["rope + attention"]
    assert case.judge(triton_kernels, num_runs=1).passed


def test_a_step_of_64k_rows_fits_the_limits_of_a_grid(triton_kernels):
    grids, meta = [], torch.device("meta")
    launch = replace(triton_kernels.launch, run=lambda _, grid, *a, **k: grids.append(grid))
    kernels, shape = replace(triton_kernels, launch=launch), replace(SHAPE, num_kv_heads=1)
    dry_run(random_model(shape, FORMATS["bf16"], kernels, meta), [Step.prompt(2**16)], ())
    assert 2**15 <= max(size for grid in grids for size in grid[1:]) < 2**16


def test_a_rank_looks_up_only_its_own_rows_of_an_fp8_table(triton_kernels, triton_device):
    rig = rig_for(triton_device)
    ngrams, batch = rig.deltanet.ngrams, Step((2, 30)).batch(triton_device)
    table = ngrams.table._replace(data=ngrams.table.data[9:30].to(E4M3), own=range(9, 30))
    case = NgramCase(rig, rig.model, batch, replace(ngrams, table=table))
    found, expected = (case(kernels)[0] for kernels in (triton_kernels, ReferenceKernels()))
    assert torch.equal(found.float(), expected) and 0.2 < (expected == 0).float().mean() < 0.8


@dataclass(frozen=True)
class Faulty(ReferenceKernels):
    """One fault in each op that Qwen4 adds, and dense attention."""

    def mix(self, x, mix, added, out):
        return super().mix(x, mix, None if added is None else added.clone(), out)

    def index(self, qk, rope, notes, batch):
        return super().index(qk, replace(rope, table=rope.table.flip(0)), notes, batch)

    def choose(self, q, budget, notes, batch):
        seen = super().choose(q, budget, notes, batch)
        seen.page_table[0, 0] += 1
        return seen

    def look_up(self, x, ngrams, notes, batch):
        return super().look_up(x, replace(ngrams, end_id=99), notes, batch)

    def attend(self, qkv, rope, cache, batch, scale):
        return super().attend(qkv, rope, cache, replace(batch, seen=None), scale)


def test_the_comparison_catches_a_fault_in_each():
    results = rig_for(torch.device("cpu")).compare(Faulty(), Step((4, 30)), num_runs=1)
    failed = {result.op for result in results if not result.passed}
    assert failed == {"streams", *OWN[-3:], "rope + attention"}
