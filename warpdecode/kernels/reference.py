"""What each op does, in plain PyTorch: the CPU path, and the oracle for the Triton kernels."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from warpdecode.kernels.deltanet.reference import deltanet
from warpdecode.kernels.ops import Batch, Cache, Experts, Join, Norm, Rope, Router, Routing
from warpdecode.kernels.qwen4 import reference as qwen4
from warpdecode.kernels.sampling.reference import sample
from warpdecode.weights.formats import E4M3, Weight
from warpdecode.weights.quantize import rounded_inputs

_QUERIES = 256  # Attended at a time, which bounds the memory for their scores.


def _entries_at(cache: Cache, locations: Tensor) -> Tensor:
    """On a CPU, a long context is gathered much faster along the first axis than the second."""
    num_heads, size, head_dim = cache.entries.shape
    rows = torch.arange(num_heads, device=locations.device)[:, None] * size + locations
    return cache.entries.flatten(0, 1).index_select(0, rows.flatten()).view(num_heads, -1, head_dim)


def rotated_heads(qkv: Tensor, rope: Rope, cache: Cache, batch: Batch) -> tuple[Tensor, ...]:
    """Return q, k and v in FP32, as attention takes them."""
    num_kv, heads = len(cache.entries) // 2, qkv.float().unflatten(1, (-1, cache.entries.shape[2]))
    q, k, v = heads.split([heads.shape[1] - 2 * num_kv, num_kv, num_kv], dim=1)
    if rope.gated:
        q = q[:, ::2]
    if rope.norms:
        q, k = rope.norms[0](q), rope.norms[1](k)
    return rope.turn(q, batch.positions), rope.turn(k, batch.positions), v


@dataclass(frozen=True, slots=True)
class ReferenceKernels:
    """Multiplies in `dtype`. As an oracle that is FP32, and weights are dequantised on each use."""

    dtype: torch.dtype = torch.float32
    name: str = "PyTorch reference"

    def _project(self, hidden: Tensor, weight: Weight) -> Tensor:
        hidden = rounded_inputs(hidden, weight) if weight.quantizes else hidden
        hidden, matrix = hidden.to(self.dtype), weight.dequantize(self.dtype)
        if hidden.shape[0] == 1 and hidden.is_cpu and self.dtype == torch.float32:
            # BLAS may keep a lone row on one core, while a batch spreads over them all.
            count = math.gcd(matrix.shape[0], 64)
            parts = matrix.view(count, -1, matrix.shape[1]).mT
            return torch.bmm(hidden.expand(count, 1, -1), parts).view(1, -1)
        return F.linear(hidden, matrix)

    def norm_project(
        self,
        x: Tensor,
        norm: Norm | None,
        weight: Weight,
        dtype: torch.dtype,
        scale: float = 1.0,
        upcoming: Weight | None = None,
        normed: Tensor | None = None,
    ) -> Tensor:
        """Return `scale * norm(x) @ weight.T` as `dtype`. `upcoming` is a hint for the L2 cache.

        `normed` gets norm(x), which a further call can take as its x, with no norm.
        """
        hidden = norm(x) if norm else x
        if normed is not None:
            normed.copy_(hidden)
        return self._project(hidden, weight).to(dtype).mul_(scale)

    def project_add(
        self, x: Tensor, hidden: Tensor, weight: Weight, scale: float, upcoming: Weight | None
    ) -> None:
        """Add `scale * hidden @ weight.T` to x."""
        x.add_(self._project(hidden, weight), alpha=scale)

    def store(self, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch) -> Tensor:
        """Only cache k and v, and return q. Each KV head must still have a query or more."""
        q, k, v = rotated_heads(qkv, rope, cache, batch)
        entries = torch.cat([k / cache.scales.key, v / cache.scales.value], dim=1)
        if cache.entries.dtype == E4M3:
            entries = entries.clamp(-448, 448)
        locations = batch.locations(batch.slots, batch.positions)
        cache.entries[:, locations] = entries.transpose(0, 1).to(cache.entries.dtype)
        return q.to(qkv.dtype)

    def attend(self, qkv: Tensor, rope: Rope, cache: Cache, batch: Batch, scale: float) -> Tensor:
        """Cache k and v, and return causal attention within each sequence, as [T, heads * D]."""
        q = self.store(qkv, rope, cache, batch)
        batch = batch.seen or batch
        outputs = []
        for slot, rows in batch.sequences():
            queries, positions = q[rows].to(self.dtype), batch.positions[rows]
            context = torch.arange(int(positions[-1]) + 1, device=q.device)
            entries = _entries_at(cache, batch.locations(slot, context))
            keys, values = entries.to(self.dtype)[None].chunk(2, dim=1)
            for part, at in zip(queries.split(_QUERIES), positions.split(_QUERIES), strict=True):
                heads, visible = part.transpose(0, 1)[None], context <= at[:, None]
                out = F.scaled_dot_product_attention(
                    heads, keys, values, visible, scale=scale * cache.scales.key, enable_gqa=True
                )
                outputs.append(out[0].transpose(0, 1).flatten(1))
        out = torch.cat(outputs).mul_(cache.scales.value)
        if rope.gated:
            gates = qkv.unflatten(1, (-1, q.shape[2]))[:, 1 : 2 * q.shape[1] : 2]
            out *= gates.flatten(1).float().sigmoid()
        return out

    def join(self, embedding: Tensor, ids: Tensor, x: Tensor, norm: Norm, join: Join) -> Tensor:
        """Return [T, H] fp32 from `embedding[max(id, 0)]` and `norm(x)`. No later op overlaps."""
        tokens = join.embedding_norm(embedding.index_select(0, ids.clamp(min=0)))
        hidden = join.hidden_norm(norm(x))
        return self._project(torch.cat([tokens, hidden], dim=1), join.fc).float()

    def route(
        self, x: Tensor, norm: Norm | None, router: Router, batch: Batch, upcoming: Weight | None
    ) -> Routing:
        """Norm x and choose each row's experts.

        Given their gate_up as `upcoming`, it may leave a lone decode row's choice to `experts_add`.
        """
        hidden = norm(x) if norm else x.to(torch.float32, copy=True)
        source = torch.arange(len(x), device=x.device).minimum(batch.num_live - 1)
        logits = F.linear(hidden[source], router.weight.dequantize(torch.float32))
        logits, shared = logits.tensor_split([logits.shape[1] - router.has_shared], dim=1)
        ids = logits.topk(router.top_k).indices
        gates = logits.softmax(-1).gather(1, ids)
        if router.renormalize:
            gates /= gates.sum(-1, keepdim=True)
        if router.has_shared:
            ids = F.pad(ids, (0, 1), value=logits.shape[1])
            gates = torch.cat([gates, shared.sigmoid()], dim=1)
        return Routing(hidden.to(self.dtype), ids.int(), gates, router.has_shared)

    def experts_add(
        self, x: Tensor, routing: Routing, experts: Experts, batch: Batch, scale: float
    ) -> None:
        """Add `scale` times each row's gated sum of its experts to x. Padding may get none."""
        _, H, I = experts.sizes
        for own, stack in routing.by_format(experts):
            for expert in own.ids.unique().tolist():
                rows, ranks = (own.ids == expert).nonzero().T
                gate_up = stack.gate_up.rows(expert * 2 * I, 2 * I)
                gate, up = self._project(own.hidden[rows], gate_up).chunk(2, dim=1)
                outputs = self._project(F.silu(gate) * up, stack.down.rows(expert * H, H))
                x.index_add_(0, rows, outputs * own.gates[rows, ranks, None], alpha=scale)

    def mix(self, x: Tensor, mix: qwen4.Mix, added: Tensor | None, out: Tensor) -> Tensor:
        """Return a Qwen4 block's input, [T, H], and give `out` that block's gates.

        `added` is the last block's result, [T, H] fp32. The streams take it first, as they go from
        x to another `out`, and it is left zero. Without it, `out` is x.
        """
        (streams, gates), rank = qwen4.split_row(out), mix.up.shape[1]
        if added is not None:
            torch.addcmul(*qwen4.split_row(x), added[:, None], out=streams)
            added.zero_()
        normed = Norm(mix.gain.view_as(streams[0]), mix.eps, mix.offset)(streams)
        low = self._project(normed.flatten(1), mix.down).float() / 4
        if low.shape[1] > rank:
            gates.copy_(2 * low[:, rank : rank + 4, None].sigmoid())
        weights = self._project(F.silu(low[:, :rank]), mix.up).sigmoid()
        return (weights.view_as(normed) * normed).mean(1).to(self.dtype)

    index, choose = staticmethod(qwen4.index), staticmethod(qwen4.choose)
    look_up, recall = staticmethod(qwen4.look_up), staticmethod(qwen4.recall)
    deltanet, sample = staticmethod(deltanet), staticmethod(sample)
