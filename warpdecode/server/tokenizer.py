"""Text to token ids, and token ids back to text as they arrive."""

import codecs
import re
import uuid
from collections.abc import Callable, Collection, Iterable
from itertools import accumulate

import tokenizers

from warpdecode.server.allocator import release_free_memory

_LONG_TEXT = 2**15  # Characters. Tokenizing so many takes about 10 ms and 2 MiB.
_TAG = re.compile(r"<\S+>")


class Tokenizer:
    """Under byte-level BPE, which Qwen and Granite use, a token is fixed bytes in any context."""

    def __init__(self, definition: str) -> None:
        """Take the text of a `tokenizer.json`."""
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self.is_byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        # A fine-tuning run can leave these in the file, and they would alter prompts unnoticed.
        self._backend.no_truncation()
        self._backend.no_padding()
        if isinstance(self._backend.model, tokenizers.models.BPE):
            # Every thread would fill its own cache of words, of 8 MiB, to save a sixth of the time.
            self._backend.model._resize_cache(0)
        added = self._backend.get_added_tokens_decoder()
        self._added: dict[int, bytes] = {i: token.content.encode() for i, token in added.items()}
        # Byte-level BPE spells printable bytes as themselves and the rest, in order, from U+0100.
        printable = map(ord, tokenizers.pre_tokenizers.ByteLevel.alphabet())
        self._alphabet = dict(enumerate(sorted({*range(0x100)}.difference(printable)), 0x100))
        self.added: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special: dict[str, int] = {t.content: i for i, t in added.items() if t.special}
        # Qwen does not flag all of its control tokens as special.
        self.markers = frozenset({*self.special, *filter(_TAG.fullmatch, self.added)})
        for token in added.values():
            # `escaper` needs a marker found before normalizing.
            if token.content in self.markers and token.normalized:
                kept = ("lstrip", "rstrip", "single_word", "special")
                flags = {name: getattr(token, name) for name in kept}
                early = tokenizers.AddedToken(token.content, normalized=False, **flags)
                self._backend.add_tokens([early])
        self._breaker = uuid.uuid4().hex
        steps = [tokenizers.normalizers.Replace(self._breaker, ""), self._backend.normalizer]
        self._backend.normalizer = tokenizers.normalizers.Sequence([s for s in steps if s])
        # Whether a text that is cut after a word gives the same ids, with none added around it.
        pieces = ["a1", " the", ", b", "\n\nof", ",c"]
        apart = [token_id for piece in pieces for token_id in self._backend.encode(piece).ids]
        together = self._backend.encode("".join(pieces)).ids
        self.splits_at_words = self.is_byte_level and apart == together
        self.max_id: int = max(self._backend.get_vocab().values(), default=0)
        self.clean_cut = self._clean_cut()

    def _clean_cut(self) -> re.Pattern[str]:
        """Finds the tags before which the library cuts any text, ahead of all its other steps."""
        added = self._backend.get_added_tokens_decoder().values()
        # Not where a token depends on what precedes it, or where a tag may begin inside a token.
        unsafe = [t.content for t in added if t.lstrip or t.single_word or t.normalized]
        unsafe += [text[i:] for text in self.added for i in range(1, len(text)) if text[i] == "<"]
        tags = filter(_TAG.fullmatch, self.added)
        safe = [t for t in tags if not any(t.startswith(u) or u.startswith(t) for u in unsafe)]
        return re.compile("|".join(map(re.escape, safe)) or "(?!)")

    def escaper(self, markers: Collection[str]) -> Callable[[str], str]:
        """Return a function after which `encode` reads these markers in a text as plain text.

        It puts a random word into each. Added tokens are looked for before the normalizer runs,
        which takes the word out again, so the text is split as if there were no such token.
        """
        # A template may write the last character after the text, or the first before it too.
        stems = [re.escape(marker[:-1]) for marker in markers if len(marker) > 2]
        cores = [re.escape(marker[1:-1]) for marker in markers if len(marker) > 3]
        anywhere = re.compile("|".join(stems) or "(?!)")
        at_start = re.compile(rf"(?:{'|'.join(cores) or '(?!)'})(?:>|\Z)")

        def broken(marker: re.Match[str]) -> str:
            return marker[0][0] + self._breaker + marker[0][1:]

        def escape(text: str) -> str:
            lead = self._breaker if at_start.match(text) else ""
            return lead + anywhere.sub(broken, text)

        return escape

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch methods release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if len(text) >= _LONG_TEXT:
            del encoding
            release_free_memory()
        return ids

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary has it."""
        return self._backend.id_to_token(token_id) or ""

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the rows that pad an output head beyond the tokenizer's ids."""
        if token_id in self._added:
            return self._added[token_id]
        if not self.is_byte_level:
            return self.decode([token_id]).encode()
        return self.spelling(token_id).translate(self._alphabet).encode("latin-1", errors="replace")


class Detokenizer:
    """Turns one sequence's tokens into whole characters.

    Byte-level tokens go through a UTF-8 decoder, which holds three bytes at most. Other kinds need
    the library's `DecodeStream`, which is quadratic over a run of empty or broken tokens.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, keep: Collection[str] = ()
    ) -> None:
        """The special tokens in `keep` are never skipped."""
        self._tokenizer = tokenizer
        skipped = tokenizer.special if skip_special_tokens else {}
        self._skipped = {token_id for marker, token_id in skipped.items() if marker not in keep}
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stream = None if tokenizer.is_byte_level else tokenizers.decoders.DecodeStream()

    def add(self, token_id: int, *, may_skip: bool = True) -> str:
        if may_skip and token_id in self._skipped:
            return ""
        if self._stream:
            return self._stream.step(self._tokenizer._backend, token_id) or ""
        return self._utf8.decode(self._tokenizer.token_bytes(token_id))

    def offsets(self, token_ids: Iterable[int], start: int) -> list[int]:
        """Add the tokens. Return the character at which each starts, and then where they end."""
        return list(accumulate(map(len, map(self.add, token_ids)), initial=start))

    def flush(self) -> str:
        """U+FFFD if the sequence ended inside a character."""
        return self._utf8.decode(b"", final=True)
