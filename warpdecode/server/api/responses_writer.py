"""Writes a reply in the form of OpenAI's Responses."""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from warpdecode.server.api.blocks_writer import Block, BlocksWriter
from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Reasoning, Text, ToolStart
from warpdecode.server.fields.history import parse_arguments
from warpdecode.server.prompt.prepare import Job

_STREAM_NAMES = {
    Reasoning: "response.reasoning_text",
    Text: "response.output_text",
    ToolStart: "response.function_call_arguments",
}
_ID_PREFIXES = {Reasoning: "rs", Text: "msg", ToolStart: "fc"}


class Origin(NamedTuple):
    """What the client calls one of the model's tools."""

    name: str
    namespace: str = ""
    is_custom: bool = False


class ResponseWriter(BlocksWriter):
    def __init__(self, job: Job, origins: dict[str, Origin], settings: Json) -> None:
        """`settings` are the request's fields that a response repeats."""
        super().__init__(job)
        self._origins, self._settings = origins, settings
        self._created_at = int(time.time())
        self._sequence_numbers = count()

    def opening(self) -> str:
        created = self._frame([{"type": "response.created", "response": self._envelope()}])
        return created + self.keep_alive()

    def keep_alive(self) -> str:
        return self._frame([{"type": "response.in_progress", "response": self._envelope()}])

    def closing(self) -> str:
        reply = self._reply()
        return self._frame([{"type": f"response.{reply['status']}", "response": reply}])

    def failure(self, error: ApiError) -> str:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._frame([{"type": "response.failed", "response": self._envelope() | failed}])

    def _frame(self, payloads: Iterable[Json]) -> str:
        numbers = self._sequence_numbers
        return super()._frame(data | {"sequence_number": next(numbers)} for data in payloads)

    def _opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if "content" in item:
            item["content"] = []
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if isinstance(block.first, Text):
            yield _about(block, "response.content_part.added", part=_part(block))

    def _extended(self, block: Block, text: str) -> Iterator[Json]:
        origin = self._origins.get(block.first.name) if isinstance(block.first, ToolStart) else None
        if not (origin and origin.is_custom):  # Its input is taken out of the whole arguments.
            yield _about(block, f"{_STREAM_NAMES[type(block.first)]}.delta", delta=text)

    def _closed(self, block: Block) -> Iterator[Json]:
        item, done = self._item(block), f"{_STREAM_NAMES[type(block.first)]}.done"
        if item["type"] == "custom_tool_call":
            yield _about(block, "response.custom_tool_call_input.delta", delta=item["input"])
            yield _about(block, "response.custom_tool_call_input.done", input=item["input"])
        elif isinstance(block.first, ToolStart):
            yield _about(block, done, name=item["name"], arguments=block.text)
        else:
            yield _about(block, done, text=block.text)
        if isinstance(block.first, Text):
            yield _about(block, "response.content_part.done", part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _item(self, block: Block) -> Json:
        is_cut = self._done.reason == "length" and block is self._blocks[-1]
        item: Json = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        match block.first:
            case ToolStart(id=call_id, name=name):
                name, namespace, is_custom = self._origins.get(name, Origin(name))
                item |= {"call_id": call_id, "name": name}
                item |= {"namespace": namespace} if namespace else {}
                if is_custom:
                    return item | {"type": "custom_tool_call", "input": _custom_input(block.text)}
                return item | {"type": "function_call", "arguments": block.text}
            case Reasoning():
                return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _envelope(self) -> Json:
        return {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created_at,
            "model": self._job.model.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **self._settings,
        }

    def _reply(self) -> Json:
        done, num_prompt_tokens = self._done, self._job.num_prompt_tokens
        is_cut = done.reason == "length"
        return self._envelope() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks],
            "usage": {
                "input_tokens": num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": done.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": done.num_tokens,
                "output_tokens_details": {"reasoning_tokens": done.num_reasoning_tokens},
                "total_tokens": num_prompt_tokens + done.num_tokens,
            },
        }


def _custom_input(arguments: str) -> str:
    """The one parameter, whatever the model named it. Of a cut call, the unfinished JSON."""
    values = parse_arguments(arguments)
    text = values.get("input", next(iter(values.values()), "") if len(values) < 2 else None)
    return text if isinstance(text, str) else arguments


def _item_id(block: Block) -> str:
    return f"{_ID_PREFIXES[type(block.first)]}_{block.id}"


def _part(block: Block) -> Json:
    if isinstance(block.first, Reasoning):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _about(block: Block, kind: str, **fields: object) -> Json:
    event: Json = {"type": kind, "item_id": _item_id(block), "output_index": block.index, **fields}
    if not isinstance(block.first, ToolStart):
        event["content_index"] = 0
    if kind.startswith("response.output_text"):
        event["logprobs"] = []
    return event
