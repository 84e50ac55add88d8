"""The expert kernels that fetch through TMA, which take only long prefills at aligned sizes."""

import math
from dataclasses import replace

import pytest
import torch

from warpdecode.kernels import expert_tiles
from warpdecode.kernels.check import TOLERANCE, Rig, Shape, Step, row_error
from warpdecode.kernels.ops import Routing
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.weights.weight import FORMATS

SHAPE = Shape("aligned", 256, 2, 1, 16, num_experts=6, top_k=2, expert_width=256, vocab_size=16)
# How many tokens choose each pair of experts.
ROUTINGS = {
    "edges of tiles": {(0, 5): 64, (1, 5): 65, (5, 2): 128, (3, 5): 129, (4, 5): 32},
    "edges of wide tiles": {(0, 5): 64, (1, 5): 65, (5, 2): 256, (3, 5): 257},
    "idle experts": {(3, 2): 270},
    "one token for the last expert": {(0, 1): 256, (5, 0): 1},
}


def routed(case, device):
    ids = torch.tensor([pair for pair, count in ROUTINGS[case].items() for _ in range(count)])
    ids = ids[torch.randperm(len(ids))].int().to(device)
    hidden = torch.randn(len(ids), SHAPE.hidden_size, device=device).bfloat16()
    return Routing(hidden, ids, torch.rand(ids.shape, device=device))


def added(kernels, rig, routing):
    x = torch.zeros_like(routing.hidden, dtype=torch.float32)
    batch, _ = rig.batch(Step((), ((0, len(x)),)))
    kernels.experts_add(x, routing, rig.experts, batch, 0.7)
    return x


@pytest.mark.parametrize(
    ("format", "width", "case"),
    [
        *(("bf16", 256, case) for case in ROUTINGS),
        ("bf16", 1152, "idle experts"),
        *((format, 128, "edges of tiles") for format in FORMATS if format != "bf16"),
        *((format, 192, "edges of wide tiles") for format in ("fp8", "mxfp8", "nvfp4")),
        ("mxfp8", 192, "idle experts"),
    ],
)
def test_every_pair_is_computed_and_a_nan_token_spoils_no_other(
    format, width, case, triton_kernels, triton_device, monkeypatch
):
    """A tile's spare rows read the activations of whichever pairs come next."""
    torch.manual_seed(0)
    rig = Rig(replace(SHAPE, expert_width=width), triton_device, FORMATS[format])
    routing = routed(case, triton_device)
    expected = added(ReferenceKernels(), rig, routing)
    routing.hidden[0] = math.nan

    def new_junk(like, *size, **options):
        return like.new_full(size, math.nan if like.is_floating_point() else 0, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_junk)
    kernels = triton_kernels.with_tiles({})
    actual = added(kernels, rig, routing)
    assert actual[0].isnan().all()
    assert row_error(actual[1:], expected[1:]) <= TOLERANCE
    assert expert_tiles.bulk_down in {rule for rule, *_ in kernels.launch.chosen}
