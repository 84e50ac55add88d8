"""Qwen4 is the model of transformer.py with three additions.

It has four residual streams, and a `Mix` of them wherever that has a norm. Its attention is sparse.
And before one layer, it adds rows of an n-gram table.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from warpdecode.kernels.ops import Batch, Cache, Join, Norm, Rope
from warpdecode.kernels.qwen4.reference import (
    NOTE_SIZE,
    STREAMS,
    TAIL,
    Mix,
    Ngrams,
    Notes,
    split_row,
)
from warpdecode.model.config import ModelConfig
from warpdecode.model.transformer import Attention, DeltaNet, StateUpdate, Transformer
from warpdecode.weights.formats import Weight


@dataclass(frozen=True, slots=True)
class SparseAttention(Attention):
    index: Weight  # The indexer's queries, then its key. Whole on every rank.
    index_norms: tuple[Norm, Norm]
    budget: int  # In groups.


@dataclass(frozen=True, slots=True)
class NgramDeltaNet(DeltaNet):
    ngrams: Ngrams


class StreamTransformer(Transformer):
    """A row of x has the four streams, then the gates of the block that runs, and last its id."""

    @property
    def width(self) -> int:
        return STREAMS * self.config.hidden_size + TAIL

    def new_cache(self, num_tokens: int) -> Tensor:
        """Each layer has further planes, for notes. The n-grams' end those of the first layer."""
        assert self.config.streams
        num_layers, num_planes, _, D = (plain := super().new_cache(0)).shape
        size = self.config.streams.index_dim * self.weights.embedding.itemsize + 4 * NOTE_SIZE
        num_planes += math.ceil(size / (D * plain.itemsize))
        return plain.new_empty(num_layers, num_planes, num_tokens, D)

    def cache_of(self, mixer: Attention, entries: Tensor) -> Cache:
        return super().cache_of(mixer, entries[: self._num_kv_planes])

    def notes_of(self, entries: Tensor, dtype: torch.dtype | None = None) -> Notes:
        return Notes(entries[self._num_kv_planes :].view(dtype or self.weights.embedding.dtype))

    @property
    def _num_kv_planes(self) -> int:
        return 2 * len(self.rank.shard(self.config.num_kv_heads))

    def forward(
        self, ids: Tensor, batch: Batch, cache: Tensor, updates: list[StateUpdate] | None = None
    ) -> Tensor:
        x = mixed = self.embed(ids)
        for index, mix in enumerate(self.mixers(batch, cache, updates)):
            mixed = mix(*self.between(index, x, mixed, batch))
        self.finish_layer(len(self.weights.layers) - 1, x, mixed, batch)
        return x

    def embed(self, ids: Tensor) -> Tensor:
        rows = [super().embed(ids)] * STREAMS
        return torch.cat([*rows, ids[:, None].float().expand(-1, TAIL)], dim=1)

    def between(self, index: int, x: Tensor, mixed: Tensor, batch: Batch) -> list[Tensor]:
        """The mix that starts a layer also adds the result of the last one's experts."""
        layers = self.weights.layers
        if index < len(layers) and isinstance(layers[index].mixer, NgramDeltaNet):
            if index:
                self.finish_layer(index - 1, x, mixed, batch)
            return [x]  # The n-grams read other tokens, so that mixer starts its layer itself.
        if index in (0, len(layers)):
            return super().between(index, x, mixed, batch)
        y, added = self._blocks(index - 1, x, mixed, batch)
        return self._inputs(index, y, batch, added, x)

    def start_layer(self, index: int, x: Tensor, batch: Batch | None = None) -> list[Tensor]:
        return self._inputs(index, x, batch, None, x)

    def _inputs(
        self, index: int, x: Tensor, batch: Batch | None, added: Tensor | None, out: Tensor
    ) -> list[Tensor]:
        mixer, project = self._layer(index, x, batch).mixer, self.kernels.norm_project
        hidden = self.kernels.mix(x, cast(Mix, mixer.norm), added, out)
        dtype = torch.float32 if isinstance(mixer, DeltaNet) else hidden.dtype
        weight = mixer.index if isinstance(mixer, SparseAttention) else cast(DeltaNet, mixer).ba
        small = project(hidden, None, weight, dtype, 1.0, mixer.inputs[0])
        parts = [project(hidden, None, w, hidden.dtype, 1.0, mixer.output) for w in mixer.inputs]
        return [parts[0] if len(parts) == 1 else torch.cat(parts, dim=1), small]

    def mixers(
        self, batch: Batch, cache: Tensor, updates: list[StateUpdate] | None = None
    ) -> Iterator[Callable[..., Tensor]]:
        def attend(mixer: SparseAttention, entries: Tensor, qkv: Tensor, qk: Tensor) -> Tensor:
            notes, kv = self.notes_of(entries), self.cache_of(mixer, entries)
            q = self.kernels.index(qk, Rope(self.rotary, mixer.index_norms), notes, batch)
            sparse = replace(batch, seen=self.kernels.choose(q, mixer.budget, notes, batch))
            rope = Rope(self.rotary, mixer.qk_norms, gated=True)
            return self.kernels.attend(qkv, rope, kv, sparse, self.config.attention_scale)

        def recall(ngrams: Ngrams, index: int, mix: Callable[..., Tensor], x: Tensor) -> Tensor:
            self._add_ngrams(x, ngrams, self.notes_of(cache[0], torch.float32), batch)
            return mix(*self.start_layer(index, x, batch))

        entries = iter(cache)
        for index, mix in enumerate(super().mixers(batch, cache, updates)):
            if isinstance(mixer := self.weights.layers[index].mixer, SparseAttention):
                mix = partial(attend, mixer, next(entries))
            elif isinstance(mixer, NgramDeltaNet):
                mix = partial(recall, mixer.ngrams, index, mix)
            yield mix

    def _add_ngrams(self, x: Tensor, ngrams: Ngrams, notes: Notes, batch: Batch) -> None:
        """Each rank has some of the table's rows, and adds its part of their projections."""
        found, project = self.kernels.look_up(x, ngrams, notes, batch), self.kernels.norm_project
        keys = project(found[: len(x)], None, ngrams.key, torch.float32, ngrams.table.scale)
        values = project(found, None, ngrams.value, torch.float32, ngrams.table.scale)
        self.rank.finish_sum(keys.view(-1, values.shape[1]))
        self.rank.finish_sum(values)
        self.kernels.recall(x, keys, values, ngrams, notes, batch)

    def finish_layer(self, index: int, x: Tensor, mixed: Tensor, batch: Batch) -> None:
        y, added = self._blocks(index, x, mixed, batch)
        torch.addcmul(*split_row(y), added[:, None], out=split_row(x)[0])

    def _blocks(self, index: int, x: Tensor, mixed: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the streams with the mixer's result, and the experts' result, yet to be added."""
        layer, kernels, y = self._layer(index, x, batch), self.kernels, torch.empty_like(x)
        ffn, mix = layer.ffn, cast(Mix, layer.ffn.norm)
        added = kernels.norm_project(mixed, None, layer.mixer.output, torch.float32, 1.0, mix.down)
        self.rank.finish_sum(added)
        hidden = kernels.mix(x, mix, added, y)
        routing = kernels.route(hidden, None, ffn.router, batch, ffn.experts.gate_up)
        kernels.experts_add(added, routing, ffn.experts, batch, 1.0)
        self.rank.finish_sum(added)
        return y, added

    def logits(self, x: Tensor) -> Tensor:
        hidden = self.kernels.mix(x, cast(Mix, self.weights.final_norm), None, x)
        shard = self.kernels.norm_project(hidden, None, self.weights.head, torch.float32)
        return self.rank.gather(shard, self.config.vocab_size)

    def join(self, ids: Tensor, x: Tensor, norm: Norm, join: Join) -> Tensor:
        """The head reads the streams before their last mix, and norms all four as one."""
        H, project, y = self.config.hidden_size, self.kernels.norm_project, torch.zeros_like(x)
        embedded = super().embed(ids.clamp(min=0))
        token = project(embedded, join.embedding_norm, join.fc.rows(0, H), torch.float32)
        normed = join.hidden_norm(x[:, : STREAMS * H]).view(-1, H)
        hidden = project(normed, None, join.fc.rows(H, H), torch.float32)
        torch.add(hidden.view(-1, STREAMS, H), token[:, None], out=split_row(y)[0])
        return y

    def store(self, mixer: Attention, entries: Tensor, batch: Batch, inputs: list[Tensor]) -> None:
        super().store(mixer, entries, batch, inputs)
        rope = Rope(self.rotary, cast(SparseAttention, mixer).index_norms)
        self.kernels.index(inputs[1], rope, self.notes_of(entries), batch)


def model_class(config: ModelConfig) -> type[Transformer]:
    return StreamTransformer if config.streams else Transformer
