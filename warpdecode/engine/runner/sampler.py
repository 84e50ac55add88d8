"""Samples tokens on the device, in FP32 and without waiting for it.

The order is vLLM's: grammar mask, logit bias, penalties, temperature, min-p, top-k, top-p. The
kernels do the penalties and all that follows. What they do not cover is applied here first, to
a copy of the logits.
"""

import hashlib
import math
import secrets
from functools import partial

import torch
from torch import Tensor

from warpdecode.engine.plan import Chunk, Sequence
from warpdecode.engine.runner.inputs import upload, write
from warpdecode.kernels import Kernels
from warpdecode.kernels.sampling import reference
from warpdecode.kernels.sampling.reference import MAX_TOP_K, SampleRows, SamplerState, Settings
from warpdecode.protocol import GREEDY_BELOW, Sampling

_TINY = 1e-20  # Keeps a divisor or a bound from becoming zero in FP32.


class Sampler:
    def __init__(self, num_slots: int, vocab_size: int, device: torch.device) -> None:
        self.device, self.vocab_size = device, vocab_size
        self.state = SamplerState.empty(num_slots, vocab_size, device)
        self._upload = partial(upload, dtype=torch.int64, device=device)

    def admit(self, seq: Sequence) -> None:
        """Give a slot its new owner's settings, and the tokens so far that the penalties need."""
        slot, sampling, prompt = seq.slot, seq.request.sampling, seq.request.prompt
        write(self.state.settings[slot], self._settings(sampling))
        if sampling.temperature >= GREEDY_BELOW:
            self.state.seeds[slot].fill_(_noise_seed(sampling.seed))
        is_counted = sampling.presence_penalty or sampling.frequency_penalty
        if is_counted or sampling.repetition_penalty != 1:
            history = self.state.history[slot].zero_()
            history.index_fill_(0, self._upload(list(prompt)), 1)
            outputs = self._upload(seq.tokens[len(prompt) :])
            history.index_add_(0, outputs, torch.full_like(outputs, 2, dtype=torch.int32))

    def mask(self, logits: Tensor, masks: dict[int, bytearray]) -> Tensor:
        """Return a copy of `logits` in which each masked row keeps the tokens whose bit is set."""
        rows = self._upload(list(masks))
        host = torch.frombuffer(bytearray().join(masks.values()), dtype=torch.uint8)
        packed = (host.pin_memory() if logits.is_cuda else host).to(self.device, non_blocking=True)
        shifts = torch.arange(8, dtype=torch.uint8, device=self.device)
        bits = (packed[:, None] >> shifts & 1).view(len(masks), -1)[:, : self.vocab_size]
        return logits.index_copy(0, rows, logits[rows].masked_fill_(bits == 0, -math.inf))

    def sample(
        self, kernels: Kernels, logits: Tensor, chunks: list[Chunk], samples: SampleRows
    ) -> Tensor:
        """Return each row's token, or FAILED. `logits` is left as it is."""
        logits = self._truncate(self._bias(logits, chunks), chunks, samples)
        return kernels.sample(logits, samples, self.state)

    def _top_k(self, sampling: Sampling) -> float:
        return sampling.top_k if 0 < sampling.top_k < self.vocab_size else math.inf

    def _settings(self, sampling: Sampling) -> Settings:
        settings = Settings(
            repetition_penalty=min(max(sampling.repetition_penalty, _TINY), 1 / _TINY),
            frequency_penalty=sampling.frequency_penalty,
            presence_penalty=sampling.presence_penalty,
        )
        if sampling.temperature < GREEDY_BELOW:
            return settings
        return settings._replace(
            temperature=sampling.temperature,
            top_k=self._top_k(sampling),
            top_p=max(sampling.top_p, _TINY) if sampling.top_p < 1 else math.inf,
            log_min_p=math.log(sampling.min_p) if sampling.min_p else -math.inf,
        )

    def _bias(self, logits: Tensor, chunks: list[Chunk]) -> Tensor:
        biases: dict[int, float] = {}
        rows = ((chunk.seq.request, index) for chunk in chunks for index in chunk.samples)
        for row, (request, index) in enumerate(rows):
            offset = row * self.vocab_size
            for token, bias in request.sampling.logit_bias.items():
                biases[offset + token] = bias
            if index < request.min_tokens:
                biases |= {offset + token: -math.inf for token in request.stop_ids}
        if not biases:
            return logits
        values = upload(list(biases.values()), torch.float32, self.device)
        return logits.flatten().index_add(0, self._upload(list(biases)), values).view_as(logits)

    def _num_to_sort(self, sampling: Sampling) -> int:
        """How many of its best tokens a row must sort here, or 0 if the kernels can do without."""
        if sampling.temperature < GREEDY_BELOW or (top_k := self._top_k(sampling)) <= MAX_TOP_K:
            return 0
        if top_k < math.inf or sampling.top_p < 1:
            return int(min(top_k, self.vocab_size))
        return int(sampling.min_p > 0)

    def _truncate(self, logits: Tensor, chunks: list[Chunk], samples: SampleRows) -> Tensor:
        """Ban what truncation drops, in rows whose top-k is off or too large for the kernels."""
        counts = [self._num_to_sort(c.seq.request.sampling) for c in chunks for _ in c.samples]
        if not any(counts):
            return logits
        rows = self._upload([row for row, count in enumerate(counts) if count])
        chosen, samples = logits.index_select(0, rows), samples.select(rows)
        settings = self.state.settings.index_select(0, samples.slots)
        scores = reference.penalized(chosen, samples, self.state)
        dropped = reference.truncated(scores, settings, max(counts))
        return logits.index_copy(0, rows, chosen.masked_fill_(dropped, -math.inf))


def _noise_seed(seed: int | None) -> int:
    """Hashed, since the noise of seeds that differ by the generator's step would overlap."""
    if seed is None:
        return secrets.randbits(63)
    return int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest(), signed=True)
