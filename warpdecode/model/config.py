"""Reads and checks config.json. Each family, Qwen3-MoE or GraniteMoe, gives a `ModelConfig`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpdecode.files import read_json
from warpdecode.model.quantization import SUPPORTED, StoredQuantization, parse_quantization
from warpdecode.protocol import StartupError

FAMILIES = ("qwen3_moe", "granitemoe")
_ROPE_KEYS = {
    *("rope_type", "rope_theta", "partial_rotary_factor", "factor", "attention_factor", "truncate"),
    *("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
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


class _Fields:
    """Typed access to a JSON object, in which null counts as absent."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}

    def _find(self, names: tuple[str, ...], default: Any) -> tuple[str, Any]:
        found = [name for name in names if name in self.values]
        if not found and default is None:
            raise ValueError(f"{' or '.join(names)} is missing")
        if any(self.values[name] != self.values[found[0]] for name in found[1:]):
            raise ValueError(f"{' and '.join(found)} mean the same, but differ")
        return (found[0], self.values[found[0]]) if found else (names[0], default)

    def count(self, *names: str, default: int | None = None) -> int:
        name, value = self._find(names, default)
        if type(value) not in (int, float) or not 0 < value < 2**31 or value % 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        _, value = self._find((name,), default)
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise ValueError(f"{name} must be a positive number, not {value!r}")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        _, value = self._find((name,), default)
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, not {value!r}")
        return value

    def table(self, name: str) -> dict[str, Any]:
        _, value = self._find((name,), {})
        if not isinstance(value, dict):
            raise ValueError(f"{name} must be an object, not {value!r}")
        return _Fields(value).values

    def require(self, name: str, supported: Any, feature: str) -> None:
        if self.values.get(name, supported) != supported:
            raise ValueError(f"{name} is {self.values[name]!r}, but {feature} is not supported")


def load_config(folder: Path, overrides: dict[str, Any] | None = None) -> ModelConfig:
    path, modelopt = folder / "config.json", folder / "hf_quant_config.json"
    if not path.exists() and ("gguf" in str(folder).lower() or any(folder.glob("*.gguf"))):
        raise StartupError(f"{folder} is a GGUF checkpoint, but {SUPPORTED}.")
    stored = read_json(path)
    if not stored.get("quantization_config") and modelopt.exists():  # Older ModelOpt exports.
        stored["quantization_config"] = read_json(modelopt).get("quantization")
    try:
        return _parse(_overridden(stored, overrides or {}))
    except ValueError as error:
        source = f"{path} with --hf-overrides" if overrides else path
        raise StartupError(f"{source}: {error}.") from None


def require_divisible(config: ModelConfig, size: int) -> None:
    def works(size: int) -> bool:
        splits_kv = config.num_kv_heads % size == 0 or size % config.num_kv_heads == 0
        return splits_kv and config.num_heads % size == 0 and config.expert_width % size == 0

    if not works(size):
        sizes = ", ".join(str(n) for n in range(1, config.num_heads + 1) if works(n))
        raise StartupError(
            f"--tensor-parallel-size {size} cannot split {config.num_heads} heads, "
            f"{config.num_kv_heads} KV heads and experts of width {config.expert_width}. "
            f"Use one of {sizes}."
        )


def _overridden(stored: dict[str, Any], overrides: dict[str, Any]) -> _Fields:
    """Apply overrides so that either spelling of a key overrides both."""
    if overrides.keys() & {"num_experts", "num_local_experts"}:
        stored = stored | {"num_experts": None, "num_local_experts": None}
    rope = _rope_keys(stored)
    if any(overrides.get(name, {}) is None for name in ("rope_scaling", "rope_parameters")):
        rope = {"rope_theta": rope.get("rope_theta")}
    return _Fields(stored | overrides | {"rope_parameters": rope | _rope_keys(overrides)})


def _rope_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Gather the RoPE settings in Transformers 5's spelling, wherever a config has them."""
    fields = _Fields(config)
    rope = {key: config[key] for key in config.keys() & {"rope_theta", "partial_rotary_factor"}}
    for name in ("rope_parameters", "rope_scaling"):
        table = fields.table(name)
        if "type" in table:
            table.setdefault("rope_type", table.pop("type"))
        rope |= table
    return rope


def _parse(fields: _Fields) -> ModelConfig:
    family = fields.values.get("model_type")
    if family not in FAMILIES:
        raise ValueError(
            f"the architecture (model_type) is {family!r}, and warpdecode serves "
            + " and ".join(FAMILIES)
        )
    _refuse_unsupported(fields)
    qwen = family == "qwen3_moe"
    hidden_size, num_heads = fields.count("hidden_size"), fields.count("num_attention_heads")
    head_dim = fields.count("head_dim", default=hidden_size // num_heads)
    rope = _Fields(fields.table("rope_parameters"))
    max_positions = fields.count("max_position_embeddings")
    yarn = _parse_yarn(rope, max_positions)
    if yarn:  # Qwen's recipe leaves max_position_embeddings as it was.
        max_positions = max(max_positions, int(yarn.original_length * yarn.factor))
    config = ModelConfig(
        family=family,
        vocab_size=fields.count("vocab_size"),
        hidden_size=hidden_size,
        num_layers=fields.count("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=fields.count("num_key_value_heads"),
        head_dim=head_dim,
        rotary_dim=head_dim,
        deltanet=None,
        num_experts=fields.count("num_experts", "num_local_experts"),
        top_k=fields.count("num_experts_per_tok"),
        expert_width=fields.count("moe_intermediate_size" if qwen else "intermediate_size"),
        renormalize=fields.flag("norm_topk_prob") if qwen else True,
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
    )
    _check_consistent(config)
    return config


def _refuse_unsupported(fields: _Fields) -> None:
    fields.require("hidden_act", "silu", "an activation other than silu")
    fields.require("attention_bias", False, "a bias in attention")
    fields.require("qkv_bias", False, "a bias in attention")
    fields.require("use_sliding_window", False, "sliding-window attention")
    fields.require("mlp_only_layers", [], "a dense layer")
    fields.require("decoder_sparse_step", 1, "a dense layer")
    fields.require("shared_expert_intermediate_size", 0, "a shared expert")
    fields.require("dual_chunk_attention_config", {}, "dual chunk attention")


def _parse_yarn(rope: _Fields, max_positions: int) -> Yarn | None:
    if unknown := rope.values.keys() - _ROPE_KEYS:  # A misspelt one would change the maths.
        raise ValueError(f"the RoPE settings have an unknown key, {min(unknown)}")
    rope.require("partial_rotary_factor", 1, "partial RoPE")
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
    if config.rope_theta <= 1:
        raise ValueError(f"rope_theta must be above 1, not {config.rope_theta}")
