"""Runs the draft head around a step, so that a cycle of drafts never waits for the host.

The head drafts before the step's forward pass, and its tokens go straight into that pass's inputs.
After the sampling it caches the step's rows, and keeps each sequence's last accepted one.

The host may plan a step before it knows how many drafts the last one accepted. It then counts
none, and the device adds the true number to each position.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, product

import torch
from torch import Tensor

from warpdecode.engine.plan import Chunk, StepPlan
from warpdecode.engine.runner import graphs, inputs
from warpdecode.engine.runner.inputs import upload, write
from warpdecode.engine.runner.pending import Unsampled
from warpdecode.engine.speculative.acceptance import MAX_HEAD_DRAFTS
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
        step_inputs: Tensor,
        max_rows: int,
    ) -> None:
        self.model, self._batch_of, self._sampler = DraftModel(model), batch_of, sampler
        self._target, self._step_inputs = model, step_inputs
        num_slots, new = len(sampler.num_accepted), step_inputs.new_zeros
        self._padding_slot, self._zeros = num_slots - 1, new(max_rows)
        self._greedy = SamplerState.empty(1, model.config.vocab_size, step_inputs.device)
        self._hidden = new(num_slots, model.width, dtype=torch.float32)
        self._inputs = new(inputs.max_packed_length(MAX_HEAD_DRAFTS * max_rows))
        self.sizes = [size // 2 for size in graphs.padded_draft_sizes(max_rows)]
        self.graphs: graphs.Graphs | None = None

    def capture(self, cache: Tensor) -> None:
        keys = product(reversed(self.sizes), range(MAX_HEAD_DRAFTS, 0, -1))
        self.graphs = graphs.Graphs({key: partial(self._passes, *key, cache) for key in keys})

    def draft(self, plan: StepPlan, columns: list[Tensor], cache: Tensor) -> None:
        """Put the drafts and the true positions into the columns of a step's inputs."""
        _, positions, slots, ids, _, indices, _, drafts, places = columns
        if not plan.is_ahead:
            self._sampler.num_accepted.zero_()
        if key := self._write_passes(plan.chunks, [ids, drafts]):
            if self.graphs:
                self.graphs.replay(*key)
            else:
                self._passes(*key, cache)
        if plan.is_ahead:
            lead = self._sampler.num_accepted.index_select(0, slots[: plan.num_decode_rows])
            for column in (positions, indices, places):
                column[: len(lead)].add_(lead)
            self._sampler.num_accepted.zero_()  # For the slots that this step leaves out.

    def remember_prompts(self, x: Tensor, chunks: list[Chunk], batch: Batch, cache: Tensor) -> None:
        """A row that samples has no next token yet, so `remember` caches it again."""
        next_ids = [token for chunk in chunks for token in (*(chunk.ids or ())[1:], chunk.next_id)]
        self.model.remember(x, upload(next_ids, torch.int32, x.device), batch, cache)

    def remember(self, rows: Unsampled, tokens: Tensor, lead: Tensor | None, cache: Tensor) -> None:
        """Take in the rows that sampled. Rejected ones lie past the sequence's end.

        After drafts, `lead` has each row's sequence's count of accepted ones.
        """
        slots = rows.samples.slots
        self.model.remember(rows.x, tokens, self._batch_of(slots[:0], rows.positions, slots), cache)
        if lead is not None:
            slots = slots.masked_fill(rows.samples.depths != lead, self._padding_slot)
        self._hidden[slots] = rows.x

    def _write_passes(self, chunks: list[Chunk], targets: list[Tensor]) -> tuple[int, int] | None:
        """Lay out a pass for each depth, and return their padded size and their number.

        The deepest sequences come first, so that each keeps its row from pass to pass.
        """
        starts = [0, *accumulate(len(chunk.positions) for chunk in chunks)]
        drafting = [(chunk, starts[i]) for i, chunk in enumerate(chunks) if chunk.has_head_drafts]
        if not drafting:
            return None
        drafting.sort(key=lambda pair: -len(pair[0].drafts))
        size, depth = graphs.size_for(self.sizes, len(drafting)), len(drafting[0][0].drafts)
        offsets = [int(target.storage_offset()) for target in targets]
        counts, positions, slots, places = columns = [list[int]() for _ in range(4)]
        for d in range(depth):
            live = [(chunk, start) for chunk, start in drafting if d < len(chunk.drafts)]
            padding = size - len(live)
            counts.append(len(live))
            positions += [chunk.positions[d] - 1 for chunk, _ in live] + [0] * padding
            slots += [chunk.slot for chunk, _ in live] + [self._padding_slot] * padding
            places += [offset + start + d + 1 for _, start in live for offset in offsets]
            places += [inputs.SPARE] * len(offsets) * padding
        write(self._inputs, inputs.pack(columns))
        return size, depth

    def _passes(self, size: int, depth: int, cache: Tensor) -> None:
        count, model, sampler = depth * size, self.model, self._sampler
        num_live, *rows, places = inputs.unpack(self._inputs, (depth, count, count, 2 * count))
        positions, slots = (column.view(depth, size) for column in rows)
        positions = positions + sampler.num_accepted.index_select(0, slots[0])
        x = self._hidden.index_select(0, slots[0])
        tokens = [sampler.last_tokens.index_select(0, slots[0]).int()]
        self._target.rank.broadcast(tokens[0])  # Only rank 0 samples.
        zeros = self._zeros[:size]
        greedy = SampleRows(zeros, zeros, zeros, zeros)
        for d in range(depth):
            batch = self._batch_of(num_live[d, None], positions[d], slots[d])
            x = model.forward(x, tokens[d], batch, cache, d)
            tokens.append(self._target.kernels.sample(model.logits(x), greedy, self._greedy))
        self._step_inputs[places.view(count, 2)] = torch.cat(tokens[1:]).clamp_(min=0)[:, None]
