"""Samples each row's token in three small launches. `reference.py` describes the data.

The vocabulary is cut into groups. A row's best k tokens all lie in the k groups with the best
maxima, so after one pass over the logits a single program can finish the row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warpdecode.kernels.runtime.launch import Launcher, wait
from warpdecode.kernels.runtime.tiles import Tile, cdiv
from warpdecode.kernels.sampling import reference
from warpdecode.kernels.sampling.reference import SampleRows, SamplerState, Settings

_GROUP = tl.constexpr(64)
_MAX_TOP_K, _FAILED = tl.constexpr(reference.MAX_TOP_K), tl.constexpr(reference.FAILED)
_STEP, _FIRST_MIX, _SECOND_MIX = map(tl.constexpr, reference.SPLITMIX)
_NUM_SETTINGS = tl.constexpr(len(Settings._fields))
_TEMPERATURE, _TOP_K, _TOP_P, _LOG_MIN_P, _REPETITION, _FREQUENCY, _PRESENCE = map(
    tl.constexpr, range(len(Settings._fields))
)
_NO_KEY = tl.constexpr(-(2**63) + 2**32)  # Below the key of every score.
_LAST_TOKEN = tl.constexpr(2**31 - 1)


@triton.jit
def _keys(scores, tokens):
    """Distinct integers that sort by score, and among equal scores put the lowest token first."""
    bits = scores.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | (_LAST_TOKEN - tokens)


@triton.jit
def _score_of(keys):
    bits = (keys >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def _token_of(keys):
    return _LAST_TOKEN - keys.to(tl.int32)


@triton.jit
def _scores(logits, history, own, depths, drafts, row, slot, tokens, V: tl.constexpr):
    """The row's penalised logits at `tokens`. NaN becomes +inf, which wins and fails the row."""
    scores = tl.load(logits + row.to(tl.int64) * V + tokens, tokens < V, -float("inf"))
    repetition = tl.load(own + _REPETITION)
    frequency, presence = tl.load(own + _FREQUENCY), tl.load(own + _PRESENCE)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        seen = tl.load(history + slot.to(tl.int64) * V + tokens, tokens < V, 0)
        earlier = row - tl.load(depths + row)
        while earlier < row:
            earlier += 1
            seen += tl.where(tokens == tl.load(drafts + earlier), 2, 0)
        factor = tl.where(seen > 0, repetition, 1.0)
        scores = tl.where(scores > 0, scores / factor, scores * factor)
        scores -= frequency * (seen >> 1).to(tl.float32) + tl.where(seen > 1, presence, 0.0)
    return tl.where(scores == scores, scores, float("inf"))


@triton.jit
def _gumbel(seed, index, tokens):
    """Always finite. The largest noise comes from the smallest uniforms, where FP32 is finest."""
    bits = seed + ((index.to(tl.int64) << 32) + tokens) * _STEP
    bits = (bits ^ (bits >> 30) & (2**34 - 1)) * _FIRST_MIX
    bits = (bits ^ (bits >> 27) & (2**37 - 1)) * _SECOND_MIX
    uniform = (((bits >> 33).to(tl.int32) & (2**31 - 1)).to(tl.float32) + 0.5) * 2**-31
    series = uniform + 0.5 * uniform * uniform  # For -log(1 - u), where 1 - u would round.
    return -tl.log(tl.where(uniform < 2**-8, series, -tl.log(tl.maximum(1 - uniform, 2**-24))))


@triton.jit
def _largest(keys, count):
    """The `count` largest keys, best first, as [_MAX_TOP_K] with _NO_KEY after them."""
    rank = tl.arange(0, _MAX_TOP_K)
    found = tl.full([_MAX_TOP_K], _NO_KEY, tl.int64)
    best = tl.full([], 2**63 - 1, tl.int64)
    i = 0
    while i < count:
        best = tl.max(tl.where(keys < best, keys, _NO_KEY))
        found = tl.where(rank == i, best, found)
        i += 1
    return found


