"""A later turn tokenizes only what is new, and gets the ids of a cold run."""

import random
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from support import harness
from tests.server.apis import BODY, every_api
from warpdecode.options import ServerOptions
from warpdecode.server.api import chat
from warpdecode.server.errors import ApiError
from warpdecode.server.http.auth import KeyGuard
from warpdecode.server.prompt import token_cache
from warpdecode.server.prompt.served_model import load_served_model
from warpdecode.server.prompt.slices import TooManyTokens
from warpdecode.server.prompt.token_cache import TokenCache
from warpdecode.server.tokenizer import Tokenizer

TAGS = ["<|im_start|>", "<|im_end|>", "<think>", "<s>", "<a>"]
PIECES = [*" \n<>_e\u0301\u0338鬱🦩aZ1", "  ", "'s", "<|im_", "<A>", " <a>a", *TAGS, *TAGS]
# What to change in a tokenizer that has a token for each byte.
VARIANTS = {
    "plain": {},
    "lstrip": {"added": [AddedToken("<a>", lstrip=True)]},
    "rstrip": {"added": [AddedToken("<a>", rstrip=True)]},
    "single word": {"added": [AddedToken(t, single_word=True) for t in ("<a>", "Z")]},
    "tag inside a token": {"added": ["<a>", AddedToken("a<a>", normalized=False)]},
    "token ends in a tag": {"added": [AddedToken(" <", normalized=False), "<a>"]},
    "longer tag strips": {"added": ["<a>", AddedToken("<a>a", lstrip=True, normalized=False)]},
    "normalized": {"added": ["<a>", "az", "é"], "normalizer": normalizers.Lowercase()},
    "NFC": {"added": ["<a>", "é"], "normalizer": normalizers.NFC()},
    "strip": {"normalizer": normalizers.Strip()},
    "prepend": {"normalizer": normalizers.Prepend("_")},
    "prefix space": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "first word": {"pre_tokenizer": pre_tokenizers.Metaspace("_", prepend_scheme="first")},
    "adds tokens": {
        "post_processor": processors.TemplateProcessing(
            "<s> $A </s>", special_tokens=[("<s>", 256), ("</s>", 257)]
        )
    },
}


def small_tokenizer(added=(), **steps):
    backend = harness.byte_tokenizer()
    for name, step in steps.items():
        setattr(backend, name, step)
    backend.add_tokens(list(added))
    return Tokenizer(backend.to_str())


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(token_cache, "_MIN_PIECE_LENGTH", 6)


def play_sessions(tokenizer, cache, seed, num_turns=150):
    """Three sessions take turns to grow, rewind, be edited and fork. Some text is escaped."""
    rng, escape = random.Random(seed), tokenizer.escaper(tokenizer.markers)
    sessions = [[], [], []]
    for _ in range(num_turns):
        parts, new = rng.choice(sessions), "".join(rng.choices(PIECES, k=rng.randrange(12)))
        place = rng.randint(0, len(parts))
        match rng.randrange(10):
            case 0:
                del parts[place:]
            case 1:
                parts[place : place + 1] = [new]
            case 2:
                parts[:] = rng.choice(sessions)
            case kind:
                parts.append(escape(new) if kind == 3 else new)
        text, adds = "".join(parts), rng.random() < 0.3
        ids = cache.encode(text, rng.choice([None, "a"]), 10**6, add_special=adds)
        assert ids.tolist() == tokenizer.encode(text, add_special_tokens=adds), text
        del ids[:]  # The caller owns them.


def test_qwens_ids_are_those_of_a_cold_run(tokenizer, short_pieces):
    play_sessions(tokenizer, TokenCache(tokenizer), seed=0, num_turns=400)


@pytest.mark.parametrize("name", VARIANTS)
def test_any_tokenizers_ids_are_those_of_a_cold_run(short_pieces, name):
    tokenizer = small_tokenizer(**VARIANTS[name])
    assert tokenizer.clean_cut.match("<s>") or name == "token ends in a tag"
    play_sessions(tokenizer, TokenCache(tokenizer), seed=name)


