"""Writes a reply as a list of choices, for Chat Completions and Completions."""

import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from warpdecode.protocol import Logprobs
from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Done, Event, Reasoning, Text, Tokens, ToolArguments, ToolStart
from warpdecode.server.fields.common import ChoicesFields
from warpdecode.server.prompt.prepare import Job
from warpdecode.server.respond import to_json


@dataclass(slots=True)
class Call:
    start: ToolStart | None = None  # None if it started in an earlier chunk.
    pieces: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Part:
    """What a run of events says about one choice: a chunk's worth, or all of it."""

    choice: int
    pieces: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: dict[int, Call] = field(default_factory=dict)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ChoicesWriter(ABC):
    """A `Writer` that leaves an API only the inside of a choice to fill in."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    empty_content: ClassVar[Json]
    counts_reasoning: ClassVar[bool] = False

    def __init__(self, body: ChoicesFields, job: Job) -> None:
        self._body = body
        self._job = job
        self._tokenizer = job.model.tokenizer
        self._envelope = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": job.model.name,
        }
        self._done: dict[int, Done] = {}  # For each choice that has ended.

    @abstractmethod
    def _content(self, part: Part) -> Json:
        """The fields of a choice that are the API's own."""

    def whole(self, events: list[Event]) -> Json:
        choices = [self._choice(part) for part in self._fold(events)]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def chunks(self, events: list[Event]) -> str:
        return "".join(self._chunk([self._choice(part)]) for part in self._fold(events))

    def keep_alive(self) -> str:
        """A real chunk, since agents hang up on a stream of SSE comments.

        The extra field tells it from a token without text, for a client that times tokens.
        """
        unfinished = min(set(range(len(self._job.requests))) - self._done.keys())
        return self._chunk([blank_choice(unfinished) | self.empty_content], keep_alive=True)

    def closing(self) -> str:
        wants_usage = self._body.stream_options.include_usage
        return (self._chunk([], usage=self._usage()) if wants_usage else "") + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.body())}\n\n"

    def _chunk(self, choices: list[Json], **extra: object) -> str:
        return f"data: {to_json({**self._envelope, 'choices': choices, **extra})}\n\n"

    def _choice(self, part: Part) -> Json:
        choice = blank_choice(part.choice) | self._content(part)
        choice["finish_reason"] = part.finish_reason
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _fold(self, events: list[Event]) -> list[Part]:
        parts = {choice: Part(choice) for choice in sorted({event.choice for event in events})}
        for event in events:
            part = parts[event.choice]
            match event:
                case Text():
                    part.pieces.append(event.text)
                case Reasoning():
                    part.reasoning.append(event.text)
                case ToolStart():
                    part.calls[event.index] = Call(event)
                case ToolArguments():
                    part.calls.setdefault(event.index, Call()).pieces.append(event.text)
                case Tokens():
                    part.token_ids += event.ids
                    part.logprobs += event.logprobs
                    part.prompt_logprobs += event.prompt_logprobs
                case Done():
                    part.finish_reason = event.reason
                    self._done[event.choice] = event
        return list(parts.values())

    def _usage(self) -> Json:
        job, body, ends = self._job, self._body, self._done.values()
        num_tokens = sum(done.num_tokens for done in ends)
        firsts = [done for done in ends if done.choice % body.n == 0]
        num_cached = sum(done.num_cached_tokens for done in firsts)  # Once for each prompt.
        usage: Json = {
            "prompt_tokens": job.num_prompt_tokens,
            "completion_tokens": num_tokens,
            "total_tokens": job.num_prompt_tokens + num_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached},
        }
        details = {}
        if self.counts_reasoning:
            details["reasoning_tokens"] = sum(done.num_reasoning_tokens for done in ends)
        if body.prediction is not None:
            num_offered = sum(len(request.prediction) for request in job.requests)
            num_accepted = sum(done.num_predicted_tokens for done in ends)
            details["accepted_prediction_tokens"] = num_accepted
            details["rejected_prediction_tokens"] = num_offered - num_accepted
        return usage | {"completion_tokens_details": details} if details else usage


def blank_choice(choice: int) -> Json:
    return {"index": choice, "logprobs": None, "finish_reason": None}
