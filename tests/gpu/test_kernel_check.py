"""The comparison at start-up, on the card."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import CONFIGS, change_tensors
from tests.gpu.test_engine import HYBRID, PACKED, gpu_engine, mixed_traffic
from tests.weights.test_checkpoints import FIXTURES, GATE
from warpdecode.engine.startup import build
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "options",
    [{}, PACKED, HYBRID, HYBRID | {"quantization": "fp8"}],
    ids=["bf16", "packed", "hybrid", "hybrid-fp8"],
)
def test_the_check_runs_the_variants_that_serving_does_and_no_other(options, monkeypatch, caplog):
    import triton

    launched, checked = set(), set()
    run, check_kernels = triton.JITFunction.run, build.check_kernels

    def record(kernel, *args, warmup, **named):
        binary = run(kernel, *args, warmup=warmup, **named)
        if not warmup and binary.name != "_decode_kernel":  # That one is a test itself.
            launched.add((binary.name, binary.hash))
        return binary

    def check(*args):
        check_kernels(*args)
        checked.update(launched)
        launched.clear()

    monkeypatch.setattr(triton.JITFunction, "run", record)
    monkeypatch.setattr(build, "check_kernels", check)
    with caplog.at_level(logging.INFO):
        mixed_traffic(gpu_engine(**{"max_total_tokens": 20000} | options))
    assert "The kernels match their twins" in caplog.text
    assert checked and checked == launched


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("_per_token_down_kernel", r"experts in bf16 at decode of 1"),
        ("_per_expert_gate_up_kernel", r"experts in bf16 at decode of 15"),
        ("_grouped_down_kernel", r"experts in bf16 at prefill of 1"),
        ("_fold_kernel", r"rope \+ attention at prefill of 8192"),
    ],
)
def test_a_kernel_that_skips_half_its_programs_stops_start_up(name, message, monkeypatch):
    import triton

    run = triton.JITFunction.run

    def sabotaged(kernel, *args, grid, **named):
        if kernel.fn.__name__ == name:
            grid = (grid[0] // 2,) if len(grid) == 1 else (grid[0], grid[1] // 2, *grid[2:])
        return run(kernel, *args, grid=grid, **named)

    monkeypatch.setattr(triton.JITFunction, "run", sabotaged)
    with pytest.raises(StartupError, match=f"{message} differs from its PyTorch twin") as caught:
        gpu_engine()
    assert torch.cuda.get_device_name() in str(caught.value)


def test_the_widest_model_passes_with_odd_limits():
    options = EngineOptions(
        CONFIGS / "Qwen3-Coder-480B-A35B-Instruct",
        hf_overrides={"num_hidden_layers": 1},
        load_format="dummy",
        max_num_seqs=3,
        max_num_batched_tokens=1500,
        max_total_tokens=4096,
    )
    assert start_engine(options).info.kv_capacity_tokens == 4096


@pytest.mark.parametrize("name", ["weight", "weight_scale_inv"])
def test_a_nan_is_found_on_the_card(tmp_path, name):
    folder = shutil.copytree(FIXTURES / "qwen-fp8-block", tmp_path / "model")
    tensor = load_file(folder / "model.safetensors", backend="pread")[f"{GATE}.{name}"]
    tensor.view(-1).view(torch.uint8)[-4:] = 0xFF
    change_tensors(folder, {f"{GATE}.{name}": tensor})
    with pytest.raises(StartupError, match=f"{GATE}.{name} holds NaN or infinity"):
        start_engine(EngineOptions(folder, device="cuda"))
