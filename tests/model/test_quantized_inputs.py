"""Which checkpoints declare quantised activations, and which steps then use them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import CONFIGS, change_tensors, write_tiny
from support.fp8 import SETTINGS, quantizing, write_fp8
from tests.kernels.rig import Rig, shape_of
from tests.kernels.rig import hybrid as hybrid_shape
from warpdecode.check.compare import row_error
from warpdecode.check.models import forward_inputs
from warpdecode.check.steps import Step
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import load_config
from warpdecode.model.load import Loader, target_format
from warpdecode.model.quantization import parse_quantization
from warpdecode.model.rotary import rotary_table
from warpdecode.model.transformer import SHORT_PREFILL, Transformer
from warpdecode.weights.checkpoint import Checkpoint
from warpdecode.weights.formats import FORMATS

FIXTURES = Path(__file__).parents[1] / "data" / "quantized"
CPU = torch.device("cpu")


def load(folder, quantization=None):
    config = load_config(folder)
    loader = Loader(config, torch.float32, target_format(config, quantization))
    loader.verify(Checkpoint(folder))
    weights = loader.load_weights(Checkpoint(folder), CPU)
    return Transformer(config, weights, rotary_table(config, 512, CPU), ReferenceKernels())


def declared(model):
    layers = (layer.quantizing(quantizing(model).quantized) for layer in model.weights.layers)
    return {weight.quantizes for layer in layers for weight in layer.large_matrices}


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("*-*")), ids=lambda path: path.name)
def test_only_weight_only_checkpoints_declare_no_activations(folder):
    assert declared(load(folder)) == {folder.name not in ("ct-nvfp4", "modelopt-fp8-block")}


def test_weights_that_are_quantised_at_load_declare_none(qwen):
    assert declared(load(qwen, "fp8")) == {False}


def modelopt(*algorithms):
    layers = {f"layer{i}": {"quant_algo": name} for i, name in enumerate(algorithms)}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_a_format_needs_every_module_to_declare_activations_of_its_own_type():
    published = load_config(CONFIGS / "nvidia-Qwen3.6-35B-A3B-NVFP4").quantization
    assert published.quantized_inputs == {"fp8-channel"}  # Its experts are W4A16.
    assert not parse_quantization(modelopt("NVFP4", "W4A16_NVFP4")).quantized_inputs
    assert not parse_quantization(modelopt("W4A8_MXFP4_FP8")).quantized_inputs
    assert not parse_quantization(SETTINGS | {"activation_scheme": None}).quantized_inputs
    wider = json.loads((FIXTURES / "ct-mxfp4" / "config.json").read_text())["quantization_config"]
    wider["config_groups"]["MXFP4"]["input_activations"]["num_bits"] = 8
    assert not parse_quantization(wider).quantized_inputs


def test_nvfp4_takes_the_largest_input_scale_of_a_matrixs_parts(tmp_path):
    folder = shutil.copytree(FIXTURES / "modelopt-nvfp4", tmp_path / "model")
    stored = load_file(folder / "model.safetensors")
    downs = [name for name in stored if name.endswith("down_proj.input_scale")]
    first, second, *_ = downs
    changes = dict.fromkeys(downs) | {first: torch.tensor(torch.nan)}
    changes[second.replace("input_scale", "input_global_scale")] = torch.tensor([8.0])
    changes[first.replace("down", "up")] = torch.tensor(3.0)
    change_tensors(folder, changes)
    experts = load(folder).weights.layers[0].ffn.experts
    assert float(experts.gate_up.input_scale) == 3
    assert float(experts.down.input_scale) == 1 / 8  # compressed-tensors stores a divisor.


@pytest.fixture(scope="module")
def hybrid():
    shape = hybrid_shape(shape_of(64, 2, 1, 32, num_experts=4, top_k=4, expert_width=64), 1, 2, 32)
    shape = replace(shape, num_layers=2, vocab_size=16, max_positions=512)
    torch.manual_seed(0)
    return Rig(replace(shape, quantization=parse_quantization(SETTINGS)), CPU, FORMATS["fp8"]).model


def test_experts_quantise_only_as_a_pair_and_a_shared_one_in_another_format_never(hybrid):
    layer = hybrid.weights.layers[1]
    experts = layer.quantizing({"fp8", "bf16"}).ffn.experts
    assert experts.gate_up.quantizes and experts.down.quantizes
    assert experts.shared is layer.ffn.experts.shared
    odd = replace(
        layer.ffn.experts, down=replace(experts.down, format=FORMATS["mxfp8"], quantizes=False)
    )
    matrices = (
        replace(layer, ffn=replace(layer.ffn, experts=odd)).quantizing({"fp8"}).large_matrices
    )
    assert [weight.quantizes for weight in matrices] == [True, True, False, False]


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3.6-35B-A3B"])
def test_declaring_activations_changes_no_dummy_weights_format(name):
    """So the benchmark's decode rows time the same kernels as under `--quantization fp8`."""

    def forms(overrides, quantization):
        config = load_config(CONFIGS / name, overrides | {"num_hidden_layers": 4})
        loader = Loader(config, torch.bfloat16, target_format(config, quantization))
        weights = loader.dummy_weights(torch.device("meta"))
        parts = [*weights.matrices(), *(weights.draft.matrices() if weights.draft else ())]
        return config.quantization.quantized_inputs, [(w.shape, w.format) for p in parts for w in p]

    declares, stored = forms({"quantization_config": SETTINGS}, None)
    assert declares == {"fp8"} and forms({}, "fp8") == (set(), stored)


@pytest.mark.parametrize(
    ("step", "is_quantized"),
    [
        (Step((), ((0, SHORT_PREFILL), (0, 1))), True),
        (Step.prompt(SHORT_PREFILL), False),
        (Step((3,), num_drafts=SHORT_PREFILL), False),
    ],
    ids=str,
)
def test_only_a_long_prefill_quantises(hybrid, step, is_quantized):
    ids, batch, cache = forward_inputs(hybrid, step)
    plain, chosen = (m.forward(ids, batch, cache.clone()) for m in (hybrid, quantizing(hybrid)))
    assert 0.01 < row_error(chosen, plain) < 0.2 if is_quantized else torch.equal(chosen, plain)
    assert torch.equal(quantizing(hybrid).logits(plain), hybrid.logits(plain))


def test_a_checkpoint_rewritten_in_fp8_has_the_weights_of_one_quantised_at_load(tmp_path):
    source = write_tiny(tmp_path / "bf16", "granitemoe", hidden_size=256, intermediate_size=128)
    stored, at_load = load(write_fp8(source, tmp_path / "fp8")), load(source, "fp8")
    assert declared(stored) == {True}
    ours, theirs = (model.weights.layers[0].ffn.experts.gate_up for model in (stored, at_load))
    assert torch.equal(ours.dequantize(torch.float32), theirs.dequantize(torch.float32))
