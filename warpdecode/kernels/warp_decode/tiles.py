"""Rules that choose warp decode's form, and the tiles of each form's two kernels."""

from dataclasses import replace

from warpdecode.kernels.gemm.tiles import in_one_block, in_registers, piece, slice_of
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv
from warpdecode.weights.formats import Format, Weight


def warp_form(num_tokens: int, width: int, format: Format, num_experts: int) -> Tile:
    """Past a few tokens, decoding each row once for all of them beats reading it again from L2."""
    # Past 64, many experts have more tokens than one MMA takes. FP4 gains from tiles sooner.
    most = 16 if format.bits == 16 and num_experts > 256 else 64  # So do many narrow BF16 experts.
    if format.bits == 8 and num_experts >= 128:
        most = 128
    elif 16 <= num_experts <= 32:  # Granite's few get that many sooner.
        most = 32
    if num_tokens > (8 if format.bits == 4 else most):
        return Tile(form="tiled")
    few = 4 if format.bits == 4 else 8
    if width > 2048:
        # A per-token down program then has room for one output, and rereads all its inputs for it.
        # That costs more beside packed weights, which are fewer bytes.
        few = 4 if format.bits == 16 else 2
    return Tile(form="per_token" if num_tokens <= few or width % 8 else "mma")


def lone_top_k(num_experts: int, hidden_size: int, format: Format, card: Card) -> Tile:
    """In the per-token form a lone token's expert kernels choose, and top-k has no launch.

    Each of their programs then ranks the logits, which in FP4 costs more than a launch.
    """
    gains = card.is_hopper and hidden_size == 2048 and num_experts <= 257 and format.bits > 4
    return Tile(form="per_token" if gains else "tiled")


def per_token_gate_up(
    num_tokens: int, hidden_size: int, format: Format, card: Card, shared_bits: int, fits_mma: bool
) -> Tile:
    is_stacked, has_plain = shared_bits == format.bits, 16 in (format.bits, shared_bits)
    if fits_mma and card.is_hopper and (format.bits, num_tokens, hidden_size) == (4, 1, 2048):
        return Tile(rows=8, depth=256, warps=8, form="mma")  # FP8 is bound by memory, and loses.
    if has_plain and format.bits > 4 and num_tokens == 1 and hidden_size <= 2048 and card.is_hopper:
        # A lone warp needs no barrier. On Blackwell this one spills.
        return Tile(rows=4, depth=slice_of(hidden_size, 256), warps=1, form="per_token")
    if format.bits == 16 or (format.bits == 8 and not is_stacked):
        per_thread = (512 if is_stacked else 1024) // format.bits
        return in_registers(2 * hidden_size, slice_of(hidden_size, 2048), per_thread)
    # Packed rows fit in fewer warps, which sum less. With a limit, nearly all start at once.
    warps = bucket(hidden_size // 2048, 1, 8) * (num_tokens if format.bits == 8 else 1)
    registers = 128 if format.bits == 8 and num_tokens == 1 and card.is_hopper else None
    depth = slice_of(hidden_size, 512 * warps)
    return Tile(rows=2, depth=depth, warps=warps, registers=registers, form="per_token")


def per_token_down(num_tokens: int, width: int, top_k: int, format: Format, card: Card) -> Tile:
    tile = in_registers(top_k * width, slice_of(width, 256), 144 if format.bits == 16 else 96)
    is_wide = format.bits == 4 or (format.bits == 8 and num_tokens == 1)
    # A narrow slice has too few inputs for many warps, which would trade them in shared memory.
    if format.bits == 8 and (tile.depth, tile.warps) == (64, 4):
        return replace(tile, rows=cdiv(tile.rows, 2), warps=2)
    if is_wide and tile.warps == 4 and tile.depth > 128:
        return replace(tile, rows=2 * tile.rows, warps=8)
    # Given no limit on Blackwell, ptxas spills this to stay within 64 registers.
    spills = card.is_blackwell and format.bits == 8 and (top_k, tile.rows) == (11, 2)
    return replace(tile, registers=128) if spills else tile


def mma_gate_up(mean_group: int, hidden_size: int, format: Format, card: Card) -> Tile:
    if format.bits == 8 and mean_group >= 8 and hidden_size >= 2048:
        # Many experts have over 8 tokens, and would read and decode their rows again for the rest.
        return Tile(rows=64, depth=128, tokens=16, tail=8, alone=True, form="mma")
    warps = 2 if format.bits == 8 else 4
    depth = piece(cdiv(hidden_size, warps), format, 256 if format.bits == 16 else 128)
    return Tile(rows=16, depth=depth, tokens=8, warps=warps, alone=True, form="mma")


def mma_down(mean_group: int, width: int, format: Format, card: Card) -> Tile:
    if format.bits == 8 and mean_group >= 8 and width >= 768:  # 16 tokens need the registers.
        depth = 128
    elif format.bits < 16 and width <= 768:  # In two pieces, the whole row is in flight at once.
        depth = piece(cdiv(width, 2), format, 384 if mean_group < 8 else 256)
    else:
        depth = piece(width, format, 128 if format.bits == 4 else 256)
    # Given no limit on Blackwell, ptxas spills FP4 to stay within 128 registers.
    registers = 168 if format.bits == 4 and card.is_blackwell else None
    warps = 4 if width <= 512 or (card.is_hopper and format.bits == 8 and mean_group >= 8) else 2
    return Tile(depth=depth, tokens=8, warps=warps, registers=registers, form="mma")


def shared_depth(tile: Tile, routed: Weight, shared: Weight) -> int:
    """A slice of the shared expert that takes no more room than one of the others."""
    if tile.form == "mma":
        return piece(tile.depth, shared.format, max(tile.depth * routed.format.bits // 8, 64))
    depth = max(tile.depth * routed.format.bits // shared.format.bits, 32)
    return in_one_block(min(depth, tile.depth), shared.format)


def _tiled(mean_group: int, format: Format, depth: int, stages: int) -> Tile:
    """Room for twice an average expert's tokens, up to 32.

    Under four warps, Hopper multiplies warp by warp, which for a few tokens is much faster in FP4.
    """
    tokens = max(2 * mean_group, 8 if format.bits == 4 else 16)
    if tokens > 16:
        return Tile(rows=64, depth=in_one_block(128, format), tokens=tokens, stages=3)
    return Tile(rows=32, depth=in_one_block(depth, format), tokens=tokens, warps=2, stages=stages)


def tiled_gate_up(mean_group: int, hidden_size: int, format: Format, card: Card) -> Tile:
    if format.bits == 16 and card.is_blackwell:  # There a deeper slice takes every register.
        return _tiled(mean_group, format, depth=128, stages=4)
    depth = 512 if format.bits == 16 and card.is_hopper else 256
    return _tiled(mean_group, format, depth, stages=3)


def tiled_down(mean_group: int, width: int, format: Format, card: Card) -> Tile:
    tile = _tiled(mean_group, format, depth=128, stages=4)
    if card.is_blackwell and format.bits == 8 and tile.tokens == 16:  # As in `mma_down`.
        return replace(tile, registers=128)
    return replace(tile, rows=64) if format.bits == 16 else tile
