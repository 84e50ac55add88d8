"""The routing that the kernel benchmark makes up."""

import pytest
import torch

from benchmarks.kernels import choices
from warpdecode.check.models import SHAPES

SHAPE = SHAPES["Qwen3-30B-A3B"]


@pytest.mark.parametrize(("skew", "low", "high"), [(0, 1 / 16, 0.08), (1, 0.8, 0.9)])
def test_skew_sets_the_fraction_of_rows_that_choose_the_busiest_expert(skew, low, high):
    torch.manual_seed(0)
    ids = choices(SHAPE, 8192, skew)
    assert all(len(set(row)) == SHAPE.top_k for row in ids.tolist())
    assert low <= ids.flatten().bincount().max() / len(ids) <= high
