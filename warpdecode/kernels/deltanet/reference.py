"""Gated DeltaNet in plain PyTorch, and in FP32."""

from itertools import pairwise, starmap

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.kernels.ops import CONV_WIDTH, Batch, DeltaRule, State

_SEGMENT = 64  # Rows that are solved for at once.


def deltanet(qkvz: Tensor, ba: Tensor, rule: DeltaRule, state: State, batch: Batch) -> Tensor:
    """Advance each sequence's state, and return its normed, gated output: [T, value heads * D].

    qkvz holds every head's q, then k, v and the gate z. ba is [T, 2 * value heads] fp32: the
    logits of how strongly each head writes, then of how much it forgets. Padding gets zeros.
    """
    _, num_heads, D = rule.sizes
    inputs, z = qkvz.float().tensor_split([-num_heads * D], dim=1)
    inputs, conv = _by_value_head(inputs, rule), _by_value_head(rule.conv.T.float(), rule)
    b, a = ba.T.chunk(2)
    beta, g = b.sigmoid(), -rule.log_rate.exp()[:, None] * F.softplus(a + rule.rate_bias[:, None])
    out, pool = z.new_zeros(num_heads, len(z), D), state.pool.view(-1, D)
    for slot, every in batch.rows(slice(int(batch.num_live))).sequences():
        rows, position = range(every.start, every.stop), batch.positions[every.start]
        if batch.accepted is not None and not (rows := rows[: int(batch.accepted[every].sum())]):
            continue
        own = state_rows(state, rule, batch, slot)
        held = pool[own] if position else pool.new_zeros(*own.shape, D)
        S, past = held[:, :D], held[:, D:].unflatten(1, (-1, 3))
        snapshots = {row: s for row, s in batch.snapshots if rows.start < row <= rows.stop}
        edges = sorted({*rows[::_SEGMENT], *snapshots, rows.stop})
        for part in starmap(slice, pairwise(edges)):
            window = torch.cat([past, inputs[:, part]], dim=1)
            taps = window.unfold(1, CONV_WIDTH, 1) * conv.movedim(1, -1)[:, None]
            q, k, v = F.silu(taps.sum(-1)).unbind(2)
            out[:, part], S = _advance(
                _unit(q) * D**-0.5, _unit(k), v, beta[:, part], g[:, part], S
            )
            past = window[:, 1 - CONV_WIDTH :]
            held = torch.cat([S, past.flatten(1, 2)], dim=1)
            if part.stop in snapshots:
                pool[state_rows(state, rule, batch, snapshots[part.stop])] = held
        if not batch.has_drafts or batch.accepted is not None:
            pool[own] = held
    out = F.rms_norm(out, (D,), rule.norm.gain.float(), rule.norm.eps)
    return out.transpose(0, 1).flatten(1) * (z.sigmoid() if rule.sigmoid_gate else F.silu(z))


def state_rows(state: State, rule: DeltaRule, batch: Batch, index: int) -> Tensor:
    """Return where each head's rows of a state lie among all the pool's, as [value heads, rows]."""
    assert batch.state_table is not None
    num_planes, num_pages, piece_rows, _ = state.pool.shape
    _, num_heads, D = rule.sizes
    rows = torch.arange(num_heads * (D + 3 * (CONV_WIDTH - 1)), device=state.pool.device)
    parts = [part.view(num_heads, -1) for part in rows.tensor_split([num_heads * D])]
    rows = state.first_row + torch.cat(parts, dim=1)
    pieces = rows // piece_rows
    pages = pieces % num_planes * num_pages + batch.state_table[index, pieces // num_planes]
    return pages * piece_rows + rows % piece_rows


def _by_value_head(qkv: Tensor, rule: DeltaRule) -> Tensor:
    """[n, channels] to [value heads, n, 3, D]. Adjacent value heads share a q and a k."""
    num_keys, num_heads, D = rule.sizes
    q, k, v = qkv.unflatten(1, (-1, D)).split([num_keys, num_keys, num_heads], dim=1)
    q, k = (part.repeat_interleave(num_heads // num_keys, dim=1) for part in (q, k))
    return torch.stack([q, k, v], dim=2).transpose(0, 1)


def _unit(vectors: Tensor) -> Tensor:
    return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + 1e-6)


def _advance(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor, S: Tensor
) -> tuple[Tensor, Tensor]:
    """Return several tokens' reads and the new S. Each u depends linearly on those before it."""
    G, beta = g.cumsum(1)[:, :, None], beta[:, :, None]
    fade = (G - G.mT).clamp(max=0).exp().tril()  # From token j to token i.
    target = beta * (v - G.exp() * k @ S)
    u = torch.linalg.solve_triangular(
        beta * fade * (k @ k.mT), target, upper=False, unitriangular=True
    )
    out = G.exp() * q @ S + fade * (q @ k.mT) @ u
    return out, G[:, -1:].exp() * S + (fade[:, -1:].mT * k).mT @ u
