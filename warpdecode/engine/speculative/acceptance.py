"""How often the head's drafts have been right of late."""

from dataclasses import dataclass

MAX_HEAD_DRAFTS = 7  # Published heads gain little past this, whatever their first drafts promise.
PUBLISHED_RATE = 0.85  # Of Qwen3.6's head on code, for each draft whose forerunners were right.
_PRIOR_DRAFTS = 2  # The prior weighs as much as this many.
_MEMORY = 0.9  # What a step with drafts leaves of the counts before it.
_IDLE_MEMORY = 0.997  # And one without, so that a head that was given up on is tried again.


@dataclass(slots=True)
class Acceptance:
    num_right: float = 0.0
    num_wrong: float = 0.0

    def record(self, num_right: int, num_wrong: int) -> None:
        """Take in one step. The drafts after a wrong one count as neither."""
        memory = _MEMORY if num_right or num_wrong else _IDLE_MEMORY
        self.num_right = memory * self.num_right + num_right
        self.num_wrong = memory * self.num_wrong + num_wrong

    def rate(self, prior: float) -> float:
        total = self.num_right + self.num_wrong + _PRIOR_DRAFTS
        return (self.num_right + _PRIOR_DRAFTS * prior) / total