def test_threads_share_a_cache_that_keeps_evicting(short_pieces):
    tokenizer, interval_s = small_tokenizer(), sys.getswitchinterval()
    cache = TokenCache(tokenizer, max_bytes=5000)
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda seed: play_sessions(tokenizer, cache, seed, 60), [0, 0, 1, 1]))
    finally:
        sys.setswitchinterval(interval_s)
    num_used = sum(token_cache._ENTRY_BYTES + 4 * len(piece) for piece in cache._pieces.values())
    assert cache._num_free_bytes == 5000 - num_used >= 0


def prompt_of(name, num_pieces=4):
    return f"<s>{name:1100}" * num_pieces + "<s>"


@pytest.fixture
def cost(lengths):
    """The characters that a prompt has tokenized, with room for 10 pieces of `prompt_of`."""
    cache = TokenCache(small_tokenizer(), max_bytes=50_000)

    def cost(text, limit=10**6):
        lengths.clear()
        with suppress(TooManyTokens):
            cache.encode(text, None, limit, add_special=False)
        return sum(lengths)

    return cost


def test_the_least_recently_used_go_first(cost):
    whole = len(prompt_of("a"))
    assert [cost(prompt_of(name)) for name in "abaca"] == [whole, whole, 3, whole, 3]
    assert cost(prompt_of("b")) > 1100


def test_a_piece_is_found_only_after_the_same_text(cost):
    cost(prompt_of("a", 1) + prompt_of("secret"))
    assert cost(other := prompt_of("b", 1) + prompt_of("secret")) == len(other)


@pytest.mark.parametrize(
    ("unit", "count"),
    [(f"<s>{1:1100}", 20), ("<s>b", 10**6), (" a", 10**6)],
    ids=["barely", "many", "one"],
)
def test_a_prompt_that_is_too_long_is_cut_short_and_evicts_nothing(cost, unit, count):
    cost(prompt_of("a"))
    assert cost(unit * count, limit=20_000) < 2**17
    assert cost(prompt_of("a")) == 3


def test_its_memory_is_within_its_bound(short_pieces):
    cache = TokenCache(small_tokenizer(), max_bytes=100_000)
    tracemalloc.start()
    try:
        for number in range(60):
            cache.encode(f"<s>{number:9}" * 20, None, 10**6, add_special=False)
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 50_000 < used < 100_000


def test_text_with_an_id_that_the_model_lacks_is_refused_from_the_cache_too(model, short_pieces):
    info = replace(harness.ScriptedEngine().info, vocab_size=harness.IM_END)
    for _ in range(2):
        with pytest.raises(ApiError, match="outside the vocabulary"):
            chat.accept(BODY, harness.within(model, info))


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    engine, folder = harness.ScriptedEngine(), tmp_path_factory.mktemp("granite")
    harness.write_granite_checkpoint(folder)
    engine.set_context(2**14)
    app = KeyGuard(harness.make_app(folder, engine), ["alice", "bob"])
    with harness.serve(app) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
        yield http


@every_api
def test_only_the_same_key_and_salt_skip_the_history(keyed, lengths, route):
    history = [{"role": "user", "content": f"{route:5000}"}]

    def is_hit(key, path=route, **fields):
        lengths.clear()
        history.extend({"role": role, "content": "More"} for role in ("assistant", "user"))
        body = dict.fromkeys(BODY, history) | {"max_tokens": 1} | fields
        keyed.post(path, json=body, headers={"x-api-key": key}).raise_for_status()
        return sum(lengths) < 5000

    for expected in (False, True):
        for key in ("alice", "bob"):
            assert is_hit(key) == expected
            assert is_hit(key, cache_salt="x") == expected
            assert is_hit(key, cache_salt="None") == expected
    assert not is_hit("alice", "/tokenize") and not is_hit("alice", "/v1/messages/count_tokens")


@pytest.mark.parametrize("enabled", [True, False])
def test_it_is_off_with_the_prefix_cache(qwen_folder, lengths, enabled):
    options = ServerOptions(qwen_folder, "m", enable_prefix_caching=enabled)
    cache = load_served_model(options).token_cache
    for _ in range(2):
        lengths.clear()
        cache.encode("word " * 1000 + "<|im_start|>more", None, 10_000, add_special=False)
    assert (sum(lengths) < 5000) == enabled
