"""Quantises activations for the FP8 and FP4 tensor cores, with the RMS norm before them.

They are kept as a `Weight` with a row for each token: see `Weight.empty_inputs`.
"""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.dequant import in_groups, packed, scale_values
from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.ops import Norm
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket
from warpdecode.weights.formats import Weight


@triton.jit
def _e2m1_bytes(values):
    """A code is the nearest whole number on three lines, one for each spacing of E2M1's values."""
    size = tl.abs(values)
    code = tl.minimum(tl.minimum(2 * size, size + 2), tl.minimum(size * 0.5 + 4, 7.0))
    codes = (code + 2.0**23).to(tl.int32, bitcast=True) & 7 | tl.where(values < 0, 8, 0)
    even, odd = in_groups(codes, 2).split()
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def store_quantized(out, t, live, start, values, WIDTH: tl.constexpr):
    """Write FP32 `values`, in whole blocks, to the `live` rows t [T, 1] of out, from `start` on."""
    BLOCK: tl.constexpr = out.BLOCK_COLUMNS
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    PER_BYTE: tl.constexpr = 2 if out.data.dtype.element_ty == tl.int32 else 1
    IS_NVFP4: tl.constexpr = out.row_scales is not None
    t = t.to(tl.int64)
    blocks = in_groups(values / tl.load(out.row_scales) if IS_NVFP4 else values, BLOCK)
    wanted = tl.max(tl.abs(blocks), 2) * (1 / 448 if PER_BYTE == 1 else 1 / 6)
    if not IS_NVFP4:  # The next power of two. Sums are divided by it, so it has a floor.
        bits = tl.maximum(wanted, 2.0**-40).to(tl.int32, bitcast=True)
        scales = ((bits + 0x7FFFFF) >> 23).to(tl.uint8)
    else:
        scales = narrow(tl.minimum(tl.maximum(wanted, 2.0**-9), 448.0), out.scales)
    block = start // BLOCK + tl.arange(0, scales.shape[1])[None, :]
    tl.store(out.scales + t * BLOCKS + block, scales, live & (block < BLOCKS))
    values = (blocks * tl.div_rn(1.0, scale_values(scales))[:, :, None]).reshape(values.shape)
    if PER_BYTE == 1:
        data, codes = out.data, narrow(values, out.data)
    else:
        data, codes = out.data.to(tl.pointer_type(tl.uint8)), _e2m1_bytes(values)
    k = start // PER_BYTE + tl.arange(0, codes.shape[1])[None, :]
    tl.store(data + t * (WIDTH // PER_BYTE) + k, codes, live & (k < WIDTH // PER_BYTE))


@triton.jit
def _quantize_kernel(
    x, out, gain, normed, eps, H: tl.constexpr, OFFSET: tl.constexpr, PDL: tl.constexpr
):
    """Program t quantises x[t], or with `gain` its norm, which it also writes to any `normed`."""
    release(PDL)
    t = tl.zeros((1, 1), tl.int64) + tl.program_id(0)
    k = tl.arange(0, triton.next_power_of_2(H))[None, :]
    wait(PDL)
    row = tl.load(x + t * H + k, k < H, 0.0).to(tl.float32)
    if gain is not None:
        gains = tl.load(gain + k, k < H, 0.0).to(tl.float32) + OFFSET
        row *= tl.rsqrt(tl.sum(row * row) / H + eps) * gains
    if normed is not None:
        tl.store(normed + t * H + k, narrow(row, normed), k < H)
    store_quantized(out, t, t >= 0, 0, row, H)


def quantize_inputs(
    launch: Launcher, x: Tensor, weight: Weight, norm: Norm | None = None,
    normed: Tensor | None = None,
) -> Weight:  # fmt: skip
    """Return x, or its norm, as `weight` takes it. For FP8 a token has one scale.

    Rows of junk fill it to a multiple of four, as cuBLAS needs.
    """
    T, H = x.shape
    out = weight.empty_inputs(T + -T % 4, bucket(H))
    gain, eps, offset = (norm.gain, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)
    launch(
        _quantize_kernel, (T,), Tile(warps=bucket(H // 512, 1, 16), early=True),
        x, packed(launch, out), gain, normed, eps, H=H, OFFSET=offset,
    )  # fmt: skip
    return out
