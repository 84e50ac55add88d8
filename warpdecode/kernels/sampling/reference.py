"""What sampling reads and writes, and sampling in plain PyTorch: the twin of `kernels.py`.

Shapes: R rows that sample, S slots, V vocabulary.

The sampled token is the one with the largest score after Gumbel noise. The noise is a function of
the seed, the index in the output and the token, so a row samples the same token in any batch, and
whether it follows drafts or tokens that were decoded one by one.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_TOP_K = 64  # Sampling truncates a row only if its top-k is at most this.
FAILED = -1  # In place of a token, for a row with a NaN or with no finite best score.
# SplitMix64's step and its two multipliers, as signed integers.
SPLITMIX = (0x9E3779B97F4A7C15 - 2**64, 0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


class Settings(NamedTuple):
    """One row of `SamplerState.settings`. The defaults are greedy."""

    temperature: float = 0.0
    top_k: float = 1.0  # Infinity turns it off, like the next.
    top_p: float = math.inf
    log_min_p: float = -math.inf
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0


@dataclass(frozen=True, slots=True)
class SamplerState:
    """Each slot's part in sampling. It is on the device, since the host learns of tokens late."""

    settings: Tensor  # [S, len(Settings)] fp32
    seeds: Tensor  # [S] int64
    history: Tensor  # [S, V] int32: 1 if in the prompt, plus 2 for each time in the output
    last_tokens: Tensor  # [S] int64
    num_accepted: Tensor  # [S] int32: of the drafts in the slot's last step

    @classmethod
    def empty(cls, num_slots: int, vocab_size: int, device: torch.device) -> "SamplerState":
        return cls(
            torch.tensor([Settings()] * num_slots, device=device),
            torch.zeros(num_slots, dtype=torch.int64, device=device),
            torch.zeros(num_slots, vocab_size, dtype=torch.int32, device=device),
            torch.zeros(num_slots, dtype=torch.int64, device=device),
            torch.zeros(num_slots, dtype=torch.int32, device=device),
        )


@dataclass(frozen=True, slots=True)
class SampleRows:
    """The rows that sample. A sequence has one row, and then one more for each of its drafts."""

    slots: Tensor  # [R] int32, like the next three
    indices: Tensor  # Which token of the output the row samples.
    depths: Tensor  # How many drafts the row has seen.
    drafts: Tensor  # The last of those, which is the row's input.
    max_depth: int = 0

    def select(self, rows: Tensor) -> "SampleRows":
        """`rows` must hold whole sequences, in order."""
        columns = (self.slots, self.indices, self.depths, self.drafts)
        slots, indices, depths, drafts = (column.index_select(0, rows) for column in columns)
        return SampleRows(slots, indices, depths, drafts, self.max_depth)


def sample(logits: Tensor, samples: SampleRows, state: SamplerState) -> Tensor:
    """Return each row's token or FAILED, as [R] int32, and record those that are accepted."""
    settings = state.settings.index_select(0, samples.slots)
    temperature, top_k = settings[:, :2].unbind(1)
    scores = penalized(logits, samples, state)
    failed = ~scores.amax(-1).isfinite()
    if (narrow := (temperature > 0) & (top_k <= MAX_TOP_K)).any():
        scores.masked_fill_(truncated(scores, settings, MAX_TOP_K) & narrow[:, None], -math.inf)
    if temperature.any():
        scores += temperature[:, None] * _gumbel(samples, state)
    tokens = scores.argmax(-1).masked_fill_(failed, FAILED).int()
    _accept(tokens, samples, state)
    return tokens


def penalized(logits: Tensor, samples: SampleRows, state: SamplerState) -> Tensor:
    """A row without penalties comes through unchanged, whatever history its slot holds."""
    repetition, frequency, presence = state.settings.index_select(0, samples.slots).T[4:, :, None]
    seen = state.history.index_select(0, samples.slots)
    if samples.max_depth:
        back = torch.arange(samples.max_depth, device=logits.device)
        earlier = torch.arange(len(logits), device=logits.device)[:, None] - back
        counts = 2 * (back < samples.depths[:, None]).int()
        seen.scatter_add_(1, samples.drafts.long()[earlier.clamp_(min=0)], counts)
    factor = torch.where(seen > 0, repetition, 1.0)
    scores = torch.where(logits > 0, logits / factor, logits * factor)
    return scores.sub_(frequency * (seen >> 1) + presence * (seen > 1))


def truncated(scores: Tensor, settings: Tensor, max_top_k: int) -> Tensor:
    """Which tokens min-p, top-k and top-p drop. No row may keep over `max_top_k` by the last two.

    Top-p keeps the fewest tokens that hold that fraction of what the other two have left.
    """
    temperature, top_k, top_p, log_min_p = settings.T[:4, :, None]
    best = scores.topk(min(max_top_k, scores.shape[1])).values
    floor = best[:, :1] + temperature * log_min_p
    beyond = (torch.arange(best.shape[1], device=scores.device) >= top_k) | (best < floor)
    probs = ((best - best[:, :1]) / temperature).masked_fill_(beyond, -math.inf).softmax(-1)
    beyond |= probs.cumsum(-1) - probs >= top_p
    cutoff = best.masked_fill_(beyond, math.inf).amin(-1, keepdim=True)
    return scores < torch.where(top_k.isfinite() | top_p.isfinite(), cutoff, floor)


def _gumbel(samples: SampleRows, state: SamplerState) -> Tensor:
    tokens = torch.arange(state.history.shape[1], device=state.history.device)
    counter = (samples.indices.long()[:, None] << 32) + tokens
    bits = state.seeds.index_select(0, samples.slots)[:, None] + counter * SPLITMIX[0]
    bits = (bits ^ (bits >> 30) & (2**34 - 1)) * SPLITMIX[1]
    bits = (bits ^ (bits >> 27) & (2**37 - 1)) * SPLITMIX[2]
    uniform = (((bits >> 33) & (2**31 - 1)).float() + 0.5) * 2**-31
    return -(-(-uniform.clamp_(max=1 - 2**-24)).log1p()).log()


def _accept(tokens: Tensor, samples: SampleRows, state: SamplerState) -> None:
    columns = map(Tensor.tolist, (tokens, samples.slots, samples.depths, samples.drafts))
    last = FAILED
    for token, slot, depth, draft in zip(*columns, strict=True):
        last = token if depth == 0 or draft == last else FAILED
        if last != FAILED:
            state.history[slot, token] += 2
            state.last_tokens[slot] = token
        if last != FAILED or depth == 0:
            state.num_accepted[slot] = depth
