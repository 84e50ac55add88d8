"""Allocates a rank's weights, and fills them from a checkpoint or at random."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from warpdecode.kernels.ops import KvScales
from warpdecode.kernels.runtime.card import read_card
from warpdecode.model.config import ModelConfig
from warpdecode.model.names import assemble, draft_head
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.model.source import Part, Source
from warpdecode.model.transformer import Weights
from warpdecode.protocol import StartupError
from warpdecode.weights import layouts
from warpdecode.weights.checkpoint import Checkpoint
from warpdecode.weights.formats import E4M3, FORMATS, PLAIN, Format, Weight, is_finite
from warpdecode.weights.layouts import Fill, Layout, LayoutError, Shape, input_scale_fills
from warpdecode.weights.quantize import fill_random, quantize_into, requantize
from warpdecode.weights.table import Table, fill_shard, in_host_memory, stored_shards
from warpdecode.weights.window import Window

logger = logging.getLogger(__name__)

_META = torch.device("meta")
_NARROWEST_BLOCK = 32  # The kernels take no narrower block of scales, except a format's own.
# Only NVFP4 takes its activations' scales from the checkpoint. RoPE's table is computed.
_UNUSED = (
    *(".input_scale", ".input_global_scale", ".activation_scale", ".output_scale"),
    *(".q_scale", ".prob_scale", ".q_zero_point", ".inv_freq"),
    *(".k_zero_point", ".v_zero_point", ".k_bias", ".v_bias"),  # Our FP8 cache has no offset.
)
# A draft head that is left out, and the vision encoder, which Transformers 5.5 saves elsewhere.
_SKIPPED = ("mtp.", "model.visual.", "model.language_model.visual.")


def target_format(config: ModelConfig, quantization: str | None) -> Format:
    """The format that plain projections and experts take while loading."""
    stored = config.quantization.format
    if quantization and stored != "bf16" and not stored.startswith(quantization):
        raise StartupError(
            f"--quantization {quantization} needs an unquantised checkpoint, and this one is "
            f"already {stored}. Leave the flag out."
        )
    return FORMATS[quantization] if quantization and stored == "bf16" else PLAIN


@dataclass(frozen=True, slots=True)
class Loader:
    """Measures and builds one rank's weights."""

    config: ModelConfig
    dtype: torch.dtype
    target: Format = PLAIN
    rank: Rank = ALONE
    table_on_host: bool = False  # Then the bytes that it counts leave the n-gram table out.

    def weight_bytes(self) -> int:
        """From the config alone, so for a checkpoint of mixed formats it is a lower bound."""
        source = _Random(self, _META)
        source.assemble()
        return source.num_bytes

    def dummy_weights(self, device: torch.device) -> Weights:
        source = _Random(self, device)
        weights = source.assemble()
        for finish in source.last_steps if device != _META else ():
            finish()
        return weights

    def verify(self, checkpoint: Checkpoint) -> int:
        """Check from the headers that each weight has its tensors, and each tensor a weight.

        Returns the bytes that the weights will take.
        """
        source = _Stored(self, _META, checkpoint)
        source.assemble(checkpoint.entries, without_head=bool(self._draft_head_fault(checkpoint)))
        for name in checkpoint.entries:
            is_unused = name.endswith(_UNUSED) or name.startswith(_SKIPPED)
            if name not in source.fills and not is_unused:
                raise StartupError(
                    f"The checkpoint's tensor {name} has no place in the model of its config."
                )
        return source.num_bytes

    def load_weights(self, checkpoint: Checkpoint, device: torch.device) -> Weights:
        """Copy a verified checkpoint into place, holding one of its tensors at a time."""
        source, fault = _Stored(self, device, checkpoint), self._draft_head_fault(checkpoint)
        weights = source.assemble(checkpoint.entries, without_head=bool(fault))
        progress = partial(tqdm, desc="Loading weights", unit="B", unit_scale=True)
        with progress(total=checkpoint.num_bytes, disable=self.rank.index > 0) as bar:
            for name, tensor in checkpoint.tensors(source.fills, mapped=self.rank.size > 1):
                try:
                    for fill in source.fills[name]:
                        fill(tensor)
                except LayoutError as error:
                    fault = f"{error}, in {checkpoint.entries[name].file}"
                    if not name.startswith("mtp."):
                        raise StartupError(f"The checkpoint's tensor {fault}.") from None
                bar.update(tensor.nbytes)
            bar.update(checkpoint.num_bytes - bar.n)  # The headers, and what was skipped.
        for finish in source.last_steps:
            finish()
        # Testing the fused weights in place is far quicker than testing each tensor as it comes.
        for tensors, names in source.origins:
            if all(map(is_finite, tensors)):
                continue
            if not names[0].startswith("mtp."):
                for name in names:
                    _require_finite(checkpoint, name)
                raise StartupError(
                    f"The weight that starts with tensor {names[0]} overflows {self.dtype}."
                )
            fault = fault or f"{names[0]} starts a weight with NaN or infinity"
        if fault:
            logger.warning("Going on without the draft head: the checkpoint's tensor %s.", fault)
        return replace(weights, draft=None) if fault else weights

    def _draft_head_fault(self, checkpoint: Checkpoint) -> str | None:
        """Why a declared head cannot be read. Transformers and some quantisers save without it."""
        if not self.config.has_draft_head:
            return None
        source, blank = _Stored(self, _META, checkpoint), Weight(torch.empty(0, 0))
        try:
            draft_head(self.config, source, checkpoint.entries, self.rank, blank)
        except (LayoutError, StartupError) as error:
            return str(error).removeprefix("The checkpoint's tensor ").removesuffix(".")
        own = (name for name in checkpoint.entries if name.startswith("mtp."))
        stray = [name for name in own if name not in source.fills and not name.endswith(_UNUSED)]
        return f"{stray[0]} has no place in it" if stray else None


