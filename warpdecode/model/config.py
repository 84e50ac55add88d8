"""Reads and checks config.json. Each family of models gives a `ModelConfig`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpdecode.files import INDEX, read_file, read_json
from warpdecode.model.fields import Fields
from warpdecode.model.quantization import SUPPORTED, StoredQuantization, parse_quantization
from warpdecode.model.streams_config import StreamsConfig, parse_streams
from warpdecode.protocol import StartupError

_QWEN4 = ("qwen4_moe", "qwen4_exp")
_HYBRIDS = (*_QWEN4, "qwen3_5_moe", "qwen3_next")
FAMILIES = (*_HYBRIDS, "qwen3_moe", "granitemoe")
_SPARSE_TYPES = ("indexed_attention", "qwen_sparse_attention")  # As Transformers saves Qwen4's.
_ROPE_KEYS = {
    *("rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", "truncate"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    *("mrope_section", "mrope_interleaved"),  # They change nothing without images.
}


@dataclass(frozen=True, slots=True)
class Yarn:
    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float


@dataclass(frozen=True, slots=True)
class DeltaNetConfig:
    layers: frozenset[int]  # The others have attention.
    num_key_heads: int
    num_value_heads: int
    head_dim: int
    sigmoid_gate: bool = False


@dataclass(frozen=True, slots=True)
class ModelConfig:
    family: str
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_dim: int
    # With it come gated attention, a shared expert, and norms that store their gain less one.
    deltanet: DeltaNetConfig | None
    num_experts: int  # Neither this nor the next counts a shared expert.
    top_k: int
    expert_width: int
    renormalize: bool
    qk_norm: bool
    tied_head: bool
    norm_eps: float
    max_positions: int
    rope_theta: float
    yarn: Yarn | None
    embedding_scale: float
    attention_scale: float
    residual_scale: float
    logit_scale: float
    quantization: StoredQuantization
    has_draft_head: bool = False  # As declared. The tensors may be absent: see `Weights.draft`.
    streams: StreamsConfig | None = None  # Qwen4's additions.


def load_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    path, modelopt = folder / "config.json", folder / "hf_quant_config.json"
    if not path.exists() and ("gguf" in str(folder).lower() or any(folder.glob("*.gguf"))):
        raise StartupError(f"{folder} is a GGUF checkpoint, but {SUPPORTED}.")
    stored = read_json(path)
    if not stored.get("quantization_config") and modelopt.exists():  # Older ModelOpt exports.
        stored["quantization_config"] = read_json(modelopt).get("quantization")
    is_next = stored.get("model_type") == "qwen3_next"  # Its config never mentions a draft head.
    if is_next and (folder / INDEX).exists() and b'"mtp.fc.weight"' in read_file(folder / INDEX):
        stored.setdefault("mtp_num_hidden_layers", 1)
    try:
        # An outer or overridden end token stops replies. Qwen4's n-grams know only the model's own.
        end_id = (Fields(stored).table("text_config") or stored).get("eos_token_id")
        return _parse(_overridden(_flattened(stored), _flattened(overrides or {})), end_id)
    except ValueError as error:
        source = f"{path} with --hf-overrides" if overrides else path
        raise StartupError(f"{source}: {error}.") from None


def require_divisible(config: ModelConfig, size: int) -> None:
    counts = {"attention heads": config.num_heads, "neurons of an expert": config.expert_width}
    if config.deltanet:
        counts["DeltaNet key heads"] = config.deltanet.num_key_heads

    def works(size: int) -> bool:
        splits_kv = config.num_kv_heads % size == 0 or size % config.num_kv_heads == 0
        return splits_kv and all(count % size == 0 for count in counts.values())

    if not works(size):
        sizes = ", ".join(str(n) for n in range(1, config.num_heads + 1) if works(n))
        things = ", ".join(f"{count} {name}" for name, count in counts.items())
        raise StartupError(
            f"--tensor-parallel-size {size} cannot split {things} and "
            f"{config.num_kv_heads} KV heads. Use one of {sizes}."
        )


def _flattened(config: dict[str, Any]) -> dict[str, Any]:
    """A model that also reads images keeps its language model's keys under `text_config`."""
    return config["text_config"] | config if Fields(config).table("text_config") else config


