from typing import get_args

import httpx
import pytest
import tokenizers

from support.harness import (
    ScriptedEngine,
    byte_tokenizer,
    make_app,
    serve,
    within,
    write_granite_checkpoint,
    write_json,
)
from tests.server.calls import CHAT_TOOLS, written
from warpdecode.options import CallParser, ServerOptions
from warpdecode.protocol import Sampling, StartupError
from warpdecode.server.api import chat, completions
from warpdecode.server.conversation import CallSyntax, Chat
from warpdecode.server.errors import ApiError
from warpdecode.server.prompt.served_model import load_served_model
from warpdecode.server.tokenizer import Detokenizer, Tokenizer

HELLO = {"prompt": "ab", "messages": [{"role": "user", "content": "ab"}]}


def load(folder, **overrides):
    return load_served_model(ServerOptions(folder, "test-model", overrides))


def test_end_tokens_are_the_union_of_every_file(byte_folder):
    write_json(byte_folder / "config.json", {"eos_token_id": 0})
    write_json(byte_folder / "generation_config.json", {"eos_token_id": [2, 3]})
    assert load(byte_folder).end_ids == {0, 2, 3, 257}
    assert load(byte_folder, eos_token_id=[9]).end_ids == {9, 2, 3, 257}


def test_qwen4s_plain_tokenizer_and_template_are_found_in_their_subfolder(byte_folder):
    (compat := byte_folder / "tokenizer-compat").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (byte_folder / name).rename(compat / name)
    write_json(byte_folder / "tokenizer_config.json", {"tokenizer_class": "Qwen4Tokenizer"})
    efforts = "['off', 'low', 'high', 'xhigh']"
    refusal = (
        f"{{% if reasoning_effort not in {efforts} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
    )
    (compat / "chat_template.jinja").write_text(refusal + "{{ reasoning_effort }}")
    model, asked = load(byte_folder), ("none", "minimal", "medium", "max")
    chats = (Chat(HELLO["messages"], {"reasoning_effort": effort}) for effort in asked)
    assert [*map(model.template.render, chats)] == ["off", "low", "high", "xhigh"]
    assert 257 in model.end_ids


def test_end_token_may_be_under_the_text_config(byte_folder):
    write_json(byte_folder / "config.json", {"text_config": {"eos_token_id": 4}})
    assert load(byte_folder).end_ids == {4, 257}


@pytest.mark.parametrize("named", [258, 259])
def test_both_of_qwens_end_tokens_stop_whichever_is_named(byte_folder, named):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    tokenizer.save(str(byte_folder / "tokenizer.json"))
    write_json(byte_folder / "config.json", {"eos_token_id": named})
    write_json(byte_folder / "tokenizer_config.json", {"chat_template": "<|im_end|>"})
    assert load(byte_folder).end_ids == {258, 259}


def test_end_token_may_be_an_object_in_the_special_tokens_map(byte_folder):
    write_json(byte_folder / "tokenizer_config.json", {"eos_token": None})
    write_json(byte_folder / "special_tokens_map.json", {"eos_token": {"content": "<s>"}})
    assert load(byte_folder).end_ids == {256}


def test_generation_config_is_optional_and_can_ask_for_greedy(byte_folder):
    assert load(byte_folder).default_sampling == Sampling()
    write_json(byte_folder / "generation_config.json", {"do_sample": False, "temperature": 0.6})
    assert load(byte_folder).default_sampling == Sampling(temperature=0)


def test_template_file_wins_over_the_config(byte_folder):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]
    write_json(byte_folder / "tokenizer_config.json", {"chat_template": named})
    assert load(byte_folder).template.render(Chat([])) == "config"
    (byte_folder / "chat_template.jinja").write_bytes("\ufeffin\r\nfilé\r\n".encode())
    assert load(byte_folder).template.render(Chat([])) == "in\nfilé"


