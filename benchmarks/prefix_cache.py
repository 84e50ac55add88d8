"""Times the first token of a cold prompt and of its repeat, in the real engine with random weights.

python -m benchmarks.prefix_cache tests/data/configs/Qwen3-30B-A3B

Then it times what the same prompt does to a running stream and to a short request behind it.
"""

import argparse
import random
import statistics
import time
from itertools import pairwise
from pathlib import Path

from warpdecode.engine.engine import Engine
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling


def new_request(engine: Engine, name: str, length: int, max_tokens: int = 1) -> Request:
    prompt = random.choices(range(engine.info.vocab_size), k=length)
    return Request(name, prompt, max_tokens, Sampling(temperature=0))


def first_token(engine: Engine, request: Request) -> tuple[float, int]:
    """Return the seconds that a request waits, and how many of its tokens were cached."""
    start = time.perf_counter()
    engine.add(request)
    while not (deltas := engine.step()):
        pass
    assert deltas[0].token_ids, deltas[0].error
    return time.perf_counter() - start, deltas[0].num_cached_tokens


def print_repeats(engine: Engine, length: int) -> None:
    colds, repeats = [], []
    for _ in range(5):
        request = new_request(engine, "long", length)
        colds.append(first_token(engine, request)[0])
        seconds, num_cached = first_token(engine, request)
        repeats.append(seconds)
    cold, repeat = statistics.median(colds), statistics.median(repeats)
    print(
        f"{length} tokens, median of 5: cold {cold * 1e3:.1f} ms, repeated {repeat * 1e3:.1f} ms "
        f"with {num_cached} cached, {cold / repeat:.1f} times sooner"
    )


def print_neighbours(engine: Engine, length: int) -> None:
    """The short request arrives once the long one has had two steps."""
    first_token(engine, new_request(engine, "stream", 16, max_tokens=length))
    engine.add(new_request(engine, "long", length))
    times = {"stream": [time.perf_counter()], "long": [], "short": []}
    short_start = None
    while not (times["long"] and times["short"]):
        for delta in engine.step():
            times[delta.id].append(time.perf_counter())
        if short_start is None and len(times["stream"]) > 2:
            short_start = time.perf_counter()
            engine.add(new_request(engine, "short", 128))
    pause = max(b - a for a, b in pairwise(times["stream"]))
    print(
        f"beside a stream: cold {(times['long'][0] - times['stream'][0]) * 1e3:.0f} ms, "
        f"the stream's longest pause {pause * 1e3:.0f} ms, "
        f"a 128-token prompt behind it {(times['short'][0] - short_start) * 1e3:.0f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with config.json")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    overrides = {"max_position_embeddings": args.tokens + 256}  # Random weights do not mind.
    options = EngineOptions(
        args.model, overrides, args.device, load_format="dummy", max_draft_tokens=0
    )
    engine = start_engine(options)
    print(f"{engine.info.device}, {engine.info.kernel_path}")
    print_repeats(engine, args.tokens)
    print_neighbours(engine, args.tokens)


if __name__ == "__main__":
    main()
