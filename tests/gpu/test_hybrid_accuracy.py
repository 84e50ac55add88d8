"""Four layers of the full Qwen3.6-35B-A3B width, against Transformers in float32.

The weights make the state matter. The errors are medians, as in test_accuracy.py.
"""

import shutil

import pytest
import torch

from support.checkpoints import CONFIGS, fill_hybrid
from support.driving import forced_logits, median_error, random_tokens
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions

pytestmark = pytest.mark.gpu
DEVICE, NUM_DECODED = "cuda", 96
# By batch size and prompt length. The long prompt takes five steps, so its state is carried over.
CASES = {
    (batch, length): [random_tokens(length + NUM_DECODED, seed, 248320) for seed in range(batch)]
    for batch, length in ((1, 16), (3, 150), (17, 70), (1, 33000))
}


@torch.no_grad()
def last_logits(model, rows):
    """In pieces, since attention in float32 may hold a score for every pair of tokens."""
    cache = None
    for piece in torch.tensor(rows, device=DEVICE).split(2048, dim=1):
        output = model(piece, past_key_values=cache, use_cache=True, logits_to_keep=NUM_DECODED + 1)
        cache = output.past_key_values
    return output.logits


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(CONFIGS / "Qwen3.6-35B-A3B").text_config
    config.num_hidden_layers, config.layer_types = 4, config.layer_types[:4]
    return contest_of(config, CASES, tmp_path_factory.mktemp("wide"))


def contest_of(config, cases, folder):
    """Our engine, and Transformers' logits in float32 and in BF16, all on the same weights."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        fill_hybrid(name, parameter.data)
    model.save_pretrained(folder, save_original_format=False)
    rounded = {case: last_logits(model, rows) for case, rows in cases.items()}
    model.set_experts_implementation("eager")
    model.float()
    exact = {case: last_logits(model, rows) for case, rows in cases.items()}
    del model
    torch.cuda.empty_cache()
    engine = start_engine(EngineOptions(folder, max_total_tokens=2**17))
    shutil.rmtree(folder)
    return engine, cases, exact, rounded


def errors(contest, case):
    engine, cases, exact, rounded = contest
    ours = median_error(forced_logits(engine, cases[case], case[1]), exact[case])
    theirs = median_error(rounded[case], exact[case])
    print(f"{case}: median logit error {ours:.2e}, Transformers' BF16 {theirs:.2e}")
    return ours, theirs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_logits_are_as_close_to_float32_as_transformers_bfloat16(contest, case):
    ours, theirs = errors(contest, case)
    assert ours <= theirs


def test_a_state_lost_after_the_prompt_fails_that_comparison(contest, monkeypatch):
    runner = contest[0].runner
    launch = runner.launch

    def forgetting(plan):
        if (chunk := plan.chunks[0]).positions.start == 33000:
            runner.cache.unflatten(2, (-1, 16))[:, :, chunk.seq.state] = 0
        return launch(plan)

    monkeypatch.setattr(runner, "launch", forgetting)
    ours, theirs = errors(contest, (1, 33000))
    assert ours > 2 * theirs
