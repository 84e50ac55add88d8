"""Turns a validated body into the engine's requests, or refuses it before any reply has begun."""

import hashlib
import uuid
from array import array
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from warpdecode.protocol import GREEDY_BELOW, Request, Sampling, ThinkingBudget
from warpdecode.server.conversation import Chat, Constraint, RawPrompt, ReplyFormat, Thinking
from warpdecode.server.errors import invalid
from warpdecode.server.fields.common import ReplyFields
from warpdecode.server.grammar.reply import reply_grammar
from warpdecode.server.parsing.syntax import CALL_OPEN, GRANITE_CALLS, THINK_CLOSE, THINK_OPEN
from warpdecode.server.prompt.branches import branch_points
from warpdecode.server.prompt.fim import fim_stop_ids
from warpdecode.server.prompt.render import render, reply_format
from warpdecode.server.prompt.served_model import ServedModel
from warpdecode.server.prompt.slices import TooManyTokens, encode_within

MAX_COUNTED_TOKENS = 2**19  # Text that is only counted may well exceed the context.
_BANNED = -100.0  # As a `logit_bias`.


@dataclass(frozen=True, slots=True)
class Job:
    """What the engine is to run for a body. A choice's number is its place in `requests`."""

    body: ReplyFields
    model: ServedModel
    requests: list[Request]
    num_prompt_tokens: int  # A prompt counts once, however many choices share it.
    reply_format: ReplyFormat


def prepare(
    body: ReplyFields,
    source: Chat | list[RawPrompt],
    model: ServedModel,
    schema: Constraint | None = None,  # From the API's own field, if that is not `response_format`.
    *,
    n: int = 1,
    num_logprobs: int | None = None,
    score_prompt: bool = False,
) -> Job:
    """`n` requests for each prompt. Its time grows with the prompt: call it off the event loop."""
    chat = source if isinstance(source, Chat) else None
    if model.seeds and body.seed in (None, -1):
        body = body.model_copy(update={"seed": model.seeds.getrandbits(63)})
    unseeded = _sampling(body, chat, model)
    samplings = [replace(unseeded, seed=_choice_seed(body.seed, choice)) for choice in range(n)]
    stop_ids = _stop_ids(body, model)
    text = render(chat, model) if chat else ""
    reply = reply_format(chat, text, model) if chat else ReplyFormat()
    if (constraint := body.constraint(schema)) and chat and chat.continues_last_message:
        raise invalid(constraint.param, "cannot be used when the reply's start is given.")
    grammar = _grammar(body, constraint, reply, model)
    prediction = _prediction(body, chat, model)
    may_fill = not chat and not body.ignore_eos
    requests = []
    for raw in [text] if isinstance(source, Chat) else source:
        prompt = _tokenize("messages" if chat else "prompt", raw, body, model)
        max_tokens = _fit(body.max_tokens, len(prompt), model.max_model_len)
        shared = partial(
            Request,
            prompt=prompt,
            max_tokens=max_tokens,
            stop_ids=stop_ids | fim_stop_ids(prompt, model.tokenizer) if may_fill else stop_ids,
            min_tokens=min(body.min_tokens, max_tokens),
            num_logprobs=num_logprobs,
            score_prompt=score_prompt,
            grammar=grammar,
            cache_salt=_salt(body, model),
            prediction=prediction,
            thinking_budget=_thinking_budget(chat, reply, model) if chat else None,
            branch_points=branch_points(chat, prompt, model.tokenizer) if chat else (),
        )
        requests += [shared(id=uuid.uuid4().hex, sampling=sampling) for sampling in samplings]
    return Job(body, model, requests, sum(len(request.prompt) for request in requests[::n]), reply)


def encode(text: str, model: ServedModel, *, add_special_tokens: bool) -> list[int]:
    """Tokenize a text that is only counted. Its request has no salt, so it bypasses the cache."""
    limit = max(MAX_COUNTED_TOKENS, model.max_model_len)
    try:
        return encode_within(model.tokenizer, text, limit, add_special_tokens=add_special_tokens)
    except TooManyTokens as error:
        raise TooManyTokens(error.estimate, model.max_model_len) from None


