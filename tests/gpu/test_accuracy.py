"""Four layers of the full Qwen3-30B-A3B width, against Transformers in float32."""

import shutil
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from support.checkpoints import CONFIGS
from support.driving import forced_logits, median_error, random_tokens, run
from warpdecode.engine.engine import Engine
from warpdecode.engine.runner.pending import PendingStep
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import DEFAULT_BATCHED_TOKENS, EngineOptions
from warpdecode.protocol import Request

pytestmark = pytest.mark.gpu
PROMPT_LENGTH, NUM_DECODED = 16, 256
ROWS = [random_tokens(PROMPT_LENGTH + NUM_DECODED, seed, 151936) for seed in range(64)]
# Two steps, each long enough for the TMA kernels and for cuDNN. The second attends to a prefix.
STEP = DEFAULT_BATCHED_TOKENS["cuda"]
LONG_PROMPT = random_tokens(STEP + 3000, 0, 151936)
STRIDE = 8  # The long prompt's logits are compared at every 8th position.
# The errors are medians, because a near-tie in a router flips an expert in any BF16 run.
ALLOWANCE = 1.1


@torch.no_grad()
def decoded_logits(model):
    parts = torch.tensor(ROWS, device="cuda").split(16)
    return torch.cat([model(part, logits_to_keep=NUM_DECODED).logits for part in parts])


@torch.no_grad()
def prefilled_logits(model):
    """In pieces, since attention in float32 may hold a score for every pair of tokens."""
    cache, logits = None, []
    for piece in torch.tensor([LONG_PROMPT], device=model.device).split(2048, dim=1):
        kept = torch.arange(0, piece.shape[1], STRIDE, device=model.device)
        output = model(piece, past_key_values=cache, use_cache=True, logits_to_keep=kept)
        cache = output.past_key_values
        logits.append(output.logits[0])
    return torch.cat(logits)


class Logits(NamedTuple):
    decoded: torch.Tensor
    prefilled: torch.Tensor


class Contest(NamedTuple):
    """Our engine, and Transformers' logits in float32 and in BF16, all on the same weights."""

    engine: Engine
    exact: Logits
    rounded: Logits


@pytest.fixture(scope="module")
def contest(tmp_path_factory):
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
    rounded = Logits(decoded_logits(model), prefilled_logits(model))
    model.set_experts_implementation("eager")
    model.float()
    exact = Logits(decoded_logits(model), prefilled_logits(model))
    del model
    torch.cuda.empty_cache()
    engine = start_engine(
        EngineOptions(folder, max_total_tokens=32768, enable_prefix_caching=False)
    )
    shutil.rmtree(folder)
    return Contest(engine, exact, rounded)


def errors(contest, batch_size):
    exact, rounded = contest.exact.decoded[:batch_size], contest.rounded.decoded[:batch_size]
    ours = forced_logits(contest.engine, ROWS[:batch_size], PROMPT_LENGTH)[:, 1:]
    return median_error(ours, exact), median_error(rounded, exact)


@pytest.mark.parametrize("batch_size", [1, 3, 17, 64])
def test_decode_is_as_close_to_float32_as_transformers_bfloat16(contest, batch_size):
    ours, theirs = errors(contest, batch_size)
    print(f"batch {batch_size}: median logit error {ours:.2e}, Transformers' BF16 {theirs:.2e}")
    assert ours <= ALLOWANCE * theirs


def test_zeroed_experts_fail_that_comparison(contest):
    downs = [layer.ffn.experts.down.data for layer in contest.engine.runner.model.weights.layers]
    saved = [down.clone() for down in downs]
    torch._foreach_zero_(downs)
    ours, theirs = errors(contest, 3)
    torch._foreach_copy_(downs, saved)
    print(f"zeroed experts: median logit error {ours:.2e}, Transformers' BF16 {theirs:.2e}")
    assert ours > ALLOWANCE * theirs


def our_prefilled_logits(engine):
    """Score the long prompt, and keep the logits in place of their log-probabilities."""
    logits = []

    def keep(step, index, positions, scored):
        assert positions.start % STRIDE == 0
        logits.append(scored[::STRIDE].clone())

    with mock.patch.object(PendingStep, "score", keep):
        run(engine, Request("long", LONG_PROMPT, 0, num_logprobs=0, score_prompt=True))
    return torch.cat(logits)


def test_a_long_prefill_through_tma_and_cudnn_is_as_close(contest, monkeypatch):
    from triton.tools.tensor_descriptor import TensorDescriptor

    runner, launched = contest.engine.runner, set()
    kernels = runner.model.kernels

    def spy(kernel, *args, **options):
        launched.add((kernel.__name__, any(isinstance(arg, TensorDescriptor) for arg in args)))
        kernels.launch.run(kernel, *args, **options)

    spying = replace(kernels, launch=replace(kernels.launch, run=spy))
    monkeypatch.setattr(runner, "model", replace(runner.model, kernels=spying))
    logits = our_prefilled_logits(contest.engine)
    boundary = STEP // STRIDE
    for name, rows in (("first", slice(boundary)), ("second", slice(boundary, None))):
        exact = [contest.exact.prefilled[rows]]
        ours = median_error([logits[rows]], exact)
        theirs = median_error([contest.rounded.prefilled[rows]], exact)
        print(f"{name} step: median logit error {ours:.2e}, Transformers' BF16 {theirs:.2e}")
        assert ours <= ALLOWANCE * theirs, name
    card = kernels.launch.card
    assert (("_fold_kernel", False) in launched) == card.has_cudnn_attention
    with_tma = {("_grouped_gate_up_kernel", True), ("_grouped_down_kernel", True)}
    assert (with_tma <= launched) == card.has_tma
