"""Reading config.json, and refusing what cannot be served."""

import json
from dataclasses import replace

import pytest
import torch

from support.checkpoints import CONFIGS
from warpdecode.check.models import SHAPES, SHARDS, random_model
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import load_config
from warpdecode.model.load import Loader
from warpdecode.model.parallel import Rank
from warpdecode.protocol import StartupError
from warpdecode.weights.formats import FORMATS

QWEN = CONFIGS / "Qwen3-30B-A3B"
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize("name", [name for name in SHAPES if "Qwen" in name])
def test_published_configs_have_the_shapes_that_the_kernels_are_checked_at(name):
    def sizes(config):
        names = "family vocab_size hidden_size num_heads num_kv_heads head_dim rotary_dim qk_norm"
        names += " num_experts top_k expert_width renormalize"
        deltanet = config.deltanet and replace(config.deltanet, layers=frozenset())
        return {name: getattr(config, name) for name in names.split()}, deltanet

    assert sizes(load_config(min(CONFIGS.glob(f"{name}*")))) == sizes(SHAPES[name])


@pytest.mark.parametrize("name", SHARDS)
def test_the_shards_that_are_checked_have_the_matrices_that_a_rank_loads(name):
    def forms(weights):
        dense, experts = replace(weights, layers=weights.layers[:1]).matrices()
        return [(matrix.shape, matrix.format) for matrix in dense + experts]

    whole, _, size = name.partition("/")
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    config, meta = load_config(min(CONFIGS.glob(f"{whole}*")), fp8), torch.device("meta")
    loaded = Loader(config, torch.bfloat16, rank=Rank(0, int(size))).dummy_weights(meta)
    checked = random_model(SHARDS[name], FORMATS["fp8"], ReferenceKernels(), meta)
    assert forms(checked.weights) == forms(loaded)


def test_the_30b_has_its_published_size():
    assert Loader(load_config(QWEN), torch.bfloat16).weight_bytes() == 61_064_245_248


def test_qwens_yarn_recipe_stretches_the_context():
    config = load_config(QWEN, {"rope_scaling": YARN})
    assert (config.max_positions, config.rope_theta) == (131072, 1e6)
    assert config.yarn.attention_factor == pytest.approx(1.138629)


def test_an_override_wins_in_either_spelling(tmp_path):
    stored = json.loads((QWEN / "config.json").read_text())
    stored["rope_parameters"] = {"rope_theta": stored.pop("rope_theta"), **YARN}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    config = load_config(tmp_path, {"rope_theta": 77, "num_local_experts": 16})
    assert (config.rope_theta, config.num_experts, config.yarn.factor) == (77, 16, 4)
    assert load_config(tmp_path, {"rope_scaling": None}) == load_config(QWEN)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = (QWEN / "config.json").read_text().replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert load_config(tmp_path) == load_config(QWEN)


@pytest.mark.parametrize(
    ("folder", "overrides", "message"),
    [
        (QWEN, {"model_type": "qwen3_5"}, "architecture.*'qwen3_5'.*Qwen/Qwen3.6-35B-A3B-FP8"),
        (
            QWEN,
            {"quantization_config": {"quant_algo": "MIXED_PRECISION"}},
            "settings are malformed",
        ),
        ("nowhere", {}, "config.json is missing"),
        (QWEN, {"rope_theta": None}, "rope_theta is missing"),
        (QWEN, {"rope_scaling": {"rope_type": "llama3"}}, "llama3.*not supported"),
        (QWEN, {"rope_scaling": {"factor": 4}}, "no rope_type"),
        (QWEN, {"rope_scaling": {"rope_type": "default", "factor": 4}}, "no rope_type"),
        (QWEN, {"rope_scaling": YARN | {"beta_fats": 8}}, "unknown key, beta_fats"),
        (QWEN, {"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        (QWEN, {"partial_rotary_factor": 0.5}, "partial RoPE"),
        (QWEN, {"hidden_size": "2048"}, "hidden_size must be a positive integer"),
        (QWEN, {"rms_norm_eps": float("nan")}, "rms_norm_eps must be a positive number"),
        (QWEN, {"norm_topk_prob": "false"}, "norm_topk_prob must be true or false"),
        (QWEN, {"num_experts": 4, "num_local_experts": 8}, "mean the same, but differ"),
        (QWEN, {"num_experts_per_tok": 129}, "num_experts_per_tok exceeds"),
        (QWEN, {"num_key_value_heads": 5}, "multiple of num_key_value_heads"),
        (QWEN, {"attention_bias": True}, "attention_bias"),
        (QWEN, {"use_sliding_window": True}, "sliding-window"),
        (QWEN, {"mlp_only_layers": [0]}, "dense layer"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, overrides, message):
    with pytest.raises(StartupError, match=message):
        load_config(CONFIGS / folder, overrides)
