"""The part of a matrix that one rank holds, and how to copy it out of the whole, still packed."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from warpdecode.weights.formats import Format, Weight


@dataclass(frozen=True, slots=True)
class Window:
    """The same rows and columns of each matrix in a stack."""

    height: int
    width: int
    rows: range
    columns: range
    matrices: range | None = None  # Those of the stack that it takes, if not all.

    @classmethod
    def of(
        cls, height: int, width: int, rows: range | None = None, columns: range | None = None
    ) -> "Window":
        return cls(height, width, rows or range(height), columns or range(width))

    @property
    def is_whole(self) -> bool:
        return self == Window.of(self.height, self.width)

    def fit(self, format: Format) -> Format:
        """Shrink the blocks until the window cuts none. They repeat the scale, which is exact."""
        format = format.splitting_at([self.height, self.rows.start, self.rows.stop])
        if len(self.columns) == self.width:
            return format
        columns = math.gcd(format.block_columns, self.columns.start, self.columns.stop)
        return replace(format, block_columns=columns)

    def copy(self, shard: Weight, whole: Weight) -> None:
        self.copy_data(shard, whole.data)
        if whole.scales is not None:
            self.copy_scales(shard, whole.scales[None], whole.format, whole.shape[0])
        if whole.row_scales is not None:
            self.copy_row_scales(shard, whole.row_scales)

    def copy_data(self, shard: Weight, data: Tensor) -> None:
        self._copy(shard.data, data, 1, 2 if shard.format.bits == 4 else 1)

    def copy_scales(self, shard: Weight, scales: Tensor, format: Format, num_rows: int) -> None:
        """`scales` is a stack of tables in `format`'s blocks, each for `num_rows` rows."""
        assert shard.scales is not None
        rows, columns = shard.format.block_rows, shard.format.block_columns
        if rows < format.block_rows:
            scales = scales.repeat_interleave(format.block_rows // rows, 1)[:, : num_rows // rows]
        if columns < format.block_columns:
            scales = scales.repeat_interleave(format.block_columns // columns, 2)
        self._copy(shard.scales, scales, rows, columns)

    def copy_row_scales(self, shard: Weight, row_scales: Tensor) -> None:
        assert shard.row_scales is not None
        self._copy(shard.row_scales, row_scales[:, None], 1, self.width)

    def _copy(self, target: Tensor, whole: Tensor, rows: int, columns: int) -> None:
        """Each element of `whole` stands for this many of the matrix's rows and columns."""
        stack = whole.reshape(-1, self.height // rows, whole.shape[-1])
        if self.matrices:
            stack = stack[self.matrices.start : self.matrices.stop]
        part = stack[:, _blocks(self.rows, rows), _blocks(self.columns, columns)]
        target.view(part.shape).copy_(part)


def _blocks(indices: range, size: int) -> slice:
    return slice(indices.start // size, math.ceil(indices.stop / size))
