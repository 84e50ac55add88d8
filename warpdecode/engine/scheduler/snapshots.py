"""The cache manager for models with recurrent states, which lie in the same pages as the KV.

A state cannot be cut back, so a prefix is reusable only up to a snapshot: a copy of the state at a
page's end, named by that page's key. Snapshots count as free memory, so they never preempt.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from warpdecode.engine.plan import PAGE_SIZE, Chunk, Sequence, StepPlan
from warpdecode.engine.scheduler.host_cache import HostCache, Key
from warpdecode.engine.scheduler.prefix_cache import KVCacheManager, page_key

PROMPT_TAIL = 32  # The next turn may rewrite this much of a prompt's end, such as its `<think>`.
DECODE_INTERVAL = 256
KEPT_INTERVAL = 8192  # Bounds what a branch at an unforeseen place computes again.
# A snapshot is as large as the KV of thousands of tokens. So spare ones, which a next turn can do
# without, may fill only this much of the pool at the cost of pages, if a recent request was long.
SPARE_FRACTION = 1 / 16
RECENT_REQUESTS = 1024


class Snapshot(NamedTuple):
    position: int
    pages: list[int]
    is_branch: bool  # A prompt has been seen to leave a cached one here.


class HybridCacheManager(KVCacheManager):
    def __init__(
        self, num_pages: int, caches_prefixes: bool, state_size: int, host: HostCache | None = None
    ) -> None:
        super().__init__(num_pages, caches_prefixes, state_size, host)
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()  # Least recently used first.
        self._writers: dict[bytes, Sequence] = {}  # Of those that no logits vouch for yet.
        self._superseded: dict[bytes, None] = {}  # These two are sets in the order of eviction.
        self._spare: dict[bytes, None] = {}
        self._max_spare = max(SPARE_FRACTION * num_pages / state_size, 2)
        self._num_since_long = RECENT_REQUESTS  # How many have stopped since a long one did.

    @property
    def num_idle(self) -> int:
        return len(self._idle) + len(self._snapshots) * self.state_size

    def max_drafts(self, seq: Sequence) -> int:
        """Drafts stop at the next snapshot's position, so that a step starts there."""
        most = super().max_drafts(seq)
        return min(most, -seq.num_planned % DECODE_INTERVAL) if self._shares(seq) else most

    def match(self, seq: Sequence, position: int) -> list[bytes]:
        """Stop at the deepest snapshot, and note a branch if the pages go well past it."""
        num_pages = len(keys := super().match(seq, position))
        while keys and not self._has_snapshot(keys[-1]):
            keys.pop()
        if (num_pages - len(keys)) * PAGE_SIZE >= DECODE_INTERVAL:
            seq.observed_branch = (position // PAGE_SIZE + num_pages) * PAGE_SIZE
        return keys

    def reuse(self, seq: Sequence, matched: list[bytes], plan: StepPlan) -> int:
        """Also give a new sequence its state, and load the snapshot at the match's end."""
        end, source = super().reuse(seq, matched, plan), None
        if matched:
            seq.resumed_at, source = end, self._snapshots[matched[-1]].pages
            self._rank_path(seq, end)
        if not seq.state:
            seq.state = self._take(self.state_size)  # It may evict the source, and overlap it.
            plan.states.assigned.append((seq.slot, seq.state))
        if source:
            plan.states.copies.append((source, seq.state))
        return end

    def plan_snapshots(self, plan: StepPlan) -> None:
        """Take only as many as fit together: two that one step writes must not share a page."""
        room, first_row = self.num_free // self.state_size, 0
        for chunk in plan.chunks:
            seq, rows = chunk.seq, chunk.positions
            for position in _positions(chunk) if self._shares(seq) else ():
                if not room or (key := _key(seq, position)) in self._snapshots:
                    continue
                pages, room = self._take(self.state_size), room - 1
                self._snapshots[key] = Snapshot(position, pages, position == seq.observed_branch)
                self._writers[key] = seq
                if chunk.ids is None:
                    plan.states.copies.append((seq.state, pages))
                else:
                    plan.states.saves.append((first_row + position - rows.start, pages))
            first_row += len(chunk.ids or ())

    def commit(self, seq: Sequence, num_tokens: int) -> bool:
        is_shared = super().commit(seq, num_tokens)
        for key in self._written_by(seq):
            if (position := self._snapshots[key].position) > num_tokens:
                continue
            name = _key(seq, position)
            if name in self._page_of and (name == key or name not in self._snapshots):
                del self._writers[key]
                self._snapshots[name] = self._snapshots.pop(key)
                self._rank_path(seq, position)
            else:
                self._drop(key)  # Another sequence had it first, or had its page and lost that.
        return is_shared

    def free(self, seq: Sequence, keep: int = 0) -> None:
        if not keep:
            self._num_since_long = 0 if self._is_long(seq) else self._num_since_long + 1
            self._empty += seq.state
            seq.state = []
            for key in self._written_by(seq):
                self._drop(key)
        super().free(seq, keep)

    def _is_long(self, seq: Sequence) -> bool:
        """Whether its KV is larger than a snapshot."""
        return len(seq.tokens) > self.state_size * PAGE_SIZE

    def _is_usable(self, key: bytes) -> bool:
        return key in self._snapshots and key not in self._writers

    def _has_snapshot(self, key: bytes) -> bool:
        return self._is_usable(key) or all(part in self.host.row_of for part in self._parts(key))

    def _parts(self, key: bytes) -> Iterator[Key]:
        return ((key, index) for index in range(self.state_size))

    def _absent(self, matched: list[bytes]) -> list[Key]:
        is_absent = matched and not self._is_usable(matched[-1])
        return [*super()._absent(matched), *(self._parts(matched[-1]) if is_absent else ())]

    def _restore(self, matched: list[bytes], absent: list[Key], num_new: int) -> dict[Key, int]:
        """Also bring the snapshot at the match's end back, or make it the last to go."""
        key = matched[-1] if matched else b""
        if key in self._writers:
            self._drop(key)
        elif key in self._snapshots:
            self._superseded.pop(key, None)
            self._spare.pop(key, None)
            self._snapshots.move_to_end(key)
        pages = super()._restore(matched, absent, num_new)
        if (key, 0) in pages:
            state = [pages[part] for part in self._parts(key)]
            self._snapshots[key] = Snapshot(len(matched) * PAGE_SIZE, state, is_branch=False)
            self._arriving.add(key)
        return pages

    def _written_by(self, seq: Sequence) -> list[bytes]:
        return [key for key, writer in self._writers.items() if writer is seq]

    def _rank_path(self, seq: Sequence, end: int) -> None:
        """Sort the snapshots along its tokens, up to `end`, as needed, spare or superseded."""
        likely = {seq.resumed_at, *_prompt_positions(seq)}
        num_repeated = max(seq.resumed_at, seq.observed_branch)  # An earlier prompt had them too.
        path = filter(self._snapshots.__contains__, seq.page_keys[: end // PAGE_SIZE + 1])
        for key in filter(self._is_usable, path):
            position, _, is_branch = self._snapshots[key]
            self._superseded.pop(key, None)
            self._spare.pop(key, None)
            is_lasting = is_branch or position % KEPT_INTERVAL == 0
            if position in likely and (self._is_long(seq) or position <= num_repeated):
                self._snapshots.move_to_end(key)
            elif position in likely or is_lasting or position == end:
                self._spare[key] = None
            else:
                self._superseded[key] = None

    def _evict_ahead(self, count: int) -> None:
        """Spare the unvouched snapshots, which would be lost, and one that is about to be used."""
        most = self.num_free - (len(self._writers) + 1) * self.state_size
        self._evict_until(min(count + self._reserve, most))

    def _evict_next(self) -> None:
        """Superseded snapshots, surplus spare ones, idle pages with theirs, then all the rest."""
        has_surplus = self._num_since_long < RECENT_REQUESTS and len(self._spare) > self._max_spare
        if self._superseded or has_surplus or not self._idle:
            usable = filter(self._is_usable, self._superseded or self._spare or self._snapshots)
            self._evict_snapshot(next(chain(usable, self._writers)))
            return
        if self._is_usable(key := self._key_of[next(iter(self._idle))]):
            self._evict_snapshot(key)
        super()._evict_next()

    def _evict_snapshot(self, key: bytes) -> None:
        """Snapshots are large, so unlikely ones must not push histories out of the host cache."""
        position, pages, _ = self._snapshots[key]
        is_short = key in self._spare and position <= self.state_size * PAGE_SIZE
        if not (is_short or key in self._writers or key in self._superseded):
            for part, page in zip(self._parts(key), pages, strict=True):
                self.host.store(part, page)
            if key in self._spare and position % KEPT_INTERVAL == 0:
                self.host.demote(self._parts(key))
        self._drop(key)

    def _drop(self, key: bytes) -> None:
        self._evicted += self._snapshots.pop(key).pages
        for keys in (self._writers, self._superseded, self._spare):
            keys.pop(key, None)


def _key(seq: Sequence, position: int) -> bytes:
    """While the key needs a token that is in flight, a stand-in that matches nothing."""
    is_known = position + seq.lookahead <= len(seq.tokens)
    return page_key(seq, position // PAGE_SIZE - 1) if is_known else b"%d" % seq.arrival


def _prompt_positions(seq: Sequence) -> set[int]:
    """Where later prompts are likely to leave this one."""
    request = seq.request
    points = (*request.branch_points, len(request.prompt) - PROMPT_TAIL)
    return {(p - seq.lookahead) // PAGE_SIZE * PAGE_SIZE for p in points} | {seq.observed_branch}


def _positions(chunk: Chunk) -> list[int]:
    """A decode's snapshot is copied before its rows run. A prefill's are written on the way."""
    start, stop = chunk.positions.start, chunk.positions.stop
    if chunk.ids is None:
        return [] if start % DECODE_INTERVAL else [start]
    stop = min(stop, len(chunk.seq.tokens) - chunk.seq.lookahead)
    wanted = _prompt_positions(chunk.seq).union(range(0, stop + 1, KEPT_INTERVAL))
    return sorted(position for position in wanted if start < position <= stop)
