"""Rules that choose the expert layer's form and tiles, in the manner of `tiles`."""

from dataclasses import replace

from warpdecode.kernels.runtime.tiles import (
    Tile,
    bucket,
    cdiv,
    for_format,
    has_bulk,
    in_one_block,
    in_registers,
    piece,
    slice_of,
    wide,
)
from warpdecode.weights.formats import Format


def warp_form(num_tokens: int, width: int, format: Format) -> Tile:
    """Past a few tokens, decoding each row once for all of them beats reading it again from L2."""
    # Past 64, many experts have more tokens than a fragment holds. FP4 gains from tiles sooner.
    if num_tokens > (8 if format.bits == 4 else 64):
        return Tile(form="tiles")
    few = 4 if format.bits == 4 else 8
    if width > 2048:
        # A per-token down program then has room for one output, and rereads all its inputs for it.
        # That costs more beside packed weights, which are fewer bytes.
        few = 4 if format.bits == 16 else 2
    return Tile(form="rows" if num_tokens <= few or width % 8 else "fragments")


def warp_gate_up(num_tokens: int, hidden_size: int, format: Format, generation: int) -> Tile:
    if format.bits == 16 and num_tokens == 1 and hidden_size <= 2048 and generation == 9:
        # A lone warp needs no barrier. On Blackwell this one spills.
        return Tile(rows=4, depth=slice_of(hidden_size, 512), warps=1, form="rows")
    if format.bits == 16:
        return in_registers(2 * hidden_size, slice_of(hidden_size, 2048), 64)
    warps = bucket(hidden_size // 2048, 1, 16)  # Packed rows fit in fewer, so sum less.
    return Tile(rows=2, depth=slice_of(hidden_size, 512 * warps), warps=warps, form="rows")


def warp_down(width: int, top_k: int, format: Format) -> Tile:
    tile = in_registers(bucket(top_k) * width, slice_of(width, 256), 96)
    if format.bits < 16 and tile.warps == 4:
        return replace(tile, rows=2 * tile.rows, warps=8)
    return tile


def roster(num_tokens: int) -> Tile:
    return Tile(tokens=bucket(num_tokens, 8), warps=8 if num_tokens > 32 else 4)


def group(num_tokens: int) -> Tile:
    return Tile(tokens=128) if num_tokens <= 128 else Tile(tokens=512, warps=8)


def shared_gate_up(num_tokens: int, hidden_size: int, format: Format) -> Tile:
    depth = piece(cdiv(hidden_size, 4), format, 128 if format.bits == 4 else 256)
    return Tile(depth=depth, alone=True, form="fragments")


def shared_down(num_tokens: int, width: int, format: Format, generation: int) -> Tile:
    if format.bits < 16 and width <= 768:  # In two pieces, the whole row is in flight at once.
        depth = piece(cdiv(width, 2), format, 384)
    else:
        depth = piece(width, format, 128 if format.bits == 4 else 256)
    # Given no limit on Blackwell, ptxas spills FP4 to stay within 128 registers.
    registers = 168 if format.bits == 4 and generation >= 10 else None
    return Tile(depth=depth, warps=2, registers=registers, form="fragments")


def _tiled(mean_group: int, format: Format, depth: int, stages: int) -> Tile:
    """Room for twice an average expert's tokens, up to 32.

    Under four warps, Hopper multiplies warp by warp, which for a few tokens is much faster in FP4.
    """
    tokens = max(2 * mean_group, 8 if format.bits == 4 else 16)
    if tokens > 16:
        return Tile(rows=64, depth=in_one_block(128, format), tokens=tokens, stages=3)
    return Tile(rows=32, depth=in_one_block(depth, format), tokens=tokens, warps=2, stages=stages)


def tiled_gate_up(mean_group: int, hidden_size: int, format: Format, generation: int) -> Tile:
    if format.bits == 16 and generation >= 10:  # There a deeper slice takes every register.
        return _tiled(mean_group, format, depth=128, stages=4)
    return _tiled(mean_group, format, depth=256, stages=3)


def tiled_down(mean_group: int, width: int, format: Format) -> Tile:
    return _tiled(mean_group, format, depth=128, stages=4)


def mean_group(num_tokens: int, top_k: int, num_experts: int) -> int:
    return bucket(bucket(num_tokens) * top_k // num_experts, 8, 512)


def _group_size(mean: int, format: Format) -> int:
    """A token tile that holds an average expert's whole group, with room for uneven routing."""
    if format.bits < 16 and mean == 16:
        return 32
    return 16 if mean <= 8 else 64 if mean <= 64 else 128


def _grouped(tile: Tile, format: Format) -> Tile:
    """Packed weights leave the tensor cores no time to spare for padding."""
    tail = min(tile.tokens // 2, 32) if format.bits < 16 and tile.tokens > 16 else 0
    return replace(for_format(tile, format), tail=tail)


def grouped_gate_up(mean_group: int, hidden_size: int, format: Format) -> Tile:
    if format.bits < 16 and mean_group >= 128:  # As `wide`, with gate and up for 128 tokens each.
        return Tile(64, in_one_block(128, format), tokens=128, tail=32, stages=2, matrices=2)
    if format.bits == 4 and 16 <= mean_group <= 32:  # Two warps, as in `_tiled`.
        return Tile(32, 128, tokens=32, tail=16, warps=2, stages=3, registers=200, matrices=2)
    tokens = _group_size(mean_group, format)
    tile = Tile(rows=64, depth=64, tokens=tokens, stages=3 if tokens == 128 else 4, matrices=2)
    return _grouped(tile, format)


def grouped_down(mean_group: int, width: int, format: Format) -> Tile:
    if format.bits < 16 and mean_group >= 256:
        return replace(wide(format), tail=64)
    tokens = _group_size(mean_group, format)
    rows = 64 if format.bits < 16 and tokens < 128 else 128
    tile = Tile(rows, depth=64, tokens=tokens, warps=8 if tokens == 128 else 4, stages=3)
    return _grouped(tile, format)


def suits_bulk(
    mean_group: int, hidden_size: int, width: int, format: Format, generation: int
) -> bool:
    """With smaller groups, memory is the limit anyway. The tiles have no mask on their rows."""
    rows = bulk_gate_up(hidden_size, width, format, generation).rows
    return has_bulk(generation) and mean_group >= 128 and hidden_size % 128 == width % rows == 0


def bulk_gate_up(hidden_size: int, width: int, format: Format, generation: int) -> Tile:
    if format.bits == 16:  # Tokens are on the M axis, where Hopper takes no fewer than 64.
        return Tile(rows=128, depth=64, tokens=128, tail=64, warps=8, stages=4, matrices=2)
    tail = 32 if generation == 9 else 64  # On Blackwell the narrower one can spill.
    return replace(wide(format), tokens=128, tail=tail, stages=4, matrices=2)


def bulk_down(mean_group: int, hidden_size: int, width: int, format: Format) -> Tile:
    if format.bits == 16:
        # With short rows, two programs share an SM, so that one multiplies while the other stores.
        if width <= 1024 or hidden_size % 256:
            return Tile(rows=128, depth=64, tokens=128, tail=64, stages=3)
        return Tile(rows=256, depth=64, tokens=128, tail=64, warps=8, stages=4)
    if mean_group >= 256:
        return replace(wide(format), tail=64)
    tile = replace(wide(format), tokens=128, tail=32)
    if format.bits == 8:
        return replace(tile, rows=128, depth=in_one_block(128, format), stages=2)
    return tile
