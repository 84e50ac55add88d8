"""Writes a reply as a list of choices, for Chat Completions and Completions."""

import time
import uuid
from abc import ABC, abstractmethod

from warpdecode.server.conversation import Json
from warpdecode.server.errors import ApiError
from warpdecode.server.events import Done, Part
from warpdecode.server.fields.common import ChoicesFields
from warpdecode.server.prompt.prepare import Job
from warpdecode.server.respond import to_json


class ChoicesWriter(ABC):
    """A `Writer` that leaves an API only the inside of a choice to fill in."""

    counts_reasoning = False

    def __init__(self, body: ChoicesFields, job: Job, prefix: str, kind: str, empty: Json) -> None:
        """`prefix` starts the reply's id, and `empty` is the content of a choice with no news."""
        self._body, self._job, self._empty = body, job, empty
        self._tokenizer = job.model.tokenizer
        self._envelope = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": job.model.name,
        }
        self._done: dict[int, Done] = {}  # For each choice that has ended.

    @abstractmethod
    def _content(self, part: Part) -> Json:
        """The fields of a choice that are the API's own."""

    def whole(self, parts: list[Part]) -> Json:
        choices = [self._choice(part) for part in parts]
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def chunks(self, parts: list[Part]) -> str:
        return "".join(self._chunk([self._choice(part)]) for part in parts)

    def keep_alive(self) -> str:
        """A real chunk, since agents hang up on a stream of SSE comments.

        The extra field tells it from a token without text, for a client that times tokens.
        """
        unfinished = min(set(range(len(self._job.requests))) - self._done.keys())
        return self._chunk([blank_choice(unfinished) | self._empty], keep_alive=True)

    def closing(self) -> str:
        wants_usage = self._body.stream_options.include_usage
        return (self._chunk([], usage=self._usage()) if wants_usage else "") + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return f"data: {to_json(error.body())}\n\n"

    def _chunk(self, choices: list[Json], **extra: object) -> str:
        return f"data: {to_json({**self._envelope, 'choices': choices, **extra})}\n\n"

    def _choice(self, part: Part) -> Json:
        choice = blank_choice(part.choice) | self._content(part)
        if part.done:
            choice["finish_reason"] = part.done.reason
            self._done[part.choice] = part.done
        if self._body.return_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _usage(self) -> Json:
        job, body, ends = self._job, self._body, self._done.values()
        num_tokens = sum(done.num_tokens for done in ends)
        firsts = [done for choice, done in self._done.items() if choice % body.n == 0]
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
