"""Log-probabilities of the raw logits, computed on the device and read later."""

import math

from torch import Tensor

from warpdecode.engine.runner.transfer import download
from warpdecode.protocol import Logprobs

_FLOOR = -9999.0  # JSON has no -inf. OpenAI's API reports this instead.


class PendingLogprobs:
    """For each row of logits, the log-probability of its token and of the likeliest few."""

    def __init__(self, logits: Tensor, tokens: Tensor, num_top: int) -> None:
        logprobs = logits.log_softmax(-1).clamp_(min=_FLOOR)
        top = logprobs.topk(min(num_top, logits.shape[1]))
        self._chosen = download(logprobs.gather(1, tokens[:, None]).flatten())
        self._top_ids, self._top_values = download(top.indices), download(top.values)

    def __len__(self) -> int:
        return len(self._chosen)

    def read(self, row: int, num_top: int) -> Logprobs | None:
        """Return a row once its step has finished, or None if its logits were not finite."""
        chosen = float(self._chosen[row])
        top = zip(self._top_ids[row].tolist(), self._top_values[row].tolist(), strict=True)
        return Logprobs(chosen, list(top)[:num_top]) if math.isfinite(chosen) else None
