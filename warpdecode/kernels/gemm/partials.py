"""Sums a token's partial results in a fixed order: its experts, or the splits of a projection."""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, cdiv


@triton.jit(do_not_specialize=["num_live"])
def _sum_partials_kernel(
    out, partials, scale, num_live, H: tl.constexpr, PARTS: tl.constexpr, ADD: tl.constexpr,
    TILE_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, j) owns TILE_N elements of out[t], for out [T, H] and partials [T, PARTS, H]."""
    release(PDL)
    t, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    total, mask = tl.zeros((TILE_N,), tl.float32), n < H
    if num_live is not None:
        mask &= t < tl.load(num_live)
    wait(PDL)
    for part in tl.static_range(PARTS):
        total += tl.load(partials + (t * PARTS + part) * H + n, mask).to(tl.float32)
    total *= scale
    if ADD:
        total += tl.load(out + t * H + n, mask)
    tl.store(out + t * H + n, narrow(total, out), mask)


def sum_partials(
    launch: Launcher, out: Tensor, parts: Tensor, scale: float, add: bool, num_live: Tensor | None
) -> None:
    """Rows from `num_live` on are padding, whose parts were never written. They stay as is."""
    T, num_parts, H = parts.shape
    tile = Tile(rows=1024 // parts.itemsize, warps=2, early=True)  # 16 bytes for each thread.
    launch(
        _sum_partials_kernel, (T, cdiv(H, tile.rows)), tile,
        out, parts, scale, num_live, H=H, PARTS=num_parts, ADD=add, TILE_N=tile.rows,
    )  # fmt: skip
