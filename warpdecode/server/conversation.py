"""What a request asks for, in terms that belong to no one API."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

Json = dict[str, Any]
RawPrompt = str | list[int]
ConstraintKind = Literal["json", "regex", "choice", "grammar"]


class CallSyntax(Enum):
    JSON = auto()  # Qwen3: an object between tags, for each call.
    XML = auto()  # Qwen3-Coder: a tag for the function and for each parameter.
    GRANITE = auto()  # One marker, then a list of objects.


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()  # The model may open its reply with reasoning.
    OPEN = auto()  # The prompt has opened it already.


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: Json  # A JSON schema.
    definition: Json  # For the template, in the form of Chat Completions.
    is_strict: bool = False


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # The one tool that is required.
    allows_several: bool = True


@dataclass(frozen=True, slots=True)
class Chat:
    """Messages as templates expect them: content is a string, a call's arguments a mapping."""

    messages: list[Json]
    template_variables: Json = field(default_factory=dict)
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    continues_last_message: bool = False  # The assistant's, in place of starting a new one.
    max_reasoning_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the answer must fit."""

    kind: ConstraintKind
    source: Any  # By kind: a schema, a regex, a list of strings, or the text of Lark or GBNF.
    param: str  # The field that it came in.
    whitespace: str | None = None  # A regex for the gaps in JSON. "" allows none.


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """What to look for in the model's output. By default it is all text."""

    thinking: Thinking = Thinking.NEVER
    syntax: CallSyntax | None = None  # None unless tools are offered.
    tools: list[Tool] = field(default_factory=list)
    allows_several_calls: bool = True
    forced_tools: list[Tool] = field(default_factory=list)  # If any, the reply must call one.
