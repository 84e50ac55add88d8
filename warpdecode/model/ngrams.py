"""Qwen4's n-gram table, which adds to the streams what the last two and three tokens hash to.

Each stream takes the looked-up value under a gate of its own. A convolution then adds the gated
values of the tokens 3, 6 and 9 before. A token's notes keep its id and its four gates, and the
values are looked up again. So there is no state, and nothing to snapshot or to roll back.

It runs once in a step, so all but its two projections are plain PyTorch, on any device.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.kernels.ops import CONV_WIDTH, STREAMS, Batch, Kernels, Norm, Notes
from warpdecode.model.parallel import Rank
from warpdecode.weights.formats import Weight
from warpdecode.weights.table import Table

ORDER = 3  # The longest n-gram, and the step of the convolution.
NOTE_SIZE = 1 + STREAMS  # In FP32, which holds any token's id.


@dataclass(frozen=True, slots=True)
class Ngrams:
    table: Table
    multipliers: Tensor  # [ORDER] int64, for a token and the two before it
    sizes: Tensor  # [2, heads] int64: each head's count of rows, for 2-grams and for 3-grams
    offsets: Tensor  # Likewise, its first row.
    end_id: int  # It stands for the tokens before the start, or before itself.
    key: Weight  # [4 * H, the heads' rows joined]
    value: Weight  # [H, the same]
    norms: list[Norm]  # Of the key, the streams and the convolution's input: [4, H].
    conv: Tensor  # [4, H, CONV_WIDTH]

    def add_to(
        self, streams: Tensor, ids: Tensor, notes: Notes, batch: Batch, kernels: Kernels, rank: Rank
    ) -> None:
        """`streams` is [T, 4, H]. Each rank has some of the table's rows, and adds its part."""
        (T, _, H), (key_norm, stream_norm, conv_norm) = streams.shape, self.norms
        past = batch.positions - torch.arange(ORDER * CONV_WIDTH, device=ids.device)[:, None]
        places, is_absent = batch.locations(batch.slots, past.clamp(min=0)), past < 0
        notes.write(places[0], ids[:, None], -NOTE_SIZE)
        tokens = (
            notes.read(places, 1, -NOTE_SIZE)[..., 0].long().masked_fill_(is_absent, self.end_id)
        )
        found = self._look_up(tokens.view(CONV_WIDTH, ORDER, T).mT).to(self.conv.dtype)
        key = kernels.norm_project(found[:T], None, self.key, torch.float32, self.table.scale)
        values = kernels.norm_project(found, None, self.value, torch.float32, self.table.scale)
        rank.finish_sum(key.view(-1, H))
        rank.finish_sum(values)

        match = (key_norm(key.view_as(streams)) * stream_norm(streams)).sum(-1) * H**-0.5
        notes.write(
            places[0], (match.abs().clamp(min=1e-6).sqrt() * match.sign()).sigmoid(), -STREAMS
        )
        gates = notes.read(places[::ORDER], STREAMS, -STREAMS)[..., None]
        gates = gates.masked_fill(is_absent[::ORDER, :, None, None], 0)
        values = values.view(CONV_WIDTH, T, 1, H)
        squares = gates.square() * values.square().mean(-1, keepdim=True)
        factors, total = gates * (squares + conv_norm.eps).rsqrt(), torch.zeros_like(streams)
        for age in range(CONV_WIDTH):
            total.addcmul_(factors[age] * values[age], self.conv[:, :, -1 - age])
        streams += F.silu(total * (conv_norm.gain.float() + 1)).addcmul_(gates[0], values[0])

    def _look_up(self, tokens: Tensor) -> Tensor:
        """Take [..., ORDER] ids, the latest first, and return a row for each such n-gram."""
        now, last, oldest = (tokens * self.multipliers).unbind(-1)
        oldest = oldest.where(tokens[..., 1] != self.end_id, self.end_id * self.multipliers[2])
        hashes = torch.stack([now ^ last, now ^ last ^ oldest], dim=-1)
        rows = hashes[..., None] % self.sizes + self.offsets
        return self.table.rows(rows.flatten()).view(-1, self.value.shape[1])
