"""Chooses each step's rows: continuous batching, chunked prefill, prefix reuse and preemption.

Slots and pages are freed as soon as a sequence ends or is preempted, even with a step in flight.
That is safe because the device runs steps in order: a new owner writes after the old one has.
"""

from bisect import insort
from collections import deque
from dataclasses import replace
from itertools import count
from operator import attrgetter

from warpdecode.engine.plan import Chunk, ChunkResult, Drafts, Reasoning, Sequence, StepPlan
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager
from warpdecode.engine.speculative.ngram import Drafter
from warpdecode.protocol import EngineStats, FinishReason, Request, TokenDelta

# Attending to this much context costs a token about as much as the rest of the model does
# (Qwen3-30B-A3B on an H100).
_CONTEXT_PER_TOKEN_COST = 8192
# Each page of a new sequence is hashed and entered in its table, even if it is cached. Past this
# many in a step the queue waits for the next, or the choices of a long prompt would stall the rest.
ADMITTED_PAGES_PER_STEP = 8192
_ARRIVAL = attrgetter("arrival")


class Scheduler:
    def __init__(
        self, cache: KVCacheManager, num_slots: int, max_step_tokens: int, has_head: bool = False
    ) -> None:
        assert num_slots <= max_step_tokens, "every running sequence must be able to decode"
        self.cache, self.max_step_tokens, self._has_head = cache, max_step_tokens, has_head
        self.free_slots = list(reversed(range(num_slots)))
        self.sequences: dict[str, Sequence] = {}
        self.waiting: list[Sequence] = []  # Both lists are oldest first.
        self.running: list[Sequence] = []
        self.num_preemptions = self.num_drafts = 0
        self.num_draft_tokens = self.num_accepted_tokens = 0
        self._arrivals = count()
        self._may_admit = False  # Spares plain decode steps a look at a queue that is stuck.
        self._unready: Sequence | None = None  # The first in the queue that needs a transfer.

    @property
    def stats(self) -> EngineStats:
        return EngineStats(
            num_slots=len(self.running) + len(self.free_slots),
            num_running=len(self.running),
            num_waiting=len(self.waiting),
            num_used_pages=self.cache.num_pages - self.cache.num_free,
            num_cached_pages=self.cache.num_idle,
            num_empty_pages=self.cache.num_free - self.cache.num_idle,
            num_preemptions=self.num_preemptions,
            num_drafts=self.num_drafts,
            num_draft_tokens=self.num_draft_tokens,
            num_accepted_tokens=self.num_accepted_tokens,
            num_host_pages=len(self.cache.host.row_of),
            num_restored_pages=self.cache.num_restored,
        )

    def add(self, request: Request, drafter: Drafter | None = None) -> None:
        tokens = list(request.prompt)
        seq = Sequence(request, tokens, len(tokens), arrival=next(self._arrivals), drafter=drafter)
        seq.lookahead = int(self._has_head)
        if budget := request.thinking_budget:
            seq.reasoning = Reasoning(budget, is_open=budget.open_id is None)
        self.sequences[request.id] = seq
        self.waiting.append(seq)
        self._may_admit = True

    def abort(self, request_id: str) -> None:
        if seq := self.sequences.get(request_id):
            self._end(seq)

    def can_plan_ahead(self) -> bool:
        """Whether the next plan holds however many of the head's drafts in flight are accepted.

        They must not reach a reply's end, a page that has to be evicted, or a snapshot.
        """
        return all(
            s.num_unsure < min(self.cache.max_drafts(s), s.request.max_tokens - s.num_sampled)
            for s in self.running
            if s.num_unsure
        )

    def plan(self, drafts: Drafts | None = None) -> StepPlan:
        """Plan the next step from token counts alone: every decode with its drafts, then prefill.

        The host's drafts need every earlier step committed, and their own before the next plan.
        """
        plan, num_preemptions = StepPlan(), self.num_preemptions
        self._plan_decodes(plan)
        plan.is_ahead = any(chunk.seq.num_unsure for chunk in plan.chunks)
        self._may_admit |= bool(self._unready) and not self.cache.is_transferring
        # A sequence preempted just now may have a token in flight, and cannot restart without it.
        if self._may_admit and self.num_preemptions == num_preemptions:
            self._may_admit, self._unready = False, None
            self._admit(plan)
        # The drafts were chosen for the sequences that ran before, and may have left no more rows.
        drafts = drafts if drafts and not plan.admissions else {}
        if prefilling := [seq for seq in self.running if seq.num_to_prefill and not seq.is_paused]:
            num_rows = sum(1 + len(drafts.get(chunk.seq, ())) for chunk in plan.chunks)
            self._plan_prefills(prefilling, self.max_step_tokens - num_rows, plan)
        self.cache.plan_snapshots(plan)
        self.cache.plan_transfers(self._unready, plan)
        for index, chunk in enumerate(plan.chunks if drafts else ()):
            if chunk.ids is None:
                plan.chunks[index] = self._drafted(chunk, drafts.get(chunk.seq, ()), plan)
        return plan

    def commit(
        self, plan: StepPlan, results: list[ChunkResult], following: StepPlan | None = None
    ) -> list[TokenDelta]:
        """Advance sequences by a finished step. Those that ended meanwhile drop their token.

        If the `following` step was planned ahead, its rows move to where the device has put them.
        """
        pairs = list(zip(plan.chunks, results, strict=True))
        if following and following.is_ahead:
            leads = {chunk.seq: max(len(result.tokens) - 1, 0) for chunk, result in pairs}
            following.chunks = [chunk.moved(leads.get(chunk.seq, 0)) for chunk in following.chunks]
        deltas = (
            self._advance(chunk, result)
            for chunk, result in pairs
            if not chunk.seq.ended and chunk.seq not in plan.paused
        )
        return [delta for delta in deltas if delta]

    def pause(self, chunk: Chunk, plan: StepPlan) -> None:
        """Drop the token of a chunk in the newest plan. Its row runs again after the pause."""
        seq = chunk.seq
        seq.is_paused, seq.num_unsure = True, 0
        plan.paused.add(seq)
        self.cache.free(seq, keep=seq.num_planned)
        seq.num_planned -= 1
        seq.length -= 1
        if chunk.scored:  # Its scores go unread too.
            seq.num_planned = seq.num_scored = chunk.scored.start
        if seq.state:  # It has taken the row in, and cannot go back.
            self._preempt(seq)
            seq.awaits_masks = True

    def resume(self, request_id: str) -> None:
        seq = self.sequences[request_id]
        seq.is_paused = False
        self._may_admit |= not seq.pages

    def _plan_decodes(self, plan: StepPlan) -> None:
        for seq in self.running:  # Preemption shortens this list, but only from seq onwards.
            if seq.is_paused or seq.num_to_prefill or seq.num_sampled >= seq.request.max_tokens:
                continue
            while not self.cache.allocate(seq, seq.length + seq.num_unsure, plan):
                # The youngest has the least work to redo, and the oldest always gets to finish.
                self._preempt(youngest := self.running[-1])
                if youngest is seq:
                    return
            rows = range(seq.num_planned, seq.length)
            plan.chunks.append(Chunk(seq, seq.slot, rows, ids=None, sample=seq.num_sampled))
            seq.num_planned, seq.length = seq.length, seq.length + 1

    def _drafted(self, chunk: Chunk, drafts: tuple[int, ...], plan: StepPlan) -> Chunk:
        """Drafts borrow pages that are empty, and never preempt."""
        seq, rows = chunk.seq, chunk.positions
        drafts = drafts[: max(self.cache.max_drafts(seq) - seq.num_unsure, 0)]
        seq.num_unsure += len(drafts)
        self.cache.allocate(seq, rows.stop + seq.num_unsure, plan)
        return replace(chunk, positions=range(rows.start, rows.stop + len(drafts)), drafts=drafts)

    def _accept_drafts(self, chunk: Chunk, num_accepted: int) -> None:
        """The KV of rejected drafts lies past the sequence's end, until it is rewritten."""
        seq = chunk.seq
        seq.num_planned += num_accepted
        seq.length += num_accepted
        seq.num_unsure -= len(chunk.drafts)
        self.cache.free(seq, keep=seq.num_planned + seq.num_unsure)
        self.num_drafts += 1
        self.num_draft_tokens += len(chunk.drafts)
        self.num_accepted_tokens += num_accepted

    def _plan_prefills(self, prefilling: list[Sequence], budget: int, plan: StepPlan) -> None:
        """Shortest first, but half is kept for the oldest, so that short ones cannot starve it."""
        for seq in prefilling:
            # Prompts that arrive together share what the first has computed since they started.
            matched = self.cache.match(seq, seq.num_planned)
            if matched and self.cache.is_on_device(matched):
                self._skip(seq, matched, plan)
        oldest = prefilling[0]
        kept = min(oldest.num_to_prefill * self._token_cost(oldest), (budget + 1) // 2)
        budget -= kept
        for seq in sorted(prefilling, key=attrgetter("num_to_prefill")):
            if seq is oldest:
                budget += kept
            if budget:
                cost = self._token_cost(seq)
                size = min(seq.num_to_prefill, -(-budget // cost))
                plan.chunks.append(self._next_chunk(seq, size))
                budget = max(budget - size * cost, 0)

    def _token_cost(self, seq: Sequence) -> int:
        """Chunks shrink deep in a prompt, to keep the pause for other sequences about the same."""
        return 1 if len(self.running) == 1 else 1 + seq.num_planned // _CONTEXT_PER_TOKEN_COST

    def _next_chunk(self, seq: Sequence, size: int) -> Chunk:
        request, start = seq.request, seq.num_planned
        end = seq.num_planned = start + size
        scored = range(0)
        if request.score_prompt:  # After a preemption, only what was not scored before it.
            scored = range(seq.num_scored, min(end, len(request.prompt) - 1))
            seq.num_scored += len(scored)
        elif self.cache.caches_prefixes and end < len(request.prompt):
            scored = range(end - 1, end)  # Pages are cached only after finite logits.
        sample = seq.num_sampled if end == seq.prefill_length and request.max_tokens else None
        seq.length += sample is not None
        ids, next_id = seq.tokens[start:end], seq.tokens[min(end, len(seq.tokens) - 1)]
        return Chunk(seq, seq.slot, range(start, end), ids, sample, scored, next_id=next_id)

    def _admit(self, plan: StepPlan) -> None:
        """Start sequences, oldest first, until slots or pages run out."""
        queue = deque(seq for seq in self.waiting if not seq.is_paused)
        num_promised = 0  # To those that wait for a transfer, so that others can pass them.
        while queue and self._has_room(plan):
            head = queue.popleft()
            matched = self.cache.match(head, 0)
            num_wanted = self.cache.num_wanted(head, matched)
            if num_promised + num_wanted > self.cache.num_free:
                if not num_promised:
                    self._admit_behind(head, num_wanted, queue, plan)
                return
            if not self._start(head, matched, plan):
                num_promised += num_wanted

    def _admit_behind(
        self, head: Sequence, num_wanted: int, queue: deque[Sequence], plan: StepPlan
    ) -> None:
        """Let smaller sequences pass the head of the queue, but only while it waits for older ones.

        Once those that passed are all that is in its way, nothing more does, so it cannot starve.
        """
        passed = [seq for seq in self.running if seq.arrival > head.arrival]
        if num_wanted > self.cache.num_free + sum(len(s.pages) + len(s.state) for s in passed):
            for seq in queue:
                if self._has_room(plan) and self.cache.num_wanted(seq, []) <= self.cache.num_free:
                    self._start(seq, self.cache.match(seq, 0), plan)

    def _has_room(self, plan: StepPlan) -> bool:
        if plan.admissions and len(plan.new_pages) >= ADMITTED_PAGES_PER_STEP:
            self._may_admit = True
            return False
        return bool(self.free_slots)

    def _start(self, seq: Sequence, matched: list[bytes], plan: StepPlan) -> bool:
        """Return False if it must first wait for a transfer."""
        assert seq.length == len(seq.tokens)
        if not self.cache.can_start(seq, matched):
            self._unready = self._unready or seq
            return False
        self.waiting.remove(seq)
        insort(self.running, seq, key=_ARRIVAL)
        seq.slot, seq.num_planned, seq.prefill_length = self.free_slots.pop(), 0, seq.length
        self._skip(seq, matched, plan)
        self.cache.allocate(seq, seq.length, plan)
        plan.admissions.append(seq)
        return True

    def _skip(self, seq: Sequence, matched: list[bytes], plan: StepPlan) -> None:
        """Move a prefill past the tokens that the prefix cache has."""
        end = self.cache.reuse(seq, matched, plan)
        if not seq.was_preempted:  # Finding its own work again is no saving.
            seq.num_cached_tokens += end - seq.num_planned
        seq.num_planned = end

    def _preempt(self, seq: Sequence) -> None:
        self._stop_running(seq)
        insort(self.waiting, seq, key=_ARRIVAL)
        seq.was_preempted = True
        self.num_preemptions += 1

    def _stop_running(self, seq: Sequence) -> None:
        self.running.remove(seq)
        self.free_slots.append(seq.slot)
        self.cache.free(seq)
        self._may_admit = True

    def _end(self, seq: Sequence) -> None:
        seq.ended = True
        del self.sequences[seq.request.id]
        if seq in self.running:
            self._stop_running(seq)
        else:
            self.waiting.remove(seq)
            self._may_admit = True

    def _advance(self, chunk: Chunk, result: ChunkResult) -> TokenDelta | None:
        seq, request = chunk.seq, chunk.seq.request
        if result.failed:
            self._end(seq)
            error = "No token could be chosen: the logits were NaN, infinite or all masked."
            return TokenDelta(request.id, [], error=error)
        tokens, is_first = list(result.tokens), len(seq.tokens) == len(request.prompt)
        if stops := request.stop_ids.intersection(tokens[:-1]):  # The head may draft past one.
            del tokens[min(map(tokens.index, stops)) + 1 :]
        seq.tokens += tokens
        if chunk.drafts:
            self._accept_drafts(chunk, len(tokens) - 1)
        if tokens or result.scores:
            end = chunk.positions.start + len(tokens) if chunk.drafts else chunk.positions.stop
            if self.cache.commit(seq, end) and chunk.ids is not None:
                self._may_admit = True  # The head of the queue may share this prompt.
        if request.score_prompt:
            seq.prompt_logprobs += result.scores
        if not tokens and (request.max_tokens or chunk.positions.stop < len(request.prompt)):
            return None
        reason: FinishReason | None = None
        if tokens and tokens[-1] in request.stop_ids:
            reason = "stop"
        elif len(seq.tokens) - len(request.prompt) == request.max_tokens:
            reason = "length"
        if reason:
            self._end(seq)
        return TokenDelta(
            request.id,
            tokens,
            logprobs=None if request.num_logprobs is None else [*result.logprobs[: len(tokens)]],
            prompt_logprobs=seq.prompt_logprobs if is_first and request.score_prompt else None,
            finish_reason=reason,
            num_cached_tokens=seq.num_cached_tokens if is_first else 0,
            num_predicted_tokens=seq.drafter.advance(tokens) if seq.drafter else 0,
        )
