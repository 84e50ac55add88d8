"""What the code that names a model's tensors asks of the code that loads or draws them."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from warpdecode.kernels.ops import KvScales
from warpdecode.weights.formats import Format, Weight
from warpdecode.weights.layouts import Shape
from warpdecode.weights.table import Table
from warpdecode.weights.window import Window


class Part(NamedTuple):
    """A matrix, or a stack of them, as a checkpoint stores it."""

    name: str
    shape: Shape
    window: Window

    @classmethod
    def of(cls, name: str, height: int, width: int, **window: range) -> "Part":
        return cls(name, (height, width), Window.of(height, width, **window))

    @property
    def num_rows(self) -> int:
        """The rows in the window, over all the matrices that it takes."""
        stack = range(math.prod(self.shape[:-1]) // self.window.height)
        return len(self.window.matrices or stack) * len(self.window.rows)


class Source(Protocol):
    """Allocates each weight, and knows how to fill it."""

    def plain(
        self, name: str, shape: Shape, dtype: torch.dtype | None = None, rows: Sequence[int] = ()
    ) -> Tensor:
        """These rows of a tensor that is never quantised."""

    def format_of(self, part: Part) -> Format:
        """The format that the checkpoint, or for random weights the config, gives it."""

    def matrix(self, parts: list[Part], matrix_rows: int, precise: bool = False) -> Weight:
        """Fuse the parts into one weight. A stack is made of matrices of `matrix_rows`.

        A precise weight is never quantised by us. Only its parts may differ in format.
        """

    def kv_scales(self, attention: str) -> KvScales: ...

    def for_drafts(self, head: Weight) -> Weight:
        """A copy of the output head that is quicker to read, or else the head itself."""

    def table(self, module: str, num_rows: int, width: int) -> Table:
        """This rank's part of an n-gram table. A stored one says itself how many rows it has."""

    def integers(self, name: str, made_up: Sequence[int]) -> Sequence[int]:
        """A short list, which for random weights is the one that is given."""
