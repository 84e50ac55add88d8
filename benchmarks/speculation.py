"""Times speculation against plain decode, in one engine.

python -m benchmarks.speculation random tests/data/configs/Qwen3-30B-A3B
python -m benchmarks.speculation edits ibm-granite/granite-3.1-1b-a400m-instruct --device cpu
"""

import argparse
import ast
import importlib
import inspect
import random
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from support.harness import within
from warpdecode.cli.hub import find_model
from warpdecode.engine.engine import Engine
from warpdecode.engine.startup.build import start_engine
from warpdecode.options import EngineOptions, ServerOptions
from warpdecode.protocol import Request, Sampling
from warpdecode.server.api import chat
from warpdecode.server.prompt.served_model import load_served_model

# A module of Python's standard library, the function where the excerpt starts, and the change.
EDITS = [
    ("colorsys", "rgb_to_hsv", "Rename the variable rangec to spread."),
    ("heapq", "_siftdown", "Rename the variable newitem to item."),
    ("posixpath", "split", "Rename the variable tail to last."),
    ("fnmatch", "filter", "Rename the variable result to matches."),
    ("genericpath", "commonprefix", "Rename the parameter m to paths."),
    ("string", "capwords", "Add type hints to the signature of capwords."),
    ("shlex", "quote", "Raise a TypeError in quote if s is not a string."),
    ("textwrap", "indent", "Give the parameter prefix a default of four spaces."),
    ("calendar", "monthrange", "Raise ValueError instead of IllegalMonthError."),
    ("glob", "escape", "Remove the comments that start with #."),
]


@dataclass(slots=True)
class Run:
    outputs: list[list[int]]
    seconds: float
    num_steps: int  # Of each sequence, added up.
    num_drafted: int
    num_accepted: int

    @property
    def num_tokens(self) -> int:
        """After each reply's first, which the prefill samples."""
        return sum(len(output) - 1 for output in self.outputs)

    def __add__(self, other: "Run") -> "Run":
        return Run(*(getattr(self, name) + getattr(other, name) for name in self.__slots__))

    def against(self, plain: "Run") -> str:
        speed_up = (self.num_tokens / self.seconds) / (plain.num_tokens / plain.seconds)
        return (
            f"{speed_up:5.2f}x, {self.num_tokens / max(self.num_steps, 1):5.1f} tokens a step, "
            f"{self.num_accepted:4} of {self.num_drafted:4} drafts accepted, "
            f"{'same' if self.outputs == plain.outputs else 'other'} output"
        )


def generate(engine: Engine, requests: list[Request]) -> Run:
    outputs: dict[str, list[int]] = {request.id: [] for request in requests}
    steps, before, start = Counter[str](), engine.scheduler.stats, time.perf_counter()
    for request in requests:
        engine.add(request)
    while engine.has_work:
        for delta in engine.step():
            if delta.error:
                raise SystemExit(delta.error)
            outputs[delta.id] += delta.token_ids
            steps[delta.id] += 1
    seconds, after = time.perf_counter() - start, engine.scheduler.stats
    return Run(
        list(outputs.values()),
        seconds,
        steps.total() - len(requests),
        after.num_draft_tokens - before.num_draft_tokens,
        after.num_accepted_tokens - before.num_accepted_tokens,
    )


def decode(engine: Engine, requests: list[Request], speculates: bool = True) -> Run:
    """The time is that of the replies, less that of their first tokens. Both hit the cache."""
    speculator, firsts = engine.speculator, [replace(r, max_tokens=1) for r in requests]
    engine.speculator = speculator if speculates else None
    prefill_s = min(generate(engine, firsts).seconds for _ in range(2))
    run = generate(engine, requests)
    engine.speculator = speculator
    return replace(run, seconds=run.seconds - prefill_s)


def predicting(requests: list[Request], predictions: list[list[int]]) -> list[Request]:
    return [replace(r, prediction=p) for r, p in zip(requests, predictions, strict=True)]


def own_outputs(engine: Engine, requests: list[Request], outputs: list[list[int]]) -> Run:
    """Predict the last output until the model repeats it, since wide steps round differently."""
    for _ in range(4):
        run = decode(engine, predicting(requests, outputs))
        if run.outputs == outputs:
            break
        outputs = run.outputs
    return run


def repeated_fraction(output: list[int]) -> float:
    """Of the runs of three tokens, those that came earlier too. A loop takes it towards 1."""
    runs = list(zip(output, output[1:], output[2:], strict=False))
    return 1 - len(set(runs)) / len(runs)


