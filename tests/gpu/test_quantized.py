"""Quantised activations at real widths. Before Blackwell, Triton emulates the block-scaled MMA."""

from dataclasses import replace

import pytest
import torch
import triton

from support.checkpoints import CONFIGS
from support.driving import forced_logits, median_error
from support.fp8 import SETTINGS
from tests.gpu.test_engine import HYBRID, gpu_engine, rows
from tests.kernels.gemm.test_scaled import emulated
from warpdecode.check.compare import compare_quantized
from warpdecode.check.models import SHAPES, dry_run, random_layers, random_model
from warpdecode.check.steps import Step
from warpdecode.cli.check import check_activations
from warpdecode.engine.startup import activations
from warpdecode.model.config import load_config
from warpdecode.model.transformer import SHORT_PREFILL
from warpdecode.weights.formats import FORMATS, PLAIN

pytestmark = pytest.mark.gpu
QUANTIZING = {"_quantize_kernel", "_scaled_matmul_kernel"}


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ("Qwen3-30B-A3B", "fp8"),
        ("Qwen3.6-35B-A3B", "fp8"),
        ("Qwen3.6-35B-A3B", "fp8-channel"),
        *(pytest.param("Qwen3-30B-A3B", n, marks=emulated) for n in ("mxfp8", "mxfp4", "nvfp4")),
    ],
)
def test_each_op_matches_its_twin_and_repeats(shape, name, triton_kernels, triton_device):
    torch.manual_seed(0)
    config, steps = replace(SHAPES[shape], vocab_size=16), [Step.prompt(300), Step.prompt(2047)]
    model = random_model(config, FORMATS[name], triton_kernels, triton_device)
    model = replace(model, quantized=frozenset({name}))
    with triton_kernels.compiling() as compilers:
        dry_run(replace(model, kernels=compilers), steps, ())
    results = list(compare_quantized(model, steps))
    wanted = {f"{op} in {name}" for op in ("norm + qkv", "output + residual", "experts")}
    assert wanted <= {result.op for result in results}
    assert not [str(result) for result in results if not result.passed]


@pytest.mark.parametrize("options", [{}, HYBRID], ids=["30B", "hybrid"])
def test_only_an_engines_long_prefill_quantises(options, monkeypatch):
    """The times are rigged, so that on Blackwell none decides this test."""
    monkeypatch.setattr(activations, "graph_microseconds", rigged(activations.graph_microseconds))
    overrides = {"num_hidden_layers": 4, "quantization_config": SETTINGS}
    engine = gpu_engine(**options | {"hf_overrides": overrides, "max_draft_tokens": 0})
    runner, run, launched, compiled = engine.runner, triton.JITFunction.run, set(), []
    assert "quantised activations" in engine.info.kernel_path

    def record(kernel, *args, **named):
        launched.add(kernel.fn.__name__)
        return run(kernel, *args, **named)

    def logits(length):
        launched.clear()
        return forced_logits(engine, rows(1, length + 3), length)

    monkeypatch.setattr(triton.JITFunction, "run", record)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **c: compiled.append(c))
    replayed, runner.graphs = logits(900), None
    long = logits(900)
    assert launched >= QUANTIZING and torch.equal(long, replayed)
    short = logits(SHORT_PREFILL)
    assert launched and launched.isdisjoint(QUANTIZING) and not compiled
    runner.model = replace(runner.model, quantized=frozenset())
    assert torch.equal(logits(SHORT_PREFILL), short)
    assert 0 < median_error(long, logits(900)) < 0.05  # One rounding to E4M3 costs about 0.03.


@pytest.mark.parametrize(("name", "num_ranks"), [("Qwen3.6-35B-A3B", 4), ("Qwen3-30B-A3B", 2)])
def test_a_rank_chooses_them_for_its_shard(name, num_ranks, triton_kernels, monkeypatch, caplog):
    monkeypatch.setattr(activations, "graph_microseconds", rigged(activations.graph_microseconds))
    config = load_config(CONFIGS / name, {"quantization_config": SETTINGS})
    model = random_layers(config, PLAIN, triton_kernels, torch.device("cuda", 0), num_ranks)
    chosen = activations.choose_activations(
        model, [Step((9,)), Step.prompt(511), Step.prompt(4095)]
    )
    assert chosen.quantized == {"fp8"}, caplog.text


def test_check_tries_them_and_says_what_start_up_would_choose(
    triton_kernels, triton_device, capsys
):
    assert check_activations(triton_kernels, SHAPES["Qwen3-30B-A3B"], FORMATS["fp8"], triton_device)
    assert "the quantised kernels match" in capsys.readouterr().out


def rigged(measure):
    """Each call really runs, and the second, which is of the quantised kernels, wins."""
    times = iter([2, 1])
    return lambda *args, **named: measure(*args, **named) and next(times)
