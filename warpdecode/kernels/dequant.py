"""Reads and decodes weights inside a kernel. No other kernel code knows the formats.

Values widen exactly, and scales apply in FP32, so a packed weight loses nothing further.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warpdecode.weights.weight import Weight

# Triton's interpreter, which runs the tests, has no PTX or BF16 arithmetic, and truncates.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


class Packed(NamedTuple):
    """A `Weight` as a kernel's argument. The pointers' types tell the format."""

    data: Any  # bf16, E4M3, or int32 words of eight E2M1 codes
    scales: Any  # None, fp32, E4M3 or E8M0 bytes
    row_scales: Any
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    NATIVE_FP4: tl.constexpr
    HOPPER: tl.constexpr


def packed(weight: Weight, native_fp4: bool, hopper: bool) -> Packed:
    format, is_fp4 = weight.format, weight.format.bits == 4
    data = weight.data.view(torch.int32) if is_fp4 else weight.data
    constants = (format.block_rows, format.block_columns, native_fp4 and is_fp4, hopper)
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
    """With no contiguous axis, threads lie along the first. SINGLY puts the columns there."""
    if SINGLY:
        at = _to_front(at)
        if mask is not None:
            mask = _to_front(mask)
    if mask is None:
        values = tl.load(at, eviction_policy=EVICT)
    else:
        values = tl.load(at, mask, 0.0, eviction_policy=EVICT)
    if SINGLY:
        values = values.permute(1, 0) if len(at.shape) == 2 else values.permute(1, 2, 0)
    return values


@triton.jit
def _to_front(values):
    return values.permute(1, 0) if len(values.shape) == 2 else values.permute(2, 0, 1)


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
    at = (weight.data.to(tl.pointer_type(tl.int32)) if WORDS else weight.data) + rows * (
        WIDTH // PER
    )
    return load_columns(at, start // PER, WIDTH // PER, TILE_K // PER, RUN // PER, EVICT)


@triton.jit
def load_scales(weight, rows, start, WIDTH: tl.constexpr, TILE_K: tl.constexpr, RUN: tl.constexpr):
    """Load the scales of those columns, still packed: one a run, or one a block if shorter."""
    BLOCKS: tl.constexpr = (WIDTH + weight.BLOCK_COLUMNS - 1) // weight.BLOCK_COLUMNS
    GROUP: tl.constexpr = min(RUN, weight.BLOCK_COLUMNS)
    at = weight.scales + rows // weight.BLOCK_ROWS * BLOCKS
    group = columns(rows, start // GROUP, TILE_K // GROUP, RUN // GROUP)
    block = group // (weight.BLOCK_COLUMNS // GROUP)
    mask = None if WIDTH % TILE_K == 0 else block < BLOCKS
    return _load(at + block, mask, RUN == GROUP and RUN < TILE_K, "")


@triton.jit
def decode_codes(weight, codes):
    """Return the codes' values in FP32, to be multiplied by `decode_scales`."""
    if codes.dtype == tl.int32:
        values = _e2m1_native(codes) if weight.NATIVE_FP4 else _e2m1_portable(codes)
        values = values.reshape(_with_last(codes.shape, 8 * codes.shape[-1]))
        return values.to(tl.float16, bitcast=True).to(tl.float32)
    elif codes.dtype == tl.float8e4nv:
        return codes.to(tl.float16).to(tl.float32)
    else:
        return codes.to(tl.float32)


@triton.jit
def _scale_values(scales):
    if scales.dtype == tl.uint8:  # Byte 0, which means 2^-127, comes out as 0.
        return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif scales.dtype == tl.float8e4nv:
        return scales.to(tl.float16).to(tl.float32)
    else:
        return scales


@triton.jit
def decode_scales(weight, scales):
    values = _scale_values(scales)
    if weight.data.dtype.element_ty == tl.int32 and not weight.NATIVE_FP4:
        values *= 2.0**14
    return values


@triton.jit
def decode_bf16(weight, codes, scales):
    """Return [rows, columns] of BF16 for the tensor cores: the codes times `scales`, if given.

    That is exact for 8-bit scales: a product has at most six significant bits, and BF16 has eight.
    """
    WORDS: tl.constexpr = codes.dtype != weight.data.dtype.element_ty
    if WORDS:
        codes = _from_words(codes, weight.data.dtype.element_ty)
    if codes.dtype == tl.bfloat16:
        return codes
    elif INTERPRETED or weight.NATIVE_FP4:
        values = decode_codes(weight, codes)
        if scales is not None:
            values *= _spread(decode_scales(weight, scales), values.shape[1])
        return values.to(tl.bfloat16)
    else:
        values = _e2m1_bf16(codes) if codes.dtype == tl.int32 else _e4m3_bf16(codes, WORDS)
        if scales is not None:
            factors = _spread(_scale_values(scales).to(tl.bfloat16), values.shape[1])
            values = tl.inline_asm_elementwise(
                "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}",
                "=r,r,r", [values, factors], tl.bfloat16, is_pure=True, pack=2,
            )  # fmt: skip
        return values


