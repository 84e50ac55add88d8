"""The whole model against Transformers, on tiny random checkpoints."""

from dataclasses import replace

import pytest
import torch

from support.checkpoints import edit_config, oracle, write_tiny
from support.driving import cpu_engine, forced_logits, median_error, random_tokens
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions

ROWS = [random_tokens(70, seed) for seed in range(3)]
PROMPT_LENGTH = 30
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def expected_logits(folder):
    return oracle(folder)(torch.tensor(ROWS)).logits[:, PROMPT_LENGTH - 1 :]


def assert_matches(folder, expected, **options):
    logits = forced_logits(cpu_engine(folder, **options), ROWS, PROMPT_LENGTH)
    assert expected.std() > 1
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("step_tokens", [512, 7])
def test_float32_logits_match_transformers(tiny, step_tokens):
    assert_matches(tiny, expected_logits(tiny), max_num_batched_tokens=step_tokens)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
@pytest.mark.parametrize(
    "save", [{"max_shard_size": "20KB"}, {"save_original_format": False}], ids=["sharded", "fused"]
)
def test_every_layout_loads(tmp_path, family, save):
    write_tiny(tmp_path, family, save)
    assert_matches(tmp_path, expected_logits(tmp_path))


@pytest.mark.parametrize(
    "changes",
    [
        {"norm_topk_prob": False},
        {"tie_word_embeddings": True},
        {"rope_parameters": {"rope_theta": 500.0, **YARN}},
        {"rope_parameters": {"rope_theta": 500.0, **YARN, "truncate": False, "beta_fast": 8}},
        {"rope_parameters": {"rope_theta": 500.0, **YARN, "mscale": 2.0, "mscale_all_dim": 1.0}},
        {"rope_parameters": {"rope_theta": 500.0, **YARN, "attention_factor": 0.9}},
    ],
    ids=str,
)
def test_config_variants_match_transformers(tmp_path, changes):
    write_tiny(tmp_path, "qwen3_moe", **changes)
    assert_matches(tmp_path, expected_logits(tmp_path))


def test_the_published_spelling_and_a_yarn_override_mean_the_same(tmp_path):
    write_tiny(tmp_path, "qwen3_moe", rope_parameters={"rope_theta": 500.0, **YARN})
    expected = expected_logits(tmp_path)
    old = {"rope_theta": 500, "rope_scaling": None, "num_experts": 10}
    edit_config(tmp_path, drop=["rope_parameters", "num_local_experts"], **old)
    assert_matches(tmp_path, expected, hf_overrides={"rope_scaling": YARN})


def test_bfloat16_on_the_cpu_stays_close(tiny):
    logits = forced_logits(cpu_engine(tiny, dtype="bfloat16"), ROWS, PROMPT_LENGTH)
    assert 1e-4 < median_error(logits, expected_logits(tiny)) < 0.03


def test_the_engine_runs_on_the_triton_kernels(tiny, triton_kernels, triton_device):
    options = {"device": triton_device.type, "dtype": "bfloat16", "max_num_batched_tokens": 11}
    engine = start_engine(EngineOptions(tiny, max_total_tokens=64, **options))
    if triton_device.type == "cpu":
        engine.runner.model = replace(engine.runner.model, kernels=triton_kernels)
    rows = torch.tensor(ROWS)[:2, :12]
    logits = forced_logits(engine, rows.tolist(), prompt_length=8).cpu()
    assert median_error(logits, oracle(tiny)(rows).logits[:, 7:]) < 0.03
