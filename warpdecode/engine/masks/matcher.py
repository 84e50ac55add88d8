"""One request's place in its grammar, and the masks of the tokens that may come next."""

import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING

from warpdecode.protocol import Request

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

SLOW_MASK_S = 0.01  # Of CPU time. With Qwen's vocabulary, most masks take under a tenth of it.
# The server has checked the grammar with less of each, but had no vocabulary to run it over.
_INITIAL_FUEL, _GRAMMAR_SIZE = 10**8, 10**6
# For masks that no step waits for. These allow a few seconds of work for each.
_SLOW_LIMITS = {
    "max_items_in_row": 10**5,
    "step_max_items": 5 * 10**6,
    "step_lexer_fuel": 3 * 10**7,
}
_LEXER_STATES = 250_000  # llguidance's default. They are a cache, which it never trims.
_TOKENS_PER_HOLD = 16  # Consuming tokens holds the GIL, so a long output is replayed in pieces.


class GrammarError(Exception):
    """One request's grammar cannot go on."""


def compile_grammar(tokenizer: "LLTokenizer", grammar: str, **limits: int) -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    chosen = LLParserLimits(
        initial_lexer_fuel=_INITIAL_FUEL,
        max_grammar_size=_GRAMMAR_SIZE,
        precompute_large_lexemes=True,
        verbose_errors=False,  # They would quote the output.
        **limits,
    )
    return _checked(LLMatcher(tokenizer, grammar, log_level=0, limits=chosen))


class Matcher:
    """It starts with llguidance's own limits, which keep a mask short enough to run in a step.

    One thread uses it at a time: while `future` is set, the engine leaves it alone.
    """

    def __init__(self, request: Request, tokenizer: "LLTokenizer", compiled: "LLMatcher") -> None:
        self.request, self._tokenizer, self._matcher = request, tokenizer, compiled
        self._num_bytes = mask_bytes(tokenizer.vocab_size)
        self.output: list[int] = []
        self._num_consumed = 0
        self.is_slow = False  # From then on, its masks are computed outside the steps.
        self.future: Future[list[bytearray]] | None = None

    def masks(self, drafts: tuple[int, ...] = ()) -> list[bytearray]:
        """The next token's mask, and one after each draft for as long as the grammar allows them.

        A mask after a draft allows nothing if it fails or time has run out. That ends the drafts,
        and the next step meets the same mask as its first.
        """
        start = time.thread_time()
        self._consume(len(self.output))
        masks = [self._mask(self._matcher)]
        self.is_slow |= time.thread_time() - start > SLOW_MASK_S
        matcher = self._matcher.deep_copy() if drafts else self._matcher
        for token in drafts:
            if not allows(masks[-1], token):
                break
            masks.append(bytearray(self._num_bytes))
            if time.thread_time() - start < 2 * SLOW_MASK_S:
                matcher.consume_token(token)
                with suppress(GrammarError):
                    masks[-1] = self._mask(matcher)
        return masks

    def masks_with_retry(self) -> list[bytearray]:
        """A matcher that has hit a limit stays failed, so a new one follows the output again."""
        try:
            return self.masks()
        except GrammarError:
            self.is_slow = True
        # Each byte may add a state, as it does in a string whose length is bounded.
        num_states = _LEXER_STATES + 2 * len(self._tokenizer.decode_bytes(self.output))
        limits = _SLOW_LIMITS | {"max_lexer_states": num_states}
        self._matcher = compile_grammar(self._tokenizer, self.request.grammar or "", **limits)
        self._num_consumed = 0
        for end in range(0, len(self.output), _TOKENS_PER_HOLD):
            self._consume(end)
            time.sleep(0)
        return self.masks()

    def _consume(self, end: int) -> None:
        """A token that the grammar rejects leaves an error, which the next mask reports."""
        self._matcher.consume_tokens(self.output[self._num_consumed : end])
        self._num_consumed = end

    def _mask(self, matcher: "LLMatcher") -> bytearray:
        """One bit for each token, lowest first. Stop ids are set only once the output is whole."""
        mask = bytearray(matcher.compute_bitmask()[: self._num_bytes])
        is_whole, stop_ids = _checked(matcher).is_accepting(), self.request.stop_ids
        for token in (self._tokenizer.eos_token, *stop_ids):
            byte, bit = divmod(token, 8)
            mask[byte] &= ~(1 << bit)
            if is_whole and token in stop_ids:
                mask[byte] |= 1 << bit
        return mask


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 8)


def allows(mask: bytearray, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _checked(matcher: "LLMatcher") -> "LLMatcher":
    if not matcher.is_error():
        return matcher
    problem = matcher.get_error().partition("\n")[0]
    if problem.startswith("NoExtension"):
        problem = "it has reached a point where no token can follow"
    elif problem.lower().startswith(("lexer error", "parser error")):
        problem = f"it is too ambiguous or too complex to follow ({problem})"
    raise GrammarError(problem)
