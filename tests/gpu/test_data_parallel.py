"""Two engines of the real command, which share one card."""

import json
import os
import shutil

import httpx
import pytest

from support.checkpoints import CONFIGS, write_byte_tokenizer
from support.serving import serving
from tests.cli.test_data_parallel import of_each, over_http

pytestmark = pytest.mark.gpu


def test_two_engines_on_one_card_serve_through_their_graphs(tmp_path, monkeypatch):
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"{card},{card}")
    shutil.copyfile(CONFIGS / "Qwen3-30B-A3B" / "config.json", tmp_path / "config.json")
    write_byte_tokenizer(tmp_path)
    flags = ["--device", "cuda", "-dp", "auto", "--load-format", "dummy", "--max-num-seqs", 8]
    # With one layer, an engine's weights take 2.3 GiB.
    flags += ["--max-total-tokens", 4096, "--max-num-batched-tokens", 256, "--max-draft-tokens", 7]
    with (
        serving(tmp_path, *flags, "--hf-overrides", json.dumps({"num_hidden_layers": 1})) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=120) as http,
    ):
        assert server.log.count("is serving") == 2 and "CUDA graphs" in server.log, server.log
        complete, prompts = over_http(http), [[token] * 100 for token in range(8)]
        assert [(len(ids), hits) for ids, hits in complete(prompts, 64)] == [(64, 0)] * 8
        assert [(len(ids), hits) for ids, hits in complete(prompts, 64)] == [(64, 96)] * 8
        assert min(of_each(server.metrics(), "engine_sequences_total")) > 0
        assert "is down" not in server.log, server.log
