"""Random rows to sample from, for comparing the sample with its twin."""

import math
from copy import deepcopy

import torch
from torch import Tensor

from warpdecode.kernels.ops import Kernels
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState, Settings

# One for each way through the kernels.
_SETTINGS = (
    Settings(),
    Settings(0.9, 20, 0.8, math.log(0.05), 1.3, 0.2, 0.4),
    Settings(1.2, math.inf, frequency_penalty=0.5),
)


class SamplingCase:
    """Three sequences on shuffled slots, one with a draft."""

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
