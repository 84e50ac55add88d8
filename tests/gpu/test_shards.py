"""Eight ranks' shards of a full-size layer, run in turn on one GPU, sum to the whole."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.rig import Rig
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.models import SHAPES
from warpdecode.check.steps import Step
from warpdecode.kernels.ops import Cache, Experts, Rope
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.parallel import Rank
from warpdecode.weights.formats import FORMATS, Weight
from warpdecode.weights.window import Window

pytestmark = pytest.mark.gpu
RANKS = [Rank(index, 8) for index in range(8)]
# The per-token kernels, then the per-expert and the prefill ones, and then a long prefill's.
STEPS = [
    Step((700,)),
    Step(tuple(range(100, 700, 30))),
    Step.prompt(40, 64),
    Step((), ((0, 750),) * 3),
]


def cut(*pieces):
    """Fuse windows of weights into one shard."""
    whole, window = pieces[0]
    format = whole.format
    for _, each in pieces:
        format = each.fit(format)
    counts = [w.shape[0] // each.height * len(each.rows) for w, each in pieces]
    shard = Weight.empty(
        format, sum(counts), len(window.columns), torch.bfloat16, whole.data.device
    )
    for index, (weight, each) in enumerate(pieces):
        each.copy(shard.rows(sum(counts[:index]), counts[index]), weight)
    return shard


def shards_of(rig, rank):
    shape = rig.config
    H, D, I = shape.hidden_size, shape.head_dim, shape.expert_width
    Q, KV = shape.num_heads * D, shape.num_kv_heads * D
    heads, kv_heads = rank.shard(shape.num_heads, D), rank.shard(shape.num_kv_heads, D)
    qkv = cut(
        (rig.qkv.rows(0, Q), Window.of(Q, H, rows=heads)),
        *((rig.qkv.rows(start, KV), Window.of(KV, H, rows=kv_heads)) for start in (Q, Q + KV)),
    )
    gate_up = cut((rig.experts.gate_up, Window.of(I, H, rows=rank.shard(I))))
    down = cut((rig.experts.down, Window.of(H, I, columns=rank.shard(I))))
    return qkv, cut((rig.output, Window.of(H, Q, columns=heads))), Experts(gate_up, down)


def layer(rig, step):
    """Return what attention and the experts each add, as a function of a rank and its weights."""
    batch, cache = rig.batch(step)
    device, shape = rig.device, rig.config
    x = torch.randn(len(batch.slots), shape.hidden_size, device=device)
    rope = Rope(torch.randn(1024, shape.head_dim, device=device), rig.qk_norms)
    # No near-tie can differ.
    routing = ReferenceKernels().route(x, rig.norm, rig.router, batch, None)
    routing = replace(routing, hidden=routing.hidden.bfloat16())

    def added(kernels, rank, qkv, output, experts):
        heads = rank.shard(shape.num_kv_heads)
        entries = cache.entries.unflatten(0, (2, -1))[:, heads.start : heads.stop]
        own, out = Cache(entries.clone().flatten(0, 1), cache.scales), x.new_zeros(2, *x.shape)
        projected = kernels.norm_project(x, rig.norm, qkv, torch.bfloat16)
        attended = kernels.attend(projected, rope, own, batch, shape.head_dim**-0.5)
        kernels.project_add(out[0], attended, output, 1.0, None)
        kernels.experts_add(out[1], routing, experts, batch, 1.0)
        return out.flatten(0, 1)

    return added


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
@pytest.mark.parametrize("name", ["Qwen3-235B-A22B", "Qwen3-Coder-480B-A35B"])
def test_the_shards_sum_to_the_whole_layer(name, format, triton_kernels, triton_device):
    torch.manual_seed(0)
    rig = Rig(replace(SHAPES[name], vocab_size=128), triton_device, FORMATS[format])
    layers = [layer(rig, step) for step in STEPS]
    with triton_kernels.compiling() as compilers:
        for added in layers:
            added(compilers, RANKS[0], *shards_of(rig, RANKS[0]))
            added(compilers, Rank(), rig.qkv, rig.output, rig.experts)
    sums = [0] * len(layers)
    for rank in RANKS:
        shards = shards_of(rig, rank)
        sums = [
            s + added(triton_kernels, rank, *shards) for s, added in zip(sums, layers, strict=True)
        ]
    for step, added, actual in zip(STEPS, layers, sums, strict=True):
        whole = added(triton_kernels, Rank(), rig.qkv, rig.output, rig.experts)
        print(f"{name} {format}, {step}: {row_error(actual, whole):.1e}")
        assert row_error(actual, whole) <= TOLERANCE
