"""Measures and builds a rank's weights, from a checkpoint or at random."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from warpdecode.kernels.ops import KvScales
from warpdecode.model.config import ModelConfig
from warpdecode.model.names import assemble, draft_head
from warpdecode.model.source import META, Build, Part, Source
from warpdecode.model.transformer import Weights
from warpdecode.protocol import StartupError
from warpdecode.weights import layouts
from warpdecode.weights.checkpoint import Checkpoint
from warpdecode.weights.formats import FORMATS, PLAIN, Format, Weight, is_finite
from warpdecode.weights.layouts import Fill, Layout, LayoutError, Shape, input_scale_fills
from warpdecode.weights.quantize import quantize_into
from warpdecode.weights.table import Table, fill_shard, stored_shards
from warpdecode.weights.window import Window

logger = logging.getLogger(__name__)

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


class Loader(Build):
    def weight_bytes(self) -> int:
        """From the config alone, so for a checkpoint of mixed formats it is a lower bound."""
        assemble(source := Source(self, META))
        return source.num_bytes

    def dummy_weights(self, device: torch.device) -> Weights:
        weights = assemble(source := Source(self, device))
        for finish in source.last_steps if device != META else ():
            finish()
        return weights

    def verify(self, checkpoint: Checkpoint) -> int:
        """Check from the headers that each weight has its tensors, and each tensor a weight.

        Returns the bytes that the weights will take.
        """
        source = _Stored(self, META, checkpoint)
        assemble(source, without_head=bool(self._draft_head_fault(checkpoint)))
        for name in checkpoint.entries:
            is_unused = name.endswith(_UNUSED) or name.startswith(_SKIPPED)
            if name not in source.fills and not is_unused:
                raise LayoutError(f"{name} has no place in the model of its config")
        return source.num_bytes

    def load_weights(self, checkpoint: Checkpoint, device: torch.device) -> Weights:
        """Copy a verified checkpoint into place, holding one of its tensors at a time."""
        source, fault = _Stored(self, device, checkpoint), self._draft_head_fault(checkpoint)
        weights = assemble(source, without_head=bool(fault))
        progress = partial(tqdm, desc="Loading weights", unit="B", unit_scale=True)
        with progress(total=checkpoint.num_bytes, disable=self.rank.index > 0) as bar:
            for name, tensor in checkpoint.tensors(source.fills, mapped=self.rank.size > 1):
                try:
                    for fill in source.fills[name]:
                        fill(tensor)
                except LayoutError as error:
                    fault = f"{error.args[0]}, in {checkpoint.entries[name].file}"
                    if not name.startswith("mtp."):
                        raise LayoutError(fault) from None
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
                    _finite(checkpoint, name)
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
        source, blank = _Stored(self, META, checkpoint), torch.empty(0, 0)
        try:
            draft_head(source, blank, Weight(blank))
        except LayoutError as error:
            return str(error.args[0])
        own = (name for name in checkpoint.entries if name.startswith("mtp."))
        stray = [name for name in own if name not in source.fills and not name.endswith(_UNUSED)]
        return f"{stray[0]} has no place in it" if stray else None


def _finite(checkpoint: Checkpoint, name: str) -> Tensor:
    if not is_finite(tensor := checkpoint.read(name)):
        file = checkpoint.entries[name].file
        raise LayoutError(
            f"{name} holds NaN or infinity, in {file}. Download or convert that file again"
        )
    return tensor


class _Stored(Source):
    """Notes, for each of the checkpoint's tensors, the functions that put it in its places."""

    def __init__(self, build: Build, device: torch.device, checkpoint: Checkpoint) -> None:
        super().__init__(build, device)
        self.checkpoint, self.stored = checkpoint, checkpoint.entries
        self.fills: dict[str, list[Fill]] = defaultdict(list)
        # What must be finite once filled, and the checkpoint's tensors that it comes from.
        self.origins: list[tuple[list[Tensor], list[str]]] = []

    def _fill_plain(self, tensor: Tensor, name: str, shape: Shape, rows: Sequence[int]) -> None:
        layouts.find(self.checkpoint.entries, [name], layouts.FLOAT_TYPES)
        layouts.require_shape(self.checkpoint.entries, name, shape)
        self.fills[name].append(lambda stored: tensor.copy_(stored[list(rows)] if rows else stored))
        self.origins.append(([tensor], [name]))

    def _layout(self, part: Part) -> Layout:
        blocks = self.build.config.quantization.fp8_blocks
        return layouts.recognize(self.checkpoint.entries, part.name, part.shape, blocks)

    def format_of(self, part: Part, precise: bool = False) -> Format:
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
        format = self.build.target if found[0].format is PLAIN and not precise else found[0].format
        format = format.splitting_at([matrix_rows])
        weight, start = self._fused(parts, format), 0
        for part, layout in zip(parts, found, strict=True):
            rows = weight.rows(start, part.num_rows)
            fills: dict[str, Fill]
            if layout.format.bits == format.bits:
                names = filter(None, (layout.data, layout.scales, layout.row_scales))
                fills = {name: partial(layout.fill, rows, part.window, name) for name in names}
            else:
                fills = {layout.data: partial(_quantize, rows, part.window, format, matrix_rows)}
            if weight.input_scale is not None and self.build.config.quantization.quantized_inputs:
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
        weight, dtype = self._fused(parts, PLAIN), self.build.dtype
        self.last_steps.append(
            lambda: torch.cat([piece.dequantize(dtype) for piece in pieces], out=weight.data)
        )
        return weight

    def table(self, module: str, num_rows: int, width: int) -> Table:
        shards = stored_shards(self.checkpoint.entries, module, (num_rows, width))
        first, scale = 0, 1.0
        if is_fp8 := self.checkpoint.entries[next(iter(shards))].dtype == "F8_E4M3":
            [scale] = self._numbers(f"{module}.weight_scale", 1, layouts.FLOAT_TYPES)
        table = self._new_table(num_rows, width, is_fp8, scale)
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
        return self._read(name).flatten().tolist()

    def _read(self, name: str) -> Tensor:
        self.fills[name] = []
        return _finite(self.checkpoint, name)

    def kv_scales(self, attention: str) -> KvScales:
        return KvScales(*(self._kv_scale(attention, kind) for kind in "kv"))

    def _kv_scale(self, attention: str, kind: str) -> float:
        for name in (f"{attention}.{kind}_scale", f"{attention}.{kind}_proj.{kind}_scale"):
            if name in self.checkpoint.entries:
                # Where each head has a scale, the largest is the one that clips none.
                scale = float(self._read(name).float().max())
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
