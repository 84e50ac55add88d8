"""Runs every kind of step before serving, to compile each kernel and reach the peak of memory."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from warpdecode.engine.masks.grammar import mask_bytes
from warpdecode.engine.plan import PAGE_SIZE, Admission, Chunk, Sequence, StepPlan
from warpdecode.engine.runner.runner import SCORED_ROWS, Runner
from warpdecode.kernels.ops import Batch
from warpdecode.kernels.runtime.tiles import bucket
from warpdecode.kernels.sampling.reference import SampleRows
from warpdecode.protocol import MAX_TOP_LOGPROBS, Request, Sampling

_LONG_PREFIX = 2**15 - 1  # It takes kernels of its own, and at this length the most memory.
_GREEDY = Sampling(temperature=0)
_COSTLIEST = Sampling(top_p=0.9, min_p=0.01, seed=0, frequency_penalty=1, logit_bias={0: 1})


def most_decode_rows(runner: Runner) -> int:
    return max(runner.num_slots, runner.max_rows_with_drafts)


def most_head_rows(runner: Runner, max_step_tokens: int) -> int:
    return max(most_decode_rows(runner), min(max_step_tokens, SCORED_ROWS))


def precompile(runner: Runner, max_step_tokens: int) -> None:
    """Compile the warm-up's kernels on every core, while this thread has cuDNN plan its shapes."""
    from warpdecode.kernels.attention import cudnn
    from warpdecode.kernels.triton_ops import TritonKernels

    model, cache = runner.model, runner.cache[:2]
    assert isinstance(model.kernels, TritonKernels)
    zeros = torch.zeros(max_step_tokens, dtype=torch.int32, device=runner.device)
    with model.kernels.compiling() as compilers:
        weights = replace(model.weights, layers=model.weights.layers[:2])
        short = replace(model, weights=weights, kernels=compilers)
        for size in _sizes(max_step_tokens):
            rows = zeros[:size]
            late = (range(_LONG_PREFIX, _LONG_PREFIX + size),)
            prefill = Batch(rows, rows, zeros[None], PAGE_SIZE, zeros, 0)
            short.forward(rows, replace(prefill, prefills=late), cache)
            short.forward(rows, prefill, cache)
        for size in _sizes(most_decode_rows(runner)):
            rows, has_drafts = zeros[:size], bucket(size) > bucket(runner.num_slots)
            decode = Batch(rows, rows, zeros[None], PAGE_SIZE, zeros, size, has_drafts)
            short.forward(rows, decode, cache)
        for size in _sizes(most_head_rows(runner, max_step_tokens)):
            rows, x = zeros[:size], torch.zeros(size, model.config.hidden_size, device=zeros.device)
            compilers.sample(
                short.logits(x), SampleRows(rows, rows, rows, rows), runner.sampler.state
            )
        num_heads = len(model.rank.shard(model.config.num_heads))
        cudnn.plan(model.kernels.launch.card, max_step_tokens, num_heads, cache[0])


def warm_up(runner: Runner, max_step_tokens: int) -> None:
    """Every row uses the padding slot, so nothing that a request can own is written."""
    slot = runner.padding_slot
    any_token = bytearray(b"\xff" * mask_bytes(runner.sampler.vocab_size))

    def chunk(num_rows: int, sampling: Sampling, prefill: bool) -> Chunk:
        prompt, grammar = [0] * (num_rows + 1), "" if sampling is _COSTLIEST else None
        request = Request("", prompt, 1, sampling, num_logprobs=MAX_TOP_LOGPROBS, grammar=grammar)
        seq, rows = Sequence(request, request.prompt, num_rows), range(num_rows)
        if prefill:
            return Chunk(seq, slot, rows, [0] * num_rows, sample=0, scored=rows)
        return Chunk(seq, slot, rows, ids=None, sample=0)

    def run(*chunks: Chunk) -> None:
        step = runner.launch(StepPlan(list(chunks), [Admission(chunks[0].seq.request, slot, [0])]))
        if step.unsampled is not None:
            runner.sample(step, dict.fromkeys(range(len(chunks)), any_token))
        step.wait()

    for size in _sizes(max_step_tokens):
        run(chunk(size, _COSTLIEST, prefill=True))
    for size in _sizes(runner.num_slots):
        run(*[chunk(1, _COSTLIEST, prefill=False)] * size)
    if runner.max_rows_with_drafts > 1:
        for size in _sizes(runner.max_rows_with_drafts):
            verify = chunk(size, _COSTLIEST, prefill=False)
            run(replace(verify, drafts=(0,) * (size - 1)))
    if num_decode := runner.num_slots - 1:
        decodes = [chunk(1, _COSTLIEST, prefill=False)] * num_decode
        run(*decodes, chunk(max_step_tokens - num_decode, _GREEDY, prefill=True))


def _sizes(largest: int) -> Iterator[int]:
    """One size in each power of two, which is all that the kernels' tiles depend on.

    The largest comes first, so that the others reuse its memory.
    """
    yield largest
    yield from (1 << n for n in reversed(range((largest - 1).bit_length())))
