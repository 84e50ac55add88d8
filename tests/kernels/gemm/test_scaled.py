"""The kernels for quantised activations. An H100 emulates the block-scaled MMA, as the CPU does."""

import math
from dataclasses import replace

import pytest
import torch
import triton

from tests.kernels.rig import Rig, shape_of
from warpdecode.check.compare import QUANTIZED_TOLERANCES, TOLERANCE, Cases, row_error
from warpdecode.check.steps import Step, Steps
from warpdecode.kernels.gemm.quantize import quantize_inputs
from warpdecode.kernels.ops import Routing
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.weights.formats import FORMATS
from warpdecode.weights.quantize import rounded_inputs

SHAPE = shape_of(256, 1, 1, 128, num_experts=3, top_k=2, expert_width=128, vocab_size=16)
TWIN = ReferenceKernels()
emulated = pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="it emulates too little")


def rig_for(name, device, shape=SHAPE, **changes):
    torch.manual_seed(0)
    rig = Rig(shape, device, replace(FORMATS[name], **changes))
    layer = rig.model.weights.layers[0].quantizing({name})
    rig.model = replace(rig.model, weights=replace(rig.model.weights, layers=[layer]))
    rig.experts = layer.ffn.experts
    return rig


def limit(weight):
    """The interpreter sums as the twin does, so it meets few of the ties that a GPU would."""
    return QUANTIZED_TOLERANCES[weight.format.bits] if weight.data.is_cuda else TOLERANCE


@pytest.mark.parametrize("name", ["fp8", "mxfp8", "mxfp4", "nvfp4"])
def test_activations_round_to_the_twins_values_ties_included(name, triton_kernels, triton_device):
    rig = rig_for(name, triton_device, replace(SHAPE, hidden_size=320))
    x = rig.random(12, 320)
    x = (x + x.sign() / 8) * 2.0 ** torch.arange(-4, 8, device=triton_device).bfloat16()[:, None]
    x[0], x[1, :64] = 0, 0
    x[2, :32] = torch.arange(-16, 16) * 0.25  # Each is an E2M1 value or lies between two.
    x[2, 0] = 6
    actual = quantize_inputs(triton_kernels.launch, x, rig.qkv).dequantize(torch.float32)
    assert torch.equal(actual, rounded_inputs(x, rig.qkv))
    assert 0.01 < row_error(actual[2:8], x[2:8]) < (0.04 if rig.qkv.format.bits == 8 else 0.2)


@pytest.mark.parametrize(
    ("name", "width", "changes"),
    [
        ("fp8", 256, {}),
        ("fp8", 192, {"block_rows": 64, "block_columns": 64}),  # As a rank's shard cuts them.
        ("fp8-channel", 128, {}),
        *(pytest.param(name, 128, {}, marks=emulated) for name in ("mxfp8", "mxfp4", "nvfp4")),
    ],
)
def test_each_op_matches_its_twin(name, width, changes, triton_kernels, triton_device):
    rig = rig_for(name, triton_device, replace(SHAPE, expert_width=width), **changes)
    cases = Cases(rig.model).layers(rig.model, Steps.alike(Step.prompt(131)))
    results = [case.judge(triton_kernels, 1) for case in cases if "routing" not in case.op]
    assert len(results) == 3 and not [str(r) for r in results if not r.error <= limit(rig.qkv)]


def test_blocks_of_zeros_and_scales_far_apart_leave_the_sums_finite(triton_kernels, triton_device):
    """The sums are divided by each block's scales in turn."""
    rig = rig_for("fp8", triton_device, replace(SHAPE, expert_width=256, num_experts=2))
    gate_up, down = rig.experts.gate_up, rig.experts.down
    gate_up.scales[1] = 0  # The first expert's second block of neurons is zero, and its weights.
    down.scales[0, 1] = 0
    gate_up.scales[4:, 0] *= 1e4
    routing = rig.routing(5)
    actual, expected = (added(kernels, rig, routing) for kernels in (triton_kernels, TWIN))
    assert row_error(actual, expected) <= limit(down)


def added(kernels, rig, routing, num_padding=0):
    x = torch.zeros_like(routing.hidden, dtype=torch.float32)
    batch = replace(Step.prompt(len(x)), num_padding=num_padding).blank_batch(rig.device)
    kernels.experts_add(x, routing, rig.experts, batch, 0.7)
    return x


def test_at_the_edges_of_tiles_a_bad_token_or_padding_spoils_no_other(
    triton_kernels, triton_device
):
    rig = rig_for("fp8", triton_device, replace(SHAPE, num_experts=5, hidden_size=512))
    ids = torch.tensor([(0, 4)] * 64 + [(4, 1)] * 65 + [(0, 2)] * 3, device=triton_device).int()
    routing = Routing(rig.random(132, 512), ids, torch.rand(ids.shape, device=triton_device))
    expected = added(TWIN, rig, routing)
    routing.hidden[0] = routing.hidden[-3:] = math.nan
    actual = added(triton_kernels, rig, routing, num_padding=3)
    assert row_error(actual[1:-3], expected[1:-3]) <= limit(rig.qkv)
    assert not actual[-3:].any()
