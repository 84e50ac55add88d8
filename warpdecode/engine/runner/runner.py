"""Owns the device's state, and queues a planned step on it without waiting."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from warpdecode.engine.plan import (
    PADDING_PAGE,
    PAGE_SIZE,
    Chunk,
    ChunkResult,
    StepPlan,
    Transfer,
    pages_for,
)
from warpdecode.engine.process.pipes import NO_PEERS, RankPipes
from warpdecode.engine.runner import inputs
from warpdecode.engine.runner.graphs import DecodeGraphs
from warpdecode.engine.runner.inputs import download, upload, write
from warpdecode.engine.runner.pending import PendingLogprobs, PendingStep
from warpdecode.engine.runner.sampler import Sampler
from warpdecode.engine.runner.states import States
from warpdecode.engine.runner.transfers import Transfers
from warpdecode.kernels.ops import Batch
from warpdecode.kernels.sampling.reference import SampleRows
from warpdecode.model.transformer import Transformer

SCORED_ROWS = 256  # Prompts are scored this many rows at a time, as each takes V floats.

Score = Callable[[int, range, Tensor], None]  # A chunk's index, some positions and their logits.
_ON_RANK_0: Any = None  # Stands for a chunk's sequence, which the other ranks do without.


class Runner:
    """Starts with the padding page alone, so that a warm-up can measure what is left for more."""

    def __init__(self, model: Transformer, num_slots: int, max_rows_with_drafts: int = 0) -> None:
        self.model, self.num_slots = model, num_slots
        self.max_rows_with_drafts = max_rows_with_drafts
        self.device = device = model.rotary.device
        self.padding_slot = num_slots
        self.cache = model.new_cache(PAGE_SIZE)
        self.sampler = Sampler(num_slots + 1, model.config.vocab_size, device)
        self.num_state_pages = model.num_state_pages(PAGE_SIZE)
        self.states: States | None = None
        if self.num_state_pages:
            self.states = States(model, num_slots + 1, max_rows_with_drafts)
        self.graphs: DecodeGraphs | None = None
        self.followers = NO_PEERS  # Until start-up ends, each rank plans the same steps itself.
        table_shape = (num_slots + 1, pages_for(len(model.rotary)))
        self._page_table = torch.full(table_shape, PADDING_PAGE, dtype=torch.int32, device=device)
        length = inputs.max_packed_length(max(num_slots, max_rows_with_drafts))
        self._graph_inputs = torch.zeros(length, dtype=torch.int32, device=device)

    def allocate(self, num_pages: int, with_graphs: bool, num_host_rows: int = 0) -> None:
        """Make the real cache, and then the graphs, which hold its address."""
        self.cache = self.model.new_cache((num_pages + 1) * PAGE_SIZE)
        self.transfers = Transfers(self.cache, num_host_rows)
        if with_graphs:
            update = self.states.update if self.states else None
            sizes = self.num_slots, self.max_rows_with_drafts
            self.graphs = DecodeGraphs(self._decode, update, *sizes)

    def launch(self, plan: StepPlan) -> PendingStep:
        """If a row may be masked, the step stops at its logits and needs a call to `sample`."""
        if self.followers.ends:
            rows = [(c.slot, c.positions, c.ids, c.sample, c.scored, c.drafts) for c in plan.chunks]
            self.followers.send((plan.new_pages, plan.states, rows))
        for seq in plan.admissions:
            self.sampler.admit(seq)
        step = PendingStep(plan)
        step.unsampled = self._run(plan, step.score)
        if not plan.may_force and all(chunk.seq.request.grammar is None for chunk in step.sampling):
            self.sample(step, {})
        return step

    def transfer(self, transfer: Transfer) -> None:
        self.followers.send(transfer)
        self.transfers.start(transfer)

    def finish(self, step: PendingStep) -> list[ChunkResult]:
        """Wait for a step. If it has drafts, this must come before the next launch."""
        results = step.wait()
        if self.states and step.plan.has_drafts:
            accepted: list[int] = []
            for chunk, result in zip(step.plan.chunks, results, strict=True):
                accepted += [row < len(result.tokens) for row in range(len(chunk.positions))]
            self.followers.send(accepted)
            self._update_states(accepted)
        return results

    def follow(self, leader: RankPipes) -> None:
        """Compute this rank's shard of each step that rank 0 launches, until the pipe closes."""
        while True:
            try:
                message = leader.receive()
            except EOFError:
                return
            if isinstance(message, list):
                self._update_states(message)
            elif isinstance(message, Transfer):
                self.transfers.start(message)
            else:
                new_pages, moves, rows = message
                chunks = [Chunk(_ON_RANK_0, *fields) for fields in rows]
                self._run(StepPlan(chunks, new_pages=new_pages, states=moves), lambda *_: None)

    def sample(self, step: PendingStep, masks: dict[int, bytearray]) -> None:
        """Queue the rest of a step, before the next launch.

        `masks` holds the allowed tokens of some rows, as bits.
        """
        if step.unsampled is not None:
            (logits, samples), chunks, step.unsampled = step.unsampled, step.sampling, None
            allowed = self.sampler.mask(logits, masks) if masks else logits
            tokens = self.sampler.sample(self.model.kernels, allowed, chunks, samples)
            step.tokens = download(tokens)
            if wanted := [n for c in chunks if (n := c.seq.request.num_logprobs) is not None]:
                step.logprobs = PendingLogprobs(logits, tokens.long().clamp_(min=0), max(wanted))
        if self.device.type == "cuda":
            step.done = torch.cuda.Event()
            step.done.record()

    def _update_states(self, accepted: list[int]) -> None:
        assert self.states
        self.states.accept(accepted)
        if self.graphs:
            self.graphs.replay_update(len(accepted))
        else:
            self.states.update()

    def _run(self, plan: StepPlan, score: Score) -> tuple[Tensor, SampleRows] | None:
        """Return the logits of the rows that sample. Every collective of a step is in here."""
        if plan.new_pages:
            slots, indices, pages = upload(plan.new_pages, torch.int32, self.device).unbind(1)
            self._page_table[slots, indices] = pages
        if self.states:
            self.states.move(plan.states, self.cache)
        max_depth = max(len(chunk.drafts) for chunk in plan.chunks)
        x, (rows, slots, indices, depths, drafts) = self._layers(plan.chunks, max_depth > 0)
        if has_prefill := plan.chunks[-1].ids is not None:
            self._score(x, plan.chunks, score)
        if not len(rows):
            return None
        x = x.index_select(0, rows) if has_prefill else x[: len(rows)]
        return self.model.logits(x), SampleRows(slots, indices, depths, drafts, max_depth)

    def _layers(self, chunks: list[Chunk], has_drafts: bool) -> tuple[Tensor, list[Tensor]]:
        """Return the residual stream and the device's copy of `inputs.sample_columns`."""
        graphs = self.graphs if chunks[-1].ids is None else None  # Prefill runs eagerly.
        num_rows = sum(len(chunk.positions) for chunk in chunks)
        size = graphs.size_for(num_rows, has_drafts) if graphs else num_rows
        forward = inputs.forward_columns(chunks, size - num_rows, self.padding_slot)
        columns = forward + inputs.sample_columns(chunks)
        if graphs:
            write(packed := self._graph_inputs, inputs.pack(columns))
            x = graphs.replay(size, has_drafts)
        else:
            packed = upload(inputs.pack(columns), torch.int32, self.device)
            prefills = tuple(chunk.positions for chunk in chunks if chunk.ids is not None)
            num_decode = num_rows - sum(map(len, prefills))
            views = inputs.unpack(packed, map(len, forward))
            x = self._forward(views, num_decode, has_drafts, prefills)
        return x, inputs.unpack(packed, map(len, columns))[len(forward) :]

    def _decode(self, size: int, has_drafts: bool) -> Tensor:
        columns = inputs.unpack(self._graph_inputs, (1, size, size, size))
        return self._forward(columns, size, has_drafts, ())

    def _forward(
        self, columns: list[Tensor], num_decode: int, has_drafts: bool, prefills: tuple[range, ...]
    ) -> Tensor:
        num_live, positions, slots, given = columns
        ids = self.sampler.state.last_tokens.index_select(0, slots)
        if num_decode:
            self.model.rank.broadcast(ids[:num_decode])  # Only rank 0 samples.
        if has_drafts or num_decode < len(ids):
            ids = torch.where(given == inputs.LAST_SAMPLED, ids, given)
        places = positions, slots, self._page_table, PAGE_SIZE
        batch = Batch(*places, num_live, num_decode, has_drafts, prefills)
        if self.states:
            return self.states.forward(self.model, ids, batch, self.cache)
        return self.model.forward(ids, batch, self.cache)

    def _score(self, x: Tensor, chunks: list[Chunk], score: Score) -> None:
        for index, end in enumerate(accumulate(len(chunk.positions) for chunk in chunks)):
            chunk = chunks[index]
            for start in range(0, len(chunk.scored), SCORED_ROWS):
                scored = chunk.scored[start : start + SCORED_ROWS]
                first = end - chunk.positions.stop + scored.start
                score(index, scored, self.model.logits(x[first : first + len(scored)]))
