"""The KV cache's pages: who holds each, and which prefix it caches."""

import hashlib
import struct
from collections import OrderedDict

PAGE_SIZE = 16
PADDING_PAGE = 0  # Padding and warm-up rows write here. No sequence ever owns it.

_PAGE_TOKENS = struct.Struct(f"<{PAGE_SIZE}I")


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class PageKeys:
    """Names each full page of a growing list of tokens, by the salt and every token up to its end.

    A key is a SHA-256 over the key before it, so nobody can construct a collision. The two tags
    keep a salt from posing as a page. Each key is computed once, when it is first wanted.
    """

    def __init__(self, tokens: list[int], salt: str | None) -> None:
        self._tokens = tokens
        self._chain = [hashlib.sha256(f"salt {salt!a}".encode()).digest()]

    def __getitem__(self, index: int) -> bytes:
        while len(self._chain) <= index + 1:
            start = (len(self._chain) - 1) * PAGE_SIZE
            page = _PAGE_TOKENS.pack(*self._tokens[start : start + PAGE_SIZE])
            self._chain.append(hashlib.sha256(b"page" + self._chain[-1] + page).digest())
        return self._chain[index + 1]


class PagePool:
    """Pages 1 to `num_pages`. Each is held by sequences, or idle with a cached prefix, or empty."""

    def __init__(self, num_pages: int, caches_prefixes: bool = True) -> None:
        self.num_pages, self.caches_prefixes = num_pages, caches_prefixes
        self._num_holders = [0] * (num_pages + 1)
        self._empty = list(range(num_pages, PADDING_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        """How many pages `take` can give."""
        return len(self._empty) + len(self._idle)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    def take(self, count: int) -> list[int]:
        """Hold pages to write to. A cached prefix is evicted only if no page is empty."""
        pages = []
        for _ in range(count):
            if not self._empty:
                self._evict(next(iter(self._idle)))
            pages.append(self._empty.pop())
        self.hold(pages)
        return pages

    def find(self, keys: PageKeys, start: int, stop: int) -> list[int]:
        """Return the cached pages from index `start`, up to the first that is missing."""
        pages = []
        for index in range(start, stop):
            if (page := self._page_of.get(keys[index])) is None:
                break
            pages.append(page)
        return pages

    def count_held(self, pages: list[int]) -> int:
        """Sharing a page that is held already takes nothing from `num_free`."""
        return sum(page not in self._idle for page in pages)

    def hold(self, pages: list[int]) -> None:
        for page in pages:
            self._num_holders[page] += 1
            self._idle.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end, so the rest stays useful.
            self._num_holders[page] -= 1
            if self._num_holders[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def publish(self, key: bytes, page: int) -> None:
        """Let others find a held page, which is full and will not be written again."""
        if (twin := self._page_of.get(key, page)) in self._idle:
            self._evict(twin)  # It would age while the pages after it are in use.
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def _evict(self, page: int) -> None:
        del self._idle[page], self._page_of[self._key_of.pop(page)]
        self._empty.append(page)
