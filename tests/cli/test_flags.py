"""Command lines and config files that were written for vLLM or SGLang."""

import importlib.metadata
import json
import os
import shlex

import pytest
from typer.testing import CliRunner

from support import harness
from tests.cli.test_operations import COMPLETIONS, Engine, served
from warpdecode.cli import hub, main, serve
from warpdecode.cli.flags import ROWS
from warpdecode.options import ServerOptions
from warpdecode.protocol import StartupError

YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}'


@pytest.fixture
def run(qwen, monkeypatch, tmp_path):
    """Return the options that a line would start with, or else the error that it prints."""
    seen = []

    async def run_server(options, engine_options, _):
        seen.append(vars(options) | vars(engine_options))

    def run(line, config=b""):
        (path := tmp_path / "config.yaml").write_bytes(config.replace(b"MODEL", bytes(qwen)))
        words = shlex.split(line.replace("MODEL", str(qwen)).replace("FILE", str(path)))
        result = CliRunner().invoke(main.app, ["serve", *words], catch_exceptions=False)
        assert result.exit_code == (0 if seen else 2)
        return seen.pop() if seen else result.output.splitlines()[-1]

    monkeypatch.setattr(serve, "run_server", run_server)
    monkeypatch.delenv("WARPDECODE_API_KEY", raising=False)
    return run


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-model-len 128k", {"max_model_len": 128_000}),
        ("--max_model_len=128K", {"max_model_len": 131_072}),
        ("--context-length 32.3k", {"max_model_len": 32_300}),
        ("--max-model-len auto", {"max_model_len": None}),
        ("--max-model-len -1", {"max_model_len": None}),
        ("--max-num-batched-tokens 16K", {"max_num_batched_tokens": 16_384}),
        ("--kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("--quantization modelopt_fp4", {"quantization": "nvfp4"}),
        ("--served-model-name a b", {"served_model_name": "a", "model_aliases": ("b",)}),
        ("--api-key -k_1 k=2 --api-key k3", {"api_keys": ("-k_1", "k=2", "k3")}),
        ("--tp 2", {"tensor_parallel_size": 2}),
        ("--mem-fraction-static .8", {"gpu_memory_utilization": 0.8}),
        ("--disable-cuda-graph", {"enforce_eager": True}),
        ("--enable-prefix-caching=False", {"enable_prefix_caching": False}),
        ("--seed 0", {"seed": 0}),
        ("--disable-custom-all-reduce", {"disable_custom_all_reduce": True}),
        ("""--override-generation-config '{"top_k": 2}'""", {"generation_config": {"top_k": 2}}),
        ("""--default-chat-template-kwargs '{"a": 1}'""", {"template_kwargs": {"a": 1}}),
        (
            f"""--rope-scaling '{YARN}' --hf-overrides '{{"rope_theta": 9}}'""",
            {"hf_overrides": {"rope_scaling": json.loads(YARN), "rope_theta": 9}},
        ),
    ],
)
def test_a_flag_that_means_something_here_sets_it_and_nothing_else(run, flags, expected):
    assert run(f"MODEL {flags}") == run("MODEL") | expected


@pytest.mark.parametrize("model", ["--model MODEL", "--model=MODEL", "--model-path MODEL", "MODEL"])
def test_the_model_may_be_a_flag_or_follow_a_key(run, model):
    assert run(f"--api-key a b {model} --port 1") == run("MODEL --port 1 --api-key a b")


