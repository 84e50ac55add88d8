"""The weight formats (BF16, FP8, MXFP8, NVFP4 and MXFP4), and a matrix stored in one of them."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Bit 3 of a code is its sign.
E8M0_NAN = 255


@dataclass(frozen=True, slots=True)
class Format:
    """W[n, k] = data[n, k] * scales[n // block_rows, k // block_columns] * row_scales[n]."""

    name: str
    bits: int = 16  # 8 is E4M3. 4 is E2M1, two to a byte, with the even column in the low half.
    scale_dtype: torch.dtype | None = None  # uint8 is E8M0: b stands for 2^(b - 127).
    block_rows: int = 1
    block_columns: int = 1
    has_row_scales: bool = False  # They also carry a scale for a whole matrix, repeated.

    @property
    def is_block_scaled(self) -> bool:
        """Whether its scales are bytes, which Blackwell's tensor cores apply themselves."""
        return self.scale_dtype in (torch.uint8, E4M3)

    def splitting_at(self, row_counts: list[int]) -> "Format":
        """Shrink the blocks until none crosses from one part of a fused matrix into the next."""
        return replace(self, block_rows=math.gcd(self.block_rows, *row_counts))


PLAIN = Format("bf16")
FORMATS = {
    format.name: format
    for format in (
        PLAIN,
        Format("fp8", 8, torch.float32, block_rows=128, block_columns=128),
        Format("fp8-channel", 8, has_row_scales=True),
        Format("mxfp8", 8, torch.uint8, block_columns=32),
        Format("nvfp4", 4, E4M3, block_columns=16, has_row_scales=True),
        Format("mxfp4", 4, torch.uint8, block_columns=32),
    )
}


@dataclass(frozen=True, slots=True)
class Weight:
    """[rows, width]. A layer's experts are one matrix, with each expert's rows together."""

    data: Tensor
    format: Format = PLAIN
    scales: Tensor | None = None
    row_scales: Tensor | None = None  # fp32
    input_scale: Tensor | None = None  # [1] fp32, in NVFP4: the row scale of all its inputs.
    quantizes: bool = False  # Whether ops quantise its inputs, as `empty_inputs` holds them.

    @classmethod
    def empty(
        cls, format: Format, num_rows: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> "Weight":
        """`dtype` is that of a plain matrix."""
        dtype = {16: dtype, 8: E4M3, 4: torch.uint8}[format.bits]
        stored = width // 2 if format.bits == 4 else width
        data = torch.empty(num_rows, stored, dtype=dtype, device=device)
        blocks = (math.ceil(num_rows / format.block_rows), math.ceil(width / format.block_columns))
        scales = data.new_empty(blocks, dtype=format.scale_dtype) if format.scale_dtype else None
        row_scales = (
            data.new_empty(num_rows, dtype=torch.float32) if format.has_row_scales else None
        )
        input_scale = data.new_zeros(1, dtype=torch.float32) if format == FORMATS["nvfp4"] else None
        return cls(data, format, scales, row_scales, input_scale)

    def empty_inputs(self, num_tokens: int, block_columns: int) -> "Weight":
        """Room for quantised inputs, a row for each token. Only FP8 takes any `block_columns`.

        Its scales are powers of two, so a value rounds alike in any block, unless it is subnormal.
        """
        fp8 = replace(FORMATS["mxfp8"], block_columns=block_columns)
        format = replace(self.format, has_row_scales=False) if self.format.is_block_scaled else fp8
        inputs = Weight.empty(format, num_tokens, self.shape[1], E4M3, self.data.device)
        return replace(inputs, row_scales=self.input_scale)

    @property
    def shape(self) -> tuple[int, int]:
        num_rows, stored = self.data.shape
        return num_rows, stored * 2 if self.format.bits == 4 else stored

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.data, self.scales, self.row_scales) if part is not None]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def rows(self, start: int, count: int) -> "Weight":
        """Return a view, whose ends must lie between blocks."""
        rows, per_block = slice(start, start + count), self.format.block_rows
        blocks = slice(rows.start // per_block, rows.stop // per_block)
        scales = None if self.scales is None else self.scales[blocks]
        row_scales = None if self.row_scales is None else self.row_scales[rows]
        return replace(self, data=self.data[rows], scales=scales, row_scales=row_scales)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.format.bits == 16:
            return self.data.to(dtype)
        exact = torch.promote_types(dtype, torch.float32)
        values = _unpack_e2m1(self.data, exact) if self.format.bits == 4 else self.data.to(exact)
        if self.scales is not None:
            values *= spread_scales(self.scales, self.format, self.shape).to(exact)
        if self.row_scales is not None:
            values *= self.row_scales[:, None]
        return values.to(dtype)


def spread_scales(scales: Tensor, format: Format, shape: tuple[int, int]) -> Tensor:
    """Return each element's block scale, in FP32."""
    values = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    blocks = values[:, None, :, None].expand(-1, format.block_rows, -1, format.block_columns)
    return blocks.flatten(2).flatten(0, 1)[: shape[0], : shape[1]]


def _unpack_e2m1(data: Tensor, dtype: torch.dtype) -> Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES, dtype=dtype, device=data.device)
    values = torch.cat([magnitudes, -magnitudes])
    by_byte = torch.stack([values.repeat(16), values.repeat_interleave(16)], dim=1)
    return by_byte[data.int()].flatten(1)


def is_finite(tensor: Tensor) -> bool:
    """It copies nothing. Bytes are taken for E8M0 scales, since every FP4 code is a number."""
    if tensor.dtype == E4M3:  # Its NaNs are the largest signed byte and the largest unsigned one.
        return bool(tensor.view(torch.int8).max() < 127 and tensor.view(torch.uint8).max() < 255)
    if tensor.itemsize == 1:
        return bool(tensor.view(torch.uint8).max() < E8M0_NAN)
    return bool(torch.stack(tensor.aminmax()).isfinite().all())
