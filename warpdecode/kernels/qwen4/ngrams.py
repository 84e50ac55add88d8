"""The n-gram table's look-up, its gates and its convolution. An age is a count of three tokens.

x is [T, WIDTH] fp32, and ends in the token's id. A token's notes have that at ID, then its gates.
found [4 ages, T, HEADS, D] is bf16. keys [T, 4, H] and values [4 ages, T, H] are fp32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.gemm.loops import narrow
from warpdecode.kernels.join import load_row, normed
from warpdecode.kernels.ops import CONV_WIDTH, Batch
from warpdecode.kernels.qwen4.index import VARYING, location_of, notes_at, places
from warpdecode.kernels.qwen4.reference import NOTE_SIZE, STREAMS, Ngrams, Notes
from warpdecode.kernels.runtime.launch import Launcher, release, wait
from warpdecode.kernels.runtime.tiles import Tile, bucket


@triton.jit(do_not_specialize=[*VARYING, "first_row", "num_rows", "end_id"])
def _look_up_kernel(
    pages, positions, slots, table_width, capacity, x, found, table, first_row, num_rows,
    multipliers, heads, end_id,
    WIDTH: tl.constexpr, ID: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, age, head) fetches one row. The tokens that it hashes may be rows before t.

    Row t + 3 wants the same at the next age, and so on. The first fetches for all, maybe over PCIe.
    """
    release(PDL)
    t, age, head = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    i, d = tl.arange(0, 4), tl.arange(0, triton.next_power_of_2(D))
    slot, back = tl.load(slots + t), 3 * age + i
    if (age > 0) & (tl.load(slots + t - 3, t >= 3, -1) == slot):
        return
    position = tl.load(positions + t) - back
    is_row = tl.load(slots + t - back, back <= t, -1) == slot
    location = location_of(pages, slot * table_width, position, position >= 0)
    note = notes_at(pages, capacity, location, ID + 0 * i)
    factors = tl.load(multipliers + i, i < 2 + 2 * head // HEADS, 0)
    size, offset = tl.load(heads + head), tl.load(heads + HEADS + head) - first_row
    wait(PDL)
    ids = tl.load(tl.where(is_row, x + (t - back + 1) * WIDTH - 1, note), position >= 0)
    tl.store(note, ids, (back == 0) & (head == 0))
    ids = tl.where(position >= 0, ids.to(tl.int64), end_id)
    ids = tl.where((i == 2) & (tl.sum(tl.where(i == 1, ids, 0)) == end_id), end_id, ids)
    row = (tl.xor_sum(ids * factors, 0) % size + size) % size + offset
    values = tl.load(table + row * D + d, (d < D) & (row >= 0) & (row < num_rows), 0.0)
    T, later, ages = tl.num_programs(0), t + 3 * i[:, None], age + i[:, None]
    is_wanted = tl.load(slots + later, (later < T) & (ages < 4), -1) == slot
    out = found + ((ages * T + later) * HEADS + head) * D
    tl.store(out + d, narrow(values.to(tl.float32), found), is_wanted & (d < D))


@triton.jit(do_not_specialize=VARYING)
def _gate_kernel(
    pages, positions, slots, table_width, capacity, x, keys, key_gain, stream_gain, eps,
    WIDTH: tl.constexpr, ID: tl.constexpr, H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, s) notes how well stream s matches its key."""
    release(PDL)
    t, s = tl.program_id(0).to(tl.int64), tl.program_id(1)
    location = location_of(pages, tl.load(slots + t) * table_width, tl.load(positions + t), True)
    gains = (load_row(key_gain, s, H) + 1) * (load_row(stream_gain, s, H) + 1)
    wait(PDL)
    key, stream = load_row(keys, 4 * t + s, H), load_row(x + t * WIDTH, s, H)
    match = tl.sum(normed(key, eps, H) * normed(stream, eps, H) * gains) * H**-0.5
    root = tl.sqrt(tl.maximum(tl.abs(match), 1e-6)) * tl.where(match < 0, -1.0, match > 0)
    tl.store(notes_at(pages, capacity, location, ID + 1 + s), tl.sigmoid(root))


@triton.jit(do_not_specialize=VARYING)
def _recall_kernel(
    pages, positions, slots, table_width, capacity, x, values, conv, gain, eps,
    WIDTH: tl.constexpr, ID: tl.constexpr, H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (t, s) adds its gated value, and the convolution of all four ages, to stream s."""
    release(PDL)
    t, s = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, row = tl.load(positions + t), tl.load(slots + t) * table_width
    k, total = tl.arange(0, triton.next_power_of_2(H)), 0.0
    wait(PDL)
    for age in tl.static_range(3, -1, -1):
        location = location_of(pages, row, position - 3 * age, position >= 3 * age)
        gate = tl.load(notes_at(pages, capacity, location, ID + 1 + s), position >= 3 * age, 0.0)
        gated = gate * load_row(values, age * tl.num_programs(0) + t, H)
        total += normed(gated, eps, H) * load_row(conv + 3 - age, s, H, 4)
    total *= load_row(gain, s, H) + 1
    stream = load_row(x + t * WIDTH, s, H) + gated + total * tl.sigmoid(total)
    tl.store(x + t * WIDTH + s * H + k, stream, k < H)


def look_up(launch: Launcher, x: Tensor, ngrams: Ngrams, notes: Notes, batch: Batch) -> Tensor:
    table, num_heads = ngrams.table, ngrams.heads[0].numel()
    found = x.new_empty(CONV_WIDTH * len(x), ngrams.value.shape[1], dtype=torch.bfloat16)
    launch(
        _look_up_kernel, (len(x), CONV_WIDTH, num_heads), Tile(warps=1, early=True),
        *places(notes, batch), x, found, table.data, table.own.start, len(table.own),
        ngrams.multipliers, ngrams.heads, ngrams.end_id,
        WIDTH=x.shape[1], ID=notes.size - NOTE_SIZE, HEADS=num_heads, D=table.data.shape[1],
    )  # fmt: skip
    return found


def recall(
    launch: Launcher, x: Tensor, keys: Tensor, values: Tensor, ngrams: Ngrams, notes: Notes,
    batch: Batch,
) -> None:  # fmt: skip
    (key_norm, stream_norm, conv_norm), H = ngrams.norms, values.shape[1]
    grid, tile = (len(x), STREAMS), Tile(warps=bucket(H // 256, 1, 16), early=True)
    sizes = {"WIDTH": x.shape[1], "ID": notes.size - NOTE_SIZE, "H": H}
    where, eps = (*places(notes, batch), x), key_norm.eps
    launch(_gate_kernel, grid, tile, *where, keys, key_norm.gain, stream_norm.gain, eps, **sizes)
    launch(_recall_kernel, grid, tile, *where, values, ngrams.conv, conv_norm.gain, eps, **sizes)
