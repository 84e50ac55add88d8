"""Finds where a Qwen3-Coder value ends, when it quotes the call syntax or the model slips.

The syntax has no escapes, so any tag may be part of a file. Each place where the value could end
gets a doubt: some for each quoted tag that is still open there, and some if it is not written as
the template writes it. The value ends at the first place with the least doubt.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

# Doubts, beside 1 for an open parameter. So a forgotten closer is likelier than a quoted parameter
# that never closes, and less likely than a quoted function that never does.
_SLIP, _OPEN_FUNCTION = 0.5, 0.1
_TAG = re.compile(
    r"(?P<closer></parameter>\s*)?(?:<parameter=(?P<name>[^<>\n]+)(?:>|(?=\n))"
    r"|(?P<call_end></function>(?:\s*</tool_call>)?|</tool_call>))"
    r"|(?P<lone_closer></parameter>)|(?P<function><function=[^<>\n]+>\r?\n)"
)
_CALL_START = r"\s*(?:<tool_call>\s*(?:<function=|\{)|<function=[^<>\n]+>\s*<(?:param|/function))"
_NO_PROSE = re.compile(rf"{_CALL_START}|\s*\Z")
_NEXT_CALL_OR_CLOSER = re.compile(
    rf"(?=<){_CALL_START}"
    r"|(?P<closer>(?<=\n)</parameter>\s*<(?:/function>|parameter=)|</function>\s*</tool_call>\s*\Z)"
)
_AFTER_REPEAT = re.compile(r"\n?</parameter>\s*<(?:parameter=|/function>|/tool_call>)")


@dataclass(frozen=True, slots=True)
class OpenValue:
    """A value that is being read, with what is known of its call."""

    name: str
    is_framed: bool  # A line break followed its opening tag.
    earlier: Mapping[str, str]  # The values that the call has so far.
    listed: Collection[str]  # The parameters that the tool's schema names.

    def is_new(self, name: str) -> bool:
        return name != self.name and name not in self.earlier


def clean_name(written: str) -> str:
    return written.strip().strip("\"'")


def find_end(output: str, value: OpenValue, *, is_cut: bool) -> int | None:
    """`output` is all that the model wrote from the start of the value. None if it has no end.

    An output that breaks off may do so inside the value, so there a doubtful end is not trusted.
    """
    if is_cut:
        limit = 0.0
    else:
        limit = math.inf if output.rstrip().endswith(("</function>", "</tool_call>")) else _SLIP
    best, least = None, math.inf
    for place, doubt in _possible_ends(output, value, is_cut):
        if doubt <= limit and doubt < least:
            best, least = place, doubt
            if not doubt:
                break
    return best


def _possible_ends(output: str, value: OpenValue, is_cut: bool) -> Iterator[tuple[int, float]]:
    num_parameters = num_functions = 0  # Quoted, and still open.
    function_doubt = _OPEN_FUNCTION
    for tag in _TAG.finditer(output):
        if (slip := _slip(tag, value, is_cut)) is not None:
            yield tag.start(), num_parameters + num_functions * function_doubt + slip
            if tag["closer"] and tag["call_end"]:
                function_doubt = 1  # If the call did end here, the next function is another call.
        if tag["closer"] and tag["name"] and _starts_line(tag):
            continue  # One parameter takes another's place.
        if tag["closer"] or tag["lone_closer"]:
            num_parameters = max(num_parameters - 1, 0)
        if tag["name"] and output.startswith(("\n", "\r\n"), tag.end()):  # Else it is a mention.
            num_parameters += 1
        if tag["function"]:
            num_functions += 1
        elif tag["call_end"]:
            num_functions = max(num_functions - 1, 0)


def _slip(tag: re.Match[str], value: OpenValue, is_cut: bool) -> float | None:
    """0 if the value would end properly at this tag, `_SLIP` if sloppily, None if it cannot."""
    output, starts_line = tag.string, _starts_line(tag)
    slip = 0 if tag["closer"] and (starts_line or not value.is_framed) else _SLIP
    if tag["name"]:
        name = clean_name(tag["name"])
        if tag["closer"]:
            return slip if value.is_new(name) or _is_repeat(tag, name, value) else None
        return slip if starts_line and _follows_forgotten_closer(tag, name, value) else None
    if tag["lone_closer"]:
        return slip if starts_line and not output[tag.end() :].strip() else None
    if not tag["call_end"]:
        return None
    if _NO_PROSE.match(output, tag.end()):
        return slip
    # Prose may follow a call. But closers that no later call has opened must be this call's own.
    following = _NEXT_CALL_OR_CLOSER.search(output, tag.end())
    if following and following["closer"]:
        return None
    has_both_tags = tag["call_end"] == "</function>\n</tool_call>"
    return slip if has_both_tags or not (slip or is_cut) else None


def _starts_line(tag: re.Match[str]) -> bool:
    return tag.start() == 0 or tag.string[tag.start() - 1] == "\n"


def _follows_forgotten_closer(tag: re.Match[str], name: str, value: OpenValue) -> bool:
    """Only a parameter of the tool's own can, and only one that the call does not go on to give."""
    output, end = tag.string, tag.end()
    if not (value.is_new(name) and name in value.listed and output.startswith("\n", end)):
        return False
    return f"</parameter>\n{tag[0]}" not in output[end:].partition("\n</tool_call>\n<tool_call>")[0]


def _is_repeat(tag: re.Match[str], name: str, value: OpenValue) -> bool:
    """The model sometimes writes a parameter again. With another value, it is being quoted."""
    output = tag.string
    before = value.earlier[name] if name != value.name else output[: tag.start()].removesuffix("\n")
    start = tag.end() + output.startswith("\n", tag.end())
    return output.startswith(before, start) and bool(
        _AFTER_REPEAT.match(output, start + len(before))
    )
