"""Finds where a Qwen3-Coder value ends, when it quotes the call syntax or the model slips.

The syntax has no escapes, so any tag may be part of a file. Each place where the value could end
gets a penalty: some for each quoted tag that is still open there, and some if it is not written as
the template writes it. The value ends at the first place with the lowest one.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

# An open parameter's penalty is 1. So a forgotten closer is likelier than a quoted parameter that
# never closes, and less likely than a quoted function that never does.
_SLIP, _OPEN_FUNCTION = 0.5, 0.1
_TAG = re.compile(
    r"(?P<closer></parameter>\s*)?(?:<parameter=(?P<name>[^<>=\n]+)(?:[>=]|(?=\n))"
    r"|(?P<call_end></function(?:_invocation)?>(?:\s*</tool_call>)?|</tool_call>))"
    r"|(?P<lone_closer></parameter>)"
    r"|(?P<call><tool_call>\n<function=[^<>\n]+>\n(?=<parameter=))"
    r"|(?P<function><function=[^<>\n]+>\r?\n)"
)
_CALL_START = r"<tool_call>\s*(?:<function=|\{)|<function=[^<>\n]+>\s*<(?:param|/function)"
_CALL_OR_CLOSER = re.compile(
    rf"{_CALL_START}|(?P<closer>(?<=\n)</parameter>\s*<(?:/function>|parameter=))"
)
_NO_PROSE = re.compile(rf"\s*(?:{_CALL_START}|\Z)")
_END = re.compile(r"\s*\Z")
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


def without_wrong_closer(text: str, name: str) -> str:
    """In place of `</parameter>`, the model may write a misspelling of it, or `</NAME>`."""
    own = "" if f"<{name}" in text else rf"|\n?</{re.escape(name)}>"
    return re.sub(rf"(?:\n</parameter[^\s<>]{{0,2}}>?{own})\Z", "", text)


def find_end(output: str, value: OpenValue, *, is_cut: bool) -> int | None:
    """`output` is all that the model wrote from the start of the value. None if it has no end.

    An output that breaks off may do so inside the value, so there a doubtful end is not trusted.
    """
    if is_cut:
        limit = 0.0
    else:
        limit = math.inf if output.rstrip().endswith(("</function>", "</tool_call>")) else _SLIP
    best, least = None, math.inf
    for place, penalty in _Search(output, value, is_cut).possible_ends():
        if penalty <= limit and penalty < least:
            best, least = place, penalty
            if not penalty:
                break
    return best


class _Search:
    def __init__(self, output: str, value: OpenValue, is_cut: bool) -> None:
        self._output, self._value, self._is_cut = output, value, is_cut
        self._calls_and_closers = list(_CALL_OR_CLOSER.finditer(output))

    def possible_ends(self) -> Iterator[tuple[int, float]]:
        num_parameters = 0  # Quoted, and still open.
        penalties, function_penalty = [0.0], _OPEN_FUNCTION  # Summed over open functions.
        for tag in _TAG.finditer(self._output):
            if (slip := self._slip(tag)) is not None:
                yield tag.start(), num_parameters + penalties[-1] + slip
                if tag["closer"] and tag["call_end"]:
                    function_penalty = 1  # If the call ended here, the next is another call.
            if tag["closer"] and tag["name"] and self._starts_line(tag):
                continue  # One parameter takes another's place.
            if tag["closer"] or tag["lone_closer"]:
                num_parameters = max(num_parameters - 1, 0)
            if tag["name"] and self._output.startswith(("\n", "\r\n"), tag.end()):
                num_parameters += 1  # Within a line, it would only be a mention.
            if tag["call"]:  # In a transcript, an end token may follow its closers and cut us off.
                penalties.append(math.inf)
            elif tag["function"]:
                penalties.append(penalties[-1] + function_penalty)
            elif tag["call_end"] and len(penalties) > 1:
                penalties.pop()

    def _slip(self, tag: re.Match[str]) -> float | None:
        """0 if the value would end properly at this tag, `_SLIP` if sloppily, None if it cannot."""
        value, starts_line = self._value, self._starts_line(tag)
        slip = 0 if tag["closer"] and (starts_line or not value.is_framed) else _SLIP
        if tag["name"] and tag["closer"]:
            can_end = value.is_new(clean_name(tag["name"])) or self._is_repeat(tag)
        elif tag["name"]:
            can_end = starts_line and self._follows_forgotten_closer(tag)
        elif tag["lone_closer"]:
            can_end = starts_line and bool(_END.match(self._output, tag.end()))
        else:
            can_end = bool(tag["call_end"]) and self._ends_call(tag, slip)
        return slip if can_end else None

    def _starts_line(self, tag: re.Match[str]) -> bool:
        return tag.start() == 0 or self._output[tag.start() - 1] == "\n"

    def _ends_call(self, tag: re.Match[str], slip: float) -> bool:
        """Prose may follow a call. But closers that no later call has opened are this call's."""
        if _NO_PROSE.match(self._output, tag.end()):
            return True
        marks = self._calls_and_closers
        following = bisect_left(marks, tag.end(), key=re.Match.start)
        if following < len(marks) and marks[following]["closer"]:
            return False
        return tag["call_end"] == "</function>\n</tool_call>" or not (slip or self._is_cut)

    def _follows_forgotten_closer(self, tag: re.Match[str]) -> bool:
        """Only one of the tool's parameters can, and only one that the call does not give later."""
        name, output = clean_name(tag["name"]), self._output
        if not (self._value.is_new(name) and name in self._value.listed):
            return False
        later = output.find(f"</parameter>\n{tag[0]}", tag.end())
        return later < 0 or output.find("\n</tool_call>\n<tool_call>", tag.end(), later) >= 0

    def _is_repeat(self, tag: re.Match[str]) -> bool:
        """The model sometimes writes a parameter again. With another value, it is being quoted."""
        output, name = self._output, clean_name(tag["name"])
        before = self._value.earlier.get(name)
        if before is None:
            before = output[: tag.start()].removesuffix("\n")
        start = tag.end() + output.startswith("\n", tag.end())
        is_same = output.startswith(before, start)
        return is_same and bool(_AFTER_REPEAT.match(output, start + len(before)))
