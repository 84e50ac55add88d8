"""A step that is queued on the device, and the reading of its tokens and log-probabilities."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from warpdecode.engine.plan import Chunk, ChunkResult, StepPlan
from warpdecode.engine.runner.inputs import Download, download, upload
from warpdecode.kernels.sampling.reference import FAILED, SampleRows
from warpdecode.protocol import Logprobs

_FLOOR = -9999.0  # JSON has no -inf. OpenAI's API reports this instead.


class PendingLogprobs:
    """For each row of raw logits, the log-probability of its token and of the likeliest few."""

    def __init__(self, logits: Tensor, tokens: Tensor, num_top: int) -> None:
        logprobs = logits.log_softmax(-1).clamp_(min=_FLOOR)
        top = logprobs.topk(min(num_top, logits.shape[1]))
        self._chosen = download(logprobs.gather(1, tokens[:, None]).flatten())
        self._top_ids, self._top_values = download(top.indices), download(top.values)

    def read(self, num_top: int, rows: slice = slice(None)) -> list[Logprobs | None]:
        """Return rows once their step has finished, with None where the logits were not finite."""
        ids, values = (part[rows, :num_top].tolist() for part in (self._top_ids, self._top_values))
        pairs = zip(self._chosen[rows].tolist(), map(zip, ids, values), strict=True)
        return [Logprobs(own, list(top)) if math.isfinite(own) else None for own, top in pairs]


class Unsampled(NamedTuple):
    """The rows of a step that sample."""

    x: Tensor  # Their residual stream.
    logits: Tensor
    samples: SampleRows
    positions: Tensor


@dataclass(slots=True)
class PendingStep:
    """A queued step, and the host copies that it will fill."""

    plan: StepPlan
    unsampled: Unsampled | None = None  # Until `Runner.sample` has them.
    drafts: Download | None = None  # These three have an entry for each row that samples.
    tokens: Download | None = None
    logprobs: PendingLogprobs | None = None
    scores: dict[int, list[PendingLogprobs]] = field(default_factory=dict)  # By chunk index.

    def with_drafts(self) -> Iterator[Chunk]:
        """The chunks with the head's drafts, which are known before the forward pass ends."""
        inputs, end = self.drafts.wait() if self.drafts else [], 0
        for chunk in self.plan.chunks:
            first, end = end + 1, end + len(chunk.samples)
            yield replace(chunk, drafts=(*inputs[first:end],)) if chunk.has_head_drafts else chunk

    def wait(self) -> list[ChunkResult]:
        assert self.tokens
        sampled, results, row = self.tokens.wait(), [], 0
        for index, chunk in enumerate(self.with_drafts()):
            num_top, end = chunk.seq.request.num_logprobs, row + len(chunk.samples)
            parts = self.scores.get(index, ())
            scores = [score for part in parts for score in part.read(num_top or 0)]
            tokens, logprobs = accepted(chunk.drafts, sampled[row:end]), []
            if self.logprobs is not None and num_top is not None:
                logprobs = self.logprobs.read(num_top, slice(row, row + len(tokens)))
            if None in scores or None in logprobs or (row < end and not tokens):
                results.append(ChunkResult(failed=True))
            else:
                finite = [*filter(None, logprobs)], [*filter(None, scores)]
                results.append(ChunkResult(tokens, *finite))
            row = end
        return results

    def score(self, index: int, positions: range, logits: Tensor) -> None:
        request = self.plan.chunks[index].seq.request
        targets = request.prompt[positions.start + 1 : positions.stop + 1]
        tokens = upload(targets, torch.int64, logits.device)
        scores = PendingLogprobs(logits, tokens, request.num_logprobs or 0)
        self.scores.setdefault(index, []).append(scores)


def accepted(drafts: tuple[int, ...], sampled: list[int]) -> list[int]:
    """The tokens that plain decoding would have sampled: each row's, while its input was right.

    They end before a row that failed, which the next step meets again as its first.
    """
    for depth, token in enumerate(sampled):
        if token == FAILED or (depth and drafts[depth - 1] != sampled[depth - 1]):
            return sampled[:depth]
    return sampled
