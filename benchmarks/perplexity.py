"""A real checkpoint's perplexity on a text: in BF16, each load-time format and with an FP8 cache.

python -m benchmarks.perplexity ibm-granite/granite-3.1-1b-a400m-instruct TEXT_FILE
"""

import argparse
import gc
import math
from pathlib import Path

from tokenizers import Tokenizer

from warpdecode.cli.hub import find_model
from warpdecode.engine.engine import Engine
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions
from warpdecode.protocol import Request

WINDOW = 2048  # Tokens are scored in separate windows of this length.
VARIANTS = {
    "bf16": {},
    **{name: {"quantization": name} for name in ("fp8", "mxfp8", "nvfp4", "mxfp4")},
    "fp8-cache": {"kv_cache_dtype": "fp8"},
}


def perplexity(engine: Engine, tokens: list[int]) -> float:
    for start in range(0, len(tokens), WINDOW):
        window = tokens[start : start + WINDOW]
        engine.add(Request(str(start), window, 0, num_logprobs=0, score_prompt=True))
    scores = []
    while engine.has_work:
        for delta in engine.step():
            assert delta.prompt_logprobs is not None, delta.error
            scores += [entry.chosen for entry in delta.prompt_logprobs]
    return math.exp(-sum(scores) / len(scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    folder, fetch = find_model(args.model, None)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(args.text.read_text()).ids
    for name in args.variants:
        options = EngineOptions(folder, max_num_seqs=1, max_total_tokens=WINDOW, **VARIANTS[name])
        engine = start_engine(options, fetch)
        print(f"{name}: {perplexity(engine, tokens):.3f} on {len(tokens)} tokens")
        del engine
        gc.collect()


if __name__ == "__main__":
    main()
