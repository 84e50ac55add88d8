"""Quantised checkpoints, as each format's own library wrote them (see make_fixtures.py)."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from support.checkpoints import CONFIGS, change_tensors, edit_config
from support.driving import cpu_engine, forced_logits, median_error
from warpdecode.cli.main import app
from warpdecode.engine.startup.build import start_engine
from warpdecode.model.config import load_config
from warpdecode.model.load import Loader
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError
from warpdecode.weights.checkpoint import Entry
from warpdecode.weights.formats import E4M3, FORMATS, Weight
from warpdecode.weights.layouts import recognize
from warpdecode.weights.quantize import quantize_into
from warpdecode.weights.window import Window

FIXTURES = Path(__file__).parents[1] / "data" / "quantized"
FORMAT_OF = {
    "qwen-fp8-block": "fp8",
    "ct-fp8-block": "fp8",
    "ct-fp8-channel": "fp8-channel",
    "ct-mxfp8": "mxfp8",
    "ct-nvfp4": "nvfp4",
    "ct-mxfp4": "mxfp4",
    "modelopt-fp8-block": "fp8",
    "modelopt-fp8-tensor": "fp8-channel",
    "modelopt-mxfp8": "mxfp8",
    "modelopt-nvfp4": "nvfp4",
    "modelopt-mxfp4": "mxfp4",
}
LAYER = "model.layers.0"
GATE = f"{LAYER}.mlp.experts.1.gate_proj"


def logits_and_twins(folder, engine=None):
    expected = load_file(folder / "expected.safetensors")
    logits = forced_logits(engine or cpu_engine(folder), expected["tokens"].tolist(), 10)
    return logits.cpu(), expected["logits"][:, 9:]


def copy_of(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    return folder, load_file(folder / "model.safetensors", backend="pread")


@pytest.mark.parametrize("name", FORMAT_OF)
def test_a_checkpoint_gives_the_logits_of_its_dequantized_twin(name):
    engine = cpu_engine(FIXTURES / name)
    assert engine.info.kernel_path.endswith(f"weights in {FORMAT_OF[name]}")
    assert load_config(FIXTURES / name).quantization.format == FORMAT_OF[name]
    torch.testing.assert_close(*logits_and_twins(FIXTURES / name, engine), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMAT_OF)
def test_a_checkpoint_stays_close_to_its_twin_on_the_gpu(name):
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 8, "max_total_tokens": 64}
    engine = start_engine(EngineOptions(FIXTURES / name, **sizes))
    assert median_error(*logits_and_twins(FIXTURES / name, engine)) < 0.01  # BF16 activations.


@pytest.mark.parametrize("name", FORMAT_OF)
def test_the_fixtures_scales_differ_between_experts_and_between_gate_and_up(name):
    gate_up = cpu_engine(FIXTURES / name).runner.model.weights.layers[0].ffn.experts.gate_up
    matrices = [gate_up.rows(start, 128) for start in range(0, 512, 128)]
    assert len({str(matrix.tensors[-1].float().tolist()) for matrix in matrices}) == 4


def test_each_module_may_have_its_own_format(tmp_path):
    folder, tensors = copy_of("ct-mxfp8", tmp_path)
    k, head = (
        f"{LAYER}.self_attn.k_proj.weight",
        Weight.empty(FORMATS["nvfp4"], 64, 128, None, "cpu"),
    )
    plain_k = Weight(tensors[k], FORMATS["mxfp8"], tensors[f"{k}_scale"]).dequantize(torch.float32)
    quantize_into(head, tensors["lm_head.weight"])
    change_tensors(folder, {"lm_head.weight": head.dequantize(torch.float32)})
    expected, _ = logits_and_twins(folder)
    packed = {
        "weight": head.data,
        "weight_scale": head.scales,
        "weight_scale_2": head.row_scales[0],
    }
    changes = {f"lm_head.{suffix}": tensor for suffix, tensor in packed.items()}
    change_tensors(folder, changes | {k: plain_k, f"{k}_scale": None})
    torch.testing.assert_close(logits_and_twins(folder)[0], expected, atol=1e-4, rtol=0)


def test_block_fp8_loads_with_fused_experts_and_half_precision_scales(tmp_path):
    folder, tensors = copy_of("ct-fp8-block", tmp_path)
    prefix, changes = f"{LAYER}.mlp.experts", {}
    for fused, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
        for suffix, stored in (("", "weight"), ("_scale_inv", "weight_scale")):
            names = [[f"{prefix}.{e}.{part}_proj.{stored}" for part in parts] for e in range(2)]
            stack = torch.stack([torch.cat([tensors[name] for name in each]) for each in names])
            changes |= {f"{prefix}.{fused}{suffix}": stack.half() if suffix else stack}
            changes |= {name: None for each in names for name in each}
    change_tensors(folder, changes)
    torch.testing.assert_close(*logits_and_twins(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize("stack", [(), (3,)])
@pytest.mark.parametrize(
    "window", [Window.of(96, 320), Window.of(96, 320, range(48, 96), range(160, 320))]
)
def test_ragged_fp8_blocks_keep_their_scales_when_a_fusion_or_a_shard_splits_them(stack, window):
    values, scales = torch.randn(*stack, 192, 320).to(E4M3), torch.rand(*stack, 2, 3)
    entries = {
        "w": Entry(None, values.shape, "F8_E4M3"),
        "w_scale": Entry(None, scales.shape, "F32"),
    }
    layout = recognize(entries, "w", values.shape, [(128, 128)])
    size = values.numel() // (96 * 320) * len(window.rows), len(window.columns)
    weight = Weight.empty(window.fit(layout.format), *size, None, "cpu")
    layout.fill(weight, window, "w", values)
    layout.fill(weight, window, "w_scale", scales)
    expected = values.float() * scales.kron(torch.ones(128, 128))[..., :192, :320]
    expected = expected.view(-1, 96, 320)[:, window.rows.start :, window.columns.start :]
    assert torch.equal(weight.dequantize(torch.float32), expected.flatten(0, -2))


def test_granite_loads_with_a_tensor_for_each_expert_as_quantizers_write_it(granite, tmp_path):
    folder, changes = shutil.copytree(granite, tmp_path / "each"), {}
    for name, stack in load_file(granite / "model.safetensors").items():
        moe, _, kind = name.removesuffix("_linear.weight").rpartition(".")
        if parts := {"input": ("gate", "up"), "output": ("down",)}.get(kind):
            changes[name] = None
            for e, expert in enumerate(stack):
                matrices = zip(parts, expert.chunk(len(parts)), strict=True)
                changes |= {f"{moe}.experts.{e}.{part}_proj.weight": m for part, m in matrices}
    change_tensors(folder, changes)
    assert changes
    assert torch.equal(*(forced_logits(cpu_engine(f), [[1, 2, 3]], 1) for f in (folder, granite)))


def test_cache_settings_do_not_keep_a_checkpoint_from_loading(tmp_path):
    folder, _ = copy_of("modelopt-mxfp4", tmp_path)
    unused = ("k_scale", "k_zero_point", "v_proj.v_bias")
    change_tensors(folder, {f"{LAYER}.self_attn.{name}": torch.zeros(1) for name in unused})
    for settings in ({"quant_method": "modelopt"}, {"quant_algo": "W4A16_MXFP4"}):
        edit_config(folder, quantization_config=settings)
        torch.testing.assert_close(*logits_and_twins(folder), atol=1e-4, rtol=0)


def test_an_fp8_cache_is_half_of_bf16s_and_uses_the_checkpoints_scales(tmp_path):
    folder, _ = copy_of("modelopt-nvfp4", tmp_path)
    k, v = (f"{LAYER}.self_attn.{kind}_proj.{kind}_scale" for kind in "kv")

    def error(**options):
        return median_error(*logits_and_twins(folder, cpu_engine(folder, **options)))

    change_tensors(folder, {k: torch.tensor(0.02), v: torch.tensor(0.03)})
    assert cpu_engine(folder, kv_cache_dtype="fp8").runner.cache[0].itemsize == 1
    assert 1e-3 < error(kv_cache_dtype="fp8") < 0.06
    for name in (k, v):  # Too small a scale clips, but only where the cache is FP8.
        change_tensors(folder, {k: torch.tensor(0.02), name: torch.tensor(1e-4)})
        assert error(kv_cache_dtype="fp8") > 0.15 and error() < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("ct-mxfp8", {"weight_scale": None}, "gate_proj.weight_scale is missing"),
        ("ct-nvfp4", {"weight_global_scale": None}, "weight_scale_2 is missing"),
        ("ct-mxfp4", {"weight_scale": torch.ones(128, 8).byte()}, r"has shape \[128, 8\]"),
        ("qwen-fp8-block", {"weight_scale_inv": torch.ones(2, 2)}, "which is no scale for"),
        ("modelopt-nvfp4", {"pre_quant_scale": torch.ones(128)}, "pre_quant_scale has no place"),
        ("ct-mxfp8", {"weight": torch.ones(128, 128), "weight_scale": None}, "must share a format"),
        ("ct-nvfp4", {"weight_global_scale": torch.zeros(1)}, "global_scale is no usable scale"),
        ("ct-nvfp4", {"weight_packed": torch.ones(128, 16).int()}, "has type I32"),
    ],
)
def test_a_wrong_scale_stops_start_up_by_name(tmp_path, name, changes, message):
    folder, _ = copy_of(name, tmp_path)
    change_tensors(folder, {f"{GATE}.{suffix}": tensor for suffix, tensor in changes.items()})
    with pytest.raises(StartupError, match=message):
        cpu_engine(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "junk"),
    [
        ("qwen-fp8-block", "weight", 0x7F),
        ("ct-mxfp8", "weight", 0xFF),
        ("qwen-fp8-block", "weight_scale_inv", torch.inf),
        ("ct-fp8-channel", "weight_scale", torch.nan),
        ("ct-mxfp4", "weight_scale", 0xFF),
        ("modelopt-nvfp4", "weight_scale", 0x7F),
        ("modelopt-nvfp4", "weight_scale_2", torch.nan),
        ("ct-nvfp4", "weight_global_scale", torch.inf),
    ],
)
def test_a_code_or_scale_that_is_not_finite_stops_start_up_by_name(tmp_path, name, suffix, junk):
    folder, tensors = copy_of(name, tmp_path)
    tensor = tensors[f"{GATE}.{suffix}"].clone()
    (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[-1] = junk
    change_tensors(folder, {f"{GATE}.{suffix}": tensor})
    with pytest.raises(StartupError, match=rf"{GATE}\.{suffix} .*, in .*model\.safetensors"):
        cpu_engine(folder)


@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_a_cache_scale_that_is_not_finite_stops_start_up_by_name(tmp_path, junk):
    folder, _ = copy_of("modelopt-nvfp4", tmp_path)
    change_tensors(folder, {f"{LAYER}.self_attn.v_scale": torch.tensor([0.02, junk])})
    with pytest.raises(StartupError, match=r"v_scale holds NaN or infinity, in .*model\.safet"):
        cpu_engine(folder)


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"any": group}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq"}, "AWQ"),
        ({"quant_method": "gptq"}, "GPTQ"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [100, 100]}, "blocks of"),
        (compressed(type="int", num_bits=4), "int4"),
        (compressed(symmetric=False), "asymmetric"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_layouts_are_refused_by_name_with_what_is_supported(settings, name):
    with pytest.raises(StartupError, match=f"{name}.*MXFP8, NVFP4 or MXFP4"):
        load_config(CONFIGS / "Qwen3-30B-A3B", {"quantization_config": settings})


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model-q4.gguf").write_bytes(b"GGUF")
    with pytest.raises(StartupError, match=r"is a GGUF checkpoint.*NVFP4"):
        load_config(tmp_path)
    assert "GGUF checkpoint" in str(
        CliRunner().invoke(app, ["serve", str(tmp_path / "model-q4.gguf")]).exception
    )


def test_a_mixed_precision_export_loads(tmp_path):
    folder, _ = copy_of("modelopt-nvfp4", tmp_path)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    modules = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}}
    edit_config(
        folder, quantization_config={"quant_algo": "MIXED_PRECISION", "quantized_layers": modules}
    )
    torch.testing.assert_close(*logits_and_twins(folder), atol=1e-4, rtol=0)


def test_a_published_fp8_config_is_sized_as_fp8():
    config = load_config(CONFIGS / "Qwen3-30B-A3B-FP8")
    assert Loader(config, torch.bfloat16).weight_bytes() / 1e9 == pytest.approx(31.2, abs=0.05)
