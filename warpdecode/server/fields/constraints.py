"""The request fields that constrain an answer: those of OpenAI, vLLM, SGLang and llama.cpp."""

from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, AliasPath, BeforeValidator, ConfigDict, Field

from warpdecode.server.body import Fields, parse_json
from warpdecode.server.conversation import Constraint, ConstraintKind, Json
from warpdecode.server.errors import invalid

T = TypeVar("T")


def _parsed(schema: Any) -> Any:
    try:
        return parse_json(schema, is_finite=True) if isinstance(schema, str) else schema
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


_Schema = Annotated[Json, BeforeValidator(_parsed, Json | str)]
_Text = Annotated[str, Field(min_length=1)]
_Choices = Annotated[list[str], Field(min_length=1)]


class OutputFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(  # Chat Completions nests the schema, and Responses does not.
        None, validation_alias=AliasChoices(AliasPath("json_schema", "schema"), "schema")
    )

    def output_schema(self, param: str) -> Constraint | None:
        if self.type == "text":
            return None
        if self.definition is not None:
            return Constraint("json", self.definition, param)
        if self.type == "json_schema":
            raise invalid(param, "the type json_schema needs a schema.")
        return Constraint("json", {"type": "object"}, param)


class _StructuredOutputs(Fields):
    model_config = ConfigDict(extra="forbid")

    json_schema: _Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: _Text | None = None
    choice: _Choices | None = None
    grammar: _Text | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    disable_fallback: bool = False  # There is one backend, so it changes nothing.


class ConstraintFields(Fields):
    response_format: OutputFormat = OutputFormat(type="text", definition=None)
    structured_outputs: _StructuredOutputs = _StructuredOutputs(json=None)
    guided_json: _Schema | None = None
    guided_regex: _Text | None = None
    guided_choice: _Choices | None = None
    guided_grammar: _Text | None = None
    guided_whitespace_pattern: str | None = None
    json_schema: _Schema | None = None
    regex: _Text | None = None
    ebnf: _Text | None = None
    grammar: str = ""  # llama.cpp's clients send "" for none.
    grammar_lazy: bool = False

    def constraint(self, own: Constraint | None) -> Constraint | None:
        """The one constraint that the request has, if any. `own` is from the API's own field."""
        nested = self.structured_outputs
        if nested.disable_additional_properties:
            problem = 'this server does not support it; use "additionalProperties": false.'
            raise invalid("structured_outputs.disable_additional_properties", problem)
        if self.grammar_lazy:
            raise invalid("grammar_lazy", "this server does not support it; leave it out.")
        openai = self.response_format.output_schema("response_format")
        chosen = _only_one({c.param: c for c in [own, openai, *self._given()] if c})
        no_gaps = "" if nested.disable_any_whitespace else None
        patterns = {
            "structured_outputs.disable_any_whitespace": no_gaps,
            "structured_outputs.whitespace_pattern": nested.whitespace_pattern,
            "guided_whitespace_pattern": self.guided_whitespace_pattern,
        }
        gaps = _only_one(patterns)
        return replace(chosen, whitespace=gaps) if chosen and chosen.kind == "json" else chosen

    def _given(self) -> list[Constraint]:
        nested = self.structured_outputs
        any_object = {"type": "object"} if nested.json_object else None
        rows: list[tuple[ConstraintKind, Any, str]] = [
            ("json", nested.json_schema, "structured_outputs.json"),
            ("json", any_object, "structured_outputs.json_object"),
            ("regex", nested.regex, "structured_outputs.regex"),
            ("choice", nested.choice, "structured_outputs.choice"),
            ("grammar", nested.grammar, "structured_outputs.grammar"),
            ("json", self.guided_json, "guided_json"),
            ("regex", self.guided_regex, "guided_regex"),
            ("choice", self.guided_choice, "guided_choice"),
            ("grammar", self.guided_grammar, "guided_grammar"),
            ("json", self.json_schema, "json_schema"),
            ("regex", self.regex, "regex"),
            ("grammar", self.ebnf, "ebnf"),
            ("grammar", self.grammar or None, "grammar"),
        ]
        return [Constraint(kind, value, param) for kind, value, param in rows if value is not None]


def _only_one(given: dict[str, T | None]) -> T | None:
    """The value of the one field that is set, or None."""
    params = [param for param, value in given.items() if value is not None]
    if len(params) > 1:
        problem = f"cannot be used together with {params[0]}; leave one of them out."
        raise invalid(params[1], problem)
    return given[params[0]] if params else None
