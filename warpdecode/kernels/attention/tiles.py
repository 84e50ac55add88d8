"""Rules for the tiles of the kernels in `paged.py`."""

from dataclasses import replace

from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv

_MOST_ROUNDS = 8  # Bounds the memory for the splits' results.
_SPLIT_COST = 256  # Starting a program and merging its result take as long as this much context.


def rows_attention(
    num_tokens: int, num_kv_heads: int, group: int, head_dim: int, itemsize: int,
    has_drafts: bool, card: Card,
) -> Tile:  # fmt: skip
    """The largest that fits in the card's registers and shared memory, and its most splits."""
    rows = bucket(num_tokens * group, 32)
    if head_dim <= 128:  # The wide slice only just fits Hopper. It spills elsewhere, and for FP8.
        is_wide = card.is_hopper and itemsize == 2 and rows > 128
        tile = Tile(rows=128, depth=128 if is_wide else 64, warps=8, stages=5 if is_wide else 3)
    elif card.is_hopper and has_drafts and (head_dim, itemsize) == (256, 2) and rows <= 64:
        tile = Tile(rows, depth=32, stages=5)  # The room saved holds more slices.
    elif card.is_hopper:
        tile = Tile(rows=128, depth=32 * itemsize, warps=8, stages=3)
    elif card.has_tensor_memory:
        tile = Tile(rows=64, depth=64, warps=8, stages=3)
    else:
        tile = Tile(rows=64, depth=32, stages=2)
    room = card.num_sms // (num_kv_heads * cdiv(num_tokens * group, tile.rows))
    # Given no limit on Blackwell, ptxas spills small heads to stay within 128 registers.
    registers = 255 if card.is_blackwell and head_dim <= 64 else None
    return replace(tile, splits=bucket(room, 8, 64), registers=registers)


def fastest_splits(num_programs: int, context: int, most: int, card: Card) -> int:
    """An SM runs one program at a time, so the last round of them should be nearly full."""
    most = max(min(most, _MOST_ROUNDS * card.num_sms // num_programs), 1)
    rounds = {n: cdiv(n * num_programs, card.num_sms) for n in range(1, most + 1)}
    return min(rounds, key=lambda n: rounds[n] * (context / n + _SPLIT_COST))


def token_attention(
    num_tokens: int, num_kv_heads: int, group: int, head_dim: int, itemsize: int, card: Card
) -> Tile:
    """The MMA form is in `by_warp.py`. The tiled one, `softmax.absorb_token`, takes any heads."""
    # At least 8 splits, or one long context among short ones would hold up the whole batch.
    most = 64 if head_dim <= 128 else 128  # Models with wide heads have only two KV heads.
    splits = bucket(3 * card.num_sms // (num_tokens * num_kv_heads), 8, most)
    depth = 32 if head_dim <= 128 else 16
    # Four programs fit on an SM. Given no limit, ptxas may spill to that end, except on Hopper.
    may_spill = head_dim == 128 and group <= 16 and not card.is_hopper
    registers = 128 if may_spill or (head_dim > 128 and group <= 8) else None
    tile = Tile(rows=bucket(group, 8), depth=depth, splits=splits, early=True)
    programs = num_tokens * num_kv_heads * splits
    # Many rounds of programs gain more from L1 than the first one does from an early start.
    tile = replace(tile, alone=programs > 12 * card.num_sms)
    if group <= 8 and head_dim >= 128:  # More heads spill, and smaller ones fill no load.
        per_sm, limit = (2, 255) if head_dim > 128 else (4, 128) if itemsize == 1 else (3, 168)
        # One round of programs fills the card, besides the first split's, which end at once.
        filling = 1 + per_sm * card.num_sms // (num_tokens * num_kv_heads)
        # BF16 gains only where rows share pages. It loses on one row, and spills on Blackwell.
        if itemsize == 1 or (itemsize == 2 and card.is_hopper and min(num_tokens, filling) >= 8):
            splits = min(max(filling, 8), 128)
            return replace(tile, depth=64, splits=splits, registers=limit, form="mma")
    if programs > 2 * card.num_sms:
        return replace(tile, registers=registers)
    # Few programs need wide slices to keep memory busy. With many heads, FP8 would then spill.
    if itemsize == 1 and group > 8:
        return replace(tile, splits=2 * splits)
    return replace(tile, depth=2 * depth, warps=8 if itemsize == 2 and head_dim == 128 else 4)


def chosen_attention(
    num_tokens: int, num_kv_heads: int, group: int, head_dim: int, num_groups: int, card: Card
) -> Tile:
    splits = min(max(2 * card.num_sms // (num_tokens * num_kv_heads), 1), cdiv(num_groups, 8))
    return Tile(bucket(group, 8), depth=32, splits=splits, stages=3)


def merge_tile(num_rows: int, num_splits: int, head_dim: int, card: Card) -> Tile:
    """A row is one token's head. After many, the projection gains nothing by starting early."""
    depth = min(head_dim, bucket(1024 // num_splits, 16))
    return Tile(depth=depth, warps=1, early=num_rows <= 4 * card.num_sms)
