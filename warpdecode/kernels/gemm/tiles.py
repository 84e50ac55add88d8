"""The tiles that every matrix product starts from, and the rules for dense projections."""

from dataclasses import replace

import torch

from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.tiles import Tile, at_most, bucket, cdiv
from warpdecode.weights.formats import Format


def slice_of(width: int, high: int) -> int:
    """The widest slice that divides a row, or for odd widths one that wastes little."""
    return min(max(width & -width, bucket(width // 8, 16)), high)


def piece(width: int, format: Format, most_bytes: int) -> int:
    """The columns that a warp loads at once: a multiple of 64 bytes, which wastes the least."""
    unit = 512 // format.bits
    count, most = cdiv(width, unit), min(most_bytes // 64, 512 // unit)
    sizes = range(most, most // 2, -1) if count > most else [count]
    return unit * min(sizes, key=lambda size: -count % size)


def in_registers(row_size: int, depth: int, per_thread: int) -> Tile:
    """A tile whose whole rows fit in registers, at about `per_thread` values for each thread."""
    warps = bucket(row_size // (32 * 96), 4, 16)
    rows = at_most(32 * warps * per_thread // row_size, 64)
    return Tile(rows=rows, depth=depth, warps=warps, form="per_token")


def for_format(tile: Tile, format: Format) -> Tile:
    """Fit a tile in shared memory to a packed format, whose decoding takes registers too."""
    if format.bits == 16:
        return tile
    if tile.rows == 128:
        tile = replace(tile, warps=8)
    if format.scale_dtype == torch.float32:
        # A slice is one block, whose sum is scaled as a whole.
        return replace(tile, depth=format.block_columns, tokens=min(tile.tokens, 16 * tile.warps))
    return tile if tile.tokens > 64 else replace(tile, depth=max(tile.depth, 128))


def wide_tile(format: Format) -> Tile:
    """A packed weight decoded once for 256 tokens. Two programs on an SM take turns to decode."""
    return Tile(64, in_one_block(64, format), tokens=256, stages=3, registers=255, form="tma")


def in_one_block(depth: int, format: Format) -> int:
    return min(depth, format.block_columns) if format.scale_dtype == torch.float32 else depth


def norm(width: int) -> Tile:
    return replace(in_registers(width, slice_of(width, 4096), 1), early=True)


def projection(num_tokens: int, num_rows: int, width: int, format: Format, card: Card) -> Tile:
    # The largest have 512 routed experts and a shared one.
    is_router = num_rows <= 2 * card.num_sms or (num_rows % 2 == 1 and num_rows <= 513)
    # A mix of Qwen4's streams suits cuBLAS, but padding for a graph would reorder cuBLAS's sums.
    is_router &= width < 8192 or num_tokens <= 2048
    is_tall = 64 <= num_rows // card.num_sms <= 128  # Like a hybrid model's input projections.
    # FP4 is bound by decoding, not by memory, and a prefetch only gets in its way.
    ahead = 0 if format.bits == 4 or is_tall else 4
    if is_router:  # The more tokens, the likelier that one will choose the experts that it fetches.
        ahead = min(num_tokens, 16) if num_tokens >= 8 else 0
    # A head has programs enough to fill the card with MMAs, which leave FP4 less to compute.
    is_lone_fp4_head = num_tokens == 1 and format.bits == 4 and num_rows >= 2**15
    if (num_tokens == 1 and not is_lone_fp4_head) or (is_router and num_tokens <= 8):
        tile = in_registers(width, slice_of(width, 4096), 64 if format.bits == 16 else 128)
        per_sm = round(num_rows / card.num_sms) if is_router else num_rows // card.num_sms
        rows, warps = min(max(tile.rows, 2), bucket(per_sm, 1 + (num_tokens == 1))), tile.warps
        if not is_router and (format.bits, rows, warps) in ((8, 8, 4), (16, 2, 4)):
            rows, warps = 4, 4 * warps // rows  # The same share for each thread, and faster.
        # Given no limit on Blackwell, ptxas spills these to stay within 72 or 96 registers.
        spills = (format.bits, rows) == (16, 8) or (format.bits < 16 and width >= 8192)
        registers = 128 if card.is_blackwell and spills else None
        early = is_router or format.bits == 4 or (is_tall and (format.bits, width) == (16, 2048))
        return replace(tile, rows=rows, warps=warps, registers=registers, early=early, ahead=ahead)
    if num_tokens <= (128 if is_router else 16):
        takes_two = is_lone_fp4_head or (is_tall and format.bits > 4)
        warps = 2 if takes_two else 4 if num_rows >= 32 * card.num_sms else 8
        at_once = warps == 8 and width <= 4096  # With no second round, a piece may be wider.
        depth = piece(cdiv(width, warps), format, 1024 if at_once else 256)
        ahead = ahead if warps == 8 else ahead // 2
        return Tile(16, depth, tokens=8, warps=warps, early=is_router, ahead=ahead, form="mma")
    if format.bits == 16 and num_tokens > 128 and num_rows * width >= 2**20 and not is_router:
        return Tile(form="cublas")
    is_aligned = num_rows % 16 == width % 8 == 0
    if format.bits < 16 and num_tokens > 128 and is_aligned and card.has_tma:
        return _tma(num_tokens, num_rows, width, format, card)
    tile = tiled_projection(num_tokens, num_rows, width, format, card)
    if tile.splits > 1 and tile.tokens == 128 and _spills_sooner(format, card):
        return replace(tile, registers=255)
    if (tile.rows, tile.tokens) == (128, 32) and num_rows % 128 and _spills_sooner(format, card):
        return replace(tile, registers=128)  # A head's shard, whose last tile needs a mask.
    if card.is_blackwell and width == 3 * tile.depth * tile.splits:
        return replace(tile, registers=255)  # Three slices would spill likewise.
    return tile


def _spills_sooner(format: Format, card: Card) -> bool:
    """On Blackwell, a sum leaves tensor memory for the registers to take each block's scale."""
    return card.is_blackwell and format.scale_dtype == torch.float32


def _tma(num_tokens: int, num_rows: int, width: int, format: Format, card: Card) -> Tile:
    tile = wide_tile(format)
    # FP8 is cheap to decode, so a short prefill divides it among more programs, and pads less.
    if format.bits == 8 and (num_tokens <= 2048 or _spills_sooner(format, card)):
        tile = replace(tile, depth=in_one_block(128, format), tokens=128)
    return _split(tile, width, min(2 * card.num_sms // _programs(tile, num_tokens, num_rows), 4))


def tiled_projection(
    num_tokens: int, num_rows: int, width: int, format: Format, card: Card
) -> Tile:
    tokens = min(num_tokens, 128)
    if num_rows * num_tokens // tokens >= (96 if tokens > 64 else 256) * card.num_sms:
        rows = 128 if num_rows % 16 == 0 else 64  # Unaligned stores take more registers.
        tile = Tile(rows, depth=64, tokens=tokens, warps=8 if tokens > 64 else 4, stages=3)
        return for_format(tile, format)
    if num_tokens == 128 and num_rows % 128 == 0:  # Each weight is read and decoded once.
        tile, per_sm = Tile(rows=128, depth=128, tokens=128, warps=8, stages=3), 1
    else:
        tokens = min(tokens, 32 if num_rows % 64 else 64)
        is_output = width // 4 < num_rows < width  # Its few programs keep more in flight.
        stages = 4 if is_output and format.bits == 16 and tokens == 32 else 3
        tile, per_sm = Tile(rows=64, depth=128, tokens=tokens, stages=stages), 4
    tile = for_format(tile, format)
    room = per_sm * card.num_sms // _programs(tile, num_tokens, num_rows)
    return _split(tile, width, min(room, 8))


def _programs(tile: Tile, num_tokens: int, num_rows: int) -> int:
    return cdiv(num_rows, tile.rows) * (num_tokens // tile.tokens)


def _split(tile: Tile, width: int, most: int) -> Tile:
    """Split each sum among up to `most` programs, in whole slices."""
    slices = width // tile.depth if width % tile.depth == 0 else 1
    return replace(tile, splits=at_most(most, slices & -slices))
