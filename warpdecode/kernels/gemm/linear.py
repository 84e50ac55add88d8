"""Dense projections, with the RMS norm before them and the residual add after them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from warpdecode.kernels.gemm import loops, mma, tiles
from warpdecode.kernels.gemm.dequant import columns, packed, scale_rows
from warpdecode.kernels.gemm.loops import narrow, row_tile
from warpdecode.kernels.gemm.partials import sum_partials
from warpdecode.kernels.ops import Norm
from warpdecode.kernels.runtime.launch import Launcher, prefetch, release, wait
from warpdecode.kernels.runtime.tiles import bucket, cdiv
from warpdecode.weights.formats import Weight


@triton.jit
def _apply_norm(inputs, gains, eps, H: tl.constexpr, OFFSET: tl.constexpr):
    """Return a row's slices times their gains, and the factor that completes the norm."""
    scaled = ()  # type: tuple[tl.tensor, ...]
    squares = tl.zeros_like(inputs[0])
    for i in tl.static_range(len(inputs)):
        product = inputs[i] * gains[i].to(tl.float32)
        scaled += (product + OFFSET * inputs[i] if OFFSET != 0 else product,)
        squares += inputs[i] * inputs[i]
    return scaled, tl.rsqrt(tl.sum(squares, 1) / H + eps)


@triton.jit
def _store_normed(row, scaled, factor, H: tl.constexpr, TILE_K: tl.constexpr):
    for i in tl.static_range(len(scaled)):
        k = columns(row, i * TILE_K, TILE_K, 8)
        tl.store(row + k, narrow(scaled[i] * factor, row), k < H)


