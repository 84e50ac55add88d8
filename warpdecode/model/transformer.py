"""The model, top to bottom: an embedding, layers of attention and experts, and a head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpdecode.kernels.ops import Batch, Cache, Experts, Kernels, KvScales, Norm, Rope, Router
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.weights.formats import E4M3, Weight


@dataclass(frozen=True, slots=True)
class Attention:
    norm: Norm
    qkv: list[Weight]  # One of [(heads + 2 * KV heads) * D, H], or three if their formats differ.
    qk_norms: tuple[Norm, Norm] | None
    kv_scales: KvScales
    output: Weight  # [H, heads * D]


@dataclass(frozen=True, slots=True)
class MoE:
    norm: Norm
    router: Router
    experts: Experts


@dataclass(frozen=True, slots=True)
class Layer:
    mixer: Attention  # Lets each token read the ones before it.
    ffn: MoE  # The feed-forward, which takes each token on its own.


@dataclass(frozen=True, slots=True)
class Weights:
    """Among several ranks, each has a shard of the heads, of I and of the head's V."""

    embedding: Tensor  # [V, H]
    layers: list[Layer]
    final_norm: Norm
    head: Weight  # [V, H], the embedding itself when tied

    @property
    def upcoming(self) -> list[Weight]:
        """For each layer, the first weight that is read after it."""
        return [layer.mixer.qkv[0] for layer in self.layers[1:]] + [self.head]

    def matrices(self) -> tuple[list[Weight], list[Weight]]:
        """Return the dense matrices, which every token reads, and the experts'."""
        dense, experts = [self.head], []
        for layer in self.layers:
            dense += [*layer.mixer.qkv, layer.mixer.output, layer.ffn.router.weight]
            experts += [layer.ffn.experts.gate_up, layer.ffn.experts.down]
        return dense, experts

    def packed_formats(self) -> list[str]:
        dense, experts = self.matrices()
        return sorted({matrix.format.name for matrix in dense + experts if matrix.format.bits < 16})


@dataclass(frozen=True, slots=True)
class Transformer:
    config: ModelConfig
    weights: Weights
    rotary: Tensor
    kernels: Kernels
    fp8_cache: bool = False
    rank: Rank = ALONE

    def new_cache(self, num_tokens: int) -> list[Tensor]:
        """Return each layer's KV cache. It needs no clearing, as unwritten entries are not read."""
        num_kv_heads = len(self.rank.shard(self.config.num_kv_heads))
        shape = (2 * num_kv_heads, num_tokens, self.config.head_dim)
        dtype = E4M3 if self.fp8_cache else None
        return [self.weights.embedding.new_empty(shape, dtype=dtype) for _ in self.weights.layers]

    def forward(self, ids: Tensor, batch: Batch, cache: list[Tensor]) -> Tensor:
        """Cache the rows' keys and values, and return their residual stream, [T, H] fp32."""
        x = self.weights.embedding.index_select(0, ids).float()
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        layers, upcoming = self.weights.layers, self.weights.upcoming
        for layer, entries, next_weight in zip(layers, cache, upcoming, strict=True):
            self._add_attention(x, layer.mixer, batch, entries, next_weight)
            self._add_experts(x, layer.ffn, batch)
        return x

    def _add_attention(
        self, x: Tensor, mixer: Attention, batch: Batch, entries: Tensor, next_weight: Weight
    ) -> None:
        config, kernels, dtype = self.config, self.kernels, self.weights.embedding.dtype
        kv = Cache(entries, mixer.kv_scales) if self.fp8_cache else Cache(entries)
        norm, rope = mixer.norm, Rope(self.rotary, mixer.qk_norms)
        parts = [kernels.norm_project(x, norm, w, dtype, 1.0, mixer.output) for w in mixer.qkv]
        qkv = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        attended = kernels.attend(qkv, rope, kv, batch, config.attention_scale)
        self.rank.start_sum(x)
        kernels.project_add(x, attended, mixer.output, config.residual_scale, next_weight)
        self.rank.finish_sum(x)

    def _add_experts(self, x: Tensor, ffn: MoE, batch: Batch) -> None:
        routing = self.kernels.route(x, ffn.norm, ffn.router, batch, ffn.experts.gate_up)
        self.rank.start_sum(x)
        self.kernels.experts_add(x, routing, ffn.experts, batch, self.config.residual_scale)
        self.rank.finish_sum(x)

    def logits(self, x: Tensor) -> Tensor:
        """Return [T, V] fp32 for rows of the residual stream."""
        weights, scale = self.weights, self.config.logit_scale
        shard = self.kernels.norm_project(x, weights.final_norm, weights.head, torch.float32, scale)
        return self.rank.gather(shard, self.config.vocab_size)
