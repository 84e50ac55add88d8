"""Drives an engine in this process."""

import random
import uuid
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import torch

from warpdecode.engine.runner import graphs
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling

GREEDY = Sampling(temperature=0)


def cpu_engine(folder, **options):
    return start_engine(EngineOptions(folder, **{"device": "cpu", "max_num_seqs": 8} | options))


def random_tokens(length, seed=0, vocab_size=256):
    return random.Random(f"{length} {seed}").choices(range(vocab_size), k=length)


def drain(engine):
    """Step until idle, and return each request's deltas."""
    deltas = defaultdict(list)
    for _ in range(100_000):
        if not engine.has_work:
            return deltas
        for delta in engine.step():
            deltas[delta.id].append(delta)
    raise AssertionError("the engine never went idle")


def run(engine, *requests):
    for request in requests:
        engine.add(request)
    deltas = drain(engine)
    return [deltas[request.id] for request in requests]


def has_drafts(plan):
    return any(chunk.drafts for chunk in plan.chunks)


def tokens_of(deltas):
    return [token for delta in deltas for token in delta.token_ids]


def forced_logits(engine, rows, prompt_length, cache_salt=None):
    """Feed fixed tokens: a prompt each, then one decode step for every other token of `rows`.

    Returns [len(rows), positions, V]: the logits from the prompt's last token onwards. Only the
    choice of token is replaced, so the scheduler, the cache and any graphs are the real ones.
    With no salt, the run is cold.
    """
    sampler, device = engine.runner.sampler, engine.runner.device
    num_steps = len(rows[0]) - prompt_length + 1
    recorded = torch.full((len(rows), num_steps, engine.info.vocab_size), torch.nan, device=device)

    def sample(kernels, logits, chunks, samples):
        forced = torch.full_like(logits, -torch.inf)
        places = [(int(chunk.seq.request.id), i) for chunk in chunks for i in chunk.samples]
        for row, (index, step) in enumerate(places):
            recorded[index, step] = logits[row]
            forced[row, [*rows[index], 0][prompt_length + step]] = 0
        return kernels.sample(forced, samples, sampler.state)

    sampler.sample = sample
    request = Request("", [], num_steps, GREEDY, cache_salt=cache_salt or uuid.uuid4().hex)
    try:
        run(
            engine,
            *(replace(request, id=str(i), prompt=r[:prompt_length]) for i, r in enumerate(rows)),
        )
    finally:
        del sampler.sample
    return recorded


def median_error(logits, expected):
    """The median, over tokens, of the relative error of a token's logits."""
    pairs = zip(logits, expected, strict=True)
    return float(torch.cat([(a - b).norm(dim=-1) / b.norm(dim=-1) for a, b in pairs]).median())


def replay_on_cpu(engine):
    """Stand in for CUDA graphs, so that padding and the fixed input buffer are exercised."""

    def graph(size, run):
        x = torch.empty(size, engine.runner.model.width)

        def replay():
            if (result := run()) is not None:  # An update of the states returns nothing.
                x.copy_(result)

        return mock.Mock(replay=mock.Mock(side_effect=replay)), x

    def capture(work):
        return {key: graph(key[0], run) for key, run in work.items()}

    with mock.patch.object(graphs, "capture", capture):
        engine.runner.capture(engine.scheduler.max_step_tokens)
    return engine
