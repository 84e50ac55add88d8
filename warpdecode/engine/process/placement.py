"""Decides how many engines run, and the GPUs and threads of each, without importing torch."""

import logging
import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import takewhile

from warpdecode.engine.startup.host_memory import host_available
from warpdecode.options import EngineOptions
from warpdecode.protocol import StartupError

logger = logging.getLogger(__name__)
Environments = list[dict[str, str]]
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg")  # On Linux, and on WSL.


def place_engines(options: EngineOptions, wanted: int | None) -> tuple[EngineOptions, Environments]:
    """Return one engine's options, and the variables of each if there are several."""
    gpus, size = [] if options.device == "cpu" else _visible_gpus(), options.tensor_parallel_size
    may_use_gpu = options.device != "cpu" and os.getenv("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    if wanted != 1 and not gpus and may_use_gpu and any(map(os.path.exists, _DRIVER_FILES)):
        raise StartupError("Cannot list the GPUs. Set CUDA_VISIBLE_DEVICES, or pass --device cpu.")
    count = wanted or max(len(gpus) // size, 1)
    if (num_idle := len(gpus) - count * size) > 0:
        advice = " --data-parallel-size auto uses more." if num_idle >= size else ""
        logger.warning("%d of the %d visible GPUs will be idle.%s", num_idle, len(gpus), advice)
    if count == 1:
        return options, []
    if num_idle < 0 and (gpus or options.device == "cuda"):
        raise StartupError(
            f"--data-parallel-size {count} needs {count * size} GPUs, and found {len(gpus)}. "
            "Lower it, or show more with `docker run --gpus all` or CUDA_VISIBLE_DEVICES."
        )
    options = replace(options, num_engines=count, host_share_bytes=host_available(count))
    num_cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(num_cores // count or 1)}
    if not gpus:
        return options, [threads] * count
    groups = (",".join(gpus[start : start + size]) for start in range(0, count * size, size))
    options = replace(options, device="cuda")  # Or one whose GPU is missing would use the CPU.
    return options, [threads | {"CUDA_VISIBLE_DEVICES": group} for group in groups]


def _visible_gpus() -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES. As in CUDA, an entry such as -1 ends the list."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return re.findall(r"UUID: (GPU-[\w-]+)", subprocess.getoutput("nvidia-smi -L"))
    names = (name.strip() for name in listed.split(","))
    return list(takewhile(re.compile(r"\d+$|GPU-|MIG-").match, names))
