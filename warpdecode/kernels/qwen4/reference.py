"""What Qwen4's ops take, and those ops in plain PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.kernels.ops import Batch, Norm, Rope
from warpdecode.weights.formats import Weight
from warpdecode.weights.table import Table

# Four residual streams, as in `split_row`, and the indexer's groups of four tokens.
STREAMS, TAIL, GROUP, MAX_SPARSE_CONTEXT = 4, 16, 4, 2**20
NOTE_SIZE = 1 + STREAMS  # For its n-grams: a token's id and its gates, in FP32.
_QUERIES = 256  # Scored at a time, which bounds the memory.


@dataclass(frozen=True, slots=True, kw_only=True)
class Mix(Norm):
    """Makes a block's input from four streams. With n their norms, each by its part of `gain`:

    input = mean over the streams of n * sigmoid(up silu(down n / 4))
    """

    # [rank, 4 * H]. The next four rows, if any, give the gates, 2 * sigmoid(row n / 4), by which
    # each stream takes the block's result. Neither matrix is ever packed.
    down: Weight
    up: Weight  # [4 * H, rank]


def split_row(x: Tensor) -> tuple[Tensor, Tensor]:
    """View rows of 4 * H + TAIL as their streams, [T, 4, H], and their gates, [T, 4, 1]."""
    return x[:, :-TAIL].unflatten(1, (STREAMS, -1)), x[:, -TAIL : STREAMS - TAIL, None]


@dataclass(frozen=True, slots=True)
class Notes:
    """A few more values for each cached token. They fill its row of one plane, then of the next."""

    planes: Tensor  # [planes, capacity, any width]

    @property
    def size(self) -> int:
        return len(self.planes) * self.planes.shape[2]

    def read(self, locations: Tensor, count: int, first: int = 0) -> Tensor:
        return self.planes[self._cells(locations, count, first)]

    def write(self, locations: Tensor, values: Tensor, first: int = 0) -> None:
        self.planes[self._cells(locations, values.shape[1], first)] = values.to(self.planes.dtype)

    def _cells(self, locations: Tensor, count: int, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """A negative `first` counts from the end."""
        cells = torch.arange(first, first + count, device=locations.device)
        return cells // self.planes.shape[2], locations[..., None], cells % self.planes.shape[2]


@dataclass(frozen=True, slots=True)
class Ngrams:
    table: Table
    multipliers: Tensor  # [3] int64, for a token and the two before it
    heads: Tensor  # [2, 2, heads] int64: counts of rows, then first rows, for 2-grams and 3-grams
    end_id: int  # It stands for the tokens before the start, or before itself.
    key: Weight  # [4 * H, the heads' rows joined]
    value: Weight  # [H, the same]
    norms: list[Norm]  # Of the key, the streams and the convolution's input: [4, H], offset by 1.
    conv: Tensor  # [4, H, CONV_WIDTH]


def index(qk: Tensor, rope: Rope, notes: Notes, batch: Batch) -> Tensor:
    """Keep the indexer's keys in the notes, and return its queries, [T, heads, D]."""
    assert rope.norms
    (q_norm, k_norm), positions = rope.norms, batch.positions
    heads = qk.unflatten(1, (-1, len(q_norm.gain)))
    notes.write(batch.locations(batch.slots, positions), heads[:, -1])
    is_last = positions % GROUP == GROUP - 1
    group = positions[is_last, None] + torch.arange(1 - GROUP, 1, device=qk.device)
    places = batch.locations(batch.slots[is_last, None], group)
    mean = notes.read(places, heads.shape[2]).float().mean(1, keepdim=True)
    notes.write(places[:, -1], rope.turn(k_norm(mean), group[:, 0])[:, 0])
    return rope.turn(q_norm(heads[:, :-1]), positions).to(qk.dtype)


