"""The speed table's method and its command, on a tiny model. No test looks at a real time."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import chart, decode
from benchmarks.table import floor, method, ours, profiling, report
from benchmarks.table.rows import TARGETS, Row
from support.checkpoints import CONFIGS, write_tiny
from support.driving import cpu_engine
from warpdecode.kernels.runtime.tuned import save_tuned, tuned_path
from warpdecode.model.config import load_config
from warpdecode.model.load import Loader
from warpdecode.model.transformer import Transformer

STAND_IN = Path(__file__).parent / "stand_in"


@pytest.fixture(autouse=True)
def frozen_heap_stays_out_of_the_suite(monkeypatch):
    monkeypatch.setattr(method, "gc", SimpleNamespace(collect=int, freeze=int))


def plan(tmp_path, *words):
    common = ["model", "--commit", "abc", "--out", tmp_path / "out.json", "--vllm-path", STAND_IN]
    jobs = decode.plan(decode.parse_arguments([*map(str, common), *words]))
    return [(job.engine, job.format, job.rows) for _, job in jobs]


def test_the_default_is_the_whole_table(tmp_path):
    short = [f"decode-{batch}x1k" for batch in (1, 4, 8, 32, 64)]
    assert plan(tmp_path) == [
        ("warpdecode", "bf16", ["start-cold", "start-warm"]),
        *(("warpdecode", format, [*rows]) for format, rows in TARGETS.items()),
        ("vllm", "bf16", ["start-cold", *TARGETS["bf16"]]),
        ("vllm", "fp8", [*TARGETS["fp8"]]),
        ("grouped", "bf16", short),
        ("grouped", "fp8", short),
    ]
    assert plan(tmp_path, "--formats", "nvfp4", "--rows", "*-8x*", "prefill-2k") == [
        ("warpdecode", "nvfp4", ["decode-8x1k", "prefill-2k"]),
        ("vllm", "fp8", ["decode-8x1k", "prefill-2k"]),
    ]


def test_a_cold_start_empties_the_cache_of_all_but_the_tuned_tiles(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    save_tuned(tuned := tuned_path("NVIDIA B200"), {})
    (tmp_path / "compiled").touch()
    found = []

    def look(command, cwd, env):
        found.append({p.name: p.read_bytes() for p in Path(env["TRITON_CACHE_DIR"]).glob("*")})
        return SimpleNamespace(returncode=0)

    words = ["model", "--commit", "abc", "--out", str(tmp_path / "out.json"), "--formats", "bf16"]
    jobs = list(decode.plan(decode.parse_arguments([*words, "--engines", "warpdecode"])))
    monkeypatch.setattr(decode, "subprocess", SimpleNamespace(run=look))
    assert decode.run(jobs, None) == []
    assert tuned.parent == tmp_path and found == [{tuned.name: tuned.read_bytes()}] * 2


def test_the_slope_is_a_step_of_the_whole_batch_though_prefill_is_chunked(qwen, monkeypatch):
    """The clock counts the rows that the engine computes, and a thousand for each step."""
    engine = cpu_engine(qwen, max_num_batched_tokens=32, max_draft_tokens=0)
    clock, launch = [0], engine.runner.launch

    def counting(plan):
        clock[0] += 1000 + sum(len(chunk.positions) for chunk in plan.chunks)
        return launch(plan)

    engine.runner.launch = counting
    monkeypatch.setattr(method, "time", SimpleNamespace(perf_counter=lambda: clock[0] / 1e3))
    rows = [Row.parse(name) for name in ("decode-5x256", "prefill-64", "prefill-20+128")]
    timed = method.Method(partial(ours.generate, engine), 256).measure(rows)
    assert [figures["ms"] for _, figures in timed] == pytest.approx([1005, 2064, 1020])


def test_a_recurrent_models_slope_leaves_out_what_follows_its_snapshot(tmp_path, monkeypatch):
    engine, clock = cpu_engine(write_tiny(tmp_path, "qwen3_next"), max_draft_tokens=0), [0]

    def counting(plan):
        clock[0] += sum(len(chunk.positions) for chunk in plan.chunks)
        return launch(plan)

    launch, engine.runner.launch = engine.runner.launch, counting
    monkeypatch.setattr(method, "time", SimpleNamespace(perf_counter=lambda: clock[0] / 1e3))
    monkeypatch.setattr(method, "num_steps", lambda batch: 4)
    rows = [Row.parse("decode-2x96"), Row.parse("prefill-64")]
    timed = method.Method(partial(ours.generate, engine), 256, has_states=True).measure(rows)
    assert [figures["ms"] for _, figures in timed] == pytest.approx([2, 64])


def test_a_row_that_outgrows_the_cache_is_refused_and_the_rest_go_on(qwen, capsys):
    engine = cpu_engine(qwen, max_total_tokens=256, max_draft_tokens=0)
    timing = method.Method(partial(ours.generate, engine), 256)
    timed = timing.measure([Row.parse("decode-4x96"), Row.parse("prefill-16")])
    assert [row.name for row, _ in timed] == ["prefill-16"] and timing.has_failed
    assert "decode-4x96 is not measured" in capsys.readouterr().err


def test_a_step_reads_the_active_parameters_and_the_cache():
    config = load_config(CONFIGS / "Qwen3-30B-A3B")
    weights = Loader(config, torch.bfloat16).dummy_weights(torch.device("meta"))
    model = Transformer(config, weights, None, None)
    layer = 2048 * (5120 + 4096 + 128) + 8 * 3 * 768 * 2048
    expected = 2 * (48 * layer + 151_936 * 2048) + 1000 * 96 * 1024
    assert floor.step_bytes(model, floor.uniform_experts(model, 1), 1, 1000) == expected


def test_a_hybrid_step_also_reads_the_shared_expert_and_rewrites_the_state():
    config = replace(load_config(CONFIGS / "Qwen3.6-35B-A3B"), has_draft_head=False)
    weights = Loader(config, torch.bfloat16).dummy_weights(torch.device("meta"))
    model = Transformer(config, weights, None, None)
    mixers = 2048 * (30 * (12288 + 64 + 4096) + 10 * (9216 + 4096))
    matrices = mixers + 2048 * (40 * (257 + 9 * 3 * 512) + 248_320)
    expected = 2 * matrices + 1000 * 20 * 1024 + 2 * 30 * 32 * 137 * 128 * 4
    assert floor.step_bytes(model, 8, 1, 1000) == pytest.approx(expected, rel=1e-5)


def test_overlapping_kernels_are_charged_from_the_end_of_the_one_before():
    assert profiling.charge([("b", 2, 16), ("a", 0, 10), ("a", 20, 24)], num_steps=2) == {
        "a": {"launches": 1, "us": 9, "idle_us": 2},
        "b": {"launches": 0.5, "us": 3, "idle_us": 0},
    }


def record(engine, format, row, ms, card="H100"):
    fields = {"engine": engine, "format": format, "row": row, "ms": ms, "card": card}
    return fields | {"model": "m", "commit": "abc", "versions": {"vllm": "0.26.0"}}


def test_ratios_pair_figures_from_one_card():
    records = [
        record("warpdecode", "fp8", "prefill-1k", 40),
        record("warpdecode", "nvfp4", "prefill-1k", 25),
        record("vllm", "fp8", "prefill-1k", 50),
        record("warpdecode", "fp8", "prefill-8k", 100),
        record("vllm", "fp8", "prefill-8k", 200, card="H200"),
    ]
    assert report.markdown(records).splitlines()[-3:] == [
        "| 1K tokens | FP8 | 40.0 | 50.0 | 1.25 | 2.50, missed |",
        "| 8K tokens | FP8 | 100.0 |  |  | 1.15 |",
        "| 1K tokens | NVFP4 (vLLM: FP8) | 25.00 | 50.0 | 2.00 |  |",
    ]
    svg = ElementTree.fromstring(chart.draw(records))
    assert "one H100, random weights" in "".join(svg.itertext())
    _, short, long = (float(rect.get("width")) for rect in svg.findall("{*}rect"))
    assert long / short == pytest.approx(2 / 1.25, rel=1e-3)


def test_the_command_adds_both_engines_figures_to_a_file(qwen, tmp_path):
    out, kept = tmp_path / "out.json", record("warpdecode", "bf16", "prefill-1k", 40)
    out.write_text(json.dumps([kept := kept | {"model": qwen.name}]))
    command = [sys.executable, "-m", "benchmarks.decode", qwen, "--device", "cpu", "--out", out]
    command += ["--commit", "def", "--vllm-path", STAND_IN, "--engines", "warpdecode", "vllm"]
    command += ["--formats", "fp8", "--rows", "decode-16x16", "prefill-8+32", "--profile"]
    printed = subprocess.check_output(command, cwd=decode.ROOT, text=True)
    old, *new = json.loads(out.read_text())
    assert old == kept and "| batch 16, 16 context | FP8 |" in printed
    assert [(each["engine"], each["row"], "profile" in each) for each in new] == [
        ("warpdecode", "decode-16x16", True),
        ("warpdecode", "prefill-8+32", True),
        ("vllm", "decode-16x16", False),
        ("vllm", "prefill-8+32", False),
    ]
    assert {(each["commit"], each["card"]) for each in new} == {("def", "CPU")}
    assert 3 < new[0]["experts"] <= 10 and new[2]["versions"]["vllm"] == "0.0"
