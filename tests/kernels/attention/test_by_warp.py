"""Token attention in which each warp takes a page, and the rule that chooses it."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.rig import Rig, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.steps import Step
from warpdecode.kernels.attention import paged
from warpdecode.kernels.attention.tiles import token_attention
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.tiles import tile_name

H100, B200 = make_card("", (9, 0), 132, 227 << 10), make_card("", (10, 0), 148, 227 << 10)
# With two splits of the cache: none, a page's and a tile's edges, and one to four tiles for each.
STEP = Step((0, 1, 16, 64, 65, 200, 300, 490))


@pytest.mark.parametrize("itemsize", [2, 1], ids=["bf16", "fp8"])
@pytest.mark.parametrize(("group", "head_dim"), [(8, 128), (3, 128), (8, 256)])
def test_it_matches_its_twin_where_unwritten_memory_holds_nan(
    group, head_dim, itemsize, triton_kernels, triton_device, monkeypatch
):
    new_parts = paged._new_parts
    monkeypatch.setattr(
        paged, "_new_parts", lambda *args: [t.fill_(math.nan) for t in new_parts(*args)]
    )
    sizes = STEP.num_rows, 1, group, head_dim, itemsize
    tile = replace(token_attention(*sizes, H100), splits=3)
    name = tile_name(token_attention, *sizes, triton_kernels.launch.card)
    kernels = triton_kernels.with_tiles({name: tile})
    torch.manual_seed(0)
    shape = shape_of(32, group, 1, head_dim, num_experts=2, top_k=1, expert_width=8, vocab_size=8)
    attend = Rig(shape, triton_device, fp8_cache=itemsize == 1).ops(STEP)["rope + attention"]
    pairs = zip(attend(kernels), attend(ReferenceKernels()), strict=True)
    assert all(row_error(*pair) <= TOLERANCE for pair in pairs)
    assert tile.form == "mma" and tile in kernels.launch.chosen.values()


@pytest.mark.parametrize(
    ("num_kv_heads", "head_dim", "itemsize", "card", "expected"),
    [
        (4, 128, 2, H100, {8: 13}),
        (2, 256, 2, H100, {8: 17, 16: 9}),
        (4, 128, 1, H100, {1: 128, 8: 17, 16: 9, 32: 8}),
        (2, 256, 1, H100, {1: 128, 8: 17, 16: 9, 32: 8}),
        (4, 128, 2, B200, {}),
        (4, 64, 1, H100, {}),
    ],
)
def test_it_serves_the_fp8_cache_and_bf16_batches_that_fit_the_card_at_once(
    num_kv_heads, head_dim, itemsize, card, expected
):
    sizes = num_kv_heads, 8, head_dim, itemsize, card
    tiles = {num_rows: token_attention(num_rows, *sizes) for num_rows in (1, 8, 16, 32)}
    assert {n: tile.splits for n, tile in tiles.items() if tile.form == "mma"} == expected
