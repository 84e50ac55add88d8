"""Finds the schemas and grammars that llguidance would crash on or get stuck in.

Each check raises a ValueError that says what is wrong.
"""

import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from warpdecode.server.conversation import Json

MAX_KEYS = 1000
# llguidance follows references and rules by recursion. At 2,000 references or 5,000 rules it
# overflows its stack and the process dies. Its memory also grows with the square of a regex's
# optional parts, whatever limits it is given.
MAX_REFERENCE_DEPTH = 800
MAX_PARTS = 1000

_REGEX_PART = re.compile(r"\\.|(\(\??|[?*+{])", re.DOTALL)
# No closing quote is needed, or a text of unclosed ones would take quadratic time.
_LARK_WORD = re.compile(
    r'(?://|#)[^\n]*|"(?:\\.|[^"\\])*"?|/(?:\\.|[^/\\])*/?|%?[\w-]+|\S', re.DOTALL
)
_UNION_STEP = re.compile(r"/(?:anyOf|oneOf|allOf)/\d+$")
_NUM_WALKS, _WALK_BYTES, _WALKS_S = 4, 100, 0.25
# The engine allows each mask 25 times the work, for a whole vocabulary in place of 256 bytes.
_WALK_LIMITS = {"max_items_in_row": 10**5, "step_max_items": 200_000, "step_lexer_fuel": 10**6}


def check_regex(regex: str) -> int:
    """Return how many groups and repeats it has."""
    num_parts = sum(map(bool, _REGEX_PART.findall(regex)))
    if num_parts > MAX_PARTS:
        raise ValueError(f"a regex has over {MAX_PARTS} groups and repeats")
    return num_parts


def check_schema(schema: Json) -> None:
    stands_for: dict[str, set[str]] = defaultdict(set)  # With no object or array in between.
    depths: dict[tuple[str, str], int] = defaultdict(int)  # Of each reference's deepest use.
    for pointer, base, key, item in _entries(schema, "#", "#"):
        if key in ("$ref", "anyOf", "oneOf", "allOf") and (whole := _UNION_STEP.search(pointer)):
            stands_for[pointer[: whole.start()]].add(pointer)
        match key, item:
            case "$ref", str():
                stands_for[pointer].add(item)
                depths[base, item] = max(depths[base, item], pointer.count("/") + 1)
            case "pattern", str():
                check_regex(item)
            case "patternProperties", dict():
                check_regex("".join(item))
            case "properties" | "required", dict() | list() if len(item) > MAX_KEYS:
                raise ValueError(f"an object of the schema lists over {MAX_KEYS} keys")
    if sum(depths.values()) > MAX_REFERENCE_DEPTH:  # As if each were followed once.
        problem = f"the schema's references could nest over {MAX_REFERENCE_DEPTH} levels deep"
        raise ValueError(f"{problem}; use fewer definitions")
    try:
        TopologicalSorter(stands_for).prepare()
    except CycleError as error:
        raise ValueError(f"the schema defines {error.args[1][0][:200]} as itself") from None


def _entries(value: Any, pointer: str, base: str) -> Iterator[tuple[str, str, Any, Any]]:
    """Each key and item at any depth, after the pointers to its container and to its base."""
    if isinstance(value, dict) and any(isinstance(value.get(key), str) for key in ("$id", "id")):
        base = pointer  # The same reference means something else in here.
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield pointer, base, key, item
            step = str(key).replace("~", "~0").replace("/", "~1")
            yield from _entries(item, f"{pointer}/{step}", base)


def check_lark(lark: str) -> None:
    """Check a user's grammar. A terminal counts as one regex, with those it names written out."""
    words = _lark_words(lark)
    if sum(word in ":([?*+{" for word in words) > MAX_PARTS:
        raise ValueError(f"the grammar has over {MAX_PARTS} rules, groups and repeats")
    bodies: dict[str, list[str]] = defaultdict(list)
    name = ""
    for place, word in enumerate(words):
        following = words[place + 1 : place + 2]
        if word in ("<", "@"):
            raise ValueError("a grammar cannot name a token or another grammar")
        if word in ("stop", "max_tokens", "temperature") and following == ["="]:
            raise ValueError(f"a rule cannot set {word}")
        if following == [":"]:
            name = f"]{place}" if word == "]" else word  # With attributes, a rule is a regex too.
        elif word in ("%ignore", "%import"):
            name = ""
        else:
            bodies[name].append(word)
    _check_terminals(bodies)


def _lark_words(lark: str) -> list[str]:
    """Without comments, and without embedded JSON, which is checked on the way."""
    words, place = [], 0
    while found := _LARK_WORD.search(lark, place):
        word, place = found[0], found.end()
        if word in ("%json", "%regex", "%llguidance"):
            place = len(lark) - len(lark[place:].lstrip())
            value, place = json.JSONDecoder().raw_decode(lark, place)
            if word == "%json":
                check_schema(value)
            elif value:
                raise ValueError(f"this server does not support {word} with settings")
        elif not word.startswith(("//", "#")):
            words.append(word)
    return words


def _check_terminals(bodies: dict[str, list[str]]) -> None:
    terminals = {name for name in bodies if not name.islower()}
    try:
        uses = {name: terminals.intersection(body) for name, body in bodies.items()}
        order = list(TopologicalSorter(uses).static_order())
    except CycleError as error:
        raise ValueError(f"the terminal {error.args[1][0][:200]} contains itself") from None
    sizes: dict[str, int] = {}
    for name in order:
        parts = [
            check_regex(word) if word[0] == "/" else sizes.get(word, word in "([?*+{")
            for word in bodies[name]
        ]
        if name in terminals:
            sizes[name] = sum(parts) + ("|" in bodies[name])
            if sizes[name] > MAX_PARTS:
                raise ValueError(f"written out, a rule has over {MAX_PARTS} groups and repeats")


def check_walks(grammar: str) -> None:
    """Compile a grammar for a vocabulary of bytes, and follow it at random for a little way."""
    from llguidance import LLMatcher, LLParserLimits, LLTokenizer

    tokenizer, rng = LLTokenizer("byte"), random.Random(0)
    limits = LLParserLimits(precompute_large_lexemes=False, verbose_errors=False, **_WALK_LIMITS)
    start = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    if start.is_error():
        problem = start.get_error().partition("\n")[0].split("JSON schema: ")[-1][:400]
        problem = "it has too many symbols" if "grammar.symbols" in problem else problem
        raise ValueError(f"it cannot be compiled: {problem}")
    deadline = time.thread_time() + _WALKS_S
    for _ in range(_NUM_WALKS):
        matcher = start.deep_copy()
        for _ in range(_WALK_BYTES):
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            if matcher.get_error().startswith("NoExtension"):
                raise ValueError("it has a dead end, where no text can follow")
            if matcher.is_error():
                raise ValueError("it is too ambiguous or too complex to follow")
            if matcher.is_stopped() or time.thread_time() > deadline:
                break
            matcher.consume_token(rng.choice(allowed))