@triton.jit
def _from_words(words, TYPE: tl.constexpr):
    parts = _halves(words)
    if TYPE.primitive_bitwidth == 8:
        parts = tl.join(parts.to(tl.int8), (parts >> 8).to(tl.int8))
    return parts.reshape(words.shape[0], parts.numel // words.shape[0]).to(TYPE, bitcast=True)


@triton.jit
def _spread(scales, COUNT: tl.constexpr):
    ROWS: tl.constexpr = scales.shape[0]
    GROUPS: tl.constexpr = scales.shape[1]
    return scales[:, :, None].broadcast_to(ROWS, GROUPS, COUNT // GROUPS).reshape(ROWS, COUNT)


@triton.constexpr_function
def _e4m3_pair(result, source, selector):
    """PTX that moves two codes' bits to their places in BF16, then raises the exponent by 120."""
    return f"""{{
    .reg .b32 bits, bias, zero;
    mov.b32 bias, 0x7B807B80; mov.b32 zero, 0x80008000;
    prmt.b32 bits, {source}, 0, {selector}; shl.b32 bits, bits, 4; and.b32 bits, bits, 0x87F087F0;
    fma.rn.bf16x2 {result}, bits, bias, zero;
    }}"""


@triton.jit
def _e4m3_bf16(codes, FOURS: tl.constexpr):
    """A register holds four codes if they were loaded as words, and two from shared memory."""
    codes = codes.to(tl.int8, bitcast=True)
    if FOURS:
        PTX: tl.constexpr = _e4m3_pair("a", "$2", 0x9180) + _e4m3_pair("$1", "$2", 0xB3A2)
        return tl.inline_asm_elementwise(
            "{.reg .b32 a;" + PTX + "mov.b32 $0, a;}", "=r,=r,r", [codes], tl.bfloat16, True, 4
        )
    else:
        PTX: tl.constexpr = _e4m3_pair("$0", "a", 0x9180)  # type: ignore[no-redef]
        return tl.inline_asm_elementwise(
            "{.reg .b32 a; cvt.u32.u16 a, $1;" + PTX + "}", "=r,h", [codes], tl.bfloat16, True, 2
        )


@triton.jit
def _e2m1_bf16_pair(low, high, SELECTOR: tl.constexpr):
    """One multiply copies a code to both the sign and the exponent, which is short by 2^126."""
    return tl.inline_asm_elementwise(
        """{
        .reg .b32 a, bias, zero;
        mov.b32 bias, 0x7E807E80; mov.b32 zero, 0x80008000;
        prmt.b32 a, $1, $2, $3; mul.lo.u32 a, a, 0x1040; and.b32 a, a, 0x81C081C0;
        fma.rn.bf16x2 $0, a, bias, zero;
        }""",
        "=r,r,r,r", [low, high, tl.full(low.shape, SELECTOR, tl.int32)], tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def _e2m1_bf16(words):
    low, high = words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F
    a, b = _e2m1_bf16_pair(low, high, 0x8480), _e2m1_bf16_pair(low, high, 0x8581)
    c, d = _e2m1_bf16_pair(low, high, 0x8682), _e2m1_bf16_pair(low, high, 0x8783)
    values = _in_order(a, b, c, d).reshape(words.shape[0], 8 * words.shape[1])
    return values.to(tl.bfloat16, bitcast=True)


@triton.jit
def in_groups(values, GROUP: tl.constexpr):
    """Split the last axis into groups, with a new last axis inside each."""
    return values.reshape(_with_last(values.shape, values.shape[-1] // GROUP, GROUP))


@triton.jit
def scale_rows(weight, rows, results):
    """Complete dot products with the numbered rows."""
    if weight.row_scales is not None:
        results *= tl.load(weight.row_scales + rows)
    return results


@triton.jit
def _halves(words):
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.jit
def _e2m1_pair(words, FIRST: tl.constexpr):
    """Codes FIRST and FIRST + 4 of each word, as the FP16 bits of their values over 2^14."""
    top = words.to(tl.uint32, bitcast=True) << (12 - 4 * FIRST)
    return _halves((top & 0x80008000) | ((top >> 3) & 0x0E000E00))


@triton.jit
def _e2m1_portable(words):
    evens = tl.join(_e2m1_pair(words, 0), _e2m1_pair(words, 2))
    return tl.join(evens, tl.join(_e2m1_pair(words, 1), _e2m1_pair(words, 3)))


@triton.jit
def _e2m1_native(words):
    """The FP16 bits of each word's codes, by Blackwell's own instruction."""
    a, b, c, d = tl.inline_asm_elementwise(
        """{
        .reg .b8 a, b, c, d;
        mov.b32 {a, b, c, d}, $4;
        cvt.rn.f16x2.e2m1x2 $0, a;
        cvt.rn.f16x2.e2m1x2 $1, b;
        cvt.rn.f16x2.e2m1x2 $2, c;
        cvt.rn.f16x2.e2m1x2 $3, d;
        }""",
        "=r,=r,=r,=r,r", [words], (tl.int32, tl.int32, tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip
    return _in_order(a, b, c, d)


@triton.jit
def _in_order(a, b, c, d):
    return _halves(tl.join(tl.join(a, c), tl.join(b, d)))


@triton.jit
def _decode_kernel(weight, out, WIDTH: tl.constexpr):
    """Decode one row, whose scales are all one."""
    row = tl.zeros((1, 1), tl.int64)
    values = decode_codes(weight, load_codes(weight, row, 0, WIDTH, WIDTH, 8, ""))
    tl.store(
        out + columns(row, 0, WIDTH, 8),
        values * decode_scales(weight, tl.full((1, 1), 1, tl.float32)),
    )


def decode_every_byte(device: torch.device, native_fp4: bool) -> torch.Tensor:
    """Return the two E2M1 values in each of the 256 bytes, as a kernel decodes them."""
    words = torch.arange(256, device=device).to(torch.uint8).view(torch.int32)
    out = torch.empty(512, device=device)
    one = tl.constexpr(1)
    _decode_kernel[(1,)](
        Packed(words, None, None, one, one, tl.constexpr(native_fp4), tl.constexpr(False)), out, 512
    )
    return out
