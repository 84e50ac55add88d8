"""The tables that stand in for the interpreter's conversions give its answers, bit for bit."""

import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter

from support.interpreter import convert_by_table, convert_float


@pytest.mark.parametrize("rounding", [None, interpreter._ir.ROUNDING_MODE.RTNE], ids=str)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (tl.float32, tl.bfloat16),
        (tl.float32, tl.float16),
        (tl.float32, tl.float8e4nv),
        (tl.bfloat16, tl.float32),
        (tl.float8e4nv, tl.float16),
    ],
    ids=str,
)
def test_a_table_converts_as_the_interpreter_does(source, target, rounding):
    bits = source.primitive_bitwidth
    drawn = np.random.default_rng(0).integers(2**bits, size=2**16, dtype=f"uint{bits}")
    normal = drawn | 1 << source.fp_mantissa_width
    for values in (drawn, normal.reshape(256, 256).T, drawn[:1] * 0, drawn[:1] * 0 + 1):
        actual = convert_by_table(values, source, target, rounding)
        expected = convert_float(values, source, target, rounding)
        np.testing.assert_array_equal(actual, expected, strict=True)
