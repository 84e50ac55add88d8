"""Finds where later prompts will probably leave a chat's prompt, for a hybrid model's snapshots."""

import sys
from array import array
from contextlib import suppress
from itertools import takewhile

from warpdecode.server.conversation import Chat
from warpdecode.server.parsing.syntax import CALL_CLOSE, TURN_OPEN
from warpdecode.server.prompt.render import is_query
from warpdecode.server.tokenizer import Tokenizer

_MIN_SYSTEM_TOKENS = 256  # After the tools. Fewer are not worth a snapshot of their own.


def branch_points(chat: Chat, prompt: "array[int]", tokenizer: Tokenizer) -> tuple[int, ...]:
    """The ends of the tools, of the system turns, and of all before the reply to the last query.

    Other sessions leave at the first two. The next query rewrites all after the third, if reasoning
    is dropped. They are found by control tokens, which no message's text can become.
    """
    opener, call_close = tokenizer.added.get(TURN_OPEN), tokenizer.added.get(CALL_CLOSE)
    starts = _places(opener, prompt)

    def turns_of(role: str) -> list[int]:
        header = array("I", tokenizer.encode(TURN_OPEN + role, add_special_tokens=False))
        return [start for start in starts if prompt[start : start + len(header)] == header]

    system_end = min({*starts} - {*turns_of("system")}, default=0)
    # Templates close the list of tools with an example of a call.
    tools_end = max(_places(call_close, prompt[:system_end]), default=0)
    points = [tools_end] if chat.tools and system_end - tools_end > _MIN_SYSTEM_TOKENS else []
    roles = [message["role"] for message in chat.messages[-2:]]
    if roles[-1] in ("system", "user") and roles[0] != "assistant":
        points += starts[-2:-1]  # A note after a query or a result may be gone in the next turn.
    latest_first = reversed(chat.messages)
    since_query = takewhile(lambda m: not is_query(m, tags_are_text=bool(chat.tools)), latest_first)
    num_replies = sum(message["role"] == "assistant" for message in since_query)
    num_replies += not chat.continues_last_message  # The prompt opens a new one.
    points += [system_end, *turns_of("assistant")[-num_replies:][:1]]
    return tuple(sorted({*points} - {0}))


def _places(token_id: int | None, prompt: "array[int]") -> list[int]:
    """Searching the bytes takes a third of the time that `index` takes."""
    packed, size, offsets = prompt.tobytes(), prompt.itemsize, [-1]
    with suppress(ValueError):
        while token_id is not None:
            offsets.append(packed.index(token_id.to_bytes(size, sys.byteorder), offsets[-1] + 1))
    return [offset // size for offset in offsets if offset % size == 0]
