"""Reads what the server needs from a checkpoint: tokenizer, template, end tokens and defaults."""

from dataclasses import dataclass
from os.path import lexists
from pathlib import Path
from random import Random

from jinja2 import TemplateSyntaxError

from warpdecode.files import COMPAT, IF_CUT_OFF, read_file, read_json, tokenizer_file
from warpdecode.options import ServerOptions
from warpdecode.protocol import Sampling, StartupError
from warpdecode.server.body import validate
from warpdecode.server.conversation import CallSyntax, Json
from warpdecode.server.errors import ApiError
from warpdecode.server.fields.common import SamplingFields
from warpdecode.server.fields.thinking import ThinkingFields
from warpdecode.server.parsing.syntax import TURN_CLOSE, can_think, choose_call_syntax
from warpdecode.server.prompt.markers import Markers
from warpdecode.server.prompt.template import ChatTemplate
from warpdecode.server.prompt.token_cache import TOKEN_CACHE_BYTES, TokenCache
from warpdecode.server.tokenizer import Tokenizer

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_QWEN_ENDS = (TURN_CLOSE, "<|endoftext|>")


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    call_syntax: CallSyntax | None
    can_think: bool
    markers: Markers
    end_ids: frozenset[int]
    default_sampling: Sampling
    token_cache: TokenCache
    seeds: Random | None  # For requests that bring none.
    # In a request's own copy: which API key it came with, and the limits that the engine reports.
    key_index: int | None = None
    max_model_len: int = 0
    vocab_size: int = 0


def load_served_model(options: ServerOptions) -> ServedModel:
    folder = options.model
    config_path = folder / "config.json"
    generation_path = folder / "generation_config.json"
    config = read_json(config_path) | options.hf_overrides
    generation = _read_optional(generation_path)
    tokenizer_config = _read_optional(tokenizer_file(folder, "tokenizer_config.json"))
    named_tokens = _named_tokens(_read_optional(tokenizer_file(folder, "special_tokens_map.json")))
    named_tokens |= _named_tokens(tokenizer_config)
    tokenizer = _load_tokenizer(tokenizer_file(folder, "tokenizer.json"))

    end_ids = _end_ids(config, config_path) | _end_ids(generation, generation_path)
    if isinstance(text_config := config.get("text_config"), dict):
        end_ids |= _end_ids(text_config, config_path)
    if (end_id := tokenizer.token_id(named_tokens.get("eos_token", ""))) is not None:
        end_ids.add(end_id)
    template = _load_template(options, tokenizer_config, named_tokens)
    source = template.source if template else ""
    if TURN_CLOSE in source:  # Qwen's models write either end token, but a config names only one.
        end_ids |= {tokenizer.added[end] for end in tokenizer.added.keys() & _QWEN_ENDS}
    return ServedModel(
        name=options.served_model_name,
        tokenizer=tokenizer,
        template=template,
        call_syntax=choose_call_syntax(source, options.tool_call_parser),
        can_think=can_think(source, options.reasoning_parser),
        markers=Markers(tokenizer),
        end_ids=frozenset(end_ids),
        default_sampling=_default_sampling(generation, generation_path, options.generation_config),
        token_cache=TokenCache(
            tokenizer, TOKEN_CACHE_BYTES if options.enable_prefix_caching else 0
        ),
        seeds=None if options.seed is None else Random(options.seed),
    )


def _read_optional(path: Path) -> Json:
    """A dangling symlink in the Hub's cache is a damaged file rather than an absent one."""
    return read_json(path) if lexists(path) else {}


def _read_text(path: Path) -> str:
    try:
        return read_file(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. {IF_CUT_OFF}") from None


def _load_tokenizer(path: Path) -> Tokenizer:
    if not lexists(path):
        raise StartupError(
            f"{path} is missing, and {COMPAT}/ has none either. Put one there: a tokenizer's code "
            "is never run, and tiktoken files are not read."
        )
    definition = _read_text(path)
    try:
        return Tokenizer(definition)
    except Exception as error:  # The library raises plain `Exception`.
        raise StartupError(f"{path} is not a usable tokenizer: {error}. {IF_CUT_OFF}") from None


def _named_tokens(config: Json) -> dict[str, str]:
    """Entries such as `eos_token`, each written as its text or as an object that holds it."""
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}


def _end_ids(config: Json, path: Path) -> set[int]:
    value = config.get("eos_token_id")
    if value is None:
        return set()
    ids = value if isinstance(value, list) else [value]
    if not all(type(token_id) is int and token_id >= 0 for token_id in ids):
        raise StartupError(f"{path}: eos_token_id must be a token id or a list of them.")
    return set(ids)


def _default_sampling(generation: Json, path: Path, overrides: Json) -> Sampling:
    if unknown := overrides.keys() - {*_SAMPLING_KEYS, "presence_penalty", "frequency_penalty"}:
        raise StartupError(f"--override-generation-config: set {min(unknown)} in requests instead.")
    values = {key: generation.get(key) for key in _SAMPLING_KEYS}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return validate(SamplingFields, values | overrides).sampling(Sampling())
    except ApiError as error:
        source = "--override-generation-config" if error.param in overrides else path
        raise StartupError(f"{source}: {error}") from None


def _load_template(
    options: ServerOptions, config: Json, named_tokens: dict[str, str]
) -> ChatTemplate | None:
    path = options.chat_template or tokenizer_file(options.model, "chat_template.jinja")
    if options.chat_template or lexists(path):
        source: object = _read_text(path)
    else:
        path = tokenizer_file(options.model, "tokenizer_config.json")
        source = config.get("chat_template")
    if isinstance(source, list):
        entries = (e for e in source if isinstance(e, dict) and e.get("name") == "default")
        source = next(entries, {}).get("template", "")
    if source is None:
        return None
    if not isinstance(source, str) or not source.strip():
        raise StartupError(f"{path}: the chat template is empty or is not text.")
    try:
        defaults = validate(ThinkingFields, {"chat_template_kwargs": options.template_kwargs})
        return ChatTemplate(source, named_tokens | defaults.template_variables())
    except ApiError as error:
        raise StartupError(f"--default-chat-template-kwargs: {error}") from None
    except TemplateSyntaxError as error:
        raise StartupError(
            f"{path}: line {error.lineno} of the chat template is not valid Jinja: {error.message}"
        ) from None
