"""The soak's seeded requests: a fifth are cancelled, a tenth are malformed, most share a prefix."""

import itertools
import json
import random
import string
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_EXTRAS = [
    {"n": 3, "seed": 1},
    {"top_k": 10**12, "top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "logit_bias": {"7": 3}},
    {"stop": ["a", "e", "\ufffd"], "min_tokens": 1},
    {"temperature": 1e-4, "cache_salt": "another tenant"},
]
_FAULTS = [
    {"temperature": float("nan")},
    {"top_p": 7},
    {"seed": 2**64},
    {"max_tokens": -1},
    {"n": 10**6},
    {"logit_bias": {"99999999": 1}},
    {"prompt": [], "messages": []},
    {"prompt": "x" * 50_000, "messages": [{"role": "user", "content": "x" * 50_000}]},
]
_GARBAGE = [b"[]", b"\xff\xfe\xfd", b'{"prompt": "cut', b"[" * 5000]


@dataclass(frozen=True)
class Call:
    kind: str
    path: str
    body: dict[str, Any]
    raw: bytes | None = None  # Sent in place of the body.
    cancel_after_s: float | None = None
    stream_ends = ("[DONE]", '"message_stop"', '"response.completed"', '"response.incomplete"')


def calls(
    seed: int, count: int | None, duration_s: float | None, with_grammars: bool, as_turns: bool
) -> Iterator[Call]:
    """Turns extend a session's last prompt, so a hybrid model finds a snapshot for them."""
    rng, start = random.Random(seed), time.monotonic()
    histories = [_text(rng, 120) for _ in range(12)]
    for _ in itertools.islice(itertools.count(), count):
        if duration_s and time.monotonic() - start > duration_s:
            return
        if as_turns:
            history = histories.pop(rng.randrange(len(histories)))
            text = history + _text(rng, rng.randint(1, 12))
            histories.append(text if len(text) < 240 else _text(rng, 120))
        else:
            text = rng.choice(histories)[: rng.randint(0, 120)] + _text(rng, rng.randint(1, 40))
        yield _call(rng, text, with_grammars)


def _text(rng: random.Random, length: int) -> str:
    return "".join(rng.choices(string.ascii_letters + "  é\n", k=length))


def _call(rng: random.Random, text: str, with_grammars: bool) -> Call:
    messages = [{"role": "user", "content": text}]
    path, body = rng.choice(
        [("completions", {"prompt": text}), ("chat/completions", {"messages": messages})]
    )
    common = {"stream": rng.random() < 0.5, "max_tokens": rng.randint(1, 20)}
    body, roll = body | common, rng.random()
    if roll < 0.1:
        raw = rng.choice([*_GARBAGE, *(json.dumps(body | fault).encode() for fault in _FAULTS)])
        return Call("malformed", path, body, raw)
    if roll < 0.3:  # From before the body has arrived until well into the reply.
        body |= {"max_tokens": 300, "ignore_eos": True}
        return Call("cancelled", path, body, cancel_after_s=2 * rng.random() ** 2)
    if roll < 0.6:
        return Call("greedy", path, body | {"temperature": 0, "return_token_ids": True})
    if roll < 0.63 and with_grammars:
        return Call("structured", path, body | {"response_format": {"type": "json_object"}})
    if roll < 0.8:
        return Call("sampled", path, body | rng.choice(_EXTRAS))
    if roll < 0.85:
        return Call("scored", "completions", common | {"prompt": text, "echo": True, "logprobs": 2})
    if roll < 0.925:
        return Call("messages", "messages", common | {"model": "any", "messages": messages})
    limit = {"max_output_tokens": common.pop("max_tokens")}
    return Call("responses", "responses", common | limit | {"input": text})
