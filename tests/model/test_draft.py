"""The draft head against Transformers' `MtpModel`, and each way in which it is stored or absent."""

import pytest
import torch

from support.checkpoints import HYBRIDS, DraftOracle, write_tiny
from tests.model.test_hybrid import IDS, PAGE_SIZE, load_model
from warpdecode.kernels.ops import Batch
from warpdecode.model.draft import DraftModel

TOKENS, DEPTH = IDS[:47].int(), 4  # The drafts cross into another page.


def batch_of(model, part, is_prefill):
    """The KV has the first pages, backwards, and the state the rest."""
    pages = torch.arange(len(IDS) // PAGE_SIZE + model.num_state_pages(PAGE_SIZE)).int()[None]
    kv, state = pages.tensor_split([len(IDS) // PAGE_SIZE], dim=1)
    positions, live = torch.tensor(part).int(), torch.tensor([len(part)]).int()
    slots, prefills = torch.zeros_like(positions), (part,) * is_prefill
    return Batch(positions, slots, kv.flip(1), PAGE_SIZE, live, False, prefills, state)


def draft_logits(model):
    """Prefill all but the last token in two parts, and draft greedily."""
    draft, last, rows = DraftModel(model), len(TOKENS) - 2, []
    cache = model.new_cache(len(IDS) + model.num_state_pages(PAGE_SIZE) * PAGE_SIZE)
    cache.fill_(torch.nan)
    for part in (range(23), range(23, last + 1)):
        batch = batch_of(model, part, is_prefill=True)
        x = model.forward(TOKENS[batch.positions], batch, cache)
        draft.remember(x, TOKENS[batch.positions + 1], batch, cache)
    x, token = x[-1:], TOKENS[-1:]
    for depth in range(DEPTH):
        batch = batch_of(model, range(last + depth, last + depth + 1), is_prefill=False)
        x = draft.forward(x, token, batch, cache, depth)
        rows.append(draft.logits(x))
        token = rows[-1].argmax(1).int()
    return torch.cat(rows)


def assert_drafts_match(logits, folder):
    expected = DraftOracle(folder).logits(TOKENS.tolist(), DEPTH)
    assert expected.std() > 1
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["random", "right"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_each_depth_matches_transformers(tmp_path, family, kind):
    write_tiny(tmp_path, family, draft_head=kind)
    assert_drafts_match(draft_logits(load_model(tmp_path)), tmp_path)