def _salt(body: ReplyFields, model: ServedModel) -> str | None:
    """A cache hit would tell the holder of one key what the holder of another has sent."""
    salt = body.cache_salt
    return salt if model.key_index is None else f"key {model.key_index}, salt {salt!r}"


def _grammar(
    body: ReplyFields, constraint: Constraint | None, reply: ReplyFormat, model: ServedModel
) -> str | None:
    grammar = reply_grammar(reply, constraint, model.tokenizer)
    if grammar and (body.ignore_eos or body.min_tokens):
        param = "ignore_eos" if body.ignore_eos else "min_tokens"
        problem = "a schema or a forced call decides where the reply ends; leave it out."
        raise invalid(param, problem)
    if grammar and not {*body.stop_token_ids} <= {*model.tokenizer.added.values()}:
        raise invalid("stop_token_ids", "beside a schema or a forced call, use stop for text.")
    return grammar


def _tokenize(param: str, raw: RawPrompt, body: ReplyFields, model: ServedModel) -> "array[int]":
    cache, salt, limit = model.token_cache, _salt(body, model), model.max_model_len
    ids = cache.encode(raw, salt, limit, body.add_special_tokens) if isinstance(raw, str) else raw
    if not ids:
        raise invalid(param, "must hold at least one token.")
    if ids is raw or model.tokenizer.max_id >= model.vocab_size:
        check_ids(param, ids, model.vocab_size)
    return array("I", ids)


def _prediction(body: ReplyFields, chat: Chat | None, model: ServedModel) -> list[int]:
    raw = body.prediction.content if body.prediction else []
    param, limit = "prediction.content", model.max_model_len
    if isinstance(raw, str):
        with suppress(TooManyTokens):
            raw = encode_within(model.tokenizer, raw, limit, add_special_tokens=False)
    elif raw and chat:
        raise invalid(param, "must be text. Only /v1/completions takes token ids.")
    if isinstance(raw, str) or len(raw) > limit:
        raise invalid(param, f"must not be longer than the context, {limit} tokens.")
    check_ids(param, raw, model.vocab_size)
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
        raise TooManyTokens(num_prompt_tokens, maximum, max_model_len)
    return room if max_tokens is None else min(max_tokens, room)


def _sampling(body: ReplyFields, chat: Chat | None, model: ServedModel) -> Sampling:
    """With a `tool_choice` of none, the tools stay in the prompt so that its cache still hits."""
    sampling, added = body.sampling(model.default_sampling), model.tokenizer.added
    if chat and chat.tools and chat.tool_choice.mode == "none":
        bans = {added[opener]: _BANNED for opener in added.keys() & {CALL_OPEN, GRANITE_CALLS}}
        sampling = replace(sampling, logit_bias=sampling.logit_bias | bans)
    check_ids("logit_bias", sampling.logit_bias, model.vocab_size)
    if min(sampling.temperature, sampling.top_p) < GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0, top_p=1.0)
    top_k = sampling.top_k if 0 < sampling.top_k < model.vocab_size else 0
    return replace(sampling, top_k=top_k)


def _stop_ids(body: ReplyFields, model: ServedModel) -> frozenset[int]:
    if body.max_tokens is not None and body.min_tokens > body.max_tokens:
        raise invalid("min_tokens", f"must not exceed max_tokens, which is {body.max_tokens}.")
    check_ids("stop_token_ids", body.stop_token_ids, model.vocab_size)
    ids = {*body.stop_token_ids, *(() if body.ignore_eos else model.end_ids)}
    stop_ids = frozenset(token_id for token_id in ids if token_id < model.vocab_size)
    if body.min_tokens and len(stop_ids) == model.vocab_size:
        raise invalid("stop_token_ids", "must leave a token to draw until min_tokens is reached.")
    return stop_ids


def _choice_seed(seed: int | None, choice: int) -> int | None:
    """A seed in [0, 2^63). Adding `choice` instead would repeat the choices of the next seed."""
    if seed is None or seed == -1:  # To vLLM and llama.cpp, -1 means no seed.
        return None
    if choice > 0:
        seed = int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest())
    return seed % 2**63
