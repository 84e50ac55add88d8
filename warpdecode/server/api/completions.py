"""OpenAI's Completions API, which continues raw text or token ids."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, SkipValidation, field_validator

from warpdecode.protocol import MAX_TOP_LOGPROBS, Logprobs
from warpdecode.server.api.choices_writer import ChoicesWriter
from warpdecode.server.conversation import Json, RawPrompt
from warpdecode.server.errors import invalid
from warpdecode.server.events import Part, Text, text_of
from warpdecode.server.fields.common import MAX_TOKENS_NAMES, ChoicesFields
from warpdecode.server.fields.unsupported import validate_supported
from warpdecode.server.prompt.fim import fim_prompt
from warpdecode.server.prompt.prepare import Job, prepare
from warpdecode.server.prompt.served_model import ServedModel
from warpdecode.server.tokenizer import Detokenizer

MAX_CHOICES = 1024


class CompletionsBody(ChoicesFields):
    prompt: SkipValidation[RawPrompt | list[RawPrompt]]  # `_prompts` has the clearer message.
    suffix: str = ""
    max_tokens: int = Field(16, ge=0, validation_alias=MAX_TOKENS_NAMES)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True
    skip_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _false_is_absent(cls, value: Any) -> Any:
        return None if value is False else value  # It would otherwise be read as 0, which is on.


def accept(payload: Json, model: ServedModel) -> tuple[Job, ChoicesWriter]:
    body = validate_supported(CompletionsBody, payload)
    prompts = _prompts(body.prompt)
    if len(prompts) * body.num_choices() > MAX_CHOICES:
        raise invalid("prompt", f"the number of prompts times n must not exceed {MAX_CHOICES}.")
    if body.suffix:
        if body.echo or len(prompts) > 1 or not isinstance(prompts[0], str):
            raise invalid("suffix", "needs one prompt, as text, and does not go with echo.")
        prompts = [fim_prompt(prompts[0], body.suffix, model)]
    scored = body.echo and body.logprobs is not None
    job = prepare(body, prompts, model, n=body.n, num_logprobs=body.logprobs, score_prompt=scored)
    shown = prompts if body.echo else [""] * len(prompts)
    echoes = [raw if isinstance(raw, str) else model.tokenizer.decode(raw) for raw in shown]
    return job, _CompletionWriter(body, job, echoes)


def _prompts(value: Any) -> list[RawPrompt]:
    if _is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(_is_prompt, value)):
        return value
    raise invalid("prompt", "must be a string, a list of token ids, or a list of either.")


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return all(type(item) is int for item in value)
    return isinstance(value, str)


class _CompletionWriter(ChoicesWriter):
    def __init__(self, body: CompletionsBody, job: Job, echoes: list[str]) -> None:
        super().__init__(body, job, "cmpl", "text_completion", {"text": ""})
        self._echoes = echoes
        # For each choice that has begun, its decoder and how many characters its text has.
        self._cursors: dict[int, tuple[Detokenizer, int]] = {}

    def _content(self, part: Part) -> Json:
        body, request = self._body, self._job.requests[part.choice]
        content: Json = {"text": text_of(Text, part.events)}
        is_first = part.choice not in self._cursors
        if is_first:
            echo = self._echoes[part.choice // body.n]
            content["text"] = echo + content["text"]
            decoder = Detokenizer(self._tokenizer, skip_special_tokens=body.skip_special_tokens)
            self._cursors[part.choice] = decoder, len(echo)
            if body.return_token_ids:
                content["prompt_token_ids"] = list(request.prompt)
        if request.num_logprobs is not None:
            token_ids = part.token_ids
            logprobs: Sequence[Logprobs | None] = part.logprobs
            decoder, start = self._cursors[part.choice]
            *offsets, end = decoder.offsets(token_ids, start)
            self._cursors[part.choice] = decoder, end
            if is_first and request.score_prompt:
                decoder = Detokenizer(self._tokenizer, skip_special_tokens=False)
                token_ids = [*request.prompt, *token_ids]
                offsets = decoder.offsets(request.prompt, 0)[:-1] + offsets
                logprobs = [None, *part.prompt_logprobs, *logprobs]  # Nothing predicts the first.
            content["logprobs"] = self._logprobs(token_ids, logprobs) | {"text_offset": offsets}
        return content

    def _logprobs(self, token_ids: list[int], logprobs: Sequence[Logprobs | None]) -> Json:
        return {
            "tokens": [self._spell(token_id) for token_id in token_ids],
            "token_logprobs": [None if entry is None else entry.chosen for entry in logprobs],
            "top_logprobs": [
                None if entry is None else self._top(token_id, entry)
                for token_id, entry in zip(token_ids, logprobs, strict=True)
            ],
        }

    def _top(self, chosen_id: int, entry: Logprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token_id, logprob in (*entry.top, (chosen_id, entry.chosen)):
            top.setdefault(self._spell(token_id), logprob)  # Padding ids are all spelled "".
        return top

    def _spell(self, token_id: int) -> str:
        """Part of a character is written as OpenAI writes it, so that such tokens stay distinct."""
        raw = self._tokenizer.token_bytes(token_id)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
