"""Loads and dequantises weights inside a kernel. No other kernel code knows the formats.

Values are upcast exactly, and scales apply in FP32, so a packed weight loses nothing further.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warpdecode.kernels.gemm import upcast
from warpdecode.kernels.gemm.upcast import INTERPRETED
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.weights.formats import Weight

# Among axes that are equally contiguous, Triton 3.8 gives threads to the last first, and 3.6 to the
# first. In the wrong order, weights and scales reach their thread by way of shared memory.
_LAST_AXIS_FIRST = tl.constexpr(not triton.__version__.startswith("3.6"))


class Packed(NamedTuple):
    """A `Weight` as a kernel's argument. The pointers' types tell the format."""

    data: Any  # bf16, E4M3, or int32 words of eight E2M1 codes
    scales: Any  # None, fp32, E4M3 or E8M0 bytes
    row_scales: Any
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    NATIVE_FP4: tl.constexpr
    HOPPER: tl.constexpr


def packed(launch: Launcher, weight: Weight) -> Packed:
    card, format, is_fp4 = launch.card, weight.format, weight.format.bits == 4
    data = weight.data.view(torch.int32) if is_fp4 else weight.data
    native_fp4 = card.has_native_fp4 and is_fp4
    constants = (format.block_rows, format.block_columns, native_fp4, card.is_hopper)
    return Packed(data, weight.scales, weight.row_scales, *map(tl.constexpr, constants))


@triton.constexpr_function
def _with_last(shape, *sizes):
    return [*(int(size) for size in list(shape)[:-1]), *sizes]


@triton.jit
def columns(like, start, COUNT: tl.constexpr, RUN: tl.constexpr):
    """Return COUNT offsets from `start`, on the last of as many axes as `like` has.

    A load from them gives each thread at most RUN adjacent columns.
    """
    k = tl.max_contiguous(tl.arange(0, COUNT), min(RUN, COUNT))
    if len(like.shape) == 2:
        return start + k[None, :]
    else:
        return start + k[None, None, :]


@triton.jit
def load_columns(
    rows, start, WIDTH: tl.constexpr, COUNT: tl.constexpr, RUN: tl.constexpr, EVICT: tl.constexpr
):
    """Load COUNT columns from pointers to rows, whose last axis is 1. Past WIDTH they are zero."""
    k = columns(rows, start, COUNT, RUN)
    return _load(rows + k, None if WIDTH % COUNT == 0 else k < WIDTH, RUN == 1, EVICT)


@triton.jit
def _load(at, mask, SINGLY: tl.constexpr, EVICT: tl.constexpr):
    """Threads lie along the columns, and then along the first axis. SINGLY loads no vectors."""
    at = _in_thread_order(at, SINGLY, False)
    if mask is None:
        values = tl.load(at, eviction_policy=EVICT)
    else:
        values = tl.load(at, _in_thread_order(mask, SINGLY, False), 0.0, eviction_policy=EVICT)
    return _in_thread_order(values, SINGLY, True)


@triton.jit
def _in_thread_order(values, SINGLY: tl.constexpr, BACK: tl.constexpr):
    """Permute the axes so that Triton lays its threads along them in that order, or BACK again."""
    if _LAST_AXIS_FIRST:
        return values if len(values.shape) == 2 else values.permute(1, 0, 2)
    elif not SINGLY:
        return values
    elif len(values.shape) == 2:
        return values.permute(1, 0)
    else:
        return values.permute(1, 2, 0) if BACK else values.permute(2, 0, 1)


@triton.jit
def load_codes(
    weight, rows, start,
    WIDTH: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr, EVICT: tl.constexpr,
    WORDS: tl.constexpr = False,
):  # fmt: skip
    """Load TILE_K columns of the numbered rows, still packed, and perhaps as 32-bit WORDS."""
    ELEMENT: tl.constexpr = weight.data.dtype.element_ty
    PER: tl.constexpr = (
        8 if tl.int32 == ELEMENT else 32 // ELEMENT.primitive_bitwidth if WORDS else 1
    )
    data = weight.data.to(tl.pointer_type(tl.int32)) if WORDS else weight.data
    at = data + rows * (WIDTH // PER)
    return load_columns(at, start // PER, WIDTH // PER, TILE_K // PER, RUN // PER, EVICT)


@triton.jit
def load_scales(weight, rows, start, WIDTH: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr):
    """Load the scales of those columns, still packed: one a run, or one a block if shorter."""
    BLOCKS: tl.constexpr = (WIDTH + weight.BLOCK_COLUMNS - 1) // weight.BLOCK_COLUMNS
    GROUP: tl.constexpr = min(RUN, weight.BLOCK_COLUMNS)
    at = weight.scales + rows // weight.BLOCK_ROWS * BLOCKS
    PER_BLOCK: tl.constexpr = weight.BLOCK_COLUMNS // GROUP
    if tl.constexpr(TILE_K) % weight.BLOCK_COLUMNS == 0:
        # In this order, the slices of a row share their address arithmetic.
        block = columns(rows, 0, TILE_K // GROUP, RUN // GROUP) // PER_BLOCK
        block += start // weight.BLOCK_COLUMNS
    else:
        block = columns(rows, start // GROUP, TILE_K // GROUP, RUN // GROUP) // PER_BLOCK
    mask = None if WIDTH % TILE_K == 0 else block < BLOCKS
    return _load(at + block, mask, RUN == GROUP and RUN < TILE_K, "")


@triton.jit
def decode_codes(weight, codes):
    """Return the codes' values in FP32, to be multiplied by `decode_scales`."""
    if codes.dtype == tl.int32:
        values = upcast.e2m1_native(codes) if weight.NATIVE_FP4 else upcast.e2m1_portable(codes)
        return values.reshape(_with_last(codes.shape, 8 * codes.shape[-1]))
    elif codes.dtype == tl.float8e4nv:
        return codes.to(tl.float16).to(tl.float32)
    else:
        return codes.to(tl.float32)