def scores(q: Tensor, notes: Notes, batch: Batch, slot: int, positions: Tensor) -> Tensor:
    """Return one sequence's rows' scores of each group, with -1 for those that are not complete."""
    ends = torch.arange(1, (int(positions.max()) + 1) // GROUP + 1, device=q.device) * GROUP - 1
    keys = notes.read(batch.locations(slot, ends), q.shape[2]).float()
    return (q.float() @ keys.T).relu().sum(1).masked_fill(ends > positions[:, None], -1)


def choose(q: Tensor, budget: int, notes: Notes, batch: Batch) -> Batch:
    """Return a batch in which row t has slot t, whose sequence is just the tokens that it sees.

    Its pages are groups: row t of the table has the chosen ones in order, then the open one.
    """
    parts = []
    for slot, rows in batch.sequences():
        own, places = q[rows], batch.positions[rows]
        for part, positions in zip(own.split(_QUERIES), places.split(_QUERIES), strict=True):
            padded = F.pad(scores(part, notes, batch, slot, positions), (0, budget), value=-1)
            best = padded.argsort(dim=1, descending=True, stable=True)[:, :budget]
            parts.append(best.sort().values * GROUP)
    last = batch.positions[:, None]
    firsts = torch.cat([torch.cat(parts).minimum(last), last], dim=1)
    table = (batch.locations(batch.slots[:, None], firsts) // GROUP).int()
    num_left_out = ((batch.positions + 1) // GROUP - budget).clamp(min=0) * GROUP
    own = torch.arange(len(q), dtype=torch.int32, device=q.device)
    return Batch(batch.positions - num_left_out, own, table, GROUP, batch.num_live)


def _past(batch: Batch) -> tuple[Tensor, Tensor]:
    """The locations, [12, T], of each row and of the 11 tokens before it, and which are absent."""
    past = batch.positions - torch.arange(12, device=batch.slots.device)[:, None]
    return batch.locations(batch.slots, past.clamp(min=0)), past < 0


def look_up(x: Tensor, ngrams: Ngrams, notes: Notes, batch: Batch) -> Tensor:
    """Note the ids. Return this rank's rows for 0, 3, 6 and 9 tokens back: [4 * T, width]."""
    (places, is_absent), (sizes, offsets), end = _past(batch), ngrams.heads, ngrams.end_id
    notes.write(places[0], x[:, -1:], -NOTE_SIZE)
    ids = notes.read(places, 1, -NOTE_SIZE)[..., 0].long().masked_fill_(is_absent, end)
    now, last, oldest = ids.view(-1, 3, len(x)).unbind(1)
    pair = now * ngrams.multipliers[0] ^ last * ngrams.multipliers[1]
    triple = pair ^ oldest.masked_fill(last == end, end) * ngrams.multipliers[2]
    rows = torch.stack([pair, triple], dim=-1)[..., None] % sizes + offsets
    return ngrams.table.rows(rows.flatten()).view(-1, ngrams.value.shape[1])


def recall(
    x: Tensor, keys: Tensor, values: Tensor, ngrams: Ngrams, notes: Notes, batch: Batch
) -> None:
    """Note the gates, and add the values to the streams. Only the newest rows have keys."""
    (key_norm, stream_norm, conv_norm), streams = ngrams.norms, split_row(x)[0]
    (places, is_absent), H = _past(batch), streams.shape[2]
    match = (key_norm(keys.view_as(streams)) * stream_norm(streams)).sum(-1) * H**-0.5
    notes.write(places[0], (match.abs().clamp(min=1e-6).sqrt() * match.sign()).sigmoid(), -STREAMS)
    gates = notes.read(places[::3], STREAMS, -STREAMS).masked_fill(is_absent[::3, :, None], 0)
    gated = gates[..., None] * values.view(-1, len(x), 1, H)
    weights = ngrams.conv.flip(-1).permute(2, 0, 1)[:, None]
    streams += gated[0] + F.silu((conv_norm(gated) * weights).sum(0))