def time_random_weights(engine: Engine, batch: int, num_tokens: int, temperature: float) -> None:
    rng, vocabulary = random.Random(batch), range(engine.info.vocab_size)
    context = min(1024, engine.info.max_model_len - num_tokens)
    requests = [
        Request(
            str(i), rng.choices(vocabulary, k=context), num_tokens, Sampling(temperature, seed=i)
        )
        for i in range(batch)
    ]
    plain = decode(engine, requests, speculates=False)
    right = own_outputs(engine, requests, plain.outputs)
    repeated = max(map(repeated_fraction, right.outputs))
    step_ms = 1e3 * plain.seconds / (num_tokens - 1)
    print(f"batch {batch}: {step_ms:.2f} ms a plain step, {repeated:.1%} of the output is repeats")
    if repeated > 0.05:
        raise SystemExit("The output loops, so lookup would flatter it. Raise --temperature.")
    print(f"  {'right prediction':<20} {right.against(plain)}")
    predictions = {
        "1 in 100 differs": [
            [rng.choice(vocabulary) if i % 100 == 50 else token for i, token in enumerate(output)]
            for output in right.outputs
        ],
        "useless prediction": [rng.choices(vocabulary, k=num_tokens) for _ in requests],
        "nothing to look up": [[] for _ in requests],
    }
    for name, prediction in predictions.items():
        print(f"  {name:<20} {decode(engine, predicting(requests, prediction)).against(plain)}")


def excerpt(module: str, function: str, max_lines: int) -> str:
    """The function, and the statements after it for as long as they fit."""
    source = inspect.getsource(importlib.import_module(module))
    body = ast.parse(source).body
    first = next(node for node in body if getattr(node, "name", None) == function)
    ends = (node.end_lineno for node in body if node.end_lineno < first.lineno + max_lines)
    return "\n".join(source.splitlines()[first.lineno - 1 : max(first.end_lineno, *ends)]) + "\n"


def time_edits(engine: Engine, folder: Path, max_lines: int) -> None:
    model, runs = within(load_served_model(ServerOptions(folder, "")), engine.info), []
    for module, function, change in EDITS:
        source = excerpt(module, function, max_lines)
        code = f"```python\n{source}```"
        task = f"{code}\n\n{change} Reply with the whole updated code and nothing else."
        body = {
            "messages": [{"role": "user", "content": task}],
            "prediction": {"type": "content", "content": code},
            "temperature": 0,
        }
        [request] = chat.accept(body, model)[0].requests
        request = replace(request, max_tokens=len(request.prediction) + 40)
        bare = [replace(request, prediction=[])]
        runs.append((decode(engine, bare, False), decode(engine, [request]), decode(engine, bare)))
        is_copy = source in model.tokenizer.decode(runs[-1][0].outputs[0])
        report(f"{module}.{function}{' (left unchanged)' * is_copy}", *runs[-1])
    report("all ten", *(sum(column[1:], column[0]) for column in zip(*runs, strict=True)))


def report(name: str, plain: Run, predicted: Run, looked_up: Run) -> None:
    print(f"{name}: {plain.num_tokens} tokens, {plain.num_tokens / plain.seconds:.1f} a second")
    print(f"  prediction   {predicted.against(plain)}")
    print(f"  lookup alone {looked_up.against(plain)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["random", "edits"])
    parser.add_argument("model", help="a folder or a Hugging Face name")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--quantization", choices=["fp8", "mxfp8", "nvfp4", "mxfp4"])
    parser.add_argument("--lines", type=int, default=60, help="of an excerpt, or else one function")
    parser.add_argument("--tokens", type=int, default=800, help="in a lone random reply")
    # Random logits are full of near-ties, which rounding decides, while a trained model that
    # copies code is sure of each token. Seeded noise this strong makes the choice as sure.
    parser.add_argument("--temperature", type=float, default=1e5, help="for random weights")
    args = parser.parse_args()
    folder, fetch = find_model(args.model, None)
    load_format = "dummy" if args.mode == "random" else "auto"
    options = EngineOptions(
        folder, device=args.device, load_format=load_format, quantization=args.quantization
    )
    engine = start_engine(options, fetch)
    print(f"{engine.info.device}, torch {torch.__version__}, {engine.info.kernel_path}")
    if args.mode == "edits":
        time_edits(engine, folder, args.lines)
    else:
        time_random_weights(engine, 1, args.tokens, args.temperature)
        time_random_weights(engine, 32, args.tokens // 8, args.temperature)


if __name__ == "__main__":
    main()
