"""The real scheduler over a device of plain integers, with its invariants checked at each step."""

from collections import Counter, defaultdict

from warpdecode.engine.plan import PADDING_PAGE, PAGE_SIZE, ChunkResult, pages_for
from warpdecode.engine.runner.pending import accepted
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager
from warpdecode.engine.scheduler.scheduler import Scheduler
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

    def run(self, plan):
        table = {(slot, index): page for slot, index, page in plan.new_pages}
        assert len(table) == len(plan.new_pages), "a scatter to one place twice has no order"
        self.table |= table
        return [self.compute(chunk) for chunk in plan.chunks]

    def locate(self, slot, position):
        page = self.table[slot, position // PAGE_SIZE]
        assert page != PADDING_PAGE
        return page, position % PAGE_SIZE

    def compute(self, chunk):
        ids, start = chunk.ids or [self.last[chunk.slot], *chunk.drafts], chunk.positions.start
        context = [self.cache[self.locate(chunk.slot, at)] for at in range(start)]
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


class Simulation:
    """Plans step N + 1 before step N commits, as the engine does."""

    def __init__(self, num_pages, num_slots=4, max_step_tokens=64, caches_prefixes=True):
        self.cache = KVCacheManager(num_pages, caches_prefixes)
        self.scheduler = Scheduler(self.cache, num_slots, max_step_tokens)
        self.num_slots, self.device, self.pending = num_slots, Device(), None
        self.deltas = defaultdict(list)

    def step(self, guess=None):
        """Return how many rows each request has in the step that was planned.

        `guess` gives a sequence's drafts. As in the engine, no step overlaps one that has any.
        """
        if guess or (self.pending and self.pending[0].has_drafts):
            self.commit(self.pending)
            self.pending = None
        drafts = {seq: guess(seq) for seq in self.scheduler.running} if guess else None
        plan, previous = self.scheduler.plan(drafts), self.pending
        self.check_plan(plan)
        self.pending = plan, self.device.run(plan)
        self.commit(previous)
        return {chunk.seq.request.id: len(chunk.positions) for chunk in plan.chunks}

    def commit(self, step):
        for delta in self.scheduler.commit(*step) if step else ():
            assert not self.has_ended(delta.id)
            self.deltas[delta.id].append(delta)
        self.check_state()
        if step and step[0].has_drafts:
            assert all(len(s.pages) == pages_for(s.num_planned) for s in self.scheduler.running)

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

    def check_state(self):
        scheduler, cache = self.scheduler, self.cache
        held = Counter(page for seq in scheduler.running for page in seq.pages)
        assert held == {page: n for page, n in enumerate(cache._num_holders) if n}
        assert sorted([*held, *cache._idle, *cache._empty]) == list(range(1, cache.num_pages + 1))
        assert cache._page_of == {key: page for page, key in cache._key_of.items()}
        assert cache._idle.keys() == cache._key_of.keys() - held.keys()
        slots = scheduler.free_slots + [seq.slot for seq in scheduler.running]
        assert sorted(slots) == list(range(self.num_slots))
        assert Counter(scheduler.running + scheduler.waiting) == Counter(
            scheduler.sequences.values()
        )
