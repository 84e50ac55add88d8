"""The request fields that several APIs share, with their bounds."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field

from warpdecode.protocol import Sampling
from warpdecode.server.body import Fields
from warpdecode.server.conversation import Json, RawPrompt
from warpdecode.server.errors import invalid
from warpdecode.server.fields.constraints import ConstraintFields
from warpdecode.server.fields.content import part_text

MAX_N = 128
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_LISTED_TOKENS = 1024
MAX_SALT_LENGTH = 1024
MAX_TOKENS_NAMES = AliasChoices("max_completion_tokens", "max_output_tokens", "max_tokens")

StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value, str | list[str]),
    AfterValidator(lambda stops: [stop for stop in stops if stop]),
]


class SamplingFields(Fields):
    """The fields of `Sampling`. None leaves the checkpoint's default in place."""

    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    # Logits are divided or multiplied by it, and must stay finite.
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=MAX_LISTED_TOKENS
    )

    def sampling(self, defaults: Sampling) -> Sampling:
        given = self.model_fields_set & SamplingFields.model_fields.keys()
        return replace(defaults, **{name: getattr(self, name) for name in given})


class StreamOptions(Fields):
    include_usage: bool = False


def _predicted(content: Any) -> RawPrompt:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError("must be a string, a list of text parts, or a list of token ids")
    if content and all(type(item) is int for item in content):
        return content
    return "".join(map(part_text, content))


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: Annotated[RawPrompt, BeforeValidator(_predicted, str | list[Json] | list[int])]


class ReplyFields(SamplingFields, ConstraintFields):
    """What every route that generates takes. Each API's name for a setting works on all of them."""

    stream: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_LENGTH)
    max_tokens: int | None = Field(None, ge=1, validation_alias=MAX_TOKENS_NAMES)
    min_tokens: int = Field(0, ge=0)
    stop: StopStrings = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: list[int] = Field([], max_length=MAX_LISTED_TOKENS)
    ignore_eos: bool = False
    add_special_tokens: bool = False  # A template writes its own.
    skip_special_tokens: bool = False  # An answer may hold an edit to a file that mentions one.
    prediction: Prediction | None = None


class ChoicesFields(ReplyFields):
    """What Chat Completions and Completions share."""

    n: int = Field(1, ge=1, le=MAX_N)
    best_of: int | None = None
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    def num_choices(self) -> int:
        if self.best_of not in (None, self.n):
            raise invalid("best_of", "this server supports it only when it equals n.")
        return self.n
