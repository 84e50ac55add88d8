"""The choice of experts, on logits whose order no rounding can change."""

import math
from dataclasses import replace

import pytest
import torch

from tests.kernels.rig import Rig, hybrid, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.steps import Step
from warpdecode.kernels.moe import top_k
from warpdecode.kernels.ops import Norm, Router
from warpdecode.kernels.runtime.tiles import Tile, tile_name
from warpdecode.kernels.warp_decode.tiles import lone_top_k
from warpdecode.weights.formats import FORMATS, PLAIN, Weight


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
    routing = triton_kernels.route(x, Norm(x[0], 1e-6), router, batch, None)
    assert routing.ids.tolist() == ids.tolist()
    torch.testing.assert_close(routing.gates, gates, rtol=1e-3, atol=0)


def choosing_alone(kernels, rig, launched):
    """Kernels whose expert kernels choose for a lone token, whatever the rule says."""

    def run(kernel, *args, **named):
        launched.append(kernel.fn.__name__)
        kernels.launch.run(kernel, *args, **named)

    shape = *rig.router.weight.shape, rig.experts.gate_up.format, kernels.launch.card
    tuned = {tile_name(lone_top_k, *shape): Tile(form="per_token")}
    return replace(kernels, launch=replace(kernels.launch, tuned=tuned, run=run))


@pytest.mark.parametrize(
    ("op", "num_experts", "k", "renormalize", "has_shared"),
    [
        ("experts", 40, 3, True, True),
        ("mixed experts", 5, 2, False, True),
        ("experts", 6, 4, True, False),
    ],
)
def test_a_lone_tokens_expert_kernels_choose_as_the_twin_does(
    op, num_experts, k, renormalize, has_shared, triton_kernels, triton_device
):
    torch.manual_seed(0)
    sizes = {"num_experts": num_experts, "top_k": k, "renormalize": renormalize}
    shape = shape_of(32, 2, 1, 16, expert_width=32, vocab_size=16, **sizes)
    shape = hybrid(shape, 1, 1, 16) if has_shared else shape
    rig, launched = Rig(shape, triton_device, FORMATS["fp8"]), []
    kernels, run = choosing_alone(triton_kernels, rig, launched), rig.ops(Step((0,)))[op]
    assert row_error(*run(kernels), *run(rig.model.kernels)) <= TOLERANCE
    assert launched == ["_matvec_kernel", "_per_token_gate_up_kernel", "_per_token_down_kernel"]
    x, batch = (
        torch.full((1, 32), math.nan, device=triton_device),
        Step((0,)).blank_batch(triton_device),
    )
    routing = kernels.route(x, rig.norm, rig.router, batch, rig.experts.gate_up)
    kernels.experts_add(x := torch.zeros_like(x), routing, rig.experts, batch, 1.0)
    assert x.isnan().all()
