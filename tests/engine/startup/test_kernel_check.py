"""The comparison at start-up, with the Triton kernels in the interpreter or a stand-in for them."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace

import pytest
import torch
import triton.language as tl

from support.checkpoints import write_tiny
from support.driving import cpu_engine
from warpdecode.check.compare import compare
from warpdecode.engine.runner.runner import Runner
from warpdecode.engine.startup import kernel_check
from warpdecode.engine.startup.kernel_check import check_kernels, precompile, startup_steps
from warpdecode.engine.startup.warmup import warm_up
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.warp_decode import per_token
from warpdecode.model import load
from warpdecode.model.parallel import Rank
from warpdecode.protocol import StartupError

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu covers a GPU")
ROUNDING = ReferenceKernels(torch.bfloat16)


@pytest.fixture(autouse=True)
def short_contexts(monkeypatch):
    monkeypatch.setattr(kernel_check, "_CONTEXT", 40)
    monkeypatch.setattr(kernel_check, "_LONG_PREFIX", 70)


def runner_of(folder, kernels, num_slots=4, max_rows_with_drafts=0, **options):
    model = cpu_engine(folder, dtype="bfloat16", **options).runner.model
    return Runner(replace(model, kernels=kernels), num_slots, max_rows_with_drafts)


@dataclass(frozen=True)
class Faulty(ReferenceKernels):
    """One op goes wrong in one row, at one size of step."""

    op: str = ""
    num_rows: int = 3
    fault: object = lambda row: row.mul_(1.2)

    def spoil(self, op, out):
        if op == self.op and len(out) == self.num_rows:
            self.fault(out[-1])
        return out

    def norm_project(self, x, norm, weight, dtype, *args):
        op = "head" if dtype == torch.float32 else "qkv"
        return self.spoil(op, super().norm_project(x, norm, weight, dtype, *args))

    def project_add(self, x, *args):
        super().project_add(x, *args)
        self.spoil("output", x)

    def attend(self, qkv, rope, cache, batch, *args):
        out = self.spoil("attention", super().attend(qkv, rope, cache, batch, *args))
        if self.op == "cache":
            cache.entries[0, 0] = 0
        return out

    def deltanet(self, *args):
        return self.spoil("deltanet", super().deltanet(*args))

    def route(self, *args):
        routing = super().route(*args)
        self.spoil("routing", routing.gates)
        return routing

    def experts_add(self, x, routing, experts, batch, scale):
        super().experts_add(x, routing, experts, batch, scale)
        self.spoil("prefill" if batch.prefills else "decode", x)

    def sample(self, *args):
        return super().sample(*args) + (self.op == "sampling")


@pytest.mark.parametrize(
    ("op", "num_rows", "message"),
    [
        ("qkv", 1, r"norm \+ qkv in bf16 at prefill of 1"),
        ("output", 20, r"output \+ residual in bf16 at prefill of 20"),
        ("routing", 7, r"routing in bf16 at prefill of 7"),
        ("decode", 9, r"experts in bf16 at decode of 9"),
        ("prefill", 15, r"experts in bf16 at prefill of 15"),
        ("attention", 3, r"rope \+ attention at decode of 3"),
        ("attention", 20, r"rope \+ attention at prefill of 20"),
        ("cache", 1, r"rope \+ attention at decode of 1"),
        ("head", 2, r"norm \+ head in bf16 at prefill of 2"),
        ("sampling", 4, r"sampling at decode of 4"),
    ],
)
def test_one_wrong_row_is_named_with_its_op_size_and_card(qwen, op, num_rows, message):
    runner = runner_of(qwen, Faulty(op=op, num_rows=num_rows), max_rows_with_drafts=9)
    with pytest.raises(StartupError, match=f"wrong on the CPU: {message} differs from its"):
        check_kernels(runner, 20)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe")


def test_a_hybrid_model_passes_unless_deltanet_is_wrong(hybrid):
    check_kernels(runner_of(hybrid, ROUNDING, max_rows_with_drafts=9), 20)
    with pytest.raises(StartupError, match=r"deltanet at decode of 7 differs"):
        check_kernels(runner_of(hybrid, Faulty(op="deltanet", num_rows=7), 4, 9), 20)


def test_a_piece_of_a_state_that_is_all_zeros_raises_no_false_alarm(tmp_path):
    """Pieces are short here, and a sequence's first token has only zeros for its past."""
    folder = write_tiny(tmp_path, "qwen3_5_moe", head_dim=16)
    check_kernels(runner_of(folder, ROUNDING, max_rows_with_drafts=4, kv_cache_dtype="fp8"), 4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda row: row.fill_(torch.nan), "differs from its PyTorch twin by nan"),
        (lambda row: row.add_(1e-5 * torch.randn_like(row)), "changes from run to run"),
    ],
    ids=["NaN", "a race"],
)
def test_nan_and_a_changing_result_are_refused(qwen, fault, message):
    with pytest.raises(StartupError, match=f"experts in bf16 at decode of 3 {message}"):
        check_kernels(runner_of(qwen, Faulty(op="decode", fault=fault)), 8)


