"""Random weights for what Qwen4 adds, and a random step of its indexer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from warpdecode.check.inputs import RandomInputs
from warpdecode.kernels.ops import Batch, Kernels, Notes, Rope
from warpdecode.kernels.sparse import reference
from warpdecode.model import streams_names
from warpdecode.model.source import Part, Source
from warpdecode.model.streams import StreamTransformer
from warpdecode.model.transformer import Attention, Layer, Transformer, Weights
from warpdecode.weights.formats import PLAIN, Weight
from warpdecode.weights.table import Table


class _Drawn(RandomInputs):
    """As much of a `Source` as the additions ask for."""

    def plain(self, name: str, shape: Sequence[int]) -> Tensor:
        return self.random(*shape, std=0.3)

    def matrix(self, parts: list[Part], *_: Any, **__: Any) -> Weight:
        weight = self.random_weight(PLAIN, sum(part.num_rows for part in parts), parts[0].shape[1])
        return Weight(weight.data * (3 if "input_mix" in parts[0].name else 1))  # Or all is 1 / 2.

    def table(self, module: str, num_rows: int, width: int) -> Table:
        return Table(self.random(num_rows, width), range(num_rows), num_rows)

    def integers(self, name: str, made_up: Sequence[int]) -> Sequence[int]:
        return made_up


def with_streams(weights: Weights, inputs: RandomInputs) -> Weights:
    """Turn a random hybrid into a Qwen4."""
    config, H, layers = inputs.config, inputs.config.hidden_size, []
    assert config.streams
    source = cast(Source, _Drawn(config, inputs.device, inputs.fp8_cache))
    mix, last = (
        streams_names.mix(config, source, "", name) for name in ("input_layernorm", "norm")
    )
    for index, layer in enumerate(weights.layers):
        mixer = replace(layer.mixer, norm=mix)
        if isinstance(mixer, Attention):
            mixer = streams_names.with_indexer(config, source, "", mixer)
        elif index == config.streams.ngram_layer:
            mixer = streams_names.with_ngrams(config, source, "", mixer)
        layers.append(Layer(mixer, replace(layer.ffn, norm=mix)))
    if draft := weights.draft:
        fc, norm = inputs.random_weight(PLAIN, 2 * H, H), inputs.random_norm(4 * H)
        join = replace(draft.join, hidden_norm=norm, fc=fc)
        draft = replace(draft, join=join, layer=layers[0], final_norm=last)
    return replace(weights, layers=layers, final_norm=last, draft=draft)


class IndexerCase:
    """It chooses by small whole numbers, so scores are exact, and ties must go the same way too."""

    def __init__(
        self, inputs: RandomInputs, model: Transformer, batch: Batch, table: Tensor
    ) -> None:
        sizes = inputs.config.streams
        assert sizes and isinstance(model, StreamTransformer)
        T, D, self._budget, self._batch = len(batch.slots), sizes.index_dim, sizes.budget, batch
        num_planes, _, width = model.notes_of(model.new_cache(1)[0]).planes.shape
        capacity = (int(batch.page_table.max()) + 1) * batch.page_size
        self._notes = Notes(inputs.random(num_planes, capacity, width).round_())
        self._q = inputs.random(T, sizes.num_index_heads, D).round_()
        self._qk = inputs.random(T, (sizes.num_index_heads + 1) * D)
        self._rope = Rope(table, (inputs.random_norm(D), inputs.random_norm(D)))
        self.seen = reference.choose(self._q, self._budget, self._notes, batch)

    def index(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        notes = Notes(self._notes.planes.clone())
        q = kernels.index(self._qk, self._rope, notes, self._batch)
        return q, notes.planes.transpose(0, 1)

    def choose(self, kernels: Kernels) -> tuple[Tensor, Tensor]:
        seen, right = kernels.choose(self._q, self._budget, self._notes, self._batch), self.seen
        return seen.page_table == right.page_table, (seen.positions == right.positions)[:, None]
