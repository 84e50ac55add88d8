"""The choice of experts, on logits whose order no rounding can change."""

import pytest
import torch

from warpdecode.check.steps import Step
from warpdecode.kernels.moe import top_k
from warpdecode.kernels.ops import Norm, Router
from warpdecode.weights.formats import PLAIN, Weight


def spaced_logits(num_experts):
    """Rows that are positive, negative, of both signs and tiny, each in an order of its own."""
    steps = torch.linspace(0, 8, num_experts)
    rows = [steps + 1, -steps - 1, steps - steps[-2], (steps - 7) * 1e-20]
    return torch.stack([row[torch.randperm(num_experts)] for row in rows])


@pytest.mark.parametrize("has_shared", [False, True])
@pytest.mark.parametrize(
    ("num_experts", "k", "renormalize"),
    [(3, 3, True), (40, 1, False), (128, 8, True), (160, 6, False), (512, 10, True)],
)
def test_the_experts_and_gates_are_those_of_torch_topk(
    num_experts, k, renormalize, has_shared, triton_kernels, triton_device, monkeypatch
):
    torch.manual_seed(0)
    logits = spaced_logits(num_experts).to(triton_device)
    ids = logits.topk(k).indices
    gates = logits.gather(1, ids).softmax(1) if renormalize else logits.softmax(1).gather(1, ids)
    if has_shared:  # Its logit beats every other, and still takes no routed expert's place.
        shared = torch.full_like(logits[:, :1], 10.0)
        logits, gates = torch.cat([logits, shared], 1), torch.cat([gates, shared.sigmoid()], 1)
        ids = torch.cat([ids, torch.full_like(ids[:, :1], num_experts)], 1)
    monkeypatch.setattr(top_k, "project", lambda launch, x, weight, out, **_: out.copy_(logits))
    x = logits.new_zeros(len(logits), 8)
    router = Router(Weight(x.new_zeros(logits.shape[1], 8), PLAIN), k, renormalize, has_shared)
    batch = Step((0,) * len(x)).blank_batch(triton_device)
    routing = triton_kernels.route(x, Norm(x[0], 1e-6), router, batch)
    assert routing.ids.tolist() == ids.tolist()
    torch.testing.assert_close(routing.gates, gates, rtol=1e-3, atol=0)
