import dataclasses
import functools
import gc
import os
import ssl

# Tests and their servers share a few cores, where OpenMP's spinning threads starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from support import checkpoints

# Triton reads this when a kernel is defined. With a GPU, the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    gc.set_threshold(20_000)  # At 700, collections are a large part of importing and interpreting.

# The compile test keeps both cores busy, so the tests that often wait go beside it. The long files
# go before the short ones, so that both workers end together.
FIRST = (
    "tests/kernels/test_compile.py",
    "tests/engine/process",
    "tests/engine/startup",
    "tests/server",
    "tests/cli",
    "benchmarks/tests",
    "tests/kernels",
)


def pytest_addoption(parser):
    parser.addoption("--every-variant", action="store_true", help="compile every kernel variant")
    parser.addoption(
        "--granite",
        nargs="?",
        const="ibm-granite/granite-3.1-1b-a400m-instruct",
        help="also test the real Granite checkpoint, from the Hub or from this folder",
    )
    parser.addoption("--clients", help="also test the coding tools installed in this folder")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def place(item):
        return next((i for i, path in enumerate(FIRST) if item.nodeid.startswith(path)), len(FIRST))

    if hasattr(config, "workerinput"):
        items.sort(key=place)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("granite") and not item.config.getoption("--granite"):
        pytest.skip("needs --granite")
    if item.get_closest_marker("clients") and not item.config.getoption("--clients"):
        pytest.skip("needs --clients: run make test-clients")


@pytest.fixture(scope="session", autouse=True)
def certificates_read_once():
    """Each new HTTP client would parse them all, which takes longer than most requests here."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        create = functools.cache(ssl.create_default_context)
        monkeypatch.setattr(ssl, "create_default_context", create)
        yield


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return checkpoints.write_tiny(tmp_path_factory.mktemp("qwen"), "qwen3_moe")


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return checkpoints.write_tiny(tmp_path_factory.mktemp("granite"), "granitemoe")


@pytest.fixture(scope="session", params=["qwen", "granite"])
def tiny(request):
    """A tiny random checkpoint of each family."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def triton_device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def quick_interpreter():
    from support.interpreter import quickened

    with quickened():
        yield


@pytest.fixture(scope="session")
def triton_kernels(request, triton_device):
    """The Triton kernels: compiled on a GPU, and otherwise in Triton's interpreter."""
    from warpdecode.kernels.runtime.card import make_card
    from warpdecode.kernels.runtime.launch import Launcher
    from warpdecode.kernels.triton_ops import TritonKernels

    if triton_device.type == "cuda":
        return TritonKernels.for_gpu(triton_device)
    request.getfixturevalue("quick_interpreter")
    card = make_card("interpreter", (9, 0), num_sms=2, shared_bytes=2**17)
    return TritonKernels(Launcher(dataclasses.replace(card, has_pdl=False)))
