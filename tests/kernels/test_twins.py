"""Every Triton kernel against its twin, at sizes that fit no tile."""

import math
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch

from tests.kernels.cards import with_card
from tests.kernels.rig import Rig, hybrid, shape_of
from warpdecode.check.compare import TOLERANCE, row_error
from warpdecode.check.steps import Step
from warpdecode.kernels.attention import paged
from warpdecode.kernels.gemm.tiles import projection
from warpdecode.kernels.ops import Routing
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.tiles import Tile, tile_name
from warpdecode.kernels.warp_decode.tiles import shared_depth
from warpdecode.weights.formats import FORMATS

EVEN = shape_of(64, 4, 2, 16, num_experts=4, top_k=2, expert_width=32, vocab_size=128)
AWKWARD = shape_of(200, 6, 2, 32, num_experts=5, top_k=3, expert_width=72, vocab_size=131)
PLAIN = replace(AWKWARD, num_heads=3, num_kv_heads=1, qk_norm=False, renormalize=False)
PACKED = shape_of(160, 2, 1, 32, num_experts=3, top_k=2, expert_width=32, vocab_size=22)
HYBRID = hybrid(AWKWARD, 1, 2, 16, hidden_size=32, expert_width=32, rotary_dim=8)
CASES = {
    "one token": (EVEN, Step((0,))),
    "one token, every split, two tiles each": (AWKWARD, Step((700,))),
    "two tokens at a page's edge": (PLAIN, Step((15, 16))),
    "three tokens": (AWKWARD, Step((63, 64, 1))),
    "padding rows": (EVEN, Step((9, 30, 0, 0), num_padding=2)),
    "drafts beside plain rows": (AWKWARD, Step((130, 0, 70), num_drafts=4)),
    "per expert": (PLAIN, Step(tuple(range(17)))),
    "one prefill token": (PLAIN, Step((), ((0, 1),))),
    "prefills that share tiles": (AWKWARD, Step((), ((0, 3), (130, 45), (64, 1), (0, 50)))),
    "an append": (PLAIN, Step((), ((1500, 21),))),
    "groups longer than a tile": (EVEN, Step((), ((0, 300),))),
}


def rig_for(shape, device, format="bf16"):
    torch.manual_seed(0)
    return Rig(shape, device, FORMATS[format])


def failures(rig, kernels, step):
    return [result for result in rig.compare(kernels, step, num_runs=1) if not result.passed]


def error_of(op, kernels):
    return row_error(op(kernels)[0], op(ReferenceKernels())[0])


@pytest.mark.parametrize("case", CASES)
def test_each_op_matches_its_twin(case, triton_kernels, triton_device):
    shape, step = CASES[case]
    assert not failures(rig_for(shape, triton_device), triton_kernels, step)


@pytest.mark.parametrize("step", [Step((70,)), Step((0,) * 9), Step((), ((5, 3),))], ids=str)
@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"bf16"}))
def test_each_op_matches_its_twin_on_packed_weights(format, step, triton_kernels, triton_device):
    assert not failures(rig_for(PACKED, triton_device, format), triton_kernels, step)


@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "step", "format"),
    [
        (256, 64, Step((250,)), "bf16"),
        (256, 64, Step((), ((0, 3), (70, 45), (0, 30))), "fp8"),
        (16, 4, Step((70, 3), num_drafts=2), "bf16"),
        (256, 64, Step((200, 3), num_drafts=3), "bf16"),
        (256, 64, Step((200, 3), num_drafts=9), "bf16"),
    ],
    ids=["a token", "prefills that share tiles", "drafts", "32 draft rows", "64 draft rows"],
)
def test_gated_attention_turns_part_of_a_head(
    head_dim, rotary_dim, step, format, triton_kernels, triton_device
):
    shape = replace(HYBRID, head_dim=head_dim, rotary_dim=rotary_dim)
    attend = rig_for(shape, triton_device, format).ops(step)["rope + attention"]
    pairs = zip(attend(triton_kernels), attend(ReferenceKernels()), strict=True)
    assert all(row_error(*pair) <= TOLERANCE for pair in pairs)


