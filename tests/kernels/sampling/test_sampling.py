"""The Triton sample against its twin, and the twin's noise against the Gumbel distribution."""

import math
from copy import deepcopy

import pytest
import torch

from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.sampling.reference import (
    FAILED,
    MAX_TOP_K,
    SampleRows,
    SamplerState,
    Settings,
    _gumbel,
)

SETTINGS = [
    Settings(),
    Settings(repetition_penalty=1.5, frequency_penalty=0.3, presence_penalty=0.2),
    Settings(0.7, 20, 0.8, repetition_penalty=1.05),
    Settings(2.0, MAX_TOP_K, frequency_penalty=-0.5),
    Settings(1.5, 9, log_min_p=math.log(0.7)),
    Settings(1.0, 3, 1e-20),
    Settings(1.0, 1),
    Settings(1.3, math.inf, presence_penalty=1.0),
]


def state_of(settings, vocab_size, device):
    state = SamplerState.empty(len(settings), vocab_size, device)
    state.settings.copy_(torch.tensor(settings))
    state.seeds.random_(-(2**63), None)
    return state


def samples_of(drafts_by_slot, device):
    rows = [
        (slot, 5 * slot + depth, depth, draft)
        for slot, drafts in drafts_by_slot.items()
        for depth, draft in enumerate([0, *drafts])
    ]
    columns = (torch.tensor(c, dtype=torch.int32, device=device) for c in zip(*rows, strict=True))
    return SampleRows(*columns, max_depth=max(map(len, drafts_by_slot.values())))


def both(kernels, logits, samples, state):
    """The kernels and the twin must agree. Return the tokens and the new state."""
    ours, twins = deepcopy(state), deepcopy(state)
    tokens = kernels.sample(logits, samples, ours).tolist()
    assert tokens == ReferenceKernels().sample(logits, samples, twins).tolist()
    assert torch.equal(ours.history, twins.history)
    assert torch.equal(ours.last_tokens, twins.last_tokens)
    assert torch.equal(ours.num_accepted, twins.num_accepted)
    return tokens, ours


@pytest.mark.parametrize("vocab_size", [7, 1100, 4500])
def test_every_setting_samples_the_tokens_of_the_twin(triton_kernels, triton_device, vocab_size):
    torch.manual_seed(vocab_size)
    state = state_of(SETTINGS, vocab_size, triton_device)
    state.history.random_(6)
    logits = torch.randn(len(SETTINGS), vocab_size, device=triton_device)
    logits[:, -5:] += 2  # Several of the best share the last group, which is not full.
    samples = samples_of(dict.fromkeys(reversed(range(len(SETTINGS))), ()), triton_device)
    tokens, after = both(triton_kernels, logits, samples, state)
    assert after.last_tokens.tolist() == tokens[::-1]


@pytest.mark.parametrize(
    ("drafts", "sampled", "recorded"),
    [
        ([70, 3, 129], [70, 3, 129, 5], [70, 3, 129, 5]),
        ([70, 129, 3], [70, 3, 3, 5], [70, 3]),
        ([3, 70, 129], [70, 70, 129, 5], [70]),
    ],
)
@pytest.mark.parametrize("settings", [Settings(), Settings(1e-3, 4), Settings(1e-3, math.inf)])
def test_penalties_see_the_drafts_and_only_accepted_tokens_are_recorded(
    triton_kernels, triton_device, settings, drafts, sampled, recorded
):
    state = state_of([settings._replace(presence_penalty=9.0)] * 2, 130, triton_device)
    logits = torch.zeros(5, 130, device=triton_device)
    logits[:, [70, 3, 129, 5]] = torch.tensor([4.0, 3, 2, 1], device=triton_device)
    tokens, after = both(
        triton_kernels, logits, samples_of({1: drafts, 0: []}, triton_device), state
    )
    assert tokens == [*sampled, 70]
    assert after.history[1].nonzero().flatten().tolist() == sorted(recorded)
    assert after.last_tokens.tolist() == [70, recorded[-1]]
    assert after.num_accepted.tolist() == [0, len(recorded) - 1]


@pytest.mark.parametrize("junk", [math.nan, math.inf, -math.inf])
def test_a_row_without_a_finite_best_fails_alone(triton_kernels, triton_device, junk):
    state = state_of([SETTINGS[0], SETTINGS[2], SETTINGS[-1]] * 2, 200, triton_device)
    logits = torch.full((6, 200), -math.inf, device=triton_device)
    logits[:3, 150], logits[3:, 199] = junk, -3.0
    samples = samples_of(dict.fromkeys(range(6), ()), triton_device)
    tokens, after = both(triton_kernels, logits, samples, state)
    assert tokens == [FAILED] * 3 + [199] * 3 and not after.history[:3].any()


def test_equal_scores_go_to_the_lowest_token(triton_kernels, triton_device):
    logits = torch.zeros(1, 1100, device=triton_device)
    logits[0, [1090, 65, 66]] = 1
    state = state_of([Settings()], 1100, triton_device)
    assert both(triton_kernels, logits, samples_of({0: []}, triton_device), state)[0] == [65]


def test_noise_is_gumbel_and_unrelated_across_tokens_and_indices():
    torch.manual_seed(0)
    cpu = torch.device("cpu")
    noise = _gumbel(samples_of({0: [0] * 63}, cpu), state_of([Settings()], 8192, cpu))
    uniform, limit = (-(-noise).exp()).exp(), 3 / noise.numel() ** 0.5
    quantiles = torch.linspace(0, 1, noise.numel())
    assert (uniform.flatten().sort().values - quantiles).abs().max() < limit
    for axis in (0, 1):
        assert abs(12 * ((uniform - 0.5) * (uniform.roll(1, axis) - 0.5)).mean()) < 1.5 * limit
