"""Keeps the token ids of recent prompts, so that a turn tokenizes only what it adds."""

import hashlib
import threading
from array import array
from collections import OrderedDict

from warpdecode.server.prompt.slices import SLICE_LENGTH, TooManyTokens, encode_within
from warpdecode.server.tokenizer import Tokenizer

TOKEN_CACHE_BYTES = 32 * 2**20
_ENTRY_BYTES = 320  # Besides its ids: the key, the array's header and a place in the table.
_MIN_PIECE_LENGTH = 2**10  # Characters, so that a chat of tiny messages makes few pieces.


class TokenCache:
    """A piece's key covers the salt and all text up to its end, as a KV page's key does."""

    def __init__(self, tokenizer: Tokenizer, max_bytes: int = TOKEN_CACHE_BYTES) -> None:
        self._tokenizer, self._num_free_bytes = tokenizer, max_bytes
        self._pieces: OrderedDict[bytes, array[int]] = OrderedDict()  # The least recent first.
        self._lock = threading.Lock()

    def encode(self, text: str, salt: str | None, limit: int, add_special: bool) -> "array[int]":
        """As `encode_within`. A prompt that leaves no room below `limit` changes nothing here."""
        tokenizer, chain = self._tokenizer, hashlib.sha256(f"salt {salt!a}\n".encode())
        if add_special and not tokenizer.splits_at_words:  # It may add tokens to every piece.
            return array("I", encode_within(tokenizer, text, limit, add_special_tokens=True))
        ids, end = array("I"), 0
        used: list[tuple[bytes, array[int]]] = []
        while (start := end) < len(text) or not used:  # An empty text is one piece.
            cut = tokenizer.clean_cut.search(text, start + _MIN_PIECE_LENGTH)
            end = cut.start() if cut else len(text)
            chain.update((part := text[start:end]).encode())
            with self._lock:
                piece = self._pieces.get(key := chain.digest())
            if piece is None:
                try:
                    new = encode_within(tokenizer, part, limit - len(ids), add_special_tokens=False)
                except TooManyTokens as error:
                    estimate = (len(ids) + error.estimate) * len(text) // end
                    raise TooManyTokens(estimate, limit) from None
                piece = array("I", new)
            ids += piece
            used.append((key, piece))
            if len(ids) > limit and end > SLICE_LENGTH:  # A short text gets its exact count.
                raise TooManyTokens(len(ids) * len(text) // end, limit)
        if len(ids) < limit:
            self._keep(used[:-1])  # The last piece will have grown by the next turn.
        return ids

    def _keep(self, used: list[tuple[bytes, "array[int]"]]) -> None:
        with self._lock:
            for key, piece in used:
                if self._pieces.pop(key, None) is None:
                    self._num_free_bytes -= _ENTRY_BYTES + piece.itemsize * len(piece)
                self._pieces[key] = piece
            while self._num_free_bytes < 0:
                _, piece = self._pieces.popitem(last=False)
                self._num_free_bytes += _ENTRY_BYTES + piece.itemsize * len(piece)