@pytest.mark.parametrize(
    ("format", "top_k", "step"),
    [
        ("bf16", 4, Step((0, 0))),
        ("bf16", 2, Step((0,) * 10, num_padding=1)),
        ("bf16", 1, Step((0,) * 70, num_padding=7)),
        ("fp8", 3, Step((0,))),
        ("fp8", 3, Step((), ((0, 9),))),
        ("fp8", 1, Step((0,) * 9)),
        ("nvfp4", 2, Step((0,))),
        ("nvfp4", 2, Step((0,) * 20, num_padding=5)),
    ],
    ids=str,
)
def test_a_shared_expert_joins_each_form_in_the_same_format_or_in_bf16(
    format, top_k, step, triton_kernels, triton_device
):
    ops = rig_for(replace(HYBRID, top_k=top_k), triton_device, format).ops(step)
    assert error_of(ops["experts"], triton_kernels) <= TOLERANCE
    assert format == "bf16" or error_of(ops["mixed experts"], triton_kernels) <= TOLERANCE


@pytest.mark.parametrize("num_decode", [1, 6, 9])
def test_a_shared_expert_in_another_format_takes_no_further_launch(num_decode, triton_kernels):
    def launches(op):
        names = []
        launch = replace(triton_kernels.launch, run=lambda kernel, *_, **__: names.append(kernel))
        op(replace(triton_kernels, launch=launch))
        return names

    ops = rig_for(HYBRID, torch.device("cpu"), "nvfp4").ops(Step((0,) * num_decode))
    assert launches(ops["mixed experts"]) == launches(ops["experts"]) != []


@pytest.mark.parametrize("step", [Step((7, 0), num_drafts=2), Step((), ((3, 5),))], ids=str)
def test_routing_and_deltanet_match_their_twins(step, triton_kernels, triton_device):
    ops = rig_for(replace(HYBRID, num_experts=4), triton_device).ops(step)
    for op in (ops["routing"], ops["deltanet"]):
        pairs = zip(op(triton_kernels), op(ReferenceKernels()), strict=True)
        assert all(row_error(*pair) <= TOLERANCE for pair in pairs)


def test_the_merge_reads_only_the_splits_that_were_not_empty(
    triton_kernels, triton_device, monkeypatch
):
    new_parts = paged._new_parts
    monkeypatch.setattr(
        paged, "_new_parts", lambda *args: [t.fill_(math.nan) for t in new_parts(*args)]
    )
    step = Step((0, 1, 32, 33, 224, 225))  # After 224, seven splits of one tile are too few.
    attend = rig_for(PLAIN, triton_device).ops(step)["rope + attention"]
    assert error_of(attend, triton_kernels) <= TOLERANCE


def test_an_append_takes_a_count_of_splits_that_is_no_power_of_two(
    triton_kernels, triton_device, monkeypatch
):
    new_parts = mock.Mock(wraps=paged._new_parts)
    monkeypatch.setattr(paged, "_new_parts", new_parts)
    attend = rig_for(PLAIN, triton_device).ops(Step.prompt(5, 400))["rope + attention"]
    assert error_of(attend, with_card(triton_kernels, num_sms=3)) <= TOLERANCE
    new_parts.assert_called_once_with(mock.ANY, 3)


@pytest.mark.parametrize("num_rows", [40, 210, 430])
def test_a_narrow_tile_takes_the_tail_of_a_packed_group(num_rows, triton_kernels, triton_device):
    rig = rig_for(replace(PACKED, expert_width=160), triton_device, "fp8")
    assert error_of(rig.ops(Step((), ((0, num_rows),)))["experts"], triton_kernels) <= TOLERANCE


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_small_packed_groups_take_whole_tiles_and_tails(format, triton_kernels, triton_device):
    rig = rig_for(replace(PACKED, num_experts=8), triton_device, format)
    batch, _ = rig.batch(Step((), ((0, 49),)))
    x = torch.randn(49, PACKED.hidden_size, device=triton_device)
    ids = torch.tensor([[7, 0]] * 16 + [[7, 2]] * 17 + [[7, 3]] * 15 + [[5, 6]])
    routing = Routing(x.bfloat16(), ids.int().to(x.device), torch.rand_like(x[:, :2]).contiguous())
    kernels, actual, expected = triton_kernels.with_tiles({}), 0 * x, 0 * x
    kernels.experts_add(actual, routing, rig.experts, batch, 1.0)
    ReferenceKernels().experts_add(expected, routing, rig.experts, batch, 1.0)
    assert row_error(actual, expected) <= TOLERANCE
    assert [(t.tokens, t.tail) for t in kernels.launch.chosen.values() if t.tail] == [(32, 16)] * 2


