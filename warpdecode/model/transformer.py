"""The one model, top to bottom."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpdecode.kernels.ops import Batch, Cache, Experts, Kernels, KvScales, Norm, Rope, Router
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.weights.weight import E4M3, Weight


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: list[Weight]  # One of [(heads + 2 * KV heads) * D, H], or three if their formats differ.
    qk_norms: tuple[Norm, Norm] | None
    kv_scales: KvScales
    output: Weight  # [H, heads * D]
    moe_norm: Norm
    router: Router
    experts: Experts


@dataclass(frozen=True, slots=True)
class Weights:
    """Among several ranks, each has its share of the heads, of I and of the head's V."""

    embedding: Tensor  # [V, H]
    layers: list[Layer]
    final_norm: Norm
    head: Weight  # [V, H], the embedding itself when tied

    @property
    def upcoming(self) -> list[Weight]:
        """For each layer, the first weight that is read after it."""
        return [layer.qkv[0] for layer in self.layers[1:]] + [self.head]

    def packed_formats(self) -> list[str]:
        matrices = [self.head]
        for layer in self.layers:
            matrices += [*layer.qkv, layer.output, layer.experts.gate_up, layer.experts.down]
        return sorted({matrix.format.name for matrix in matrices if matrix.format.bits < 16})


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
        config, kernels, rank = self.config, self.kernels, self.rank
        dtype = self.weights.embedding.dtype
        x = self.weights.embedding.index_select(0, ids).float()
        if config.embedding_scale != 1:
            x *= config.embedding_scale
        layers, upcoming = self.weights.layers, self.weights.upcoming
        for layer, entries, next_weight in zip(layers, cache, upcoming, strict=True):
            kv = Cache(entries, layer.kv_scales) if self.fp8_cache else Cache(entries)
            norm, rope = layer.attention_norm, Rope(self.rotary, layer.qk_norms)
            parts = [kernels.norm_project(x, norm, w, dtype, 1.0, layer.output) for w in layer.qkv]
            qkv = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
            attended = kernels.attend(qkv, rope, kv, batch, config.attention_scale)
            rank.start_sum(x)
            kernels.project_add(x, attended, layer.output, config.residual_scale, next_weight)
            rank.finish_sum(x)
            routing = kernels.route(x, layer.moe_norm, layer.router, batch, layer.experts.gate_up)
            rank.start_sum(x)
            kernels.experts_add(x, routing, layer.experts, batch, config.residual_scale)
            rank.finish_sum(x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """Return [T, V] fp32 for rows of the residual stream."""
        weights, scale = self.weights, self.config.logit_scale
        share = self.kernels.norm_project(x, weights.final_norm, weights.head, torch.float32, scale)
        return self.rank.gather(share, self.config.vocab_size)
