"""Runs the draft head around a step, so that a cycle of drafts never waits for the host.

The head drafts before the step's forward pass, and its tokens go straight into that pass's inputs.
After the sampling it caches the step's rows, and keeps each sequence's last accepted one.

The host may plan a step before it knows how many drafts the last one accepted. It then counts
none, and the device adds the true number to each position.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from warpdecode.engine.plan import Chunk, StepPlan
from warpdecode.engine.runner import graphs, inputs
from warpdecode.engine.runner.inputs import upload, write
from warpdecode.kernels.ops import Batch
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState
from warpdecode.model.draft import DraftModel
from warpdecode.model.transformer import Transformer


class DraftRunner:
    def __init__(
        self,
        model: Transformer,
        batch_of: Callable[[Tensor, Tensor, Tensor], Batch],
        sampler: SamplerState,
        max_rows: int,
    ) -> None:
        self.model, self._batch_of, self._sampler = DraftModel(model), batch_of, sampler
        self._rank, num_slots = model.rank, len(sampler.num_accepted)
        self._padding_slot, new = num_slots - 1, sampler.num_accepted.new_zeros
        self._hidden = new(num_slots, model.config.hidden_size, dtype=torch.float32)
        self._tokens = new(num_slots, max_rows)  # Each slot's last token, and then its drafts.
        self._inputs = new(inputs.max_packed_length(max_rows))
        self.sizes = [size // 2 for size in graphs.padded_draft_sizes(max_rows)]
        self._replays: graphs.Replays = {}

    def capture(self, cache: Tensor) -> None:
        keys = product(reversed(self.sizes), (False, True))
        self._replays = graphs.capture({key: partial(self._pass, *key, cache) for key in keys})

    def draft(self, plan: StepPlan, cache: Tensor) -> None:
        """Run one pass for each depth. The first takes the row before the step's own."""
        if not plan.is_ahead:
            self._sampler.num_accepted.zero_()
        self._rank.broadcast(self._sampler.last_tokens)  # Only rank 0 samples.
        self._tokens[:, 0] = self._sampler.last_tokens
        chunks, depth = [chunk for chunk in plan.chunks if chunk.has_head_drafts], 0
        while chunks := [chunk for chunk in chunks if depth < len(chunk.drafts)]:
            size = next(size for size in self.sizes if size >= len(chunks))
            padding = size - len(chunks)
            positions = [chunk.positions[depth] - 1 for chunk in chunks] + [0] * padding
            slots = [chunk.slot for chunk in chunks] + [self._padding_slot] * padding
            write(self._inputs, inputs.pack([[len(chunks)], positions, slots, [depth] * size]))
            if self._replays:
                self._replays[size, depth > 0][0].replay()
            else:
                self._pass(size, depth > 0, cache)
            depth += 1

    def complete(self, columns: list[Tensor], num_rows: int) -> None:
        """Put the drafts and the true positions into the decoding rows of a step's inputs."""
        _, positions, slots, ids, _, indices, depths, drafts, places = (
            column[:num_rows] for column in columns
        )
        torch.where(ids < 0, self._tokens[slots, depths], ids, out=ids)
        drafts.copy_(ids)
        lead = self._sampler.num_accepted.index_select(0, slots)
        for column in (positions, indices, places):
            column += lead
        self._sampler.num_accepted.zero_()  # For the slots that this step leaves out.

    def remember_prompts(self, x: Tensor, chunks: list[Chunk], batch: Batch, cache: Tensor) -> None:
        """A row that samples has no next token yet, so `remember` caches it again."""
        next_ids = [token for chunk in chunks for token in (*(chunk.ids or ())[1:], chunk.next_id)]
        self.model.remember(x, upload(next_ids, torch.int32, x.device), batch, cache)

    def remember(
        self, x: Tensor, tokens: Tensor, samples: SampleRows, positions: Tensor, cache: Tensor
    ) -> None:
        """Take in the rows that sampled. Rejected ones lie past the sequence's end."""
        batch = self._batch_of(self._inputs[:0], positions, samples.slots)
        self.model.remember(x, tokens, batch, cache)
        if samples.max_depth:  # Each of a sequence's rows then stores the same.
            rows = torch.arange(len(x), device=x.device) - samples.depths
            x = x.index_select(0, rows + self._sampler.num_accepted.index_select(0, samples.slots))
        self._hidden[samples.slots] = x

    def _pass(self, size: int, is_later: bool, cache: Tensor) -> None:
        num_live, positions, slots, depths = inputs.unpack(self._inputs, (1, size, size, size))
        positions = positions + self._sampler.num_accepted.index_select(0, slots)
        ids, x = self._tokens[slots, depths], self._hidden.index_select(0, slots)
        y = self.model.forward(x, ids, self._batch_of(num_live, positions, slots), cache, is_later)
        self._hidden[slots] = y
        self._tokens[slots, depths + 1] = self.model.logits(y).argmax(-1).int()