def test_a_flag_that_cannot_change_replies_is_logged_and_changes_nothing(run, caplog):
    flags = [
        *("--enable-reasoning", "--language-model-only", "--enable-expert-parallel"),
        *("--trust-remote-code", "--disable-log-requests", "--swap-space 16"),
        *("--distributed-executor-backend mp", "--enable-chunked-prefill", "--async-scheduling"),
        *("--no-async-scheduling", "--enable-prompt-tokens-details", "--quantization modelopt"),
        "--limit-mm-per-prompt.image 0",
        "--speculative-algorithm NEXTN",
    ]
    assert run(f"{' '.join(flags)} MODEL") == run("MODEL")
    for flag, line in zip(flags, caplog.messages, strict=True):
        assert line.startswith(flag.split()[0]) and "has no effect" in line
    assert "--max-draft-tokens" in caplog.messages[-1]


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("""--speculative-config '{"method": "mtp", "num_speculative_tokens": 2}'""", 2),
        ("""-sc '{"method": "qwen3_next_mtp", "model": "org/name"}'""", 63),
        ("-sc.method qwen3_5_mtp --speculative_config.num_speculative_tokens=4", 4),
        ("--config FILE", 3),
        ("--config FILE --max-draft-tokens 9", 9),
    ],
)
def test_a_speculative_config_for_mtp_bounds_the_drafts(run, caplog, flags, count):
    config = b"speculative_config:\n  method: mtp\n  num_speculative_tokens: 3"
    assert run(f"{flags} MODEL", config) == run("MODEL") | {"max_draft_tokens": count}
    assert "only num_speculative_tokens" in caplog.text


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--pipeline-parallel-size 2", "Use -tp"),
        ("--generation-config vllm", "Use --override-generation-config"),
        ("--kv-cache-dtype fp8_e5m2", "'fp8'"),
        ("""-sc '{"method": "ngram"}'""", "n-gram lookup both draft with no flag"),
        ("""-sc '{"model": "org/draft"}'""", "only the method mtp"),
        ("--speculative-config.method eagle3", "only the method mtp"),
        ("--speculative-config mtp", "must be a JSON object"),
        ("--speculative-config [1]", "must be a JSON object"),
        ("-sc.num_speculative_tokens many", "--max-draft-tokens"),
        ("--dtype half", "'bfloat16'"),
        ("--tool-call-parser mistral", "'mistral' is not one of 'granite', 'hermes', 'qwen3_coder"),
        ("--reasoning-parser gpt", "'gpt' is not one of 'deepseek_r1', 'qwen3'"),
        ("--hf-overrides.rope_theta 9", "Give --hf-overrides as JSON"),
        ("--decode-context-parallel-size 2", "is not supported. See --help"),
        ("--max-model-len 1.5K", "32k or 32K"),
        ("--max-model-len 0", "32k or 32K"),
        ("--enforce-eager=maybe", "true or false"),
        ("--swap-space", "needs a value"),
        ("--config FILE.absent", "No such file"),
    ],
)
def test_any_other_is_refused_with_what_to_use(run, flags, advice):
    assert advice in run(f"MODEL {flags}")


def test_the_manual_has_every_row_of_the_table():
    page = (harness.QWEN.parents[2] / "docs" / "coming-from-vllm.md").read_text()
    spellings = {row.removesuffix("=*").replace("=", " ") for row in ROWS if "--no-" not in row}
    assert {flag for flag in spellings if f"`{flag}`" not in page} == set()


CONFIG = """# As for vLLM.
model: MODEL
port: 9
served_model_name: [3.10, b]
api-key:
  - 0123
  - no
max-model-len: 1k
revision: null
enable-prefix-caching: false
enforce-eager: "True"
enable-lora: false
trust-remote-code: yes
default-chat-template-kwargs:
  enable_thinking: false
override-generation-config: '{"top_k": 2}'
"""


def test_a_config_file_holds_flags_as_they_are_written_and_the_command_line_wins(run):
    line = """MODEL --port 9 --served-model-name 3.10 b --api-key 0123 no --max-model-len 1000
        --no-enable-prefix-caching --enforce-eager --override-generation-config '{"top_k": 2}'
        --default-chat-template-kwargs '{"enable_thinking": false}'"""
    expected = run(line)
    for config in (CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-8-sig")):
        assert run("--config FILE", config) == expected
    changed = run("--api-key k --context-length auto --config FILE", CONFIG.encode())
    assert changed == expected | {"api_keys": ("k",), "max_model_len": None}
    assert run("MODEL --config FILE", b"model: absent") == run("MODEL")


@pytest.mark.parametrize("config", [b"", b"- a", b"config: a", b"api-key: 'secret", b"a: \xff"])
def test_a_bad_config_file_is_named_and_not_quoted(run, config):
    error = run("MODEL --config FILE", config)
    assert "config.yaml" in error and "secret" not in error


def test_a_key_left_blank_in_a_config_file_does_not_open_the_server(run):
    with pytest.raises(StartupError, match="not empty"):
        run("MODEL --config FILE", b"api-key:")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("MODEL --host 0.0.0.0 --api-key --port 80", "--api-key needs a value"),
        ("MODEL --api-key -tp 2", "--api-key needs a value"),
        ("MODEL --served-model-name --api-key secret", "--served-model-name needs a value"),
        ("MODEL --swap-space --api-key=secret", "--swap-space needs a value"),
        ("--api-key secret org/other --config FILE", "one MODEL first"),
        ("--api-key MODEL --config FILE", "one MODEL first"),
        ("MODEL --api-key secret MODEL", "one MODEL first"),
        ("MODEL --api-key=a secret", "one MODEL first"),
        ("--api-key a secret", "Missing argument"),
        ("MODEL --api-key a -secret", "starts with a dash"),
        ("MODEL '--api-key secret'", "starts with a dash"),
    ],
)
def test_a_word_out_of_place_neither_becomes_a_key_nor_shows_one(run, line, advice):
    error = run(line, b"model: MODEL")
    assert advice in error and "secret" not in error


