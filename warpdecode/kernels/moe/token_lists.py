"""For each expert, lists the (token, expert) pairs that chose it, as indices into ids [T * K].

Padded lists put all active experts' pairs together, in tiles. Each program that builds them counts
all the pairs, so they suit few tokens. More get groups, which a schedule may then cut into tiles.

lists     [tiles, TILE_P] int32: each tile's pairs, or -1
owners    [tiles + 1] int32: each tile's expert, and last the number of tiles
groups    [E, T] int32: the pairs that chose each expert, of which counts[e] are written
schedule  [tiles / SWIZZLE, SWIZZLE, 4] int32: each tile, as `find_tile` describes it
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.loops import dot
from warpdecode.kernels.ops import Routing
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv

_SWIZZLE = 4
_SCHEDULE_TILE = Tile(warps=1)


@triton.jit
def _pairs_of(ids, t, num_tokens, expert, K: tl.constexpr):
    """For each token t, return its index into ids [T * K] that names `expert`, and if any does."""
    rank = tl.arange(0, triton.next_power_of_2(K))[None, :]
    pairs = t[:, None] * K + rank
    chosen = tl.load(ids + pairs, (t[:, None] < num_tokens) & (rank < K), -1)
    pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
    return pair, pair >= 0


@triton.jit(do_not_specialize=["num_live", "num_tokens"])
def _padded_lists_kernel(
    ids, num_live, owners, lists, num_tokens,
    E: tl.constexpr, K: tl.constexpr, TILES: tl.constexpr, TILE_P: tl.constexpr,
    TILE_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program e writes expert e's tiles, after those of earlier experts."""
    release(PDL)
    expert, end = tl.program_id(0), tl.minimum(num_tokens, tl.load(num_live))
    PAIRS: tl.constexpr = max(TILE_T * triton.next_power_of_2(K), 16)
    # No program needs the last expert's count.
    high = tl.arange(0, max(triton.next_power_of_2(E - 1) // 16, 16))[:, None]
    low = tl.arange(0, 16)[None, :]
    counts = tl.zeros((high.shape[0], 16), tl.float32)
    wait(PDL)
    pair, routed = _pairs_of(ids, tl.arange(0, TILE_T), end, expert, K)
    # Every expert's count is a small product: matches of the high bits by those of the low four.
    for start in range(0, PAIRS, 512):
        pairs = start + tl.arange(0, min(PAIRS, 512))
        chosen = tl.load(ids + pairs, pairs < end * K, -1)
        highs, lows = chosen[None, :] >> 4 == high, chosen[:, None] & 15 == low
        counts = dot(highs.to(tl.float16), lows.to(tl.float16), counts)
    first = tl.sum(tl.where(high * 16 + low < expert, tl.cdiv(counts.to(tl.int32), TILE_P), 0))
    count, i = tl.sum(routed.to(tl.int32)), tl.arange(0, max(TILE_T, TILE_P))
    num_tiles = tl.cdiv(count, TILE_P)
    lists += first * TILE_P
    tl.store(lists + tl.cumsum(routed.to(tl.int32), 0) - 1, pair, routed)
    tl.store(lists + i, -1, (i >= count) & (i < num_tiles * TILE_P))
    tl.store(owners + first + i, expert, i < num_tiles)
    tl.store(owners + TILES, first + num_tiles, expert == E - 1)


@triton.jit(do_not_specialize=["ids", "num_live", "num_tokens"])
def _group_kernel(
    ids, num_live, groups, counts, num_tokens,
    K: tl.constexpr, TILE_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program e lists the pairs that chose expert e, in token order."""
    expert, count = tl.program_id(0), 0
    end = num_tokens if num_live is None else tl.minimum(num_tokens, tl.load(num_live))
    wait(PDL)
    for first in range(0, end, TILE_T):
        pair, routed = _pairs_of(ids, first + tl.arange(0, TILE_T), end, expert, K)
        place = count + tl.cumsum(routed.to(tl.int32), 0) - 1
        tl.store(groups + expert * num_tokens + place, pair, routed)
        count += tl.sum(routed.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def find_tile(index, counts, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr):
    """Cut every group into tiles of TILE_T pairs, and describe the one with this index.

    Return its expert, its start in `groups`, the pairs from there to the group's end (none, if it
    is past the last tile), and the pairs of all earlier tiles.
    """
    e = tl.arange(0, triton.next_power_of_2(E))
    sizes = tl.load(counts + e, e < E, 0)
    num_tiles = tl.cdiv(sizes, TILE_T)
    before = tl.cumsum(num_tiles, 0) <= index
    expert = tl.sum(before.to(tl.int32))
    offset = (index - tl.sum(tl.where(before, num_tiles, 0))) * TILE_T
    count = tl.sum(tl.where(e == expert, sizes, 0)) - offset
    return expert, expert * num_tokens + offset, count, tl.sum(tl.where(before, sizes, 0)) + offset


@triton.jit
def own_tile(schedule, groups):
    """Return this program's tile, in a grid of (SWIZZLE, tiles of weights, tiles / SWIZZLE).

    So the programs that read the same weights start together, and all but one find them in L2.
    """
    at = schedule + 4 * (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0))
    return tl.load(at), groups + tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit(do_not_specialize=["num_tokens"])
def _schedule_kernel(
    counts, schedule, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr, PDL: tl.constexpr
):
    """Program i describes tile i."""
    wait(PDL)
    fields = find_tile(tl.program_id(0), counts, num_tokens, E, TILE_T)
    for i in tl.static_range(4):
        tl.store(schedule + 4 * tl.program_id(0) + i, fields[i])


def padded_lists(num_tokens: int) -> Tile:
    return Tile(tokens=bucket(num_tokens, 8), warps=8 if num_tokens > 32 else 4)


def group(num_tokens: int) -> Tile:
    return Tile(tokens=128) if num_tokens <= 128 else Tile(tokens=512, warps=8)


def mean_group(routing: Routing, num_experts: int, low: int = 8, high: int = 512) -> int:
    """About how many tokens a routed expert gets."""
    (T, K), shared = routing.ids.shape, routing.has_shared
    return bucket(bucket(T) * (K - shared) // (num_experts - shared), low, high)


def make_padded_lists(
    launch: Launcher, ids: Tensor, num_experts: int, num_live: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """Return `owners` and `lists`, with `size` pairs in each tile."""
    T, K = ids.shape
    tile, most_pairs = launch.tile(padded_lists, bucket(T)), bucket(T) * K
    count = min(most_pairs, (most_pairs + (size - 1) * num_experts) // size)
    owners, lists = ids.new_empty(count + 1), ids.new_empty(count, size)
    launch(
        _padded_lists_kernel, (num_experts,), tile, ids, num_live, owners, lists, T,
        E=num_experts, K=K, TILES=count, TILE_P=size, TILE_T=tile.tokens,
    )  # fmt: skip
    return owners, lists


def make_groups(
    launch: Launcher, ids: Tensor, num_experts: int, num_live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `groups` and `counts`, of the first `num_live` tokens if that is given."""
    T, K = ids.shape
    groups, counts = ids.new_empty(num_experts, T), ids.new_empty(num_experts)
    tile = launch.tile(group, bucket(T, 128, 256))
    launch(
        _group_kernel, (num_experts,), tile,
        ids, num_live, groups, counts, T, K=K, TILE_T=tile.tokens,
    )  # fmt: skip
    return groups, counts


def most_tiles(num_pairs: int, num_experts: int, size: int) -> int:
    """The number of tiles of `size` pairs under the worst routing."""
    return num_pairs // size + min(num_experts, num_pairs)


def make_schedule(launch: Launcher, counts: Tensor, ids: Tensor, size: int) -> Tensor:
    """Describe tiles of `size` pairs, so that a long prefill's many programs need not search."""
    E, T = len(counts), len(ids)
    schedule = counts.new_empty(cdiv(most_tiles(ids.numel(), E, size), _SWIZZLE), _SWIZZLE, 4)
    grid = (len(schedule) * _SWIZZLE,)
    launch(_schedule_kernel, grid, _SCHEDULE_TILE, counts, schedule, T, E=E, TILE_T=size)
    return schedule
