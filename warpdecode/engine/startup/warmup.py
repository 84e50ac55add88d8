"""Runs every kind of step before serving, to load each kernel and reach the peak of memory."""

from dataclasses import replace

from warpdecode.engine.masks.matcher import mask_bytes
from warpdecode.engine.plan import FROM_HEAD, PADDING_PAGE, Chunk, Sequence, StepPlan
from warpdecode.engine.runner.graphs import doubling_sizes, padded_draft_sizes
from warpdecode.engine.runner.runner import Runner
from warpdecode.protocol import MAX_TOP_LOGPROBS, Request, Sampling

_GREEDY = Sampling(temperature=0)
_COSTLIEST = Sampling(top_p=0.9, min_p=0.01, seed=0, frequency_penalty=1, logit_bias={0: 1})


def warm_up(runner: Runner, max_step_tokens: int) -> None:
    """Every row uses the padding slot, so nothing that a request can own is written."""
    slot, state = runner.padding_slot, [PADDING_PAGE] * runner.num_state_pages
    any_token = bytearray(b"\xff" * mask_bytes(runner.sampler.vocab_size))

    def chunk(num_rows: int, sampling: Sampling, prefill: bool) -> Chunk:
        prompt = [0] * (num_rows + 1)
        request = Request("", prompt, 1, sampling, num_logprobs=MAX_TOP_LOGPROBS)
        seq, rows = Sequence(request, [*prompt, 0], num_rows, slot=slot), range(num_rows)
        if prefill:
            return Chunk(seq, slot, rows, [0] * num_rows, sample=0, scored=rows)
        return Chunk(seq, slot, rows, ids=None, sample=0)

    def run(*chunks: Chunk) -> None:
        plan = StepPlan(list(chunks), [chunks[0].seq], samples_late=True)
        plan.states.copies.append((state, state))
        if chunks[0].ids:
            plan.states.saves.append((len(chunks[0].ids), state))
        step = runner.launch(plan)
        runner.sample(step, dict.fromkeys(range(len(chunks)), any_token))
        step.wait()

    # The largest comes first, so that the others reuse its memory.
    for size in reversed(doubling_sizes(max_step_tokens)):
        run(chunk(size, _COSTLIEST, prefill=True))
    for size in reversed(doubling_sizes(runner.num_slots)):
        run(*[chunk(1, _COSTLIEST, prefill=False)] * size)
    for size in reversed(padded_draft_sizes(runner.max_rows_with_drafts)):
        run(replace(chunk(size, _COSTLIEST, prefill=False), drafts=(0,) * (size - 1)))
    if runner.head:
        for size in reversed(runner.head.sizes):
            drafting = replace(chunk(1, _GREEDY, prefill=False), positions=range(1, 3))
            run(*[replace(drafting, drafts=(FROM_HEAD,))] * size)
    if num_decode := runner.num_slots - 1:
        decodes = [chunk(1, _COSTLIEST, prefill=False)] * num_decode
        run(*decodes, chunk(max_step_tokens - num_decode, _GREEDY, prefill=True))
