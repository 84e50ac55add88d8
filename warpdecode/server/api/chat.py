"""The Chat Completions dialect."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from warpdecode.protocol import MAX_TOP_LOGPROBS, EngineInfo
from warpdecode.server.api.choices import Call, ChoicesWriter, Part, blank_choice
from warpdecode.server.body import validate
from warpdecode.server.conversation import Event, Job, Json, Writer
from warpdecode.server.errors import invalid
from warpdecode.server.fields.chat import ChatFields
from warpdecode.server.fields.common import ChoicesFields, ToolFields
from warpdecode.server.fields.unsupported import refuse_unsupported
from warpdecode.server.prompt.build import prepare
from warpdecode.server.prompt.served_model import ServedModel

_ROLE = {"role": "assistant"}


class ChatBody(ChoicesFields, ChatFields, ToolFields):
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def accept(payload: Json, model: ServedModel, info: EngineInfo) -> tuple[Job, Writer]:
    refuse_unsupported(payload, ChatBody)
    body = validate(ChatBody, payload)
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true.")
    if body.add_generation_prompt is False and not body.continue_final_message:
        raise invalid("add_generation_prompt", "may be false only with continue_final_message.")
    conversation = replace(
        body.conversation(body.chat(payload, body.choice()), model.default_sampling),
        num_choices=body.num_choices(),
        num_logprobs=body.top_logprobs if body.logprobs else None,
    )
    job = prepare(conversation, model, info)
    return job, _ChatWriter(body, job, model)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    empty_content: ClassVar[Json] = {"delta": {}}

    def whole(self, events: list[Event]) -> Json:
        return super().whole(events) | self._prompt_ids()

    def opening(self) -> str:
        role = {"delta": _ROLE | {"content": ""}}
        first, *rest = ([blank_choice(choice) | role] for choice in range(self._body.n))
        return self._chunk(first, **self._prompt_ids()) + "".join(map(self._chunk, rest))

    def _prompt_ids(self) -> Json:
        prompt = self._job.requests[0].prompt
        return {"prompt_token_ids": prompt} if self._body.return_token_ids else {}

    def _content(self, part: Part) -> Json:
        message: Json = {"content": part.text}
        if reasoning := "".join(part.reasoning):
            message |= {"reasoning_content": reasoning, "reasoning": reasoning}  # Clients differ.
        if part.calls:
            message["tool_calls"] = [self._call(*entry) for entry in part.calls.items()]
        if len(message) > 1 and not part.text:
            message["content"] = None
        content = {"delta": message} if self.is_streamed else {"message": _ROLE | message}
        if self._job.conversation.num_logprobs is not None:
            entries = [
                self._entry(token_id, chosen) | {"top_logprobs": [self._entry(*t) for t in top]}
                for token_id, (chosen, top) in zip(part.token_ids, part.logprobs, strict=True)
            ]
            content["logprobs"] = {"content": entries}
        return content

    def _call(self, index: int, call: Call) -> Json:
        """The id and the name are sent once, since clients join every string that they get."""
        function = {"arguments": "".join(call.pieces)}
        entry: Json = {"index": index} if self.is_streamed else {}
        if call.start is None:
            return entry | {"function": function}
        named = {"name": call.start.name} | function
        return entry | {"id": call.start.id, "type": "function", "function": named}

    def _entry(self, token_id: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token_id)
        return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}
