"""Rewrites a command line as vLLM or SGLang take it, with its --config file, into our own."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]
from typer import BadParameter
from typer.core import TyperCommand, TyperOption

from warpdecode.cli.flags import ROWS

logger = logging.getLogger(__name__)
_LISTS = ("--api-key", "--served-model-name")  # Each takes every word up to the next flag.
_MODEL = ("--model", "--model-path")
_FLAG = re.compile(r"(--[a-z][a-z0-9_-]*|-[a-zA-Z][a-z0-9]{0,3})([.=]|$)")
_NO_KEY = re.compile(r"~|null|true|false|(\$?\{|\[).*", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_Flags = list[tuple[str, list[str]]]  # Each name with its values.
_Own = dict[str, bool]  # Whether each of our own flags takes a value.


class TranslatedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        own = {name: not o.is_flag for o in options for name in (*o.opts, *o.secondary_opts)}
        flags, models = _split(list(args), own | dict.fromkeys(_MODEL, True))
        lists = [values for _, values in flags if len(values) > 1]
        keys = [values for name, values in flags if name == "--api-key"]
        stored = [flag for name, paths in flags if name == "--config" for flag in _read(paths[0])]
        flags = [flag for flag in stored if flag[0] not in dict(flags)] + flags
        models = models or [values[0] for name, values in flags if name in _MODEL][-1:]
        if not models and len(lists) == 1 and (lists[0] not in keys or _is_model(lists[0][-1])):
            models = [lists[0].pop()]  # As in `--api-key KEY MODEL`.
        if any(len(models) > 1 or key in models or any(map(_is_model, k)) for key, *k in keys):
            raise BadParameter("Give one MODEL first, and then each key as --api-key=KEY.")
        words = []
        for name, values in flags:
            if name not in _MODEL:
                words += [_translate(name, v, own) for v in values] or [_translate(name, None, own)]
        return super().parse_args(ctx, [*filter(None, words), "--", *models])


def _is_model(word: str) -> bool:
    return os.path.isdir(word) or bool(re.fullmatch(r"[\w.~-]*/[\w.~/-]*", word))  # As org/name.


def _split(words: list[str], own: _Own) -> tuple[_Flags, list[str]]:
    """Return the flags, and the words that belong to none."""
    flags, others = _Flags(), []
    while words and (word := words.pop(0)) != "--":
        if not word.startswith("-"):
            others.append(word)
            continue
        name, equals, value = word.partition("=")
        name, values = name.replace("_", "-"), [value] if equals else []
        if not equals and own.get(name, "." in name or f"{name}=*" in ROWS):
            if not words or _FLAG.match(words[0]):  # As in `--api-key $UNSET --port 80`.
                raise BadParameter(f"{name} needs a value.")
            values.append(words.pop(0))
            while name in _LISTS and words and not words[0].startswith("-"):
                values.append(words.pop(0))
        flags.append((name, values))
    return flags, others + words


def _read(path: str) -> _Flags:
    """Plain values stay as they are written: YAML would make 3.1 of a name such as 3.10."""
    try:
        data = Path(path).read_bytes()
        typed, texts = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
    except (OSError, ValueError, KeyError, yaml.YAMLError) as error:  # YAML's may quote a key.
        at = f" on line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        problem = error.strerror if isinstance(error, OSError) else f"invalid YAML{at}"
        raise BadParameter(f"--config {path}: {problem}.") from None
    if not isinstance(typed, dict) or "config" in typed:
        raise BadParameter(f"--config {path} must hold other flags, in lines like `port: 8000`.")
    flags = _Flags()
    for key, value in typed.items():
        text = json.dumps(value, default=str) if isinstance(value, dict) else texts.get(key, value)
        values = list(map(str, text if isinstance(text, list) and text else [text or ""]))
        if key in ("api-key", "api_key") and any(map(_NO_KEY.fullmatch, values)):
            raise BadParameter(f"--config {path}: {key} holds a placeholder. Write the key itself.")
        if value is not None or text == "":  # A key left blank must not pass for no key.
            flags.append((f"--{key}".replace("_", "-"), values))
    return flags


def _translate(name: str, value: str | None, own: _Own) -> str | None:
    if value is not None and (name in ROWS or own.get(name) is False):  # A switch with a value.
        if value.lower() not in _BOOLEANS:
            raise BadParameter(f"{name} must be true or false.")
        name, value = name if _BOOLEANS[value.lower()] else f"--no-{name[2:]}", None
        if name not in own and name not in ROWS:  # It is off anyway.
            return None
    word = name if value is None else f"{name}={value}"
    whole = name.partition(".")[0]  # In vLLM, `--flag.key` sets one key of a JSON value.
    match ROWS.get(word) or ROWS.get(f"{whole}=*"):
        case "same", ours if whole == name:
            return ours.replace("{}", value or "")
        case "drafts", ours:
            count = _num_draft_tokens(name, value or "")
            return None if count is None else ours.format(count)
        case "ignored", reason:
            logger.warning("%s has no effect: %s.", word, reason)
            return None
        case "refused", advice:
            raise BadParameter(f"{word} is not supported. {advice}.")
    if name not in own:
        advice = f"Give {whole} as JSON" if whole != name else "See --help for the flags here"
        shown = name if _FLAG.match(name) else "A word that starts with a dash, and may hold a key,"
        raise BadParameter(f"{shown} is not supported. {advice}.")
    return word


def _num_draft_tokens(name: str, value: str) -> object:
    """Read vLLM's --speculative-config, or one dotted key of it."""
    try:
        key = name.partition(".")[2].replace("-", "_")
        config = {key: value} if key else {**json.loads(value)}
    except (ValueError, TypeError, RecursionError):
        raise BadParameter(f"{name} must be a JSON object.") from None
    drafts = "a checkpoint's MTP head and n-gram lookup both draft with no flag"
    method = config.get("method", "draft_model" if "model" in config else "mtp")
    if not re.fullmatch(r"(\w+_)?mtp", str(method)):
        raise BadParameter(f"{name} takes only the method mtp. Leave it out: {drafts}.")
    logger.warning("Of %s, only num_speculative_tokens has an effect: %s.", name, drafts)
    return config.get("num_speculative_tokens")
