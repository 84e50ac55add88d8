"""Long texts get the ids of one call, and tokenizing stops at the limit."""

import random

import pytest

from warpdecode.server.prompt import slices
from warpdecode.server.prompt.slices import TooManyTokens, encode_within

PIECES = [*" \n\t,'_.é\u0301鬱🦩aZ1", "  ", "\r\n", "'s", "the", "<|im_end|>", "<think>", "=" * 70]


def test_any_text_gets_the_ids_of_one_call(tokenizer, qwen, monkeypatch, lengths):
    monkeypatch.setattr(slices, "SLICE_LENGTH", 160)
    rng, escape, num_single_passes = random.Random(0), tokenizer.escaper(["<think>"]), 0
    for _ in range(400):
        pieces = PIECES if rng.random() < 0.3 else [*PIECES[:-1], *["a ", "1,", "Z\n"] * 3]
        text = "".join(rng.choices(pieces, k=400))
        expected = qwen.encode(text).ids
        lengths.clear()
        assert encode_within(tokenizer, text, len(expected), add_special_tokens=True) == expected
        num_single_passes += sum(lengths) == len(text)
        expected = tokenizer.encode(escape(text), add_special_tokens=False)
        assert encode_within(tokenizer, escape(text), 10**6, add_special_tokens=False) == expected
    assert 200 < num_single_passes < 400


@pytest.mark.parametrize("unit", ["1,", "🦩", "7"])
def test_dense_text_is_tokenized_only_up_to_the_limit(tokenizer, lengths, unit):
    with pytest.raises(TooManyTokens):
        encode_within(tokenizer, unit * 500_000, 100_000, add_special_tokens=False)
    assert sum(lengths) < 100_000 + 2**16


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/tokenize"])
def test_ten_million_spaces_are_refused_though_their_tokens_would_fit(http, engine, lengths, route):
    engine.set_context(262_144)
    response = http.post(route, json={"messages": [{"role": "user", "content": " " * 10**7}]})
    assert response.status_code == 400 and str(slices.MAX_RUN) in response.text
    assert sum(lengths) < 2 * slices.MAX_RUN
