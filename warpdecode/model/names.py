"""Each family's tensor names, the weights that they make up, and a rank's shard of each."""

import math
from collections.abc import Container
from typing import NamedTuple, Protocol

from torch import Tensor

from warpdecode.kernels.ops import Experts, KvScales, Norm, Router
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import Rank
from warpdecode.model.transformer import Attention, Layer, MoE, Weights
from warpdecode.weights.formats import Weight
from warpdecode.weights.window import Window

_HEAD = "lm_head.weight"
# A family's names, within a layer, for the router and for the experts' stacked gate_up and down.
_MOE_NAMES = {
    "qwen3_moe": [("mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj")],
    "granitemoe": [
        (
            "block_sparse_moe.router.layer.weight",
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.output_linear.weight",
        ),
        (
            "block_sparse_moe.router.weight",
            "block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.experts.down_proj",
        ),
    ],
}
_EACH_EXPERT = {"qwen3_moe": "mlp.experts", "granitemoe": "block_sparse_moe.experts"}


class Part(NamedTuple):
    """A matrix, or a stack of them, as a checkpoint stores it."""

    name: str
    shape: tuple[int, ...]
    window: Window

    @classmethod
    def of(cls, name: str, height: int, width: int, **window: range) -> "Part":
        return cls(name, (height, width), Window.of(height, width, **window))

    @property
    def num_rows(self) -> int:
        """The rows in the window, over the whole stack."""
        return math.prod(self.shape[:-1]) // self.window.height * len(self.window.rows)


class Source(Protocol):
    """Allocates each weight, and knows how to fill it."""

    def plain(self, name: str, *shape: int) -> Tensor:
        """A norm's gain, or the embedding. Every rank has all of it."""

    def matrices(self, parts: list[Part], matrix_rows: int, precise: bool = False) -> list[Weight]:
        """Fuse the parts into one weight, or if their formats differ return one for each.

        A stack is made of matrices of `matrix_rows`. A precise weight is never quantised by us.
        """

    def kv_scales(self, attention: str) -> KvScales: ...


def assemble(config: ModelConfig, source: Source, stored: Container[str], rank: Rank) -> Weights:
    H, V = config.hidden_size, config.vocab_size
    embedding, vocabulary = source.plain("model.embed_tokens.weight", V, H), rank.shard(V)
    layers = [
        Layer(_attention(config, source, rank, layer), _moe(config, source, stored, rank, layer))
        for layer in (f"model.layers.{i}" for i in range(config.num_layers))
    ]
    final_norm = _norm(config, source, "model.norm", H)
    # A stored head wins over a tie, as in Transformers.
    if config.tied_head and _HEAD not in stored and f"{_HEAD}_packed" not in stored:
        head = Weight(embedding[vocabulary.start : vocabulary.stop])
    else:
        [head] = source.matrices([Part.of(_HEAD, V, H, rows=vocabulary)], V, precise=True)
    return Weights(embedding, layers, final_norm, head)


def _norm(config: ModelConfig, source: Source, name: str, size: int) -> Norm:
    return Norm(source.plain(f"{name}.weight", size), config.norm_eps)


def _attention(config: ModelConfig, source: Source, rank: Rank, layer: str) -> Attention:
    H, D, prefix = config.hidden_size, config.head_dim, f"{layer}.self_attn"
    q_size, kv_size = config.num_heads * D, config.num_kv_heads * D
    heads, kv_heads = rank.shard(config.num_heads, D), rank.shard(config.num_kv_heads, D)
    q, k, v, o = (f"{prefix}.{name}_proj.weight" for name in "qkvo")
    parts = [Part.of(q, q_size, H, rows=heads)]
    parts += [Part.of(name, kv_size, H, rows=kv_heads) for name in (k, v)]
    norm = _norm(config, source, f"{layer}.input_layernorm", H)
    qkv, qk_norms = source.matrices(parts, kv_size), None
    if config.qk_norm:
        q_norm, k_norm = (_norm(config, source, f"{prefix}.{name}_norm", D) for name in "qk")
        qk_norms = q_norm, k_norm
    kv_scales = source.kv_scales(prefix)
    [output] = source.matrices([Part.of(o, H, q_size, columns=heads)], H)
    return Attention(norm, qkv, output, qk_norms, kv_scales)


def _moe(
    config: ModelConfig, source: Source, stored: Container[str], rank: Rank, layer: str
) -> MoE:
    """Each rank has some neurons of every expert, so that even one token loads them all evenly."""
    H, E, I = config.hidden_size, config.num_experts, config.expert_width
    spellings = [[f"{layer}.{name}" for name in names] for names in _MOE_NAMES[config.family]]
    router, gate_up, down = max(spellings, key=lambda names: sum(name in stored for name in names))
    into, out_of = Window.of(I, H, rows=rank.shard(I)), Window.of(H, I, columns=rank.shard(I))
    gate_ups, downs = [Part(gate_up, (E, 2 * I, H), into)], [Part(down, (E, H, I), out_of)]
    if stored and gate_up not in stored and down not in stored:
        each = [f"{layer}.{_EACH_EXPERT[config.family]}.{e}" for e in range(E)]
        gate_ups = [
            Part(f"{e}.{name}_proj.weight", (I, H), into) for e in each for name in ("gate", "up")
        ]
        downs = [Part(f"{e}.down_proj.weight", (H, I), out_of) for e in each]
    norm = _norm(config, source, f"{layer}.post_attention_layernorm", H)
    [router_weight] = source.matrices([Part.of(router, E, H)], E, precise=True)
    experts = Experts(source.matrices(gate_ups, I)[0], source.matrices(downs, H)[0])
    return MoE(norm, Router(router_weight, config.top_k, config.renormalize), experts)
