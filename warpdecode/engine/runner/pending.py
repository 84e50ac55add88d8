"""A step that is queued on the device, and the reading of its results."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from warpdecode.engine.plan import Chunk, ChunkResult, StepPlan, accepted
from warpdecode.engine.runner.logprobs import PendingLogprobs
from warpdecode.engine.runner.transfer import upload
from warpdecode.kernels.sampling.reference import SampleRows


class Unsampled(NamedTuple):
    logits: Tensor
    samples: SampleRows


@dataclass(slots=True)
class PendingStep:
    """A queued step, and the host copies that it will fill."""

    plan: StepPlan
    unsampled: Unsampled | None = None  # Until `Runner.sample` has had it.
    tokens: Tensor | None = None  # One for each row that samples, like the next.
    logprobs: PendingLogprobs | None = None
    scores: dict[int, list[PendingLogprobs]] = field(default_factory=dict)  # By chunk index.
    done: torch.cuda.Event | None = None

    @property
    def sampling(self) -> list[Chunk]:
        return [chunk for chunk in self.plan.chunks if chunk.sample is not None]

    def wait(self) -> list[ChunkResult]:
        if self.done:
            self.done.synchronize()
        sampled = [] if self.tokens is None else self.tokens.tolist()
        results, row = [], 0
        for index, chunk in enumerate(self.plan.chunks):
            num_top, end = chunk.seq.request.num_logprobs, row + len(chunk.samples)
            parts = self.scores.get(index, ())
            scores = [part.read(i, num_top or 0) for part in parts for i in range(len(part))]
            tokens, logprobs = accepted(chunk.drafts, sampled[row:end]), []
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
