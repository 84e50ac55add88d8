"""Quantising while loading."""

import pytest
import torch

from support.checkpoints import CONFIGS, oracle, write_tiny
from support.driving import cpu_engine, forced_logits, median_error, random_tokens
from tests.weights.test_checkpoints import FIXTURES
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import FORMATS, Weight
from warpdecode.weights.quantize import quantize_into

# The relative error that each format's own library leaves in normal weights.
ERRORS = {"fp8": 0.027, "fp8-channel": 0.027, "mxfp8": 0.027, "nvfp4": 0.096, "mxfp4": 0.12}
FLAGS = ["fp8", "mxfp8", "nvfp4", "mxfp4"]
WIDTHS = {"qwen3_moe": {"moe_intermediate_size": 160}, "granitemoe": {"intermediate_size": 96}}


def round_trip(values, format, matrix_rows=None):
    weight = Weight.empty(FORMATS[format], *values.shape, None, values.device)
    quantize_into(weight, values, matrix_rows)
    return weight.dequantize(torch.float32)


@pytest.mark.parametrize("format", ERRORS)
def test_each_matrix_of_a_stack_is_rounded_at_its_own_scale(format):
    torch.manual_seed(0)
    stack = torch.randn(4, 128, 416) * torch.tensor([1e-5, 1, 300, 0])[:, None, None]
    rounded = round_trip(stack.flatten(0, 1), format, matrix_rows=128).view_as(stack)
    errors = (rounded - stack).norm(dim=(1, 2)) / stack.norm(dim=(1, 2))
    assert errors[:3].tolist() == pytest.approx([ERRORS[format]] * 3, rel=0.06)
    assert not rounded[3].any()


def test_fp4_rounds_to_the_nearest_and_ties_to_even():
    values = torch.tensor([[6, 0.25, 0.3, 0.75, 1.25, -1.75, 2.5, 2.6, 3.5, -5, 5.1] + [0] * 21])
    assert round_trip(values, "mxfp4")[0, :11].tolist() == [6, 0, 0.5, 1, 1, -2, 2, 3, 4, -4, 6]


@pytest.fixture(scope="module", params=WIDTHS)
def wide(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return write_tiny(folder, request.param, num_hidden_layers=1, **WIDTHS[request.param])


@pytest.mark.parametrize("format", FLAGS)
def test_only_projections_and_experts_are_quantized(wide, format):
    plain, packed = (cpu_engine(wide, quantization=q).runner.model.weights for q in (None, format))
    before, after = plain.layers[0], packed.layers[0]
    assert torch.equal(packed.head.data, plain.head.data)
    assert torch.equal(after.ffn.router.weight.data, before.ffn.router.weight.data)
    for pick in (
        lambda x: x.mixer.inputs[0],
        lambda x: x.mixer.output,
        lambda x: x.ffn.experts.gate_up,
        lambda x: x.ffn.experts.down,
    ):
        exact, weight = pick(before).data, pick(after)
        assert weight.format.name == format
        assert (weight.dequantize(torch.float32) - exact).norm() < 1.1 * ERRORS[
            format
        ] * exact.norm()


def test_a_model_quantized_while_loading_stays_close(wide):
    rows = [random_tokens(30)]
    logits = forced_logits(cpu_engine(wide, quantization="fp8"), rows, prompt_length=1)
    assert 0.01 < median_error(logits, oracle(wide)(torch.tensor(rows)).logits) < 0.15


@pytest.mark.parametrize(
    ("name", "flag", "format"),
    [("Qwen3-30B-A3B-FP8", None, "fp8"), ("Qwen3-30B-A3B", "nvfp4", "nvfp4")],
)
def test_dummy_weights_are_packed_as_the_config_or_the_flag_says(name, flag, format):
    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_experts": 8, "vocab_size": 256}
    options = {"load_format": "dummy", "hf_overrides": sizes, "max_total_tokens": 64}
    engine = cpu_engine(CONFIGS / name, quantization=flag, **options)
    assert engine.runner.model.weights.packed_formats() == [format]
    assert forced_logits(engine, [random_tokens(4)], 2).std() == pytest.approx(1, abs=0.2)


def test_what_cannot_be_quantized_is_refused(qwen):
    with pytest.raises(StartupError, match="is 24 wide, and mxfp4 needs a multiple of 32"):
        cpu_engine(qwen, quantization="mxfp4")
    with pytest.raises(StartupError, match="already fp8"):
        cpu_engine(FIXTURES / "qwen-fp8-block", quantization="nvfp4")
    assert cpu_engine(FIXTURES / "qwen-fp8-block", quantization="fp8")  # As vLLM's users write it.
