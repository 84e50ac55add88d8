"""`warpdecode check --tensor-parallel-size N`: runs a small random model on N ranks and on one."""

import asyncio
import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from warpdecode.engine.process.client import EngineProcess
from warpdecode.model.config import load_config
from warpdecode.model.names import assemble
from warpdecode.model.source import META, Build, Source
from warpdecode.options import Device, EngineOptions
from warpdecode.protocol import Request, Sampling, StartupError, TokenDelta

# On the median difference of a request's log-probabilities, since in BF16 a near-tie may flip an
# expert. Logits of this model spread by 1 and BF16 moves them by 0.005. A lost shard moves them
# by tenths.
_LIMITS = {"float32": 1e-4, "bfloat16": 0.05}
_VOCAB_SIZE = 1031  # A prime, so that no size divides it.
_NUM_REQUESTS, _NUM_TOKENS = 4, 24


def check_ranks(size: int, device: Device) -> bool:
    """Return whether the ranks gave one rank's log-probabilities, in prefill and in decode."""
    with tempfile.TemporaryDirectory() as folder:
        _write_model(Path(folder), size)
        options = EngineOptions(
            Path(folder), device=device, max_num_seqs=_NUM_REQUESTS, max_num_batched_tokens=64
        )
        path, actual = asyncio.run(_serve(replace(options, tensor_parallel_size=size)))
        _, expected = asyncio.run(_serve(options))
    limit = _LIMITS["float32" if "float32" in path else "bfloat16"]
    errors = (actual - expected).abs().median(-1).values.amax(0).tolist()
    print(f"{path}. Log-probabilities against one rank's, limit {limit}:")
    for phase, error in zip(("prefill", "decode"), errors, strict=True):
        print(f"{phase:<8} {'ok' if error <= limit else 'FAILED'}  {error:.1e}")
    return all(error <= limit for error in errors)


def _write_model(folder: Path, size: int) -> None:
    """Two layers, in which pairs of ranks share a KV head if `size` is even."""
    config = {
        "model_type": "qwen3_moe",
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2 * size,
        "num_key_value_heads": size // math.gcd(size, 2),
        "head_dim": 64,
        "num_experts": 8,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 96 * size,
        "norm_topk_prob": True,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "max_position_embeddings": 128,
    }
    (folder / "config.json").write_text(json.dumps(config))
    assemble(source := Source(Build(load_config(folder), torch.bfloat16), META))
    torch.manual_seed(0)
    tensors = {
        name: (torch.randn(shape) * shape[-1] ** -0.5 if shape[1:] else torch.ones(shape))
        for name, shape in source.shapes.items()
    }
    save_file({name: t.bfloat16() for name, t in tensors.items()}, folder / "model.safetensors")


async def _serve(options: EngineOptions) -> tuple[str, Tensor]:
    """Return what ran, and [requests, 2, tokens] log-probabilities: the prompt's, the reply's."""
    with EngineProcess(options) as engine:
        logprobs = await asyncio.gather(*(_ask(engine, index) for index in range(_NUM_REQUESTS)))
        assert engine.info is not None
        return f"{engine.info.device}, {engine.info.kernel_path}", torch.tensor(logprobs)


async def _ask(engine: EngineProcess, index: int) -> list[list[float]]:
    """A bias fixes the reply, so that both runs see the same tokens. Log-probabilities are raw."""
    tokens = [(index + 1) * 389 * i % _VOCAB_SIZE for i in range(1, _NUM_TOKENS + 2)]
    sampling = Sampling(temperature=0, logit_bias={tokens[0]: 100})
    deltas: asyncio.Queue[TokenDelta] = asyncio.Queue()
    request = Request(str(index), tokens, _NUM_TOKENS, sampling, num_logprobs=0, score_prompt=True)
    engine.submit(request, deltas.put_nowait)
    prompt: list[float] = []
    reply: list[float] = []
    while len(reply) < _NUM_TOKENS:
        delta = await deltas.get()
        if delta.error:
            raise StartupError(delta.error)
        prompt += [entry.chosen for entry in delta.prompt_logprobs or ()]
        reply += [entry.chosen for entry in delta.logprobs or ()]
    return [prompt, reply]
