"""Guesses a sequence's next tokens from where its last few occur in its own text or prediction.

Every token is compared with the guess for it, drafted or not. So the odds are learned for free,
and guesses that are never right are never drafted.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice

import numpy as np

MIN_MATCH = 3  # A place is found by this many tokens before it.
_MAX_MATCH = 32  # A search compares no further back than this,
_NUM_CANDIDATES = 8  # at this many places on each side of the anchor and at the source's end.
_ANCHORING_MATCH = 16  # A match this long is no accident.
_TRUSTED_MATCH = 8  # A prediction starts as a match this long, and from there on beats a lookup.
_CLASSES = (3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64)  # The shortest match in each.
_MEMORY = 0.9  # What each miss leaves of the counts before it.


class Follower:
    """Guesses that `tokens` goes on as `source` does. The two may be the same, growing array."""

    def __init__(self, source: "array[int]", tokens: "array[int]", match: int = 0) -> None:
        self.source, self._tokens = source, tokens
        self.place = 0  # The index in the source of the next guess.
        self.match = match  # How many tokens before it agree. With none, there is no guess.
        self._anchor = len(source) if source is tokens else 0  # Where to search first.
        self.odds = Odds()

    @property
    def has_guess(self) -> bool:
        return self.match > 0 and self.place < len(self.source)

    def guesses(self, length: int) -> list[int]:
        """A match that runs into the sequence's own end is a loop, and so it repeats."""
        ahead = self.source[self.place : self.place + length]
        return list(islice(cycle(ahead), length) if self.source is self._tokens else ahead)

    def advance(self) -> None:
        """Take in the last of `tokens`."""
        is_right = self.has_guess and self.source[self.place] == self._tokens[-1]
        if self.has_guess:
            self.odds.record(self.match, is_right)
        self.place, self.match = self.place + 1, self.match + 1 if is_right else 0
        if not is_right and (places := self._candidates()):
            self.match, *_, self.place = max(map(self._rank, places))
        if self.match >= _ANCHORING_MATCH:
            self._anchor = self.place

    def _candidates(self) -> set[int]:
        """A scan takes far less time than attention does, and an index would stall every turn."""
        if len(self._tokens) < MIN_MATCH:
            return set()
        ids, (a, b, c) = np.frombuffer(self.source, np.uint32), self._tokens[-MIN_MATCH:]
        ids = ids[:-1] if self.source is self._tokens else ids
        places = ((ids[:-2] == a) & (ids[1:-1] == b) & (ids[2:] == c)).nonzero()[0] + MIN_MATCH
        middle = int(places.searchsorted(self._anchor))
        nearby = places[max(middle - _NUM_CANDIDATES, 0) : middle + _NUM_CANDIDATES]
        return {*nearby.tolist(), *places[-_NUM_CANDIDATES:].tolist()}

    def _rank(self, place: int) -> tuple[int, bool, int, int]:
        """The longest match wins, and of equal ones the next after the anchor, or the nearest."""
        match, longest = MIN_MATCH, min(place, len(self._tokens), _MAX_MATCH)
        while match < longest and self.source[place - 1 - match] == self._tokens[-1 - match]:
            match += 1
        return match, place >= self._anchor, -abs(place - self._anchor), place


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

    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._tokens = tokens = array("I", prompt)
        self._lookup, predicted = Follower(tokens, tokens), array("I", prediction)
        self._prediction = Follower(predicted, tokens, _TRUSTED_MATCH) if prediction else None
        self._is_used = bytearray(len(prediction))
        self._num_credited = len(tokens)  # Earlier tokens can no longer count as predicted.

    def advance(self, tokens: list[int]) -> int:
        """Take in new tokens, and return how many more of the prediction's have appeared."""
        num_predicted = 0
        for token in tokens:
            self._tokens.append(token)
            for follower in filter(None, (self._lookup, self._prediction)):
                follower.advance()
            if self._prediction and self._prediction.match:
                num_predicted += self._credit(self._prediction, len(self._tokens))
        return num_predicted

    def guess(self, num_skipped: int, limit: int) -> tuple[list[int], Iterator[float]] | None:
        """The tokens after `num_skipped` that are still being sampled, and their chances."""
        follower, prediction = self._lookup, self._prediction
        enough = min(follower.match, _TRUSTED_MATCH)
        if prediction and prediction.has_guess and prediction.match >= enough:
            follower = prediction
        if not follower.has_guess:
            return None
        chances = follower.odds.chances(follower.match + num_skipped)
        return follower.guesses(num_skipped + limit)[num_skipped:], chances

    def _credit(self, prediction: Follower, end: int) -> int:
        """The tokens by which a place was found count too, and none on either side counts twice."""
        length = min(prediction.match, end - self._num_credited)
        used, self._num_credited = slice(prediction.place - length, prediction.place), end
        num_new = self._is_used[used].count(0)
        self._is_used[used] = b"\1" * length
        return num_new
