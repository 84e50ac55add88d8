"""The table of an agent's turns, over a scripted engine. No test looks at a real time."""

import json
import os
import sys
from argparse import Namespace
from statistics import fmean

import psutil
import pytest

from benchmarks import agents
from benchmarks.table import results, servers, turns
from support import harness
from support.checkpoints import CONFIGS
from support.serving import has_ended
from warpdecode.cli.bench.client import BenchError

CALL_OPEN_ID, WORD_ID = 151657, 1879


def shape_of(name):
    return servers.Shape(json.loads((CONFIGS / name / "config.json").read_text()))


@pytest.mark.parametrize(
    ("name", "kib"), [("Qwen4-35B-A3B", 20), ("Qwen3.6-35B-A3B", 20), ("Qwen3-30B-A3B", 96)]
)
def test_only_attention_layers_count_towards_the_cache(name, kib):
    assert shape_of(name).bytes_per_token == kib * 1024


def test_a_config_may_list_its_layers_without_their_interval():
    shape = shape_of("Qwen3.6-35B-A3B")
    del shape.text["full_attention_interval"]
    assert shape.bytes_per_token == 20 * 1024


def test_a_rows_turns_are_typical_and_repeat():
    row = turns.Row(1, 11_000, 6)
    [script] = row.scripts(seed := row.typical_seed())
    assert fmean(body["max_tokens"] for body in script[1:]) == pytest.approx(214, rel=0.1)
    assert row.scripts(seed) == [script]


def test_each_token_is_streamed_and_a_row_is_kept_when_the_next_fails(tmp_path):
    servers.write_model(tmp_path, shape_of("Qwen3-30B-A3B"))
    engine, rows = (
        harness.ScriptedEngine(),
        [turns.Row(2, 10_500, 1, True), turns.Row(1, 10_500, 1)],
    )
    engine.set_context(servers.MAX_CONTEXT)
    reply = [harness.PADDING_ID, CALL_OPEN_ID, *[WORD_ID] * 400]
    # The first row sends four requests, and the second two before its timed one.
    engine.script = lambda _: reply if len(engine.requests) < 6 else ["The engine broke."]
    out, log = tmp_path / "agents.json", tmp_path / "config.json"
    args = Namespace(seeds=dict.fromkeys(rows, 0), out=out, log=log)
    common = {"model": "m", "engine": "warpdecode", "format": "fp8"}
    with (
        harness.serve(harness.make_app(tmp_path, engine)) as server,
        pytest.raises(BenchError, match=r"1x10k: .*broke"),
    ):
        agents.measure(server.url, args, common)
    [saved] = results.load(out)
    wanted = sum(script[1]["max_tokens"] for script in rows[0].scripts(0))
    assert (saved["row"], saved["output_tokens"]) == ("2x10k-serial", wanted)
    assert saved["num_bundled_tokens"] == 0


def test_a_server_that_dies_shows_its_log_and_leaves_no_process(tmp_path, capsys):
    program = "import os, time\nif pid := os.fork(): print(pid); os._exit(3)\ntime.sleep(60)"
    command = [sys.executable, "-u", "-c", program]
    with (
        pytest.raises(SystemExit, match="status 3"),
        servers.serving(command, dict(os.environ), tmp_path / "log"),
    ):
        pass
    pid = int(capsys.readouterr().err)
    harness.wait_until(lambda: all(has_ended(p) for p in psutil.process_iter() if p.pid == pid))


def record(engine, ms, **changes):
    times = ("turn_mean_ms", "ttft_median_ms", "tpot_median_ms", "longest_pause_ms")
    counts = {"prompt_tokens": 900, "output_tokens": 100, "history_tokens": 24_000, "hit_rate": 0.5}
    faults = dict.fromkeys(("num_short_replies", "num_bundled_tokens", "num_compiled"), 0)
    origin = {"model": "m", "format": "fp8", "card": "H100", "commit": "abc", "versions": {}}
    cell = {"engine": engine, "row": "1x24k"} | dict.fromkeys(times, ms)
    return cell | counts | faults | origin | changes


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({}, "| 1x24k | 24K | 10 / 25 (2.50) |"),
        ({"model": "other"}, "| 1x24k | 24K | 10 / - |"),
        ({"card": "H200"}, "10 / 25 (other card)"),
        ({"output_tokens": 99}, "10 / 25 (other output_tokens)"),
        ({"num_compiled": 2}, "in vllm's 1x24k, 2 kernels were compiled"),
    ],
)
def test_a_ratio_needs_the_same_work_on_the_same_card(tmp_path, changes, text):
    for each in (record("warpdecode", 99), record("warpdecode", 10), record("vllm", 25, **changes)):
        results.store(tmp_path / "agents.json", each)
    assert text in turns.markdown(results.load(tmp_path / "agents.json"), "m")
