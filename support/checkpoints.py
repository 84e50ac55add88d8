"""Tiny random checkpoints, written by Transformers. No value in their maths is a default."""

import json
import math
from copy import deepcopy
from functools import partial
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
_QWEN4 = {
    "hc_lowrank": 48,
    "indexer_n_heads": 8,  # With fewer, groups often tie at zero, where Transformers takes any.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 48,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 101,
    "split_ngram_parts": 12,
    "output_gate_type": "sigmoid",
}
HYBRIDS, QWEN4 = ("qwen3_5_moe", "qwen3_next"), ("qwen4_moe", "qwen4_exp")
_FAMILIES = {
    **dict.fromkeys(QWEN4, _HYBRID | _QWEN4),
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
_LOUDER = 16  # How far the embedding outweighs a layer, where the draft head is to be right.
_EXPERTS, _PROJECTIONS = "mtp.layers.0.mlp.experts", ("gate_proj", "up_proj", "down_proj")
_MTP_NAMES = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.fc_embedding.": "e_proj.",
    "mtp.fc_hidden.": "h_proj.",
    "mtp.hyper_connection_mixer.": "hyper_connection_mixer.",
    "mtp.layers.0.": "mtp_block.",
    "mtp.norm.": "post_norm.",
}
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}assistant: "


def write_tiny(folder, family, save=None, draft_head=None, **changes):
    """A hybrid may have a `draft_head`: "random", or "right" for one whose drafts mostly pass."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model_type = f"{family}_text" if family in ("qwen3_5_moe", *QWEN4) else family
    config = AutoConfig.for_model(model_type, **deepcopy(_COMMON | _FAMILIES[family] | changes))
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if family in HYBRIDS + QWEN4:
            fill_hybrid(name, parameter.data)
        elif "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
        else:
            parameter.data.normal_(0, 1.5 * parameter.shape[-1] ** -0.5)
    if family in QWEN4:  # The last mix gives a third of what a norm would.
        model.lm_head.weight.data *= 3
    head = _draw_draft_head(model, draft_head) if draft_head else {}
    model.bfloat16().save_pretrained(folder, **save or {})
    if head:
        _add_draft_head(folder, head)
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
        values.normal_(0, 1 if "embed" in name and "mtp" not in name else values.shape[-1] ** -0.5)
    if name == "lm_head.weight":
        values *= 1.5


def _draw_draft_head(model, kind):
    """Return its tensors, under their published names. The right one also changes the model."""
    assert kind in ("random", "right")
    H, layers = model.config.hidden_size, model.model.layers
    layer = next(layer for layer in layers if hasattr(layer, "self_attn"))
    head = {f"mtp.layers.0.{name}": torch.empty_like(t) for name, t in layer.state_dict().items()}
    last, fcs, num_streams = "norm", {"fc": 2 * H}, 1
    if not hasattr(model.model, last):
        last, fcs, num_streams = "hyper_connection_mixer", {"fc_embedding": H, "fc_hidden": H}, 4
    final = getattr(model.model, last).state_dict(prefix=f"mtp.{last}.")
    head["mtp.pre_fc_norm_embedding.weight"] = torch.empty(H)
    head["mtp.pre_fc_norm_hidden.weight"] = torch.empty(num_streams * H)
    head |= {name: torch.empty_like(values) for name, values in final.items()}
    head |= {f"mtp.{name}.weight": torch.empty(H, width) for name, width in fcs.items()}
    for name, values in head.items():
        fill_hybrid(name, values)
    if kind == "right":
        # The embedding outweighs what all layers add, and the head passes the embedding through.
        model.model.embed_tokens.weight.data *= _LOUDER
        head[f"mtp.{next(iter(fcs))}.weight"][:, :H] = _LOUDER * torch.eye(H)
        head["mtp.pre_fc_norm_embedding.weight"].zero_()
        head |= final
    return {name: values.bfloat16() for name, values in head.items()}


def _add_draft_head(folder, head):
    """Its experts are stored as the model's are: fused, or a tensor for each."""
    if not any("gate_up_proj" in name for name in load_file(folder / "model.safetensors")):
        gate_ups, downs = (head.pop(f"{_EXPERTS}.{name}_proj") for name in ("gate_up", "down"))
        for index, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
            for name, values in zip(_PROJECTIONS, (*gate_up.chunk(2), down), strict=True):
                head[f"{_EXPERTS}.{index}.{name}.weight"] = values
    change_tensors(folder, head)
    edit_config(folder, mtp_num_hidden_layers=1)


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


class DraftOracle:
    """Transformers' `MtpModel` in FP32, for a tiny checkpoint with a draft head."""

    def __init__(self, folder):
        from transformers.modeling_layers import MtpModel

        self.target = oracle(folder)
        self.target.config.num_mtp_layers = 1
        self.target.config.mtp_layer_types = [self.target.config.layer_types[-1]]
        stored = load_file(folder / "model.safetensors")
        if f"{_EXPERTS}.down_proj" not in stored:
            gate, up, down = (
                torch.stack([stored.pop(f"{_EXPERTS}.{e}.{name}.weight") for e in experts])
                for name in _PROJECTIONS
                for experts in [range(self.target.config.num_experts)]
            )
            stored[f"{_EXPERTS}.gate_up_proj"] = torch.cat([gate, up], dim=1)
            stored[f"{_EXPERTS}.down_proj"] = down
        self.head = MtpModel(self.target, 1).float().requires_grad_(False).eval()
        self.head.layers[0].load_state_dict({
            name.replace(ours, theirs): values
            for name, values in stored.items()
            for ours, theirs in _MTP_NAMES.items()
            if name.startswith(ours)
        })  # fmt: skip
        self.head.layers[0].hnorm.group_size = None  # vLLM and SGLang norm Qwen4's streams as one.

    def logits(self, tokens, depth, drafts=None):
        """Return [depth, V]: the logits of each draft that follows `tokens`.

        The target has run on all but the last token. Each draft is the greedy choice of the depth
        before, unless `drafts` gives them.
        """
        ids, rows = torch.tensor([tokens]), []
        hidden = self._passed_on(self.target.model, self.target.model, ids[:, :-1])[0]
        for index in range(depth):
            inputs = 0, hidden, torch.arange(1, ids.shape[1])[None], None
            run = partial(self.head.forward_layer, input_ids=ids[:, 1:])
            y, final = (t[:, -1:] for t in self._passed_on(self.head.layers[0], run, *inputs))
            rows.append(self.target.lm_head(final)[0, 0])
            token = drafts[index] if index < len(drafts or ()) else int(rows[-1].argmax())
            ids, hidden = torch.cat([ids, torch.tensor([[token]])], 1), torch.cat([hidden, y], 1)
        return torch.stack(rows)

    @staticmethod
    def _passed_on(module, run, *inputs):
        """What the next draft reads, and the output head's input. Only Qwen4 has a mix between."""
        before, mixer = [], getattr(module, "hyper_connection_mixer", torch.nn.Identity())
        with mixer.register_forward_pre_hook(lambda _, args: before.extend(args)):
            final = run(*inputs)
        final = getattr(final, "last_hidden_state", final)
        return (*before, final)[0], final


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in drop} | changes
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, changes):
    """Replace or add tensors, and remove those given as None."""
    tensors = load_file(folder / "model.safetensors", backend="pread") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")
