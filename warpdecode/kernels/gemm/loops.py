"""The inner loops that multiply weight rows by activations, inside other kernels.

A lone token multiplies on CUDA cores, with whole rows held in registers (`load_rows`). Many tokens
multiply on tensor cores, with the weight rows on the M axis so that few tokens waste little.
"""

import triton
import triton.language as tl

from warpdecode.kernels.gemm import dequant
from warpdecode.kernels.gemm.upcast import INTERPRETED

# Adjacent columns that one thread multiplies. The same in every format, so that weights, scales and
# inputs meet in the thread that loaded them, and not by way of shared memory.
_RUN = tl.constexpr(8)


@triton.jit
def dot(a, b, acc):
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc)


@triton.jit
def narrow(value, like):
    """Round an FP32 value to the nearest one of the type that `like` points to."""
    if INTERPRETED and like.dtype.element_ty != tl.float32:
        DROPPED: tl.constexpr = 23 - like.dtype.element_ty.fp_mantissa_width
        bits = value.to(tl.uint32, bitcast=True)
        bits += 2 ** (DROPPED - 1) - 1 + ((bits >> DROPPED) & 1)
        value = (bits >> DROPPED << DROPPED).to(tl.float32, bitcast=True)
    return value.to(like.dtype.element_ty)


@triton.jit
def row_tile(index, N: tl.constexpr, TILE_N: tl.constexpr):
    """Return a tile's row numbers, and the same clamped to N so that loads need no row mask."""
    n = index * TILE_N + tl.arange(0, TILE_N)
    return n, (n if N % TILE_N == 0 else tl.minimum(n, N - 1)).to(tl.int64)


@triton.jit
def load_inputs(rows, WIDTH: tl.constexpr, TILE_K: tl.constexpr):
    """Load whole rows as a tuple of slices, from pointers whose last axis is 1.

    Every load is issued before any is used, and a width like 768 wastes no lanes.
    """
    slices = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, WIDTH, TILE_K):
        slices += (dequant.load_columns(rows, start, WIDTH, TILE_K, _RUN, ""),)
    return slices


@triton.jit
def load_rows(weight, rows, WIDTH: tl.constexpr, TILE_K: tl.constexpr, EVICT: tl.constexpr):
    """Load a weight's numbered rows likewise, for `dot_rows`. They stay packed until then."""
    rows = tl.expand_dims(rows, -1)
    codes, scales = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for start in tl.static_range(0, WIDTH, TILE_K):
        codes += (dequant.load_codes(weight, rows, start, WIDTH, TILE_K, _RUN, EVICT),)
        if weight.scales is not None:
            scales += (dequant.load_scales(weight, rows, start, WIDTH, TILE_K, _RUN),)
    return codes, scales


@triton.jit
def dot_rows(weight, loaded, inputs):
    """Return the FP32 dot products of loaded rows and inputs, before `scale_rows`."""
    codes, scales = loaded
    for i in tl.static_range(len(codes)):
        terms = dequant.decode_codes(weight, codes[i]) * inputs[i].to(tl.float32)
        if weight.scales is not None:
            terms = tl.sum(dequant.in_groups(terms, _RUN), -1)
            terms *= dequant.decode_scales(weight, scales[i])
        if i == 0:
            acc = terms
        else:
            acc += terms
    return tl.sum(acc, -1)


@triton.jit
def _load_tokens(tokens, start, WIDTH: tl.constexpr, TILE_K: tl.constexpr):
    """Return [TILE_K, tokens], from one of two sources.

    (pointers, live) gathers any tokens, and reads none that is not live. (descriptor, first) has
    TMA fetch adjacent ones, which spares the threads their addresses.
    """
    source, which = tokens
    if isinstance(source, tl.tensor):
        k = start + tl.arange(0, TILE_K)[:, None]
        mask = which[None, :] if WIDTH % TILE_K == 0 else which[None, :] & (k < WIDTH)
        return tl.load(source[None, :] + k, mask, 0.0)
    else:
        return source.load([which, start]).T


@triton.jit
def dot_at_once(weight, values, inputs, acc):
    """A `dot` in a loop, whose `values` were computed there."""
    acc = dot(values, inputs, acc)
    if weight.HOPPER and not INTERPRETED:
        # With an operand in registers, Triton 3.6 leaves the dot running into the next iteration,
        # and on an H100 the result then varies from run to run. Using it here makes it finish.
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, True, 1)
    return acc


@triton.jit
def _block_scale(weight, rows, start, WIDTH: tl.constexpr, TILE_K: tl.constexpr):
    """A scale that can divide. One too small for that adds nothing that FP32 would keep."""
    scale = dequant.load_scales(weight, rows, start, WIDTH, TILE_K, TILE_K)
    return tl.where(tl.abs(scale) < 2.0**-60, 2.0**-60, scale)


