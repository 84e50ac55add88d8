"""At start-up, compiles every variant that the model will launch, and compares it with its twin."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from warpdecode.check.compare import TOLERANCE, compare
from warpdecode.check.models import dry_run
from warpdecode.check.steps import Step, Steps
from warpdecode.engine.runner.graphs import doubling_sizes
from warpdecode.engine.runner.runner import SCORED_ROWS, Runner
from warpdecode.engine.startup.device import describe
from warpdecode.protocol import StartupError

logger = logging.getLogger(__name__)

# Trained weights can have one direction that outweighs the rest, so that rounding errors do not
# average out over a row as they do with random ones.
LIMIT = 2 * TOLERANCE
_MOST_DECODE_ROWS, _MOST_PREFILL_ROWS = 512, 1024  # Past these, attention's tiles stay the same.
_MOST_DELTANET_ROWS = 8  # Of decode, likewise.
_MOST_DRAFT_ROWS = 64  # Past this, drafts take the attention of a short prefill.
_CONTEXT = 4500  # No split of the context is empty, if a lone row has twice as much.
_LONG_PREFIX, _LONG_ROWS = 12350, 8192  # For cuDNN: a causal block, and three of the prefix.


def precompile(runner: Runner, max_step_tokens: int) -> None:
    """Compile the kernels on every core, while this thread has cuDNN plan its shapes."""
    from warpdecode.kernels.attention import cudnn
    from warpdecode.kernels.triton_ops import TritonKernels

    model, steps = runner.model, startup_steps(runner, max_step_tokens)
    assert isinstance(model.kernels, TritonKernels)
    with model.kernels.compiling() as compilers:
        dry_run(replace(model, kernels=compilers), [*steps.experts, *steps.attention], steps.head)
        if not model.config.streams:  # Sparse attention has no use for it.
            num_heads = len(model.rank.shard(model.config.num_heads))
            cudnn.plan(model.kernels.launch.card, max_step_tokens, num_heads, runner.cache[0])


def check_kernels(runner: Runner, max_step_tokens: int) -> None:
    """Each rank checks its own shard, with no collective."""
    started, card, errors = time.perf_counter(), describe(runner.device), []
    torch.manual_seed(0)
    for result in compare(runner.model, startup_steps(runner, max_step_tokens), at_start_up=True):
        if not (result := replace(result, tolerance=LIMIT)).passed:
            raise StartupError(
                f"The kernels are wrong on the {card}: {result}. "
                "Run `warpdecode check`, and report its output with this message."
            )
        errors.append(result.error)
    found = f"worst error {max(errors):.1e}, {time.perf_counter() - started:.1f} s"
    logger.info(f"The kernels match their twins in {len(errors)} comparisons, run twice: {found}.")


def startup_steps(runner: Runner, max_step_tokens: int) -> Steps:
    most_head_rows = max(runner.max_decode_rows, min(max_step_tokens, SCORED_ROWS))
    prompts = [Step.prompt(size) for size in ragged_sizes(max_step_tokens)]
    return Steps(
        dense=prompts,
        experts=[Step((0,) * size) for size in ragged_sizes(runner.max_decode_rows)] + prompts,
        attention=list(_attention_steps(runner, max_step_tokens)),
        deltanet=list(_deltanet_steps(runner, max_step_tokens)),
        head=[Step.prompt(size) for size in ragged_sizes(most_head_rows)],
        draft=[Step((0,) * size) for size in ragged_sizes(runner.max_rows_with_drafts // 2)],
    )


def ragged_sizes(largest: int) -> list[int]:
    """One size in each power of two, like the warm-up's, but one short so that masks matter."""
    return [n - 1 if n > 2 and n.bit_count() == 1 else n for n in doubling_sizes(largest)]


def _attention_steps(runner: Runner, max_step_tokens: int) -> Iterator[Step]:
    for size in ragged_sizes(min(runner.num_slots, _MOST_DECODE_ROWS)):
        yield Step((_CONTEXT * (1 + (size == 1)), *(1 + 37 * i % 100 for i in range(1, size))))
    for size in ragged_sizes(min(runner.max_rows_with_drafts, _MOST_DRAFT_ROWS))[1:]:
        yield Step((_CONTEXT,), num_drafts=size - 1)
    for size in ragged_sizes(min(max_step_tokens, _MOST_PREFILL_ROWS)):
        prefills = ((_CONTEXT, size - size // 3), (5, size // 3))
        yield Step((), tuple((start, length) for start, length in prefills if length))
    size = max_step_tokens // 1024 * 1024 or max_step_tokens  # It suits cuDNN, if any does.
    yield Step.prompt(min(size, _LONG_ROWS), _LONG_PREFIX * (1 + (size < 1024)))


def _deltanet_steps(runner: Runner, max_step_tokens: int) -> Iterator[Step]:
    """Only the numbers of rows matter, and whether a sequence starts at position 0."""
    for size in ragged_sizes(min(runner.num_slots, _MOST_DELTANET_ROWS)):
        yield Step(tuple(range(size, 0, -1)), num_padding=size // 3)
    for size in ragged_sizes(min(runner.max_rows_with_drafts, _MOST_DELTANET_ROWS))[1:]:
        yield Step((1, 0)[: size - 1], num_drafts=max(size - 2, 1))
    size = min(max_step_tokens, _MOST_PREFILL_ROWS // 4)
    yield Step((), ((5, size), (0, size // 2 + 1)))
