"""Turns a `Conversation` into the engine's requests, or refuses it before any reply has begun."""

import hashlib
import uuid
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from warpdecode.protocol import GREEDY_BELOW, EngineInfo, Request, Sampling, ThinkingBudget
from warpdecode.server.conversation import Chat, Conversation, Job, RawPrompt, ReplyFormat, Thinking
from warpdecode.server.errors import ApiError, invalid
from warpdecode.server.grammar.reply import reply_grammar
from warpdecode.server.parsing.syntax import CALL_OPEN, GRANITE_CALLS, THINK_CLOSE, THINK_OPEN
from warpdecode.server.prompt.branches import branch_points
from warpdecode.server.prompt.render import render, reply_format
from warpdecode.server.prompt.served_model import ServedModel
from warpdecode.server.prompt.slices import TooManyTokens, encode_within

MAX_COUNTED_TOKENS = 2**19  # Text that is only counted may well exceed the context.
_BANNED = -100.0  # As a `logit_bias`.


def prepare(conversation: Conversation, model: ServedModel, info: EngineInfo) -> Job:
    """Its time grows with the prompt, so call it off the event loop."""
    chat = conversation.source if isinstance(conversation.source, Chat) else None
    sampling = _engine_sampling(_without_calls(conversation.sampling, chat, model), info.vocab_size)
    stop_ids = _stop_ids(conversation, model, info.vocab_size)
    raw_prompts, reply = _raw_prompts(conversation.source, model)
    grammar = _grammar(conversation, reply, model)
    prediction = _prediction(conversation, model, info)
    may_fill = not chat and not conversation.ignore_eos
    requests = []
    num_prompt_tokens = 0
    for raw in raw_prompts:
        prompt = _tokenize(raw, conversation, model, info)
        max_tokens = _fit(conversation.max_tokens, len(prompt), info.max_model_len)
        num_prompt_tokens += len(prompt)
        shared = Request(
            id="",
            prompt=prompt,
            max_tokens=max_tokens,
            stop_ids=stop_ids | model.filling.stop_ids(prompt) if may_fill else stop_ids,
            min_tokens=min(conversation.min_tokens, max_tokens),
            num_logprobs=conversation.num_logprobs,
            score_prompt=conversation.score_prompt,
            grammar=grammar,
            cache_salt=_salt(conversation, model),
            prediction=prediction,
            thinking_budget=_thinking_budget(chat, reply, model) if chat else None,
            branch_points=branch_points(chat, prompt, model.tokenizer) if chat else (),
        )
        for choice in range(conversation.num_choices):
            seeded = replace(sampling, seed=_choice_seed(sampling.seed, choice))
            requests.append(replace(shared, id=uuid.uuid4().hex, sampling=seeded))
    return Job(conversation, requests, num_prompt_tokens, reply)


def encode(
    text: str, model: ServedModel, info: EngineInfo, *, add_special_tokens: bool
) -> list[int]:
    """Tokenize a text that is only counted. Its request has no salt, so it bypasses the cache."""
    limit = max(MAX_COUNTED_TOKENS, info.max_model_len)
    try:
        return encode_within(model.tokenizer, text, limit, add_special_tokens=add_special_tokens)
    except TooManyTokens as error:
        raise _overflow(error.estimate, info.max_model_len, info.max_model_len) from None


def _salt(conversation: Conversation, model: ServedModel) -> str | None:
    """A cache hit would tell the holder of one key what the holder of another has sent."""
    salt = conversation.cache_salt
    return salt if model.key_index is None else f"key {model.key_index}, salt {salt!r}"


def _raw_prompts(
    source: Chat | list[RawPrompt], model: ServedModel
) -> tuple[list[RawPrompt], ReplyFormat]:
    if isinstance(source, Chat):
        text = render(source, model)
        return [text], reply_format(source, text, model)
    return source, ReplyFormat()


def _grammar(conversation: Conversation, reply: ReplyFormat, model: ServedModel) -> str | None:
    source, constraint = conversation.source, conversation.constraint
    if constraint and isinstance(source, Chat) and source.continues_last_message:
        raise invalid(constraint.param, "cannot be used when the reply's start is given.")
    grammar = reply_grammar(reply, constraint, model.tokenizer)
    if grammar and (conversation.ignore_eos or conversation.min_tokens):
        param = "ignore_eos" if conversation.ignore_eos else "min_tokens"
        problem = "a schema or a forced call decides where the reply ends; leave it out."
        raise invalid(param, problem)
    if grammar and not {*conversation.stop_token_ids} <= {*model.tokenizer.added.values()}:
        raise invalid("stop_token_ids", "beside a schema or a forced call, use stop for text.")
    return grammar


