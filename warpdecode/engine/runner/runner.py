"""Owns the device's state, and queues a planned step on it without waiting."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor

from warpdecode.engine.plan import PADDING_PAGE, PAGE_SIZE, Chunk, StepPlan, Transfer, pages_for
from warpdecode.engine.process.pipes import NO_PEERS, RankPipes
from warpdecode.engine.runner import inputs
from warpdecode.engine.runner.drafts import DraftRunner
from warpdecode.engine.runner.graphs import Graphs, Work, padded_draft_sizes, padded_sizes, size_for
from warpdecode.engine.runner.inputs import Download, upload, write
from warpdecode.engine.runner.pending import PendingLogprobs, PendingStep, Unsampled
from warpdecode.engine.runner.prefill_graphs import PrefillGraphs
from warpdecode.engine.runner.sampler import Sampler
from warpdecode.engine.runner.states import States
from warpdecode.engine.runner.transfers import Transfers
from warpdecode.kernels.ops import Batch
from warpdecode.kernels.sampling.reference import SampleRows
from warpdecode.model.transformer import Transformer

SCORED_ROWS = 256  # Prompts are scored this many rows at a time, as each takes V floats.

Score = Callable[[int, range, Tensor], None]  # A chunk's index, some positions and their logits.
_ON_RANK_0: Any = None  # Stands for a chunk's sequence, which the other ranks do without.
_CHUNK_FIELDS = attrgetter(*(field.name for field in fields(Chunk)[1:]))
_SAMPLED = "sampled"  # Tells the other ranks to take in the step's tokens.


class Runner:
    """Starts with the padding page alone, so that a warm-up can measure what is left for more."""

    def __init__(self, model: Transformer, num_slots: int, max_rows_with_drafts: int = 0) -> None:
        self.model, self.num_slots = model, num_slots
        self.max_rows_with_drafts = max_rows_with_drafts
        self.max_decode_rows = max(num_slots, max_rows_with_drafts)
        self.device = device = model.rotary.device
        self.padding_slot = num_slots
        self.cache = model.new_cache(PAGE_SIZE)
        self.sampler = Sampler(num_slots + 1, model.config.vocab_size, device)
        self.num_state_pages = model.num_state_pages(PAGE_SIZE)
        self.states: States | None = None
        if self.num_state_pages:
            self.states = States(model, num_slots + 1, max_rows_with_drafts)
        self.graphs: Graphs | None = None  # Of decode, up to the head, which sees no padding.
        self._prefill_graphs: PrefillGraphs | None = None
        self.followers = NO_PEERS  # Until start-up ends, each rank plans the same steps itself.
        table_shape = (num_slots + 1, pages_for(len(model.rotary)))
        self._page_table = torch.full(table_shape, PADDING_PAGE, dtype=torch.int32, device=device)
        length = inputs.max_packed_length(self.max_decode_rows)
        self._decode_inputs = torch.zeros(length, dtype=torch.int32, device=device)
        self.head: DraftRunner | None = None
        if model.weights.draft:
            shared = self._batch, self.sampler.state, self._decode_inputs
            self.head = DraftRunner(model, *shared, max_rows_with_drafts)

    def allocate(self, num_pages: int, num_host_rows: int) -> None:
        self.cache = self.model.new_cache((num_pages + 1) * PAGE_SIZE)
        self.transfers = Transfers(self.cache, num_host_rows)

    def capture(self, max_step_tokens: int) -> None:
        """The graphs hold the cache's address, so this follows `allocate`.

        An update of the states reads what its decode left, so no other graph may run between them.
        """
        shapes = [(size, False) for size in padded_sizes(self.num_slots)]
        shapes += [(size, True) for size in padded_draft_sizes(self.max_rows_with_drafts)]
        work: Work = {}
        for size, has_drafts in sorted(shapes, reverse=True):
            work[size, has_drafts] = partial(self._decode, size, has_drafts)
            if has_drafts and self.states:
                work[size, "update"] = self.states.update
        self.graphs = Graphs(work)
        self._prefill_graphs = PrefillGraphs(self.model, max_step_tokens)
        if self.head:
            self.head.capture(self.cache)

    def launch(self, plan: StepPlan) -> PendingStep:
        """If the plan samples late, the step stops at its logits and needs a call to `sample`."""
        if self.followers.ends:
            rows = [_CHUNK_FIELDS(chunk) for chunk in plan.chunks]
            self.followers.send((plan.new_pages, plan.states, plan.is_ahead, rows))
        for seq in plan.admissions:
            self.sampler.admit(seq)
        step = PendingStep(plan)
        self._run(step, step.score)
        if not plan.samples_late:
            self.sample(step, {})
        return step

    def transfer(self, transfer: Transfer) -> None:
        self.followers.send(transfer)
        self.transfers.start(transfer)

    def follow(self, leader: RankPipes) -> NoReturn:
        """Compute this rank's shard of each step that rank 0 launches. EOFError ends it."""
        step = PendingStep(StepPlan())
        while True:
            message = leader.receive()
            if message == _SAMPLED:
                assert step.unsampled
                self._accept(step.plan, step.unsampled, torch.empty_like(step.unsampled.positions))
            elif isinstance(message, Transfer):
                self.transfers.start(message)
            else:
                new_pages, moves, is_ahead, rows = message
                chunks = [Chunk(_ON_RANK_0, *values) for values in rows]
                plan = StepPlan(chunks, new_pages=new_pages, states=moves, is_ahead=is_ahead)
                self._run(step := PendingStep(plan), lambda *_: None)

    def sample(self, step: PendingStep, masks: dict[int, bytearray]) -> None:
        """Queue the rest of a step, before the next launch.

        `masks` holds the allowed tokens of some rows, as bits.
        """
        rows, step.unsampled = step.unsampled, None
        if rows is None:
            step.tokens = Download(self._decode_inputs[:0])  # Only to mark the step's end.
            return
        chunks = [chunk for chunk in step.plan.chunks if chunk.sample is not None]
        allowed = self.sampler.mask(rows.logits, masks) if masks else rows.logits
        tokens = self.sampler.sample(self.model.kernels, allowed, chunks, rows.samples)
        if wanted := [n for c in chunks if (n := c.seq.request.num_logprobs) is not None]:
            step.logprobs = PendingLogprobs(rows.logits, tokens.long().clamp_(min=0), max(wanted))
        if not step.drafts and any(chunk.has_head_drafts for chunk in chunks):
            step.drafts = Download(rows.samples.drafts.clone())
        step.tokens = Download(tokens)
        if self.head or (self.states and rows.samples.max_depth):
            self.followers.send(_SAMPLED)
            self._accept(step.plan, rows, tokens)

    def _accept(self, plan: StepPlan, rows: Unsampled, tokens: Tensor) -> None:
        """Bring the head and the recurrent states up to the tokens that rank 0 has sampled."""
        num_accepted, lead = self.sampler.state.num_accepted, None
        if rows.samples.max_depth:
            self.model.rank.broadcast(num_accepted)
            lead = num_accepted.index_select(0, rows.samples.slots)
        if self.head:
            self.model.rank.broadcast(tokens)
            self.head.remember(rows, tokens, lead, self.cache)
        if self.states and lead is not None:
            self.states.accept(rows.samples.depths, lead)
            if self.graphs:
                self.graphs.replay(plan.num_decode_rows, "update")
            else:
                self.states.update()

    def _run(self, step: PendingStep, score: Score) -> None:
        """Queue a step up to the logits of the rows that sample."""
        plan = step.plan
        if plan.new_pages:
            slots, indices, pages = upload(plan.new_pages, torch.int32, self.device).unbind(1)
            self._page_table[slots, indices] = pages
        if self.states:
            self.states.move(plan.states, self.cache)
        decodes, num_rows = [c for c in plan.chunks if c.ids is None], plan.num_decode_rows
        max_depth = max(len(chunk.drafts) for chunk in plan.chunks)
        graphs, has_drafts = self.graphs if decodes else None, max_depth > 0
        size = size_for(graphs.sizes[has_drafts], num_rows) if graphs else num_rows
        columns = inputs.forward_columns(decodes, size - num_rows, self.padding_slot)
        columns += inputs.sample_columns(plan.chunks)
        write(self._decode_inputs, inputs.pack(columns))
        views = inputs.unpack(self._decode_inputs, map(len, columns))
        slots, indices, depths, drafts, positions = views[4:]
        if self.head and (plan.is_ahead or any(chunk.has_head_drafts for chunk in decodes)):
            self.head.draft(plan, views, self.cache)
            if plan.samples_late:  # The masks need them, and can then overlap the forward pass.
                step.drafts = Download(drafts.clone())
        # Decoding rows take their own pass, so they keep their graphs and kernels beside a prefill.
        parts = self._prefill(plan, len(decodes), score)
        if decodes:
            x = (graphs.replay if graphs else self._decode)(size, has_drafts)
            parts.insert(0, x[:num_rows])
        if parts:
            x = torch.cat(parts) if len(parts) > 1 else parts[0]
            samples = SampleRows(slots, indices, depths, drafts, max_depth)
            step.unsampled = Unsampled(x, self.model.logits(x), samples, positions)

    def _prefill(self, plan: StepPlan, first: int, score: Score) -> list[Tensor]:
        """Run the chunks from `first` on. Return the residual stream of each row that samples."""
        if not (chunks := plan.chunks[first:]):
            return []
        columns = inputs.forward_columns(chunks, 0, self.padding_slot)
        packed = upload(inputs.pack(columns), torch.int32, self.device)
        *places, ids = inputs.unpack(packed, map(len, columns))
        batch = replace(self._batch(*places), prefills=tuple(chunk.positions for chunk in chunks))
        if self.states and plan.states.saves:
            batch = self.states.saving(batch, plan.states.saves)
        graphs = self.graphs and self._prefill_graphs
        model = graphs if graphs and len(ids) <= graphs.max_rows else self.model
        stream = model.forward(ids, batch, self.cache)
        if self.head:
            self.head.remember_prompts(stream, chunks, batch, self.cache)
        streams = stream.split([len(chunk.positions) for chunk in chunks])
        for index, (chunk, x) in enumerate(zip(chunks, streams, strict=True), first):
            for start in range(0, len(chunk.scored), SCORED_ROWS):
                scored = chunk.scored[start : start + SCORED_ROWS]
                rows = x[scored.start - chunk.positions.start :][: len(scored)]
                score(index, scored, self.model.logits(rows))
        return [x[-1:] for chunk, x in zip(chunks, streams, strict=True) if chunk.samples]

    def _decode(self, size: int, has_drafts: bool) -> Tensor:
        *places, given = inputs.unpack(self._decode_inputs, (1, size, size, size))
        batch = self._batch(*places)
        ids, updates = self.sampler.state.last_tokens.index_select(0, batch.slots), None
        self.model.rank.broadcast(ids)  # Only rank 0 samples.
        if has_drafts:
            ids = torch.where(given == inputs.LAST_SAMPLED, ids, given)
            batch = replace(batch, has_drafts=True)
            updates = self.states.defer(batch) if self.states else None
        return self.model.forward(ids, batch, self.cache, updates)

    def _batch(self, num_live: Tensor, positions: Tensor, slots: Tensor) -> Batch:
        states = self.states.table if self.states else None
        return Batch(positions, slots, self._page_table, PAGE_SIZE, num_live, state_table=states)
