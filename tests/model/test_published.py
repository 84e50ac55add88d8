"""The published hybrid models' configs and tensor lists, at full size but without any values."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from support.checkpoints import CONFIGS
from warpdecode.model import load
from warpdecode.model.config import DeltaNetConfig, load_config, require_divisible
from warpdecode.model.parallel import Rank
from warpdecode.protocol import StartupError
from warpdecode.weights.checkpoint import Entry
from warpdecode.weights.formats import PLAIN

QWEN = CONFIGS / "Qwen3.6-35B-A3B"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 262144}


def listed_tensors(folder, config):
    """Spell out the N and E of tensors.txt. Every fourth layer has attention."""
    entries = {}
    for line in (folder / "tensors.txt").read_text().splitlines():
        name, shape = line.split(" ", 1)
        entry = Entry(None, tuple(map(int, shape.strip("[]").split(","))), "BF16")
        if name.endswith(("multipliers", "offsets", "sizes")):
            entry = replace(entry, dtype="I64")
        for layer in range(config.num_layers):
            is_absent = ("linear_attn" if layer % 4 == 3 else "self_attn") in name
            if not is_absent and (".ple." not in name or layer == 1):
                for expert in range(config.num_experts if ".E." in name else 1):
                    entries[name.replace(".N.", f".{layer}.").replace(".E.", f".{expert}.")] = entry
    return entries


@pytest.mark.parametrize(
    ("name", "num_layers", "drafts"),
    [(QWEN.name, 40, True), (QWEN.name, 40, False), ("Qwen3-Coder-Next", 4, False)],
)
def test_every_listed_tensor_has_its_place(name, num_layers, drafts):
    config = load_config(CONFIGS / name, {"num_hidden_layers": num_layers})
    config = replace(config, has_draft_head=drafts)
    entries = listed_tensors(CONFIGS / name, config)
    num_bytes = load.Loader(config, torch.bfloat16, PLAIN).verify(SimpleNamespace(entries=entries))
    assert num_bytes == load.Loader(config, torch.bfloat16).weight_bytes()
    shapes = [(n, e.shape) for n, e in entries.items() if drafts or not n.startswith("mtp.")]
    in_fp32 = [shape for name, shape in shapes if "linear_attn" in name and len(shape) == 1]
    stored = 2 * sum(map(math.prod, [*(shape for _, shape in shapes), *in_fp32]))
    in_nvfp4 = config.vocab_size * (config.hidden_size * 9 // 16 + 4)  # The drafts' output head.
    assert num_bytes == stored + drafts * in_nvfp4


@pytest.mark.parametrize(
    ("name", "num_layers", "num_value_heads", "billions"),
    [
        ("Qwen3.6-35B-A3B", 40, 32, 34.7),
        ("Qwen3.5-122B-A10B", 48, 64, 122.1),
        ("Qwen3.5-397B-A17B", 60, 64, 396.3),
        ("Qwen3-Coder-Next", 48, 32, 79.7),
    ],
)
def test_a_model_has_its_published_shape_and_size(name, num_layers, num_value_heads, billions):
    config = load_config(CONFIGS / name)
    layers = frozenset(range(num_layers)) - set(range(3, num_layers, 4))
    assert config.deltanet == DeltaNetConfig(layers, 16, num_value_heads, 128)
    assert (config.head_dim, config.rotary_dim, config.renormalize) == (256, 64, True)
    assert config.has_draft_head == ("Coder" not in name)
    config = replace(config, has_draft_head=False)
    assert round(load.Loader(config, torch.bfloat16).weight_bytes() / 2e9, 1) == billions


@pytest.mark.parametrize(
    ("name", "mixer", "shared", "head"),
    [
        ("nvidia-Qwen3.6-35B-A3B-NVFP4", "fp8-channel", None, "nvfp4"),
        ("nvidia-Qwen3.5-122B-A10B-NVFP4", "bf16", "bf16", "bf16"),
    ],
)
def test_dummy_weights_follow_a_mixed_config(name, mixer, shared, head):
    config = load_config(CONFIGS / name, {"num_hidden_layers": 4})
    loader = load.Loader(config, torch.bfloat16, rank=Rank(7, 8))
    weights = loader.dummy_weights(torch.device("meta"))
    assert weights.head.format.name == head
    assert weights.layers[0].mixer.ba.format == PLAIN
    for layer in weights.layers:
        [inputs], experts = layer.mixer.inputs, layer.ffn.experts
        assert inputs.format.name == layer.mixer.output.format.name == mixer
        assert experts.gate_up.format.name == experts.down.format.name == "nvfp4"
        assert (experts.shared and experts.shared.down.format.name) == shared
        assert layer.ffn.router.weight.format == PLAIN
    (*dense, draft_head, fc), experts = weights.draft.matrices()
    assert {weight.format for weight in [*dense, fc, *experts]} == {PLAIN}
    assert (draft_head.format.name, draft_head.shape) == ("nvfp4", weights.head.shape)
    assert (draft_head is weights.head) == (head == "nvfp4")


def test_an_override_may_be_flat_or_under_text_config():
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_theta": 1e7} | YARN
    card = {"text_config": {"rope_parameters": rope | {"partial_rotary_factor": 0.25}}}
    config = load_config(QWEN, card)
    assert (config.max_positions, config.rotary_dim, config.yarn.factor) == (2**20, 64, 4)
    assert config == load_config(QWEN, {"rope_scaling": YARN})
    assert load_config(QWEN, {"rope_scaling": None}) == load_config(QWEN)
    for short in ({"num_hidden_layers": 5}, {"text_config": {"num_hidden_layers": 5}}):
        assert load_config(QWEN, short).deltanet.layers == {0, 1, 2, 4}
    assert load_config(QWEN, {"full_attention_interval": 2}).deltanet.layers == set(range(0, 40, 2))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"linear_value_head_dim": 64}, "linear_value_head_dim is 64.*key heads' 128"),
        ({"linear_key_head_dim": 96, "linear_value_head_dim": 96}, "linear_key_head_dim must"),
        ({"linear_num_value_heads": 24}, "multiple of linear_num_key_heads"),
        ({"linear_conv_kernel_dim": 3}, "linear_conv_kernel_dim is 3"),
        ({"shared_expert_intermediate_size": 0}, "shared_expert_intermediate_size is 0.*512"),
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ({"num_hidden_layers": 3}, "none of the 3 layers has full_attention"),
        ({"num_hidden_layers": 41}, "layer_types must list a type for each of the 41"),
        ({"layer_types": "full_attention"}, "layer_types must list"),
        ({"layer_types": ["sliding_attention"] * 40}, "layer_types has 'sliding_attention'"),
        ({"layer_types": ["indexed_attention"] * 40}, "layer_types has 'indexed_attention'"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor must"),
        ({"partial_rotary_factor": 0.1}, "partial_rotary_factor must"),
        ({"mlp_only_layers": [0]}, "dense layer"),
        ({"text_config": []}, "text_config must be an object"),
        ({"model_type": "qwen3_vl_moe"}, "architecture.*qwen3_vl_moe"),
        ({"model_type": ["qwen3_next"]}, "architecture"),
    ],
)
def test_what_the_kernels_do_not_compute_is_refused_by_name(overrides, message):
    with pytest.raises(StartupError, match=message):
        load_config(QWEN, overrides)


def test_ranks_must_divide_the_deltanet_key_heads():
    require_divisible(load_config(QWEN), 8)
    with pytest.raises(StartupError, match=r"16 DeltaNet key heads.*one of 1, 2, 4, 8, 16\."):
        require_divisible(load_config(CONFIGS / "Qwen3.5-397B-A17B"), 32)
