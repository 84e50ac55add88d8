"""The engine: add, abort and step, with each step's host work hidden behind the next one."""

from warpdecode.engine.grammar import GrammarError, Grammars, failure
from warpdecode.engine.pending import PendingStep
from warpdecode.engine.runner import Runner
from warpdecode.engine.scheduler import Scheduler
from warpdecode.protocol import EngineInfo, Request, TokenDelta

_COMPILE_WAIT_S = 0.005  # With nothing else to do, a step waits this long rather than spin.


class Engine:
    def __init__(
        self, info: EngineInfo, scheduler: Scheduler, runner: Runner, grammars: Grammars
    ) -> None:
        self.info, self.scheduler, self.runner = info, scheduler, runner
        self._grammars = grammars
        self._pending: PendingStep | None = None

    @property
    def has_work(self) -> bool:
        return self._is_running or bool(self._grammars.compiling)

    @property
    def _is_running(self) -> bool:
        return bool(self.scheduler.sequences or self._pending)

    def add(self, request: Request) -> None:
        """Queue a request, or raise ValueError for one that would hang or crash the engine."""
        if request.id in self.scheduler.sequences or request.id in self._grammars.compiling:
            raise ValueError(f"Request {request.id} is already running.")
        if not request.prompt or request.max_tokens < 0:
            raise ValueError("A request needs a prompt, and a max_tokens of 0 or more.")
        if len(request.prompt) + request.max_tokens > self.info.max_model_len:
            raise ValueError(f"The request exceeds the context, {self.info.max_model_len} tokens.")
        ids = [*request.prompt, *request.stop_ids, *request.sampling.logit_bias]
        if min(ids) < 0 or max(ids) >= self.info.vocab_size:
            raise ValueError(f"Token ids must be from 0 to {self.info.vocab_size - 1}.")
        if request.grammar is None:
            self.scheduler.add(request)
        else:
            self._grammars.add(request)

    def abort(self, request_id: str) -> None:
        self.scheduler.abort(request_id)
        self._grammars.remove(request_id)

    def step(self) -> list[TokenDelta]:
        """Queue step N + 1 on the device, then wait for step N and return what it produced."""
        deltas = self._start_compiled() if self._grammars.compiling else []
        previous, plan = self._pending, self.scheduler.plan()
        self._pending = self.runner.launch(plan) if plan.chunks else None
        if previous:
            deltas += self.scheduler.commit(previous.plan, previous.wait())
            self._grammars.advance(deltas)
        if self._pending and self._pending.undrawn is not None:
            deltas += self._draw_masked(self._pending)
        return deltas

    def _start_compiled(self) -> list[TokenDelta]:
        ready, failed = self._grammars.take_compiled(0 if self._is_running else _COMPILE_WAIT_S)
        for request in ready:
            self.scheduler.add(request)
        return failed

    def _draw_masked(self, step: PendingStep) -> list[TokenDelta]:
        """The masks need step N's tokens, and are computed while the forward pass of N + 1 runs."""
        masks, failed = {}, []
        for row, chunk in enumerate(step.drawing):
            request = chunk.seq.request
            if request.grammar is None or chunk.seq.ended:
                continue
            try:
                masks[row] = self._grammars.mask(request)
            except GrammarError as error:
                self.abort(request.id)
                failed.append(failure(request.id, error))
        self.runner.draw(step, masks)
        return failed
