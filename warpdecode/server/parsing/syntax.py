"""The markers with which models write reasoning and tool calls, and which ones a template uses."""

from warpdecode.options import CallParser, ReasoningParser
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

_CALL_PARSERS: dict[CallParser, CallSyntax] = {
    "granite": CallSyntax.GRANITE,
    "hermes": CallSyntax.JSON,
    "qwen3_coder": CallSyntax.XML,
    "qwen3_xml": CallSyntax.XML,
}


def choose_call_syntax(template: str, parser: CallParser | None) -> CallSyntax | None:
    if parser is not None:
        return _CALL_PARSERS[parser]
    if FUNCTION_OPEN in template and PARAMETER_OPEN in template:
        return CallSyntax.XML
    if GRANITE_CALLS in template:
        return CallSyntax.GRANITE
    return CallSyntax.JSON if CALL_OPEN in template else None


def can_think(template: str, parser: ReasoningParser | None) -> bool:
    return parser is not None or THINK_OPEN in template