def _drafts_in_4_bits(device: torch.device) -> bool:
    """A CPU would be no faster, and older cards cannot read NVFP4's scales. Sizes assume it."""
    return read_card(device).has_fp8 if device.type == "cuda" else device == _META


def _require_finite(checkpoint: Checkpoint, name: str) -> None:
    if not is_finite(checkpoint.read(name)):
        raise StartupError(
            f"The checkpoint's tensor {name} holds NaN or infinity, in "
            f"{checkpoint.entries[name].file}. Download or convert that file again."
        )


@dataclass
class _Allocator(Source):
    """What random and stored weights have in common: their memory, and a count of its bytes."""

    loader: Loader
    device: torch.device
    num_bytes: int = field(default=0, init=False)
    # What is left to do once all is filled.
    last_steps: list[Callable[[], object]] = field(default_factory=list, init=False)

    def assemble(self, stored: Container[str] = (), without_head: bool = False) -> Weights:
        config = self.loader.config
        if without_head:
            config = replace(config, has_draft_head=False)
        try:
            return assemble(config, self, stored, self.loader.rank)
        except LayoutError as error:
            raise StartupError(f"The checkpoint's tensor {error}.") from None

    def plain(
        self, name: str, shape: Shape, dtype: torch.dtype | None = None, rows: Sequence[int] = ()
    ) -> Tensor:
        own = (len(rows), *shape[1:]) if rows else shape
        tensor = torch.empty(own, dtype=dtype or self.loader.dtype, device=self.device)
        self.num_bytes += tensor.nbytes
        self._fill_plain(tensor, name, shape, rows)
        return tensor

    def _fill_plain(self, tensor: Tensor, name: str, shape: Shape, rows: Sequence[int]) -> None:
        raise NotImplementedError

    def for_drafts(self, head: Weight) -> Weight:
        format = FORMATS["nvfp4"]
        is_worthwhile = head.format.bits > 4 and _drafts_in_4_bits(self.device)
        if not is_worthwhile or head.shape[1] % format.block_columns:
            return head
        copy = Weight.empty(format, *head.shape, self.loader.dtype, self.device)
        self.num_bytes += copy.nbytes
        self.last_steps.append(partial(requantize, copy, head))
        return copy

    def _new_table(self, num_rows: int, width: int, is_fp8: bool, scale: float = 1.0) -> Table:
        if is_fp8 and self.device.type == "cuda" and not read_card(self.device).has_fp8:
            raise StartupError("An n-gram table in FP8 needs a GPU of compute capability 8.9.")
        loader, rank = self.loader, self.loader.rank
        own = range(rank.index * num_rows // rank.size, (rank.index + 1) * num_rows // rank.size)
        shape, dtype = (len(own), width), E4M3 if is_fp8 else loader.dtype
        if loader.table_on_host and self.device != _META:
            return Table(in_host_memory(shape, dtype, self.device), own, num_rows, scale)
        data = torch.empty(shape, dtype=dtype, device=self.device)
        self.num_bytes += 0 if loader.table_on_host else data.nbytes
        return Table(data, own, num_rows, scale)

    def _fused(self, parts: list[Part], whole: Format) -> Weight:
        (name, shape, window), format = parts[0], whole
        layouts.require_whole_blocks(whole, name, shape)
        for each in {part.window for part in parts}:
            format = each.fit(format)
        if format.block_columns < (narrowest := min(whole.block_columns, _NARROWEST_BLOCK)):
            raise LayoutError(
                f"{name} leaves each rank {len(window.columns)} columns, and {whole.name} needs "
                f"a multiple of {narrowest}: lower --tensor-parallel-size"
            )
        num_rows, width = sum(part.num_rows for part in parts), len(window.columns)
        weight = Weight.empty(format, num_rows, width, self.loader.dtype, self.device)
        self.num_bytes += weight.nbytes
        return weight


@dataclass
class _Random(_Allocator):
    """Random weights that spread tokens over the experts, as trained ones do.

    The embedding outweighs what the layers add. Otherwise every token would drift to one vector
    and choose the same experts, which L2 would then serve faster than any real model's.
    """

    def __post_init__(self) -> None:
        self._generator = self._own_generator = None
        if self.device != _META:  # The first generator fills what every rank must have alike.
            self._generator = torch.Generator(self.device).manual_seed(0)
            own_seed = 1 + self.loader.rank.index
            self._own_generator = torch.Generator(self.device).manual_seed(own_seed)

    def _fill_plain(self, tensor: Tensor, name: str, shape: Shape, rows: Sequence[int]) -> None:
        if not self._generator:
            return
        config = self.loader.config
        if name.endswith(".A_log"):  # Heads that remember from a few tokens to a few hundred.
            tensor.uniform_(-6, -1, generator=self._generator)
        elif tensor.ndim == 1:
            tensor.fill_(not config.deltanet or "linear_attn" in name)  # Or 1 is added.
        else:
            std = 0.05 if ".ple." in name else 1 / config.embedding_scale
            tensor.normal_(0, std, generator=self._generator)

    def format_of(self, part: Part, precise: bool = False) -> Format:
        stored, target = self.loader.config.quantization, self.loader.target
        usual = stored.format if target is PLAIN else target.name
        if self.loader.config.streams and target is PLAIN:  # As Qwen4 is published.
            precise |= ".experts." not in part.name
        return FORMATS[stored.format_of(part.name) or (PLAIN.name if precise else usual)]

    def matrix(self, parts: list[Part], matrix_rows: int, precise: bool = False) -> Weight:
        format = self.format_of(parts[0], precise)
        weight = self._fused(parts, format.splitting_at([matrix_rows]))
        unit = self.loader.config.hidden_size**-0.5  # Gives outputs of unit variance.
        if generator := self._generator if parts[0].window.is_whole else self._own_generator:
            fill_random(weight, unit if precise else unit / 5, generator)
        return weight

    def kv_scales(self, attention: str) -> KvScales:
        return KvScales()

    def table(self, module: str, num_rows: int, width: int) -> Table:
        table = self._new_table(num_rows, width, self.loader.config.quantization.format != "bf16")
        for rows in table.data.split(2**20) if self._own_generator else ():
            rows.copy_(torch.randn(rows.shape, generator=self._own_generator, device=self.device))
        return table

    def integers(self, name: str, made_up: Sequence[int]) -> Sequence[int]:
        return made_up


@dataclass
class _Stored(_Allocator):
    """Notes, for each of the checkpoint's tensors, the functions that put it in its places."""

    checkpoint: Checkpoint
    fills: dict[str, list[Fill]] = field(default_factory=lambda: defaultdict(list))
    # What must be finite once filled, and the checkpoint's tensors that it comes from.
    origins: list[tuple[list[Tensor], list[str]]] = field(default_factory=list)

    def _fill_plain(self, tensor: Tensor, name: str, shape: Shape, rows: Sequence[int]) -> None:
        layouts.find(self.checkpoint.entries, [name], layouts.FLOAT_TYPES)
        layouts.require_shape(self.checkpoint.entries, name, shape)
        self.fills[name].append(lambda stored: tensor.copy_(stored[list(rows)] if rows else stored))
        self.origins.append(([tensor], [name]))

    def _layout(self, part: Part) -> Layout:
        blocks = self.loader.config.quantization.fp8_blocks
        return layouts.recognize(self.checkpoint.entries, part.name, part.shape, blocks)

    def format_of(self, part: Part) -> Format:
        return self._layout(part).format

    def matrix(self, parts: list[Part], matrix_rows: int, precise: bool = False) -> Weight:
        found = [self._layout(part) for part in parts]
        if odd := [layout for layout in found if layout.format != found[0].format]:
            if precise:
                return self._dequantized(parts, matrix_rows)
            raise LayoutError(
                f"{odd[0].data} is {odd[0].format.name}, unlike {found[0].data}: they are read "
                "as one matrix, so they must share a format"
            )
        format = self.loader.target if found[0].format is PLAIN and not precise else found[0].format
        format = format.splitting_at([matrix_rows])
        weight, start = self._fused(parts, format), 0
        for part, layout in zip(parts, found, strict=True):
            rows = weight.rows(start, part.num_rows)
            if layout.format.bits == format.bits:
                fills = layout.fills(rows, part.window)
            else:
                fills = {layout.data: partial(_quantize, rows, part.window, format, matrix_rows)}
            if weight.input_scale is not None and self.loader.config.quantization.quantized_inputs:
                fills |= input_scale_fills(self.checkpoint.entries, part.name, weight.input_scale)
            for name, fill in fills.items():
                self.fills[name].append(fill)
            start += part.num_rows
        floats = weight.tensors[1:] if format.bits == 4 else weight.tensors
        self.origins.append((floats, [name for layout in found for name in layout.float_names]))
        return weight

    def _dequantized(self, parts: list[Part], matrix_rows: int) -> Weight:
        """A quantiser may pack a shared expert's gate and leave the router beside it plain."""
        pieces = [self.matrix([part], matrix_rows, precise=True) for part in parts]
        weight, dtype = self._fused(parts, PLAIN), self.loader.dtype
        self.last_steps.append(
            lambda: torch.cat([piece.dequantize(dtype) for piece in pieces], out=weight.data)
        )
        return weight

    def table(self, module: str, num_rows: int, width: int) -> Table:
        shards, first, scale = stored_shards(self.checkpoint.entries, module, width), 0, 1.0
        if is_fp8 := self.checkpoint.entries[next(iter(shards))].dtype == "F8_E4M3":
            [scale] = self._numbers(f"{module}.weight_scale", 1, layouts.FLOAT_TYPES)
        table = self._new_table(sum(shards.values()), width, is_fp8, scale)
        for name, count in shards.items():
            self.fills[name].append(partial(fill_shard, table, first))
            first += count
        self.origins.append(([table.data], list(shards)))
        return table

    def integers(self, name: str, made_up: Sequence[int]) -> Sequence[int]:
        return self._numbers(name, len(made_up), ["I64"])

    def _numbers(self, name: str, count: int, dtypes: Sequence[str]) -> list[Any]:
        entries = self.checkpoint.entries
        if math.prod(entries[layouts.find(entries, [name], dtypes)].shape) != count:
            layouts.require_shape(entries, name, (count,))
        _require_finite(self.checkpoint, name)
        self.fills[name] = []
        return self.checkpoint.read(name).flatten().tolist()

    def kv_scales(self, attention: str) -> KvScales:
        return KvScales(*(self._kv_scale(attention, kind) for kind in "kv"))

    def _kv_scale(self, attention: str, kind: str) -> float:
        for name in (f"{attention}.{kind}_scale", f"{attention}.{kind}_proj.{kind}_scale"):
            if name in self.checkpoint.entries:
                self.fills[name] = []
                _require_finite(self.checkpoint, name)
                # Where each head has a scale, the largest is the one that clips none.
                scale = float(self.checkpoint.read(name).float().max())
                return scale if scale > 0 else 1.0  # It was left uncalibrated.
        return 1.0


def _quantize(
    weight: Weight, window: Window, format: Format, matrix_rows: int, stored: Tensor
) -> None:
    """A scale may depend on values outside the window, so a shard is cut from the rounded whole."""
    if window.is_whole:
        quantize_into(weight, stored.flatten(0, -2), matrix_rows)
        return
    *_, height, width = stored.shape
    stack = stored.reshape(-1, height, width)
    whole = Weight.empty(format, height, width, stored.dtype, weight.data.device)
    count = weight.shape[0] // len(stack)
    for index, values in enumerate(stack):
        quantize_into(whole, values, matrix_rows)
        window.copy(weight.rows(index * count, count), whole)
