"""DeltaNet for prefill: each segment of 64 tokens is a few products on the tensor cores.

With G the running sum of g in a segment, and fade[i, j] = exp(G[i] - G[j]) for j <= i:

    solver = (I + beta * fade * K K^T, below the diagonal)^-1 * beta     scores = fade * Q K^T
    U = solver (V - exp(G) K S)
    reads = exp(G) Q S + scores U
    S = exp(G[-1]) S + K^T (exp(G[-1] - G) U)

The first line needs no S, so all segments do it at once. Only the rest goes in order.
mixed [T, 2 * KEYS + HEADS, D] holds q, k and v. pairs [T, HEADS, 2, 64] holds each row of the
solver and the scores, and sums [T, HEADS] fp32 holds G.

The products take FP16. Their operands are near one or near v, so they need BF16's range less than
three more bits: q times k may nearly cancel, and the norm then magnifies what is left.
"""

from functools import lru_cache
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.deltanet import formulas
from warpdecode.kernels.deltanet.layer import Layer, channel_of, inputs_of, matrix_rows, past_rows
from warpdecode.kernels.gemm.loops import dot, narrow
from warpdecode.kernels.ops import Batch, State
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, cdiv

SEGMENT = tl.constexpr(64)
_OWN_STATE = -1
_CONV_TILE, _SOLVE_TILE, _NORM_TILE = Tile(rows=8), Tile(), Tile(rows=16)
_VARYING = ["positions", "slots", "first_row", "num_pages"]


@triton.jit
def _load_inputs(layer, sequence, head, part, t, d, first, end):
    """Return rows t of q, k or v, the least being `first`. The state has those of earlier steps."""
    start, state, has_past = sequence
    at = inputs_of(layer, t) + channel_of(layer, head, part) + d
    values = tl.load(at, (t >= start) & (t < end), 0.0).to(tl.float32)
    if has_past and first < start:
        age = tl.minimum(t - start + 3, 2)
        values += tl.load(past_rows(layer, state, head, age, part) + d, t < start, 0.0)
    return values


@triton.jit
def _sequence_at(start, positions, slots, first_row, num_pages):
    return start, (tl.load(slots + start), first_row, num_pages), tl.load(positions + start) > 0


@triton.jit
def _mixed_at(layer, mixed, head, part, t):
    row_size: tl.constexpr = (2 * layer.KEYS + layer.HEADS) * layer.D
    return mixed + t.to(tl.int64) * row_size + channel_of(layer, head, part)


@triton.jit(do_not_specialize=_VARYING)
def _deltanet_conv_kernel(
    layer, mixed, segments, positions, slots, first_row, num_pages,
    RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, segment) convolves one head of q, k or v, counting through all three.

    Each row of its tile slides along RUN tokens, so that most inputs are loaded once.
    """
    j, d = tl.program_id(0), tl.arange(0, layer.D)[None, :]
    part = tl.minimum(j // layer.KEYS, 2)
    head = (j - part * layer.KEYS) * tl.where(part < 2, layer.HEADS // layer.KEYS, 1)
    segment = segments + 3 * tl.program_id(1)
    first, end = tl.load(segment), tl.load(segment + 1)
    sequence = _sequence_at(tl.load(segment + 2), positions, slots, first_row, num_pages)
    t = first + RUN * tl.arange(0, SEGMENT // RUN)[:, None]
    conv = layer.conv + 4 * (j * layer.D + d)
    taps = [tl.load(conv + tap).to(tl.float32) for tap in (0, 1, 2, 3)]
    wait(PDL)
    past = [_load_inputs(layer, sequence, head, part, t - n, d, first - n, end) for n in (3, 2, 1)]
    at = inputs_of(layer, t) + j * layer.D + d
    for i in tl.static_range(RUN):
        now = tl.load(at + i * (2 * (layer.KEYS + layer.HEADS) * layer.D), t + i < end, 0.0)
        total, past = formulas.convolve(past, now.to(tl.float32), taps)
        total = formulas.silu(total)
        total *= tl.where(part < 2, formulas.inverse_length(total, 1), 1.0)
        tl.store(_mixed_at(layer, mixed, head, part, t + i) + d, narrow(total, mixed), t + i < end)


@triton.jit
def _inverse(lower):
    """(I + lower)^-1, from the inverses of diagonal blocks that double in size each round."""
    i, j = tl.arange(0, SEGMENT)[:, None], tl.arange(0, SEGMENT)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where(i ^ j == 1, -lower, 0.0)).to(tl.float16)
    lower = (-lower).to(tl.float16)
    for level in tl.static_range(1, 6):
        corners = tl.where((i ^ j) >> level == 1, lower, 0.0)
        left = dot(inverse, corners, None).to(tl.float16)
        inverse = dot(left, inverse, inverse.to(tl.float32)).to(tl.float16)
    return inverse.to(tl.float32)


@triton.jit
def _deltanet_solve_kernel(layer, mixed, pairs, sums, segments, PDL: tl.constexpr):
    """Program (head, segment) writes that segment's solver, scores and G."""
    head, segment = tl.program_id(0), segments + 3 * tl.program_id(1)
    i, d = tl.arange(0, SEGMENT), tl.arange(0, layer.D)[None, :]
    t = tl.load(segment) + i
    live = t < tl.load(segment + 1)
    wait(PDL)
    q = tl.load(_mixed_at(layer, mixed, head, 0, t[:, None]) + d, live[:, None], 0.0)
    k = tl.load(_mixed_at(layer, mixed, head, 1, t[:, None]) + d, live[:, None], 0.0)
    decay = formulas.load_decay(layer, head)
    beta, g = formulas.gates(formulas.load_ba(layer, head, t, live), decay)
    G = tl.cumsum(g, 0)
    tl.store(sums + t * layer.HEADS + head, G, live)
    fade = tl.exp(tl.where(i[:, None] >= i[None, :], G[:, None] - G[None, :], -float("inf")))
    at = pairs + (t[:, None].to(tl.int64) * layer.HEADS + head) * 2 * SEGMENT + i[None, :]
    tl.store(at + SEGMENT, narrow(fade * dot(q, k.T, None), pairs), live[:, None])
    lower = tl.where(i[:, None] > i[None, :], beta[:, None] * fade * dot(k, k.T, None), 0.0)
    tl.store(at, narrow(_inverse(lower) * beta[None, :], pairs), live[:, None])


