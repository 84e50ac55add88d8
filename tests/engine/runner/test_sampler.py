"""The sampler on known logits: on the GPU if there is one."""

import pytest
import torch

from warpdecode.engine.plan import Chunk, Sequence
from warpdecode.engine.runner.inputs import sample_columns
from warpdecode.engine.runner.sampler import Sampler
from warpdecode.engine.startup.device import gpu_kernels
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.sampling.reference import FAILED, SampleRows
from warpdecode.protocol import Request, Sampling

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15])
NUM_SAMPLES = 4000


def sample(device, settings, logits, prompt=(0,), outputs=()):
    sampler, chunks = Sampler(len(settings), len(logits), device), []
    for slot, sampling in enumerate(settings):
        request = Request("", list(prompt), 1, sampling)
        sampler.admit(seq := Sequence(request, [*prompt, *outputs], 0, slot=slot))
        chunks.append(Chunk(seq, slot, range(1), None, sample=slot))
    rows = logits.to(device).repeat(len(settings), 1)
    samples = SampleRows(*torch.tensor(sample_columns(chunks)[:4], device=device).int())
    kernels = gpu_kernels(device) if device.type == "cuda" else ReferenceKernels()
    tokens = sampler.sample(kernels, rows, chunks, samples)
    assert (tokens != FAILED).all() and (rows.cpu() == logits).all()
    return tokens.cpu()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        # With no seed a row draws one as it is admitted, and is then like any other.
        ({"seed": None}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"seed": None, "top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"seed": None, "top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ({"temperature": 1e-4}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 2**40}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"top_p": 0.75}, [0, 0.4, 0, 0.3, 0.15]),
        ({"top_p": 1e-60}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"min_p": 0.2}, [0.1, 0.4, 0, 0.3, 0.15]),
        ({"top_k": 4, "min_p": 0.3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"min_p": 0.3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),
        ({"logit_bias": {1: -100.0}}, [0.1, 0, 0.05, 0.3, 0.15]),
    ],
    ids=str,
)
def test_samples_follow_the_distribution_beside_other_rows(triton_device, settings, weights):
    others = [Sampling(temperature=0), Sampling(top_k=1)]
    rows = others + [Sampling(**{"seed": 5} | settings)] * NUM_SAMPLES
    tokens = sample(triton_device, rows, PROBABILITIES.log())
    assert tokens[:2].tolist() == [1, 1]
    expected = torch.tensor(weights) / sum(weights)
    six_sigma = 6 * (expected * (1 - expected) / NUM_SAMPLES).sqrt()
    assert ((tokens[2:].bincount(minlength=5) / NUM_SAMPLES - expected).abs() <= six_sigma).all()


@pytest.mark.parametrize(
    ("logits", "settings", "token"),
    [
        ([3.0, 0, 0, 2], {"repetition_penalty": 1.4}, 0),
        ([3.0, 0, 0, 2], {"repetition_penalty": 1.6}, 3),
        ([-9.0, -2, -9, -3], {"repetition_penalty": 1.6}, 3),
        ([3.0, 0, 0, 2], {"presence_penalty": 2, "frequency_penalty": 2}, 0),
        ([0.0, 3, 0, 2], {"presence_penalty": 0.6}, 1),
        ([0.0, 3, 0, 2], {"presence_penalty": 1.1}, 3),
        ([0.0, 3, 0, 2], {"frequency_penalty": 0.6}, 3),
        ([0.0, 0, 3, 2], {"frequency_penalty": 0.6}, 2),
    ],
)
def test_penalties_count_the_right_tokens(triton_device, logits, settings, token):
    rows = [Sampling(temperature=0, **settings)]
    assert sample(triton_device, rows, torch.tensor(logits), [0], outputs=[1, 1, 2]) == token


def test_a_top_k_beyond_the_kernels_keeps_that_many_tokens(triton_device):
    rows = [Sampling(top_k=70, seed=1)] * 1500 + [Sampling(top_p=0.999)]
    tokens = sample(triton_device, rows, -torch.arange(100) / 1000)
    assert set(tokens[:-1].tolist()) == set(range(70))


@pytest.mark.parametrize("settings", [{}, {"top_k": 4}, {"top_p": 0.9}, {"min_p": 0.2}], ids=str)
def test_a_seeded_sample_does_not_depend_on_the_other_rows(triton_device, settings):
    seeded, logits = [Sampling(seed=7, **settings)] * 40, PROBABILITIES.log()
    others = [Sampling(top_p=0.5), Sampling(temperature=0), Sampling(top_k=2, logit_bias={0: 1})]
    alone = sample(triton_device, seeded, logits)
    assert torch.equal(sample(triton_device, seeded + others, logits)[:40], alone)
    assert len(alone.unique()) > 2
