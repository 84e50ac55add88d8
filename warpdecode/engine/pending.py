"""A step that is queued on the device, and the reading of its results."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from warpdecode.engine.logprobs import PendingLogprobs
from warpdecode.engine.plan import Chunk, ChunkResult, StepPlan, accepted
from warpdecode.engine.transfer import upload
from warpdecode.kernels.draws import Draws


class Undrawn(NamedTuple):
    logits: Tensor
    draws: Draws


@dataclass(slots=True)
class PendingStep:
    """A queued step, and the host copies that it will fill."""

    plan: StepPlan
    undrawn: Undrawn | None = None  # Until `Runner.draw` has had it.
    tokens: Tensor | None = None  # One for each row that draws, like the next.
    logprobs: PendingLogprobs | None = None
    scores: dict[int, list[PendingLogprobs]] = field(default_factory=dict)  # By chunk index.
    done: torch.cuda.Event | None = None

    @property
    def drawing(self) -> list[Chunk]:
        return [chunk for chunk in self.plan.chunks if chunk.draw is not None]

    def wait(self) -> list[ChunkResult]:
        if self.done:
            self.done.synchronize()
        drawn = [] if self.tokens is None else self.tokens.tolist()
        results, row = [], 0
        for index, chunk in enumerate(self.plan.chunks):
            num_top, end = chunk.seq.request.num_logprobs, row + len(chunk.draws)
            parts = self.scores.get(index, ())
            scores = [part.read(i, num_top or 0) for part in parts for i in range(len(part))]
            tokens, logprobs = accepted(chunk.drafts, drawn[row:end]), []
            if self.logprobs is not None and num_top is not None:
                logprobs = [self.logprobs.read(row + i, num_top) for i in range(len(tokens))]
            if None in scores or None in logprobs or (row < end and not tokens):
                results.append(ChunkResult(failed=True))
            else:
                results.append(
                    ChunkResult(tokens, [*filter(None, logprobs)], [*filter(None, scores)])
                )
            row = end
        return results

    def score(self, index: int, positions: range, logits: Tensor) -> None:
        request = self.plan.chunks[index].seq.request
        targets = request.prompt[positions.start + 1 : positions.stop + 1]
        tokens = upload(targets, torch.int64, logits.device)
        scores = PendingLogprobs(logits, tokens, request.num_logprobs or 0)
        self.scores.setdefault(index, []).append(scores)
