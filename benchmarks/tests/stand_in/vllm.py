"""As much of vLLM's offline API as the benchmark uses, over our own engine on the CPU."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.table import ours
from support.driving import cpu_engine

SamplingParams = SimpleNamespace


class LLM:
    def __init__(self, model, *, load_format, enable_prefix_caching, max_num_seqs, **_):
        self._engine = cpu_engine(
            Path(model),
            load_format=load_format,
            enable_prefix_caching=enable_prefix_caching,
            max_num_seqs=max_num_seqs,
            max_draft_tokens=0,
        )
        self._hidden_size = json.loads(Path(model, "config.json").read_text())["hidden_size"]

    def apply_model(self, function):
        """Each kind of parameter must come out at the scale of our dummy weights."""
        kinds = {
            "input_layernorm.weight": (torch.bfloat16, 1),
            "embed_tokens.weight": (torch.bfloat16, 1),
            "mlp.gate.weight": (torch.bfloat16, self._hidden_size**-0.5),
            "qkv_proj.weight": (torch.bfloat16, self._hidden_size**-0.5 / 5),
        }
        tensors = {name: torch.zeros(64, 64, dtype=dtype) for name, (dtype, _) in kinds.items()}
        packed, scale = torch.zeros(64, 64, dtype=torch.float8_e4m3fn), torch.zeros(1)
        named = [*tensors.items(), ("w2_weight", packed), ("w2_weight_scale_inv", scale)]
        function(SimpleNamespace(named_parameters=lambda: named))
        for name, (_, wanted) in kinds.items():
            assert 0.9 < tensors[name].float().square().mean().sqrt() / wanted < 1.1, name
        assert (packed.float() * scale).std() > 0

    def generate(self, inputs, sampling, *, use_tqdm):
        assert sampling.temperature == 0 and sampling.ignore_eos
        prompts = [each["prompt_token_ids"] for each in inputs]
        return [
            SimpleNamespace(
                outputs=[SimpleNamespace(token_ids=reply.tokens)],
                num_cached_tokens=reply.num_cached,
            )
            for reply in ours.generate(self._engine, prompts, sampling.max_tokens)
        ]
