"""Times float32 decode on the CPU, ours and then Transformers', on the same weights.

python -m benchmarks.cpu_decode ibm-granite/granite-3.1-1b-a400m-instruct
"""

import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from warpdecode.cli.hub import find_model
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request, Sampling

PROMPT = list(range(1000, 1064))
SHORT, LONG = 4, 68  # The rate is the slope between replies of these lengths.


def tokens_per_s(generate: Callable[[int], object]) -> float:
    def seconds(num_tokens: int) -> float:
        start = time.perf_counter()
        generate(num_tokens)
        return time.perf_counter() - start

    short, long = (min(seconds(n) for _ in range(3)) for n in (SHORT, LONG))
    return (LONG - SHORT) / (long - short)


def ours(name: str) -> float:
    folder, fetch = find_model(name, None)
    options = EngineOptions(folder, device="cpu", dtype="float32", max_draft_tokens=0)
    engine = start_engine(options, fetch)

    def generate(num_tokens: int) -> None:
        engine.add(Request("0", PROMPT, num_tokens, Sampling(temperature=0)))
        while engine.has_work:
            engine.step()

    return tokens_per_s(generate)


def theirs(name: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.tensor([PROMPT])
    return tokens_per_s(lambda n: model.generate(ids, min_new_tokens=n, max_new_tokens=n))


if __name__ == "__main__":
    rates = ours(sys.argv[1]), theirs(sys.argv[1])
    print(f"{torch.get_num_threads()} threads, tokens a second:", end=" ")
    print(f"warpdecode {rates[0]:.1f}, Transformers {rates[1]:.1f}")
