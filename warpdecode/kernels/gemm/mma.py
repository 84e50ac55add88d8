"""Multiplies 16 weight rows by 8 or 16 tokens in each warp, on tensor cores, without shared memory.

A dot product does not care in which order its terms come. So each thread loads 16 adjacent bytes of
a row, and the columns are renumbered to put them where the MMA instruction expects that thread's
operand. Every reshape here then costs nothing, and warps never wait for each other.

W is the number of warps. `rows` [W, 16] are each warp's row numbers, `tokens` [W, 8 * N] its row
numbers in the inputs, and `piece` [W] says which DEPTH columns it takes.
"""

import triton
import triton.language as tl

from warpdecode.kernels.gemm.dequant import decode_bf16, load_codes, load_scales
from warpdecode.kernels.gemm.loops import dot
from warpdecode.kernels.gemm.upcast import INTERPRETED

ROWS, TOKENS = 16, 8


@triton.constexpr_function
def _scales_sums(scales):
    """BF16 cannot hold a value times an FP32 scale, so that scale multiplies a slice's sum."""
    return scales is not None and scales.dtype.element_ty == tl.float32


@triton.constexpr_function
def _slice_width(data, scales, block_columns):
    """The columns in 64 bytes of a row, which four threads load at once."""
    columns = {32: 128, 16: 32, 8: 64}[data.dtype.element_ty.primitive_bitwidth]
    return min(columns, block_columns) if _scales_sums(scales) else columns


@triton.jit
def _by_thread(values):
    """[W, 16] to [16 * W, 1], in the order that gives a thread rows g and g + 8 of its warp."""
    W: tl.constexpr = values.shape[0]
    return values.reshape(W, 2, 8).permute(1, 0, 2).reshape(16 * W)[:, None]


@triton.jit
def _by_warp(values):
    """[16 * W, columns] back to [W, 16, columns]."""
    W: tl.constexpr = values.shape[0] // 16
    COLUMNS: tl.constexpr = values.shape[1]
    return values.reshape(2, W, 8, COLUMNS).permute(1, 0, 2, 3).reshape(W, 16, COLUMNS)