@triton.jit
def scale_values(scales):
    if scales.dtype == tl.uint8:  # Byte 0, which means 2^-127, comes out as 0.
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.float8e4nv:
        return scales.to(tl.float16).to(tl.float32)
    else:
        return scales


@triton.constexpr_function
def _defers_bias(scales, native_fp4):
    """Portable FP4 values are 2^14 too small. NVFP4's scales leave that to `scale_rows`."""
    return scales is not None and scales.dtype.element_ty == tl.float8e4nv and not native_fp4


@triton.jit
def decode_scales(weight, scales):
    values = scale_values(scales)
    IS_SMALL: tl.constexpr = weight.data.dtype.element_ty == tl.int32 and not weight.NATIVE_FP4
    if IS_SMALL and not _defers_bias(weight.scales, weight.NATIVE_FP4):
        values *= 2.0**14
    return values


@triton.jit
def decode_bf16(weight, codes, scales):
    """Return [rows, columns] of BF16 for the tensor cores: the codes times `scales`, if given.

    That is exact for 8-bit scales: a product has at most six significant bits, and BF16 has eight.
    Sums of these, as of `decode_codes`, are right only after `scale_rows`, once.
    """
    WORDS: tl.constexpr = codes.dtype != weight.data.dtype.element_ty
    if WORDS:
        codes = upcast.from_words(codes, weight.data.dtype.element_ty)
    if codes.dtype == tl.bfloat16:
        return codes
    elif INTERPRETED or weight.NATIVE_FP4:
        values = decode_codes(weight, codes)
        if scales is not None:
            values *= _spread(decode_scales(weight, scales), values.shape[1])
        return values.to(tl.bfloat16)
    else:
        values = (
            upcast.e2m1_bf16(codes) if codes.dtype == tl.int32 else upcast.e4m3_bf16(codes, WORDS)
        )
        if scales is not None:
            factors = scale_values(scales)
            if _defers_bias(weight.scales, False):
                factors *= 2.0**112
            elif codes.dtype == tl.int32:  # An E8M0 scale has no room for the bias.
                values = upcast.times(values, tl.full(values.shape, 2.0**126, tl.bfloat16))
            values = upcast.times(values, _spread(factors.to(tl.bfloat16), values.shape[1]))
        return values


@triton.jit
def _spread(scales, COUNT: tl.constexpr):
    ROWS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    return scales[:, :, None].broadcast_to(ROWS, GROUPS, COUNT // GROUPS).reshape(ROWS, COUNT)


@triton.jit
def in_groups(values, GROUP: tl.constexpr):
    """Split the last axis into groups, with a new last axis inside each."""
    return values.reshape(_with_last(values.shape, values.shape[-1] // GROUP, GROUP))


@triton.jit
def scale_rows(weight, rows, results):
    """Complete dot products with the numbered rows."""
    if _defers_bias(weight.scales, weight.NATIVE_FP4):
        results *= 2.0**14
    if weight.row_scales is not None:
        results *= tl.load(weight.row_scales + rows)
    return results


@triton.jit
def _decode_kernel(weight, out, WIDTH: tl.constexpr):
    """Decode one row, whose scales are all one."""
    row = tl.zeros((1, 1), tl.int64)
    values = decode_codes(weight, load_codes(weight, row, 0, WIDTH, WIDTH, 8, ""))
    at = out + columns(row, 0, WIDTH, 8)
    tl.store(at, values * decode_scales(weight, tl.full((1, 1), 1, tl.float32)))


def decode_every_byte(device: torch.device, native_fp4: bool) -> torch.Tensor:
    """Return the two E2M1 values in each of the 256 bytes, as a kernel decodes them."""
    words = torch.arange(256, device=device).to(torch.uint8).view(torch.int32)
    out = torch.empty(512, device=device)
    one = tl.constexpr(1)
    weight = Packed(words, None, None, one, one, tl.constexpr(native_fp4), tl.constexpr(False))
    _decode_kernel[(1,)](weight, out, 512)
    return out