@pytest.mark.parametrize(
    ("format", "shape", "num_rows"),
    [
        ("bf16", replace(AWKWARD, num_experts=10, top_k=9, hidden_size=24, expert_width=8), 64),
        ("bf16", replace(AWKWARD, num_experts=48, hidden_size=40, expert_width=20), 120),
        ("fp8", PACKED, 120),
        ("nvfp4", PACKED, 8),
        ("nvfp4", replace(PACKED, num_experts=8), 16),
    ],
    ids=["nine of ten experts", "narrow tiles", "wide tiles", "FP4 mma", "FP4 tiles"],
)
def test_the_per_expert_forms_match_their_twin(
    format, shape, num_rows, triton_kernels, triton_device
):
    ops = rig_for(shape, triton_device, format).ops(Step((0,) * num_rows, num_padding=3))
    assert error_of(ops["experts"], triton_kernels) <= TOLERANCE


@pytest.mark.parametrize(
    ("format", "shape", "num_rows"),
    [
        ("bf16", replace(EVEN, num_experts=32), 20),
        ("bf16", replace(EVEN, num_experts=32), 70),
        ("fp8", replace(PACKED, num_experts=16), 70),
        ("nvfp4", replace(PACKED, num_experts=16), 70),
    ],
    ids=["mma", "narrow tiles", "wide FP8 tiles", "wide FP4 tiles"],
)
def test_the_per_expert_forms_serve_a_popular_expert_and_leave_padding_alone(
    format, shape, num_rows, triton_kernels, triton_device, monkeypatch
):
    """Every token chooses the same two of many experts, and unwritten memory holds NaN."""
    rig = rig_for(shape, triton_device, format)
    batch, _ = rig.batch(Step((0,) * num_rows, num_padding=3))
    x = torch.randn(num_rows, shape.hidden_size, device=triton_device)
    ids = torch.tensor([[shape.num_experts - 1, 4]] * num_rows, device=triton_device).int()
    routing = Routing(x.bfloat16(), ids, torch.rand(num_rows, 2, device=triton_device))
    actual, expected = x.clone(), x.clone()
    ReferenceKernels().experts_add(expected, routing, rig.experts, batch, 1.0)

    def new_junk(like, *size, **options):
        return like.new_full(size, math.nan if like.is_floating_point() else 0, **options)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_junk)
    triton_kernels.experts_add(actual, routing, rig.experts, batch, 1.0)
    assert row_error((actual - x)[:-3], (expected - x)[:-3]) <= TOLERANCE
    assert torch.equal(actual[-3:], x[-3:])


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_crowded_fp8_experts_take_mma_tiles_of_16_tokens_and_tails_of_8(
    format, triton_kernels, triton_device
):
    rig = rig_for(replace(PACKED, hidden_size=2080, num_experts=4), triton_device, format)
    batch, _ = rig.batch(Step((0,) * 25))
    x = torch.randn(25, 2080, device=triton_device)
    ids = torch.tensor([[3, 0]] * 16 + [[3, 1]] * 8 + [[3, 2]], device=triton_device).int()
    routing = Routing(x.bfloat16(), ids, torch.rand(25, 2, device=triton_device))
    kernels, actual, expected = triton_kernels.with_tiles({}), 0 * x, 0 * x
    kernels.experts_add(actual, routing, rig.experts, batch, 1.0)
    ReferenceKernels().experts_add(expected, routing, rig.experts, batch, 1.0)
    assert row_error(actual, expected) <= TOLERANCE
    assert ("mma", 16, 8) in {(t.form, t.tokens, t.tail) for t in kernels.launch.chosen.values()}


@pytest.mark.parametrize(("first", "second"), [("fp8", "nvfp4"), ("nvfp4", "bf16")])
def test_gate_and_up_may_have_another_format_than_down(
    first, second, triton_kernels, triton_device
):
    """Their rules then choose tiles of different sizes, and a popular expert fills the larger."""
    shape = replace(EVEN, num_experts=16)
    gate_up, down = (rig_for(shape, triton_device, name).experts for name in (first, second))
    experts, batch = replace(gate_up, down=down.down), Step((0,) * 12).blank_batch(triton_device)
    x = torch.randn(12, shape.hidden_size, device=triton_device)
    ids = torch.tensor([[0, 1 + t % 2] for t in range(12)], device=triton_device).int()
    routing, actual, expected = Routing(x.bfloat16(), ids, torch.rand_like(x[:, :2])), 0 * x, 0 * x
    triton_kernels.experts_add(actual, routing, experts, batch, 1.0)
    ReferenceKernels().experts_add(expected, routing, experts, batch, 1.0)
    assert row_error(actual, expected) <= TOLERANCE


