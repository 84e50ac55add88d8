"""Made-up steps, at which kernels are compared, compiled and timed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from warpdecode.kernels.ops import Batch

PAGE_SIZE = 16
_MOST_HEAD_ROWS = 256


@dataclass(frozen=True, slots=True)
class Step:
    """A step's rows: the position of each decode row, or else (start, length) of each prefill."""

    decode: tuple[int, ...] = ()
    prefill: tuple[tuple[int, int], ...] = ()
    num_padding: int = 0
    num_drafts: int = 0  # Further decode rows of the first sequence.

    @classmethod
    def prompt(cls, length: int, start: int = 0) -> "Step":
        return cls((), ((start, length),))

    def __str__(self) -> str:
        return f"{'prefill' if self.prefill else 'decode'} of {self.num_rows}"

    @property
    def num_rows(self) -> int:
        assert not (self.decode and self.prefill)
        return sum(length for _, length in self.runs)

    @property
    def runs(self) -> list[tuple[int, int]]:
        """Each sequence's first position and number of rows."""
        decode = [(start, 1 + self.num_drafts * (i == 0)) for i, start in enumerate(self.decode)]
        return decode + list(self.prefill)

    @property
    def snapshots(self) -> tuple[tuple[int, int], ...]:
        """One part of the way through each prefill, into the states after the sequences' own."""
        lengths = [length for _, length in self.prefill]
        ends = list(accumulate(lengths))
        return tuple((ends[i] - n // 3, len(self.runs) + i) for i, n in enumerate(lengths))

    def blank_batch(self, device: torch.device) -> Batch:
        """Only its counts of rows are right, which is enough to compile, or outside the mixers."""
        zeros = torch.zeros(self.num_rows, dtype=torch.int32, device=device)
        num_live = zeros[:1] + (self.num_rows - self.num_padding)
        prefills = tuple(range(start, start + length) for start, length in self.prefill)
        return Batch(zeros, zeros, zeros[None], PAGE_SIZE, num_live, self.num_drafts > 0, prefills)

    def batch(self, device: torch.device, order: Callable[[int], Tensor] = torch.randperm) -> Batch:
        """The sequences take the pages after page 0, in this `order`."""
        runs = self.runs
        counts = [math.ceil((start + length) / PAGE_SIZE) for start, length in runs]
        pages = (order(sum(counts)) + 1).int().split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device)
        rows = [(p, slot) for slot, (start, n) in enumerate(runs) for p in range(start, start + n)]
        positions, slots = torch.tensor(rows, dtype=torch.int32).T.contiguous().to(device)
        return replace(self.blank_batch(device), positions=positions, slots=slots, page_table=table)


class Steps(NamedTuple):
    """The steps for each kind of op."""

    dense: Sequence[Step]  # The layers' projections, and routing.
    experts: Sequence[Step]
    attention: Sequence[Step]
    deltanet: Sequence[Step]
    head: Sequence[Step]
    draft: Sequence[Step]  # Passes of a draft head.

    @classmethod
    def alike(cls, *steps: Step) -> "Steps":
        sizes = sorted({min(step.num_rows, _MOST_HEAD_ROWS) for step in steps})
        head, draft = [Step.prompt(size) for size in sizes], [s for s in steps if s.decode]
        return cls(steps, steps, steps, steps, head, draft)


# A row count in every power of two up to where the tiles stop changing, so every variant runs.
STEPS = (
    Step((5000,)),
    *(Step(tuple(i * 997 % 1500 for i in range(n))) for n in (2, 3, 7, 16, 17, 64, 100, 130)),
    *(Step((40,) * n + (41, 0, 0), num_padding=2) for n in (1, 21, 69)),  # In each expert form.
    *(Step((3000, 15, 200), num_drafts=n) for n in (1, 4, 20)),
    Step((), ((0, 1), (3000, 37), (0, 150))),
    *(Step((), ((0, n), (64, 3))) for n in (5, 400, 900, 2000, 3000, 8000)),
    Step((), ((0, 30), (13000, 5200), (19000, 1100), (25000, 1800), (2100, 1100))),
)
