"""What the scheduler and the runner share: a sequence's state, and a step's plan and result."""

from collections import abc
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from warpdecode.engine.speculative.acceptance import Acceptance
from warpdecode.engine.speculative.ngram import Drafter
from warpdecode.protocol import Logprobs, Request, ThinkingBudget

PAGE_SIZE = 16  # Tokens in a page of the KV cache.
PADDING_PAGE = 0  # Padding and warm-up rows write here. No sequence ever owns it.
FROM_HEAD = -2  # Stands for a draft that the head will make on the device.


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class Reasoning(NamedTuple):
    """Reasoning that is open, or that may still open."""

    budget: ThinkingBudget
    is_open: bool
    num_tokens: int = 0


@dataclass(slots=True, eq=False)
class Sequence:
    """A request inside the engine. Planning runs a step ahead of the tokens that are known."""

    request: Request
    tokens: list[int]  # The prompt, then each committed token.
    length: int  # len(tokens), and one more for each token that is still being sampled.
    num_planned: int = 0  # Positions whose keys and values are cached, or are about to be.
    prefill_length: int = 0  # Positions that come from the host: all that were known on admission.
    num_scored: int = 0  # Prompt tokens whose log-probabilities are known, or are about to be.
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    ended: bool = False
    is_paused: bool = False  # It waits for its grammar's mask, and is left out of steps.
    arrival: int = 0  # Smaller is older.
    was_preempted: bool = False
    page_keys: list[bytes] = field(default_factory=list)  # Prefix hashes, kept by `page_key`.
    num_committed_pages: int = 0  # Leading ones that came from the prefix cache or went to it.
    num_cached_tokens: int = 0  # Prompt tokens that the prefix cache saved it from computing.
    drafter: Drafter | None = None  # If speculation is on.
    num_unsure: int = 0  # Drafts in flight. The lengths above count them once they are accepted.
    acceptance: Acceptance = field(default_factory=Acceptance)  # Of the head's drafts.
    lookahead: int = 0  # How many tokens after its end a page depends on.
    reasoning: Reasoning | None = None  # While a budget bounds it.
    # The rest is for models with recurrent states.
    state: list[int] = field(default_factory=list)  # Its pages, while the sequence runs.
    resumed_at: int = 0  # The position of the last snapshot that it loaded.
    observed_branch: int = 0  # Where it leaves cached pages that have no snapshot near their end.
    awaits_masks: bool = False  # A mask came late, so now each row waits until its own is ready.

    @property
    def num_sampled(self) -> int:
        return self.length - len(self.request.prompt)

    @property
    def num_to_prefill(self) -> int:
        return max(self.prefill_length - self.num_planned, 0)


Drafts = dict[Sequence, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Chunk:
    """One sequence's rows in a step."""

    seq: Sequence
    slot: int
    positions: range
    ids: list[int] | None  # None decodes the slot's last sampled token, which is on the device.
    sample: int | None  # The index in the output of the first token that it samples, if it samples.
    scored: range = range(0)  # Positions whose logits score the prompt token after them.
    drafts: tuple[int, ...] = ()  # The inputs of a decode's further rows, which sample too.
    next_id: int = 0  # The token after a prefill's last, if there is one yet.

    @property
    def has_head_drafts(self) -> bool:
        return self.drafts[:1] == (FROM_HEAD,)

    @property
    def samples(self) -> range:
        """The index in the output for each row that samples."""
        if self.sample is None:
            return range(0)
        return range(self.sample, self.sample + len(self.drafts) + 1)

    def moved(self, lead: int) -> "Chunk":
        if not lead or self.sample is None:
            return self
        positions = range(self.positions.start + lead, self.positions.stop + lead)
        return replace(self, positions=positions, sample=self.sample + lead)


@dataclass(slots=True)
class StateMoves:
    """Where a step puts recurrent states. Each state is a list of pages."""

    assigned: list[tuple[int, list[int]]] = field(default_factory=list)  # To these slots.
    # (source, target), in order and before the forward pass.
    copies: list[tuple[list[int], list[int]]] = field(default_factory=list)
    # A prefill's state as it is after this many of the step's prefill rows.
    saves: list[tuple[int, list[int]]] = field(default_factory=list)


class Transfer(NamedTuple):
    """Copies to host memory, and then from it. Each maps a row there to a page."""

    stores: dict[int, int]
    loads: dict[int, int]
    is_awaited: bool  # Nothing more is queued until it has ended, like those before it.


@dataclass(slots=True)
class StepPlan:
    chunks: list[Chunk] = field(default_factory=list)  # Decode first.
    admissions: list[Sequence] = field(default_factory=list)  # They have just been given slots.
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # (slot, index, page)
    samples_late: bool = False  # Sampling must know the tokens of the step before.
    is_ahead: bool = False  # It was planned with drafts in flight, and counts none of them.
    paused: set[Sequence] = field(default_factory=set)  # Their rows sample nothing, and run again.
    states: StateMoves = field(default_factory=StateMoves)
    before: Transfer | None = None  # The step needs its pages.
    after: Transfer | None = None  # It runs beside the next steps, which leave its pages alone.

    @property
    def num_decode_rows(self) -> int:
        return sum(len(chunk.positions) for chunk in self.chunks if chunk.ids is None)


class ChunkResult(NamedTuple):
    tokens: abc.Sequence[int] = ()
    logprobs: abc.Sequence[Logprobs] = ()  # One for each token, if they were asked for.
    scores: abc.Sequence[Logprobs] = ()  # One for each scored position.
    failed: bool = False  # The logits were not finite.
