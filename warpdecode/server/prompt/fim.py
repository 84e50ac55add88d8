"""Fill-in-the-middle: the prompt that autocomplete needs, and the markers that end its reply."""

from warpdecode.server.errors import invalid
from warpdecode.server.tokenizer import Tokenizer

# Qwen's and then Granite's: before the prefix, before the suffix, and before the reply.
_FORMS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
)
_QWEN_ENDS = ("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>")
_GRANITE_ENDS = ("<fim_pad>", "<reponame>", "<filename>")


class Filling:
    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.added
        self._markers = next((form for form in _FORMS if added.keys() >= set(form)), ())
        self._escape = tokenizer.escaper(tokenizer.markers)
        self._middle_id = added[self._markers[-1]] if self._markers else None
        ends = added.keys() & {*self._markers, *_QWEN_ENDS, *_GRANITE_ENDS}
        self._end_ids = frozenset(added[end] for end in ends)

    def prompt(self, prefix: str, suffix: str) -> str:
        """The prefix and the suffix are a file's text, so markers in them stay text."""
        if not self._markers:
            raise invalid("suffix", "this model has no fill-in-the-middle tokens.")
        before_prefix, before_suffix, before_reply = self._markers
        prefix, suffix = self._escape(prefix), self._escape(suffix)
        return f"{before_prefix}{prefix}{before_suffix}{suffix}{before_reply}"

    def stop_ids(self, prompt: list[int]) -> frozenset[int]:
        """The reply's further end tokens. A prompt that the client built itself gets them too."""
        return self._end_ids if self._middle_id in prompt else frozenset()
