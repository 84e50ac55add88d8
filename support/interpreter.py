"""Has Triton's interpreter skip work that changes no result, and that is most of a launch."""

import functools
import inspect
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import triton.language as tl
from triton.runtime import interpreter

convert_float = interpreter._convert_float
_MAX_PAIRS = 2000  # Each may hold a whole tile of one literal.


@functools.cache
def _conversions(source, target, rounding):
    """Triton's own answer for every value of the first 17 bits."""
    bits = source.primitive_bitwidth
    values = np.arange(2 ** min(bits, 17), dtype=f"uint{bits}") << max(bits - 17, 0)
    return convert_float(values, source, target, rounding)


def convert_by_table(values, source, target, rounding):
    """Triton rounds by the first bit that it drops, so later ones count only in a subnormal."""
    bits = source.primitive_bitwidth
    if values.itemsize * 8 == bits:
        index = values.view(f"uint{bits}")
        if bits <= 16:
            return _conversions(source, target, rounding).take(index)
        narrows = source.is_fp32() and target.fp_mantissa_width <= 7
        if narrows and not ((index << 1) - 1 < 2**24 - 1).any():
            return _conversions(source, target, rounding).take(index >> 15)
    return convert_float(values, source, target, rounding)


@functools.cache
def _interpreted(builtin):
    def call(*args, _semantic=None, **named):
        return builtin(*args, _semantic=interpreter.interpreter_semantic, **named)

    return call


def _patch_the_language_once_a_launch(monkeypatch):
    """Triton searches and patches it at each nested call, though the patches last to the end."""
    patch_lang, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def languages(fn):
        return frozenset(v for v in fn.__globals__.values() if v is tl or v is tl.core)

    @functools.cache
    def builtins(owner):
        return [name for name, member in inspect.getmembers(owner) if tl.core.is_builtin(member)]

    def patch_builtins(owner, builder, scope):
        for name in builtins(owner):
            if tl.core.is_builtin(member := getattr(owner, name)):
                scope.set_attr(owner, name, _interpreted(member))

    def patch_once(fn):
        if (wanted := languages(fn)) not in patched:
            patched.add(wanted)
            return patch_lang(fn)

    def launch_afresh(*args, **named):
        patched.clear()
        return launch(*args, **named)

    monkeypatch.setattr(interpreter, "_patch_builtin", patch_builtins)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _work_out_each_type_once(monkeypatch):
    """Triton builds the same few types and shapes again for each operation."""
    init_block, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    np_dtype, blocks, tensors, np_dtypes = interpreter._get_np_dtype, {}, {}, {}

    def init_block_once(block, element_ty, shape):
        if (key := (element_ty.name, *map(int, getattr(shape, "values", shape)))) not in blocks:
            init_block(block, element_ty, shape)
            blocks[key] = vars(block).copy()
        block.__dict__ = blocks[key].copy()

    def init_tensor_once(tensor, handle, type):
        if type.name not in tensors:
            init_tensor(tensor, None, type)
            tensors[type.name] = tensor.shape, tensor.numel
        tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
        tensor.shape, tensor.numel = tensors[type.name]

    def np_dtype_once(dtype):
        if dtype.name not in np_dtypes:
            np_dtypes[dtype.name] = np_dtype(dtype)
        return np_dtypes[dtype.name]

    def same_type(dtype, other):
        return dtype is other or equals(dtype, other)

    equals = tl.dtype.__eq__
    monkeypatch.setattr(tl.block_type, "__init__", init_block_once)
    monkeypatch.setattr(tl.tensor, "__init__", init_tensor_once)
    monkeypatch.setattr(tl.dtype, "__eq__", same_type)
    monkeypatch.setattr(interpreter, "_get_np_dtype", np_dtype_once)


def _repeat(operand, result):
    """A function that does to another operand of this kind what Triton did to this one, or None."""
    builder = interpreter.interpreter_builder
    if not isinstance(operand, tl.tensor):
        return lambda _: result
    if result is operand:
        return lambda same: same
    if operand.dtype != result.dtype or len(operand.shape) not in (0, len(result.shape)):
        return None
    type, shape = result.type, tuple(map(int, result.shape))
    if operand.type.is_block():
        return lambda block: tl.tensor(builder.create_broadcast(block.handle, shape), type)
    sized = SimpleNamespace(shape=shape)
    return lambda scalar: tl.tensor(builder.create_splat(sized, scalar.handle), type)


def _match_each_pair_of_operands_once(monkeypatch):
    """How Triton checks and broadcasts two operands depends only on their types and literals."""
    semantic = type(interpreter.interpreter_semantic)
    match, known = semantic.binary_op_type_checking_impl, {}

    def match_once(self, lhs, rhs, *flags, **named):
        left = lhs.type.name if isinstance(lhs, tl.tensor) else repr(lhs)
        right = rhs.type.name if isinstance(rhs, tl.tensor) else repr(rhs)
        if steps := known.get(key := (left, right, flags, *named.items())):
            return steps[0](lhs), steps[1](rhs)
        results = match(self, lhs, rhs, *flags, **named)
        if key not in known:
            if len(known) > _MAX_PAIRS:
                known.clear()
            steps = tuple(map(_repeat, (lhs, rhs), results))
            known[key] = all(steps) and steps
        return results

    monkeypatch.setattr(semantic, "binary_op_type_checking_impl", match_once)


def _read_nvfp4_scales(monkeypatch):
    """Unlike the rest, this changes results: Triton 3.8 takes every block scale for E8M0."""
    prepare = interpreter._prepare_dot_scaled_operand

    def with_e4m3(values, scales, format, k_pack, is_rhs):
        if scales is None or scales.dtype != tl.float8e4nv:
            return prepare(values, scales, format, k_pack, is_rhs)
        spread = interpreter._mxfp_value_handle_to_float32(scales).repeat(16, -1)
        return prepare(values, None, format, k_pack, is_rhs) * (spread.T if is_rhs else spread)

    monkeypatch.setattr(interpreter, "_prepare_dot_scaled_operand", with_e4m3)


@contextmanager
def quickened():
    builder = interpreter.interpreter_builder
    # It tests each integer operation for overflow, and drops the answer unless it is debugging.
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(builder, "options", options)
        monkeypatch.setattr(interpreter, "_convert_float", convert_by_table)
        _patch_the_language_once_a_launch(monkeypatch)
        _work_out_each_type_once(monkeypatch)
        _match_each_pair_of_operands_once(monkeypatch)
        if hasattr(builder, "create_dot_scaled"):
            _read_nvfp4_scales(monkeypatch)
        yield
