"""The routing that the kernel benchmark makes up or records."""

import pytest
import torch

from benchmarks import routing
from benchmarks.kernels import choices
from support.checkpoints import oracle, write_tiny
from warpdecode.check.models import SHAPES

SHAPE = SHAPES["Qwen3-30B-A3B"]


@pytest.mark.parametrize(("skew", "low", "high"), [(0, 1 / 16, 0.08), (1, 0.8, 0.9)])
def test_skew_sets_the_fraction_of_rows_that_choose_the_busiest_expert(skew, low, high):
    torch.manual_seed(0)
    ids = choices(SHAPE, 8192, skew)
    assert all(len(set(row)) == SHAPE.top_k for row in ids.tolist())
    assert low <= ids.flatten().bincount().max() / len(ids) <= high


def test_the_recording_has_the_experts_that_transformers_chooses(tmp_path):
    folder, tokens = write_tiny(tmp_path, "granitemoe"), torch.randint(256, (3, 20))
    model, expected = oracle(folder), []
    for name, module in model.named_modules():
        if name.endswith(".router"):
            [weight] = module.parameters()
            module.register_forward_pre_hook(lambda _, x, w=weight: expected.append(x[0] @ w.T))
    model(tokens)
    wanted = torch.stack(expected).view(2, 3, 20, -1).topk(3).indices
    assert torch.equal(routing.record(folder, tokens, torch.device("cpu")).long(), wanted)


def test_a_steps_rows_come_from_different_sequences():
    sequences = torch.arange(8).view(1, 8, 1, 1).expand(2, 8, 16, 1)
    steps = routing.decode_steps(sequences, 8, 3)
    assert steps[..., 0].sort().values.tolist() == [[[*range(8)]] * 2] * 3


def test_unevenness_is_a_mean_over_layers():
    ids = torch.tensor([[[0, 1], [0, 2]], [[0, 1], [2, 3]]])
    assert routing.unevenness(ids, 5) == (3.5, 0.75)
