"""Allocates each of a rank's weights, and fills it at random. load.py extends it to checkpoints."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warpdecode.kernels.ops import KvScales, Norm
from warpdecode.kernels.runtime.card import read_card
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import E4M3, FORMATS, PLAIN, Format, Weight
from warpdecode.weights.layouts import LayoutError, Shape, require_whole_blocks
from warpdecode.weights.quantize import fill_random, requantize
from warpdecode.weights.table import Table, in_host_memory
from warpdecode.weights.window import Window

META = torch.device("meta")
_NARROWEST_BLOCK = 32  # The kernels take no narrower block of scales, except a format's own.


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


@dataclass(frozen=True, slots=True)
class Build:
    """What one rank's weights are to be."""

    config: ModelConfig
    dtype: torch.dtype
    target: Format = PLAIN
    rank: Rank = ALONE
    table_on_host: bool = False  # Then `Source.num_bytes` leaves the n-gram table out.


class Source:
    """Gives names.py each weight. A subclass must override every method that makes up values.

    These spread tokens over the experts, as trained ones do, since the embedding outweighs what the
    layers add. Otherwise all would choose the same experts, which L2 would then serve too fast.
    """

    stored: Container[str] = ()  # The names in a checkpoint.

    def __init__(self, build: Build, device: torch.device) -> None:
        self.build, self.device, self.num_bytes = build, device, 0
        self.shapes: dict[str, Shape] = {}  # Of the tensors that a checkpoint of it would hold.
        self.last_steps: list[Callable[[], object]] = []  # For when all is filled.
        self._generator = self._own_generator = None
        if device != META:  # The first generator fills what every rank must have alike.
            self._generator = torch.Generator(device).manual_seed(0)
            self._own_generator = torch.Generator(device).manual_seed(1 + build.rank.index)

    def plain(
        self, name: str, shape: Shape, dtype: torch.dtype | None = None, rows: Sequence[int] = ()
    ) -> Tensor:
        """These rows of a tensor that is never quantised."""
        own = (len(rows), *shape[1:]) if rows else shape
        tensor = torch.empty(own, dtype=dtype or self.build.dtype, device=self.device)
        self.num_bytes += tensor.nbytes
        self.shapes[name] = shape
        self._fill_plain(tensor, name, shape, rows)
        return tensor

    def _fill_plain(self, tensor: Tensor, name: str, shape: Shape, rows: Sequence[int]) -> None:
        if not self._generator:
            return
        config = self.build.config
        if name.endswith(".A_log"):  # Heads that remember from a few tokens to a few hundred.
            tensor.uniform_(-6, -1, generator=self._generator)
        elif tensor.ndim == 1:
            tensor.fill_(not config.deltanet or "linear_attn" in name)  # Or 1 is added.
        else:
            std = 0.05 if ".ple." in name else 1 / config.embedding_scale
            tensor.normal_(0, std, generator=self._generator)

    def norm(self, module: str, size: int) -> Norm:
        offset = 1.0 if self.build.config.deltanet else 0.0
        return Norm(self.plain(f"{module}.weight", (size,)), self.build.config.norm_eps, offset)

    def format_of(self, part: Part, precise: bool = False) -> Format:
        stored, target = self.build.config.quantization, self.build.target
        usual = stored.format if target is PLAIN else target.name
        if self.build.config.streams and target is PLAIN:  # As Qwen4 is published.
            precise |= ".experts." not in part.name
        return FORMATS[stored.format_of(part.name) or (PLAIN.name if precise else usual)]

    def matrix(self, parts: list[Part], matrix_rows: int, precise: bool = False) -> Weight:
        """Fuse the parts into one weight. A stack is made of matrices of `matrix_rows`.

        A precise weight is never quantised by us. Only its parts may differ in format.
        """
        weight = self._fused(parts, self.format_of(parts[0], precise).splitting_at([matrix_rows]))
        unit = self.build.config.hidden_size**-0.5  # Gives outputs of unit variance.
        if generator := self._generator if parts[0].window.is_whole else self._own_generator:
            fill_random(weight, unit if precise else unit / 5, generator)
        return weight

    def _fused(self, parts: list[Part], whole: Format) -> Weight:
        (name, shape, window), format = parts[0], whole
        require_whole_blocks(whole, name, shape)
        self.shapes |= {part.name: part.shape for part in parts}
        for each in {part.window for part in parts}:
            format = each.fit(format)
        if format.block_columns < (narrowest := min(whole.block_columns, _NARROWEST_BLOCK)):
            raise LayoutError(
                f"{name} leaves each rank {len(window.columns)} columns, and {whole.name} needs "
                f"a multiple of {narrowest}: lower --tensor-parallel-size"
            )
        return self._empty(format, sum(part.num_rows for part in parts), len(window.columns))

    def _empty(self, format: Format, num_rows: int, width: int) -> Weight:
        weight = Weight.empty(format, num_rows, width, self.build.dtype, self.device)
        self.num_bytes += weight.nbytes
        return weight

    def for_drafts(self, head: Weight) -> Weight:
        """A copy of the output head that is quicker to read, or else the head itself."""
        format = FORMATS["nvfp4"]
        is_worthwhile = head.format.bits > 4 and _drafts_in_4_bits(self.device)
        if not is_worthwhile or head.shape[1] % format.block_columns:
            return head
        copy = self._empty(format, *head.shape)
        self.last_steps.append(partial(requantize, copy, head))
        return copy

    def kv_scales(self, attention: str) -> KvScales:
        return KvScales()

    def table(self, module: str, num_rows: int, width: int) -> Table:
        """This rank's part of an n-gram table."""
        table = self._new_table(num_rows, width, self.build.config.quantization.format != "bf16")
        for rows in table.data.split(2**20) if self._own_generator else ():
            rows.copy_(torch.randn(rows.shape, generator=self._own_generator, device=self.device))
        return table

    def _new_table(self, num_rows: int, width: int, is_fp8: bool, scale: float = 1.0) -> Table:
        if is_fp8 and self.device.type == "cuda" and not read_card(self.device).has_fp8:
            raise StartupError("An n-gram table in FP8 needs a GPU of compute capability 8.9.")
        build, rank = self.build, self.build.rank
        own = range(rank.index * num_rows // rank.size, (rank.index + 1) * num_rows // rank.size)
        shape, dtype = (len(own), width), E4M3 if is_fp8 else build.dtype
        if build.table_on_host and self.device != META:
            return Table(in_host_memory(shape, dtype, self.device), own, num_rows, scale)
        data = torch.empty(shape, dtype=dtype, device=self.device)
        self.num_bytes += 0 if build.table_on_host else data.nbytes
        return Table(data, own, num_rows, scale)

    def integers(self, name: str, made_up: Sequence[int]) -> Sequence[int]:
        """A short list, which for random weights is the one that is given."""
        return made_up


def _drafts_in_4_bits(device: torch.device) -> bool:
    """A CPU would be no faster, and older cards cannot read NVFP4's scales. Sizes assume it."""
    return read_card(device).has_fp8 if device.type == "cuda" else device == META
