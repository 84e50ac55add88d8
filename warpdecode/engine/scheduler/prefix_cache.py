"""The KV cache manager: gives sequences their pages, caches full ones, and evicts old prefixes.

Each page is held by sequences, or idle with a cached prefix, or empty.
"""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterable

from warpdecode.engine.plan import PADDING_PAGE, PAGE_SIZE, Sequence, StepPlan, pages_for

_PAGE_TOKENS = struct.Struct(f"<{PAGE_SIZE}I")


class KVCacheManager:
    """Owns pages 1 to `num_pages`. A page that it gives to a sequence is listed in the plan."""

    def __init__(self, num_pages: int, caches_prefixes: bool = True, state_size: int = 0) -> None:
        self.num_pages, self.caches_prefixes = num_pages, caches_prefixes
        self.state_size = state_size  # The pages of a running sequence's recurrent state.
        self._num_holders = [0] * (num_pages + 1)
        self._empty = list(range(num_pages, PADDING_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + self.num_idle

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def capacity(self, seq: Sequence) -> int:
        """How many tokens the sequence could hold with every free page."""
        return (len(seq.pages) + self.num_free) * PAGE_SIZE

    def max_drafts(self, seq: Sequence) -> int:
        """How many rows may follow those that are planned."""
        return self.capacity(seq) - seq.num_planned

    def fits(self, seq: Sequence, matched: list[int], without: Iterable[Sequence] = ()) -> bool:
        """Whether a waiting sequence can start, counting the pages of `without` as free."""
        num_shared = sum(page not in self._idle for page in matched)  # Those take no free page.
        num_freed = sum(len(other.pages) + len(other.state) for other in without)
        num_wanted = pages_for(seq.length) - num_shared + self.state_size
        return num_wanted <= self.num_free + num_freed

    def match(self, seq: Sequence, position: int) -> list[int]:
        """Return the cached pages from the one that holds `position`, up to the first miss.

        The last token is always computed, even on a full hit: sampling needs its logits.
        """
        pages: list[int] = []
        if not self._shares(seq):
            return pages
        for index in range(position // PAGE_SIZE, (seq.length - 1) // PAGE_SIZE):
            if (page := self._page_of.get(page_key(seq, index))) is None:
                break
            pages.append(page)
        return pages

    def reuse(self, seq: Sequence, matched: list[int], plan: StepPlan) -> int:
        """Put matched pages in place of those to be computed next, and return where they end."""
        if not seq.pages:
            seq.num_committed_pages = len(matched)
        start = seq.num_planned // PAGE_SIZE
        self._assign(seq, start, matched, plan)
        return (start + len(matched)) * PAGE_SIZE

    def allocate(self, seq: Sequence, num_tokens: int, plan: StepPlan) -> bool:
        """Add pages until they hold `num_tokens`, or return False if too few are free."""
        if num_tokens <= len(seq.pages) * PAGE_SIZE:
            return True
        if num_tokens > self.capacity(seq):
            return False
        self._assign(seq, len(seq.pages), self._take(pages_for(num_tokens) - len(seq.pages)), plan)
        return True

    def plan_snapshots(self, plan: StepPlan) -> None:
        """Keys and values can be reused up to any page, so they need none."""

    def commit(self, seq: Sequence, num_tokens: int) -> bool:
        """Cache the full pages of the first `num_tokens`. Return whether others may match them.

        The last of those tokens must have had finite logits. Without them a page is suspect even
        if its own tokens are harmless, since one NaN spreads to the earlier rows of its chunk.
        """
        if not self._shares(seq) or not seq.pages:
            return False  # With no pages, it was preempted while its step ran.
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
        while len(self._empty) < count:
            self._evict_next()
        return [self._empty.pop() for _ in range(count)]

    def _assign(self, seq: Sequence, start: int, pages: list[int], plan: StepPlan) -> None:
        for page in pages:
            self._num_holders[page] += 1
            self._idle.pop(page, None)
        self._release(seq.pages[start : start + len(pages)])
        seq.pages[start : start + len(pages)] = pages
        plan.new_pages += [(seq.slot, index, page) for index, page in enumerate(pages, start)]

    def _release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end, so the rest stays useful.
            self._num_holders[page] -= 1
            if self._num_holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def _evict_next(self) -> None:
        self._evict(next(iter(self._idle)))

    def _evict(self, page: int) -> None:
        del self._idle[page], self._page_of[self._key_of.pop(page)]
        self._empty.append(page)


def page_key(seq: Sequence, index: int) -> bytes:
    """Name a full page by the request's salt and every token up to the page's end.

    A key is a SHA-256 over the key before it, so nobody can construct a collision. The two tags
    keep a salt from posing as a page. Each key is computed once, when it is first wanted.
    """
    chain = seq.page_keys
    if not chain:
        chain.append(hashlib.sha256(f"salt {seq.request.cache_salt!a}".encode()).digest())
    while len(chain) <= index + 1:
        start = (len(chain) - 1) * PAGE_SIZE
        page = _PAGE_TOKENS.pack(*seq.tokens[start : start + PAGE_SIZE])
        chain.append(hashlib.sha256(b"page" + chain[-1] + page).digest())
    return chain[index + 1]
