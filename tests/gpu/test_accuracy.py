"""Four layers of the full Qwen3-30B-A3B width, against Transformers in float32."""

import shutil

import pytest
import torch

from support.checkpoints import CONFIGS
from support.driving import forced_logits, median_error, random_tokens
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions

pytestmark = pytest.mark.gpu
PROMPT_LENGTH, NUM_DECODED = 16, 256
ROWS = [random_tokens(PROMPT_LENGTH + NUM_DECODED, seed, 151936) for seed in range(64)]
# The errors are medians, because a near-tie in a router flips an expert in any BF16 run.
ALLOWANCE = 1.1


@torch.no_grad()
def decoded_logits(model):
    parts = torch.tensor(ROWS, device="cuda").split(16)
    return torch.cat([model(part, logits_to_keep=NUM_DECODED).logits for part in parts])


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    """Our engine, and Transformers' logits in float32 and in BF16, all on the same weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("wide")
    config = AutoConfig.from_pretrained(CONFIGS / "Qwen3-30B-A3B", num_hidden_layers=4)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            parameter.data.normal_(0, 0.02)
    model.save_pretrained(folder, save_original_format=False)
    rounded = decoded_logits(model)
    model.set_experts_implementation("eager")
    exact = decoded_logits(model.float())
    del model
    torch.cuda.empty_cache()
    engine = start_engine(
        EngineOptions(folder, max_total_tokens=32768, enable_prefix_caching=False)
    )
    shutil.rmtree(folder)
    return engine, exact, rounded


def errors(contest, batch_size):
    engine, exact, rounded = contest
    ours = forced_logits(engine, ROWS[:batch_size], PROMPT_LENGTH)[:, 1:]
    return median_error(ours, exact[:batch_size]), median_error(
        rounded[:batch_size], exact[:batch_size]
    )


@pytest.mark.parametrize("batch_size", [1, 3, 17, 64])
def test_decode_is_as_close_to_float32_as_transformers_bfloat16(contest, batch_size):
    ours, theirs = errors(contest, batch_size)
    print(f"batch {batch_size}: median logit error {ours:.2e}, Transformers' BF16 {theirs:.2e}")
    assert ours <= ALLOWANCE * theirs


def test_zeroed_experts_fail_that_comparison(contest):
    downs = [layer.ffn.experts.down.data for layer in contest[0].runner.model.weights.layers]
    saved = [down.clone() for down in downs]
    torch._foreach_zero_(downs)
    ours, theirs = errors(contest, 3)
    torch._foreach_copy_(downs, saved)
    print(f"zeroed experts: median logit error {ours:.2e}, Transformers' BF16 {theirs:.2e}")
    assert ours > ALLOWANCE * theirs
