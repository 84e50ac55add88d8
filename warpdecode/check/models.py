"""Random models of a shape, and whole steps of any model on made-up batches."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from warpdecode.check.inputs import KV_SCALES, RandomInputs
from warpdecode.check.steps import PAGE_SIZE, Step
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import Batch, KvScales, State
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.model.config import DeltaNetConfig, ModelConfig
from warpdecode.model.draft import DraftModel
from warpdecode.model.load import Loader
from warpdecode.model.names import assemble
from warpdecode.model.parallel import LoneRank
from warpdecode.model.quantization import StoredQuantization
from warpdecode.model.rotary import rotary_table
from warpdecode.model.source import Build, Part, Source
from warpdecode.model.streams import StreamTransformer, model_class
from warpdecode.model.streams_config import StreamsConfig
from warpdecode.model.transformer import Transformer, matrices_in
from warpdecode.weights.formats import PLAIN, Format, Weight
from warpdecode.weights.layouts import Shape

NUM_TIMED_LAYERS = 4  # Enough that a layer's weights have left L2 before its next turn.
# The scales are not one, so that a kernel that drops one shows.
_config = partial(
    ModelConfig, renormalize=True, qk_norm=True, tied_head=False, norm_eps=0.25,
    max_positions=2**15, rope_theta=1e4, yarn=None, embedding_scale=1.0, attention_scale=0.1,
    residual_scale=0.7, logit_scale=0.3, quantization=StoredQuantization(),
)  # fmt: skip
_DELTANET = DeltaNetConfig(frozenset({1, 3}), num_key_heads=16, num_value_heads=32, head_dim=128)
# Family, V, H, layers, heads, KV heads, D, the part of D that turns, DeltaNet, E, K and I.
SHAPES = {
    "granite-3.1-1b-a400m": _config(
        "granitemoe", 49155, 1024, 3, 16, 8, 64, 64, None, 32, 8, 512, qk_norm=False
    ),
    "Qwen3-30B-A3B": _config("qwen3_moe", 151936, 2048, 3, 32, 4, 128, 128, None, 128, 8, 768),
    "Qwen3-235B-A22B": _config("qwen3_moe", 151936, 4096, 3, 64, 4, 128, 128, None, 128, 8, 1536),
    "Qwen3-Coder-480B-A35B": _config(
        "qwen3_moe", 151936, 6144, 3, 96, 8, 128, 128, None, 160, 8, 2560
    ),
    "Qwen3.6-35B-A3B": _config(
        "qwen3_5_moe", 248320, 2048, 5, 16, 2, 256, 64, _DELTANET, 256, 8, 512, has_draft_head=True
    ),
}
SHAPES["Qwen4-35B-A3B"] = replace(  # With a small n-gram table.
    SHAPES["Qwen3.6-35B-A3B"], family="qwen4_moe", deltanet=replace(_DELTANET, sigmoid_gate=True),
    residual_scale=1.0, logit_scale=1.0,
    streams=StreamsConfig(256, 4, 128, 512, 1, 8, 2048, 999, 1, 0),
)  # fmt: skip


def _shard(name: str, num_ranks: int) -> tuple[str, ModelConfig]:
    sizes = ("vocab_size", "num_heads", "num_kv_heads", "expert_width")
    own: dict[str, Any] = {size: getattr(SHAPES[name], size) // num_ranks for size in sizes}
    return f"{name}/{num_ranks}", replace(SHAPES[name], **own)


# One rank's part of the models that need several GPUs, whose kernels are other variants.
SHARDS = dict([_shard("Qwen3-235B-A22B", 4), _shard("Qwen3-Coder-480B-A35B", 8)])


class _Drawn(Source):
    """Matrices of one shape and format are one, so layers of a kind share theirs."""

    def __init__(self, inputs: RandomInputs, format: Format) -> None:
        super().__init__(Build(inputs.config, torch.bfloat16), inputs.device)
        self._inputs, self._format, self._weight = inputs, format, cache(inputs.random_weight)

    def _fill_plain(self, tensor: Tensor, name: str, shape: Shape, rows: Sequence[int]) -> None:
        is_gain = "norm" in name and (not self._inputs.is_hybrid or "linear_attn" in name)
        std = 1.0 if "embed_tokens" in name else 0.3
        mean = -4 if name.endswith("A_log") else is_gain  # Or a wrong state would soon fade.
        tensor.normal_(0, std).add_(mean)

    def format_of(self, part: Part, precise: bool = False) -> Format:
        """Odd layers keep their shared expert in BF16."""
        return PLAIN if re.search(r"[13579]\.mlp\.shared", part.name) else self._format

    def matrix(self, parts: list[Part], matrix_rows: int, precise: bool = False) -> Weight:
        format, width = self.format_of(parts[0]), parts[0].shape[-1]
        is_shard = self._inputs.config in SHARDS.values()
        is_packed_head = parts[0].name == "lm_head.weight" and not is_shard  # Else as published.
        if precise and not is_packed_head:
            format = PLAIN
        if is_shard:
            format = replace(format, block_columns=math.gcd(format.block_columns, width))
        num_rows = sum(part.num_rows for part in parts)
        weight = self._weight(format.splitting_at([matrix_rows]), num_rows, width)
        is_mix = "input_mix" in parts[0].name  # With less, every stream's share is about a half.
        return Weight(3 * weight.data) if is_mix else weight

    def kv_scales(self, attention: str) -> KvScales:
        return KV_SCALES

    def for_drafts(self, head: Weight) -> Weight:
        return head


def random_model(
    config: ModelConfig, format: Format, kernels: Kernels, device: torch.device
) -> Transformer:
    """If its weights are packed, the cache is FP8."""
    inputs = RandomInputs(config, device, fp8_cache=format is not PLAIN)
    weights = assemble(_Drawn(inputs, format))
    rotary = rotary_table(config, config.max_positions, device)
    return model_class(config)(config, weights, rotary, kernels, inputs.fp8_cache)


def random_layers(
    config: ModelConfig, format: Format, kernels: Kernels, device: torch.device, num_ranks: int = 1
) -> Transformer:
    """A few layers of a rank's shard, on which kernels are timed in their real order."""
    config, rank = replace(config, num_layers=NUM_TIMED_LAYERS), LoneRank(0, num_ranks)
    if config.deltanet:  # Three to one, as in the whole model.
        config = replace(config, deltanet=replace(config.deltanet, layers=frozenset(range(3))))
    if config.streams:
        config = replace(config, streams=replace(config.streams, ngram_layer=None))
    weights = Loader(config, torch.bfloat16, format, rank).dummy_weights(device)
    for layer in weights.layers:  # With equal gains, comparing with the twin would miss a mix-up.
        layer.mixer.norm.gain.add_(torch.randn_like(layer.mixer.norm.gain), alpha=0.3)
    rotary = rotary_table(config, 2**16, device)
    return model_class(config)(config, weights, rotary, kernels, rank=rank)


