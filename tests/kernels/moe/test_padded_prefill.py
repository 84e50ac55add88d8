"""A prefill in a CUDA graph, whose last rows are padding and hold whatever was there before."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.rig import Rig, hybrid, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.steps import Step
from warpdecode.kernels.moe.grouped import grouped_down
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.weights.formats import FORMATS

SHAPE = hybrid(shape_of(128, 2, 1, 16, num_experts=3, top_k=2, vocab_size=16), 1, 1, 16)


@pytest.mark.parametrize(
    ("format", "width", "num_rows", "num_live", "form"),
    [
        ("bf16", 24, 8, 5, "tiled"),
        ("bf16", 128, 256, 129, "tma"),
        ("fp8", 64, 16, 1, "tma"),
        ("nvfp4", 32, 64, 33, "tiled"),
    ],
)
def test_padding_changes_no_live_row_and_is_left_alone(
    format, width, num_rows, num_live, form, triton_kernels, triton_device, monkeypatch
):
    """Beside packed experts the shared one is in BF16, and so takes launches of its own."""
    torch.manual_seed(0)
    rig = Rig(replace(SHAPE, expert_width=width), triton_device, FORMATS[format])
    batch = replace(Step.prompt(num_rows), num_padding=num_rows - num_live).blank_batch(rig.device)
    routing = rig.routing(num_rows)
    actual, expected = torch.zeros(2, num_rows, SHAPE.hidden_size, device=triton_device)
    ReferenceKernels().experts_add(expected, routing, rig.mixed, batch, 0.7)
    routing.hidden[num_live:] = math.nan

    def new_junk(like, *size, **options):
        return like.new_full(size, math.nan if like.is_floating_point() else 0, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_junk)
    kernels = triton_kernels.with_tiles({})
    kernels.experts_add(actual, routing, rig.mixed, batch, 0.7)
    assert row_error(actual[:num_live], expected[:num_live]) <= TOLERANCE
    assert not actual[num_live:].any()
    routed = next(t for (rule, *_), t in kernels.launch.chosen.items() if rule is grouped_down)
    assert routed.form == (form if kernels.launch.card.has_tma else "tiled")