@pytest.mark.parametrize(
    ("format", "has_shared", "by_mma"),
    [("nvfp4", False, True), ("mxfp4", False, True), ("fp8", False, False), ("nvfp4", True, False)],
)
def test_one_tokens_fp4_gate_and_up_take_mmas_on_hopper_unless_an_expert_is_shared(
    format, has_shared, by_mma, triton_kernels, triton_device
):
    shape = replace(HYBRID if has_shared else PACKED, hidden_size=2048)
    ops = rig_for(shape, triton_device, format).ops(Step((0,)))
    kernels = with_card(triton_kernels, is_hopper=True).with_tiles({})
    assert error_of(ops["mixed experts" if has_shared else "experts"], kernels) <= TOLERANCE
    assert any(tile.form == "mma" for tile in kernels.launch.chosen.values()) == by_mma


def test_one_row_takes_mmas_only_in_an_fp4_head(triton_kernels, triton_device):
    def tile(num_rows, format):
        return projection(1, num_rows, 2048, FORMATS[format], make_card("", (9, 0), 132, 2**17))

    assert tile(12288, "nvfp4").form == tile(248320, "fp8").form == "per_token"
    head = tile(248320, "nvfp4")
    assert head == Tile(16, 512, tokens=8, warps=2, form="mma")
    rig = rig_for(replace(PACKED, hidden_size=2048), triton_device, "nvfp4")
    name = tile_name(projection, 1, 22, 2048, FORMATS["nvfp4"], triton_kernels.launch.card)
    kernels = triton_kernels.with_tiles({name: head})
    assert error_of(rig.ops(Step((0,)))["norm + head"], kernels) <= TOLERANCE
    assert head in kernels.launch.chosen.values()


@pytest.mark.parametrize("format", sorted(FORMATS))
def test_a_shared_expert_has_a_slice_beside_the_shallowest_mma_tile(format):
    routed, shared = (rig_for(EVEN, torch.device("meta"), name).qkv for name in ("nvfp4", format))
    assert shared_depth(Tile(depth=64, form="mma"), routed, shared) == 512 // shared.format.bits


