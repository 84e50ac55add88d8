"""The model, top to bottom: an embedding, layers of a mixer and experts, and a head."""

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import (
    Batch,
    Cache,
    DeltaRule,
    Experts,
    Join,
    KvScales,
    Norm,
    Rope,
    Router,
    State,
)
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.weights.formats import E4M3, Weight

StateUpdate = Callable[[Batch], Tensor]  # Runs one DeltaNet layer again, on the same inputs.
# A prefill of more rows may quantise activations. Padding for a graph crosses no power of two.
SHORT_PREFILL = 256


@dataclass(frozen=True, slots=True)
class Attention:
    """Keeps every token's key and value."""

    norm: Norm
    inputs: list[Weight]  # The rows of q, k and v: one matrix, or several if their formats differ.
    output: Weight  # [H, heads * D]
    qk_norms: tuple[Norm, Norm] | None
    kv_scales: KvScales


@dataclass(frozen=True, slots=True)
class DeltaNet:
    """Folds the tokens into a state of fixed size."""

    norm: Norm
    inputs: list[Weight]  # Likewise for q, k, v and z.
    output: Weight  # [H, value heads * D]
    ba: Weight  # [2 * value heads, H]
    rule: DeltaRule


@dataclass(frozen=True, slots=True)
class MoE:
    norm: Norm
    router: Router
    experts: Experts


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Attention | DeltaNet  # Lets each token read the ones before it.
    ffn: MoE  # The feed-forward, which takes each token on its own.

    @property
    def large_matrices(self) -> list[Weight]:
        experts = self.ffn.experts
        return [*self.mixer.inputs, self.mixer.output, experts.gate_up, experts.down]

    def quantizing(self, formats: Container[str], like: Callable[..., Weight] = replace) -> "Layer":
        """Have the large matrices in these formats quantise their inputs. `like` copies them."""

        def mark(*together: Weight) -> list[Weight]:
            is_chosen = all(weight.format.name in formats for weight in together)
            return [like(weight, quantizes=True) if is_chosen else weight for weight in together]

        *inputs, output, gate_up, down = self.large_matrices
        mixer = replace(self.mixer, inputs=mark(*inputs), output=mark(output)[0])
        gate_up, down = mark(gate_up, down)
        experts = Experts(gate_up, down, self.ffn.experts.shared)
        return Layer(mixer, replace(self.ffn, experts=experts))


@dataclass(frozen=True, slots=True)
class Weights:
    """Among several ranks, each has a shard of the heads, of I and of the head's V."""

    embedding: Tensor  # [V, H]
    layers: list[Layer]
    final_norm: Norm
    head: Weight  # [V, H], the embedding itself when tied
    draft: "DraftHead | None" = None

    def upcoming(self, index: int) -> Weight:
        """The first weight that is read after this layer."""
        return self.layers[index + 1].mixer.inputs[0] if index + 1 < len(self.layers) else self.head

    def matrices(self) -> tuple[list[Weight], list[Weight]]:
        """Return the dense matrices, which every token reads, and the experts'."""
        experts = [w for ly in self.layers for w in (ly.ffn.experts.gate_up, ly.ffn.experts.down)]
        every, routed = matrices_in(replace(self, draft=None)), set(map(id, experts))
        return [weight for weight in every if id(weight) not in routed], experts

    def packed_formats(self) -> list[str]:
        return sorted({w.format.name for w in matrices_in(replace(self, draft=None))} - {"bf16"})


@dataclass(frozen=True, slots=True, kw_only=True)
class DraftHead(Weights):
    """One layer with attention, which guesses the token after next. draft.py runs it.

    Its head is a 4-bit copy of the model's own, or that itself.
    """

    join: Join  # Whole on every rank.


def matrices_in(value: Any) -> list[Weight]:
    """Every matrix in a part of the model. It looks into dataclasses and lists alone."""
    if isinstance(value, Weight):
        return [value]
    parts = [getattr(value, f.name) for f in fields(value)] if is_dataclass(value) else value
    return [w for part in parts for w in matrices_in(part)] if isinstance(parts, list) else []