@pytest.mark.parametrize("scale", [0.0, 1e-6, 1e3])
def test_lopsided_weights_raise_no_false_alarm(qwen, scale):
    """Each matrix has rank one, so that a whole row of its output can cancel."""
    runner = runner_of(qwen, ROUNDING)
    weights = runner.model.weights
    for layer in weights.layers:
        for weight in (
            *layer.mixer.inputs,
            layer.mixer.output,
            layer.ffn.router.weight,
            weights.head,
        ):
            weight.data.copy_(scale * weight.data[:, :1] * weight.data[:1].sign())
        layer.ffn.experts.down.data.mul_(scale)
    check_kernels(runner, 300)


@pytest.mark.parametrize(("num_slots", "max_step_tokens"), [(1, 1), (5, 5), (600, 1100)])
def test_any_limits_pass_on_a_ranks_shard_without_the_others(qwen, num_slots, max_step_tokens):
    model, rank = runner_of(qwen, ReferenceKernels()).model, Rank(1, 2)
    loader = load.Loader(model.config, torch.bfloat16, rank=rank)
    weights = loader.dummy_weights(torch.device("cpu"))
    check_kernels(Runner(replace(model, weights=weights, rank=rank), num_slots), max_step_tokens)


@interpreted
def test_the_triton_kernels_pass_and_a_sabotaged_one_does_not(
    granite, triton_kernels, monkeypatch, caplog
):
    runner = runner_of(granite, triton_kernels, num_slots=1, kv_cache_dtype="fp8")
    with caplog.at_level(logging.INFO):
        check_kernels(runner, 1)
    assert "The kernels match their twins in 11 comparisons" in caplog.text
    add = per_token.experts_add
    monkeypatch.setattr(per_token, "experts_add", lambda *args: add(*args[:-1], 1.0))
    with pytest.raises(StartupError, match=r"experts in bf16 at decode of 1 differs"):
        check_kernels(runner, 1)


def specialized(value):
    """What Triton compiles into a kernel, of an argument that is no constant."""
    if isinstance(value, tuple):
        return tuple(map(specialized, value))
    if isinstance(value, tl.constexpr):
        return value.value
    return str(getattr(value, "dtype", type(value)))


@interpreted
@pytest.mark.parametrize(
    ("family", "quantization", "sizes"),
    [
        ("qwen3_moe", None, {}),
        ("qwen3_moe", "nvfp4", {}),
        ("qwen3_next", "fp8", {"head_dim": 256}),  # Such heads have tiles of their own for drafts.
    ],
)
def test_the_check_the_compiler_and_the_warm_up_take_the_same_variants(
    tmp_path, family, quantization, sizes, triton_kernels, monkeypatch
):
    launched = set()

    def record(kernel, grid, *args, **constants):
        launched.add((kernel.fn.__name__, specialized(args), *constants.items()))

    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # No kernel runs.
    kernels = replace(triton_kernels, launch=replace(triton_kernels.launch, run=record))
    folder = write_tiny(tmp_path, family, moe_intermediate_size=32, **sizes)
    runner = runner_of(folder, kernels, 20, 70, quantization=quantization)
    warm_up(runner, 300)
    warmed = set(launched)
    launched.clear()
    assert list(compare(runner.model, startup_steps(runner, 300), at_start_up=True))
    assert launched == warmed
    launched.clear()
    monkeypatch.setattr(type(kernels), "compiling", lambda own: nullcontext(own))
    precompile(runner, 300)
    assert launched == warmed
