"""A real checkpoint's perplexity on a text: in BF16, each load-time format and with an FP8 cache.

python -m benchmarks.perplexity ibm-granite/granite-3.1-1b-a400m-instruct TEXT_FILE

`fp8-activations` writes an FP8 checkpoint that declares them, and `fp8-weights` scores that one
with `--prefill-activations bf16`. On a CPU, the kernels' twins quantise the activations.
"""

import argparse
import gc
import math
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from tokenizers import Tokenizer

from support.fp8 import quantizing, write_fp8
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
    "fp8-weights": {"prefill_activations": "bf16"},
    "fp8-activations": {"prefill_activations": "auto"},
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


def score(folder: Path, variant: dict[str, str], tokens: list[int]) -> float:
    engine = start_engine(EngineOptions(folder, max_num_seqs=1, max_total_tokens=WINDOW, **variant))
    if variant.get("prefill_activations") == "auto" and engine.runner.device.type == "cpu":
        engine.runner.model = quantizing(engine.runner.model)
    if bool(engine.runner.model.quantized) != (variant.get("prefill_activations") == "auto"):
        sys.exit("Start-up kept BF16 activations on this GPU. `warpdecode check` says why.")
    return perplexity(engine, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    args = parser.parse_args()
    folder, fetch = find_model(args.model, None)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(args.text.read_text()).ids
    if fetch:
        fetch()
    with tempfile.TemporaryDirectory() as scratch:
        declared = cache(partial(write_fp8, folder, Path(scratch)))
        for name in args.variants:
            own = declared() if "prefill_activations" in VARIANTS[name] else folder
            print(f"{name}: {score(own, VARIANTS[name], tokens):.3f} on {len(tokens)} tokens")
            gc.collect()


if __name__ == "__main__":
    main()
