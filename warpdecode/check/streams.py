"""Random steps of Qwen4's indexer and n-grams."""

from dataclasses import replace

import torch
from torch import Tensor

from warpdecode.check.inputs import RandomInputs
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import CONV_WIDTH, Batch, Rope
from warpdecode.kernels.qwen4 import reference
from warpdecode.kernels.qwen4.reference import NOTE_SIZE, Ngrams, Notes
from warpdecode.model.streams import StreamTransformer
from warpdecode.model.transformer import Transformer


def _random_notes(
    inputs: RandomInputs, model: Transformer, batch: Batch, dtype: torch.dtype
) -> Tensor:
    assert isinstance(model, StreamTransformer)
    num_planes, _, width = model.notes_of(model.new_cache(1)[0], dtype).planes.shape
    capacity = (int(batch.page_table.max()) + 1) * batch.page_size
    return inputs.random(num_planes, capacity, width, dtype=dtype).round_()


class IndexerCase:
    """It chooses by small whole numbers, so scores are exact, and ties must go the same way too."""

    def __init__(
        self, inputs: RandomInputs, model: Transformer, batch: Batch, table: Tensor
    ) -> None:
        sizes = inputs.config.streams
        assert sizes
        T, D, self._budget, self._batch = len(batch.slots), sizes.index_dim, sizes.budget, batch
        self._notes = Notes(_random_notes(inputs, model, batch, torch.bfloat16))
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
        is_same = (seen.positions == right.positions) & (seen.slots == right.slots)
        return seen.page_table == right.page_table, is_same[:, None]


class NgramCase:
    """It reads the model's own table. Its ids are few and small, so the end token is among them."""

    def __init__(self, inputs: RandomInputs, model: Transformer, batch: Batch, own: Ngrams) -> None:
        T, H = len(batch.slots), inputs.config.hidden_size
        self._ngrams, self._batch = replace(own, end_id=1), batch
        self._notes = _random_notes(inputs, model, batch, torch.float32).abs_()
        self._x = inputs.random(T, model.width, dtype=torch.float32).round_()
        self._keys, self._values = inputs.random(2, CONV_WIDTH * T, H, dtype=torch.float32)

    def __call__(self, kernels: Kernels) -> tuple[Tensor, ...]:
        x, notes = self._x.clone(), Notes(self._notes.clone())
        found = kernels.look_up(x, self._ngrams, notes, self._batch)
        kernels.recall(x, self._keys, self._values, self._ngrams, notes, self._batch)
        return found, x - self._x, notes.planes[-1, :, -NOTE_SIZE:]
