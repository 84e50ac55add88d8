"""The markers with which models write reasoning and tool calls, and which ones a template uses."""

from collections.abc import Collection

from warpdecode.protocol import StartupError
from warpdecode.server.conversation import CallSyntax

TURN_OPEN, TURN_CLOSE = "<|im_start|>", "<|im_end|>"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
GRANITE_CALLS = "<|tool_call|>"
FUNCTION_OPEN, FUNCTION_CLOSE = "<function=", "</function>"
PARAMETER_OPEN, PARAMETER_CLOSE = "<parameter=", "</parameter>"
REASONING_TOKENS = (THINK_OPEN, THINK_CLOSE)
CALL_TOKENS = (CALL_OPEN, CALL_CLOSE, GRANITE_CALLS)
RESULT_TOKENS = ("<tool_response>", "</tool_response>")


# These are vLLM's names, which users paste from model cards.
_CALL_PARSERS = {
    "granite": CallSyntax.GRANITE,
    "hermes": CallSyntax.JSON,
    "qwen3_coder": CallSyntax.XML,
    "qwen3_xml": CallSyntax.XML,
}
_REASONING_PARSERS = ("deepseek_r1", "qwen3")


def choose_call_syntax(template: str, parser: str | None) -> CallSyntax | None:
    _require_known("--tool-call-parser", parser, _CALL_PARSERS)
    if parser is not None:
        return _CALL_PARSERS[parser]
    if FUNCTION_OPEN in template and PARAMETER_OPEN in template:
        return CallSyntax.XML
    if GRANITE_CALLS in template:
        return CallSyntax.GRANITE
    return CallSyntax.JSON if CALL_OPEN in template else None


def can_think(template: str, parser: str | None) -> bool:
    _require_known("--reasoning-parser", parser, _REASONING_PARSERS)
    return parser is not None or THINK_OPEN in template


def _require_known(flag: str, name: str | None, known: Collection[str]) -> None:
    if name not in (None, *known):
        problem = f"{flag} {name} is not one of {', '.join(known)}"
        raise StartupError(f"{problem}. Leave it out to go by the chat template.")
