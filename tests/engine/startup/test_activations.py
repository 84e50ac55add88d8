"""Start-up uses quantised activations only where they are right and faster, and says why."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from triton.runtime.errors import OutOfResources

from tests.kernels.rig import Rig, hybrid, shape_of
from warpdecode.check.compare import Result
from warpdecode.check.models import random_layers
from warpdecode.check.steps import Step
from warpdecode.engine.startup import activations
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.kernels.runtime.card import make_card
from warpdecode.kernels.runtime.launch import Launcher
from warpdecode.kernels.triton_ops import TritonKernels
from warpdecode.model.parallel import Rank
from warpdecode.model.quantization import StoredQuantization
from warpdecode.weights.formats import FORMATS, PLAIN

SHAPE = shape_of(128, 2, 1, 64, num_experts=2, top_k=2, expert_width=128, vocab_size=16)
SHAPE = hybrid(SHAPE, 1, 2, 64, num_layers=2, max_positions=512)


@dataclass(frozen=True)
class Gpu(ReferenceKernels):
    """The twins, in the place of a card's kernels."""

    capability: tuple[int, int] = (9, 0)
    fault: str = ""

    @property
    def launch(self):
        return SimpleNamespace(card=make_card("card", self.capability, 1, 1))

    def compiling(self):
        return nullcontext(ReferenceKernels())

    def project_add(self, x, hidden, weight, scale, upcoming):
        if weight.quantizes and self.fault == "resources":
            raise OutOfResources(1024, 512, "tensor memory")
        if weight.quantizes and self.fault == "compiler":
            raise RuntimeError("PassManager::run failed")
        super().project_add(x, hidden, weight, scale, upcoming)
        if weight.quantizes and self.fault in ("wrong", "race"):
            x[-1] += 1 if self.fault == "wrong" else 1e-4 * torch.rand(())


class Outvoted(Rank):
    def minimum(self, value, device):
        return 0


def model_in(name, kernels, shape=SHAPE):
    torch.manual_seed(0)
    shape = replace(shape, quantization=StoredQuantization(quantized_inputs=frozenset({name})))
    return replace(Rig(shape, torch.device("cpu"), FORMATS[name]).model, kernels=kernels)


@pytest.fixture
def choose(monkeypatch):
    """Returns the names of the formats chosen, and the log. The times are rigged."""
    monkeypatch.setattr(activations, "dry_run", lambda *_: None)

    def choose(model, times=(20, 10), num_rows=257):
        left, log = list(times), []
        monkeypatch.setattr(
            activations, "graph_microseconds", lambda run, **_: (run(), 2 * left.pop(0))[1]
        )
        steps = [Step.prompt(3), Step.prompt(num_rows)]
        chosen = activations.choose_activations(model, steps, lambda *line: log.append(line))
        return chosen.quantized, log

    return choose


@pytest.mark.parametrize(("name", "capability"), [("fp8", (9, 0)), ("nvfp4", (10, 3))])
def test_kernels_that_match_and_win_are_used(choose, name, capability):
    chosen, [(level, line)] = choose(model_in(name, Gpu(capability=capability)))
    assert chosen == {name} and level == logging.INFO
    assert f"in {name} take quantised" in line and "257 take 10 µs a layer against 20" in line


def test_kernels_that_are_slower_here_or_on_another_rank_are_not(choose):
    assert choose(model_in("fp8", Gpu()), times=(10, 11))[0] == {"fp8"}  # On Hopper they win.
    model = model_in("fp8", Gpu(capability=(10, 0)))
    chosen, [(level, line)] = choose(model, times=(10, 11))
    assert not chosen and level == logging.INFO and "take BF16" in line and "11 µs" in line
    chosen, [(_, line)] = choose(replace(model, rank=Outvoted()))
    assert not chosen and "not on every rank" in line


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "output + residual in fp8 at prefill of 257 differs from its PyTorch twin"),
        ("race", "run to run"),
        ("resources", "out of resource"),
        ("compiler", "PassManager"),
    ],
)
def test_faulty_kernels_are_left_out_with_a_warning(choose, fault, reason):
    chosen, [(level, line)] = choose(model_in("fp8", Gpu(fault=fault)))
    assert not chosen and level == logging.WARNING and reason in line


def test_what_the_kernels_cannot_take_is_named(choose):
    uncalibrated = model_in("nvfp4", Gpu(capability=(10, 0)))
    uncalibrated.weights.layers[0].mixer.output.input_scale.zero_()
    cases = [
        (model_in("mxfp8", Gpu()), 257, "on this GPU"),
        (model_in("fp8", Gpu(capability=(8, 9))), 257, "on this GPU"),
        (model_in("fp8", Gpu(capability=(12, 0))), 257, "on this GPU"),
        (model_in("fp8", Gpu()), 256, "more than 256 rows"),
        (model_in("fp8", Gpu(), replace(SHAPE, expert_width=96)), 257, "64 does not divide"),
        (uncalibrated, 257, "no input_scale"),
    ]
    for model, num_rows, reason in cases:
        chosen, [(level, line)] = choose(model, num_rows=num_rows)
        assert not chosen and level == logging.INFO and reason in line


@pytest.mark.parametrize("num_ranks", [2, 4])
def test_a_rank_tries_them_on_its_own_shard(num_ranks, monkeypatch):
    """With the Triton kernels' host code, which finds the heads from the shard and its cache."""
    declared = StoredQuantization("fp8", ((128, 128),), quantized_inputs=frozenset({"fp8"}))
    shape = shape_of(128, 8, 4, 128, num_experts=2, top_k=2, expert_width=512, vocab_size=16)
    card = make_card("card", (9, 0), 132, 2**17)
    kernels = TritonKernels(Launcher(card, run=lambda *_, **__: None))
    config = replace(shape, quantization=declared)
    model = random_layers(config, PLAIN, kernels, torch.device("cpu"), num_ranks)
    monkeypatch.setattr(TritonKernels, "compiling", lambda self: nullcontext(self))
    monkeypatch.setattr(activations, "compare_quantized", lambda _, s: [Result("", s[0], 0, True)])
    monkeypatch.setattr(activations, "graph_microseconds", lambda run, **_: len(run()))
    assert activations.choose_activations(model, [Step.prompt(257)]).quantized == {"fp8"}


def test_a_model_that_declares_nothing_is_left_alone(choose):
    assert choose(Rig(SHAPE, torch.device("cpu"), FORMATS["fp8"]).model) == (set(), [])
