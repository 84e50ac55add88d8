"""Random inputs for the kernels. Gains, scales and pages all differ, so that a mix-up shows."""

import math
from copy import deepcopy

import torch
from torch import Tensor

from warpdecode.check.steps import PAGE_SIZE, Step
from warpdecode.kernels import Kernels
from warpdecode.kernels.ops import Batch, Cache, KvScales, Norm, Rope, Routing
from warpdecode.kernels.reference import rotated_heads
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState, Settings
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import ALONE, Rank
from warpdecode.weights.formats import E4M3, Format, Weight
from warpdecode.weights.quantize import fill_random

KV_SCALES = KvScales(key=0.07, value=0.05)
# One for each way through the sampling kernels.
_SETTINGS = (
    Settings(),
    Settings(0.9, 20, 0.8, math.log(0.05), 1.3, 0.2, 0.4),
    Settings(1.2, math.inf, frequency_penalty=0.5),
)


def _avoid_ties(qkv: Tensor, rope: Rope, cache: Cache, batch: Batch) -> None:
    """Zero the few queries and keys that FP32's last bits could round either way.

    Both ways are right, yet in a long context they can move a row by more than the tolerance.
    """
    q, k, _ = rotated_heads(qkv, rope, cache, batch)

    def has_tie(heads: Tensor, dtype: torch.dtype) -> Tensor:
        low, high = ((heads * factor).to(dtype).float() for factor in (1 - 1e-6, 1 + 1e-6))
        return (low != high).any(-1)

    queries = has_tie(q, qkv.dtype).repeat_interleave(1 + rope.gated, dim=1)
    tied = torch.cat([queries, has_tie(k / cache.scales.key, cache.entries.dtype)], 1)
    qkv.unflatten(1, (-1, q.shape[2]))[:, : tied.shape[1]][tied] = 0


class RandomInputs:
    """The inputs have the sizes of one rank's shard."""

    def __init__(
        self, config: ModelConfig, device: torch.device, fp8_cache: bool, rank: Rank = ALONE
    ) -> None:
        self.config, self.device, self.fp8_cache, self.rank = config, device, fp8_cache, rank
        self.is_hybrid, D = config.deltanet is not None, config.head_dim
        self.num_kv_heads = len(rank.shard(config.num_kv_heads))
        num_heads = len(rank.shard(config.num_heads))
        self.qkv_size = ((1 + self.is_hybrid) * num_heads + 2 * self.num_kv_heads) * D
        self.qk_norms = (self.random_norm(D), self.random_norm(D)) if config.qk_norm else None

    def random(self, *size: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device).normal_(0, std)

    def random_weight(self, format: Format, num_rows: int, width: int) -> Weight:
        format = format.splitting_at([num_rows])
        weight = Weight.empty(format, num_rows, width, torch.bfloat16, self.device)
        if self.device.type == "meta":
            return weight
        fill_random(weight, width**-0.5)
        for scales in weight.tensors[1:]:  # Those of normal weights are nearly all alike.
            if scales.dtype == torch.float32:
                scales *= torch.empty_like(scales).uniform_(0.5, 1.5)
            elif scales.dtype == torch.uint8:
                scales -= torch.randint_like(scales, 2)
        return weight

    def random_norm(self, size: int) -> Norm:
        offset = float(self.is_hybrid)
        return Norm(self.random(size, std=0.3) + (1 - offset), 0.25, offset)

    def batch(self, step: Step) -> tuple[Batch, Cache]:
        """Return a batch on shuffled pages, and a cache that is NaN wherever it is unwritten."""
        batch = step.batch(self.device)
        starts = torch.tensor([start for start, _ in step.runs], device=self.device)
        pages, offsets = batch.page_table, torch.arange(PAGE_SIZE, device=self.device)
        locations = (pages[:, :, None] * PAGE_SIZE + offsets).flatten(1)
        written = locations[torch.arange(locations.shape[1], device=self.device) < starts[:, None]]
        size = (2 * self.num_kv_heads, (int(pages.max()) + 1) * PAGE_SIZE, self.config.head_dim)
        cache = torch.full(size, math.nan, dtype=torch.bfloat16, device=self.device)
        cache[:, written] = self.random(size[0], len(written), size[2])
        if not self.fp8_cache:
            return batch, Cache(cache)
        return batch, Cache((16 * cache).to(E4M3), KV_SCALES)

    def for_attention(self, step: Step) -> tuple[Tensor, Rope, Cache, Batch]:
        batch, cache = self.batch(step)
        qkv, num_positions = self.random(step.num_rows, self.qkv_size), max(map(sum, step.runs))
        table = self.random(num_positions, self.config.rotary_dim, std=0.7).float()
        rope = Rope(table, self.qk_norms, gated=self.is_hybrid)
        _avoid_ties(qkv, rope, cache, batch)
        return qkv, rope, cache, batch

    def routing(self, num_tokens: int) -> Routing:
        config = self.config
        ids = self.random(num_tokens, config.num_experts).topk(config.top_k).indices.int()
        if self.is_hybrid:
            ids = torch.nn.functional.pad(ids, (0, 1), value=config.num_experts)
        gates = self.random(*ids.shape, dtype=torch.float32).softmax(-1)
        return Routing(self.random(num_tokens, config.hidden_size), ids, gates, self.is_hybrid)


class SamplingCase:
    """Rows to sample from: three sequences on shuffled slots, one with a draft."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.state = SamplerState.empty(len(_SETTINGS), vocab_size, device)
        self.state.settings.copy_(torch.tensor(_SETTINGS, device=device))
        self.state.seeds.random_()
        self.state.history.random_(6)
        self.logits = torch.randn(4, vocab_size, device=device)
        columns = ([2, 1, 1, 0], [0, 7, 8, 3], [0, 0, 1, 0], [0, 0, 5, 0])
        slots, indices, depths, drafts = torch.tensor(columns, dtype=torch.int32, device=device)
        self.samples = SampleRows(slots, indices, depths, drafts, max_depth=1)

    def __call__(self, kernels: Kernels) -> tuple[Tensor]:
        """Return the tokens and what was recorded as one-hot rows, so that any other id shows."""
        state, vocab_size = deepcopy(self.state), self.logits.shape[1]
        tokens = torch.cat([kernels.sample(self.logits, self.samples, state), state.last_tokens])
        one_hot = tokens[:, None] == torch.arange(vocab_size, device=tokens.device)
        return (torch.cat([one_hot, state.history - self.state.history]),)
