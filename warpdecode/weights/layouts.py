"""Recognises how a checkpoint stores one matrix, from the tensors beside it and their types.

Configs list their unquantised modules in three syntaxes, so the tensors are more reliable.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from warpdecode.protocol import StartupError
from warpdecode.weights.checkpoint import Entry
from warpdecode.weights.formats import FORMATS, PLAIN, Format, Weight, is_finite
from warpdecode.weights.window import Window

FLOAT_TYPES = ("BF16", "F16", "F32")
_E8M0_TYPES = ("U8", "F8_E8M0")

Shape = tuple[int, ...]
Fill = Callable[[Tensor], object]


class LayoutError(StartupError):
    def __str__(self) -> str:
        return f"The checkpoint's tensor {self.args[0]}."


@dataclass(frozen=True, slots=True)
class Layout:
    """A stored matrix, or stack of them: its format, and the names of its tensors."""

    format: Format
    shape: Shape
    data: str
    scales: str | None = None
    row_scales: str | None = None

    @property
    def float_names(self) -> list[str]:
        """The tensors that can hold a NaN, which FP4 values cannot."""
        names = [None if self.format.bits == 4 else self.data, self.scales, self.row_scales]
        return [name for name in names if name]

    def fill(self, weight: Weight, window: Window, name: str, stored: Tensor) -> None:
        """Copy the window of one of its tensors into `weight`."""
        if name == self.data:
            window.copy_data(weight, stored)
        elif name == self.scales:
            assert weight.scales is not None
            if weight.scales.itemsize == 1:
                stored = stored.view(weight.scales.dtype)
            stack = stored.reshape(-1, *_block_counts(self.format, self.shape)[-2:])
            window.copy_scales(weight, stack, self.format, self.shape[-2])
        else:
            values = stored.float().reshape(-1, 1)
            if name.endswith("_global_scale"):  # compressed-tensors stores a divisor.
                values = 1 / values
            if not (is_finite(stored) and is_finite(values)):
                raise LayoutError(f"{name} is no usable scale")
            rows_for_each = math.prod(self.shape[:-1]) // len(values)
            window.copy_row_scales(weight, values.expand(-1, rows_for_each).flatten())


def input_scale_fills(entries: Mapping[str, Entry], name: str, largest: Tensor) -> dict[str, Fill]:
    """The parts of a matrix share their inputs, so it takes the scale that clips none of them."""

    def fill(scales: Tensor) -> None:  # An expert that calibration never reached has no number.
        largest.clamp_(min=float(scales.float().nan_to_num(0, 0).max()))

    module = name.removesuffix(".weight")
    if (divisor := f"{module}.input_global_scale") in entries:
        return {divisor: lambda stored: fill(1 / stored.float())}
    return {f"{module}.input_scale": fill}


def find(entries: Mapping[str, Entry], names: Sequence[str], dtypes: Sequence[str]) -> str:
    """Return the first of these spellings that the checkpoint has."""
    name = next((name for name in names if name in entries), None)
    if name is None:
        raise LayoutError(f"{names[0]} is missing")
    if entries[name].dtype not in dtypes:
        raise LayoutError(f"{name} has type {entries[name].dtype}, not {' or '.join(dtypes)}")
    return name


def require_shape(entries: Mapping[str, Entry], name: str, shape: Shape) -> None:
    if entries[name].shape != shape:
        stored = list(entries[name].shape)
        raise LayoutError(f"{name} has shape {stored}, but the config implies {list(shape)}")


def recognize(
    entries: Mapping[str, Entry], name: str, shape: Shape, fp8_blocks: Iterable[tuple[int, int]]
) -> Layout:
    """`name` is the matrix's plain name, and `fp8_blocks` the block shapes that FP8 may have."""
    data = find(entries, (name, f"{name}_packed"), (*FLOAT_TYPES, "F8_E4M3", "U8"))
    dtype = entries[data].dtype
    require_shape(entries, data, (*shape[:-1], shape[-1] // 2) if dtype == "U8" else shape)
    if dtype in FLOAT_TYPES:
        return Layout(PLAIN, shape, data)
    scale_types = (*_E8M0_TYPES, *(["F8_E4M3"] if dtype == "U8" else FLOAT_TYPES))
    # Despite its name, the second multiplies too.
    scales = find(entries, (f"{name}_scale", f"{name}_scale_inv"), scale_types)
    if entries[scales].dtype in FLOAT_TYPES:
        return _recognize_fp8(entries, Layout(FORMATS["fp8"], shape, data, scales), fp8_blocks)
    if entries[scales].dtype in _E8M0_TYPES:
        layout = Layout(FORMATS["mxfp4" if dtype == "U8" else "mxfp8"], shape, data, scales)
    else:
        whole = find(entries, (f"{name}_scale_2", f"{name}_global_scale"), FLOAT_TYPES)
        if math.prod(entries[whole].shape) != 1:
            require_shape(entries, whole, shape[:-2])
        layout = Layout(FORMATS["nvfp4"], shape, data, scales, whole)
    require_whole_blocks(layout.format, name, shape)
    require_shape(entries, scales, _block_counts(layout.format, shape))
    return layout


def require_whole_blocks(format: Format, name: str, shape: Shape) -> None:
    if format.name != "fp8" and shape[-1] % format.block_columns:
        raise LayoutError(
            f"{name} is {shape[-1]} wide, and {format.name} needs "
            f"a multiple of {format.block_columns}"
        )


def _recognize_fp8(
    entries: Mapping[str, Entry], layout: Layout, blocks: Iterable[tuple[int, int]]
) -> Layout:
    assert layout.scales
    stored = _squeezed(entries[layout.scales].shape)  # ModelOpt adds axes of length 1.
    for rows, columns in blocks:
        format = replace(layout.format, block_rows=rows, block_columns=columns)
        if stored == _squeezed(_block_counts(format, layout.shape)):
            return replace(layout, format=format)
    if stored not in ((), _squeezed(layout.shape[:-2]), _squeezed(layout.shape[:-1])):
        raise LayoutError(
            f"{layout.scales} has shape {list(entries[layout.scales].shape)}, which is no scale "
            f"for each tensor, row or configured block of {list(layout.shape)}"
        )
    return Layout(FORMATS["fp8-channel"], layout.shape, layout.data, row_scales=layout.scales)


def _block_counts(format: Format, shape: Shape) -> Shape:
    *stack, rows, columns = shape
    return (*stack, math.ceil(rows / format.block_rows), math.ceil(columns / format.block_columns))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
