"""Random models of a shape, and whole steps of any model on made-up batches."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from warpdecode.check.deltanet import random_rule
from warpdecode.check.inputs import KV_SCALES, RandomInputs
from warpdecode.check.steps import PAGE_SIZE, Step
from warpdecode.check.streams import with_streams
from warpdecode.kernels.ops import Batch, Experts, Join, Kernels, Router, State
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.model.config import DeltaNetConfig, ModelConfig
from warpdecode.model.draft import DraftModel
from warpdecode.model.quantization import StoredQuantization
from warpdecode.model.rotary import rotary_table
from warpdecode.model.streams import StreamTransformer, model_class
from warpdecode.model.streams_config import StreamsConfig
from warpdecode.model.transformer import (
    Attention,
    DeltaNet,
    DraftHead,
    Layer,
    MoE,
    Transformer,
    Weights,
)
from warpdecode.weights.formats import PLAIN, Format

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
    streams=StreamsConfig(256, 4, 128, 512, 1, 8, 2048, 999, 0),
)  # fmt: skip


def _shard(name: str, num_ranks: int) -> tuple[str, ModelConfig]:
    sizes = ("vocab_size", "num_heads", "num_kv_heads", "expert_width")
    own: dict[str, Any] = {size: getattr(SHAPES[name], size) // num_ranks for size in sizes}
    return f"{name}/{num_ranks}", replace(SHAPES[name], **own)


# One rank's part of the models that need several GPUs, whose kernels are other variants.
SHARDS = dict([_shard("Qwen3-235B-A22B", 4), _shard("Qwen3-Coder-480B-A35B", 8)])


def random_model(
    config: ModelConfig, format: Format, kernels: Kernels, device: torch.device
) -> Transformer:
    """Layers of a kind share their weights. If those are packed, the cache is FP8."""
    inputs = RandomInputs(config, device, fp8_cache=format is not PLAIN)
    H, I, E = config.hidden_size, config.expert_width, config.num_experts + inputs.is_hybrid
    norm, random = inputs.random_norm(H), inputs.random_weight
    qkv = random(format, inputs.qkv_size, H)
    output = random(format, H, config.num_heads * config.head_dim)
    router = Router(random(PLAIN, E, H), config.top_k, config.renormalize, inputs.is_hybrid)
    is_shard = config in SHARDS.values()  # Then blocks are cut, and the head is as published.
    cut = replace(format, block_columns=math.gcd(format.block_columns, I)) if is_shard else format
    gate_up, down = random(format, I, H, 2 * E), random(cut, H, I, E)
    ffn = MoE(norm, router, Experts(gate_up, down))
    layers = [Layer(Attention(norm, [qkv], output, inputs.qk_norms, KV_SCALES), ffn)]
    layers *= config.num_layers
    if config.deltanet:
        num_keys, num_heads, D = (rule := random_rule(inputs)).sizes
        qkvz = random(format, 2 * (num_keys + num_heads) * D, H)
        ba = random(PLAIN, 2 * num_heads, H)
        mixer = DeltaNet(norm, [qkvz], random(format, H, num_heads * D), ba, rule)
        if format is not PLAIN:  # These layers keep their shared expert in BF16.
            routed = gate_up.rows(0, (E - 1) * 2 * I), down.rows(0, (E - 1) * H)
            shared = Experts(random(PLAIN, 2 * I, H), random(PLAIN, H, I))
            ffn = replace(ffn, experts=Experts(*routed, shared))
        for index in config.deltanet.layers:
            layers[index] = Layer(mixer, ffn)
    embedding = inputs.random(config.vocab_size, H)
    head = random(PLAIN if is_shard else format, config.vocab_size, H)
    weights = Weights(embedding, layers, norm, head)
    if config.has_draft_head:
        join = Join(inputs.random_norm(H), inputs.random_norm(H), random(PLAIN, H, 2 * H))
        weights = replace(weights, draft=DraftHead(join, layers[0], inputs.random_norm(H), head))
    weights = with_streams(weights, inputs) if config.streams else weights
    rotary = rotary_table(config, config.max_positions, device)
    return model_class(config)(config, weights, rotary, kernels, inputs.fp8_cache)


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


def shortened(model: Transformer) -> Transformer:
    """Keep the layers whose kernels differ, by how their matrices and the next one's are stored."""
    weights = model.weights
    matrices = (replace(weights, layers=[layer]).matrices() for layer in weights.layers)
    forms = [tuple((w.shape, w.format) for w in dense + experts) for dense, experts in matrices]
    starts = {tuple(forms[i : i + 2]): i for i in range(len(forms))}.values()
    layers = [layer for i, layer in enumerate(weights.layers) if i in starts or i - 1 in starts]
    return replace(model, weights=replace(weights, layers=layers))
