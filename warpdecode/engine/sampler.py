"""Draws tokens on the device, in FP32 and without waiting for it.

The order is vLLM's: grammar mask, logit bias, penalties, temperature, min-p, top-k, top-p.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from warpdecode.engine.plan import Admission, Chunk
from warpdecode.engine.transfer import upload, upload_bytes
from warpdecode.protocol import GREEDY_BELOW, Sampling

_TINY = 1e-20  # Keeps a divisor or a bound from becoming zero in FP32.


def _is_penalized(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def _is_random(sampling: Sampling) -> bool:
    return sampling.temperature >= GREEDY_BELOW


class Sampler:
    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self.device, self.vocab_size = device, vocab_size
        # The host learns of each token a step late, so the penalties' history lives on the device.
        self._counts = torch.zeros(num_slots, vocab_size, dtype=torch.int32, device=device)
        self._in_prompt = torch.zeros(num_slots, vocab_size, dtype=torch.bool, device=device)
        self._unseeded, self._seeded = torch.Generator(device), torch.Generator(device)
        self._unseeded.seed()

    def admit(self, admission: Admission) -> None:
        if not _is_penalized(admission.request.sampling):
            return
        prompt = self._upload(admission.request.prompt, torch.int64)
        self._in_prompt[admission.slot].zero_().index_fill_(0, prompt, True)
        outputs = self._upload(admission.outputs, torch.int64)
        ones = torch.ones_like(outputs, dtype=torch.int32)
        self._counts[admission.slot].zero_().index_add_(0, outputs, ones)

    def mask(self, logits: Tensor, masks: dict[int, bytearray]) -> Tensor:
        """Return a copy of `logits` in which each masked row keeps the tokens whose bit is set."""
        rows = self._upload(list(masks), torch.int64)
        packed = upload_bytes(bytearray().join(masks.values()), self.device)
        shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
        bits = (packed[:, None] >> shifts & 1).view(len(masks), -1)[:, : self.vocab_size]
        return logits.index_copy(0, rows, logits[rows].masked_fill_(bits == 0, -math.inf))

    def draw(self, logits: Tensor, chunks: list[Chunk], slots: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's token and its score, which is not finite if the row is unusable.

        `logits` is left as it is.
        """
        settings = [chunk.seq.request.sampling for chunk in chunks]
        penalized = any(map(_is_penalized, settings))
        scores = self._bias(logits, chunks)
        if penalized:
            scores = self._penalize(scores, settings, slots)
        scores = self._on_rows(scores, chunks, _is_random, self._perturb)
        best, tokens = scores.max(-1)
        if penalized:
            ones = torch.ones_like(tokens, dtype=torch.int32)
            self._counts.view(-1).index_add_(0, slots * self.vocab_size + tokens, ones)
        return tokens, best

    def _upload(self, values: Sequence[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return upload(values, dtype, self.device)

    def _columns(self, rows: Sequence[tuple[float, ...]]) -> tuple[Tensor, ...]:
        """Upload a few settings for each row, and return each setting as [rows, 1]."""
        return self._upload(rows)[:, :, None].unbind(1)

    def _on_rows(
        self,
        scores: Tensor,
        chunks: list[Chunk],
        applies: Callable[[Sampling], bool],
        change: Callable[[Tensor, list[Chunk]], Tensor],
    ) -> Tensor:
        """Change the rows whose settings ask for it, so that the others cost and lose nothing."""
        rows = [i for i, chunk in enumerate(chunks) if applies(chunk.seq.request.sampling)]
        if len(rows) in (0, len(chunks)):
            return change(scores, chunks) if rows else scores
        index = self._upload(rows, torch.int64)
        return scores.index_copy(0, index, change(scores[index], [chunks[i] for i in rows]))

    def _bias(self, logits: Tensor, chunks: list[Chunk]) -> Tensor:
        biases: dict[int, float] = {}
        for row, chunk in enumerate(chunks):
            request, offset = chunk.seq.request, row * self.vocab_size
            biases |= {offset + token: b for token, b in request.sampling.logit_bias.items()}
            if (chunk.draw or 0) < request.min_tokens:
                biases |= {offset + token: -math.inf for token in request.stop_ids}
        if not biases:
            return logits
        places, values = self._upload(list(biases), torch.int64), self._upload([*biases.values()])
        return logits.flatten().index_add(0, places, values).view_as(logits)

    def _penalize(self, scores: Tensor, settings: list[Sampling], slots: Tensor) -> Tensor:
        """A row without penalties comes through unchanged, whatever history its slot holds."""
        repetition, frequency, presence = self._columns(
            [
                (
                    min(max(s.repetition_penalty, _TINY), 1 / _TINY),
                    s.frequency_penalty,
                    s.presence_penalty,
                )
                for s in settings
            ]
        )
        counts = self._counts[slots]
        drawn = counts > 0
        factor = torch.where(drawn | self._in_prompt[slots], repetition, 1.0)
        scores = torch.where(scores > 0, scores / factor, scores * factor)
        if any(s.frequency_penalty or s.presence_penalty for s in settings):
            scores -= frequency * counts + presence * drawn
        return scores

    def _perturb(self, scores: Tensor, chunks: list[Chunk]) -> Tensor:
        """Add Gumbel noise, after which a row's largest score is a draw from its distribution.

        Each token has its own noise, so rounding in the logits rarely changes a seeded draw.
        """
        settings = [chunk.seq.request.sampling for chunk in chunks]
        temperature, floor = self._columns(
            [(s.temperature, math.log(s.min_p) if s.min_p else -math.inf) for s in settings]
        )
        scores = (scores - scores.amax(-1, keepdim=True)).div_(temperature)
        if any(s.min_p for s in settings):
            scores.masked_fill_(scores < floor, -math.inf)
        scores = self._on_rows(
            scores,
            chunks,
            lambda s: self._top_k(s) < self.vocab_size or s.top_p < 1,
            self._truncate,
        )
        noise = torch.empty_like(scores).exponential_(generator=self._unseeded)
        for row, chunk in enumerate(chunks):
            if (seed := settings[row].seed) is not None:
                # Keyed by the token's index, so batching, chunking and preemption change nothing.
                key = hashlib.blake2b(f"{seed} {chunk.draw}".encode(), digest_size=8).digest()
                noise[row].exponential_(generator=self._seeded.manual_seed(int.from_bytes(key)))
        return scores.sub_(noise.clamp_(min=_TINY).log_())

    def _top_k(self, sampling: Sampling) -> int:
        return sampling.top_k if 0 < sampling.top_k < self.vocab_size else self.vocab_size

    def _truncate(self, scores: Tensor, chunks: list[Chunk]) -> Tensor:
        """Keep each row's top k, then the fewest of those that hold top_p of their mass."""
        settings = [chunk.seq.request.sampling for chunk in chunks]
        top_k, top_p = self._columns(
            [(self._top_k(s), max(s.top_p, _TINY) if s.top_p < 1 else math.inf) for s in settings]
        )
        best = scores.topk(max(map(self._top_k, settings))).values
        beyond_k = torch.arange(best.shape[1], device=self.device) >= top_k
        shares = best.masked_fill(beyond_k, -math.inf).softmax(-1)
        beyond_p = shares.cumsum(-1) - shares >= top_p
        cutoff = best.masked_fill_(beyond_k | beyond_p, math.inf).amin(-1, keepdim=True)
        return scores.masked_fill_(scores < cutoff, -math.inf)
