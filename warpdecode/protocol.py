"""What the server and the engine say to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

MAX_TOP_LOGPROBS = 20
# A smaller temperature or top_p leaves only the likeliest token, and may round to 0 in float32.
GREEDY_BELOW = 1e-5

FinishReason = Literal["stop", "length"]


class StartupError(Exception):
    """The server cannot start. The message names the cause and is all that the user sees."""


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick each token. The defaults sample from the model's own distribution."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0  # These two look at the output alone,
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # and this one at the prompt too.
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Once the reasoning has `max_tokens` tokens and is still open, the next one is `close_id`."""

    max_tokens: int  # Neither marker counts.
    # None if the prompt has opened the reasoning. Otherwise there is reasoning only if this is the
    # first token of the output that is not whitespace.
    open_id: int | None
    close_id: int


@dataclass(frozen=True)
class Request:
    """One sequence to generate. The prompt and `max_tokens` together must fit the context."""

    id: str
    prompt: Sequence[int]  # The server sends an array, which is pickled or packed as one copy.
    max_tokens: int  # 0 only reads the prompt, which is useful with `score_prompt`.
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()  # End tokens included: the engine adds none.
    min_tokens: int = 0  # No stop id is sampled until this many tokens are out.
    num_logprobs: int | None = None  # Alternatives for each token; None reports nothing.
    score_prompt: bool = False  # Needs `num_logprobs`.
    grammar: str | None = None  # For llguidance. The whole output must match it.
    cache_salt: str | None = None  # Only requests with the same salt share cached prefixes.
    prediction: list[int] = field(default_factory=list)  # A guess at the output. It changes none.
    thinking_budget: ThinkingBudget | None = None
    # Lengths of the prompt's prefixes that later prompts are likely to continue in another way.
    branch_points: tuple[int, ...] = ()


class Logprobs(NamedTuple):
    """One position's log-probabilities, from the raw logits. Every value is finite."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, log-probability), likeliest first.


class TokenDelta(NamedTuple):
    """A request's progress in one step. Its last delta has a `finish_reason` or an `error`."""

    id: str
    token_ids: list[int]  # A stop id is delivered too, as the last token.
    logprobs: list[Logprobs] | None = None  # One for each token.
    prompt_logprobs: list[Logprobs] | None = None  # In the first delta, for `prompt[1:]`.
    finish_reason: FinishReason | None = None
    error: str | None = None
    num_cached_tokens: int = 0  # In the first delta: prompt tokens found in the prefix cache.
    num_predicted_tokens: int = 0  # Further tokens of the prediction that the output has shown.
    is_grammar_error: bool = False  # The error is the fault of the request's own grammar.
    admitted_s: float = 0.0  # In an empty delta: when it left the queue, by `time.monotonic`.

    @property
    def is_final(self) -> bool:
        return self.finish_reason is not None or self.error is not None


@dataclass(frozen=True, slots=True)
class EngineInfo:
    """What an engine reports once it is ready."""

    max_model_len: int
    vocab_size: int  # Rows of the output head, which may exceed the tokenizer's ids.
    kv_capacity_tokens: int
    device: str
    kernel_path: str


class EngineStats(NamedTuple):
    """The scheduler's counts as of the last step, and all zero while the model loads."""

    num_slots: int = 0
    num_running: int = 0
    num_waiting: int = 0
    num_used_pages: int = 0
    num_cached_pages: int = 0  # Those that no sequence uses.
    num_empty_pages: int = 0
    num_preemptions: int = 0
    num_drafts: int = 0  # One for each sequence in each step in which it had draft tokens.
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0
    num_host_pages: int = 0
    num_restored_pages: int = 0  # Those that have come back from host memory.


class EngineClient(Protocol):
    """The server's view of the engine. Use it from the event loop; no call blocks."""

    @property
    def info(self) -> EngineInfo | None:
        """None while the model loads."""

    @property
    def failure(self) -> str | None:
        """Why the engine is gone, once it is."""

    def submit(self, request: Request, deliver: Callable[[TokenDelta], None]) -> None:
        """Start a request. `deliver` runs on the event loop, up to and including a final delta."""

    def abort(self, request_id: str) -> None:
        """Stop a request and its deliveries. One that has already ended is ignored."""
