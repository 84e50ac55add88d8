"""Rounds plain weights, or activations, to the nearest values of a packed format."""

from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.weights.formats import E2M1_MAGNITUDES, E4M3, E8M0_NAN, Weight, spread_scales

_LARGEST = {8: 448.0, 4: 6.0}
_TINY = 2.0**-100  # The least peak, so that a block of zeros still has a scale to divide by.
_PIECE = 2**20  # Elements rounded at a time, which bounds the FP32 copies.


def quantize_into(weight: Weight, values: Tensor, matrix_rows: int | None = None) -> None:
    """Fill `weight` from `values`, a stack of matrices of `matrix_rows` rows, or else just one."""
    if weight.format.bits == 16:
        weight.data.copy_(values)
        return
    num_rows, width = weight.shape
    matrix_rows = matrix_rows or num_rows
    step = max(_PIECE // (matrix_rows * width), 1) * matrix_rows
    for start in range(0, num_rows, step):
        piece = values[start : start + step].to(weight.data.device).float()
        _quantize(weight.rows(start, len(piece)), piece, matrix_rows)


def requantize(weight: Weight, source: Weight) -> None:
    """Fill `weight` from a matrix in any format. Each row gets a scale of its own, if any."""
    step = max(_PIECE // (128 * source.shape[1]), 1) * 128  # No block of scales is taller.
    for start in range(0, source.shape[0], step):
        piece = source.rows(start, step).dequantize(torch.float32)
        quantize_into(weight.rows(start, len(piece)), piece, matrix_rows=1)


def rounded_inputs(values: Tensor, weight: Weight) -> Tensor:
    """Return in FP32 what is left of `values` once they are quantised as inputs of `weight`."""
    inputs, scale = weight.empty_inputs(*values.shape), weight.input_scale
    _quantize(replace(inputs, row_scales=None), values.float() / (1 if scale is None else scale), 1)
    return inputs.dequantize(torch.float32)


def fill_random(weight: Weight, std: float, generator: torch.Generator | None = None) -> None:
    """Fill with normally distributed values, never holding more than a piece unpacked."""
    if weight.format.bits == 16:
        weight.data.normal_(0, std, generator=generator)
        return
    if weight.input_scale is not None:
        weight.input_scale.fill_(std)  # Any small number suits inputs of about 1.
    num_rows, width = weight.shape
    step = max(8 * _PIECE // (128 * width), 1) * 128
    for start in range(0, num_rows, step):
        piece = torch.empty(min(step, num_rows - start), width, device=weight.data.device)
        quantize_into(weight.rows(start, len(piece)), piece.normal_(0, std, generator=generator))


def _quantize(weight: Weight, values: Tensor, matrix_rows: int) -> None:
    format, largest = weight.format, _LARGEST[weight.format.bits]
    if weight.row_scales is not None:
        # With block scales this is one for each matrix, which brings those into E4M3's range.
        height = 1 if weight.scales is None else matrix_rows
        reach = largest if weight.scales is None else largest * _LARGEST[8]
        peaks = _peaks(values, height, values.shape[1]).flatten()
        weight.row_scales.copy_((peaks / reach).repeat_interleave(height))
        values = values / weight.row_scales[:, None]
    if weight.scales is not None:
        wanted = _peaks(values, format.block_rows, format.block_columns) / largest
        if format.scale_dtype == torch.uint8:  # Rounded up, so that no value is clipped.
            wanted = (wanted.log2().ceil() + 127).nan_to_num(E8M0_NAN, posinf=E8M0_NAN)
        elif format.scale_dtype == E4M3:
            wanted = wanted.clamp(2.0**-9, _LARGEST[8])
        weight.scales.copy_(wanted)
        values = values / spread_scales(weight.scales, format, weight.shape)
    weight.data.copy_(_pack_e2m1(values) if format.bits == 4 else values.clamp(-largest, largest))


def _peaks(values: Tensor, num_rows: int, num_columns: int) -> Tensor:
    """The largest magnitude in each block."""
    padded = F.pad(values, (0, -values.shape[1] % num_columns, 0, -len(values) % num_rows))
    blocks: Tensor = padded.unflatten(1, (-1, num_columns)).unflatten(0, (-1, num_rows))
    return blocks.abs().amax(3).amax(1).clamp_(min=_TINY)


def _pack_e2m1(values: Tensor) -> Tensor:
    codes, magnitudes = (values < 0).to(torch.uint8) * 8, values.abs()
    for code, (low, high) in enumerate(pairwise(E2M1_MAGNITUDES)):
        middle = (low + high) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle  # Ties go to even.
    pairs: Tensor = codes[:, ::2] | codes[:, 1::2] << 4
    return pairs