def test_a_key_that_looks_like_a_flag_or_a_model_can_follow_an_equals_sign(run):
    assert run("MODEL --api-key=--a --api-key=b/c")["api_keys"] == ("--a", "b/c")


@pytest.mark.parametrize(
    "value", ["null", "[a, ~]", "false", "${KEY}", "{secret}", "[[a]]", "*secret", "!secret"]
)
def test_what_is_no_key_in_a_config_file_is_refused_and_not_quoted(run, value):
    error = run("MODEL --config FILE", f"port: 1\napi-key: {value}".encode())
    assert ("on line 2" if value[0] in "*!" else "placeholder") in error and "secret" not in error


def test_download_dir_is_set_before_the_model_is_looked_for(run, qwen, monkeypatch):
    caches = []
    monkeypatch.setenv("HF_HUB_CACHE", "before")
    monkeypatch.setattr(
        hub, "find_model", lambda *_: caches.append(os.environ["HF_HUB_CACHE"]) or (qwen, None)
    )
    run("org/name --download-dir /models")
    assert caches == ["/models"]


def test_version_is_the_packages():
    output = CliRunner().invoke(main.app, ["--version"]).output
    assert output == importlib.metadata.version("warpdecode") + "\n"


@pytest.fixture
def folder(tmp_path):
    return harness.write_byte_checkpoint(tmp_path)


def test_the_servers_defaults_reach_the_engine_unless_a_request_has_its_own(folder):
    (template := folder / "own.jinja").write_text("{{ enable_thinking }} {{ mood }}")
    options = {
        "chat_template": template,
        "template_kwargs": {"enable_thinking": False, "mood": "calm"},
        "generation_config": {"temperature": 0.5, "presence_penalty": 1.5},
    }
    own = {"reasoning_effort": "high", "temperature": 1, "chat_template_kwargs": {"mood": "glad"}}
    with served(folder, **options) as (engine, http):
        engine.script = [1]
        for fields in ({}, own):
            body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1} | fields
            assert http.post("/v1/chat/completions", json=body).status_code == 200
    decode = harness.byte_tokenizer().decode
    assert [
        (decode(r.prompt), r.sampling.temperature, r.sampling.presence_penalty)
        for r in engine.requests
    ] == [("False calm", 0.5, 1.5), ("True glad", 1, 1.5)]


def test_the_servers_seed_repeats_a_series_of_requests_that_still_differ(folder):
    def seeds(seed):
        with served(folder, seed=seed) as (engine, http):
            engine.script = [1]
            for fields in ({"seed": 7}, {}, {"n": 2}):
                http.post(COMPLETIONS, json={"prompt": "a", "max_tokens": 1} | fields)
        return [request.sampling.seed for request in engine.requests]

    first = seeds(0)
    assert first == seeds(0) != seeds(1) and first[0] == 7 and len({*first, None}) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generation_config": {"top_p": 2}}, "--override-generation-config: top_p"),
        ({"generation_config": {"max_new_tokens": 2}}, "set max_new_tokens in requests"),
        ({"template_kwargs": {"enable_thinking": "false"}}, "kwargs: .* true or false"),
    ],
)
def test_a_bad_default_stops_start_up(folder, options, message):
    (template := folder / "own.jinja").write_text("a")
    with pytest.raises(StartupError, match=message):
        serve.build_app(ServerOptions(folder, "tiny", chat_template=template, **options), Engine())
