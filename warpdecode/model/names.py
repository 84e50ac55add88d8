"""Each family's tensor names, the weights that they make up, and a rank's shard of each."""

from collections.abc import Sequence
from itertools import groupby

import torch

from warpdecode.kernels.ops import CONV_WIDTH, DeltaRule, Experts, Join, Norm, Router
from warpdecode.kernels.qwen4.reference import STREAMS
from warpdecode.model import streams_names
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import Rank
from warpdecode.model.source import Part, Source
from warpdecode.model.streams import NgramDeltaNet, SparseAttention
from warpdecode.model.transformer import Attention, DeltaNet, DraftHead, Layer, MoE, Weights
from warpdecode.weights.formats import Weight
from warpdecode.weights.window import Window

_HEAD = "lm_head.weight"
# The spellings, within a layer's module, of the router and the experts' stacked gate_up and down.
_MOE_NAMES = {
    "mlp": [("gate.weight", "experts.gate_up_proj", "experts.down_proj")],
    "block_sparse_moe": [
        ("router.layer.weight", "input_linear.weight", "output_linear.weight"),
        ("router.weight", "experts.gate_up_proj", "experts.down_proj"),
    ],
}


def assemble(source: Source, without_head: bool = False) -> Weights:
    config, rank, stored = source.build.config, source.build.rank, source.stored
    H, V = config.hidden_size, config.vocab_size
    with_vision = "model.language_model.embed_tokens.weight" in stored
    model = "model.language_model" if with_vision else "model"
    embedding, vocabulary = source.plain(f"{model}.embed_tokens.weight", (V, H)), rank.shard(V)
    layers = []
    for index in range(config.num_layers):
        name = f"{model}.layers.{index}"
        mixer: Attention | DeltaNet
        if config.deltanet and index in config.deltanet.layers:
            mixer = _deltanet(config, source, rank, name, index)
        else:
            mixer = _attention(config, source, rank, name)
        layers.append(Layer(mixer, _moe(config, source, rank, name)))
    final_norm = _input_norm(config, source, model, "norm")
    # A stored head wins over a tie, as in Transformers.
    if config.tied_head and _HEAD not in stored and f"{_HEAD}_packed" not in stored:
        head = Weight(embedding[vocabulary.start : vocabulary.stop])
    else:
        head = source.matrix([Part.of(_HEAD, V, H, rows=vocabulary)], V, precise=True)
    has_head = config.has_draft_head and not without_head
    draft = draft_head(source, embedding, head) if has_head else None
    return Weights(embedding, layers, final_norm, head, draft)


def draft_head(source: Source, embedding: torch.Tensor, head: Weight) -> DraftHead:
    config, rank = source.build.config, source.build.rank
    H, name = config.hidden_size, "mtp.layers.0"
    joined, hidden_size = [Part.of("mtp.fc.weight", H, 2 * H)], H
    if config.streams:
        joined = [Part.of(f"mtp.fc_{kind}.weight", H, H) for kind in ("embedding", "hidden")]
        hidden_size *= STREAMS
    fc = source.matrix(joined, H, precise=True)
    embedding_norm = source.norm("mtp.pre_fc_norm_embedding", H)
    join = Join(embedding_norm, source.norm("mtp.pre_fc_norm_hidden", hidden_size), fc)
    final_norm = _input_norm(config, source, "mtp", "norm")
    layer = Layer(_attention(config, source, rank, name), _moe(config, source, rank, name))
    return DraftHead(embedding, [layer], final_norm, source.for_drafts(head), join=join)


def _input_norm(config: ModelConfig, source: Source, module: str, name: str) -> Norm:
    """What a block or the head reads the residual stream through."""
    if config.streams:
        return streams_names.mix(config, source, module, name)
    return source.norm(f"{module}.{name}", config.hidden_size)


def _inputs(source: Source, parts: list[Part], matrix_rows: int) -> list[Weight]:
    """Fuse the neighbours that share a format."""
    return [source.matrix(list(same), matrix_rows) for _, same in groupby(parts, source.format_of)]


def _attention(config: ModelConfig, source: Source, rank: Rank, layer: str) -> Attention:
    H, D, prefix = config.hidden_size, config.head_dim, f"{layer}.self_attn"
    num_heads, kv_size = config.num_heads, config.num_kv_heads * D
    q_rows = 2 * D if config.deltanet else D  # A gate follows each head's query.
    q, k, v, o = (f"{prefix}.{name}_proj.weight" for name in "qkvo")
    parts = [Part.of(q, num_heads * q_rows, H, rows=rank.shard(num_heads, q_rows))]
    parts += [Part.of(name, kv_size, H, rows=rank.shard(config.num_kv_heads, D)) for name in (k, v)]
    norm = _input_norm(config, source, layer, "input_layernorm")
    qkv, qk_norms = _inputs(source, parts, kv_size), None
    if config.qk_norm:
        qk_norms = source.norm(f"{prefix}.q_norm", D), source.norm(f"{prefix}.k_norm", D)
    kv_scales = source.kv_scales(prefix)
    output = source.matrix([Part.of(o, H, num_heads * D, columns=rank.shard(num_heads, D))], H)
    if config.streams:
        indexer = streams_names.indexer(config, source, f"{prefix}.indexer")
        return SparseAttention(norm, qkv, output, qk_norms, kv_scales, *indexer)
    return Attention(norm, qkv, output, qk_norms, kv_scales)


