"""The blocks, padding and folding around cuDNN, shrunk, with PyTorch's CPU attention for it."""

import math

import pytest
import torch

from tests.kernels.rig import Rig, hybrid, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.steps import Step
from warpdecode.kernels.attention import cudnn
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.tiles import Tile

SHAPE = shape_of(64, 2, 1, 64, num_experts=2, top_k=1, expert_width=16, vocab_size=16)
GATED = hybrid(SHAPE, 1, 1, 16, rotary_dim=16)
MANY_HEADS = shape_of(64, 32, 1, 64, num_experts=2, top_k=1, expert_width=16, vocab_size=16)
UNIT = 32


@pytest.fixture
def shapes(monkeypatch):
    """The shapes that cuDNN would have had to plan."""
    seen = set()

    def attend_block(q, block, causal, scale):
        seen.add((len(q), block.shape[1], causal))
        keys, values = block.float()  # There is one KV head.
        scores = q.float().transpose(0, 1) @ keys.T * (scale * math.log(2))
        if causal:
            scores.masked_fill_(torch.ones_like(scores).triu(1).bool(), -math.inf)
        part = (scores.softmax(-1) @ values).transpose(0, 1).contiguous()
        return part.bfloat16(), scores.logsumexp(-1)

    monkeypatch.setattr(cudnn, "_UNIT", UNIT)
    monkeypatch.setattr(cudnn, "_COPY_TILE", Tile(rows=UNIT // 2))
    monkeypatch.setattr(cudnn, "_attend_block", attend_block)
    return seen


@pytest.mark.parametrize(
    ("prefills", "fp8_cache", "shape"),
    [
        ([(0, 97)], False, SHAPE),
        ([(0, 120)], True, SHAPE),
        ([(5, 3), (862, 163), (0, 2)], False, SHAPE),
        ([(1310, 56)], False, SHAPE),
        ([(360, 24)], True, SHAPE),
        ([(7, 120)], True, GATED),
        ([(330, 56)], False, GATED),
        ([(190, 45)], False, MANY_HEADS),
    ],
    ids=[
        "no prefix, and a last row for our kernel",
        "no prefix and an FP8 cache",
        "the largest and smallest blocks, between short prefills",
        "two large blocks",
        "an FP8 cache",
        "gates and no prefix",
        "gates and two blocks",
        "half a unit",
    ],
)
def test_blocks_fold_into_the_twins_result(
    prefills, fp8_cache, shape, shapes, triton_kernels, triton_device
):
    torch.manual_seed(0)
    rig = Rig(shape, triton_device, fp8_cache=fp8_cache)
    attention = rig.ops(Step((), tuple(prefills)))["rope + attention"]
    pairs = zip(attention(triton_kernels), attention(ReferenceKernels()), strict=True)
    assert all(row_error(*pair) <= TOLERANCE for pair in pairs)
    used = set(shapes)
    shapes.clear()
    longest = max(length for _, length in prefills)
    cache = torch.empty(2, 1, 64, device=triton_device)
    cudnn.plan(triton_kernels.launch.card, longest, shape.num_heads, cache)
    assert used and used <= shapes


@pytest.mark.parametrize(("capability", "suits"), [((9, 0), True), ((10, 0), False)])
def test_heads_of_256_go_to_cudnn_only_on_hopper(capability, suits):
    card = make_card("", capability, 132, 2**17)
    assert cudnn.share(card, range(8192), 16, 128)
    assert bool(cudnn.share(card, range(8192), 16, 256)) == suits


@pytest.mark.parametrize(
    ("num_heads", "taken"),
    [
        (16, {600: 0, 750: 750, 1024: 1024, 1250: 1024, 1800: 1800}),
        (32, {300: 0, 400: 400, 600: 512, 900: 900, 1250: 1024, 1800: 1536}),
    ],
)
def test_cudnn_leaves_out_the_rows_that_it_would_pad_most(num_heads, taken):
    card, start = make_card("", (9, 0), 132, 2**17), 90_000
    for count, own in taken.items():
        positions = range(start, start + count)
        assert cudnn.share(card, positions, num_heads, 128) == positions[:own]
