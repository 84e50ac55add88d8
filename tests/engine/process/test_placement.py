"""How many engines run, and what each is given."""

import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from warpdecode.engine.process import placement
from warpdecode.engine.process.placement import place_engines
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError

VISIBLE = "CUDA_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def driver(monkeypatch, tmp_path):
    """The machine has no NVIDIA driver until a test creates this file."""
    monkeypatch.setattr(placement, "_DRIVER_FILES", [tmp_path / "nvidiactl"])
    return tmp_path / "nvidiactl"


def cards(wanted, **options):
    environments = place_engines(EngineOptions(Path(), **options), wanted)[1]
    return [environment.get(VISIBLE) for environment in environments]


@pytest.mark.parametrize(
    ("visible", "wanted", "size", "expected", "warning"),
    [
        ("3,1, 7,5", None, 2, ["3,1", "7,5"], ""),
        ("GPU-a1,MIG-b2,GPU-c3", 2, 1, ["GPU-a1", "MIG-b2"], "1 of the 3 visible GPUs will be"),
        ("0,1,2,3,4", None, 2, ["0,1", "2,3"], "1 of the 5 visible GPUs will be idle.\n"),
        ("0,0", 2, 1, ["0", "0"], ""),
        ("0,1,-1,2", None, 1, ["0", "1"], ""),
        ("0,1,2", 1, 1, [], "2 of the 3 visible GPUs will be idle. --data-parallel-size auto"),
        ("4", None, 1, [], ""),
        ("", None, 1, [], ""),
        ("", 2, 1, [None, None], ""),
    ],
)
def test_engines_divide_the_listed_gpus(
    monkeypatch, caplog, visible, wanted, size, expected, warning
):
    monkeypatch.setenv(VISIBLE, visible)
    assert cards(wanted, tensor_parallel_size=size) == expected
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


def test_without_a_list_nvidia_smi_names_them(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv(VISIBLE, raising=False)
    assert cards(None) == []
    with pytest.raises(StartupError, match="size 2 needs 2 GPUs, and found 0"):
        cards(2, device="cuda")
    lines = "".join(f"GPU {n}: NVIDIA B200 (UUID: GPU-{n}a-b)\n" for n in range(4))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{lines}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    assert cards(None, tensor_parallel_size=2) == ["GPU-0a-b,GPU-1a-b", "GPU-2a-b,GPU-3a-b"]
    assert cards(None, device="cpu") == []
    with pytest.raises(StartupError, match="size 3 needs 6 GPUs, and found 4"):
        cards(3, tensor_parallel_size=2)


@pytest.mark.parametrize("visible", [None, "0 1"])
def test_gpus_that_cannot_be_listed_are_neither_shared_nor_left_idle(monkeypatch, driver, visible):
    driver.touch()
    monkeypatch.setenv("PATH", str(driver.parent))
    monkeypatch.delenv(VISIBLE, raising=False)
    if visible:
        monkeypatch.setenv(VISIBLE, visible)
    for wanted in (2, None):
        with pytest.raises(StartupError, match="Cannot list the GPUs"):
            cards(wanted)
    assert (cards(1), cards(2, device="cpu")) == ([], [None, None])
    monkeypatch.setenv(VISIBLE, "")
    assert cards(2) == [None, None]


def test_engines_divide_the_hosts_memory_and_its_cores(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**20))
    monkeypatch.setenv(VISIBLE, "0,1")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    monkeypatch.delenv("OMP_NUM_THREADS")
    options, [first, _] = place_engines(EngineOptions(Path(), host_cache_gib=0.5), 2)
    assert (options.host_cache_gib, options.device, first["OMP_NUM_THREADS"]) == (0.5, "cuda", "6")
    assert (options.num_engines, options.host_share_bytes) == (2, 2**19)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert place_engines(options, 2)[1][1]["OMP_NUM_THREADS"] == "5"
