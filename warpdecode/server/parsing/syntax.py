"""The markers with which models write reasoning and tool calls, and which ones a template uses."""

from enum import Enum, auto

from warpdecode.protocol import StartupError

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
GRANITE_CALLS = "<|tool_call|>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
REASONING_TOKENS = (THINK_OPEN, THINK_CLOSE)
CALL_TOKENS = (CALL_OPEN, CALL_CLOSE, GRANITE_CALLS)
RESULT_TOKENS = ("<tool_response>", "</tool_response>")


class CallSyntax(Enum):
    JSON = auto()  # Qwen3: an object between tags, for each call.
    XML = auto()  # Qwen3-Coder: a tag for the function and for each parameter.
    GRANITE = auto()  # One marker, then a list of objects.


class Thinking(Enum):
    NEVER = auto()
    MAYBE = auto()  # The model may open its reply with reasoning.
    OPEN = auto()  # The prompt has opened it already.


# These are vLLM's names, which users paste from model cards.
_CALL_PARSERS = {
    "granite": CallSyntax.GRANITE,
    "hermes": CallSyntax.JSON,
    "qwen3_coder": CallSyntax.XML,
    "qwen3_xml": CallSyntax.XML,
}
_REASONING_PARSERS = ("deepseek_r1", "qwen3")


def choose_call_syntax(template: str, parser: str | None) -> CallSyntax | None:
    if parser is not None:
        if parser not in _CALL_PARSERS:
            raise _unknown("--tool-call-parser", parser, list(_CALL_PARSERS))
        return _CALL_PARSERS[parser]
    if FUNCTION_OPEN in template and PARAMETER_OPEN in template:
        return CallSyntax.XML
    if GRANITE_CALLS in template:
        return CallSyntax.GRANITE
    return CallSyntax.JSON if CALL_OPEN in template else None


def can_think(template: str, parser: str | None) -> bool:
    if parser not in (None, *_REASONING_PARSERS):
        raise _unknown("--reasoning-parser", parser, list(_REASONING_PARSERS))
    return parser is not None or THINK_OPEN in template


def thinking_after(prompt: str) -> Thinking:
    """For a model that can think. Templates switch it off with a block that is already closed."""
    end = prompt.rstrip()
    if end.endswith(THINK_OPEN):
        return Thinking.OPEN
    return Thinking.NEVER if end.endswith(THINK_CLOSE) else Thinking.MAYBE


def _unknown(flag: str, name: str | None, known: list[str]) -> StartupError:
    return StartupError(
        f"{flag} {name} is not one of {', '.join(known)}. Leave it out to go by the chat template."
    )