def _tokenize(
    raw: RawPrompt, conversation: Conversation, model: ServedModel, info: EngineInfo
) -> list[int]:
    param = "messages" if isinstance(conversation.source, Chat) else "prompt"
    may_be_outside = not isinstance(raw, str) or model.tokenizer.max_id >= info.vocab_size
    if isinstance(raw, str):
        salt, limit = _salt(conversation, model), info.max_model_len
        try:
            raw = model.token_cache.encode(raw, salt, limit, conversation.add_special_tokens)
        except TooManyTokens as error:
            raise _overflow(error.estimate, limit, limit) from None
    if not raw:
        raise invalid(param, "must hold at least one token.")
    if may_be_outside:
        check_ids(param, raw, info.vocab_size)
    return raw


def _prediction(conversation: Conversation, model: ServedModel, info: EngineInfo) -> list[int]:
    param, raw, limit = "prediction.content", conversation.prediction or [], info.max_model_len
    if isinstance(raw, str):
        with suppress(TooManyTokens):
            raw = encode_within(model.tokenizer, raw, limit, add_special_tokens=False)
    elif raw and isinstance(conversation.source, Chat):
        raise invalid(param, "must be text. Only /v1/completions takes token ids.")
    if isinstance(raw, str) or len(raw) > limit:
        raise invalid(param, f"must not be longer than the context, {limit} tokens.")
    check_ids(param, raw, info.vocab_size)
    return raw


def _thinking_budget(chat: Chat, reply: ReplyFormat, model: ServedModel) -> ThinkingBudget | None:
    budget, added = chat.max_reasoning_tokens, model.tokenizer.added
    if budget is None or reply.thinking is Thinking.NEVER:
        return None
    if not added.keys() >= {THINK_OPEN, THINK_CLOSE}:
        problem = f"this model's reasoning cannot be bounded, since {THINK_CLOSE} is not one token."
        raise invalid("thinking_token_budget", problem)
    open_id = None if reply.thinking is Thinking.OPEN else added[THINK_OPEN]
    return ThinkingBudget(budget, open_id, added[THINK_CLOSE])


def _without_calls(sampling: Sampling, chat: Chat | None, model: ServedModel) -> Sampling:
    """With a `tool_choice` of none, the tools stay in the prompt so that its cache still hits."""
    if not (chat and chat.tools and chat.tool_choice.mode == "none"):
        return sampling
    added = model.tokenizer.added
    bans = {added[opener]: _BANNED for opener in added.keys() & {CALL_OPEN, GRANITE_CALLS}}
    return replace(sampling, logit_bias=sampling.logit_bias | bans)


def check_ids(param: str, token_ids: Collection[int], vocab_size: int) -> None:
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        if not 0 <= token_id < vocab_size:
            problem = f"token id {token_id} is outside the vocabulary, 0 to {vocab_size - 1}."
            raise invalid(param, problem)


def _fit(max_tokens: int | None, num_prompt_tokens: int, max_model_len: int) -> int:
    """Clamp the reply to the room left: agents ask for far more than they expect to get."""
    room = max_model_len - num_prompt_tokens
    if room < 0 or (room == 0 and max_tokens != 0):
        maximum = max_model_len if room < 0 else max_model_len - 1
        raise _overflow(num_prompt_tokens, maximum, max_model_len)
    return room if max_tokens is None else min(max_tokens, room)


def _overflow(num_tokens: int, maximum: int, max_model_len: int) -> ApiError:
    """Coding tools look for this code and these two phrases, and then compact their history."""
    return ApiError(
        f"prompt is too long: {num_tokens} tokens > {maximum} maximum. "
        f"This model's maximum context length is {max_model_len} tokens.",
        code="context_length_exceeded",
    )


def _engine_sampling(sampling: Sampling, vocab_size: int) -> Sampling:
    check_ids("logit_bias", sampling.logit_bias, vocab_size)
    if min(sampling.temperature, sampling.top_p) < GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    return replace(sampling, top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0)


def _stop_ids(conversation: Conversation, model: ServedModel, vocab_size: int) -> frozenset[int]:
    check_ids("stop_token_ids", conversation.stop_token_ids, vocab_size)
    ids = {*conversation.stop_token_ids, *(() if conversation.ignore_eos else model.end_ids)}
    stop_ids = frozenset(token_id for token_id in ids if token_id < vocab_size)
    if conversation.min_tokens and len(stop_ids) == vocab_size:
        raise invalid("stop_token_ids", "must leave a token to draw until min_tokens is reached.")
    return stop_ids


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """A seed in [0, 2^63). Adding `choice` instead would repeat the choices of the next seed."""
    if seed is None or seed == -1:  # To vLLM and llama.cpp, -1 means no seed.
        return None
    if choice > 0:
        seed = int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest())
    return seed % 2**63