def test_checkpoint_without_a_template_serves_only_completions(byte_folder):
    engine = ScriptedEngine()
    engine.script = [257]
    with (
        serve(make_app(byte_folder, engine)) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        assert http.post("/v1/completions", json=HELLO).status_code == 200
        refusal = http.post("/v1/chat/completions", json=HELLO)
    assert refusal.status_code == 400 and "no chat template" in refusal.json()["error"]["message"]


def test_only_completions_get_the_tokenizers_bos_and_nothing_is_cut_or_padded(byte_folder):
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(byte_folder / "tokenizer.json"))
    (byte_folder / "chat_template.jinja").write_text("{{ messages[0].content + eos_token }}")

    def prompt(api, **fields):
        job, _ = api.accept(HELLO | fields, within(load(byte_folder)))
        return list(job.requests[0].prompt)

    assert prompt(completions) == [256, 64, 65]
    assert prompt(completions, add_special_tokens=False) == [64, 65]
    assert prompt(chat) == [64, 65, 257]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("config.json", None, "is missing"),
        ("tokenizer.json", None, "is missing, and tokenizer-compat/ has none"),
        ("tokenizer.json", b'{"version": "1.', "not a usable tokenizer.* cut off"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("chat_template.jinja", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", b'{"chat_template": 5}', "not text"),
        ("config.json", b'{"eos_token_id": "</s>"}', "eos_token_id"),
        ("generation_config.json", b"{", "not valid JSON.* cut off"),
        ("generation_config.json", b'{"top_p": 8}', "top_p"),
        ("chat_template.jinja", b"{% for %}", "line 1 of the chat template"),
        ("chat_template.jinja", b"", "empty"),
        ("chat_template.jinja", b"\xe9", "not UTF-8"),
    ],
)
def test_missing_or_damaged_file_is_named(byte_folder, name, content, problem):
    path = byte_folder / name
    path.unlink(missing_ok=True)
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=problem) as raised:
        make_app(byte_folder, ScriptedEngine())
    assert str(path) in str(raised.value) and "\n" not in str(raised.value)


def test_dangling_link_is_not_taken_for_an_absent_file(byte_folder):
    (byte_folder / "generation_config.json").symlink_to("blob")
    with pytest.raises(
        StartupError, match=r"generation_config\.json is missing: it is a link to blob"
    ):
        load(byte_folder)


def test_a_tokenizer_that_is_not_byte_level_decodes_in_context():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "c": 2}, "c"))
    backend.decoder = tokenizers.decoders.Metaspace()
    detokenizer = Detokenizer(Tokenizer(backend.to_str()), skip_special_tokens=True)
    assert [detokenizer.add(token) for token in (0, 1, 99, 2, 0)] == ["a", " b", "", "c", " a"]


def test_flags_override_the_template_and_what_it_implies(byte_folder):
    def load_with(**options):
        return load_served_model(ServerOptions(byte_folder, "test-model", **options))

    (byte_folder / "chat_template.jinja").write_text("<tool_call>")
    (path := byte_folder / "mine.jinja").write_text("mine")
    model = load_with(chat_template=path)
    assert (model.template.render(Chat([])), model.can_think) == ("mine", False)
    for api, fields in [(chat, {"tools": CHAT_TOOLS}), (completions, {"suffix": "a"})]:
        with pytest.raises(ApiError, match=f"^{min(fields)}: "):
            api.accept(HELLO | fields, within(model))
    model = load_with(tool_call_parser="qwen3_coder", reasoning_parser="deepseek_r1")
    assert (model.call_syntax, model.can_think) == (CallSyntax.XML, True)
    assert all(load_with(tool_call_parser=name).call_syntax for name in get_args(CallParser))
    with pytest.raises(StartupError, match=r"absent\.jinja is missing"):
        load_with(chat_template=byte_folder / "absent.jinja")


def test_granites_special_tokens_mark_calls_and_gaps(tmp_path):
    folder, engine = write_granite_checkpoint(tmp_path), ScriptedEngine()
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine.set_context(4096)
    engine.script = tokenizer.encode(
        f"{written(CallSyntax.GRANITE, ('now', {}))}<|end_of_text|>"
    ).ids
    with (
        serve(make_app(folder, engine)) as server,
        httpx.Client(base_url=server.url, trust_env=False) as http,
    ):
        reply = http.post("/v1/chat/completions", json=HELLO | {"tools": CHAT_TOOLS}).json()
        http.post("/v1/completions", json=HELLO | {"suffix": "c"})
    message = reply["choices"][0]["message"]
    assert message["content"] is None
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "now", "arguments": "{}"}
    ]
    assert (
        engine.requests[1].prompt == tokenizer.encode("<fim_prefix>ab<fim_suffix>c<fim_middle>").ids
    )


def test_marker_is_escaped_even_if_the_tokenizer_matches_it_after_normalizing():
    backend = byte_tokenizer()
    backend.add_special_tokens([tokenizers.AddedToken("<turn>", special=True, normalized=True)])
    tokenizer = Tokenizer(backend.to_str())
    text = "<turn>" + tokenizer.escaper(tokenizer.special)("<turn>")
    expected = [258, *byte_tokenizer().encode("<turn>").ids]
    assert tokenizer.encode(text, add_special_tokens=False) == expected
