"""Finds where a sequence's last tokens occur in a source, and follows the source from there."""

from bisect import bisect_left
from itertools import cycle, islice
from typing import Any

import numpy as np

MIN_MATCH = 3  # Places are indexed by this many tokens before them.
_MAX_MATCH = 32  # A search compares no further back than this,
_NUM_CANDIDATES = 8  # at this many places on each side of the anchor and in the output.
_ANCHORING_MATCH = 16  # A match this long is no accident.
_PLACE_BITS = 24


def _key(a: Any, b: Any, c: Any) -> Any:
    """A hash of three tokens, or of three arrays of them, with room for a place in 63 bits."""
    return ((a * 0x2545F4914F + b * 0x1B87359377 + c) & (2**39 - 1)) << _PLACE_BITS


class Follower:
    """Guesses that `tokens` goes on as `source` does. The two may be the same, growing list.

    A token takes a bounded number of comparisons. Until `index`, no place is found in the source
    as it was given, though one that is known is followed.
    """

    def __init__(self, source: list[int], tokens: list[int], match: int = 0) -> None:
        self.source, self._tokens = source, tokens
        self.place = 0  # The index in the source of the next guess.
        self.match = match  # How many tokens before it agree. With none, there is no guess.
        self._anchor = len(source) if source is tokens else 0  # Where to search first.
        self._num_given = len(source)
        self._index = memoryview(b"")  # Key and place together, at 8 bytes for each token.
        # The garbage collector forgets a tuple of integers. A list for each token would stall it.
        self._output_index: dict[int, tuple[int, ...]] = {}

    def index(self) -> None:
        ids = np.array(self.source[: self._num_given], dtype=np.int64)
        entries = _key(ids[:-2], ids[1:-1], ids[2:]) + np.arange(MIN_MATCH, len(ids) + 1)
        self._index = np.sort(entries).data

    @property
    def has_guess(self) -> bool:
        return self.match > 0 and self.place < len(self.source)

    def guesses(self, count: int) -> list[int]:
        """A match that runs into the sequence's own end is a loop, and so it repeats."""
        ahead = self.source[self.place : self.place + count]
        return list(islice(cycle(ahead), count)) if self.source is self._tokens else ahead

    def advance(self, end: int) -> bool:
        """Take in `tokens[end - 1]`, and return whether it was the guess."""
        is_right = self.has_guess and self.source[self.place] == self._tokens[end - 1]
        self.place, self.match = self.place + 1, self.match + 1 if is_right else 0
        if end >= MIN_MATCH:
            key = _key(*self._tokens[end - MIN_MATCH : end])
            if not is_right:
                self._search(key, end)
            if self.source is self._tokens:
                earlier = self._output_index.get(key, ())
                self._output_index[key] = (*earlier, end)[-_NUM_CANDIDATES:]
        if self.match >= _ANCHORING_MATCH:
            self._anchor = self.place
        return is_right

    def _search(self, key: int, end: int) -> None:
        """Take the longest match, and of equal ones the next after the anchor, or the nearest."""
        index, anchor = self._index, self._anchor
        middle = bisect_left(index, key + anchor)
        nearby = index[max(middle - _NUM_CANDIDATES, 0) : middle + _NUM_CANDIDATES]
        places = [entry - key for entry in nearby if key <= entry < key + 2**_PLACE_BITS]
        places += self._output_index.get(key, ())
        if places:
            match, *_, place = max(
                (self._match_at(place, end), place >= anchor, -abs(place - anchor), place)
                for place in places
            )
            if match >= MIN_MATCH:  # Otherwise only the hashes were equal.
                self.place, self.match = place, match

    def _match_at(self, place: int, end: int) -> int:
        source, tokens, longest = self.source, self._tokens, min(place, end, _MAX_MATCH)
        for match in range(longest):
            if source[place - 1 - match] != tokens[end - 1 - match]:
                return match
        return longest
