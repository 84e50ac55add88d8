"""The compiled sampling kernels against their twin, on the vocabularies of Granite and Qwen."""

import pytest
import torch

from tests.kernels.sampling.test_sampling import SETTINGS, both, samples_of, state_of

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("vocab_size", [49155, 151936])
@pytest.mark.parametrize("num_drafts", [0, 15])
def test_full_rows_sample_the_tokens_of_the_twin(triton_kernels, vocab_size, num_drafts):
    torch.manual_seed(0)
    device, depths = torch.device("cuda"), torch.arange(1 + num_drafts).repeat(len(SETTINGS))
    for _ in range(10):
        state = state_of(SETTINGS, vocab_size, device)
        state.history.random_(4)
        logits = 2 * torch.randn(len(depths), vocab_size, device=device)
        logits[:, 1000:1100] += 4  # Trained models favour neighbouring ids too.
        drafts = torch.randint(1000, 1100, (len(SETTINGS), 1 + num_drafts))
        # Each draft is likely in the row before it, so that runs of them are accepted.
        logits[torch.arange(len(depths)), drafts.flatten()] += 12
        samples = samples_of(dict(enumerate(drafts[:, :-1].tolist())), device)
        _, after = both(triton_kernels, logits, samples, state)
        num_recorded = int((after.history - state.history).sum()) // 2
        assert num_recorded >= len(SETTINGS) + num_drafts
