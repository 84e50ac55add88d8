"""What is measured, and the target for each row."""

import re
from dataclasses import dataclass
from fnmatch import fnmatch

START_LIMITS_S = {"start-cold": 30, "start-warm": 15}
_PREFILL = {"prefill-1k": 1.5, "prefill-8k": 1.0, "prefill-32k": 1.0, "prefill-512+32k": 1.0}
_FP8_PREFILL = dict(zip(_PREFILL, (2.5, 1.15, 1.05, 1.2), strict=True))

# vLLM's time over ours, in each format. None is a row with no target.
Targets = dict[str, dict[str, float | None]]
TARGETS: Targets = {
    "bf16": {
        "decode-1x1k": 1.84,
        "decode-4x1k": 1.35,
        "decode-8x1k": 1.24,
        "decode-32x1k": 1.09,
        "decode-64x1k": 1.08,
        "decode-1x32k": 1.55,
        **_PREFILL,
    },
    "fp8": {
        "decode-1x1k": 2.5,
        "decode-4x1k": 1.7,
        "decode-8x1k": 1.47,
        "decode-32x1k": 1.2,
        "decode-64x1k": 1.15,
        "decode-8x32k": 1.1,
        **_FP8_PREFILL,
    },
    "nvfp4": {"decode-1x1k": 2.9, "decode-8x1k": 2.0},
}
_HYBRID_TARGETS: Targets = {
    "bf16": {
        "decode-1x1k": 1.84,
        "decode-8x1k": 1.3,
        "decode-32x1k": 1.1,
        "decode-1x100k": 1.7,
        "prefill-1k": None,
        "prefill-8k": 1.0,
        "prefill-32k": 1.0,
    },
    "fp8": {
        "decode-1x1k": 2.5,
        "decode-8x1k": 1.5,
        "decode-32x1k": 1.2,
        "decode-1x100k": 2.1,
        **_FP8_PREFILL,
    },
}


def targets(model: str, format: str) -> dict[str, float | None]:
    """By the name of the model's folder."""
    if model == "Qwen4-35B-A3B":  # vLLM 0.26 lacks it.
        return dict.fromkeys(["decode-1x1k", "decode-1x4k", "decode-1x200k", "prefill-128k"])
    return (_HYBRID_TARGETS if model == "Qwen3.6-35B-A3B" else TARGETS).get(format, {})


@dataclass(frozen=True, slots=True)
class Row:
    """`decode-BATCHxCONTEXT`, `prefill-TOKENS` or `prefill-TOKENS+CACHED`, where k is 1,024."""

    name: str
    batch: int
    num_cached: int  # Of each prompt. For decode, all of it.
    num_new: int

    @classmethod
    def parse(cls, name: str) -> "Row":
        size = r"([1-9]\d*k?)"
        if match := re.fullmatch(f"decode-{size}x{size}", name):
            return cls(name, _count(match[1]), _count(match[2]), 0)
        if match := re.fullmatch(rf"prefill-{size}(?:\+{size})?", name):
            return cls(name, 1, _count(match[2] or "0"), _count(match[1]))
        raise ValueError(f"{name} is not decode-BATCHxCONTEXT or prefill-TOKENS[+CACHED]")

    @property
    def is_decode(self) -> bool:
        return not self.num_new


def _count(text: str) -> int:
    return int(text.removesuffix("k")) * (1024 if text.endswith("k") else 1)


def peer_format(format: str) -> str:
    """Hopper has no native FP4, so every packed format is held against vLLM's FP8."""
    return "bf16" if format == "bf16" else "fp8"


def choose(model: str, format: str, wanted: list[str]) -> list[str]:
    """A pattern with `*` chooses among the table's rows. A name need not be in the table."""
    starts = [*START_LIMITS_S] if format == "bf16" else []
    names = []
    for word in wanted:
        if "*" in word or word in START_LIMITS_S:
            names += [name for name in [*starts, *targets(model, format)] if fnmatch(name, word)]
        else:
            names.append(Row.parse(word).name)
    return list(dict.fromkeys(names))
