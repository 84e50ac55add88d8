"""From tokens to text: whole characters, stop strings and stop tokens."""

import random

import pytest

from support.harness import END_OF_TEXT, IM_END, IM_START, PADDING_ID, VOCAB_SIZE, events
from warpdecode.server.parsing.sequence import StopScanner
from warpdecode.server.tokenizer import Detokenizer


@pytest.fixture(params=[1, 3])
def generate(request, http, engine):
    """Return (text, finish reason, number of tokens), which streaming must not change."""
    engine.tokens_per_delta = request.param

    def run(script, **fields):
        engine.script = [step for token_id in script for step in (token_id, 0.001)]
        body = {"prompt": "x", "max_tokens": len(script), **fields}
        whole = http.post("/v1/completions", json=body).json()
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, usage, _ = events(http.post("/v1/completions", json=body))
        [choice] = whole["choices"]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
        assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
        assert usage["usage"] == whole["usage"]
        return choice["text"], choice["finish_reason"], whole["usage"]["completion_tokens"]

    return run


@pytest.mark.parametrize("text", ["鬱蒼 🦩👩‍👩‍👧 é", "a\u2028b\u0085c\u2029d\r\n\ne"])
def test_split_characters_and_line_breaks_arrive_whole(generate, ids, text):
    assert generate(ids(text))[0] == text


def test_reply_cut_inside_a_character_ends_in_a_replacement(generate, ids):
    assert generate(ids("a", "🦩")[:-1])[0] == "a\ufffd"


def test_padding_and_special_tokens_have_no_text(generate, ids):
    script = [*ids("a"), PADDING_ID, IM_START, *ids("<think>", "b")]
    assert generate(script) == ("a<think>b", "length", 5)
    assert generate(script, skip_special_tokens=False)[0] == "a<|im_start|><think>b"


@pytest.mark.parametrize(
    ("pieces", "fields", "expected"),
    [
        (["one", " two", " three", " four"], {"stop": "wo th"}, ("one t", "stop", 3)),
        (["one", " three", " four"], {"stop": ["ee", "th"]}, ("one ", "stop", 2)),
        (["a", "a", "a", "b", "c"], {"stop": "aab"}, ("a", "stop", 4)),
        (["one", " two"], {"stop": "two"}, ("one ", "stop", 2)),
        (["one", " two"], {"stop": " two three"}, ("one two", "length", 2)),
        (["one", " two", "<|im_end|>"], {"stop": " two three"}, ("one two", "stop", 3)),
        (["one", " two"], {"stop": ["", "x"]}, ("one two", "length", 2)),
        (["one", "<|im_start|>", " two"], {"stop": "<|im_start|>"}, ("one", "stop", 2)),
        (["a", ".", "b", ".", "c"], {"stop": ".", "min_tokens": 2}, ("a.b", "stop", 4)),
        (["a", "b", "c", "d"], {"stop": "bc", "min_tokens": 2}, ("a", "stop", 3)),
        (["a", ".", "b"], {"stop_token_ids": [13]}, ("a", "stop", 2)),
        (["a", ".", "b"], {"stop_token_ids": [13], "ignore_eos": True}, ("a", "stop", 2)),
        (["a", "<|im_end|>", "b"], {"ignore_eos": True}, ("ab", "length", 3)),
    ],
)
def test_stopping(generate, ids, pieces, fields, expected):
    assert generate(ids(*pieces), **fields) == expected


@pytest.mark.parametrize("end_id", [IM_END, END_OF_TEXT])
def test_every_end_token_stops(generate, ids, end_id):
    assert generate([*ids("a"), end_id, *ids("b")]) == ("a", "stop", 2)


def test_stop_string_aborts_its_choice_while_the_others_run_on(http, engine, ids):
    scripts = iter([ids("a", ".", "b"), [*ids("c"), 0.1, *ids("d"), IM_END]])
    engine.script = lambda request: next(scripts)
    body = {"prompt": "x", "n": 2, "stop": ".", "return_token_ids": True, "logprobs": 0}
    first, second = http.post("/v1/completions", json=body).json()["choices"]
    assert (first["text"], second["text"]) == ("a", "cd")
    assert (first["token_ids"], first["logprobs"]["tokens"]) == (ids("a", "."), ["a", "."])
    assert engine.aborted == [engine.requests[0].id]


def test_scanner_holds_back_only_what_could_become_a_match():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    for _ in range(2000):
        stops = [word(6) for _ in range(rng.randint(1, 3))]
        scanner, seen, delivered = StopScanner(stops), "", ""
        while not scanner.match and len(seen) < 30:
            seen += (piece := word(4))
            delivered += scanner.add(piece, may_stop=True)
            matches = [seen.find(stop) for stop in stops if stop in seen]
            tails = [i for i in range(len(seen) + 1) if any(s.startswith(seen[i:]) for s in stops)]
            assert bool(scanner.match) == bool(matches)
            assert delivered == seen[: min(matches or tails)]


@pytest.mark.parametrize("skip", [True, False])
def test_any_tokens_decode_as_the_library_decodes_them(tokenizer, qwen, skip):
    rng = random.Random(0)
    ranges = [range(256), range(VOCAB_SIZE), range(END_OF_TEXT, END_OF_TEXT + 40)]
    token_ids = [rng.choice(rng.choice(ranges)) for _ in range(30_000)]
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip)
    text = "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()
    assert text == qwen.decode(token_ids, skip_special_tokens=skip)


def test_broken_characters_are_not_held_back_to_be_decoded_again(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=True)
    texts = [detokenizer.add(token) for token in [ids("🦩")[0], PADDING_ID] * 3]
    assert texts == ["", "", "\ufffd", "", "\ufffd", ""]
