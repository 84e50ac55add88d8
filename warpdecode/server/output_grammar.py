"""What a request holds its answer to, when that is more than a plain JSON schema."""

from dataclasses import dataclass
from typing import Any, Literal

GrammarKind = Literal["json", "regex", "choice", "grammar"]


@dataclass(frozen=True, slots=True)
class OutputGrammar:
    kind: GrammarKind
    source: Any  # By kind: a schema, a regex, a list of strings, or the text of Lark or GBNF.
    param: str  # The field that it came in.
    whitespace: str | None = None  # A regex for the gaps in JSON. "" allows none.
