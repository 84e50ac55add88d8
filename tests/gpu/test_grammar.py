"""Grammars with CUDA graphs, on two layers of the Qwen3-30B-A3B shape and a byte tokenizer."""

import shutil

import pytest
import torch

from support.checkpoints import CONFIGS, write_byte_tokenizer
from support.driving import run
from tests.engine.masks.test_grammar import SAMPLINGS, assert_fits_schema, constrained, free
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions

pytestmark = pytest.mark.gpu


def without_waiting(function):
    def call(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return function(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return call


def test_masks_apply_to_replayed_graphs_without_waiting_for_the_gpu(tmp_path):
    shutil.copy(CONFIGS / "Qwen3-30B-A3B" / "config.json", tmp_path)
    write_byte_tokenizer(tmp_path)
    layers = {"num_hidden_layers": 2}
    engine = start_engine(
        EngineOptions(tmp_path, layers, load_format="dummy", max_num_seqs=16, max_total_tokens=4096)
    )
    runner = engine.runner
    assert runner.graphs
    runner.launch, runner.sample = without_waiting(runner.launch), without_waiting(runner.sample)
    requests = [constrained(str(i), sampling=SAMPLINGS[i % 3]) for i in range(21)]
    plain, *outputs = run(engine, free(), *requests)
    assert plain[-1].finish_reason == "length"
    for deltas in outputs:
        assert_fits_schema(tmp_path, deltas)
