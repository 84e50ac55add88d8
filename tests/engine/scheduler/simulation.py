"""The real scheduler over a device of plain integers, with its invariants checked at each step."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import islice, product

from warpdecode.engine.plan import FROM_HEAD, PADDING_PAGE, PAGE_SIZE, ChunkResult, pages_for
from warpdecode.engine.runner.pending import accepted
from warpdecode.engine.scheduler.host_cache import HostCache
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager
from warpdecode.engine.scheduler.scheduler import Scheduler
from warpdecode.engine.scheduler.snapshots import HybridCacheManager
from warpdecode.protocol import Logprobs

NAN_TOKEN = 99


def absorb(state, token):
    return hash((state, token))


def continuation(request):
    state, tokens = 0, []
    for token in request.prompt:
        state = absorb(state, token)
    while len(tokens) < request.max_tokens and not request.stop_ids.intersection(tokens[-1:]):
        tokens.append(state % 50)
        state = absorb(state, tokens[-1])
    return tokens


class Device:
    """An entry depends on the whole prefix, as real KV does, so any wrong page changes the reply.

    None stands for NaN, which spreads to every row of its chunk, as it does in attention.
    """

    def __init__(self):
        self.table, self.cache, self.last = {}, {}, {}
        self.host, self.in_flight, self.busy = {}, None, set()
        self.leads, self.head = {}, None  # `head(seq, index, count)` drafts output from there on.

    def transfer(self, transfer):
        """One that is not awaited ends as late as it may, and no step may touch its pages."""
        if transfer:
            assert transfer.is_awaited or not self.in_flight
            self.copy(self.in_flight)
            self.in_flight, self.busy = None, set()
            if transfer.is_awaited:
                self.copy(transfer)
            else:
                self.in_flight = transfer
                self.busy = {*transfer.stores.values(), *transfer.loads.values()}

    def copy(self, transfer):
        for row, page in transfer.stores.items() if transfer else ():
            self.host[row] = [self.cache.get((page, at)) for at in range(PAGE_SIZE)]
            assert self.host[row][0] is not None
        for row, page in transfer.loads.items() if transfer else ():
            self.cache |= {(page, at): entry for at, entry in enumerate(self.host[row])}

    def run(self, plan):
        table = {(slot, index): page for slot, index, page in plan.new_pages}
        assert len(table) == len(plan.new_pages), "a scatter to one place twice has no order"
        self.table |= table
        self.last_before = dict(self.last)
        leads = self.leads if plan.is_ahead else {}
        chunks = [c if c.ids else c.moved(leads.get(c.slot, 0)) for c in plan.chunks]
        results = [self.compute(self.with_drafts(chunk)) for chunk in chunks]
        self.leads = {c.slot: len(r.tokens) - 1 for c, r in zip(chunks, results, strict=True)}
        return results

    def with_drafts(self, chunk):
        if not chunk.has_head_drafts:
            return chunk
        return replace(chunk, drafts=self.head(chunk.seq, chunk.sample, len(chunk.drafts)))

    def locate(self, slot, position):
        page = self.table[slot, position // PAGE_SIZE]
        assert page != PADDING_PAGE and page not in self.busy
        return page, position % PAGE_SIZE

    def compute(self, chunk):
        ids, start = chunk.ids or [self.last[chunk.slot], *chunk.drafts], chunk.positions.start
        pages = [self.locate(chunk.slot, at)[0] for at in range(0, start, PAGE_SIZE)]
        context = list(map(self.cache.__getitem__, islice(product(pages, range(PAGE_SIZE)), start)))
        failed = NAN_TOKEN in ids or None in context
        for at, token in zip(chunk.positions, ids, strict=True):
            context.append(None if failed else absorb(context[-1] if at else 0, token))
            self.cache[self.locate(chunk.slot, at)] = context[-1]
        if not failed:
            self.check_context(chunk, context)
        scores = () if failed else (Logprobs(0.0, []),) * len(chunk.scored)
        if chunk.sample is None:
            return ChunkResult(scores=scores, failed=failed and bool(chunk.scored))
        sampled = [0 if failed else state % 50 for state in context[-len(chunk.samples) :]]
        tokens = accepted(chunk.drafts, sampled)
        self.last[chunk.slot] = tokens[-1]
        return ChunkResult(tokens, scores=scores, failed=failed)

    def check_context(self, chunk, context):
        if chunk.ids:
            state = 0
            for token, entry in zip(chunk.seq.tokens, context, strict=False):
                assert entry == (state := absorb(state, token))


class HybridDevice(Device):
    """States and KV overwrite each other. A state must hold just the tokens before its next row."""

    def __init__(self):
        super().__init__()
        self.states, self.saves, self.row = {}, [], 0

    def run(self, plan):
        self.states |= plan.states.assigned
        for source, target in plan.states.copies:
            self.write(target, *self.read(source))
        self.saves, self.row = plan.states.saves, 0
        written = [page for _, pages in self.saves for page in pages]
        assert len(set(written)) == len(written), "writes within one launch have no order"
        return super().run(plan)

    def write(self, pages, *state):
        assert self.busy.isdisjoint(pages)
        self.cache |= {(page, 0): (index, state) for index, page in enumerate(pages)}

    def read(self, pages):
        assert self.busy.isdisjoint(pages)
        _, state = self.cache[pages[0], 0]
        assert all(self.cache[page, 0] == (index, state) for index, page in enumerate(pages))
        return state

    def after(self, slot, num_tokens):
        return num_tokens, self.cache[self.locate(slot, num_tokens - 1)]

    def compute(self, chunk):
        slot, rows = chunk.slot, chunk.positions
        assert not rows.start or self.read(self.states[slot]) == self.after(slot, rows.start)
        result = super().compute(chunk)
        for row, pages in self.saves:
            if 0 < row - self.row <= len(chunk.ids or ()):
                self.write(pages, *self.after(slot, rows.start + row - self.row))
        self.row += len(chunk.ids or ())
        end = rows.start + len(result.tokens) if chunk.drafts else rows.stop
        self.write(self.states[slot], *self.after(slot, end))
        return result


class Simulation:
    """Plans step N + 1 before step N commits, as the engine does."""

    def __init__(
        self,
        num_pages,
        num_slots=4,
        max_step_tokens=64,
        caches_prefixes=True,
        state_size=0,
        host_rows=0,
        head=None,
    ):
        manager, device = (
            (HybridCacheManager, HybridDevice) if state_size else (KVCacheManager, Device)
        )
        self.cache = manager(num_pages, caches_prefixes, state_size, HostCache(host_rows))
        self.scheduler = Scheduler(self.cache, num_slots, max_step_tokens, bool(head))
        self.num_slots, self.device, self.pending = num_slots, device(), None
        self.deltas, self.device.head = defaultdict(list), head
        self.transfer_steps, self.num_waits, self._steps_left = 3, 0, 0

    def step(self, guess=None):
        """Return how many rows each request has in the step that was planned.

        `guess` gives a sequence's drafts. As in the engine, only the head's overlap another step.
        """
        chunks = self.pending[0].chunks if self.pending else ()
        from_host = any(chunk.drafts and not chunk.has_head_drafts for chunk in chunks)
        if guess not in (None, self.from_head) or from_host or not self.scheduler.can_plan_ahead():
            self.commit(self.pending)
            self.pending = None
        self._steps_left -= 1
        if self.cache.is_transferring and self._steps_left < 0:
            self.cache.end_transfer()
        drafts = {seq: guess(seq) for seq in self.scheduler.running} if guess else None
        plan, previous = self.scheduler.plan(drafts), self.pending
        self.check_plan(plan)
        if plan.before and (plan.before.stores or self._steps_left >= 0):
            self.num_waits, self._steps_left = self.num_waits + 1, 0
        self.device.transfer(plan.before)
        self.pending = plan, self.device.run(plan)
        self.device.transfer(plan.after)
        if plan.after:
            self._steps_left = self.transfer_steps
        self.commit(previous, plan)
        return {chunk.seq.request.id: len(chunk.positions) for chunk in plan.chunks}

    def from_head(self, seq):
        room = seq.request.max_tokens - seq.num_sampled - seq.num_unsure - 1
        return (FROM_HEAD,) * min(room, self.scheduler.max_step_tokens // self.num_slots - 1, 5)

    def pause(self, choose):
        """The mask of one of the newest step's chunks comes late, if any samples."""
        plan, _ = self.pending
        if chunks := [c for c in plan.chunks if c.sample is not None and not c.seq.ended]:
            self.scheduler.pause(chunk := choose(chunks), plan)
            self.device.last[chunk.slot] = self.device.last_before.get(chunk.slot)

    def resume(self):
        for name, seq in self.scheduler.sequences.items():
            if seq.is_paused:
                self.scheduler.resume(name)

    def commit(self, step, following=None):
        for delta in self.scheduler.commit(*step, following) if step else ():
            assert not self.has_ended(delta.id)
            self.deltas[delta.id].append(delta)
        self.check_state()
        if step and step[0].has_drafts and not following:
            running = [seq for seq in self.scheduler.running if not seq.is_paused]
            ends = [seq.num_planned + seq.num_to_prefill for seq in running]
            assert [len(seq.pages) for seq in running] == list(map(pages_for, ends))

    def run(self, *requests):
        """Finish everything, and return the cached tokens of each of these."""
        for request in requests:
            self.scheduler.add(request)
        for _ in range(20_000):
            if not self.scheduler.sequences:
                return [self.deltas[request.id][0].num_cached_tokens for request in requests]
            self.step()
        raise AssertionError("a request never finished")

    def has_ended(self, name):
        return any(delta.is_final for delta in self.deltas[name][-1:])

    def tokens(self, name):
        return [token for delta in self.deltas[name] for token in delta.token_ids]

    def check_plan(self, plan):
        assert sum(len(chunk.positions) for chunk in plan.chunks) <= self.scheduler.max_step_tokens
        assert all(chunk.positions for chunk in plan.chunks)
        assert plan.chunks or not (plan.new_pages or plan.admissions), "it would not be launched"
        for chunk in plan.chunks:
            written = chunk.seq.pages[chunk.positions.start // PAGE_SIZE :]
            assert all(self.cache._num_holders[page] == 1 for page in written)
            assert self.cache._key_of.keys().isdisjoint(written)

    def check_snapshots(self):
        """Return the pages of every state and snapshot."""
        cache, running = self.cache, self.scheduler.running
        if not cache.state_size:
            return []
        assert set(cache._writers.values()) <= set(running)
        usable = cache._snapshots.keys() - cache._writers.keys()
        assert cache._superseded.keys() <= usable <= cache._page_of.keys()
        assert cache._spare.keys() <= usable - cache._superseded.keys()
        states = [seq.state for seq in running] + [s.pages for s in cache._snapshots.values()]
        assert all(len(state) == cache.state_size for state in states)
        return [page for state in states for page in state]

    def check_state(self):
        scheduler, cache = self.scheduler, self.cache
        held = Counter(page for seq in scheduler.running for page in seq.pages)
        assert held == {page: n for page, n in enumerate(cache._num_holders) if n}
        pages = [*held, *cache._idle, *cache._empty, *cache._evicted, *self.check_snapshots()]
        assert sorted(pages) == list(range(1, cache.num_pages + 1))
        assert cache._page_of == {key: page for page, key in cache._key_of.items()}
        assert cache._idle.keys() == cache._key_of.keys() - held.keys()
        assert sorted(cache.host.row_of.values()) == list(range(len(cache.host.row_of)))
        slots = scheduler.free_slots + [seq.slot for seq in scheduler.running]
        assert sorted(slots) == list(range(self.num_slots))
        assert Counter(scheduler.running + scheduler.waiting) == Counter(
            scheduler.sequences.values()
        )
