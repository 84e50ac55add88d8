"""Scripts a coding agent's sessions, with Python's standard library as their text."""

import random
import sysconfig
from pathlib import Path

from warpdecode.cli.bench.client import Body

SYSTEM_TOKENS = 10_000  # With the tools.
_REPLY_TOKENS = (60, 400)
_MEDIAN_RESULT_TOKENS, _MAX_RESULT_TOKENS = 600, 8000
_TOOLS = ("read", "search", "list", "test", "lint", "diff", "blame", "outline")
_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
_CHARACTERS_PER_TOKEN = 4.3  # Of this text, to Qwen3's tokenizer.
_CALL_TOKENS = 40  # A call, and the markers around it and its result.


class Sessions:
    """No request depends on anything that a server says, so a seed gives them all the same."""

    def __init__(self, rng: random.Random) -> None:
        self._random = rng
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        self._source = "".join(file.read_text("utf-8", "replace") for file in files)
        self._system = {"role": "system", "content": self._excerpt(0.6 * SYSTEM_TOKENS)}
        self._tools = []
        for name in _TOOLS:
            text = self._excerpt(0.28 * SYSTEM_TOKENS / len(_TOOLS))  # The rest is markup.
            function = {"name": name, "description": text, "parameters": _PARAMETERS}
            self._tools.append({"type": "function", "function": function})

    def opening(self) -> Body:
        """The system prompt and tools, and a task that no other session has."""
        task = {"role": "user", "content": f"Fix bug {self._random.getrandbits(48)}."}
        return {"messages": [self._system, task], "tools": self._tools, "max_tokens": 1}

    def session(self, history_tokens: float, num_turns: int) -> list[Body]:
        """A request of about `history_tokens`, and then one for each turn."""
        body, room = self.opening(), history_tokens - SYSTEM_TOKENS
        while (room := room - _CALL_TOKENS) > 0:
            size = min(self._result_tokens(), room)
            body, room = self._after_call(body, size), room - size
        bodies = [body]
        for _ in range(num_turns):
            bodies.append(self._after_call(bodies[-1], self._result_tokens()))
        return bodies

    def _after_call(self, body: Body, size: float) -> Body:
        number = len(body["messages"])
        function = {"name": "read", "arguments": f'{{"path": "src/module_{number}.py"}}'}
        call = {"id": f"call{number:05}", "type": "function", "function": function}
        reply = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": call["id"], "content": self._excerpt(size)}
        messages = [*body["messages"], reply, result]
        return body | {"messages": messages, "max_tokens": self._random.randint(*_REPLY_TOKENS)}

    def _result_tokens(self) -> float:
        return min(_MEDIAN_RESULT_TOKENS * self._random.lognormvariate(0, 1), _MAX_RESULT_TOKENS)

    def _excerpt(self, num_tokens: float) -> str:
        length = round(num_tokens * _CHARACTERS_PER_TOKEN)
        start = self._random.randrange(len(self._source) - length)
        return self._source[start : start + length]
