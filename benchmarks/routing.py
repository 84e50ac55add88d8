"""Records which experts a real checkpoint chooses on code, and says how uneven that is."""

import sysconfig
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from warpdecode.check.steps import PAGE_SIZE, Step
from warpdecode.kernels.ops import Routing
from warpdecode.kernels.reference import ReferenceKernels
from warpdecode.model.config import load_config
from warpdecode.model.load import Loader
from warpdecode.model.rotary import rotary_table
from warpdecode.model.transformer import Transformer
from warpdecode.weights.checkpoint import Checkpoint

LENGTH = 128  # Tokens in a sequence.


@dataclass(frozen=True)
class _Recorder(ReferenceKernels):
    chosen: list[Tensor] = field(default_factory=list)

    def route(self, *arguments: Any) -> Routing:
        routing = super().route(*arguments)
        self.chosen.append(routing.ids)
        return routing


def excerpts(folder: Path, count: int) -> Tensor:
    """[count, LENGTH] tokens, from places that are spread evenly over Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    source = "".join(file.read_text("utf-8", "replace") for file in files)
    gap = len(source) // count
    texts = [source[index * gap :][: 32 * LENGTH] for index in range(count)]
    encodings = Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(texts)
    return torch.tensor([encoding.ids[:LENGTH] for encoding in encodings])


@torch.inference_mode()
def record(folder: Path, tokens: Tensor, device: torch.device) -> Tensor:
    """Return the experts of [sequences, positions] tokens, as [layers, sequences, positions, K]."""
    config, (count, length) = load_config(folder), tokens.shape
    weights = Loader(config, torch.float32).load_weights(Checkpoint(folder), device)
    recorder = _Recorder()
    model = Transformer(config, weights, rotary_table(config, length, device), recorder)
    batch = Step((), ((0, length),) * count).batch(device)
    cache = model.new_cache((int(batch.page_table.max()) + 1) * PAGE_SIZE)
    model.forward(tokens.flatten().to(device), batch, cache)
    return torch.stack(recorder.chosen).unflatten(1, (count, length)).cpu()


def decode_steps(recorded: Tensor, num_rows: int, num_steps: int) -> Tensor:
    """[steps, layers, rows, K]. A step's rows are late tokens of different sequences."""
    _, num_sequences, length, _ = recorded.shape
    generator, steps = torch.Generator().manual_seed(num_rows), []
    for _ in range(num_steps):
        sequences = torch.randperm(num_sequences, generator=generator)[:num_rows]
        positions = torch.randint(length // 2, length, (num_rows,), generator=generator)
        steps.append(recorded[:, sequences, positions])
    return torch.stack(steps)


def unevenness(ids: Tensor, num_experts: int) -> tuple[float, float]:
    """For [..., rows, K]: the mean number of active experts, and the busiest's fraction of rows."""
    counts = torch.nn.functional.one_hot(ids.long(), num_experts).sum((-3, -2)).float()
    return float((counts > 0).sum(-1).float().mean()), float(counts.amax(-1).mean()) / ids.shape[-2]
