"""Tokenizes a long text a slice at a time, so that the work stops at a limit."""

import re
from collections.abc import Iterator

from warpdecode.server.errors import ApiError
from warpdecode.server.tokenizer import Tokenizer

MAX_RUN = 2**20  # Characters. The tokenizer takes a run as one word, and fails on ten million.
SLICE_LENGTH = 2**16
# Where byte-level tokenizers end a word, whatever comes before and after.
_WORD_END = re.compile(r"(?<=[0-9A-Za-z])[ ,\n]")
_NO_WORDS = re.compile(r"[\W_]*")


class TooManyTokens(ApiError):
    """Coding tools look for this code and these two phrases, and then compact their history."""

    def __init__(self, estimate: int, maximum: int, context: int | None = None) -> None:
        super().__init__(
            f"prompt is too long: {estimate} tokens > {maximum} maximum. "
            f"This model's maximum context length is {context or maximum} tokens.",
            code="context_length_exceeded",
        )
        self.estimate = estimate


def encode_within(
    tokenizer: Tokenizer, text: str, limit: int, *, add_special_tokens: bool
) -> list[int]:
    """The ids that `tokenizer.encode` gives. Well past `limit`, raise `TooManyTokens` instead."""
    if len(text) <= SLICE_LENGTH:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    ids: list[int] = []
    is_exact = tokenizer.splits_at_words
    start = 0
    for num_cuts, (end, is_word_end) in enumerate(_cuts(text), 1):
        ids += tokenizer.encode(text[start:end], add_special_tokens=False)
        start, is_exact = end, is_exact and is_word_end
        if len(ids) > limit + (0 if is_exact else 16 * num_cuts):  # A cut word has a few more.
            raise TooManyTokens(len(ids) * len(text) // end, limit)
    return ids if is_exact else tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _cuts(text: str) -> Iterator[tuple[int, bool]]:
    """Where each slice ends, and whether a word ends there."""
    start = run = 0
    while (most := start + SLICE_LENGTH) < len(text):
        run = run + SLICE_LENGTH if _NO_WORDS.fullmatch(text, start, most) else 0
        if run > MAX_RUN:
            problem = f"it has a run of more than {MAX_RUN} spaces or symbols"
            raise ApiError(f"prompt is too long: {problem}.", code="context_length_exceeded")
        word_end = _WORD_END.search(text, most - SLICE_LENGTH // 4, most)
        start = word_end.start() if word_end else most
        yield start, word_end is not None
    yield len(text), True
