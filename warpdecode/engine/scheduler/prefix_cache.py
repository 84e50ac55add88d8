"""The KV cache manager: gives sequences their pages, caches full ones, and evicts old prefixes.

Each page is held by sequences, or idle with a cached prefix, or evicted, or empty. Evicted pages go
to the host cache, and are empty once that transfer has ended. One transfer at a time runs beside
the steps. It keeps a reserve of pages empty, and brings a waiting sequence's prefix back.
"""

import hashlib
from array import array
from collections import OrderedDict
from functools import lru_cache
from itertools import accumulate, repeat

from warpdecode.engine.plan import PADDING_PAGE, PAGE_SIZE, Sequence, StepPlan, Transfer, pages_for
from warpdecode.engine.scheduler.host_cache import HostCache, Key

_PAGE_BYTES = 4 * PAGE_SIZE
_RUN_TOKENS = 64 * PAGE_SIZE  # The keys of a prompt's pages are remembered in runs this long.
_NUM_REMEMBERED_RUNS = 4096  # About 36 MiB.
_DRAFT_PAGES = 32  # The reserve without a host cache, where only drafts need one.


class KVCacheManager:
    """Owns pages 1 to `num_pages`. A page that it gives to a sequence is listed in the plan."""

    def __init__(
        self, num_pages: int, caches_prefixes: bool, state_size: int, host: HostCache | None = None
    ) -> None:
        self.num_pages, self.caches_prefixes = num_pages, caches_prefixes
        self.state_size = state_size  # The pages of a running sequence's recurrent state.
        self._num_holders = [0] * (num_pages + 1)
        self._empty = list(range(num_pages, PADDING_PAGE, -1))
        self._evicted: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.host, self.num_restored = host or HostCache(), 0
        most = min(num_pages, self.host.num_rows) // 4
        for_transfers = min(num_pages // 16 + 4 * state_size, most)
        self._reserve = max(for_transfers, min(num_pages // 64, _DRAFT_PAGES))
        self.is_transferring = self._must_wait = False
        self._arriving: set[Key] = set()  # What the transfer loads,
        self._served: Sequence | None = None  # and for whom.

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evicted) + self.num_idle

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def max_drafts(self, seq: Sequence) -> int:
        """How many rows may follow those that are planned. They may be wrong, so none evicts."""
        return (len(seq.pages) + len(self._empty)) * PAGE_SIZE - seq.num_planned

    def num_wanted(self, seq: Sequence, matched: list[bytes]) -> int:
        """How many free pages a waiting sequence takes. Those that others hold cost nothing."""
        pages = filter(None, map(self._page_of.get, matched))
        num_shared = len([page for page in pages if self._num_holders[page]])
        return pages_for(seq.length) - num_shared + self.state_size

    def match(self, seq: Sequence, position: int) -> list[bytes]:
        """Return the keys of cached pages from the one that holds `position`, up to the first miss.

        The last token is always computed, even on a full hit: sampling needs its logits.
        """
        if not self._shares(seq):
            return []
        end = (seq.length - 1) // PAGE_SIZE
        page_key(seq, end - 1)  # Computes all before it too.
        keys = seq.page_keys[position // PAGE_SIZE + 1 : end + 1]
        for index, key in enumerate(keys):
            if key not in self._page_of and key not in self.host.row_of:
                return keys[:index]
        return keys

    def is_on_device(self, matched: list[bytes]) -> bool:
        return not self._absent(matched) and self._arriving.isdisjoint(matched)

    def can_start(self, seq: Sequence, matched: list[bytes]) -> bool:
        """Whether it needs no transfer first. It leaves some of the reserve to those that run."""
        has_room = self._num_new(seq, matched) + self._reserve // 4 <= len(self._empty)
        is_served = seq is self._served and not self.is_transferring
        return not self.host.num_rows or ((has_room or is_served) and self.is_on_device(matched))

    def reuse(self, seq: Sequence, matched: list[bytes], plan: StepPlan) -> int:
        """Put matched pages in place of those to be computed next, and return where they end."""
        if not seq.pages:
            seq.num_committed_pages = len(matched)
        start = seq.num_planned // PAGE_SIZE
        self._assign(seq, start, [self._page_of[key] for key in matched], plan)
        return (start + len(matched)) * PAGE_SIZE

    def allocate(self, seq: Sequence, num_tokens: int, plan: StepPlan) -> bool:
        """Add pages until they hold `num_tokens`, or return False if too few are free."""
        if (count := pages_for(num_tokens) - len(seq.pages)) > 0:
            if count > self.num_free:
                return False
            self._assign(seq, len(seq.pages), self._take(count), plan)
        return True

    def plan_snapshots(self, plan: StepPlan) -> None:
        """Keys and values can be reused up to any page, so they need none."""

    def plan_transfers(self, waiting: Sequence | None, plan: StepPlan) -> None:
        """Store what the step has evicted. Then serve a sequence that cannot start, or refill."""
        if self._must_wait or self.host.stores:
            plan.before, self._must_wait = Transfer(self.host.take_stores(), {}, True), False
        if self.is_transferring:
            return
        loads, matched = {}, self.match(waiting, 0) if waiting else []
        if waiting and self.num_wanted(waiting, matched) <= self.num_free:
            rows, self._served = self.host.lend(self._absent(matched)), waiting
            pages = self._restore(matched, list(rows), self._num_new(waiting, matched))
            self.host.give_back(rows)
            loads = {row: pages[key] for key, row in rows.items()}
        elif len(self._empty) < self._reserve // 2:
            self._evict_ahead(0)
        if loads or self.host.stores:
            plan.after, self.is_transferring = Transfer(self.host.take_stores(), loads, False), True
            self.num_restored += len(loads)
        else:
            self.end_transfer()

    def end_transfer(self) -> None:
        """Let the next plan use the transfer's pages. Each rank then waits until it has ended."""
        self._must_wait |= self.is_transferring
        self._empty += self._evicted
        self._evicted, self._arriving, self.is_transferring = [], set(), False

    def commit(self, seq: Sequence, num_tokens: int) -> bool:
        """Cache the full pages of the first `num_tokens`. Return whether others may match them.

        The last of those tokens must have had finite logits. Without them a page is suspect even
        if its own tokens are harmless, since one NaN spreads to the earlier rows of its chunk.
        """
        if not self._shares(seq) or not seq.pages:
            return False  # With no pages, it was preempted while its step ran.
        num_tokens = min(num_tokens, len(seq.tokens) - seq.lookahead)
        while (index := seq.num_committed_pages) < num_tokens // PAGE_SIZE:
            key, page = page_key(seq, index), seq.pages[index]
            if (duplicate := self._page_of.get(key, page)) in self._idle:
                self._evict(duplicate)  # It would age while the pages after it are in use.
            if self._page_of.setdefault(key, page) == page:
                self._key_of[page] = key
            seq.num_committed_pages += 1
        return True

    def free(self, seq: Sequence, keep: int = 0) -> None:
        """Take back every page but those of the first `keep` tokens."""
        self._release(seq.pages[pages_for(keep) :])
        del seq.pages[pages_for(keep) :]

    def _shares(self, seq: Sequence) -> bool:
        return self.caches_prefixes and not seq.request.score_prompt  # Scores need every row.

    def _take(self, count: int) -> list[int]:
        if len(self._empty) < count:
            self._evict_until(count)
            self.end_transfer()
        return [self._empty.pop() for _ in range(count)]

    def _num_new(self, seq: Sequence, matched: list[bytes]) -> int:
        return pages_for(seq.length) - len(matched) + self.state_size

    def _absent(self, matched: list[bytes]) -> list[Key]:
        return [key for key in matched if key not in self._page_of]

    def _restore(self, matched: list[bytes], absent: list[Key], num_new: int) -> dict[Key, int]:
        """Give the absent keys pages, as the most recently used, and evict for `num_new` more."""
        self._hold([self._page_of[key] for key in matched if key in self._page_of])
        self._evict_until(len(absent))
        self._evict_ahead(len(absent) + num_new)
        pages = {key: (self._evicted or self._empty).pop() for key in absent}
        for key in filter(pages.__contains__, matched):
            self._page_of[key], self._key_of[pages[key]] = pages[key], key
            self._num_holders[pages[key]] = 1
        self._release([self._page_of[key] for key in matched])
        self._arriving = set(absent)
        return pages

    def _hold(self, pages: list[int]) -> None:
        for page in pages:
            self._num_holders[page] += 1
            self._idle.pop(page, None)

    def _assign(self, seq: Sequence, start: int, pages: list[int], plan: StepPlan) -> None:
        self._hold(pages)
        self._release(seq.pages[start : start + len(pages)])
        seq.pages[start : start + len(pages)] = pages
        plan.new_pages += zip(repeat(seq.slot), range(start, start + len(pages)), pages)

    def _release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end, so the rest stays useful.
            self._num_holders[page] -= 1
            if self._num_holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def _evict_ahead(self, count: int) -> None:
        self._evict_until(min(count + self._reserve, self.num_free))

    def _evict_until(self, count: int) -> None:
        while len(self._empty) + len(self._evicted) < count:
            self._evict_next()

    def _evict_next(self) -> None:
        page = next(iter(self._idle))
        self.host.store(self._key_of[page], page)
        self._evict(page)

    def _evict(self, page: int) -> None:
        del self._idle[page], self._page_of[self._key_of.pop(page)]
        self._evicted.append(page)


def page_key(seq: Sequence, index: int) -> bytes:
    """Name a full page by the request's salt and every token that its contents depend on.

    Those go up to the page's end, and one further with a draft head, whose rows each read the next.
    A key is a SHA-256 over the key before it, so nobody can construct a collision. The two tags
    keep a salt from posing as a page. Each key is computed once, when it is first wanted.
    """
    chain = seq.page_keys
    if not chain:
        root = f"salt {seq.request.cache_salt!a} {seq.tokens[: seq.lookahead]}"
        chain.append(hashlib.sha256(root.encode()).digest())
    while len(chain) <= index + 1:
        start = (len(chain) - 1) * PAGE_SIZE + seq.lookahead
        if len(run := seq.request.prompt[start : start + _RUN_TOKENS]) == _RUN_TOKENS:
            chain += _remembered_keys(chain[-1], array("I", run).tobytes())
        else:
            chain += _keys(chain[-1], array("I", seq.tokens[start : start + PAGE_SIZE]).tobytes())
    return chain[index + 1]


def _keys(key: bytes, tokens: bytes) -> tuple[bytes, ...]:
    """The keys of the pages that follow the one named `key`."""
    pages = (tokens[start : start + _PAGE_BYTES] for start in range(0, len(tokens), _PAGE_BYTES))
    chain = accumulate(pages, lambda a, b: hashlib.sha256(b"page" + a + b).digest(), initial=key)
    return tuple(chain)[1:]


_remembered_keys = lru_cache(_NUM_REMEMBERED_RUNS)(_keys)  # A turn hashes only what is new.
