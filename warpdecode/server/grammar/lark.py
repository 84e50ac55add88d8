"""Collects the rules of one grammar, in llguidance's Lark, and checks the result."""

import json
import re

from warpdecode.server.conversation import Json
from warpdecode.server.grammar.limits import check_lark, check_regex, check_schema, check_walks
from warpdecode.server.tokenizer import Tokenizer

_MAX_BYTES = 2**20  # A call in XML repeats the tool's definitions for each parameter.
# Room for a line break and deep indentation, but not for a model to loop in.
_WHITESPACE = r"[ \t]|\n[ \t]{0,40}"
# Otherwise each mask first spells out all text that must follow, which for `a{1000000000}` hangs.
_SETTINGS = '%llguidance {"no_forcing": true}'
_TOKENS = re.compile(r"<\[[\d,]+\]>")
_SOME_TOKEN = "<[257]>"  # One that is not text, in llguidance's vocabulary of bytes.


class Lark:
    """Most methods return an expression to use in a rule. Bad input raises ValueError."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.added = tokenizer.added
        self._rules: dict[str, str] = {}  # From each rule's definition to its name.
        self._embedded: list[Json] = []
        self._size = 0

    def rule(self, body: str, attributes: str = "", *, name: str = "") -> str:
        """Only a rule that refers to itself needs a `name`."""
        definition = f"{attributes}: {body}"
        if definition not in self._rules:
            self._rules[definition] = name or f"rule_{len(self._rules)}"
            self._size += len(body)
        if self._size > _MAX_BYTES:
            raise ValueError(f"its grammar is larger than {_MAX_BYTES // 2**20} MiB")
        return self._rules[definition]

    def json(self, schema: Json, *, is_strict: bool, whitespace: str | None = None) -> str:
        """Unless strict, keywords that llguidance lacks are passed over."""
        check_schema(schema)
        check_regex(whitespace or "")
        options: Json = {"lenient": not is_strict, "coerce_one_of": not is_strict}
        if whitespace == "":
            options["whitespace_flexible"] = False
        else:
            options["whitespace_pattern"] = whitespace or _WHITESPACE
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def embed(self, grammar: str) -> str:
        """A user's grammar gets a name space of its own, and nothing in it can reach ours."""
        check_lark(grammar)
        name = f"embedded_{len(self._embedded)}"
        self._embedded.append({"name": name, "lark_grammar": grammar})
        return f"@{name}"

    def marker(self, marker: str) -> str:
        """To llguidance an added token is not text, so it has to be named by its id."""
        token_id = self.added.get(marker)
        return literal(marker) if token_id is None else f"<[{token_id}]>"

    def any_marker(self) -> str | None:
        ids = [str(i) for text, i in self.added.items() if text[:1] + text[-1:] == "<>"]
        return f"<[{','.join(ids)}]>" if ids else None

    def check(self, start: str) -> None:
        check_walks(self.grammar(start, is_over_bytes=True))

    def grammar(self, start: str, *, is_over_bytes: bool = False) -> str:
        rules = (name + definition for definition, name in self._rules.items())
        text = "\n".join([_SETTINGS, f"start: {start}", *rules])
        text = _TOKENS.sub(_SOME_TOKEN, text) if is_over_bytes else text
        grammars = [{"lark_grammar": text}, *self._embedded]
        return json.dumps({"grammars": grammars}) if self._embedded else text


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
