"""/tokenize and /detokenize, in vLLM's shapes."""

from pydantic import Field

from warpdecode.server.api.chat import ChatFields
from warpdecode.server.body import Fields, validate
from warpdecode.server.conversation import Json, ToolChoice
from warpdecode.server.errors import invalid
from warpdecode.server.prompt.prepare import MAX_COUNTED_TOKENS, check_ids, encode
from warpdecode.server.prompt.render import render
from warpdecode.server.prompt.served_model import ServedModel


class TokenizeTextBody(Fields):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatFields):
    add_special_tokens: bool = False
    return_token_strs: bool = False


class DetokenizeBody(Fields):
    tokens: list[int] = Field(max_length=MAX_COUNTED_TOKENS, fail_fast=True)


def tokenize(payload: Json, model: ServedModel) -> Json:
    body: TokenizeTextBody | TokenizeChatBody
    if payload.get("messages") is None:
        body = validate(TokenizeTextBody, payload)
        text = body.prompt
    else:
        if payload.get("chat_template") is not None:
            raise invalid("chat_template", "a request cannot set it.")
        body = validate(TokenizeChatBody, payload)
        chat = body.chat(payload, ToolChoice())
        text = render(chat, model, add_generation_prompt=body.add_generation_prompt is not False)
    ids = encode(text, model, add_special_tokens=body.add_special_tokens)
    return {
        "count": len(ids),
        "max_model_len": model.max_model_len,
        "tokens": ids,
        "token_strs": list(map(model.tokenizer.spelling, ids)) if body.return_token_strs else None,
    }


def detokenize(payload: Json, model: ServedModel) -> Json:
    ids = validate(DetokenizeBody, payload).tokens
    check_ids("tokens", ids, model.vocab_size)
    return {"prompt": model.tokenizer.decode(ids)}
