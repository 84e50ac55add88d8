"""The hybrid models against Transformers, and each way in which their checkpoints are stored."""

import pytest
import torch

from support.checkpoints import HYBRIDS, oracle, write_tiny
from support.driving import random_tokens
from warpdecode.kernels.ops import Batch
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model import load
from warpdecode.model.config import load_config
from warpdecode.model.parallel import ALONE
from warpdecode.model.rotary import rotary_table
from warpdecode.model.transformer import Transformer
from warpdecode.weights.checkpoint import Checkpoint

CPU, PAGE_SIZE = torch.device("cpu"), 16
IDS = torch.tensor(random_tokens(96, 0))


def load_model(folder, quantization=None, rank=ALONE, overrides=None):
    config, checkpoint = load_config(folder, overrides), Checkpoint(folder)
    target = load.target_format(config, quantization)
    load.verify(config, checkpoint, torch.float32, target, rank)
    weights = load.load_weights(config, checkpoint, torch.float32, CPU, target, rank)
    return Transformer(config, weights, rotary_table(config, len(IDS), CPU), ReferenceKernels())


def logits_of(model, forget=False):
    """Prefill in two parts. The KV has the first pages, and the state the rest."""
    pages = torch.arange(len(IDS) // PAGE_SIZE + model.num_state_pages(PAGE_SIZE)).int()[None]
    kv, state = pages.tensor_split([len(IDS) // PAGE_SIZE], dim=1)
    cache, rows = model.new_cache(pages.numel() * PAGE_SIZE), []
    for part in (range(23), range(23, len(IDS))):
        positions, live = torch.tensor(part).int(), torch.tensor([len(part)]).int()
        slots = torch.zeros_like(positions)
        batch = Batch(positions, slots, kv, PAGE_SIZE, live, 0, prefills=(part,), state_table=state)
        rows.append(model.forward(IDS[positions], batch, cache))
        if forget:
            cache[:, :, len(IDS) :] = 0
    return model.logits(torch.cat(rows))


def assert_matches(model, folder):
    expected = oracle(folder)(IDS[None], use_cache=False).logits[0]
    assert expected.std() > 1
    torch.testing.assert_close(logits_of(model), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=HYBRIDS)
def saved(request, tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp(request.param), request.param)


def test_float32_logits_match_transformers(saved):
    assert_matches(load_model(saved), saved)


def test_a_lost_state_shows_in_the_logits_64_tokens_later(saved):
    model = load_model(saved)
    kept, lost = (logits_of(model, forget)[23 + 64 :] for forget in (False, True))
    assert (kept - lost).norm() > 0.1 * kept.norm()
