"""A DeltaNet layer as the kernels take it: its small weights, its inputs and its paged state.

qkvz is [T, 2 * KEYS + 2 * HEADS, D], ba [T, 2 * HEADS] fp32 and out [T, HEADS, D].
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.ops import Batch, DeltaRule, State


class Layer(NamedTuple):
    qkvz: Any
    ba: Any
    conv: Any
    log_rate: Any
    rate_bias: Any
    gain: Any
    eps: Any
    pool: Any
    state_table: Any
    KEYS: tl.constexpr
    HEADS: tl.constexpr
    D: tl.constexpr
    PLANES: tl.constexpr
    PIECE_ROWS: tl.constexpr
    TABLE_WIDTH: tl.constexpr
    SIGMOID_GATE: tl.constexpr

    @classmethod
    def of(cls, qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: State, batch: Batch) -> "Layer":
        assert batch.state_table is not None
        weights = rule.conv, rule.log_rate, rule.rate_bias, rule.norm.gain, rule.norm.eps
        sizes = *rule.sizes, len(state.pool), state.pool.shape[2], batch.state_table.shape[1]
        constants = map(tl.constexpr, (*sizes, rule.sigmoid_gate))
        return cls(qkvz, ba, *weights, state.pool, batch.state_table, *constants)


@triton.jit
def _state_rows(layer, state, rows):
    """Point to some of the layer's rows. `state` is (row of the table, first row, pages in all)."""
    index, first_row, num_pages = state
    piece, row = (first_row + rows) // layer.PIECE_ROWS, (first_row + rows) % layer.PIECE_ROWS
    page = tl.load(layer.state_table + index * layer.TABLE_WIDTH + piece // layer.PLANES)
    piece = (piece % layer.PLANES * num_pages + page).to(tl.int64)
    return layer.pool + (piece * layer.PIECE_ROWS + row) * layer.D


@triton.jit
def matrix_runs(layer, state, head):
    """Point to the rows of a head's S, as [row in a run, run, 1]. No run crosses a piece's end."""
    RUN: tl.constexpr = min(layer.PIECE_ROWS, 16)
    runs = _state_rows(layer, state, head * layer.D + tl.arange(0, layer.D // RUN) * RUN)
    return runs[None, :, None] + tl.arange(0, RUN)[:, None, None] * layer.D


@triton.jit
def matrix_rows(layer, state, head):
    return _state_rows(layer, state, head * layer.D + tl.arange(0, layer.D)[:, None])


@triton.jit
def past_rows(layer, state, head, age, part):
    """Point to a past input of q, k or v, which are parts 0 to 2. The oldest of three has age 0."""
    return _state_rows(layer, state, layer.HEADS * layer.D + 9 * head + 3 * age + part)


@triton.jit
def channel_of(layer, head, part):
    """Where a value head's q, k, v or z starts in a row of qkvz."""
    key = part * layer.KEYS + head // (layer.HEADS // layer.KEYS)
    return tl.where(part < 2, key, 2 * layer.KEYS + (part - 2) * layer.HEADS + head) * layer.D


@triton.jit
def inputs_of(layer, t):
    return layer.qkvz + t.to(tl.int64) * (2 * (layer.KEYS + layer.HEADS) * layer.D)
