"""Multiplies quantised activations by packed weights, on the FP8 and FP4 tensor cores.

Tokens are on the M axis, and the codes go from shared memory to the tensor cores as they are.
MXFP8, MXFP4 and NVFP4 take Blackwell's block-scaled MMA. FP8's scales multiply the sums.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import num_warps
from triton.tools.tensor_descriptor import TensorDescriptor

from warpdecode.kernels.gemm.dequant import load_scales, packed, scale_values
from warpdecode.kernels.gemm.loops import dot, narrow
from warpdecode.kernels.gemm.upcast import INTERPRETED
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket, cdiv
from warpdecode.weights.formats import FORMATS, Format, Weight


@triton.jit
def _unit(matrix, rows, start, WIDTH: tl.constexpr):
    """The scale at a column, large enough to divide by, or past the last column 1."""
    block = tl.minimum(start, WIDTH - 1) // matrix.BLOCK_COLUMNS
    first = rows // matrix.BLOCK_ROWS * ((WIDTH - 1) // matrix.BLOCK_COLUMNS + 1)
    scale = scale_values(tl.load(matrix.scales + first + block))
    return tl.where(start < WIDTH, tl.where(tl.abs(scale) < 2.0**-60, 2.0**-60, scale), 1.0)


@triton.jit
def _factor(matrix, rows, start, WIDTH: tl.constexpr, TILE_K: tl.constexpr, IN_PLACE: tl.constexpr):
    tl.static_assert(matrix.BLOCK_COLUMNS % TILE_K == 0)
    unit = _unit(matrix, rows, start, WIDTH)
    return unit / _unit(matrix, rows, start + TILE_K, WIDTH) if IN_PLACE else unit


@triton.jit
def dot_quantized(
    x, x_boxes, first, t, weight, boxes, matrix, row, WIDTH: tl.constexpr, HEIGHT: tl.constexpr
):
    """Return [tokens, rows]: the rows t of x, times the weight's box at (`matrix`, `row`).

    `boxes` is as in `dot_tma`. TMA fetches x too if `x_boxes` is given, from row `first` on.
    """
    PER_BYTE: tl.constexpr = 2 if weight.data.dtype.element_ty == tl.int32 else 1
    ROWS: tl.constexpr = boxes.block_shape[1]
    TILE_N: tl.constexpr = boxes.block_shape[0] * ROWS
    BYTES: tl.constexpr = boxes.block_shape[2]
    TILE_K: tl.constexpr = BYTES * PER_BYTE
    tl.static_assert(HEIGHT % ROWS == 0 and WIDTH % TILE_K == 0)
    IS_FP8: tl.constexpr = weight.scales is None or weight.scales.dtype.element_ty == tl.float32
    # A second accumulator for FP8's blocks fits only beside 64 sums for each thread.
    IN_PLACE: tl.constexpr = t.shape[0] * TILE_N > 64 * 32 * (4 if INTERPRETED else num_warps())
    n = tl.arange(0, TILE_N)
    rows = (matrix + n // ROWS) * HEIGHT + row + n % ROWS
    if x.BLOCK_COLUMNS >= WIDTH:
        token_scales = tl.load(x.scales + t)
    sums = tl.zeros((t.shape[0], TILE_N), tl.float32)
    for start in range(0, WIDTH, TILE_K):
        if x_boxes is None:
            at = x.data.to(tl.pointer_type(boxes.dtype)) + t[:, None] * (WIDTH // PER_BYTE)
            inputs = tl.load(at + start // PER_BYTE + tl.arange(0, BYTES)[None, :])
        else:
            inputs = x_boxes.load([first, start // PER_BYTE])
        codes = boxes.load([matrix, row, start // PER_BYTE]).reshape(TILE_N, BYTES).T
        if not IS_FP8:
            KIND: tl.constexpr = "e2m1" if PER_BYTE == 2 else "e4m3"
            x_scales = load_scales(x, t[:, None], start, WIDTH, TILE_K, TILE_K)
            scales = load_scales(weight, rows[:, None], start, WIDTH, TILE_K, TILE_K)
            sums = tl.dot_scaled(inputs, x_scales, KIND, codes, scales, KIND, sums)
        else:
            product = dot(inputs, codes, sums if IN_PLACE else None)  # The scales load meanwhile.
            factors = 1.0
            if weight.scales is not None:  # Each block's scale is one number for all threads.
                for i in tl.static_range(0, TILE_N, min(ROWS, weight.BLOCK_ROWS)):
                    top = (matrix + i // ROWS) * HEIGHT + row + i % ROWS
                    factor = _factor(weight, top, start, WIDTH, TILE_K, IN_PLACE)
                    factors = factor if i == 0 else tl.where(n[None, :] >= i, factor, factors)
            if x.BLOCK_COLUMNS < WIDTH:
                factors *= _factor(x, t, start, WIDTH, TILE_K, IN_PLACE)[:, None]
            # In place, the sums count in units of the next slice's scales, as in `_dot_block`.
            sums = product * factors if IN_PLACE else sums + product * factors
    if x.BLOCK_COLUMNS >= WIDTH:
        sums *= scale_values(token_scales)[:, None]
    if weight.row_scales is not None:
        sums *= tl.load(weight.row_scales + rows)[None, :]
    return sums if x.row_scales is None else sums * tl.load(x.row_scales)


@triton.jit
def store_rows(rows, live, sums, ADD: tl.constexpr):
    """Write or add the sums at the pointers [T, 1], in pieces that fit beside them."""
    N: tl.constexpr = sums.shape[1]
    if (32 if ADD else 128) < N:
        halves = sums.reshape(sums.shape[0], 2, N // 2).permute(0, 2, 1).split()
        for i in tl.static_range(2):
            store_rows(rows + i * (N // 2), live, halves[i], ADD)
    else:
        at = rows + tl.arange(0, N)[None, :]
        tl.store(at, narrow(sums + tl.load(at, live) if ADD else sums, at), live)


@triton.jit(do_not_specialize=["num_tokens"])
def _scaled_matmul_kernel(
    x, x_boxes, weight, boxes, out, scale, num_tokens,
    N: tl.constexpr, H: tl.constexpr, ADD: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Project x [T, H] by weight [N, H] to out [T, N]. The programs take the tiles in turn."""
    TILE_T: tl.constexpr = x_boxes.block_shape[0]
    TILE_N: tl.constexpr = boxes.block_shape[1]
    ACROSS: tl.constexpr = N // TILE_N
    down = tl.cdiv(num_tokens, TILE_T)
    wait(PDL)
    for tile in range(tl.program_id(0), down * ACROSS, tl.num_programs(0)):
        i, j = tl.swizzle2d(tile // ACROSS, tile % ACROSS, down, ACROSS, 8)  # For L2.
        t = i * TILE_T + tl.arange(0, TILE_T)
        safe_t = tl.minimum(t, num_tokens - 1)
        sums = dot_quantized(x, x_boxes, i * TILE_T, safe_t, weight, boxes, 0, j * TILE_N, H, N)
        rows = out + t[:, None].to(tl.int64) * N + j * TILE_N
        store_rows(rows, t[:, None] < num_tokens, sums * scale, ADD)


def scaled_tile(num_rows: int, width: int, format: Format, card: Card, is_short: bool) -> Tile:
    """Two programs share an SM, so that one multiplies while the other scales or stores."""
    is_blocked = format.scale_dtype == torch.float32  # Then a slice is one block.
    depth = math.gcd(width, format.block_columns if is_blocked else 1024 // format.bits)
    stages = 3 + format.is_block_scaled  # Triton gives those one buffer fewer than stages.
    tile = Tile(math.gcd(num_rows, 128), depth, 128, stages=stages, registers=255, form="scaled")
    if not card.is_hopper or format.is_block_scaled:  # Blackwell's MMAs want 128 tokens.
        return tile
    return replace(tile, tokens=64, stages=4) if is_short else replace(tile, tail=64)


def scaled_projection(
    num_tokens: int, num_rows: int, width: int, format: Format, card: Card, adds: bool
) -> Tile:
    """cuBLAS is faster, but cannot add to the residual. It takes scales of blocks in fours."""
    fits = format in (FORMATS["fp8"], FORMATS["fp8-channel"]) and num_rows % 128 == width % 512 == 0
    if card.is_hopper and fits and not adds:
        return Tile(form="cublas")
    return scaled_tile(num_rows, width, format, card, num_tokens * num_rows <= 2**21)


def boxes_of(matrix: Weight, depth: int, *box: int, height: int | None = None) -> Any:
    """Describe a matrix's codes to TMA, or those of a stack of matrices of `height` rows."""
    data = matrix.data.unflatten(0, (-1, height)) if height else matrix.data
    return TensorDescriptor.from_tensor(data, [*box, depth * data.shape[-1] // matrix.shape[1]])


def _by_cublas(inputs: Weight, weight: Weight) -> Tensor:
    """Scales by block must be by block in the inputs too, so each token's is repeated."""
    by_block = weight.scales is not None
    own = weight.scales if by_block else weight.row_scales
    assert own is not None and inputs.scales is not None
    own = own.view(len(own), -1).T
    scales = own.new_empty(len(own), len(inputs.data)).T
    scales.copy_(inputs.scales.view(torch.float8_e8m0fnu))
    operands = inputs.data, weight.data.T, scales, own
    return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=not by_block)


def project(
    launch: Launcher, inputs: Weight, weight: Weight, scale: float, x: Tensor | None = None
) -> Tensor:
    """Add `scale * inputs @ weight.T` to x, or without x return it in BF16."""
    (N, H), T, adds = weight.shape, len(inputs.data if x is None else x), x is not None
    tile = launch.tile(scaled_projection, bucket(T), N, H, weight.format, launch.card, adds)
    if tile.form == "cublas":
        assert scale == 1
        return _by_cublas(inputs, weight)
    out = inputs.data.new_empty(T, N, dtype=torch.bfloat16) if x is None else x
    num_programs = min(cdiv(T, tile.tokens) * (N // tile.rows), 2 * launch.card.num_sms)
    launch(
        _scaled_matmul_kernel, (num_programs,), tile,
        packed(launch, inputs), boxes_of(inputs, tile.depth, tile.tokens),
        packed(launch, weight), boxes_of(weight, tile.depth, 1, tile.rows, height=N),
        out, scale, T, N=N, H=H, ADD=adds,
    )  # fmt: skip
    return out