@triton.jit
def _norm_kernel(
    x, gain, out, eps,
    H: tl.constexpr, OFFSET: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program t writes out[t] = norm(x[t]), for x [T, H] fp32 and out [T, H] bf16."""
    release(PDL)
    row = tl.full((1, 1), H, tl.int64) * tl.program_id(0)
    gains = loops.load_inputs(gain + tl.zeros_like(row), H, TILE_K)
    wait(PDL)
    scaled, factor = _apply_norm(loops.load_inputs(x + row, H, TILE_K), gains, eps, H, OFFSET)
    _store_normed(out + row, scaled, factor, H, TILE_K)


@triton.jit(do_not_specialize=["num_tokens", "ahead_bytes"])
def _matvec_kernel(
    x, weight, out, gain, normed, eps, scale, num_tokens, ahead, ahead_bytes,
    N: tl.constexpr, H: tl.constexpr, ADD: tl.constexpr, OFFSET: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Project a few tokens. A program owns TILE_N outputs of one token.

    x [T, H], weight [N, H], out [T, N]. With `gain`, x is normed first, and then also written to
    `normed` [T, H] if that is given. Memory idles in the kernels that follow, so each program
    prefetches `ahead_bytes` of the weights `ahead`.
    """
    release(PDL)
    t, tile = tl.program_id(0) % num_tokens, tl.program_id(0) // num_tokens
    n, safe_n = row_tile(tile, N, TILE_N)
    row = tl.full((1, 1), H, tl.int32) * t
    rows = loops.load_rows(weight, safe_n, H, TILE_K, "evict_first")
    factor = scale_rows(weight, safe_n, scale)
    if gain is not None:
        gains = loops.load_inputs(gain + tl.zeros_like(row), H, TILE_K)
    wait(PDL)
    inputs = loops.load_inputs(x + row, H, TILE_K)
    if ADD:
        residual = tl.load(out + t * N + n, n < N)
    prefetch(ahead, ahead_bytes, PDL)
    if gain is not None:
        inputs, inverse_rms = _apply_norm(inputs, gains, eps, H, OFFSET)
        factor *= inverse_rms
    result = loops.dot_rows(weight, rows, inputs) * factor
    if ADD:
        result += residual
    tl.store(out + t * N + n, narrow(result, out), n < N)
    if normed is not None:  # noqa: SIM102 - this test is made at compile time
        if tile == 0:
            _store_normed(normed + row, inputs, inverse_rms, H, TILE_K)


@triton.jit
def _store_tile(out, acc, n, t, num_tokens, N: tl.constexpr, ADD: tl.constexpr):
    T: tl.constexpr = t.shape[0]
    if ADD and T > 64:  # The residuals of a wide tile would not fit in registers beside it.
        halves = acc.reshape(n.shape[0], 2, T // 2).permute(0, 2, 1).split()
        tokens = t.reshape(2, T // 2).permute(1, 0).split()
        for i in tl.static_range(2):
            _store_tile(out, halves[i], n, tokens[i], num_tokens, N, ADD)
    else:
        at, mask = out + t[None, :] * N + n[:, None], (t[None, :] < num_tokens) & (n[:, None] < N)
        if ADD:
            acc += tl.load(at, mask)
        tl.store(at, narrow(acc, out), mask)


@triton.jit(do_not_specialize=["num_tokens", "ahead_bytes"])
def _mma_kernel(
    x, weight, out, scale, num_tokens, ahead, ahead_bytes,
    N: tl.constexpr, H: tl.constexpr, ADD: tl.constexpr,
    DEPTH: tl.constexpr, W: tl.constexpr, EVICT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Project several tokens, for x [T, H] bf16. A program owns 16 outputs of 8 tokens.

    It prefetches as `_matvec_kernel` does.
    """
    release(PDL)
    num_groups = tl.cdiv(num_tokens, 8)
    t = tl.program_id(0) % num_groups * 8 + tl.arange(0, 8)
    n, safe_n = row_tile(tl.program_id(0) // num_groups, N, 16)
    loaded = mma.start_rows(weight, safe_n, H, DEPTH, W, EVICT)
    factor = scale_rows(weight, safe_n[:, None], scale)
    wait(PDL)
    prefetch(ahead, ahead_bytes, PDL)
    safe_t = tl.minimum(t, num_tokens - 1)
    acc = mma.finish_rows(weight, safe_n, loaded, x, safe_t, H, DEPTH, W, EVICT)
    _store_tile(out, acc * factor, n, t, num_tokens, N, ADD)


@triton.jit(do_not_specialize=["num_tokens"])
def _matmul_kernel(
    x, weight, out, scale, num_tokens,
    N: tl.constexpr, H: tl.constexpr, ADD: tl.constexpr, SPLITS: tl.constexpr,
    TILE_N: tl.constexpr, TILE_T: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Project many tokens: x [T, H] bf16, weight [N, H]. A program owns one tile and one split.

    `out` is [T, SPLITS, N]. x may be a descriptor.
    """
    release(PDL)
    ROW_TILES: tl.constexpr = (N + TILE_N - 1) // TILE_N
    split, tile = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS
    n, safe_n = row_tile(tile % ROW_TILES, N, TILE_N)
    first = tile // ROW_TILES * TILE_T
    t = (first + tl.arange(0, TILE_T)).to(tl.int64)
    tokens = (x + t * H, t < num_tokens) if isinstance(x, tl.tensor) else (x, first)
    wait(PDL)
    acc = loops.dot_tile(weight, safe_n, tokens, split, SPLITS, H, TILE_T, TILE_K)
    _store_tile(out + split * N, acc * scale, n, t * SPLITS, num_tokens * SPLITS, N, ADD)


def project(
    launch: Launcher,
    x: Tensor,
    weight: Weight,
    out: Tensor,
    scale: float = 1.0,
    norm: Norm | None = None,
    normed: Tensor | None = None,
    add: bool = False,
    upcoming: Weight | None = None,
) -> None:
    """Write or add `scale * norm(x) @ weight.T` to `out`, and keep `norm(x)` in `normed`."""
    (T, H), N = x.shape, weight.shape[0]
    assert weight.shape[1] == H and out.shape == (T, N)
    gain, eps, offset = (norm.gain, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)
    tile = launch.tile(tiles.projection, bucket(T), N, H, weight.format, launch.card)
    num_programs = cdiv(T, tile.tokens) * cdiv(N, tile.rows) * tile.splits
    grid, sizes = (num_programs,), {"N": N, "H": H, "ADD": add and tile.splits == 1}
    total = min(upcoming.data.nbytes, tile.ahead << 20) if upcoming else 0
    # The prefetch instruction takes its size modulo 1 MiB.
    ahead_bytes = min(total // grid[0] // 16 * 16, 2**20 - 16)
    ahead = upcoming.data if upcoming and ahead_bytes else None
    if tile.form == "per_token":
        launch(
            _matvec_kernel, grid, tile,
            x, packed(launch, weight), out, gain, normed, eps, scale, T, ahead, ahead_bytes,
            **sizes, OFFSET=offset, TILE_N=tile.rows, TILE_K=tile.depth,
        )  # fmt: skip
        return
    if norm:
        if normed is None:
            normed = torch.empty_like(x, dtype=torch.bfloat16)
        row = launch.tile(tiles.norm, H)
        launch(_norm_kernel, (T,), row, x, gain, normed, eps, H=H, OFFSET=offset, TILE_K=row.depth)
        x = normed
    if tile.form == "cublas":
        wider = {} if out.dtype == x.dtype else {"out_dtype": out.dtype}
        torch.addmm(out, x, weight.data.T, beta=int(add), alpha=scale, out=out, **wider)
    elif tile.form == "mma":
        launch(
            _mma_kernel, grid, tile, x, packed(launch, weight), out, scale, T, ahead, ahead_bytes,
            **sizes, DEPTH=tile.depth, W=tile.warps,
            EVICT="evict_first" if T <= mma.TOKENS else "",
        )  # fmt: skip
    else:
        sums = out if tile.splits == 1 else x.new_empty(T, tile.splits, N, dtype=torch.float32)
        is_tma = tile.form == "tma"
        tokens = TensorDescriptor.from_tensor(x, [tile.tokens, tile.depth]) if is_tma else x
        launch(
            _matmul_kernel, grid, tile, tokens, packed(launch, weight), sums, scale, T,
            **sizes, SPLITS=tile.splits, TILE_N=tile.rows, TILE_T=tile.tokens, TILE_K=tile.depth,
        )  # fmt: skip
        if tile.splits > 1:
            sum_partials(launch, out, sums, 1.0, add, None)
