"""The process that measures vLLM, in one format. It is written for vLLM 0.26.0."""

import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from vllm import LLM, SamplingParams

from benchmarks.table.method import Method, Reply
from benchmarks.table.peer_setup import fp8_settings, spread_routing
from benchmarks.table.results import MEMORY_FRACTION, Job
from benchmarks.table.rows import START_LIMITS_S, Row

_REPLY_ROOM = 1024  # Of context, past the longest prompt.
# The table's batches, and the largest step for which vLLM has a graph by default.
_GRAPH_SIZES = {1, 2, 4, 8, 16, 32, 64, 512}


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
    drafts = {"method": "mtp", "num_speculative_tokens": job.num_drafts}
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
        speculative_config=drafts if job.num_drafts else None,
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
