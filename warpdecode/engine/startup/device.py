"""Chooses the device, the dtype and the kernels, says why a choice cannot work, and times a GPU."""

import ctypes
import shutil
import statistics
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from warpdecode.kernels import Kernels
from warpdecode.kernels.qwen4.reference import MAX_SPARSE_CONTEXT
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime.card import read_card
from warpdecode.model.config import ModelConfig
from warpdecode.options import Device, EngineOptions, MoeKernel
from warpdecode.protocol import StartupError

if TYPE_CHECKING:
    from warpdecode.kernels.triton_ops import TritonKernels

# From the first version up to the second, cuBLAS can give wrong results beside another kernel that
# uses tensor memory, as ours do (NVIDIA's bug 5807900). The gaps are its patch releases.
_FAULTY_CUBLAS = (((12, 8, 0), (12, 9, 2)), ((13, 0, 0), (13, 1, 1)), ((13, 2, 0), (13, 3, 0)))


def choose_device(wanted: Device) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(record=True) as caught:  # Torch only warns of a bad driver.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
    if problems := [str(warning.message) for warning in caught if "CUDA" in str(warning.message)]:
        fix = "Install NVIDIA driver 580 or later, which PyTorch's default build needs"
        if "Error 802" in problems[0]:  # "System not yet initialized", on a node with NVSwitches.
            fix = (
                "Start NVIDIA Fabric Manager on the host, in the driver's version "
                "(`systemctl start nvidia-fabricmanager`)"
            )
        raise StartupError(
            f"The GPU cannot be used. {fix}, or pass --device cpu. PyTorch reports: {problems[0]}"
        )
    if wanted == "cuda":
        raise StartupError(
            "No CUDA GPU was found. A container needs `docker run --gpus all`. "
            "To serve without a GPU, pass --device cpu."
        )
    return torch.device("cpu")


def describe(device: torch.device) -> str:
    return read_card(device).name if device.type == "cuda" else "CPU"


def cublas_version() -> tuple[int, int, int]:
    """Of the library that torch has loaded, which need not be the one that pip installed."""
    assert torch.version.cuda
    library = ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}")
    number = library.cublasLtGetVersion()
    return number // 10000, number // 100 % 100, number % 100


def _require_sound_cublas(device: torch.device) -> None:
    version = cublas_version()
    if any(first <= version < fixed for first, fixed in _FAULTY_CUBLAS):
        raise StartupError(
            f"PyTorch has loaded cuBLAS {'.'.join(map(str, version))}, which can give wrong "
            f"results on the {describe(device)}. Run `pip install torch==2.14.1`, which brings "
            "cuBLAS 13.1.1, and keep any other cuBLAS out of LD_LIBRARY_PATH."
        )


def gpu_kernels(device: torch.device, moe_kernel: MoeKernel = "warp") -> "TritonKernels":
    card = read_card(device)
    if not card.has_bf16:
        raise StartupError(f"{card.name} has no BF16 tensor cores. Pass --device cpu.")
    if card.has_tensor_memory:
        _require_sound_cublas(device)
    try:
        import triton

        from warpdecode.kernels.triton_ops import TritonKernels
    except ImportError as error:
        raise StartupError(f"The GPU kernels need Triton, on Linux: {error}.") from None
    try:
        triton.runtime.driver.active.get_current_target()  # Builds Triton's C launcher.
    except Exception as error:
        if not (shutil.which("gcc") or shutil.which("clang")):
            raise StartupError("Triton needs a C compiler at run time: install gcc.") from None
        raise StartupError(
            f"Triton cannot build its launcher, which needs Python's headers (python3-dev), "
            f"libcuda and a cache folder that it can write to: {error}"
        ) from None
    return TritonKernels.for_gpu(device, moe_kernel)


def choose_kernels(config: ModelConfig, device: torch.device, options: EngineOptions) -> Kernels:
    if device.type == "cpu":  # Most CPUs multiply BF16 matrices far more slowly than FP32 ones.
        return ReferenceKernels(torch.bfloat16 if options.dtype == "bfloat16" else torch.float32)
    if options.dtype == "float32":
        raise StartupError("--dtype float32 needs --device cpu: the GPU kernels read BF16.")
    if need := _unmet_need(config):
        raise StartupError(f"The GPU kernels {need}.")
    if config.streams and (options.max_model_len or config.max_positions) > MAX_SPARSE_CONTEXT:
        raise StartupError(f"Sparse attention needs --max-model-len {MAX_SPARSE_CONTEXT} or less.")
    packed = options.quantization or config.quantization.format != "bf16"
    if (packed or options.kv_cache_dtype == "fp8") and not read_card(device).has_fp8:
        raise StartupError(
            f"Quantised weights and caches need compute capability 8.9, which the "
            f"{describe(device)} lacks."
        )
    return gpu_kernels(device, options.moe_kernel)


def _unmet_need(config: ModelConfig) -> str | None:
    if config.head_dim not in (16, 32, 64, 128, 256):
        return f"need a head_dim of 16, 32, 64, 128 or 256, not {config.head_dim}"
    if config.rotary_dim.bit_count() != 1:
        return f"rotate a power of two of a head's elements, not {config.rotary_dim}"
    if config.deltanet and (size := config.deltanet.head_dim) not in (16, 32, 64, 128):
        return f"need DeltaNet heads of 16, 32, 64 or 128, not {size}"
    if config.hidden_size % 8:
        return f"need a hidden_size that 8 divides, not {config.hidden_size}"
    if config.num_heads > (most := 128 if config.head_dim <= 128 else 64) * config.num_kv_heads:
        return f"need at most {most} query heads for each KV head"
    if sizes := config.streams:
        if any(n.bit_count() != 1 for n in (sizes.num_index_heads, sizes.index_dim, sizes.budget)):
            return "need powers of two for indexer_n_heads, indexer_head_dim and indexer_budget"
        if sizes.budget > 512:
            return "need an indexer_budget of at most 2048"
        if any(n % 16 for n in (sizes.index_dim, sizes.rank, config.hidden_size)):
            return "need an indexer_head_dim, an hc_lowrank and a hidden_size that 16 divides"
    return None


def graph_microseconds(run: Callable[[], object], repeats: int = 1, replays: int = 7) -> float:
    """The median time of a call, in a CUDA graph of `repeats` calls."""
    run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Nothing else frees the memory of earlier graphs.
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog polls events.
        for _ in range(repeats):
            run()
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [marks[i].elapsed_time(marks[i + 1]) for i in range(replays)]
    return float(statistics.median(times)) * 1e3 / repeats
