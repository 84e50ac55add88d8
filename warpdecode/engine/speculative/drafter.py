"""One sequence's guesses at its next tokens, and how likely each is to be right.

Every token is compared with the guess for it, drafted or not. So the odds are learned for free,
and guesses that are never right are never drafted.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import count

from warpdecode.engine.speculative.ngram import Follower

_TRUSTED_MATCH = 8  # A prediction starts as a match this long, and from there on beats a lookup.
_CLASSES = (3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64)  # The shortest match in each.
_MEMORY = 0.9  # What each miss leaves of the counts before it.


class Odds:
    """How often a guess has been wrong of late, by the length of the match that it continued."""

    def __init__(self) -> None:
        self._trials, self._misses = [0.0] * len(_CLASSES), [0.0] * len(_CLASSES)

    def record(self, match: int, is_right: bool) -> None:
        kind = bisect_right(_CLASSES, match) - 1
        if not is_right:
            self._trials = [_MEMORY * n for n in self._trials]
            self._misses = [_MEMORY * n for n in self._misses]
            self._misses[kind] += 1
        self._trials[kind] += 1

    def chances(self, match: int) -> Iterator[float]:
        """That the next guess is right, that the next two are, and so on."""
        chance = 1.0
        for length in count(match):
            kind = bisect_right(_CLASSES, length) - 1
            # The prior is one miss, in about half as many trials as the match is long.
            chance *= 1 - (self._misses[kind] + 1) / (self._trials[kind] + 0.65 * _CLASSES[kind])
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
        span, self._num_credited = slice(prediction.place - length, prediction.place), end
        num_new = self._is_used[span].count(0)
        self._is_used[span] = b"\1" * length
        return num_new
