"""The kernels that fetch through TMA, which take only long prefills at aligned sizes."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.cards import with_card
from tests.kernels.rig import Rig, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.steps import Step
from warpdecode.kernels.gemm import tiles
from warpdecode.kernels.moe.grouped import grouped_down
from warpdecode.kernels.ops import Routing
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime.card import make_card
from warpdecode.weights.formats import FORMATS

SHAPE = shape_of(256, 2, 1, 16, num_experts=6, top_k=2, expert_width=256, vocab_size=16)
# How many tokens choose each pair of experts.
ROUTINGS = {
    "edges of tiles": {(0, 5): 64, (1, 5): 65, (5, 2): 128, (3, 5): 129, (4, 5): 32},
    "edges of wide tiles": {(0, 5): 64, (1, 5): 65, (5, 2): 256, (3, 5): 257},
    "small groups": {(0, 5): 32, (1, 5): 33, (5, 2): 129},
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
        *((format, 192, "small groups") for format in ("fp8", "mxfp8", "nvfp4")),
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
    assert [t.form for t in kernels.launch.chosen.values() if t.tail] == ["tma"] * 2


@pytest.mark.parametrize(
    ("major", "hidden_size", "is_tma"),
    [(9, 256, True), (8, 256, False), (12, 256, False), (9, 132, False)],
)
def test_other_cards_and_unaligned_rows_do_without_tma(
    major, hidden_size, is_tma, triton_kernels, triton_device
):
    torch.manual_seed(0)
    shape = replace(SHAPE, hidden_size=hidden_size, num_experts=3, expert_width=64)
    rig = Rig(shape, triton_device, FORMATS["fp8"])
    other = make_card("other", (major, 0), num_sms=1, shared_bytes=1)
    kernels = with_card(triton_kernels, has_tma=other.has_tma)
    ops = rig.ops(Step((), ((0, 131),)))
    for op in (ops["norm + qkv"], ops["experts"]):
        assert row_error(op(kernels)[0], op(ReferenceKernels())[0]) <= TOLERANCE
    chosen = {rule: tile for (rule, *_), tile in kernels.launch.chosen.items()}
    assert (chosen[tiles.projection].form == "tma") == is_tma
    assert (chosen[grouped_down].form == "tma") == is_tma
