"""Rewrites an unquantised checkpoint as Qwen publishes FP8 ones, which declare activations."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from warpdecode.model.transformer import Transformer
from warpdecode.weights.checkpoint import Checkpoint
from warpdecode.weights.formats import FORMATS, Weight
from warpdecode.weights.quantize import quantize_into

SETTINGS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def write_fp8(source: Path, folder: Path) -> Path:
    checkpoint, tensors = Checkpoint(source), {}
    for name, tensor in checkpoint.tensors(checkpoint.entries):
        tensors[name] = tensor
        if re.search(r"(_proj|_linear|_qkvz?|_z)\.weight$", name):
            rows = tensor.flatten(0, -2)
            weight = Weight.empty(FORMATS["fp8"], *rows.shape, rows.dtype, torch.device("cpu"))
            quantize_into(weight, rows, tensor.shape[-2])
            tensors[name] = weight.data.view(tensor.shape)
            tensors[f"{name}_scale_inv"] = weight.scales.unflatten(0, (*tensor.shape[:-2], -1))
    shutil.copytree(
        source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True
    )
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": SETTINGS}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def quantizing(model: Transformer) -> Transformer:
    """The model with every declared format chosen. Start-up chooses none on a CPU."""
    return replace(model, quantized=model.config.quantization.quantized_inputs)