@triton.jit
def _take_segment(layer, tensors, head, columns, S, first, end):
    mixed, pairs, sums, out = tensors
    t, d = first + tl.arange(0, SEGMENT)[:, None], tl.arange(0, layer.D)[None, :]
    live, row = t < end, t.to(tl.int64) * layer.HEADS + head
    q = tl.load(_mixed_at(layer, mixed, head, 0, t) + d, live, 0.0)
    k = tl.load(_mixed_at(layer, mixed, head, 1, t) + d, live, 0.0)
    v = tl.load(_mixed_at(layer, mixed, head, 2, t) + columns, live, 0.0)
    at = pairs + row * 2 * SEGMENT + tl.arange(0, SEGMENT)[None, :]
    solver, scores = tl.load(at, live, 0.0), tl.load(at + SEGMENT, live, 0.0)
    G = tl.load(sums + tl.minimum(t, end - 1) * layer.HEADS + head)
    last = tl.load(sums + (tl.minimum(first + SEGMENT, end) - 1) * layer.HEADS + head)
    rounded = narrow(S, mixed)
    u = dot(solver, narrow(v.to(tl.float32) - tl.exp(G) * dot(k, rounded, None), mixed), None)
    reads = dot(scores, narrow(u, mixed), tl.exp(G) * dot(q, rounded, None))
    tl.store(out + row * layer.D + columns, narrow(reads * layer.D**-0.5, out), live)
    return dot(k.T, narrow(u * tl.exp(last - G), mixed), S * tl.exp(last))


