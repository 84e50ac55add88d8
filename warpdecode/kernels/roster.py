"""Lists which pairs chose each expert, so that no program of shared rows has to search `ids`.

The roster has a line for each woken expert, and more if its pairs do not fit in one:

woken    [tiles of tokens, lines + 1] int32: each line's expert, and last the number of lines
members  [tiles of tokens, lines, LINE] int32: each line's pairs, or -1
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels import tiles
from warpdecode.kernels.launch import Launcher, release, wait
from warpdecode.kernels.products import dot
from warpdecode.kernels.routing import pairs_of
from warpdecode.kernels.tiles import cdiv


@triton.jit(do_not_specialize=["num_live", "num_tokens"])
def _roster_kernel(
    ids, num_live, woken, members, num_tokens,
    E: tl.constexpr, K: tl.constexpr, LINES: tl.constexpr, LINE: tl.constexpr,
    TILE_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (e, i) writes expert e's lines for token tile i, after those of earlier experts."""
    release(PDL)
    expert, tile = tl.program_id(0), tl.program_id(1)
    end = tl.minimum(tl.minimum(num_tokens, tl.load(num_live)), (tile + 1) * TILE_T)
    t = tile * TILE_T + tl.arange(0, TILE_T)
    PAIRS: tl.constexpr = max(TILE_T * triton.next_power_of_2(K), 16)
    high = tl.arange(0, max(triton.next_power_of_2(E) // 16, 16))[:, None]
    low = tl.arange(0, 16)[None, :]
    counts = tl.zeros((high.shape[0], 16), tl.float32)
    wait(PDL)
    pair, routed = pairs_of(ids, t, end, expert, K)
    # Every expert's count is a small product: matches of the high bits by those of the low four.
    for start in range(0, PAIRS, 512):
        pairs = tile * TILE_T * K + start + tl.arange(0, min(PAIRS, 512))
        chosen = tl.load(ids + pairs, pairs < end * K, -1)
        highs, lows = chosen[None, :] >> 4 == high, chosen[:, None] & 15 == low
        counts = dot(highs.to(tl.float16), lows.to(tl.float16), counts)
    first = tl.sum(tl.where(high * 16 + low < expert, tl.cdiv(counts.to(tl.int32), LINE), 0))
    count, i = tl.sum(routed.to(tl.int32)), tl.arange(0, max(TILE_T, LINE))
    num_lines = tl.cdiv(count, LINE)
    members += (tile * LINES + first) * LINE
    tl.store(members + tl.cumsum(routed.to(tl.int32), 0) - 1, pair, routed)
    tl.store(members + i, -1, (i >= count) & (i < num_lines * LINE))
    tl.store(woken + tile * (LINES + 1) + first + i, expert, i < num_lines)
    tl.store(woken + tile * (LINES + 1) + LINES, first + num_lines, expert == E - 1)


def make_roster(
    launch: Launcher, ids: Tensor, num_experts: int, num_live: Tensor, line: int
) -> tuple[Tensor, Tensor, int]:
    """Return `woken` and `members`, with `line` pairs to a line, and the tokens in a tile."""
    T, K = ids.shape
    tile = launch.tile(tiles.roster, tiles.bucket(T))
    num_tiles, most_pairs = cdiv(T, tile.tokens), min(tiles.bucket(T), tile.tokens) * K
    lines = min(most_pairs, (most_pairs + (line - 1) * num_experts) // line)
    woken, members = ids.new_empty(num_tiles, lines + 1), ids.new_empty(num_tiles, lines, line)
    launch(
        _roster_kernel, (num_experts, num_tiles), tile, ids, num_live, woken, members, T,
        E=num_experts, K=K, LINES=lines, LINE=line, TILE_T=tile.tokens,
    )  # fmt: skip
    return woken, members, tile.tokens