@dataclass(frozen=True, slots=True)
class Transformer:
    config: ModelConfig
    weights: Weights
    rotary: Tensor
    kernels: Kernels
    fp8_cache: bool = False
    rank: Rank = ALONE
    quantized: frozenset[str] = frozenset()  # The formats whose inputs a long prefill quantises.

    @property
    def width(self) -> int:
        """Of a row of the residual stream."""
        return self.config.hidden_size

    def new_cache(self, num_tokens: int) -> Tensor:
        """Return the KV of each attention layer, whose pages hold the DeltaNet states too.

        A draft head's layer is the last. It needs no clearing, as what is unwritten is not read.
        """
        num_layers = sum(isinstance(layer.mixer, Attention) for layer in self.weights.layers)
        num_layers += self.weights.draft is not None
        num_kv_heads = len(self.rank.shard(self.config.num_kv_heads))
        shape = (num_layers, 2 * num_kv_heads, num_tokens, self.config.head_dim)
        return self.weights.embedding.new_empty(shape, dtype=E4M3 if self.fp8_cache else None)

    def num_state_pages(self, page_size: int) -> int:
        """How many of the cache's pages one sequence's state takes."""
        rules = [ly.mixer.rule for ly in self.weights.layers if isinstance(ly.mixer, DeltaNet)]
        num_bytes = sum(4 * rule.num_state_rows * rule.sizes[2] for rule in rules)
        return math.ceil(num_bytes / self.new_cache(page_size).nbytes)

    def forward(
        self, ids: Tensor, batch: Batch, cache: Tensor, updates: list[StateUpdate] | None = None
    ) -> Tensor:
        """Add the rows to the cache, and return their residual stream, [T, H] fp32.

        Drafts change no state. Call each of the `updates` once it is known which are accepted.
        """
        x = self.embed(ids)
        for index, mix in enumerate(self.mixers(batch, cache, updates)):
            self.finish_layer(index, x, mix(*self.start_layer(index, x, batch)), batch)
        return x

    def embed(self, ids: Tensor) -> Tensor:
        x = self.weights.embedding.index_select(0, ids).float()
        return x if self.config.embedding_scale == 1 else x.mul_(self.config.embedding_scale)

    def quantizes(self, num_rows: int, is_prefill: bool) -> bool:
        return bool(self.quantized) and is_prefill and num_rows > SHORT_PREFILL

    def _layer(self, index: int, x: Tensor, batch: Batch | None) -> Layer:
        layer, is_prefill = self.weights.layers[index], bool(batch and batch.prefills)
        return layer.quantizing(self.quantized) if self.quantizes(len(x), is_prefill) else layer

    def start_layer(self, index: int, x: Tensor, batch: Batch | None = None) -> list[Tensor]:
        """Return the mixer's inputs."""
        mixer, project = self._layer(index, x, batch).mixer, self.kernels.norm_project
        dtype = self.weights.embedding.dtype

        def inputs(x: Tensor, norm: Norm | None, normed: Tensor | None = None) -> Tensor:
            parts = [project(x, norm, w, dtype, 1.0, mixer.output, normed) for w in mixer.inputs]
            return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

        if isinstance(mixer, Attention):
            return [inputs(x, mixer.norm)]
        normed = torch.empty_like(x, dtype=dtype)  # The first projection norms x for the other too.
        if mixer.inputs[0].quantizes:
            return [inputs(x, mixer.norm, normed), project(normed, None, mixer.ba, torch.float32)]
        ba = project(x, mixer.norm, mixer.ba, torch.float32, 1.0, mixer.inputs[0], normed)
        return [inputs(normed, None), ba]

    def mixers(
        self, batch: Batch, cache: Tensor, updates: list[StateUpdate] | None = None
    ) -> Iterator[Callable[..., Tensor]]:
        """For each layer, the only part in which a token sees any other."""

        def attend(mixer: Attention, kv: Cache, qkv: Tensor) -> Tensor:
            rope = Rope(self.rotary, mixer.qk_norms, gated=self.config.deltanet is not None)
            return self.kernels.attend(qkv, rope, kv, batch, self.config.attention_scale)

        def deltanet(rule: DeltaRule, state: State, qkvz: Tensor, ba: Tensor) -> Tensor:
            update = partial(self.kernels.deltanet, qkvz, ba, rule, state)
            if updates is not None:
                updates.append(update)
            return update(batch)

        entries, first_row = iter(cache), 0
        for layer in self.weights.layers:
            if isinstance(mixer := layer.mixer, Attention):
                yield partial(attend, mixer, self.cache_of(mixer, next(entries)))
            else:
                state = State.within(cache, batch.page_size, mixer.rule.sizes[2], first_row)
                yield partial(deltanet, mixer.rule, state)
                first_row += mixer.rule.num_state_rows

    def cache_of(self, mixer: Attention, entries: Tensor) -> Cache:
        return Cache(entries, mixer.kv_scales) if self.fp8_cache else Cache(entries)

    def finish_layer(self, index: int, x: Tensor, mixed: Tensor, batch: Batch) -> None:
        """Add the mixer's result to x, and then the experts'."""
        layer, scale = self._layer(index, x, batch), self.config.residual_scale
        self.rank.start_sum(x)
        self.kernels.project_add(x, mixed, layer.mixer.output, scale, self.weights.upcoming(index))
        self.rank.finish_sum(x)
        ffn = layer.ffn
        routing = self.kernels.route(x, ffn.norm, ffn.router, batch, ffn.experts.gate_up)
        self.rank.start_sum(x)
        self.kernels.experts_add(x, routing, ffn.experts, batch, scale)
        self.rank.finish_sum(x)

    def between(self, index: int, x: Tensor, mixed: Tensor, batch: Batch) -> list[Tensor]:
        """All that lies between the mixers of layers `index - 1` and `index`, if they exist."""
        if index:
            self.finish_layer(index - 1, x, mixed, batch)
        return self.start_layer(index, x, batch) if index < len(self.weights.layers) else []

    def logits(self, x: Tensor) -> Tensor:
        """Return [T, V] fp32 for rows of the residual stream."""
        weights, scale = self.weights, self.config.logit_scale
        shard = self.kernels.norm_project(x, weights.final_norm, weights.head, torch.float32, scale)
        return self.rank.gather(shard, self.config.vocab_size)

    def join(self, ids: Tensor, x: Tensor, norm: Norm, join: Join) -> Tensor:
        """For a draft head: return its stream, from the next tokens and `norm(x)`."""
        return self.kernels.join(self.weights.embedding, ids, x, norm, join)

    def store(self, mixer: Attention, entries: Tensor, batch: Batch, inputs: list[Tensor]) -> None:
        """For a draft head: only cache what attention would."""
        rope = Rope(self.rotary, mixer.qk_norms)
        self.kernels.store(inputs[0], rope, self.cache_of(mixer, entries), batch)
