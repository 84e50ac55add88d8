"""What start-up says about a host that cannot serve, with the GPU's answers stood in for."""

import importlib.metadata
import tomllib
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from support.checkpoints import CONFIGS
from warpdecode.engine.process import group
from warpdecode.engine.startup import device
from warpdecode.kernels.runtime.card import make_card
from warpdecode.model.config import DeltaNetConfig, load_config
from warpdecode.model.parallel import Rank
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError

ROOT = Path(__file__).parents[3]
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("report", "fix"),
    [
        ("Error 802: system not yet initialized", "Start NVIDIA Fabric Manager"),
        ("The NVIDIA driver on your system is too old (found version 12080)", "driver 580"),
    ],
)
def test_an_unusable_gpu_gets_the_fix_for_its_error(monkeypatch, report, fix):
    def is_available():
        warnings.warn(f"CUDA initialization: {report}", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    with pytest.raises(StartupError, match=fix):
        device.choose_device("auto")


@pytest.mark.parametrize(
    ("capability", "version", "is_refused"),
    [
        ((10, 0), (12, 8, 4), True),
        ((10, 0), (12, 9, 1), True),
        ((10, 0), (13, 0, 2), True),
        ((10, 0), (13, 1, 0), True),
        ((10, 3), (13, 2, 1), True),
        ((10, 0), (13, 1, 1), False),
        ((10, 3), (13, 3, 0), False),
        ((9, 0), (13, 1, 0), False),
        ((12, 0), (13, 1, 0), False),
    ],
)
def test_a_faulty_cublas_is_refused_where_it_matters(monkeypatch, capability, version, is_refused):
    monkeypatch.setattr(device, "read_card", lambda _: make_card("B200", capability, 148, 2**17))
    monkeypatch.setattr(device, "cublas_version", lambda: version)
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    with mock.patch("warpdecode.kernels.triton_ops.TritonKernels.for_gpu") as for_gpu:
        if is_refused:
            with pytest.raises(StartupError, match=r"cuBLAS 1\d\.\d\.\d,.*B200.*pip install torch"):
                device.gpu_kernels(GPU)
        else:
            assert device.gpu_kernels(GPU) is for_gpu.return_value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"head_dim": 512}, "128 or 256, not 512"),
        ({"rotary_dim": 96}, "a power of two of a head's elements, not 96"),
        ({"num_heads": 256}, "at most 64 query heads"),
        ({"deltanet": DeltaNetConfig(frozenset(), 16, 32, 96)}, "DeltaNet heads .* not 96"),
    ],
)
def test_heads_that_the_kernels_cannot_take_are_refused(monkeypatch, changes, message):
    monkeypatch.setattr(device, "gpu_kernels", lambda *args: "kernels")
    options = EngineOptions(CONFIGS / "Qwen3.6-35B-A3B")
    config = load_config(options.model)
    assert device.choose_kernels(config, GPU, options) == "kernels"
    with pytest.raises(StartupError, match=message):
        device.choose_kernels(replace(config, **changes), GPU, options)


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no cuBLAS")
def test_the_loaded_cublas_gives_the_version_of_its_package():
    installed = importlib.metadata.version("nvidia-cublas").split(".")
    assert device.cublas_version() == tuple(map(int, installed[:3]))


def test_a_plain_install_gets_the_tested_torch_and_triton():
    pins = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if "==" in line]
    tested = dict(pin.split("==") for pin in pins)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert all(tested[name] in specifier for name, specifier in wanted.items())
    assert all(wanted[name] == f"=={tested[name]}" for name in ("torch", "triton"))


def test_a_failed_multicast_bind_names_the_way_round(monkeypatch):
    error = dist.DistBackendError("Failed to bind NVLink SHARP (NVLS) Multicast memory")
    monkeypatch.setattr(dist, "init_process_group", mock.Mock(side_effect=error))
    monkeypatch.setattr(group, "_store", mock.Mock())
    with mock.patch.dict("os.environ"), pytest.raises(StartupError, match="NCCL_NVLS_ENABLE=0"):
        group.join_group(GPU, Rank(0, 2), mock.Mock())