@pytest.mark.parametrize("op", ["norm + qkv", "output + residual"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_one_split_tile_takes_a_full_batch(format, op, triton_kernels, triton_device):
    shape = replace(PACKED, hidden_size=256, num_heads=8, num_kv_heads=2)
    kernels = with_card(triton_kernels, num_sms=16)
    project = rig_for(shape, triton_device, format).ops(Step((0,) * 100))[op]
    assert error_of(project, kernels) <= TOLERANCE
    assert (128, 128, 2) in {(t.rows, t.tokens, t.splits) for t in kernels.launch.chosen.values()}


@pytest.mark.parametrize("op", ["norm + qkv", "output + residual"])
@pytest.mark.parametrize(("format", "tokens"), [("fp8", 128), ("mxfp8", 128), ("nvfp4", 256)])
def test_a_short_prefill_splits_packed_sums_to_fill_the_card(
    format, tokens, op, triton_kernels, triton_device
):
    shape = replace(PACKED, hidden_size=256, num_heads=8)
    kernels = with_card(triton_kernels, num_sms=10)
    project = rig_for(shape, triton_device, format).ops(Step((), ((0, 150),)))[op]
    assert error_of(project, kernels) <= TOLERANCE
    assert [t.tokens for t in kernels.launch.chosen.values() if t.splits > 1] == [tokens]


@pytest.mark.parametrize("scale", [0.0, 1e-38, -1e-3, 1e4])
def test_a_wide_tile_takes_any_block_scale(scale, triton_kernels, triton_device):
    """Its one accumulator is divided by each block's scale."""
    rig = rig_for(replace(PACKED, hidden_size=384, num_heads=12), triton_device, "fp8")
    rig.output.scales.diagonal().fill_(scale)
    kernels = with_card(triton_kernels, num_sms=2)
    assert error_of(rig.ops(Step((), ((0, 200),)))["output + residual"], kernels) <= TOLERANCE
    assert [tile.tokens for tile in kernels.launch.chosen.values()] == [128]


@pytest.mark.parametrize(
    ("moe_kernel", "step"),
    [("grouped", Step((0, 0, 0))), ("warp", Step((0,) * 131)), ("warp", Step((), ((0, 530),)))],
    ids=["grouped decode", "many rows per expert", "two rounds of grouping"],
)
def test_experts_match_their_twin(moe_kernel, step, triton_kernels, triton_device):
    experts = rig_for(EVEN, triton_device).ops(step)["experts"]
    actual = experts(replace(triton_kernels, moe_kernel=moe_kernel))
    torch.testing.assert_close(actual, experts(ReferenceKernels()), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("junk", [math.nan, math.inf, 0.0])
def test_routing_gives_valid_experts_for_any_input(junk, triton_kernels, triton_device):
    rig = rig_for(AWKWARD, triton_device)
    batch, _ = rig.batch(Step((0, 0, 0)))
    x = torch.randn(3, AWKWARD.hidden_size, device=triton_device)
    clean = triton_kernels.route(x, rig.norm, rig.router, batch, None)
    x[1] = junk
    routing = triton_kernels.route(x, rig.norm, rig.router, batch, None)
    assert len(set(routing.ids[1].tolist()) & set(range(AWKWARD.num_experts))) == AWKWARD.top_k
    assert torch.equal(routing.gates[::2], clean.gates[::2])


@pytest.mark.parametrize(
    "step", [*(Step((0,) * n) for n in (3, 17, 65)), Step((), ((0, 5),))], ids=str
)
def test_a_nan_token_spoils_no_other(step, triton_kernels, triton_device):
    rig = rig_for(EVEN, triton_device)
    batch, _ = rig.batch(step)
    x = torch.randn(len(batch.slots), EVEN.hidden_size, device=triton_device)
    ids = torch.tensor([[0, 1]] * len(x), dtype=torch.int32, device=triton_device)
    routing = Routing(x.bfloat16(), ids, torch.ones_like(ids, dtype=torch.float32))
    routing.hidden[0] = math.nan
    triton_kernels.experts_add(x, routing, rig.experts, batch, 1.0)
    assert x[0].isnan().all() and x[1:].isfinite().all()


class Faulty(ReferenceKernels):
    """A slightly wrong last row, a repeated expert, and a result that changes between runs."""

    def attend(self, *args):
        out = super().attend(*args)
        out[-1] *= 1.03
        return out

    def route(self, *args):
        routing = super().route(*args)
        routing.ids[0, 1] = routing.ids[0, 0]
        return routing

    def project_add(self, x, *args):
        super().project_add(x, *args)
        x += 1e-5 * torch.randn_like(x)


class Nudged(ReferenceKernels):
    """As right as the twin, but for FP32's last bits."""

    def attend(self, qkv, rope, *args):
        return super().attend(qkv, replace(rope, table=rope.table * (1 + 3e-7)), *args)


def test_the_comparison_does_not_depend_on_how_a_tie_is_rounded():
    rig = rig_for(replace(AWKWARD, head_dim=128, rotary_dim=128), torch.device("cpu"))
    assert error_of(rig.ops(Step((), ((0, 600),)))["rope + attention"], Nudged()) < 3e-4


def test_the_comparison_catches_faults():
    results = rig_for(EVEN, torch.device("cpu")).compare(Faulty(), Step(tuple(range(40))))
    failed = {result.op for result in results if not result.passed}
    assert failed == {"rope + attention", "routing", "output + residual"}


@dataclass(frozen=True)
class Forgetful(ReferenceKernels):
    """Right outputs, from a step that leaves the wrong states."""

    change: object = None

    def deltanet(self, qkvz, ba, rule, state, batch):
        out = super().deltanet(qkvz, ba, rule, replace(state, pool=state.pool.clone()), batch)
        super().deltanet(qkvz, ba, rule, state, self.change(batch))
        return out


@pytest.mark.parametrize(
    ("step", "change"),
    [
        (Step((), ((9, 30),)), lambda batch: replace(batch, snapshots=())),
        (Step((), ((9, 30),)), lambda batch: replace(batch, snapshots=((30, 1),))),
        (Step((9,), num_drafts=2), lambda batch: replace(batch, has_drafts=False)),
        (Step((9,), num_drafts=2), lambda batch: replace(batch, accepted=None)),
        (Step((9, 0), num_padding=1), lambda batch: replace(batch, num_live=batch.num_live + 1)),
    ],
    ids=["no snapshot", "a late snapshot", "drafts taken", "none accepted", "padding taken"],
)
def test_the_comparison_catches_a_wrong_state(step, change):
    results = rig_for(HYBRID, torch.device("cpu")).compare(Forgetful(change=change), step, 1)
    assert [result.op for result in results if not result.passed] == ["deltanet"]
