"""Guesses a sequence's next tokens from where its last few occur in its own text or prediction.

Every token is compared with the guess for it, drafted or not. So the odds are learned for free,
and guesses that are never right are never drafted.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import count, cycle, islice
from typing import Any

import numpy as np

MIN_MATCH = 3  # Places are indexed by this many tokens before them.
_MAX_MATCH = 32  # A search compares no further back than this,
_NUM_CANDIDATES = 8  # at this many places on each side of the anchor and in the output.
_ANCHORING_MATCH = 16  # A match this long is no accident.
_PLACE_BITS = 24
_TRUSTED_MATCH = 8  # A prediction starts as a match this long, and from there on beats a lookup.
_CLASSES = (3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64)  # The shortest match in each.
_MEMORY = 0.9  # What each miss leaves of the counts before it.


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

    def guesses(self, length: int) -> list[int]:
        """A match that runs into the sequence's own end is a loop, and so it repeats."""
        ahead = self.source[self.place : self.place + length]
        return list(islice(cycle(ahead), length)) if self.source is self._tokens else ahead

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


class Odds:
    """How often a guess has been wrong of late, by the length of the match that it continued."""

    def __init__(self) -> None:
        self._guesses, self._misses = [0.0] * len(_CLASSES), [0.0] * len(_CLASSES)

    def record(self, match: int, is_right: bool) -> None:
        kind = bisect_right(_CLASSES, match) - 1
        if not is_right:
            self._guesses = [_MEMORY * n for n in self._guesses]
            self._misses = [_MEMORY * n for n in self._misses]
            self._misses[kind] += 1
        self._guesses[kind] += 1

    def chances(self, match: int) -> Iterator[float]:
        """That the next guess is right, that the next two are, and so on."""
        chance = 1.0
        for length in count(match):
            kind = bisect_right(_CLASSES, length) - 1
            # The prior is one miss, in about half as many guesses as the match is long.
            chance *= 1 - (self._misses[kind] + 1) / (self._guesses[kind] + 0.65 * _CLASSES[kind])
            yield chance


class Drafter:
    """Follows the request's prediction, if it has one, and its own prompt and output."""

    def __init__(self, tokens: list[int], prediction: list[int]) -> None:
        """`tokens` is the sequence's own list, which holds only the prompt so far."""
        self._tokens, self._num_seen = tokens, len(tokens)
        self._lookup = Follower(tokens, tokens)
        self._prediction = Follower(prediction, tokens, _TRUSTED_MATCH) if prediction else None
        self._odds = {follower: Odds() for follower in (self._lookup, self._prediction) if follower}
        self._is_used = bytearray(len(prediction))
        self._num_credited = len(tokens)  # Earlier tokens can no longer count as predicted.
        self.num_to_index = len(tokens) + len(prediction)

    def index(self) -> None:
        """Make the prompt and the prediction searchable, in time that grows with their length."""
        for follower in self._odds:
            follower.index()

    def advance(self) -> int:
        """Take in the new tokens, and return how many more of the prediction's have appeared."""
        num_predicted = 0
        for end in range(self._num_seen + 1, len(self._tokens) + 1):
            for follower, odds in self._odds.items():
                match, had_guess = follower.match, follower.has_guess
                is_right = follower.advance(end)
                if had_guess:
                    odds.record(match, is_right)
            if self._prediction and self._prediction.match:
                num_predicted += self._credit(self._prediction, end)
        self._num_seen = len(self._tokens)
        return num_predicted

    def guess(self, num_skipped: int, limit: int) -> tuple[list[int], Iterator[float]] | None:
        """The tokens after `num_skipped` that are still being sampled, and their chances."""
        follower, prediction = self._lookup, self._prediction
        enough = min(follower.match, _TRUSTED_MATCH)
        if prediction and prediction.has_guess and prediction.match >= enough:
            follower = prediction
        if not follower.has_guess:
            return None
        chances = self._odds[follower].chances(follower.match + num_skipped)
        return follower.guesses(num_skipped + limit)[num_skipped:], chances

    def _credit(self, prediction: Follower, end: int) -> int:
        """The tokens by which a place was found count too, and none on either side counts twice."""
        length = min(prediction.match, end - self._num_credited)
        used, self._num_credited = slice(prediction.place - length, prediction.place), end
        num_new = self._is_used[used].count(0)
        self._is_used[used] = b"\1" * length
        return num_new