@triton.jit(do_not_specialize=_VARYING)
def _deltanet_scan_kernel(
    layer, tensors, sequences, spans, positions, slots, first_row, num_pages,
    TILE_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (j, head, sequence) carries TILE_D columns of S, and saves them after each span."""
    columns = tl.program_id(0) * TILE_D + tl.arange(0, TILE_D)[None, :]
    head, own = tl.program_id(1), tl.program_id(2)
    first_span, end_span = tl.load(sequences + own), tl.load(sequences + own + 1)
    sequence = _sequence_at(tl.load(spans + 3 * first_span), positions, slots, first_row, num_pages)
    _, state, has_past = sequence
    wait(PDL)
    S = tl.load(matrix_rows(layer, state, head) + columns, has_past, 0.0)
    for span in range(3 * first_span, 3 * end_span, 3):
        start, end = tl.load(spans + span), tl.load(spans + span + 1)
        index = tl.load(spans + span + 2)
        for first in range(start, end, SEGMENT):
            S = _take_segment(layer, tensors, head, columns, S, first, end)
        target = (tl.where(index < 0, state[0], index), first_row, num_pages)
        tl.store(matrix_rows(layer, target, head) + columns, S)
        n = tl.minimum(tl.arange(0, 16), 8)[:, None]  # Three inputs each of q, k and v.
        past = _load_inputs(layer, sequence, head, n % 3, end - 3 + n // 3, columns, end - 3, end)
        tl.debug_barrier()  # After a very short span, some only move to the row before.
        tl.store(past_rows(layer, target, head, n // 3, n % 3) + columns, past)


@triton.jit
def _deltanet_norm_kernel(layer, out, TILE_M: tl.constexpr, PDL: tl.constexpr):
    """Program (t, j) norms and gates TILE_M heads of a row, in place."""
    t, d = tl.program_id(0).to(tl.int64), tl.arange(0, layer.D)[None, :]
    head = tl.program_id(1) * TILE_M + tl.arange(0, TILE_M)[:, None]
    at, real = out + (t * layer.HEADS + head) * layer.D + d, head < layer.HEADS
    gain = tl.load(layer.gain + d).to(tl.float32)
    wait(PDL)
    z = tl.load(inputs_of(layer, t) + channel_of(layer, head, 3) + d, real, 0.0).to(tl.float32)
    reads = tl.load(at, real, 0.0).to(tl.float32)
    gate = tl.sigmoid(z) if layer.SIGMOID_GATE else formulas.silu(z)
    tl.store(at, narrow(formulas.normed(layer, reads) * gain * gate, out), real)


def deltanet_scan(num_heads: int, head_dim: int, card: Card) -> Tile:
    """One sequence should have a program for nearly every SM."""
    columns = 32 if num_heads * head_dim >= 16 * card.num_sms else 16
    return Tile(rows=min(columns, head_dim), stages=3 if card.has_tma else 2)


@lru_cache(maxsize=1)  # Every layer of a step asks for the same.
def _tables(
    prefills: tuple[range, ...], snapshots: tuple[tuple[int, int], ...], device: torch.device
) -> list[Tensor]:
    """Cut each sequence's rows into spans at its snapshots, and each span into segments.

    Return each sequence's first span, each span's (first row, end, state to save it in), and each
    segment's (first row, end, its sequence's first row).
    """
    sequences, spans, segments = [0], list[tuple[int, int, int]](), list[tuple[int, int, int]]()
    size = SEGMENT.value
    for start, stop in pairwise(accumulate(map(len, prefills), initial=0)):
        saves = [(row, index) for row, index in snapshots if start < row <= stop]
        for (first, _), (end, index) in pairwise([(start, 0), *saves, (stop, _OWN_STATE)]):
            spans.append((first, end, index))
            segments += [(row, min(row + size, end), start) for row in range(first, end, size)]
        sequences.append(len(spans))
    pinned = device.type == "cuda"
    tables = (
        torch.tensor(t, dtype=torch.int32, pin_memory=pinned) for t in (sequences, spans, segments)
    )
    return [table.to(device, non_blocking=True) for table in tables]


def prefill(launch: Launcher, layer: Layer, state: State, batch: Batch, out: Tensor) -> None:
    T, num_heads, D = out.shape
    sequences, spans, segments = _tables(batch.prefills, batch.snapshots, out.device)
    places = batch.positions, batch.slots, state.first_row, state.pool.shape[1]
    mixed = out.new_empty(T, len(layer.conv) // D, D, dtype=torch.float16)
    pairs, sums = mixed.new_empty(T, num_heads, 2, SEGMENT.value), layer.ba.new_empty(T, num_heads)
    launch(
        _deltanet_conv_kernel, (mixed.shape[1], len(segments)), _CONV_TILE,
        layer, mixed, segments, *places, RUN=_CONV_TILE.rows,
    )  # fmt: skip
    grid = num_heads, len(segments)
    launch(_deltanet_solve_kernel, grid, _SOLVE_TILE, layer, mixed, pairs, sums, segments)
    tile = launch.tile(deltanet_scan, num_heads, D, launch.card)
    launch(
        _deltanet_scan_kernel, (D // tile.rows, num_heads, len(batch.prefills)), tile,
        layer, (mixed, pairs, sums, out), sequences, spans, *places, TILE_D=tile.rows,
    )  # fmt: skip
    grid = T, cdiv(num_heads, _NORM_TILE.rows)
    launch(_deltanet_norm_kernel, grid, _NORM_TILE, layer, out, TILE_M=_NORM_TILE.rows)
