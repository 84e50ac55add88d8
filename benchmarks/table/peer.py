"""The process that measures vLLM, in one format. It is written for vLLM 0.26.0."""

import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams

from benchmarks.table.method import Method, Reply
from benchmarks.table.results import MEMORY_FRACTION, Job
from benchmarks.table.rows import START_LIMITS_S, Row

_REPLY_ROOM = 1024  # Of context, past the longest prompt.
# The table's batches, and the largest step for which vLLM has a graph by default.
_GRAPH_SIZES = {1, 2, 4, 8, 16, 32, 64, 512}
_FP8_SCALE = 2.0**-14


def fp8_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those of Qwen's own FP8 checkpoints. Routers and gates stay in BF16, as ours do."""
    kept = ("mlp.gate", "mlp.shared_expert_gate", "linear_attn.in_proj_a", "linear_attn.in_proj_b")
    prefix = "model.language_model" if "text_config" in config else "model"
    layers = range(config.get("text_config", config)["num_hidden_layers"])
    unquantized = [f"{prefix}.layers.{index}.{name}" for index in layers for name in kept]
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


def generate(llm: LLM, prompts: list[list[int]], length: int) -> list[Reply]:
    sampling = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, detokenize=False)
    inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = llm.generate(inputs, sampling, use_tqdm=False)
    return [Reply(list(each.outputs[0].token_ids), each.num_cached_tokens) for each in outputs]


def run(job: Job, folder: Path) -> bool:
    config = json.loads(Path(job.model, "config.json").read_text())
    if job.format == "fp8":
        config["quantization_config"] = fp8_settings(config)
    (folder / "config.json").write_text(json.dumps(config))
    rows = [Row.parse(name) for name in job.rows if name not in START_LIMITS_S]
    batches, text = {row.batch for row in rows}, config.get("text_config", config)
    context = max((row.num_cached + row.num_new for row in rows), default=0) + _REPLY_ROOM
    is_hybrid = "linear_num_value_heads" in text
    hybrid = {"language_model_only": True, "gdn_prefill_backend": "triton"} if is_hybrid else {}
    llm = LLM(
        str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=min(context, text["max_position_embeddings"]),
        max_num_seqs=max({64, *batches}),
        max_num_batched_tokens=8192,
        gpu_memory_utilization=MEMORY_FRACTION,
        enable_prefix_caching=True,
        compilation_config={"cudagraph_capture_sizes": sorted(_GRAPH_SIZES | batches)},
        **hybrid,
    )
    ready_s = time.time() - job.launch_time_s
    card = torch.cuda.get_device_name() if job.device == "cuda" else "CPU"
    if "start-cold" in job.rows:
        job.save("start-cold", card, {"ms": ready_s * 1e3})
    llm.apply_model(partial(spread_routing, hidden_size=text["hidden_size"], is_hybrid=is_hybrid))
    method = Method(partial(generate, llm), text["vocab_size"], is_hybrid)
    for row, figures in method.measure(rows):
        job.save(row.name, card, figures)
    return not method.has_failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        is_whole = run(Job(**json.loads(sys.argv[1])), Path(name))
    os._exit(0 if is_whole else 1)  # vLLM has no call that shuts it down.
