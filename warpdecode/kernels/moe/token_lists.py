"""Lists which pairs chose each expert, so that no program of shared rows has to search `ids`.

The roster has a line for each woken expert, and more if its pairs do not fit in one:

woken    [lines + 1] int32: each line's expert, and last the number of lines
members  [lines, LINE] int32: each line's pairs, or -1

Every program of it counts all the pairs, which is too slow for many tokens. Those get groups:

groups   [E, T] int32: the pairs that chose each expert, of which counts[e] are written
spans    [bands, BAND, 4] int32: the groups cut into tiles, each as `find_span` describes it
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.loops import dot
from warpdecode.kernels.runtime import tiles
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.warp_decode import tiles as expert_tiles

_BAND = 4


@triton.jit
def _pairs_of(ids, t, num_tokens, expert, K: tl.constexpr):
    """For each token t, return its index into ids [T * K] that names `expert`, and if any does."""
    rank = tl.arange(0, triton.next_power_of_2(K))[None, :]
    pairs = t[:, None] * K + rank
    chosen = tl.load(ids + pairs, (t[:, None] < num_tokens) & (rank < K), -1)
    pair = tl.max(tl.where(chosen == expert, pairs, -1), 1)
    return pair, pair >= 0


@triton.jit(do_not_specialize=["num_live", "num_tokens"])
def _roster_kernel(
    ids, num_live, woken, members, num_tokens,
    E: tl.constexpr, K: tl.constexpr, LINES: tl.constexpr, LINE: tl.constexpr,
    TILE_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program e writes expert e's lines, after those of earlier experts."""
    release(PDL)
    expert, end = tl.program_id(0), tl.minimum(num_tokens, tl.load(num_live))
    PAIRS: tl.constexpr = max(TILE_T * triton.next_power_of_2(K), 16)
    high = tl.arange(0, max(triton.next_power_of_2(E) // 16, 16))[:, None]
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
    first = tl.sum(tl.where(high * 16 + low < expert, tl.cdiv(counts.to(tl.int32), LINE), 0))
    count, i = tl.sum(routed.to(tl.int32)), tl.arange(0, max(TILE_T, LINE))
    num_lines = tl.cdiv(count, LINE)
    members += first * LINE
    tl.store(members + tl.cumsum(routed.to(tl.int32), 0) - 1, pair, routed)
    tl.store(members + i, -1, (i >= count) & (i < num_lines * LINE))
    tl.store(woken + first + i, expert, i < num_lines)
    tl.store(woken + LINES, first + num_lines, expert == E - 1)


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
def find_span(index, counts, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr):
    """Cut every group into spans of TILE_T pairs, and describe the one with this index.

    Return its expert, its start in `groups`, the pairs from there to the group's end (none, if it
    is past the last span), and the pairs of all earlier spans.
    """
    e = tl.arange(0, triton.next_power_of_2(E))
    sizes = tl.load(counts + e, e < E, 0)
    num_spans = tl.cdiv(sizes, TILE_T)
    before = tl.cumsum(num_spans, 0) <= index
    expert = tl.sum(before.to(tl.int32))
    offset = (index - tl.sum(tl.where(before, num_spans, 0))) * TILE_T
    count = tl.sum(tl.where(e == expert, sizes, 0)) - offset
    return expert, expert * num_tokens + offset, count, tl.sum(tl.where(before, sizes, 0)) + offset


@triton.jit
def read_span(spans, index, groups):
    at = spans + 4 * index
    return tl.load(at), groups + tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)


@triton.jit(do_not_specialize=["num_tokens"])
def _spans_kernel(
    counts, spans, num_tokens, E: tl.constexpr, TILE_T: tl.constexpr, PDL: tl.constexpr
):
    """Program i writes span i."""
    wait(PDL)
    fields = find_span(tl.program_id(0), counts, num_tokens, E, TILE_T)
    for i in tl.static_range(4):
        tl.store(spans + 4 * tl.program_id(0) + i, fields[i])


def make_roster(
    launch: Launcher, ids: Tensor, num_experts: int, num_live: Tensor, line: int
) -> tuple[Tensor, Tensor]:
    """Return `woken` and `members`, with `line` pairs to a line."""
    T, K = ids.shape
    tile, most_pairs = launch.tile(expert_tiles.roster, tiles.bucket(T)), tiles.bucket(T) * K
    lines = min(most_pairs, (most_pairs + (line - 1) * num_experts) // line)
    woken, members = ids.new_empty(lines + 1), ids.new_empty(lines, line)
    launch(
        _roster_kernel, (num_experts,), tile, ids, num_live, woken, members, T,
        E=num_experts, K=K, LINES=lines, LINE=line, TILE_T=tile.tokens,
    )  # fmt: skip
    return woken, members


def make_groups(
    launch: Launcher, ids: Tensor, num_experts: int, num_live: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return `groups` and `counts`, of the first `num_live` tokens if that is given."""
    T, K = ids.shape
    groups, counts = ids.new_empty(num_experts, T), ids.new_empty(num_experts)
    tile = launch.tile(expert_tiles.group, tiles.bucket(T, 128, 256))
    launch(
        _group_kernel, (num_experts,), tile,
        ids, num_live, groups, counts, T, K=K, TILE_T=tile.tokens,
    )  # fmt: skip
    return groups, counts


def most_spans(num_pairs: int, num_experts: int, size: int) -> int:
    """Under the worst routing."""
    return num_pairs // size + min(num_experts, num_pairs)


def make_spans(launch: Launcher, counts: Tensor, ids: Tensor, size: int) -> Tensor:
    """Return `spans` of `size` pairs, so that a long prefill's many programs need not search."""
    E, T = len(counts), len(ids)
    num_bands = tiles.cdiv(most_spans(ids.numel(), E, size), _BAND)
    spans = counts.new_empty(num_bands, _BAND, 4)
    launch(_spans_kernel, (num_bands * _BAND,), tiles.SPANS, counts, spans, T, E=E, TILE_T=size)
    return spans
