"""The tensor names of what Qwen4 adds. Every rank holds all of them whole, but the table."""

import torch

from warpdecode.kernels.ops import CONV_WIDTH, Norm
from warpdecode.kernels.qwen4.reference import STREAMS, Mix, Ngrams
from warpdecode.model.config import ModelConfig
from warpdecode.model.source import Part, Source
from warpdecode.weights.formats import Weight
from warpdecode.weights.layouts import LayoutError

_MIXES = {  # In the place of these norms.
    "input_layernorm": "attn_hyper_connection",
    "post_attention_layernorm": "mlp_hyper_connection",
    "norm": "hyper_connection_mixer",
}
_MULTIPLIERS = (0x1F3A9C4E67B1, 0x0B85D2F1A947, 0x16C07E93D5A3)  # Any large odd numbers will do.


def mix(config: ModelConfig, source: Source, parent: str, norm: str) -> Mix:
    assert config.streams
    module, rank = f"{parent}.{_MIXES[norm]}", config.streams.rank
    width = STREAMS * config.hidden_size
    rows = [Part.of(f"{module}.input_mix_weight_down.weight", rank, width)]
    if norm != "norm":  # Twice, as cuBLAS is far slower unless the rows are a multiple of eight.
        rows += 2 * [Part.of(f"{module}.block_inject_weight.weight", STREAMS, width)]
    down = source.matrix(rows, STREAMS, precise=True)
    up = source.matrix([Part.of(f"{module}.input_mix_weight_up.weight", width, rank)], width, True)
    if min(down.format.bits, up.format.bits) < 16:
        raise LayoutError(f"{module} is quantised, and the streams' mixes must not be")
    gain = source.plain(f"{module}.hc_norm.weight", (width,))
    return Mix(gain, config.norm_eps, 1.0, down=down, up=up)


def indexer(
    config: ModelConfig, source: Source, module: str
) -> tuple[Weight, tuple[Norm, Norm], int]:
    assert config.streams
    D = config.streams.index_dim
    height = (config.streams.num_index_heads + 1) * D
    part = Part.of(f"{module}.index_qk_proj.weight", height, config.hidden_size)
    q_norm, k_norm = (source.norm(f"{module}.{name}_layernorm", D) for name in "qk")
    return source.matrix([part], height, precise=True), (q_norm, k_norm), config.streams.budget


def ngrams(config: ModelConfig, source: Source, module: str) -> Ngrams:
    streams = config.streams
    assert streams
    H, count, width = config.hidden_size, 2 * streams.num_ngram_heads, streams.ngram_width
    each, hashes = streams.ngram_rows, f"{module}.ple_embedding"
    multipliers = source.integers(f"{hashes}.layer_multipliers", _MULTIPLIERS)
    sizes = source.integers(f"{hashes}.ngram_heads_vocab_sizes", [each] * count)
    offsets = source.integers(f"{hashes}.ngram_heads_offsets", range(0, count * each, each))
    if min(offsets) < 0 or min(sizes) < 1:
        raise LayoutError(f"{hashes}.ngram_heads_offsets and the sizes name rows that cannot exist")
    end = max(at + size for at, size in zip(offsets, sizes, strict=True))
    num_rows = end + -end % streams.ngram_padding
    table = source.table(f"{hashes}.ngram_embedding", num_rows, width // count)
    key, value = (
        source.matrix([Part.of(f"{module}.{name}_proj.weight", height, width)], height, True)
        for name, height in (("key", STREAMS * H), ("value", H))
    )
    names = (f"{module}.norm_{name}.weight" for name in ("key", "query", "conv"))
    gains = (source.plain(name, (STREAMS * H,)).view(STREAMS, H) for name in names)
    conv = source.plain(f"{module}.conv1d.weight", (STREAMS * H, 1, CONV_WIDTH))
    heads = torch.tensor([sizes, offsets], device=conv.device).view(2, 2, -1)
    return Ngrams(
        table, heads.new_tensor(multipliers), heads, streams.end_id, key, value,
        [Norm(gain, config.norm_eps, 1.0) for gain in gains], conv.view(STREAMS, H, CONV_WIDTH),
    )  # fmt: skip