@triton.jit
def _group_maxima_kernel(
    logits, slots, indices, depths, drafts, settings, seeds, history, maxima,
    V: tl.constexpr, G: tl.constexpr, TILE_G: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program (r, j) writes the best key of each of TILE_G groups to maxima [R, G] int64.

    A row that is not truncated gets its noise here, since any token may win.
    """
    row = tl.program_id(0)
    groups = tl.program_id(1) * TILE_G + tl.arange(0, TILE_G)
    tokens = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    wait(PDL)
    slot = tl.load(slots + row)
    own = settings + slot * _NUM_SETTINGS
    scores = _scores(logits, history, own, depths, drafts, row, slot, tokens, V)
    if tl.load(own + _TOP_K) > _MAX_TOP_K:
        noise = _gumbel(tl.load(seeds + slot), tl.load(indices + row), tokens)
        scores += tl.load(own + _TEMPERATURE) * noise
    tl.store(maxima + row * G + groups, tl.max(_keys(scores, tokens), 1), groups < G)


@triton.jit
def _pick_kernel(
    logits, slots, indices, depths, drafts, settings, seeds, history, maxima, sampled,
    V: tl.constexpr, G: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Program r writes sampled[r], int32."""
    row = tl.program_id(0)
    groups = tl.arange(0, triton.next_power_of_2(G))
    wait(PDL)
    keys = tl.load(maxima + row * G + groups, groups < G, _NO_KEY)
    slot = tl.load(slots + row)
    own = settings + slot * _NUM_SETTINGS
    top_k = tl.load(own + _TOP_K)
    winner = tl.max(keys)
    peak = _score_of(winner)
    is_usable = tl.abs(peak) < float("inf")
    if is_usable & (top_k > 1) & (top_k <= _MAX_TOP_K):
        count = top_k.to(tl.int32)
        heads = _largest(keys, count)
        starts = tl.where(heads == _NO_KEY, G, _token_of(heads) // _GROUP) * _GROUP
        tokens = starts[:, None] + tl.arange(0, _GROUP)[None, :]
        scores = _scores(logits, history, own, depths, drafts, row, slot, tokens, V)
        best = _largest(_keys(scores, tokens), count)
        winner = _nucleus_sample(best, own, tl.load(seeds + slot), tl.load(indices + row))
    tl.store(sampled + row, tl.where(is_usable, _token_of(winner), _FAILED))


@triton.jit
def _nucleus_sample(best, own, seed, index):
    """Apply min-p and top-p to keys that are sorted best first, and return the winner's key."""
    temperature, tokens = tl.load(own + _TEMPERATURE), _token_of(best)
    scores = tl.where(best == _NO_KEY, -float("inf"), _score_of(best))
    scaled = (scores - tl.max(scores)) / temperature
    is_kept = scaled >= tl.load(own + _LOG_MIN_P)
    weights = tl.where(is_kept, tl.exp(scaled), 0.0)
    is_kept &= tl.cumsum(weights) - weights < tl.load(own + _TOP_P) * tl.sum(weights)
    noisy = scores + temperature * _gumbel(seed, index, tokens)
    return tl.max(_keys(tl.where(is_kept, noisy, -float("inf")), tokens))


@triton.jit(do_not_specialize=["num_rows"])
def _accept_kernel(
    sampled, slots, depths, drafts, history, last_tokens, num_accepted, num_rows,
    V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The program of a sequence's first row records its tokens, while they confirm its drafts."""
    row = tl.program_id(0)
    wait(PDL)
    slot = tl.load(slots + row).to(tl.int64)
    token = tl.load(sampled + row)
    is_accepted = tl.load(depths + row) == 0
    tl.store(num_accepted + slot, 0, is_accepted)
    while is_accepted & (token != _FAILED):
        tl.store(num_accepted + slot, row - tl.program_id(0))
        count = history + slot * V + token
        tl.store(count, tl.load(count) + 2)
        tl.store(last_tokens + slot, token)
        row += 1
        is_accepted = tl.load(depths + row, row < num_rows, 0) > 0
        is_accepted &= tl.load(drafts + row, row < num_rows, 0) == token
        token = tl.load(sampled + row, row < num_rows, 0)


def sample(launch: Launcher, logits: Tensor, samples: SampleRows, state: SamplerState) -> Tensor:
    assert logits.is_contiguous() and logits.dtype == torch.float32
    R, V = logits.shape
    G, tile = cdiv(V, _GROUP.value), Tile(rows=16, warps=4)
    maxima, sampled = logits.new_empty(R, G, dtype=torch.int64), samples.slots.new_empty(R)
    shared = (
        *(logits, samples.slots, samples.indices, samples.depths, samples.drafts),
        *(state.settings, state.seeds, state.history, maxima),
    )
    launch(_group_maxima_kernel, (R, cdiv(G, tile.rows)), tile, *shared, V=V, G=G, TILE_G=tile.rows)
    launch(_pick_kernel, (R,), Tile(warps=8), *shared, sampled, V=V, G=G)
    launch(
        _accept_kernel, (R,), Tile(warps=1),
        sampled, samples.slots, samples.depths, samples.drafts, state.history, state.last_tokens,
        state.num_accepted, R, V=V,
    )  # fmt: skip
    return sampled
