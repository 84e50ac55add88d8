"""Four layers of the full Qwen4-35B-A3B width: accuracy, graphs, and the table in host memory."""

import json
from dataclasses import replace

import pytest
import torch

from support.checkpoints import CONFIGS
from support.driving import forced_logits, random_tokens
from support.fp8 import SETTINGS
from tests.gpu.test_engine import QWEN4, gpu_engine, launch_in_turn, rows
from tests.gpu.test_hybrid_accuracy import NUM_DECODED, contest_of, errors
from tests.kernels.rig import Rig
from warpdecode.check.models import SHAPES
from warpdecode.check.steps import Step
from warpdecode.check.streams import IndexerCase
from warpdecode.engine.startup.memory import MemoryBudget

pytestmark = pytest.mark.gpu
END_ID = 248044
# By batch size and prompt length. The long prompt is three times the indexer's budget.
CASES = {
    (batch, length): [
        [
            *random_tokens(9, seed, END_ID),
            END_ID,
            *random_tokens(length + NUM_DECODED - 10, seed + 99, END_ID),
        ]
        for seed in range(batch)
    ]
    for batch, length in ((1, 16), (9, 70), (1, 6400))
}


def on_the_host(monkeypatch):
    monkeypatch.setattr(
        MemoryBudget, "place", lambda _, own, __: (replace(own, table_on_host=True), 0)
    )


def test_logits_are_as_close_to_float32_as_transformers_bfloat16(tmp_path, monkeypatch):
    """As qwen4_exp, which older versions of Transformers have too."""
    from transformers import AutoConfig

    text = json.loads((CONFIGS / QWEN4["model"] / "config.json").read_text())["text_config"]
    changes = QWEN4["hf_overrides"] | {"model_type": "qwen4_exp_text", "mtp_num_hidden_layers": 0}
    on_the_host(monkeypatch)
    contest = contest_of(AutoConfig.for_model(**text | changes), CASES, tmp_path)
    found = {case: errors(contest, case) for case in CASES}
    assert all(ours <= theirs for ours, theirs in found.values()), found


def test_graphs_dependent_launch_and_the_tables_place_change_no_bit(monkeypatch):
    overrides = QWEN4["hf_overrides"] | {"quantization_config": SETTINGS}
    options = QWEN4 | {"hf_overrides": overrides, "max_draft_tokens": 0}

    def logits_of(engine):
        sizes = (1, 1), (2, 37), (3, 200), (12, 30), (1, 1500), (2, 40000)
        return [forced_logits(engine, rows(count, n + 6), n) for count, n in sizes]

    engine = gpu_engine(**options, enforce_eager=True)
    launch_in_turn(engine)
    expected = logits_of(engine)
    on_the_host(monkeypatch)
    engine = gpu_engine(**options)
    engine.runner.cache.view(torch.uint8).fill_(255)  # NaN in every type.
    assert [*map(torch.equal, logits_of(engine), expected)] == [True] * len(expected)


@pytest.mark.parametrize(
    "step", [Step((32771, 262147, 2**20 - 1)), Step.prompt(700, 600000)], ids=str
)
def test_the_choice_is_exact_up_to_the_longest_context(step, triton_kernels, triton_device):
    rig = Rig(replace(SHAPES[QWEN4["model"]], num_experts=8, vocab_size=16), triton_device)
    case = IndexerCase(rig, rig.model, step.batch(triton_device), rig.model.rotary)
    assert all(same.all() for same in case.choose(triton_kernels))
