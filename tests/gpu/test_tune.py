import math

import pytest
import torch

from support.checkpoints import CONFIGS
from warpdecode.cli import tune
from warpdecode.kernels import triton_ops
from warpdecode.kernels.runtime.card import read_card
from warpdecode.kernels.runtime.tiles import tile_name
from warpdecode.kernels.warp_decode import tiles
from warpdecode.options import EngineOptions
from warpdecode.weights.formats import PLAIN

pytestmark = pytest.mark.gpu


def test_the_winning_tile_is_checked_saved_and_then_used(tmp_path, monkeypatch):
    """Every candidate really runs, but the winner is rigged, so no timing decides this test."""
    rule = (tiles.mma_down, 4, 768, PLAIN, read_card(torch.device("cuda")))
    assert tiles.mma_down(*rule[1:]).warps != 4
    name, measure = tile_name(*rule), tune._Timer.measure

    def rigged(timer, tuned):
        wanted = name in tuned and tuned[name].warps == 4
        return math.inf if math.isinf(measure(timer, tuned)) else 1 if wanted else 2

    monkeypatch.setattr(tune._Timer, "measure", rigged)
    for module in (tune, triton_ops):
        monkeypatch.setattr(module, "tuned_path", lambda _: tmp_path / "tiles.json")
    tune.run_tune(EngineOptions(CONFIGS / "Qwen3-30B-A3B"), [32])
    launch = triton_ops.TritonKernels.for_gpu(torch.device("cuda")).launch
    assert launch.tuned.keys() == {name} and launch.tile(*rule).warps == 4
