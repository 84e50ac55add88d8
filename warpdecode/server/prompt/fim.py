"""Fill-in-the-middle: the prompt that autocomplete needs, and the markers that end its reply."""

from collections.abc import Sequence

from warpdecode.server.errors import invalid
from warpdecode.server.prompt.served_model import ServedModel
from warpdecode.server.tokenizer import Tokenizer

# Qwen's and then Granite's: before the prefix, before the suffix, and before the reply.
_FORMS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
)
_QWEN_ENDS = ("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
_GRANITE_ENDS = ("<fim_pad>", "<reponame>", "<filename>")


def fim_prompt(prefix: str, suffix: str, model: ServedModel) -> str:
    """The prefix and the suffix are a file's text, so markers in them stay text."""
    tokenizer, escape = model.tokenizer, model.markers.escape
    for before_prefix, before_suffix, before_reply in _FORMS:
        if tokenizer.added.keys() >= {before_prefix, before_suffix, before_reply}:
            return f"{before_prefix}{escape(prefix)}{before_suffix}{escape(suffix)}{before_reply}"
    raise invalid("suffix", "this model has no fill-in-the-middle tokens.")


def fim_stop_ids(prompt: Sequence[int], tokenizer: Tokenizer) -> set[int]:
    """The reply's further end tokens. A prompt that the client built itself gets them too."""
    added = tokenizer.added
    for form in _FORMS:
        if added.keys() >= {*form} and added[form[-1]] in prompt:
            return {added[end] for end in added.keys() & {*form, *_QWEN_ENDS, *_GRANITE_ENDS}}
    return set()
