"""The multi-token prediction (MTP) head, which drafts tokens for the model, its target, to verify.

Its row at position i joins the target's hidden state at i with token i + 1, and guesses token
i + 2. The row's key and value lie at position i of the same pages, in the cache's last layer.
A further draft takes the next position, and the head's own hidden state for the target's.

Hidden states pass as residual streams, [T, H] fp32: the op that reads one applies its final norm.
`next_ids` is [T] int32, and may hold -1 for a row that failed.
"""

import math
from dataclasses import replace
from typing import cast

from torch import Tensor

from warpdecode.kernels.ops import Batch
from warpdecode.model.transformer import Attention, Transformer


class DraftModel:
    def __init__(self, target: Transformer) -> None:
        head = target.weights.draft
        assert head
        mixer = cast(Attention, head.layers[0].mixer)
        self._join, self._target_norm, self._mixer = head.join, target.weights.final_norm, mixer
        self.model = replace(target, weights=head)
        # Queries and gates are most of the projection. `store` needs rows for one to each KV head.
        (first, *others), config = mixer.inputs, target.config
        kv_rows = len(target.rank.shard(config.num_kv_heads, config.head_dim))
        spare = sum(weight.shape[0] for weight in mixer.inputs) - 3 * kv_rows
        start = spare - spare % math.lcm(kv_rows, first.format.block_rows)
        mixer = replace(mixer, inputs=[first.rows(start, first.shape[0] - start), *others])
        trimmed = replace(head, layers=[replace(head.layers[0], mixer=mixer)])
        self.kv_model = replace(target, weights=trimmed)

    def remember(self, x: Tensor, next_ids: Tensor, batch: Batch, cache: Tensor) -> None:
        """Only cache the head's keys and values, for any batch, from the target's stream x."""
        model = self.kv_model
        y = model.join(next_ids, x, self._target_norm, self._join)
        model.store(self._mixer, cache[-1], batch, model.start_layer(0, y))

    def forward(
        self, x: Tensor, next_ids: Tensor, batch: Batch, cache: Tensor, depth: int
    ) -> Tensor:
        """Add the rows to the head's cache, and return its own stream. x stays as it is.

        At depth 0, x is the target's stream. After that it is the result of the depth before.
        """
        model = self.model
        norm = model.weights.final_norm if depth else self._target_norm
        y = model.join(next_ids, x, norm, self._join)
        [attend] = model.mixers(batch, cache[-1:])
        model.finish_layer(0, y, attend(*model.start_layer(0, y)), batch)
        return y

    def logits(self, y: Tensor) -> Tensor:
        """Return [T, V] fp32 for rows of the head's stream."""
        return self.model.logits(y)
