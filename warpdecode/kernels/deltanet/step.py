"""DeltaNet for decode, in one launch: the convolution, the state's update and the gated norm."""

import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.deltanet import formulas
from warpdecode.kernels.deltanet.layer import Layer, channel_of, inputs_of, matrix_runs, past_rows
from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.ops import Batch, State
from warpdecode.kernels.runtime.card import Card
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket


@triton.jit
def _count_rows(slots, accepted, t, end):
    """How many rows a sequence takes if it starts at row t, and otherwise none."""
    slot, count = tl.load(slots + t), 0
    goes_on = (t < end) & (tl.load(slots + t - 1, t > 0, -1) != slot)
    while goes_on:
        goes_on = tl.load(slots + t + count, t + count < end, -1) == slot
        if accepted is not None:
            goes_on &= tl.load(accepted + t + count, goes_on, 0) != 0
        count += goes_on.to(tl.int32)
    return count


@triton.jit
def _by_run(vector, S):
    return vector.reshape(S.shape[1], S.shape[0]).T[:, :, None]


@triton.jit
def _load_token(layer, head, t):
    part, d = tl.arange(0, 4)[:, None], tl.arange(0, layer.D)[None, :]
    qkvz = tl.load(inputs_of(layer, t) + channel_of(layer, head, part) + d)
    return qkvz, formulas.load_ba(layer, head, t, True)


@triton.jit
def _mix(layer, qkvz, past, taps, gain):
    """Return q, k, v and the gate as the rows of a small tile, and the next token's past."""
    part, now = tl.arange(0, 4)[:, None], qkvz.to(tl.float32)
    mixed, past = formulas.convolve(past, now, taps)
    mixed = tl.where(part < 3, mixed, now)
    mixed = (tl.where(part < 3, mixed, 1.0) if layer.SIGMOID_GATE else mixed) * tl.sigmoid(mixed)
    return mixed * tl.where(part < 2, formulas.inverse_length(mixed, 1), gain), past


@triton.jit
def _advance(layer, S, mixed, beta, g):
    """Return the new S, and the head's output."""
    qv, k_gate = mixed.T.reshape(layer.D, 2, 2).split()
    q, v = qv.split()
    k, gate = k_gate.split()
    S, k = S * tl.exp(g), _by_run(k, S)
    S += k * (beta * (v - tl.sum(tl.sum(S * k, 0), 0)))[None, None, :]
    read = tl.sum(tl.sum(S * _by_run(q, S), 0), 0, keep_dims=True) * layer.D**-0.5
    return S, formulas.normed(layer, read) * gate[None, :]


@triton.jit(
    do_not_specialize=["positions", "slots", "num_live", "accepted", "first_row", "num_pages"]
)
def _deltanet_step_kernel(
    layer, out, positions, slots, num_live, accepted, first_row, num_pages,
    DRAFTS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (head, t) owns that head's state for the sequence that starts at row t.

    An earlier step wrote the state, so it loads while the projection before this still runs.
    With `accepted` it only updates the state, from inputs that are complete before any layer's
    update starts. No two layers share a state, so their updates need not wait, and run together.
    """
    release(PDL)
    D: tl.constexpr = layer.D
    IS_UPDATE: tl.constexpr = accepted is not None
    WRITES: tl.constexpr = IS_UPDATE or not DRAFTS
    head, t, end = tl.program_id(0), tl.program_id(1), tl.load(num_live)
    part, d = tl.arange(0, 4)[:, None], tl.arange(0, D)[None, :]
    end, qkv = tl.minimum(end, tl.num_programs(1)), tl.minimum(part, 2)
    count = _count_rows(slots, accepted, t, end) if DRAFTS else (t < end).to(tl.int32)
    if count > 0:
        state, has_past = (tl.load(slots + t), first_row, num_pages), tl.load(positions + t) > 0
        matrix = matrix_runs(layer, state, head) + d[None, :, :]
        S = tl.load(matrix, has_past, 0.0, eviction_policy="evict_first")
        places = [past_rows(layer, state, head, age, qkv) + d for age in (0, 1, 2)]
        past = [tl.load(at, has_past, 0.0) for at in places]
        conv = layer.conv + 4 * (channel_of(layer, head, qkv) + d)
        taps = [tl.load(conv + tap).to(tl.float32) for tap in (0, 1, 2, 3)]
        decay = formulas.load_decay(layer, head)
        gain = tl.load(layer.gain + d + 0 * part, part == 3, 1.0).to(tl.float32)
        wait(0 if IS_UPDATE else PDL)
        token = _load_token(layer, head, t)
        for i in range(count if DRAFTS else 1):
            qkvz, ba = token
            if DRAFTS:  # The next token loads while this one computes.
                token = _load_token(layer, head, t + tl.minimum(i + 1, count - 1))
            beta, g = formulas.gates(ba, decay)
            mixed, past = _mix(layer, qkvz, past, taps, gain)
            if WRITES:  # Not last, when it would have held registers that S needs.
                for age in tl.static_range(3):
                    tl.store(places[age], past[age], part < 3)
            S, result = _advance(layer, S, mixed, beta, g)
            if not IS_UPDATE:
                tl.store(out + ((t + i) * layer.HEADS + head) * D + d, narrow(result, out))
        if WRITES:
            tl.store(matrix, S)
    elif not IS_UPDATE:
        wait(PDL)
        tl.store(out + (t * layer.HEADS + head) * D + d, 0.0, t >= end)
    if IS_UPDATE and head + t == 0:  # So that this launch's end implies that of all before it.
        wait(PDL)


def deltanet_step(
    num_tokens: int, num_heads: int, head_dim: int, has_drafts: bool, card: Card
) -> Tile:
    """A thread holds 64 values of S. With two programs on an SM, one loads while one computes."""
    warps = bucket(head_dim**2 // 2048, 1, 16)
    registers = 128 if card.is_hopper and not has_drafts else None  # The others would spill.
    return Tile(warps=warps, registers=registers, early=num_tokens > 1)


def decode(launch: Launcher, layer: Layer, state: State, batch: Batch, out: Tensor) -> None:
    T, num_heads, D = out.shape
    tile = launch.tile(deltanet_step, bucket(T, 1, 8), num_heads, D, batch.has_drafts, launch.card)
    launch(
        _deltanet_step_kernel, (num_heads, T), tile,
        layer, out, batch.positions, batch.slots, batch.num_live, batch.accepted,
        state.first_row, state.pool.shape[1], DRAFTS=batch.has_drafts,
    )  # fmt: skip
