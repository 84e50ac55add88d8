"""The engine's loop: add, abort and step. Each step is planned while the one before it runs."""

import time
from array import array

import numpy as np

from warpdecode.engine.masks.grammar import Grammars, failure
from warpdecode.engine.masks.matcher import GrammarError, mask_bytes
from warpdecode.engine.masks.thinking import ThinkingBudgets
from warpdecode.engine.plan import FROM_HEAD, Chunk, Drafts, StepPlan
from warpdecode.engine.runner.pending import PendingStep
from warpdecode.engine.runner.runner import Runner
from warpdecode.engine.scheduler.scheduler import Scheduler
from warpdecode.engine.speculative.ngram import Drafter
from warpdecode.engine.speculative.policy import Speculator
from warpdecode.protocol import EngineInfo, Request, TokenDelta

_IDLE_WAIT_S = 0.005  # With nothing else to do, a step waits this long rather than spin.


class Engine:
    def __init__(
        self,
        info: EngineInfo,
        scheduler: Scheduler,
        runner: Runner,
        grammars: Grammars,
        speculator: Speculator | None,
    ) -> None:
        self.info, self.scheduler, self.runner = info, scheduler, runner
        self._grammars, self.speculator = grammars, speculator
        self._budgets = ThinkingBudgets(grammars.is_blank, info.vocab_size)
        self._pending: PendingStep | None = None
        self._is_stuck = False  # The last step had nothing to do, and no request has come since.

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._pending or self._grammars.compiling)

    @property
    def admitted(self) -> list[str]:
        """The requests that the last step took from the queue."""
        return [seq.request.id for seq in self._pending.plan.admissions] if self._pending else []

    def add(self, request: Request) -> None:
        """Queue a request, or raise ValueError for one that would hang or crash the engine."""
        if request.id in self.scheduler.sequences or request.id in self._grammars.compiling:
            raise ValueError(f"Request {request.id} is already running.")
        if not request.prompt or request.max_tokens < 0:
            raise ValueError("A request needs a prompt, and a max_tokens of 0 or more.")
        if len(request.prompt) + request.max_tokens > self.info.max_model_len:
            raise ValueError(f"The request exceeds the context, {self.info.max_model_len} tokens.")
        if len(request.prediction) > self.info.max_model_len:
            raise ValueError(f"A prediction has at most {self.info.max_model_len} tokens.")
        if not _has_valid_ids(request, self.info.vocab_size):
            raise ValueError(f"Token ids must be from 0 to {self.info.vocab_size - 1}.")
        if request.grammar is None:
            self._start(request)
        else:
            self._grammars.add(request)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self._grammars.remove(request_id)

    def step(self) -> list[TokenDelta]:
        """Queue step N + 1 on the device, then wait for step N and return what it produced.

        It waits first around the host's drafts, which follow N's tokens, and seldom otherwise.
        """
        previous, cache, grammars = self._pending, self.scheduler.cache, self._grammars
        wait_s = _IDLE_WAIT_S if self._is_stuck else 0
        deltas = grammars.start_compiled(self._start, wait_s) if grammars.compiling else []
        if grammars.late:
            for request_id in grammars.take_late(wait_s):
                self.scheduler.resume(request_id)
        if cache.is_transferring and self.runner.transfers.has_ended(wait_s):
            cache.end_transfer()
        drafts = self._drafts_ahead(previous.plan) if previous else None
        if drafts is None:
            deltas += self._commit(previous) if previous else []
            previous, drafts = None, self._drafts()
        plan = self.scheduler.plan(drafts)
        plan.samples_late = any(self._samples_late(chunk, plan) for chunk in plan.chunks)
        if plan.before:
            self.runner.transfer(plan.before)
        self._pending = self.runner.launch(plan) if plan.chunks else None
        self._is_stuck = not (previous or plan.chunks)
        if plan.after:
            self.runner.transfer(plan.after)
        if previous:
            deltas += self._commit(previous, plan)
        if self._pending and self._pending.unsampled is not None:
            deltas += self._sample_masked(self._pending)
        return deltas

    def _start(self, request: Request) -> None:
        drafter = Drafter(request.prompt, request.prediction) if self.speculator else None
        self.scheduler.add(request, drafter)
        self._is_stuck = False

    def _drafts(self) -> Drafts:
        return self.speculator.propose(self.scheduler.running) if self.speculator else {}

    def _drafts_ahead(self, previous: StepPlan) -> Drafts | None:
        """Return None if the next plan must wait for the step in flight."""
        from_host = any(chunk.drafts and not chunk.has_head_drafts for chunk in previous.chunks)
        if from_host or not self.scheduler.can_plan_ahead():
            return None
        drafts = self._drafts()
        return drafts if all(FROM_HEAD in guess for guess in drafts.values()) else None

    def _samples_late(self, chunk: Chunk, plan: StepPlan) -> bool:
        request = chunk.seq.request
        if not chunk.samples:
            return False
        is_near_minimum = plan.is_ahead and chunk.samples.start < request.min_tokens
        return request.grammar is not None or is_near_minimum or self._budgets.is_near(chunk)

    def _commit(self, step: PendingStep, following: StepPlan | None = None) -> list[TokenDelta]:
        results = step.wait()
        if self.speculator:
            self.speculator.record(step.plan, results)
        deltas = self.scheduler.commit(step.plan, results, following)
        for delta in deltas:
            if delta.is_final:
                self._grammars.remove(delta.id)
                continue
            seq = self.scheduler.sequences[delta.id]
            if seq.reasoning:
                self._budgets.advance(seq, delta.token_ids)
            if seq.request.grammar is not None:
                self._grammars.advance(seq, delta.token_ids)
        return deltas

    def _sample_masked(self, step: PendingStep) -> list[TokenDelta]:
        """The masks need step N's tokens, and are computed while the forward pass of N + 1 runs."""
        masks: dict[int, bytearray] = {}
        chunks = [*step.with_drafts()]  # The wait for them is not the masks' time.
        failed, end, start = [], 0, time.monotonic()
        for chunk in chunks:
            request, first, end = chunk.seq.request, end, end + len(chunk.samples)
            if chunk.seq.ended or not chunk.samples:
                continue
            try:
                own = self._grammar_masks(chunk, step.plan, start)
            except GrammarError as error:
                self.abort(request.id)
                failed.append(failure(request.id, error))
                continue
            chunk.seq.is_paused |= chunk.seq.awaits_masks
            forced = self._budgets.forced(chunk, own)
            masks |= {first + row: mask for row, mask in [*enumerate(own), *forced.items()]}
        self.runner.sample(step, masks)
        return failed

    def _grammar_masks(self, chunk: Chunk, plan: StepPlan, start: float) -> list[bytearray]:
        """If they are late, the rows sample nothing, and run again once the first mask is ready."""
        if chunk.seq.request.grammar is None:
            return []
        if masks := self._grammars.masks(chunk.seq.request, chunk.drafts, start):
            return masks
        self.scheduler.pause(chunk, plan)
        return [bytearray(mask_bytes(self.info.vocab_size))] * len(chunk.samples)


def _has_valid_ids(request: Request, vocab_size: int) -> bool:
    ids = [*request.prediction, *request.stop_ids, *request.sampling.logit_bias]
    if budget := request.thinking_budget:
        ids += [budget.open_id or 0, budget.close_id]
    try:
        return bool(np.max(array("I", request.prompt) + array("I", ids)) < vocab_size)
    except OverflowError:  # An id is negative, or past 32 bits.
        return False
