"""A kernel's tile, and the arithmetic of the rules that choose one. Each rule is by its kernel.

A rule sees a token count only through `bucket`. So warming up each power of two compiles every
variant, and a padded CUDA graph runs the same code as the unpadded step. The rules' constants were
swept on an H100, and `warpdecode tune` replaces their choices with those that it measures.
It files them by the rule's arguments, so a rule also takes sizes that only tell models apart.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

from warpdecode.kernels.runtime.card import Card
from warpdecode.weights.formats import Format

# How a kernel multiplies: one token by whole rows on CUDA cores, `mma.sync` straight from memory,
# tiles in shared memory, the same fetched by the Tensor Memory Accelerator (TMA), cuBLAS, or
# tiles of codes that stay packed, on the FP8 and FP4 tensor cores.
Form = Literal["per_token", "mma", "tiled", "tma", "cublas", "scaled"]


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int = 1  # Weight rows, heads or queries that a program owns.
    depth: int = 1  # A slice of the axis that is summed over.
    tokens: int = 1
    tail: int = 0  # A narrower tile of tokens, for the last few of a group.
    splits: int = 1  # Programs that each take a part of one sum.
    warps: int = 4
    stages: int = 1  # Slices in flight through shared memory.
    # For each thread. If it is not told, ptxas may spill a few to fit one more program on an SM.
    registers: int | None = None
    matrices: int = 1  # Gate and up are two.
    early: bool = False  # Whether the next kernel may start before this one's inputs are ready.
    # Whether it starts only on an idle card. A kernel that overlaps the one before it inherits that
    # one's division of on-chip memory, which may leave it little L1.
    alone: bool = False
    ahead: int = 0  # MiB of weights to prefetch into L2.
    form: Form = "tiled"
    run: int = 1  # Tiles of rows that a program takes in turn, through one pipeline.

    def within(self, shared_bytes: int) -> "Tile":
        row_bytes = min(self.depth, 128) if self.form == "scaled" else 2 * self.depth
        stage_bytes = row_bytes * (self.matrices * self.rows + self.tokens)
        return replace(self, stages=min(self.stages, max(shared_bytes // stage_bytes, 2)))


def tile_name(rule: Callable[..., Tile], *args: Any) -> str:
    plain = (a.num_sms if isinstance(a, Card) else a for a in args)
    words = (f"{a.name}/{a.block_columns}" if isinstance(a, Format) else str(a) for a in plain)
    return " ".join([rule.__name__, *words])


def cdiv(a: int, b: int) -> int:
    """Triton's own takes microseconds on the host, and a short prefill is bound by its launches."""
    return -(-a // b)


def bucket(n: int, low: int = 1, high: int = 2**30) -> int:
    """Round n up to a power of two, then clamp it."""
    return min(max(1 << max(n - 1, 0).bit_length(), low), high)


def at_most(n: int, high: int) -> int:
    """Round n down to a power of two, from 1 to `high`."""
    return bucket(n + 1, 2, 2 * high) // 2
