"""Lists the (token, expert) pairs that chose each expert, and cuts those groups into tiles.

groups    [E, T] int32: each expert's pairs, as indices into ids [T * K]. counts[e] are written.
schedule  [tiles / SWIZZLE, SWIZZLE, 4] int32: each tile, as `own_tile` returns it
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.ops import Routing
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv

_SWIZZLE = 4
_SCHEDULE_TILE = Tile(warps=1, early=True)


@triton.jit(do_not_specialize=["num_live", "num_tokens"])
def _group_kernel(
    ids, num_live, groups, counts, num_tokens,
    K: tl.constexpr, TILE_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program e lists the pairs that chose expert e, in token order, and leaves padding out."""
    release(PDL)
    expert, count, end = tl.program_id(0), 0, tl.minimum(num_tokens, tl.load(num_live))
    rank = tl.arange(0, triton.next_power_of_2(K))[None, :]
    wait(PDL)
    for first in range(0, end, TILE_T):
        t = first + tl.arange(0, TILE_T)[:, None]
        chosen = tl.load(ids + t * K + rank, (t < end) & (rank < K), -1)
        pair = tl.max(tl.where(chosen == expert, t * K + rank, -1), 1)
        place = count + tl.cumsum((pair >= 0).to(tl.int32), 0) - 1
        tl.store(groups + expert * num_tokens + place, pair, pair >= 0)
        count += tl.sum((pair >= 0).to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["num_tokens"])
def _schedule_kernel(
    counts, schedule, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr, PDL: tl.constexpr
):
    """Program i describes tile i. Those that this routing does not need get no pairs.

    They are spread among the others, since memory would idle during a run of them.
    """
    release(PDL)
    e, most = tl.arange(0, triton.next_power_of_2(E)), tl.num_programs(0)
    wait(PDL)
    sizes = tl.load(counts + e, e < E, 0)
    num_tiles = tl.cdiv(sizes, TILE_T)
    total = tl.sum(num_tiles)
    share = tl.program_id(0).to(tl.int64) * total
    index = tl.where(share % most + total >= most, share // most, total).to(tl.int32)
    before = tl.cumsum(num_tiles, 0) <= index
    expert = tl.sum(before.to(tl.int32))
    offset = (index - tl.sum(tl.where(before, num_tiles, 0))) * TILE_T
    at = schedule + 4 * tl.program_id(0)
    tl.store(at, expert)
    tl.store(at + 1, expert * num_tokens + offset)
    tl.store(at + 2, tl.sum(tl.where(e == expert, sizes, 0)) - offset)
    tl.store(at + 3, tl.sum(tl.where(before, sizes, 0)) + offset)


@triton.jit
def own_tile(schedule, groups):
    """Return the expert, its pairs from this tile on, their count, and that of all earlier pairs.

    The grid is `grid_for`'s, so the programs that read the same weights start together, and all but
    one find them in L2.
    """
    at = schedule + 4 * (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))
    return tl.load(at), groups + tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


def grid_for(schedule: Tensor, num_row_tiles: int) -> tuple[int, int, int]:
    return _SWIZZLE, num_row_tiles, len(schedule)


def mean_group(routing: Routing, num_experts: int, low: int = 8, high: int = 512) -> int:
    """About how many tokens a routed expert gets."""
    (T, K), shared = routing.ids.shape, routing.has_shared
    return bucket(bucket(T) * (K - shared) // (num_experts - shared), low, high)


class Groups(NamedTuple):
    pairs: Tensor
    counts: Tensor
    num_pairs: int

    @classmethod
    def of(cls, launch: Launcher, ids: Tensor, num_experts: int, num_live: Tensor) -> "Groups":
        T, K = ids.shape
        pairs, counts = ids.new_empty(num_experts, T), ids.new_empty(num_experts)
        tile = Tile(tokens=bucket(T, 32), early=True) if T <= 128 else Tile(tokens=512, warps=8)
        grid = (num_experts,)
        launch(_group_kernel, grid, tile, ids, num_live, pairs, counts, T, K=K, TILE_T=tile.tokens)
        return cls(pairs, counts, T * K)

    def schedule(self, launch: Launcher, size: int) -> Tensor:
        """Describe as many tiles of `size` pairs as the worst routing needs."""
        E, T = self.pairs.shape
        most = min(self.num_pairs, (self.num_pairs + (size - 1) * E) // size)
        schedule = self.counts.new_empty(cdiv(most, _SWIZZLE), _SWIZZLE, 4)
        grid = (len(schedule) * _SWIZZLE,)
        launch(_schedule_kernel, grid, _SCHEDULE_TILE, self.counts, schedule, T, E=E, TILE_T=size)
        return schedule
