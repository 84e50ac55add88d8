"""Keeps a marker such as `<|im_end|>` in a chat's text from becoming a control token."""

import re
from dataclasses import replace
from typing import Any

from warpdecode.server.conversation import Chat, Json
from warpdecode.server.parsing.syntax import CALL_TOKENS, RESULT_TOKENS, THINK_CLOSE, THINK_OPEN
from warpdecode.server.tokenizer import Tokenizer

LEADING_REASONING = re.compile(rf"(\s*{THINK_OPEN})(.*?)({THINK_CLOSE})", re.DOTALL)


class Markers:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.escape = tokenizer.escaper(tokenizer.markers)
        all_but_calls = tokenizer.markers - {*CALL_TOKENS, *RESULT_TOKENS}
        self._escape_but_calls = tokenizer.escaper(all_but_calls)

    def escaped(self, chat: Chat) -> Chat:
        return replace(
            chat,
            messages=[self._message(message, bool(chat.tools)) for message in chat.messages],
            template_variables=self._value(chat.template_variables),
            tools=[replace(tool, definition=self._value(tool.definition)) for tool in chat.tools],
        )

    def _message(self, message: Json, has_tools: bool) -> Json:
        """A client that sends no tools may be writing calls and results into its own text."""
        role, text = message["role"], message["content"]
        escape = self.escape if has_tools or role == "tool" else self._escape_but_calls
        if role == "assistant" and (block := LEADING_REASONING.match(text)):
            text = block[1] + self.escape(block[2]) + block[3] + escape(text[block.end() :])
        else:
            text = escape(text)
        rest = {key: self._value(value) for key, value in message.items() if key != "content"}
        return message | rest | {"content": text}

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self._value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item) for item in value]
        return value
