"""CUDA graphs for a short prefill, whose hundreds of launches would leave the GPU waiting.

A mixer's launches depend on where each sequence starts and ends, so the mixers stay outside. All
else takes each row on its own: from one mixer to the next is a graph, for each padded size.
"""

from collections.abc import Hashable
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from warpdecode.engine.runner.graphs import Graphs
from warpdecode.kernels.ops import Batch
from warpdecode.model.transformer import Transformer

# Padding stays within a power of two, and adds no tile of tokens. Past these, the host keeps up.
_SIZES = (*(1 << n for n in range(7)), *range(128, 1537, 128))


class PrefillGraphs:
    def __init__(self, model: Transformer, max_rows: int) -> None:
        self._model, self.max_rows = model, min(max_rows, _SIZES[-1])
        self._buffer = cache(self._new_buffer)  # Layers of a kind share theirs.
        self._inputs: dict[int, list[Tensor]] = {}  # Each layer's mixer's.
        self._x = self._buffer("x", model.width, torch.float32)
        self._num_live = torch.ones(1, dtype=torch.int32, device=self._x.device)
        self._mixed = [
            self._buffer("mixed", layer.mixer.output.shape[1], model.weights.embedding.dtype)
            for layer in model.weights.layers
        ]
        sizes = sorted({min(size, self.max_rows) for size in _SIZES}, reverse=True)
        keys = product(sizes, range(len(model.weights.layers) + 1))
        self._graphs = Graphs({key: partial(self._piece, *key) for key in keys})

    def forward(self, ids: Tensor, batch: Batch, pool: Tensor) -> Tensor:
        """As the model's. The next call overwrites the result."""
        count = len(ids)
        self._x[:count] = self._model.embed(ids)
        self._num_live.copy_(batch.num_live)
        self._graphs.replay(count, 0)
        for index, mix in enumerate(self._model.mixers(batch, pool)):
            self._mixed[index][:count] = mix(*(part[:count] for part in self._inputs[index]))
            self._graphs.replay(count, index + 1)
        return self._x[:count]

    def _piece(self, size: int, index: int) -> None:
        x, none = self._x[:size], self._num_live[:0]
        batch = Batch(none, none, none, 0, self._num_live, prefills=(range(size),))
        parts = self._model.between(index, x, self._mixed[index - 1][:size], batch)
        self._inputs[index] = [
            self._x if part is x else self._buffer(i, part.shape[1], part.dtype)
            for i, part in enumerate(parts)
        ]
        for buffer, part in zip(self._inputs[index], parts, strict=True):
            buffer[:size] = part

    def _new_buffer(self, name: Hashable, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.max_rows, width, dtype=dtype, device=self._model.rotary.device)
