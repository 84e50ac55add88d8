from dataclasses import replace

import pytest
import torch

from tests.kernels.rig import Rig
from warpdecode.check.models import SHAPES, SHARDS
from warpdecode.check.steps import Step
from warpdecode.cli.check import check_shape
from warpdecode.kernels.ops import Cache, Rope
from warpdecode.weights.formats import FORMATS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "format"),
    [
        pytest.param(shape, format, id=f"{name}-{format}")
        for name, shape in SHAPES.items()
        for format in (("bf16", "fp8", "nvfp4") if shape.deltanet else FORMATS)  # As published.
    ]
    + [pytest.param(shape, "fp8", id=f"{name}-fp8") for name, shape in SHARDS.items()],
)
def test_every_kernel_matches_its_twin_at_full_size(shape, format, triton_kernels, triton_device):
    worst = check_shape(triton_kernels, shape, FORMATS[format], triton_device)
    assert not [(r.op, str(r.step), r.error, r.repeatable) for r in worst if not r.passed]


@pytest.mark.parametrize(
    "step", [Step((100, 7)), Step((100, 7) * 4), Step((), ((20, 90), (9000, 1100)))], ids=str
)
def test_pages_past_two_to_the_31_elements_are_reached(step, triton_kernels, triton_device):
    shape = replace(SHAPES["Qwen3-30B-A3B"], num_experts=8, vocab_size=16)
    rig = Rig(shape, triton_device)
    batch, near = rig.batch(step)
    shift = 2**31 // shape.head_dim  # Even the first head's offset overflows.
    far = Cache(near.entries.new_empty(8, shift + near.entries.shape[1], shape.head_dim))
    far.entries[:, shift:] = near.entries
    qkv = torch.randn(len(batch.slots), rig.qkv.shape[0], device=triton_device).bfloat16()
    rope = Rope(torch.randn(10100, shape.head_dim, device=triton_device), rig.qk_norms)

    def attend(cache, batch):
        return triton_kernels.attend(qkv, rope, cache, batch, 0.1)

    shifted = replace(batch, page_table=batch.page_table + shift // batch.page_size)
    assert torch.equal(attend(far, shifted), attend(near, batch))
