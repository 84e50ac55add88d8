"""Compiles kernel variants on every core, ahead of their first launch."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import triton

from warpdecode.kernels.triton_ops import TritonKernels


@contextmanager
def compiling(kernels: TritonKernels) -> Iterator[TritonKernels]:
    """Yield kernels that compile instead of running, so that their results are junk.

    A variant that fails is left to raise its error when it is launched.
    """
    variants = set()

    def submit(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        variants.add(kernel.warmup(*args, grid=grid, **options))

    def build_launcher(variant: Any) -> None:
        """Only into the cache: launchers share a module, so threads that load them mix them up."""
        with suppress(Exception):
            binary = variant.result() if isinstance(variant, triton.FutureKernel) else variant
            triton.runtime.driver.active.launcher_cls(binary.src, binary.metadata)

    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "compile") as pool:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield replace(kernels, launch=replace(kernels.launch, run=submit))
        list(pool.map(build_launcher, variants))
