"""Compiles the requests' grammars and gets their masks, without holding up the other requests."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from warpdecode.engine.masks.matcher import GrammarError, Matcher, compile_grammar
from warpdecode.engine.plan import Sequence
from warpdecode.protocol import Request, TokenDelta

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger(__name__)
T = TypeVar("T")

_NUM_CACHED = 8  # The choices of one request share a grammar, and agents repeat theirs.
_NUM_SLOW_THREADS = 2
# Both count from a step's first mask.
STEP_MASKS_S = 0.05  # After this, the step leaves its remaining masks to a thread,
THREAD_WAIT_S = 0.005  # and after this it waits for no thread.


class Grammars:
    """Slow work goes to threads, where llguidance lets go of the GIL, so that steps go on."""

    def __init__(self, tokenizer_path: Path, vocab_size: int) -> None:
        self._compiler = ThreadPoolExecutor(1, "grammar")
        self._slow_threads = ThreadPoolExecutor(_NUM_SLOW_THREADS, "slow-grammar")
        self._compile_cached = lru_cache(_NUM_CACHED)(self._compile)
        self._matchers: dict[str, Matcher] = {}
        self.compiling: dict[str, Future[Matcher]] = {}
        self.late: dict[str, Future[list[bytearray]]] = {}  # Masks that a step went on without.
        # Building it holds the GIL, so it is done now. If it fails, only grammars do.
        self._tokenizer = self._compiler.submit(_load_tokenizer, tokenizer_path, vocab_size)
        if (error := self._tokenizer.exception()) and not isinstance(error, FileNotFoundError):
            logger.warning("Structured output and forced calls will fail: %s", error)

    def is_blank(self, token: int) -> bool:
        """Whether the token is whitespace."""
        if self._tokenizer.exception():
            return False
        return self._tokenizer.result().decode_str([token]).isspace()

    def add(self, request: Request) -> None:
        self.compiling[request.id] = self._compiler.submit(self._new_matcher, request)

    def remove(self, request_id: str) -> None:
        self._matchers.pop(request_id, None)
        if future := self.late.pop(request_id, None) or self.compiling.pop(request_id, None):
            future.cancel()

    def start_compiled(self, start: Callable[[Request], None], wait_s: float) -> list[TokenDelta]:
        """Start the requests that now can, and return the final deltas of those that never can."""
        failed = []
        for request_id, future in _take_done(self.compiling, wait_s).items():
            if error := future.exception():
                failed.append(failure(request_id, error))
            else:
                self._matchers[request_id] = matcher = future.result()
                start(matcher.request)
        return failed

    def take_late(self, timeout_s: float) -> list[str]:
        """Return the requests whose late mask is ready."""
        return list(_take_done(self.late, timeout_s))

    def advance(self, seq: Sequence, tokens: list[int]) -> None:
        matcher = self._matchers[seq.request.id]
        matcher.output += tokens
        if seq.awaits_masks:  # Compute the next ahead of its row. `take_late` reports it.
            self.late[seq.request.id] = self._on_thread(matcher)

    def masks(self, request: Request, drafts: tuple[int, ...], start_s: float) -> list[bytearray]:
        """The masks of a request's rows, as `Matcher.masks` has them.

        It returns none if they are late. `start_s` is when the step began its first mask.
        """
        matcher = self._matchers[request.id]
        spent_s = time.monotonic() - start_s
        if not (matcher.future or matcher.is_slow or spent_s > STEP_MASKS_S):
            try:
                return matcher.masks(drafts)
            except GrammarError:
                matcher.is_slow = True
        future = self._on_thread(matcher)
        if not wait([future], THREAD_WAIT_S - spent_s).done:
            self.late[request.id] = future
            return []
        matcher.future = None
        [mask] = future.result()
        return [mask, *(bytearray(len(mask)) for _ in drafts)]

    def _on_thread(self, matcher: Matcher) -> Future[list[bytearray]]:
        threads = self._slow_threads if matcher.is_slow else self._compiler
        matcher.future = matcher.future or threads.submit(matcher.masks_with_retry)
        return matcher.future

    def _new_matcher(self, request: Request) -> Matcher:
        compiled = self._compile_cached(request.grammar).deep_copy()
        return Matcher(request, self._tokenizer.result(), compiled)

    def _compile(self, grammar: str) -> "LLMatcher":
        matcher = compile_grammar(self._tokenizer.result(), grammar)
        matcher.compute_bitmask()  # The first is the slowest, since it builds the lexer's states.
        return matcher


def _take_done(futures: dict[str, Future[T]], timeout_s: float) -> dict[str, Future[T]]:
    wait(futures.values(), timeout_s, FIRST_COMPLETED)
    return {key: futures.pop(key) for key in list(futures) if futures[key].done()}


def _load_tokenizer(path: Path, vocab_size: int) -> "LLTokenizer":
    definition = path.read_text(encoding="utf-8-sig")
    from llguidance import LLTokenizer  # A checkpoint with no tokenizer needs no llguidance.

    tokenizer = LLTokenizer(definition, n_vocab=vocab_size)
    if tokenizer.is_special_token(tokenizer.eos_token):
        return tokenizer
    # It guesses its end token by name. Masks override it, so any that is not text will do.
    end = next(filter(tokenizer.is_special_token, range(vocab_size)), None)
    return LLTokenizer(definition, n_vocab=vocab_size, eos_token=end)


def failure(request_id: str, error: BaseException) -> TokenDelta:
    message, is_own_fault = f"The grammar failed: {error}", isinstance(error, GrammarError)
    return TokenDelta(request_id, [], error=message, is_grammar_error=is_own_fault)