def _overridden(stored: dict[str, Any], overrides: dict[str, Any]) -> Fields:
    """Apply overrides so that either spelling of a key overrides both."""
    if overrides.keys() & {"num_experts", "num_local_experts"}:
        stored = stored | {"num_experts": None, "num_local_experts": None}
    if "full_attention_interval" in overrides:
        stored = stored | {"layer_types": None}
    rope = _rope_keys(stored)
    if any(overrides.get(name, {}) is None for name in ("rope_scaling", "rope_parameters")):
        rope = {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return Fields(stored | overrides | {"rope_parameters": rope | _rope_keys(overrides)})


def _rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Gather the RoPE settings in Transformers 5's spelling, wherever a config has them."""
    fields = Fields(config)
    rope = {key: config[key] for key in config.keys() & {"rope_theta", "partial_rotary_factor"}}
    for name in ("rope_parameters", "rope_scaling"):
        table = fields.table(name)
        if "type" in table:
            table.setdefault("rope_type", table.pop("type"))
        rope |= table
    return rope


def _parse(fields: Fields, end_id: object) -> ModelConfig:
    family = _family(fields)
    qwen, hybrid = family != "granitemoe", family in _HYBRIDS
    always_renormalizes = family in ("qwen3_5_moe", "granitemoe")
    _refuse_unsupported(fields, family)
    hidden_size, num_heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", default=hidden_size // num_heads)
    rope = Fields(fields.table("rope_parameters"))
    max_positions = fields.count("max_position_embeddings")
    yarn = _parse_yarn(rope, max_positions)
    if yarn:  # Qwen's recipe leaves max_position_embeddings as it was.
        max_positions = max(max_positions, int(yarn.original_length * yarn.factor))
    turning = 0.25 if hybrid and family not in _QWEN4 else 1
    has_head = fields.values.get("mtp_num_hidden_layers", fields.values.get("num_mtp_layers"))
    config = ModelConfig(
        family=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        num_layers=fields.count("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=fields.count("num_key_value_heads"),
        head_dim=head_dim,
        rotary_dim=int(head_dim * rope.number("partial_rotary_factor", turning)),
        deltanet=_parse_deltanet(fields) if hybrid else None,
        num_experts=fields.count("num_experts", "num_local_experts"),
        top_k=fields.count("num_experts_per_tok"),
        expert_width=fields.count("moe_intermediate_size" if qwen else "intermediate_size"),
        renormalize=always_renormalizes or fields.flag("norm_topk_prob", hybrid),
        qk_norm=qwen,
        tied_head=fields.flag("tie_word_embeddings"),
        norm_eps=fields.number("rms_norm_eps"),
        max_positions=max_positions,
        rope_theta=rope.number("rope_theta"),
        yarn=yarn,
        embedding_scale=1.0 if qwen else fields.number("embedding_multiplier"),
        attention_scale=head_dim**-0.5 if qwen else fields.number("attention_multiplier"),
        residual_scale=1.0 if qwen else fields.number("residual_multiplier"),
        logit_scale=1.0 if qwen else 1 / fields.number("logits_scaling"),
        quantization=parse_quantization(fields.values.get("quantization_config", {})),
        has_draft_head=hybrid and bool(has_head),
        streams=parse_streams(fields, family, end_id) if family in _QWEN4 else None,
    )
    _check_consistent(config)
    return config


def _family(fields: Fields) -> str:
    name = fields.values.get("model_type")
    if name not in (*FAMILIES, *(f"{family}_text" for family in (*_QWEN4, "qwen3_5_moe"))):
        raise ValueError(
            f"the architecture (model_type) is {name!r}, and warpdecode serves "
            f"{', '.join(FAMILIES)}. One model that works is Qwen/Qwen3.6-35B-A3B-FP8"
        )
    return str(name).removesuffix("_text")


def _refuse_unsupported(fields: Fields, family: str) -> None:
    fields.require("hidden_act", "silu", "an activation other than silu")
    fields.require("attention_bias", False, "a bias in attention")
    fields.require("qkv_bias", False, "a bias in attention")
    fields.require("use_sliding_window", False, "sliding-window attention")
    fields.require("mlp_only_layers", [], "a dense layer")
    fields.require("decoder_sparse_step", 1, "a dense layer")
    fields.require("dual_chunk_attention_config", {}, "dual chunk attention")
    if family not in _HYBRIDS:
        fields.require("shared_expert_intermediate_size", 0, "a shared expert in this architecture")
        rope = Fields(fields.table("rope_parameters"))
        rope.require("partial_rotary_factor", 1, "partial RoPE in this architecture")
        return
    width = fields.count("moe_intermediate_size")
    fields.require("shared_expert_intermediate_size", width, f"a width other than {width}")
    fields.require("attn_output_gate", True, "attention without a gate")
    fields.require("linear_conv_kernel_dim", 4, "a convolution width other than 4")
    gates = ("swish", "sigmoid") if family in _QWEN4 else ("swish",)  # Swish is SiLU.
    if fields.values.get("output_gate_type") not in gates:
        fields.require("output_gate_type", "silu", "that gate for DeltaNet")


def _parse_deltanet(fields: Fields) -> DeltaNetConfig:
    num_keys, num_values = (fields.count(f"linear_num_{kind}_heads") for kind in ("key", "value"))
    if num_values % num_keys:
        raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")
    size = fields.count("linear_key_head_dim")
    fields.require("linear_value_head_dim", size, f"a size other than the key heads' {size}")
    if 4 * fields.count("head_dim") % size:  # A state's rows must fill the KV cache's pages.
        raise ValueError(f"linear_key_head_dim must divide four times head_dim, and is {size}")
    is_sigmoid = fields.values.get("output_gate_type") == "sigmoid"
    return DeltaNetConfig(_deltanet_layers(fields), num_keys, num_values, size, is_sigmoid)


def _deltanet_layers(fields: Fields) -> frozenset[int]:
    """`layer_types` may be too long, so that `num_hidden_layers` alone can shorten a model."""
    num_layers, types = fields.count("num_hidden_layers"), fields.values.get("layer_types")
    known = ("linear_attention", "full_attention", *_SPARSE_TYPES * (_family(fields) in _QWEN4))
    if types is None:
        interval = fields.count("full_attention_interval", default=4)
        layers = frozenset(i for i in range(num_layers) if (i + 1) % interval)
    elif not isinstance(types, list) or len(types) < num_layers:
        raise ValueError(f"layer_types must list a type for each of the {num_layers} layers")
    elif odd := [kind for kind in types if kind not in known]:
        raise ValueError(f"layer_types has {odd[0]!r}, not linear_attention or full_attention")
    else:
        layers = frozenset(i for i in range(num_layers) if types[i] == "linear_attention")
    if len(layers) == num_layers:
        raise ValueError(f"none of the {num_layers} layers has full_attention, and one must")
    return layers


def _parse_yarn(rope: Fields, max_positions: int) -> Yarn | None:
    if unknown := rope.values.keys() - _ROPE_KEYS:  # A misspelt one would change the maths.
        raise ValueError(f"the RoPE settings have an unknown key, {min(unknown)}")
    if rope.values.get("rope_type", "default") == "default":
        if rope.values.get("factor", 1) != 1:
            raise ValueError('the RoPE scaling has a factor but no rope_type; add "yarn"')
        return None
    rope.require("rope_type", "yarn", "RoPE scaling other than yarn")
    factor = rope.number("factor")

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1.0)) + 1

    attention_factor = magnitude(1.0)
    if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
        mscale, mscale_all_dim = rope.number("mscale"), rope.number("mscale_all_dim")
        attention_factor = magnitude(mscale) / magnitude(mscale_all_dim)
    return Yarn(
        factor=factor,
        original_length=rope.count("original_max_position_embeddings", default=max_positions),
        beta_fast=rope.number("beta_fast", 32),
        beta_slow=rope.number("beta_slow", 1),
        truncate=rope.flag("truncate", True),
        attention_factor=rope.number("attention_factor", attention_factor),
    )


def _check_consistent(config: ModelConfig) -> None:
    if config.num_heads % config.num_kv_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    if config.top_k > config.num_experts:
        raise ValueError("num_experts_per_tok exceeds the number of experts")
    if config.head_dim % 2:
        raise ValueError(f"head_dim must be even, not {config.head_dim}")
    if config.rotary_dim % 2 or not 0 < config.rotary_dim <= config.head_dim:
        raise ValueError("partial_rotary_factor must give an even part of head_dim")
    if (streams := config.streams) and config.deltanet:
        if (size := config.rotary_dim) > streams.index_dim:
            raise ValueError(f"indexer_head_dim must be at least the {size} elements that turn")
        if streams.ngram_layer in {*range(config.num_layers)} - config.deltanet.layers:
            raise ValueError("ple_layer_ids must name a layer with linear_attention")
        if streams.ngram_layer is not None and streams.ngram_width % (2 * streams.num_ngram_heads):
            raise ValueError("ple_embed_dim must be a multiple of twice heads_per_ngram")
    if config.rope_theta <= 1:
        raise ValueError(f"rope_theta must be above 1, not {config.rope_theta}")
