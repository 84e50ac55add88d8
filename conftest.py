import dataclasses
import os

# Tests and their servers share a few cores, where OpenMP's spinning threads starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from support import checkpoints

# Triton reads this when a kernel is defined. With a GPU, the same tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--every-variant", action="store_true", help="compile every kernel variant")
    parser.addoption(
        "--granite",
        nargs="?",
        const="ibm-granite/granite-3.1-1b-a400m-instruct",
        help="also test the real Granite checkpoint, from the Hub or from this folder",
    )
    parser.addoption("--clients", help="also test the coding tools installed in this folder")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("granite") and not item.config.getoption("--granite"):
        pytest.skip("needs --granite")
    if item.get_closest_marker("clients") and not item.config.getoption("--clients"):
        pytest.skip("needs --clients: run make test-clients")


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
