"""Sums a token's partial results, in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels import tiles
from warpdecode.kernels.launch import Launcher, release, wait
from warpdecode.kernels.products import narrow
from warpdecode.kernels.tiles import cdiv


@triton.jit
def _sum_partials_kernel(
    out, partials, scale, H: tl.constexpr, PARTS: tl.constexpr, ADD: tl.constexpr,
    TILE_N: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, j) owns TILE_N elements of out[t], for out [T, H] and partials [T, PARTS, H]."""
    release(PDL)
    t, n = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    total = tl.zeros((TILE_N,), tl.float32)
    wait(PDL)
    for part in tl.static_range(PARTS):
        total += tl.load(partials + (t * PARTS + part) * H + n, n < H).to(tl.float32)
    total *= scale
    if ADD:
        total += tl.load(out + t * H + n, n < H)
    tl.store(out + t * H + n, narrow(total, out), n < H)


def sum_partials(
    launch: Launcher, out: Tensor, partials: Tensor, scale: float, add: bool = True
) -> None:
    T, num_parts, H = partials.shape
    tile = launch.tile(tiles.sum_partials)
    launch(
        _sum_partials_kernel, (T, cdiv(H, tile.rows)), tile,
        out, partials, scale, H=H, PARTS=num_parts, ADD=add, TILE_N=tile.rows,
    )  # fmt: skip
