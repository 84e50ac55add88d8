"""A random step of a DeltaNet layer, whose states lie on shuffled pages."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from warpdecode.check.inputs import RandomInputs
from warpdecode.check.steps import PAGE_SIZE, Step
from warpdecode.kernels import Kernels
from warpdecode.kernels.deltanet.reference import state_rows
from warpdecode.kernels.ops import CONV_WIDTH, DeltaRule, Norm, State
from warpdecode.model.transformer import Transformer

_FIRST_ROW = 48  # As if after another layer's rows.


def random_rule(inputs: RandomInputs) -> DeltaRule:
    """Its heads remember from three tokens to five hundred, or a wrong state would soon fade."""
    sizes, num_ranks = inputs.config.deltanet, inputs.rank.size
    assert sizes
    num_keys, num_heads = sizes.num_key_heads // num_ranks, sizes.num_value_heads // num_ranks
    conv = inputs.random((2 * num_keys + num_heads) * sizes.head_dim, CONV_WIDTH, std=0.5)
    rates = torch.linspace(math.log(0.002), math.log(0.3), num_heads, device=inputs.device)
    bias = inputs.random(num_heads, std=0.5, dtype=torch.float32)
    gain = 1 + inputs.random(sizes.head_dim, std=0.3, dtype=torch.float32)
    return DeltaRule(conv, rates, bias, Norm(gain, 1e-4), sizes.sigmoid_gate)


def _random_state(inputs: RandomInputs, rule: DeltaRule) -> Tensor:
    """Value heads that share a key head hold the same past q and k."""
    num_keys, num_heads, D = rule.sizes
    past = inputs.random(num_keys, num_heads // num_keys, CONV_WIDTH - 1, 3, D)
    past[:, 1:, :, :2] = past[:, :1, :, :2]
    S = inputs.random(num_heads, D, D, std=0.2, dtype=torch.float32)
    return torch.cat([S, past.view(num_heads, -1, D).float()], dim=1)


class DeltaNetCase:
    """Each prefill has a snapshot. Half of any drafts are accepted."""

    def __init__(self, inputs: RandomInputs, model: Transformer, step: Step) -> None:
        """The pages are laid out as the model's own, since the kernels are compiled for that."""
        rule, batch = random_rule(inputs), step.batch(inputs.device)
        T, (num_keys, num_heads, D) = step.num_rows, rule.sizes
        page = State.within(model.new_cache(PAGE_SIZE), PAGE_SIZE, D, 0).pool
        num_planes, _, piece_rows, _ = page.shape
        count = math.ceil((_FIRST_ROW + rule.num_state_rows) / (num_planes * piece_rows))
        width = max(model.num_state_pages(PAGE_SIZE), count)
        table = batch.slots.new_zeros(len(step.runs) + len(step.snapshots), width)
        table[:, :count] = torch.randperm(len(table) * count).view(-1, count) + 1
        size = (num_planes, len(table) * count + 1, piece_rows, D)
        self.state = State(torch.full(size, math.nan, device=inputs.device), _FIRST_ROW)
        self.batch = replace(batch, state_table=table, snapshots=step.snapshots)
        for slot in (slot for slot, (start, _) in enumerate(step.runs) if start):
            rows = state_rows(self.state, rule, self.batch, slot)
            self.state.pool.view(-1, D)[rows] = _random_state(inputs, rule)
        self.rule, self.qkvz = rule, inputs.random(T, 2 * (num_keys + num_heads) * D)
        self.ba = inputs.random(T, 2 * num_heads, dtype=torch.float32)
        t = torch.arange(T, device=inputs.device)
        self._accepted = ((t <= step.num_drafts // 2) | (t > step.num_drafts)).int()
        self._is_padding = (t >= batch.num_live)[:, None]

    def __call__(self, kernels: Kernels) -> tuple[Tensor, ...]:
        """Return the output, and the pool's pieces after each pass. Ones stand for nothing."""
        state = replace(self.state, pool=self.state.pool.clone())
        out = kernels.deltanet(self.qkvz, self.ba, self.rule, state, self.batch)
        results = [out + self._is_padding, state.pool.nan_to_num(1).flatten(0, 1)]
        if self.batch.has_drafts:
            again = replace(self.batch, accepted=self._accepted)
            kernels.deltanet(self.qkvz, self.ba, self.rule, state, again)
            results.append(state.pool.nan_to_num(1).flatten(0, 1))
        return tuple(results)