@triton.jit
def _dot_block(
    acc, weight, rows, values, inputs, start, end, WIDTH: tl.constexpr, TILE_K: tl.constexpr
):
    """BF16 cannot hold a value times an FP32 scale. A slice is in one block, so scale its sum."""
    tl.static_assert(weight.BLOCK_COLUMNS % TILE_K == 0)
    if acc.shape[1] <= 64:
        sums = dot(values, inputs, None)
        return acc + sums * dequant.load_scales(weight, rows, start, WIDTH, TILE_K, TILE_K)
    else:
        # There is no room for a second accumulator. So `acc` counts in units of this slice's
        # scale, then in those of the next one's, and after the last in units of 1.
        is_last = start + TILE_K >= end
        unit = _block_scale(weight, rows, start, WIDTH, TILE_K)
        following = _block_scale(weight, rows, tl.where(is_last, 0, start + TILE_K), WIDTH, TILE_K)
        return dot(values, inputs, acc) * (unit / tl.where(is_last, 1.0, following))


@triton.jit
def _dot_codes(
    acc, weight, rows, codes, inputs, start, end, WIDTH: tl.constexpr, TILE_K: tl.constexpr
):
    if codes.dtype == tl.bfloat16:
        return dot(codes, inputs, acc)
    elif weight.scales is None:
        return dot_at_once(weight, dequant.decode_bf16(weight, codes, None), inputs, acc)
    elif weight.scales.dtype.element_ty == tl.float32:
        values = dequant.decode_bf16(weight, codes, None)
        return _dot_block(acc, weight, rows, values, inputs, start, end, WIDTH, TILE_K)
    else:
        scales = dequant.load_scales(weight, rows, start, WIDTH, TILE_K, TILE_K)
        return dot_at_once(weight, dequant.decode_bf16(weight, codes, scales), inputs, acc)


@triton.jit
def dot_tile(
    weight, rows, tokens, split, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
    TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """Return [rows, TILE_T]: one split of the dot product of each numbered row with each token.

    `tokens` is as in `_load_tokens`.
    """
    tl.static_assert(SPLITS == 1 or WIDTH % (SPLITS * TILE_K) == 0)
    sums = tl.zeros((rows.shape[0], TILE_T), tl.float32)
    end = (split + 1) * (WIDTH // SPLITS)
    for offset in range(0, WIDTH // SPLITS, TILE_K):
        start = split * (WIDTH // SPLITS) + offset
        inputs = _load_tokens(tokens, start, WIDTH, TILE_K)
        codes = dequant.load_codes(weight, rows[:, None], start, WIDTH, TILE_K, TILE_K, "")
        sums = _dot_codes(sums, weight, rows[:, None], codes, inputs, start, end, WIDTH, TILE_K)
    return dequant.scale_rows(weight, rows[:, None], sums)


@triton.jit
def dot_tma(
    weight, boxes, matrix, row, tokens,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    """As `dot_tile`, with the weight's codes fetched by TMA.

    `boxes` describes them as [matrices, HEIGHT, columns]. The rows are those of the box that starts
    at (`matrix`, `row`), one matrix after the other.
    """
    ROWS: tl.constexpr = boxes.block_shape[1]
    TILE_N: tl.constexpr = boxes.block_shape[0] * ROWS
    COLUMNS: tl.constexpr = boxes.block_shape[2]
    IS_PLAIN: tl.constexpr = weight.data.dtype.element_ty == tl.bfloat16
    tl.static_assert(HEIGHT % ROWS == 0)
    n = tl.arange(0, TILE_N)[:, None]
    rows = (matrix + n // ROWS).to(tl.int64) * HEIGHT + row + n % ROWS
    sums = tl.zeros((TILE_T, TILE_N) if IS_PLAIN else (TILE_N, TILE_T), tl.float32)
    for start in range(0, WIDTH, TILE_K):
        inputs = _load_tokens(tokens, start, WIDTH, TILE_K)
        codes = boxes.load([matrix, row, start // (TILE_K // COLUMNS)]).reshape(TILE_N, COLUMNS)
        if IS_PLAIN:
            # On the M axis they would pass through registers, and meet the fault in `dot_at_once`.
            sums = dot(inputs.T, codes.T, sums)
        else:
            sums = _dot_codes(sums, weight, rows, codes, inputs, start, WIDTH, WIDTH, TILE_K)
    return sums.T if IS_PLAIN else dequant.scale_rows(weight, rows, sums)


@triton.jit
def swiglu(gate, up):
    return gate * tl.sigmoid(gate) * up
