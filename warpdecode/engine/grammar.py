"""Follows each constrained request through its grammar, and says which tokens may come next."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from warpdecode.protocol import Request, TokenDelta

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_NUM_CACHED = 8  # The choices of one request share a grammar, and agents repeat theirs.


class GrammarError(Exception):
    """One request's grammar cannot go on."""


class Grammars:
    """Compiles in a thread, where llguidance lets go of the GIL, so that steps go on meanwhile."""

    def __init__(self, tokenizer_path: Path, vocab_size: int) -> None:
        self._tokenizer_path, self._vocab_size = tokenizer_path, vocab_size
        self._compiler = ThreadPoolExecutor(1, "grammar")
        self._compile_cached = lru_cache(_NUM_CACHED)(self._compile)
        self._matchers: dict[str, LLMatcher] = {}
        self.compiling: dict[str, tuple[Request, Future[LLMatcher]]] = {}

    def add(self, request: Request) -> None:
        future = self._compiler.submit(lambda: self._compile_cached(request.grammar).deep_copy())
        self.compiling[request.id] = request, future

    def remove(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)
        if entry := self.compiling.pop(request_id, None):
            entry[1].cancel()

    def take_compiled(self, timeout_s: float) -> tuple[list[Request], list[TokenDelta]]:
        """Return the requests that can start now, and the final deltas of those that never can."""
        wait([future for _, future in self.compiling.values()], timeout_s, FIRST_COMPLETED)
        ready, failed = [], []
        for request, future in [entry for entry in self.compiling.values() if entry[1].done()]:
            del self.compiling[request.id]
            if error := future.exception():
                failed.append(failure(request.id, error))
            else:
                self._matchers[request.id] = future.result()
                ready.append(request)
        return ready, failed

    def advance(self, deltas: list[TokenDelta]) -> None:
        """A token that the grammar rejects leaves an error, which the next mask reports."""
        for delta in deltas:
            if delta.is_final:
                self._matchers.pop(delta.id, None)
            elif matcher := self._matchers.get(delta.id):
                matcher.consume_tokens(delta.token_ids)

    def masks(self, request: Request, drafts: tuple[int, ...]) -> list[bytearray]:
        """The next token's mask, and one after each draft for as long as the grammar allows them.

        A failure after a draft allows nothing, so it is reported only if the output gets there.
        """
        matcher = self._matchers[request.id]
        masks = [self._mask(matcher, request)]
        matcher = matcher.deep_copy() if drafts else matcher
        for token in drafts:
            if not masks[-1][token // 8] >> token % 8 & 1:
                break
            matcher.consume_token(token)
            try:
                masks.append(self._mask(matcher, request))
            except GrammarError:
                masks.append(bytearray(len(masks[0])))
        return masks

    def _mask(self, matcher: "LLMatcher", request: Request) -> bytearray:
        """One bit for each token, lowest first. Stop ids are set only once the output is whole."""
        mask = bytearray(matcher.compute_bitmask()[: mask_bytes(self._vocab_size)])
        _check(matcher)
        is_whole = matcher.is_accepting()
        for token in (self._tokenizer.eos_token, *request.stop_ids):
            byte, bit = divmod(token, 8)
            mask[byte] &= ~(1 << bit)
            if is_whole and token in request.stop_ids:
                mask[byte] |= 1 << bit
        return mask

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        """Building it holds the GIL, so the first grammar of all pauses the steps once."""
        from llguidance import LLTokenizer

        definition = self._tokenizer_path.read_text(encoding="utf-8-sig")
        tokenizer = LLTokenizer(definition, n_vocab=self._vocab_size)
        if tokenizer.is_special_token(tokenizer.eos_token):
            return tokenizer
        # It guesses its end token by name. `_mask` overrides it, so any that is not text will do.
        end = next(filter(tokenizer.is_special_token, range(self._vocab_size)), None)
        return LLTokenizer(definition, n_vocab=self._vocab_size, eos_token=end)

    def _compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)  # They would quote the output.
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # The first is the slowest, since it builds the lexer's states.
        _check(matcher)
        return matcher


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def failure(request_id: str, error: BaseException) -> TokenDelta:
    return TokenDelta(request_id, [], error=f"The grammar failed: {error}")


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise GrammarError(matcher.get_error().partition("\n")[0])
