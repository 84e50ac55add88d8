"""Translates GBNF, the EBNF of llama.cpp, vLLM and SGLang, to llguidance's Lark.

Lark's lexer takes the longest match and never goes back, so `word "s"` could not end if `word` were
a terminal, as llguidance's own translator makes it. Here a grammar with no recursion becomes one
terminal, and any other gets a lexeme for each character. Both keep its meaning.
"""

import re
from graphlib import CycleError, TopologicalSorter

_FIRST_RULE = re.compile(r"(?:\s|#[^\n]*\n)*[\w-]+\s*::=")
_WORD = re.compile(
    r'#[^\n]*|"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{[\d,\s]*\}|[\w-]+|::=|[.()|?*+]|(\S)',
    re.DOTALL,
)
_CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\?.", re.DOTALL)
_NAME = re.compile(r"[\w-]+")
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}


def to_lark(text: str) -> str:
    """Raises ValueError for GBNF that is not well formed. Other text is taken to be Lark."""
    if not _FIRST_RULE.match(text):
        return text
    rules = _rules(text)
    uses = {name: set(filter(_NAME.fullmatch, body)) for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"the grammar has no rule {min(missing)[:200]!r}")
    try:
        TopologicalSorter(uses).prepare()
        is_recursive = False
    except CycleError:
        is_recursive = True
    names = {name: f"{'rule' if is_recursive else 'RULE'}_{i}" for i, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]
    for name, body in rules.items():
        pairs = zip(body, [*body[1:], " "], strict=False)
        words = (names.get(word) or _word(word, after, is_recursive) for word, after in pairs)
        lines.append(f"{names[name]}: {' '.join(words)}")
    return "\n".join(lines)


def _rules(text: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    body: list[str] = []
    for found in _WORD.finditer(text):
        word = found[0]
        if word == "::=" and body and _NAME.fullmatch(body[-1]) and body[-1] not in rules:
            name = body.pop()
            body = rules[name] = []
        elif word == "::=" or found[1]:
            line = text.count("\n", 0, found.start()) + 1
            raise ValueError(f"the grammar has an unexpected {word!r} on line {line}")
        elif not word.startswith("#"):
            body.append(word)
    return rules


def _word(word: str, following: str, is_split: bool) -> str:
    characters = _CHARACTER.findall(word[1:-1])
    if word.startswith("["):
        items = (
            c if c == "-" or (c, i) == ("^", 0) else _escaped(c) for i, c in enumerate(characters)
        )
        return f"/[{''.join(items)}]/"
    if word.startswith('"') and characters:
        literal = f"/{('/ /' if is_split else '').join(map(_escaped, characters))}/"
        return f"({literal})" if is_split and following[0] in "?*+{" else literal
    return "/[\\s\\S]/" if word == "." else "".join(word.split())


def _escaped(character: str) -> str:
    """One character of GBNF, as one of a regex."""
    if len(character) > 2 or (character.isascii() and character.isalnum()):
        return character
    if character.startswith("\\") and character[-1].isalnum() and character not in _ESCAPES:
        raise ValueError(f"the grammar has an unknown escape, {character}")
    return f"\\U{ord(_ESCAPES.get(character, character[-1])):08x}"