def _deltanet(config: ModelConfig, source: Source, rank: Rank, layer: str, index: int) -> DeltaNet:
    """Each rank has some of the key heads, and the value heads that read them."""
    assert config.deltanet
    H, D, prefix = config.hidden_size, config.deltanet.head_dim, f"{layer}.linear_attn"
    num_keys, num_heads = config.deltanet.num_key_heads, config.deltanet.num_value_heads
    key_size, value_size, heads = num_keys * D, num_heads * D, rank.shard(num_heads)

    def projection(name: str, *heights: int, groups: int = 1) -> list[Part]:
        return _split(f"{prefix}.in_proj_{name}.weight", heights, H, groups, rank)

    qkv = projection("qkv", key_size, key_size, value_size)
    if config.family == "qwen3_next":
        inputs = projection("qkvz", key_size, key_size, value_size, value_size, groups=num_keys)
        ba = projection("ba", num_heads, num_heads, groups=num_keys)
    else:
        inputs = qkv + projection("z", value_size)
        ba = projection("b", num_heads) + projection("a", num_heads)
    channels = [row for part in qkv for row in part.window.rows]
    conv_shape = (2 * key_size + value_size, 1, CONV_WIDTH)
    rule = DeltaRule(
        conv=source.plain(f"{prefix}.conv1d.weight", conv_shape, rows=channels)[:, 0],
        log_rate=source.plain(f"{prefix}.A_log", (num_heads,), torch.float32, heads),
        rate_bias=source.plain(f"{prefix}.dt_bias", (num_heads,), torch.float32, heads),
        norm=Norm(source.plain(f"{prefix}.norm.weight", (D,), torch.float32), config.norm_eps),
        sigmoid_gate=config.deltanet.sigmoid_gate,
    )
    output = Part.of(f"{prefix}.out_proj.weight", H, value_size, columns=rank.shard(value_size))
    norm = _input_norm(config, source, layer, "input_layernorm")
    qkvz = _inputs(source, inputs, key_size)
    matrices = qkvz, source.matrix([output], H), source.matrix(ba, num_heads, precise=True)
    if config.streams and index == config.streams.ngram_layer:
        ngrams = streams_names.ngrams(config, source, f"{layer}.ple")
        return NgramDeltaNet(norm, *matrices, rule, ngrams)
    return DeltaNet(norm, *matrices, rule)


def _split(name: str, heights: Sequence[int], width: int, groups: int, rank: Rank) -> list[Part]:
    """A rank's rows of each projection that a matrix holds.

    With several groups, the matrix holds the first group of every projection, then the second.
    """
    parts, start, period = [], 0, sum(heights) // groups
    for height in heights:
        if groups == 1:
            own = rank.shard(height)
            window = Window.of(period, width, range(start + own.start, start + own.stop))
        else:
            rows = range(start, start + height // groups)
            window = Window(period, width, rows, range(width), matrices=rank.shard(groups))
        parts.append(Part(name, (sum(heights), width), window))
        start += height // groups
    return parts


def _moe(config: ModelConfig, source: Source, rank: Rank, layer: str) -> MoE:
    """Each rank has some neurons of every expert, so that even one token loads them all evenly."""
    H, E, I, stored = config.hidden_size, config.num_experts, config.expert_width, source.stored
    module = "block_sparse_moe" if config.family == "granitemoe" else "mlp"
    spellings = [[f"{layer}.{module}.{name}" for name in names] for names in _MOE_NAMES[module]]
    router, gate_up, down = max(spellings, key=lambda names: sum(name in stored for name in names))
    into, out_of = Window.of(I, H, rows=rank.shard(I)), Window.of(H, I, columns=rank.shard(I))

    def parts_of(*experts: str) -> tuple[list[Part], list[Part]]:
        each = [f"{layer}.{module}.{expert}" for expert in experts]
        inputs = [f"{expert}.{name}_proj.weight" for expert in each for name in ("gate", "up")]
        outputs = [Part(f"{expert}.down_proj.weight", (H, I), out_of) for expert in each]
        return [Part(name, (I, H), into) for name in inputs], outputs

    gate_ups, downs = [Part(gate_up, (E, 2 * I, H), into)], [Part(down, (E, H, I), out_of)]
    if stored and gate_up not in stored and down not in stored:
        gate_ups, downs = parts_of(*(f"experts.{e}" for e in range(E)))
    logits, shared = [Part.of(router, E, H)], None
    if has_shared := config.deltanet is not None:
        logits.append(Part.of(f"{layer}.mlp.shared_expert_gate.weight", 1, H))
        [gate, up], [last] = parts_of("shared_expert")
        pairs = ((gate, gate_ups[0]), (last, downs[0]))
        if all(source.format_of(own) == source.format_of(routed) for own, routed in pairs):
            gate_ups, downs = [*gate_ups, gate, up], [*downs, last]
        else:
            shared = Experts(source.matrix([gate, up], I), source.matrix([last], H))
    norm = _input_norm(config, source, layer, "post_attention_layernorm")
    weight = source.matrix(logits, E, precise=True)
    experts = Experts(source.matrix(gate_ups, I), source.matrix(downs, H), shared)
    return MoE(norm, Router(weight, config.top_k, config.renormalize, has_shared), experts)
