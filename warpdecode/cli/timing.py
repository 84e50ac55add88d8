"""A few random layers of a model, on which kernels are timed in their real order."""

import statistics
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from warpdecode.engine.plan import PAGE_SIZE, pages_for
from warpdecode.kernels.ops import Batch, Kernels
from warpdecode.model import load
from warpdecode.model.config import ModelConfig
from warpdecode.model.parallel import Rank
from warpdecode.model.rotary import rotary_table
from warpdecode.model.transformer import Transformer
from warpdecode.weights.formats import Format


class _LoneRank(Rank):
    """The first of several ranks, without the others."""

    def finish_sum(self, x: Tensor) -> None:
        pass


class RandomLayers:
    num_layers = 4  # Enough that a layer's weights have left L2 before its next turn.

    def __init__(
        self,
        config: ModelConfig,
        format: Format,
        kernels: Kernels,
        device: torch.device,
        num_ranks: int = 1,
        fp8_cache: bool = False,
    ) -> None:
        config, rank = replace(config, num_layers=self.num_layers), _LoneRank(0, num_ranks)
        if config.deltanet:  # Three to one, as in the whole model.
            config = replace(config, deltanet=replace(config.deltanet, layers=frozenset(range(3))))
        weights = load.dummy_weights(config, torch.bfloat16, device, format, rank)
        rotary = rotary_table(config, 2**16, device)
        self.model = Transformer(config, weights, rotary, kernels, fp8_cache, rank)

    def step(
        self, num_rows: int, context: int, prefill: bool = False
    ) -> Callable[[Kernels], Tensor]:
        """Return a step after `context` tokens: a row for each sequence, or one's prefill."""
        model, device = self.model, self.model.rotary.device
        rows = torch.arange(num_rows, dtype=torch.int32, device=device)
        positions, slots = (context + rows, 0 * rows) if prefill else (context + 0 * rows, rows)
        num_seqs, length = (1, num_rows) if prefill else (num_rows, 1)
        width = pages_for(context + length)
        pages = torch.arange(num_seqs * width, dtype=torch.int32, device=device).view(-1, width)
        batch = Batch(positions, slots, pages, PAGE_SIZE, rows[-1:] + 1, 0 if prefill else num_rows)
        batch = replace(batch, prefills=(range(context, context + num_rows),) * prefill)
        total = pages.numel() + num_seqs * model.num_state_pages(PAGE_SIZE)
        states = torch.arange(pages.numel(), total, dtype=torch.int32, device=device)
        batch = replace(batch, state_table=states.view(num_seqs, len(states) // num_seqs))
        cache = model.new_cache(total * PAGE_SIZE)
        for layer in cache:
            layer.copy_(torch.randn_like(layer, dtype=torch.bfloat16))
        ids = torch.randint(model.config.vocab_size, (num_rows,), device=device)
        return lambda kernels: replace(model, kernels=kernels).forward(ids, batch, cache)


def graph_microseconds(run: Callable[[], object], repeats: int = 1, replays: int = 7) -> float:
    """The median time of a call, in a CUDA graph of `repeats` calls."""
    run()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # Nothing else frees the memory of earlier graphs.
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for _ in range(repeats):
            run()
        graph.capture_end()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [marks[i].elapsed_time(marks[i + 1]) for i in range(replays)]
    return float(statistics.median(times)) * 1e3 / repeats
