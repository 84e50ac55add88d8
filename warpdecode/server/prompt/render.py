"""Turns a Chat into the prompt's text, and works out the form that the reply will take."""

import json
import uuid
from dataclasses import replace
from itertools import takewhile

from warpdecode.server.conversation import CallSyntax, Chat, Json, ReplyFormat, Thinking
from warpdecode.server.errors import invalid
from warpdecode.server.fields.history import with_results_in_order
from warpdecode.server.parsing.syntax import GRANITE_CALLS, RESULT_TOKENS, THINK_CLOSE, THINK_OPEN
from warpdecode.server.prompt.markers import LEADING_REASONING
from warpdecode.server.prompt.served_model import ServedModel
from warpdecode.server.prompt.template import ChatTemplate

# Granite's template says this only when there is no system message.
_GRANITE_INSTRUCTION = (
    "When a tool is required to answer the user's query, "
    f"respond with {GRANITE_CALLS} followed by a JSON list of tools used."
)


def render(chat: Chat, model: ServedModel, *, add_generation_prompt: bool = True) -> str:
    """The prompt's text. Only `model.tokenizer` can read it, since its markers are escaped."""
    if model.template is None:
        raise invalid("messages", "this checkpoint has no chat template; use /v1/completions.")
    messages = with_results_in_order(chat.messages)
    open_reasoning = _open_reasoning(chat) if model.can_think else None
    if open_reasoning is not None:
        messages[-1] = {"role": "assistant", "content": "", "reasoning_content": open_reasoning}
    chat = model.markers.escaped(replace(chat, messages=messages))
    if model.call_syntax is CallSyntax.GRANITE:
        chat = _for_granite(chat, model.template)
    # Templates take user text in a result's tags for no query. Ours come off again after rendering.
    mark = uuid.uuid4().hex
    before, after = RESULT_TOKENS[0] + mark, mark + RESULT_TOKENS[1]
    if not model.template.shows_late_system:
        chat = replace(chat, messages=_for_qwen3_5(chat.messages, before, after))
        if "reasoning_content" in model.template.source:
            chat = replace(chat, messages=list(map(_with_reasoning_apart, chat.messages)))
    if chat.continues_last_message:
        key = "content" if open_reasoning is None else "reasoning_content"
        text = _up_to_the_end_of(key, chat, model.template)
    else:
        text = model.template.render(chat, add_generation_prompt=add_generation_prompt)
    return text.replace(before, "").replace(after, "")


def reply_format(chat: Chat, prompt: str, model: ServedModel) -> ReplyFormat:
    choice = chat.tool_choice
    tools = [] if choice.mode == "none" else chat.tools
    if choice.mode == "required" and not tools:
        raise invalid("tool_choice", "a call cannot be required without tools.")
    chosen = [tool for tool in tools if choice.name in (None, tool.name)]
    if choice.name is not None and not chosen:
        raise invalid("tool_choice", f"there is no tool named {choice.name[:80]!r}.")
    if tools and model.call_syntax is None:
        problem = "the chat template has no tool calls that this server knows"
        raise invalid("tools", f"{problem}; start it with --chat-template or --tool-call-parser.")
    return ReplyFormat(
        _thinking(chat, prompt) if model.can_think else Thinking.NEVER,
        model.call_syntax if tools else None,
        tools,
        allows_several_calls=choice.allows_several and choice.name is None,
        forced_tools=chosen if choice.mode == "required" else [],
    )


def _thinking(chat: Chat, prompt: str) -> Thinking:
    """For a model that can think. Templates switch it off with a block that is already closed."""
    if chat.continues_last_message:
        return Thinking.NEVER if _open_reasoning(chat) is None else Thinking.OPEN
    end = prompt.rstrip()
    if end.endswith(THINK_OPEN):
        return Thinking.OPEN
    return Thinking.NEVER if end.endswith(THINK_CLOSE) else Thinking.MAYBE


def _open_reasoning(chat: Chat) -> str | None:
    """The reasoning so far, if the message to be continued has not got to its answer."""
    if not chat.continues_last_message:
        return None
    last = chat.messages[-1]
    text: str = last["content"].lstrip()
    if text.startswith(THINK_OPEN) and THINK_CLOSE not in text:
        return text.removeprefix(THINK_OPEN)
    return None if text else last.get("reasoning_content")


def _up_to_the_end_of(key: str, chat: Chat, template: ChatTemplate) -> str:
    """A mark shows where the last message's text ends, and keeps its whitespace from a trim."""
    *earlier, last = chat.messages
    mark = uuid.uuid4().hex
    marked = replace(chat, messages=[*earlier, last | {key: last[key] + mark}])
    text, found, _ = template.render(marked, add_generation_prompt=False).partition(mark)
    if not found:
        raise invalid("messages", f"the chat template drops the {key} that is to be continued.")
    return text


def _for_qwen3_5(messages: list[Json], before: str, after: str) -> list[Json]:
    """From Qwen3.5 on, templates take one system message, at the start, and need a user's query.

    A later one stays in place as user text, between `before` and `after`. Moving it up would
    rewrite the cached prefix, and as a query it would make the template drop the reasoning so far.
    """
    leading = [m["content"] for m in takewhile(lambda m: m["role"] == "system", messages)]
    turns = [
        {"role": "user", "content": before + m["content"] + after} if m["role"] == "system" else m
        for m in messages[len(leading) :]
    ]
    if not any(map(is_query, turns)):
        turns.insert(0, {"role": "user", "content": ""})
    return [{"role": "system", "content": "\n".join(leading)}, *turns] if leading else turns


def _with_reasoning_apart(message: Json) -> Json:
    """Qwen3.8 looks for reasoning only in its own field."""
    text = message["content"]
    if message["role"] == "assistant" and (block := LEADING_REASONING.match(text)):
        return {"reasoning_content": block[2]} | message | {"content": text[block.end() :]}
    return message


def is_query(message: Json, *, tags_are_text: bool = False) -> bool:
    text = message["content"].strip()
    is_result = text.startswith(RESULT_TOKENS[0]) and text.endswith(RESULT_TOKENS[1])
    return message["role"] == "user" and (tags_are_text or not is_result)


def _for_granite(chat: Chat, template: ChatTemplate) -> Chat:
    messages = chat.messages
    if "tool_calls" not in template.source:
        messages = [_with_calls_as_text(message) for message in messages]
    if chat.tools and (first := messages[0])["role"] == "system":
        instructed = first | {"content": f"{first['content']}\n\n{_GRANITE_INSTRUCTION}"}
        messages = [instructed, *messages[1:]]
    return replace(chat, messages=messages)


def _with_calls_as_text(message: Json) -> Json:
    if calls := [call["function"] for call in message.get("tool_calls", ())]:
        written = GRANITE_CALLS + json.dumps(calls, ensure_ascii=False)
        return message | {"content": message["content"] + written}
    return message
