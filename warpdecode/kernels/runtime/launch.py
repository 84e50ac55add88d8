"""Launches Triton kernels, and orders them under programmatic dependent launch (PDL).

With PDL a kernel starts while the ones before it still run. So every program calls `wait` before
it writes anything, or reads anything that the step computes. Weights, the batch's own tensors and
the KV of earlier steps may be read earlier, which hides their latency. Only DeltaNet's update
after drafts also writes earlier, and says why it may. Sparse attention reads its choice early, as
the kernel between them, in `rope.py`, does not `release`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.tiles import Tile, tile_name


def run_kernel(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    kernel.run(*args, grid=grid, warmup=False, **options)


@dataclass(frozen=True, slots=True)
class Launcher:
    card: Card
    tuned: Mapping[str, Tile] = field(default_factory=dict)  # By `tile_name`. They beat the rules.
    run: Callable[..., None] = run_kernel
    chosen: dict[tuple[Any, ...], Tile] = field(default_factory=dict, init=False)

    def tile(self, rule: Callable[..., Tile], *args: Any) -> Tile:
        if (tile := self.chosen.get(key := (rule, *args))) is None:
            tile = self.tuned.get(tile_name(*key)) or rule(*args).within(self.card.shared_bytes)
            self.chosen[key] = tile
        return tile

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], tile: Tile, *args: Any, **constants: Any
    ) -> None:
        pdl = self.card.has_pdl
        self.run(
            kernel, grid, *args, **constants, PDL=pdl * (1 + tile.early),
            launch_pdl=pdl and not tile.alone,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
        )  # fmt: skip


@triton.jit
def release(PDL: tl.constexpr):
    """If the tile says `early`, let the next kernel start now, to load its weights meanwhile."""
    if PDL == 2:
        gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr):
    """Block until every earlier kernel has finished, then let the next one start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(data, size, PDL: tl.constexpr):
    """Ask for this program's `size` bytes to be brought into L2, as cards with PDL can."""
    if PDL and data is not None:
        tl.inline_asm_elementwise(
            """{
            .reg .pred first;
            mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0;
            @first cp.async.bulk.prefetch.L2.global [$1], $2;
            }""",
            "=&r,l,r", [data.to(tl.int64) + tl.program_id(0).to(tl.int64) * size, size],
            tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
