"""What vLLM needs in every benchmark: its environment, and random weights like ours."""

from typing import Any

import torch

ENVIRONMENT = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # It serves only top-k and top-p, which no row uses.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}
_FP8_SCALE = 2.0**-14


def fp8_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those of Qwen's own FP8 checkpoints. Routers and gates stay in BF16, as ours do."""
    kept = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b")
    prefix = "model.language_model" if "text_config" in config else "model"
    layers = range(config.get("text_config", config)["num_hidden_layers"])
    unquantized = [f"{prefix}.layers.{index}.{name}" for index in layers for name in kept]
    unquantized += ["mtp.fc", *(f"mtp.layers.0.{name}" for name in kept[:2])]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", *unquantized],
    }


def spread_routing(model: torch.nn.Module, hidden_size: int, is_hybrid: bool) -> None:
    """Give weights the scales of our dummy ones. vLLM's send all tokens to the same experts."""
    unit = hidden_size**-0.5
    for name, parameter in model.named_parameters():
        tensor = parameter.data
        if "norm" in name:
            tensor.fill_(not is_hybrid or "linear_attn" in name)  # The others store gain - 1.
        elif name.endswith("A_log"):
            tensor.uniform_(-6, -1)
        elif name.endswith("conv1d.weight") or "embed" in name:
            tensor.normal_()
        elif tensor.dtype == torch.bfloat16:
            tensor.normal_(0, unit if name.endswith(("gate.weight", "head.weight")) else unit / 5)
        elif tensor.dtype == torch.float8_e4m3fn:
            wide = torch.empty(tensor.shape, dtype=torch.bfloat16, device=tensor.device)
            tensor.copy_(wide.normal_(0, unit / 5 / _FP8_SCALE).clamp_(-448, 448))
        elif tensor.dtype == torch.float32 and "scale" in name:
            tensor.fill_(_FP8_SCALE)
