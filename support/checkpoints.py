"""Tiny random checkpoints, written by Transformers. No value in their maths is a default."""

import json
import math
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONFIGS = Path(__file__).parents[1] / "tests" / "data" / "configs"
END_TOKEN = 256
_COMMON = {
    "vocab_size": 263,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 3000.0},
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}
_HYBRID = {
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "head_dim": 16,
    "rope_parameters": _COMMON["rope_parameters"] | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "num_experts": 10,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
HYBRIDS = ("qwen3_5_moe", "qwen3_next")
_FAMILIES = {
    **dict.fromkeys(HYBRIDS, _HYBRID),
    "qwen3_moe": {
        "num_attention_heads": 6,
        "head_dim": 16,
        "num_experts": 10,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        "num_attention_heads": 4,
        "num_local_experts": 6,
        "intermediate_size": 40,
        "tie_word_embeddings": True,
        "embedding_multiplier": 1.5,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.7,
        "logits_scaling": 0.6,
    },
}
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "


def write_tiny(folder, family, save=None, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model_type = "qwen3_5_moe_text" if family == "qwen3_5_moe" else family
    config = AutoConfig.for_model(model_type, **deepcopy(_COMMON | _FAMILIES[family] | changes))
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if family in HYBRIDS:
            fill_hybrid(name, parameter.data)
        elif "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        else:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder, **save or {})
    write_byte_tokenizer(folder)
    return folder


def fill_hybrid(name, values):
    """Transformers' own initial values forget so fast that a wrong state would go unnoticed."""
    if name.endswith("A_log"):
        values.copy_(torch.linspace(math.log(0.002), math.log(0.3), len(values)))
    elif name.endswith("dt_bias"):
        values.uniform_(-1, 1)
    elif "norm" in name:  # All but DeltaNet's own store their gain less one.
        values.normal_(1 if "linear_attn" in name else 0, 0.2)
    else:
        values.normal_(0, 1 if "embed_tokens" in name else values.shape[-1] ** -0.5)
    if name == "lm_head.weight":
        values *= 1.5


def write_byte_tokenizer(folder):
    """One token for each byte, then the end token. The models' last few ids have no text."""
    vocabulary = {char: i for i, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<|end|>", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def oracle(folder, dtype=torch.float32):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in drop} | changes
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, changes):
    """Replace or add tensors, and remove those given as None."""
    tensors = load_file(folder / "model.safetensors", backend="pread") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
