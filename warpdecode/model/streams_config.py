"""Reads what Qwen4 adds to a hybrid's config: the streams, the indexer and the n-gram table."""

from dataclasses import dataclass

from warpdecode.model.fields import Fields


@dataclass(frozen=True, slots=True)
class StreamsConfig:
    rank: int  # Of a mix.
    num_index_heads: int
    index_dim: int
    budget: int  # In groups of four tokens.
    ngram_layer: int | None  # The table's rows are added before it.
    num_ngram_heads: int  # For each of the two lengths.
    ngram_width: int  # Of all the heads' rows together.
    ngram_rows: int  # For each head, or a few more.
    ngram_padding: int  # The table's rows are a multiple of it.
    end_id: int


def parse_streams(fields: Fields, family: str, end_ids: object) -> StreamsConfig:
    """The defaults are Transformers', which has none for the indexer of qwen4_exp."""
    fields.require("hc_count", 4, "a count of streams other than 4")
    fields.require("indexer_kv_heads", 1, "an indexer with several keys")
    fields.require("indexer_compress_ratio", 4, "a group of other than 4 tokens")
    fields.require("ngram_size", 3, "a longest n-gram other than 3")
    fields.require("ple_conv_kernel_size", 4, "a convolution width other than 4")
    defaults = {"indexer_n_heads": 4, "indexer_head_dim": 256, "indexer_budget": 2048}
    num_heads, size, budget = (
        fields.count(name, default=default if family == "qwen4_moe" else None)
        for name, default in defaults.items()
    )
    if budget % 4:
        raise ValueError(f"indexer_budget must be a multiple of 4, not {budget}")
    match fields.values.get("ple_layer_ids", []), end_ids:
        case [], _:
            layer, end_id = None, 0
        case [int(number)], (int(end_id) | [int(end_id), *_]) if number > 0 and 0 <= end_id < 2**24:
            layer = number - 1
        case layers, _:
            raise ValueError(
                "ple_layer_ids may list one layer, from 1 on, and needs an eos_token_id: "
                f"they are {layers!r} and {end_ids!r}"
            )
    return StreamsConfig(
        rank=fields.count("hc_lowrank", default=320),
        num_index_heads=num_heads,
        index_dim=size,
        budget=budget // 4,
        ngram_layer=layer,
        num_ngram_heads=fields.count("heads_per_ngram", default=8),
        ngram_width=fields.count("ple_embed_dim", default=fields.count("hidden_size")),
        ngram_rows=fields.count("ngram_vocab_size_base", default=20_000_000),
        ngram_padding=fields.count("make_ngram_vocab_size_divisible_by", default=128),
        end_id=end_id,
    )