def forward_inputs(model: Transformer, step: Step) -> tuple[Tensor, Batch, Tensor]:
    """Return random tokens, their batch and a random cache, with spare states for snapshots."""
    device, num_states = model.rotary.device, len(step.runs) + len(step.prefill)
    batch, width = step.batch(device, torch.arange), model.num_state_pages(PAGE_SIZE)
    first = int(batch.page_table.max()) + 1
    states = torch.arange(first, first + num_states * width, dtype=torch.int32, device=device)
    cache = model.new_cache((first + len(states)) * PAGE_SIZE)
    for layer in cache:
        layer.copy_(torch.randn_like(layer, dtype=torch.bfloat16))
        if isinstance(model, StreamTransformer):
            model.notes_of(layer).planes.normal_()
    if deltanet := model.config.deltanet:  # Read as FP32, random FP8 entries would overflow a scan.
        State.within(cache, PAGE_SIZE, deltanet.head_dim, 0).pool[:, first:].normal_(0, 0.2)
    ids = torch.randint(model.config.vocab_size, (step.num_rows,), device=device)
    return ids, replace(batch, state_table=states.view(num_states, width)), cache


def dry_run(model: Transformer, steps: Iterable[Step], head_steps: Iterable[Step]) -> None:
    """Launch each variant of these steps on junk, for a model whose kernels only compile."""
    device, cache = model.rotary.device, model.new_cache(PAGE_SIZE)
    table = torch.zeros(1, model.num_state_pages(PAGE_SIZE), dtype=torch.int32, device=device)
    short, draft = shortened(model), DraftModel(model) if model.weights.draft else None
    for step in steps:
        batch = replace(step.blank_batch(device), state_table=table)
        updates: list[Callable[[Batch], Tensor]] = []
        x = short.forward(batch.slots, batch, cache, updates if batch.has_drafts else None)
        for update in updates:
            update(replace(batch, accepted=batch.slots))
        if draft:
            draft.remember(x, batch.slots, batch, cache)
        if draft and step.decode:
            draft.logits(draft.forward(x, batch.slots, batch, cache, depth=0))
    sampler = SamplerState.empty(1, model.config.vocab_size, device)
    for step in head_steps:
        rows = step.blank_batch(device).slots
        logits = model.logits(torch.zeros(len(rows), model.width, device=device))
        model.kernels.sample(logits, SampleRows(rows, rows, rows, rows), sampler)


def form_of(*parts: object) -> tuple[object, ...]:
    """Parts of a model that have the same form launch the same variants."""
    return tuple((weight.shape, weight.format) for weight in matrices_in([*parts]))


def shortened(model: Transformer) -> Transformer:
    """Keep the layers whose kernels differ, by how their matrices and the next one's are stored."""
    weights = model.weights
    forms = [form_of(layer) for layer in weights.layers]
    starts = {tuple(forms[i : i + 2]): i for i in range(len(forms))}.values()
    layers = [layer for i, layer in enumerate(weights.layers) if i in starts or i - 1 in starts]
    return replace(model, weights=replace(weights, layers=layers))