@triton.jit
def load_fragments(
    weight, rows, piece,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """Issue every load of the pieces, which stay packed. RAGGED ones may reach past WIDTH."""
    SLICE: tl.constexpr = _slice_width(weight.data, weight.scales, weight.BLOCK_COLUMNS)
    tl.static_assert(DEPTH % SLICE == 0)
    first = _by_thread(piece[:, None].broadcast_to(rows.shape)) * DEPTH
    rows = _by_thread(rows)
    codes, scales = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for offset in tl.static_range(0, DEPTH, SLICE):
        start = first + offset
        if RAGGED:  # Any weights will do there, since the inputs are zero.
            start = tl.minimum(start, (WIDTH - 1) // SLICE * SLICE)
        codes += (load_codes(weight, rows, start, WIDTH, SLICE, SLICE // 4, EVICT, WORDS=True),)
        if weight.scales is not None:
            scales += (load_scales(weight, rows, start, WIDTH, SLICE, SLICE // 4),)
    return codes, scales


@triton.jit
def _load_tokens(
    weight, inputs, tokens, piece, WIDTH: tl.constexpr, DEPTH: tl.constexpr, RAGGED: tl.constexpr
):
    """Issue every load of the same pieces of the inputs, in runs of 8 columns for each thread."""
    W: tl.constexpr = tokens.shape[0]
    SLICE: tl.constexpr = _slice_width(weight.data, weight.scales, weight.BLOCK_COLUMNS)
    N: tl.constexpr = tokens.shape[1] // 8
    token = tokens.reshape(W, N, 8).permute(1, 0, 2).reshape(N * W, 8)
    token = token[:, :, None].broadcast_to(N * W, 8, 4).reshape(N * W * 32)[:, None]
    first = piece[:, None, None] * (DEPTH // 8) + tl.arange(0, 4)[None, None, :] * (SLICE // 32)
    first = first[None, :, :, :].broadcast_to(N, W, 8, 4).reshape(N * W * 32)[:, None]
    k = first * 8 + tl.arange(0, 8)[None, :]
    at = inputs + token * WIDTH + k
    runs = ()  # type: tuple[tl.tensor, ...]
    for start in tl.static_range(0, DEPTH, SLICE):
        for run in tl.static_range(0, SLICE // 4, 8):
            if RAGGED:
                runs += (tl.load(at + (start + run), k + (start + run) < WIDTH, 0.0),)
            else:
                runs += (tl.load(at + (start + run)),)
    return runs


@triton.jit
def opaque(values):
    """Hide where an operand came from, or Triton would expect it in another order."""
    if not INTERPRETED:
        values = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2
        )
    return values


@triton.jit
def after_loads():
    """ptxas saves registers by moving each load down to its use, but not past a loop."""
    if not INTERPRETED:
        tl.inline_asm_elementwise(
            """{
            .reg .pred never; .reg .b64 time;
            AGAIN: mov.u64 time, %clock64; setp.eq.u64 never, time, 0; @never bra.uni AGAIN;
            mov.u32 $0, 0;
            }""",
            "=r", [], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def _dot_fragments(acc, weight, loaded, inputs):
    """Add to acc [W, 16, 8 * N] the products of loaded rows and tokens, before `scale_rows`."""
    W: tl.constexpr = acc.shape[0]
    N: tl.constexpr = acc.shape[2] // 8
    codes, scales = loaded
    RUNS: tl.constexpr = len(inputs) // len(codes)
    after_loads()
    for i in tl.static_range(len(codes)):
        if weight.scales is None or _scales_sums(weight.scales):
            values = decode_bf16(weight, codes[i], None)
        else:
            values = decode_bf16(weight, codes[i], scales[i])
        values = _by_warp(opaque(values)).reshape(W, 16, 4, RUNS, 4, 2)
        runs = _unbind(values.permute(0, 1, 4, 2, 5, 3).reshape(W, 16, 32, RUNS))
        sums = tl.zeros_like(acc) if _scales_sums(weight.scales) else acc
        for run in tl.static_range(RUNS):
            x = opaque(inputs[i * RUNS + run]).reshape(N, W, 8, 4, 4, 2)
            sums = dot(runs[run], x.permute(1, 4, 3, 5, 0, 2).reshape(W, 32, 8 * N), sums)
        if _scales_sums(weight.scales):
            factors = _by_warp(scales[i])[:, :, None, :, None].broadcast_to(W, 16, N, 4, 2)
            sums = acc + sums * factors.reshape(W, 16, 8 * N)
        acc = sums
    return acc


@triton.jit
def _unbind(values):
    """[W, 16, 32, n] to n tensors, for n of 1, 2 or 4."""
    W: tl.constexpr = values.shape[0]
    if values.shape[3] == 1:
        return (values.reshape(W, 16, 32),)
    elif values.shape[3] == 2:
        return values.split()
    else:
        evens, odds = values.reshape(W, 16, 32, 2, 2).split()
        a, c = evens.split()
        b, d = odds.split()
        return a, b, c, d


@triton.jit
def dot_pieces(
    weight, rows, piece, loaded, inputs, tokens,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, STEP: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """Return [W, 16, 8 * N]: each warp's sums over its `loaded` piece, and every STEP-th after."""
    RAGGED: tl.constexpr = WIDTH % (STEP * DEPTH) != 0
    LAST: tl.constexpr = (WIDTH - 1) // (STEP * DEPTH) * STEP
    acc = tl.zeros((rows.shape[0], 16, tokens.shape[1]), tl.float32)
    for first in range(0, LAST, STEP):
        x = _load_tokens(weight, inputs, tokens, first + piece, WIDTH, DEPTH, False)
        ahead = load_fragments(weight, rows, first + STEP + piece, WIDTH, DEPTH, RAGGED, EVICT)
        acc, loaded = _dot_fragments(acc, weight, loaded, x), ahead
    x = _load_tokens(weight, inputs, tokens, LAST + piece, WIDTH, DEPTH, RAGGED)
    return _dot_fragments(acc, weight, loaded, x)


@triton.jit
def start_rows(
    weight, rows, WIDTH: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr, EVICT: tl.constexpr
):
    """Begin to load 16 whole rows, whose pieces the warps take in turn."""
    rows = rows[None, :].broadcast_to(W, 16)
    RAGGED: tl.constexpr = WIDTH % (W * DEPTH) != 0
    return load_fragments(weight, rows, tl.arange(0, W), WIDTH, DEPTH, RAGGED, EVICT)


@triton.jit
def finish_rows(
    weight, rows, loaded, inputs, tokens,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, W: tl.constexpr, EVICT: tl.constexpr,
):  # fmt: skip
    """Return those rows' dot products with 8 tokens, as [16, 8], before `scale_rows`."""
    rows, tokens = rows[None, :].broadcast_to(W, 16), tokens[None, :].broadcast_to(W, 8)
    sums = dot_pieces(weight, rows, tl.arange(0, W), loaded, inputs, tokens, WIDTH, DEPTH, W, EVICT)
    return tl.sum(sums, 0)
