"""Brings the messages of every API to the form that chat templates expect."""

from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator

from warpdecode.server.body import parse_json
from warpdecode.server.conversation import Json

_NO_RESULT = "[no result]"


def parse_arguments(value: Any) -> Json:
    """A call that was cut short stays in the history, so refusing it would end the conversation."""
    parsed = value
    if isinstance(value, str):
        with suppress(ValueError):
            parsed = parse_json(value.strip() or "{}", is_finite=True)
    return parsed if isinstance(parsed, dict) else {"arguments": value}


Arguments = Annotated[Json, BeforeValidator(parse_arguments, json_schema_input_type=str | Json)]


def tool_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_results_in_order(messages: list[Json]) -> list[Json]:
    """Templates show no ids, so a result's place is all that ties it to its call."""
    ordered: list[Json] = []
    calls: list[Json] = []
    answered = {message.get("tool_call_id") for message in messages}
    for is_assistant, group in groupby(messages, lambda message: message["role"] == "assistant"):
        turns = list(group)
        if is_assistant:
            calls = [call for turn in turns for call in turn.get("tool_calls", ())]
        elif results := [turn for turn in turns if turn["role"] == "tool"]:
            first = turns.index(results[0])
            later = [turn for turn in turns[first:] if turn["role"] != "tool"]
            turns = [*turns[:first], *_by_call(results, calls, answered), *later]
        ordered += turns
    return ordered


def _by_call(results: list[Json], calls: list[Json], answered: set[str | None]) -> list[Json]:
    """Results that name none of the calls go last. If all name one, gaps are filled."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    if len(places) < len(calls):
        return results  # The ids do not tell.

    def place(result: Json) -> int:
        return places.get(result.get("tool_call_id"), len(calls))

    last = max(map(place, results))
    gaps = [
        {"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"]}
        for call in calls[:last]
        if last < len(calls) and call["id"] not in answered
    ]
    return sorted(results + gaps, key=place)


class History:
    """Builds messages from the APIs that send a turn as a run of separate items."""

    def __init__(self) -> None:
        self._turns: list[tuple[str, dict[str, list[Any]]]] = []

    def start(self, role: str) -> None:
        self._turns.append((role, {"content": []}))

    def add(self, role: str, key: str, value: Any) -> None:
        """Add to the last turn if it has this role, and otherwise to a new one."""
        if not self._turns or self._turns[-1][0] != role:
            self.start(role)
        if value:
            self._turns[-1][1].setdefault(key, []).append(value)

    def add_result(self, call_id: str, text: str) -> None:
        self._turns.append(("tool", {"content": [text], "tool_call_id": [call_id]}))

    def messages(self) -> list[Json]:
        return [
            {"role": role} | {k: v if k == "tool_calls" else "\n".join(v) for k, v in turn.items()}
            for role, turn in self._turns
        ]
