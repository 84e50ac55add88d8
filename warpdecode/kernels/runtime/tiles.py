"""Rules that choose each kernel's tile from the shapes, the format and the card's SM count.

A rule sees a token count only through `bucket`. So warming up each power of two compiles every
variant, and a padded CUDA graph runs the same code as the unpadded step. The rules' constants were
swept on an H100, and `warpdecode tune` replaces their choices with those that it measures.
It files them by the rule's arguments, so a rule also takes sizes that only tell models apart.
The expert layer's rules are in `expert_tiles`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from warpdecode.weights.formats import Format

# How a kernel multiplies: whole rows on CUDA cores, `fragments`, tiles in shared memory, the same
# with the tokens fetched by the bulk copy engine (TMA), or cuBLAS.
Form = Literal["rows", "fragments", "tiles", "bulk", "cublas"]


@dataclass(frozen=True, slots=True)
class Tile:
    rows: int = 1  # Weight rows, heads or queries that a program owns.
    depth: int = 1  # A slice of the axis that is summed over.
    tokens: int = 1
    tail: int = 0  # A narrower tile of tokens, for the last few of a group.
    splits: int = 1  # Programs that share one sum.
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
    form: Form = "tiles"

    def within(self, shared_bytes: int) -> "Tile":
        stage_bytes = 2 * self.depth * (self.matrices * self.rows + self.tokens)
        return replace(self, stages=min(self.stages, max(shared_bytes // stage_bytes, 2)))


COPY_OUT = Tile(rows=32)
FOLD = Tile(rows=16)
SPANS = Tile(warps=1)


def tile_name(rule: Callable[..., Tile], *args: Any) -> str:
    words = (f"{a.name}/{a.block_columns}" if isinstance(a, Format) else str(a) for a in args)
    return " ".join([rule.__name__, *words])


def cdiv(a: int, b: int) -> int:
    """Triton's own takes microseconds on the host, and a short prefill is bound by its launches."""
    return -(-a // b)


def bucket(n: int, low: int = 1, high: int = 2**30) -> int:
    """Round n up to a power of two, then clamp it."""
    return min(max(1 << max(n - 1, 0).bit_length(), low), high)


def _at_most(n: int, high: int) -> int:
    """Round n down to a power of two, from 1 to `high`."""
    return bucket(n + 1, 2, 2 * high) // 2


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
    rows = _at_most(32 * warps * per_thread // row_size, 64)
    return Tile(rows=rows, depth=depth, warps=warps, form="rows")


def for_format(tile: Tile, format: Format) -> Tile:
    """Fit a tile in shared memory to a packed format, whose decoding takes registers too."""
    if format.bits == 16:
        return tile
    if tile.matrices == 2:
        tile = replace(tile, tokens=min(tile.tokens, 64), warps=4, stages=3)
    if tile.rows == 128:
        tile = replace(tile, warps=8)
    if format.scale_dtype == torch.float32:
        # A slice is one block, whose sum is scaled as a whole.
        return replace(tile, depth=format.block_columns, tokens=min(tile.tokens, 16 * tile.warps))
    return tile if tile.tokens > 64 else replace(tile, depth=max(tile.depth, 128))


def wide(format: Format) -> Tile:
    """A packed weight decoded once for 256 tokens. Two programs on an SM take turns to decode."""
    return Tile(rows=64, depth=in_one_block(64, format), tokens=256, stages=3, registers=255)


def in_one_block(depth: int, format: Format) -> int:
    return min(depth, format.block_columns) if format.scale_dtype == torch.float32 else depth


def norm(width: int) -> Tile:
    return replace(in_registers(width, slice_of(width, 4096), 1), early=True)


def rope(group: int) -> Tile:
    return Tile(warps=bucket(group // 8, 1, 8))


def top_k() -> Tile:
    return Tile(warps=1, early=True)


def sum_partials(itemsize: int) -> Tile:
    return Tile(rows=1024 // itemsize, warps=2, early=True)  # 16 bytes for each thread.


def projection(
    num_tokens: int, num_rows: int, width: int, format: Format, generation: int, num_sms: int
) -> Tile:
    is_router = num_rows <= 2 * num_sms
    if num_tokens == 1 or (is_router and num_tokens <= 8):
        tile = in_registers(width, slice_of(width, 4096), 64 if format.bits == 16 else 128)
        rows = min(max(tile.rows, 2), bucket(num_rows // num_sms))
        # FP4 is bound by decoding, not by memory, and a prefetch only gets in its way.
        ahead = 0 if is_router or format.bits == 4 else 4
        return replace(tile, rows=rows, early=is_router, ahead=ahead)
    if num_tokens <= (128 if is_router else 16):
        warps = 4 if num_rows >= 32 * num_sms else 8
        # With no second round, a piece may be twice as wide.
        at_once = warps == 8 and width <= 4096
        depth = piece(cdiv(width, warps), format, 512 if at_once else 256)
        ahead = 0 if is_router or format.bits == 4 else 2
        if num_tokens >= 32:  # These wake most experts, so the first few load before the choice.
            ahead = 16
        return Tile(rows=16, tokens=8, depth=depth, warps=warps, ahead=ahead, form="fragments")
    if format.bits == 16 and num_tokens > 128 and num_rows * width >= 2**20 and not is_router:
        return Tile(form="cublas")
    is_aligned = num_rows % 16 == width % 8 == 0
    if format.bits < 16 and num_tokens > 128 and is_aligned and has_bulk(generation):
        return _bulk(num_tokens, num_rows, width, format, generation, num_sms)
    tile = _matmul(num_tokens, num_rows, width, format, num_sms)
    if tile.splits > 1 and tile.tokens == 128 and _spills_sooner(format, generation):
        return replace(tile, registers=255)
    return tile


def _spills_sooner(format: Format, generation: int) -> bool:
    """On Blackwell, a sum leaves tensor memory for the registers to take each block's scale."""
    return generation >= 10 and format.scale_dtype == torch.float32


def has_bulk(generation: int) -> bool:
    """Earlier cards have no copy engine, and later consumer cards no room for its wide tiles."""
    return generation in (9, 10)


def _bulk(
    num_tokens: int, num_rows: int, width: int, format: Format, generation: int, num_sms: int
) -> Tile:
    tile = replace(wide(format), form="bulk")
    # Two programs fit on an SM. FP8 is cheap to decode, so where wide tiles would leave much of a
    # round idle, it shares the work among more programs.
    load = _programs(tile, num_tokens, num_rows) / num_sms
    if format.bits == 8 and (load <= 1 or 2 < load < 3 or _spills_sooner(format, generation)):
        tile = replace(tile, depth=in_one_block(128, format), tokens=128)
    return _split(tile, width, min(2 * num_sms // _programs(tile, num_tokens, num_rows), 4))


def _matmul(num_tokens: int, num_rows: int, width: int, format: Format, num_sms: int) -> Tile:
    tokens = min(num_tokens, 128)
    if num_rows * num_tokens // tokens >= (96 if tokens > 64 else 256) * num_sms:
        rows = 128 if num_rows % 16 == 0 else 64  # Unaligned stores take more registers.
        tile = Tile(rows, depth=64, tokens=tokens, warps=8 if tokens > 64 else 4, stages=3)
        return for_format(tile, format)
    if num_tokens == 128 and num_rows % 128 == 0:  # Each weight is read and decoded once.
        tile, per_sm = Tile(rows=128, depth=128, tokens=128, warps=8, stages=3), 1
    else:
        tokens = min(tokens, 32 if num_rows % 64 else 64)
        tile, per_sm = Tile(rows=64, depth=128, tokens=tokens, stages=3), 4
    tile = for_format(tile, format)
    return _split(tile, width, min(per_sm * num_sms // _programs(tile, num_tokens, num_rows), 8))


def _programs(tile: Tile, num_tokens: int, num_rows: int) -> int:
    return cdiv(num_rows, tile.rows) * (num_tokens // tile.tokens)


def _split(tile: Tile, width: int, most: int) -> Tile:
    """Share each sum among up to `most` programs, in whole slices."""
    slices = width // tile.depth if width % tile.depth == 0 else 1
    return replace(tile, splits=_at_most(most, slices & -slices))


def rows_attention(
    num_tokens: int, num_kv_heads: int, group: int, itemsize: int, generation: int, num_sms: int
) -> Tile:
    splits = _at_most(num_sms // (num_kv_heads * cdiv(num_tokens * group, 128)), 32)
    # The wide slice only just fits in Hopper's registers. It spills elsewhere, and for FP8.
    depth = 128 if generation == 9 and itemsize == 2 and splits == 1 else 64
    return Tile(rows=128, depth=depth, splits=splits, warps=8, stages=5 if depth == 128 else 3)


def token_attention(
    num_tokens: int, num_kv_heads: int, group: int, itemsize: int, num_sms: int
) -> Tile:
    # At least 8 splits, or one long context among short ones would hold up the whole batch.
    splits = bucket(3 * num_sms // (num_tokens * num_kv_heads), 8, 64)
    tile = Tile(rows=bucket(group, 8), depth=32, splits=splits, early=True)
    programs = num_tokens * num_kv_heads * splits
    if programs > 2 * num_sms:
        # Many rounds of programs gain more from L1 than the first one does from an early start.
        return replace(tile, alone=programs > 12 * num_sms)
    # Few programs need wide slices to keep memory busy. With many heads, FP8 would then spill.
    if itemsize == 1 and group > 8:
        return replace(tile, splits=2 * splits)
    return replace(tile, depth=64)


def merge(num_rows: int, num_splits: int, head_dim: int, num_sms: int) -> Tile:
    """A row is one token's head. After many, the projection gains nothing by starting early."""
    depth = min(head_dim, bucket(1024 // num_splits, 16))
    return Tile(depth=depth, warps=1, early=num_rows <= 4 * num_sms)
