"""The bit patterns and instructions that upcast E4M3 and E2M1 codes, exactly."""

import triton
import triton.language as tl

# Triton's interpreter, which runs the tests, has no PTX or BF16 arithmetic, and truncates.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def times(a, b):
    """Multiply BF16 two at a time, subnormals too."""
    return tl.inline_asm_elementwise(
        "{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $0, $1, $2, z;}",
        "=r,r,r", [a, b], tl.bfloat16, is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def from_words(words, TYPE: tl.constexpr):
    parts = _halves(words)
    if TYPE.primitive_bitwidth == 8:
        parts = tl.join(parts.to(tl.int8), (parts >> 8).to(tl.int8))
    return parts.reshape(words.shape[0], parts.numel // words.shape[0]).to(TYPE, bitcast=True)


@triton.jit
def e4m3_fp16(words):
    """Convert each half of a word as it lies. Triton would take its bytes apart first."""
    if INTERPRETED:
        return from_words(words, tl.float8e4nv).to(tl.float16)
    else:
        pairs = tl.inline_asm_elementwise(
            "cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [from_words(words, tl.int16)], tl.int32, True, 1
        )
        return from_words(pairs, tl.float16)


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
def e4m3_bf16(codes, FOURS: tl.constexpr):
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
    """One multiply copies a code to both the sign and the exponent."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3; mul.lo.u32 $0, $0, 0x1040; and.b32 $0, $0, 0x81C081C0;",
        "=r,r,r,r", [low, high, tl.full(low.shape, SELECTOR, tl.int32)], tl.int32, True, 1,
    )  # fmt: skip


@triton.jit
def e2m1_bf16(words):
    """Each row's values over 2^126."""
    low, high = words & 0x0F0F0F0F, (words >> 4) & 0x0F0F0F0F
    a, b = _e2m1_bf16_pair(low, high, 0x8480), _e2m1_bf16_pair(low, high, 0x8581)
    c, d = _e2m1_bf16_pair(low, high, 0x8682), _e2m1_bf16_pair(low, high, 0x8783)
    values = _in_order(a, b, c, d).reshape(words.shape[0], 8 * words.shape[1])
    return values.to(tl.bfloat16, bitcast=True)


@triton.jit
def _halves(words):
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))


@triton.constexpr_function
def _floats(count):
    return (tl.float32,) * count


@triton.constexpr_function
def _e2m1_four(source, first):
    """PTX that upcasts the high code of each byte into every other result, from `first` on."""
    a, b, c, d = range(first, 8, 2)
    return f"""{{
    .reg .b32 bits, pair; .reg .b16 low, high;
    shr.u32 bits, {source}, 3; lop3.b32 bits, {source}, bits, 0x80808080, 0xE4;
    and.b32 pair, bits, 0x8E008E00;
    mov.b32 {{low, high}}, pair; cvt.f32.f16 ${b}, low; cvt.f32.f16 ${d}, high;
    shl.b32 pair, bits, 8; and.b32 pair, pair, 0x8E008E00;
    mov.b32 {{low, high}}, pair; cvt.f32.f16 ${a}, low; cvt.f32.f16 ${c}, high;
    }}"""


@triton.jit
def e2m1_portable(words):
    """Each word's values over 2^14, which is what a code's bits mean at the top of an FP16."""
    if INTERPRETED:
        codes = words.reshape(words.numel, 1) >> 4 * tl.arange(0, 8)[None, :]
        bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.int16)
        return bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        PTX: tl.constexpr = _e2m1_four("odd", 1) + _e2m1_four("even", 0)
        v = tl.inline_asm_elementwise(
            "{.reg .b32 odd, even; mov.b32 odd, $8; shl.b32 even, odd, 4;" + PTX + "}",
            "=f,=f,=f,=f,=f,=f,=f,=f,r", [words], _floats(8), is_pure=True, pack=1,
        )  # fmt: skip
        evens = tl.join(tl.join(v[0], v[4]), tl.join(v[2], v[6]))
        return tl.join(evens, tl.join(tl.join(v[1], v[5]), tl.join(v[3], v[7])))


@triton.jit
def e2m1_native(words):
    """Each word's values, by Blackwell's own instruction."""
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
    return _in_order(a, b, c, d).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _in_order(a, b, c, d):
    return _halves(tl.join(tl.join(a, c), tl.join(b, d)))
