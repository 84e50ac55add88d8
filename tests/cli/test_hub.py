"""Checkpoints as people have them on disk, and as they are downloaded."""

import json
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, hf_api

from support.harness import wait_until
from support.serving import launched
from tests.cli.mock_hub import NAME, running_hub
from warpdecode.cli.hub import find_model
from warpdecode.files import read_json
from warpdecode.protocol import StartupError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
DOWNLOAD = f"from warpdecode.cli.hub import find_model; find_model({NAME!r}, None)[1]()"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock in place of Hugging Face, with an empty cache, for this process and its children."""
    with running_hub() as hub:
        hub.files = {"config.json": b"{}", SINGLE: b"weights", "other.safetensors": b"unused"}
        hub.partial_files = lambda: list(tmp_path.rglob("*.incomplete"))
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


def index_of(*shards):
    return json.dumps({"weight_map": {f"w{n}": name for n, name in enumerate(shards)}}).encode()


def download():
    folder, fetch = find_model(NAME, None)
    fetch()
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_without_an_index_the_single_file_is_downloaded(hub):
    assert download() == {"config.json", SINGLE}


def test_qwen4s_plain_tokenizer_is_downloaded_and_its_code_is_not(hub):
    plain = {"tokenizer-compat/tokenizer.json", "tokenizer-compat/chat_template.jinja"}
    hub.files |= dict.fromkeys([*plain, "tokenization_qwen4.py"], b"{}")
    assert download() == {"config.json", SINGLE, *plain}


def test_the_shards_are_those_of_the_index_and_then_need_no_network(hub, monkeypatch):
    shards = ["part [1].safetensors", "sub/folder/b.st", "*.safetensors"]
    hub.files |= {name: name.encode() for name in shards} | {INDEX: index_of(*shards)}
    assert download() == {"config.json", INDEX, *shards}
    hub.files.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download() == {"config.json", INDEX, *shards}


@pytest.mark.parametrize(
    ("shard", "problem"),
    [
        *((name, "no file in its folder") for name in ("../a", "a/../../b", "/a", "..\\a", "")),
        ("absent.safetensors", "has no file absent"),
        (1, "needs a weight_map"),
    ],
)
def test_a_bad_index_is_refused_before_any_shard_is_downloaded(hub, shard, problem):
    hub.files[INDEX] = index_of("other.safetensors", shard)
    with pytest.raises(StartupError, match=problem):
        download()
    assert set(hub.sent) == {"config.json", INDEX}


def test_only_what_is_missing_must_fit_the_disk(hub, tmp_path, monkeypatch):
    hub.files |= {INDEX: index_of("a", "b"), "a": b"a" * 30_000, "b": b"b" * 20_000}
    disk = SimpleNamespace(free=25_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    with pytest.raises(StartupError, match=rf"needs 50.0kB .* {tmp_path}\S* has 25.0kB free"):
        download()
    assert set(hub.sent) == {"config.json", INDEX}
    disk.free, hub.broken = 50_000, {"b"}
    with pytest.raises(StartupError, match="cannot be downloaded"):
        download()
    assert not hub.partial_files()
    disk.free, hub.broken = 20_000, set()
    assert download() >= {"a", "b"}


@pytest.mark.parametrize(
    ("file", "number", "status"),
    [
        ("tokenizer.json", signal.SIGTERM, 143),
        ("tokenizer.json", signal.SIGINT, 130),
        (SINGLE, signal.SIGTERM, 0),
    ],
)
def test_a_stopped_download_leaves_no_partial_file(hub, qwen, file, number, status):
    hub.files, hub.stalled = {path.name: path.read_bytes() for path in qwen.iterdir()}, {file}
    hub.files[SINGLE] = b"never loaded"
    hub.files.pop(INDEX, None)
    with launched(NAME, "--device", "cpu") as server:
        wait_until(lambda: file in hub.sent or server.process.poll() is not None, 120)
        assert hub.partial_files(), server.log
        server.process.send_signal(number)
        assert server.process.wait(30) == status and "Traceback" not in server.log
    assert not hub.partial_files()


def test_two_engines_download_the_weights_once(hub, qwen):
    hub.files = {path.name: path.read_bytes() for path in qwen.iterdir()}
    hub.stalled = {SINGLE}
    with launched(NAME, "--device", "cpu", "-dp", 2) as server:
        wait_until(lambda: SINGLE in hub.sent and server.log.count("Loading about") == 2, 100)
        time.sleep(2)  # For the second engine to reach the file that the first is fetching.
        hub.resume.set()
        server.wait_for("Ready")
        assert hub.sent.count(SINGLE) == 1 and server.log.count("is serving") == 2


def test_the_next_start_removes_a_killed_download_but_not_a_running_one(hub):
    hub.stalled = {SINGLE}
    with subprocess.Popen([sys.executable, "-c", DOWNLOAD]) as replica:
        try:
            wait_until(lambda: SINGLE in hub.sent, 60)
            [running] = hub.partial_files()
            find_model(NAME, None)
        finally:
            replica.kill()
    assert hub.partial_files() == [running]
    find_model(NAME, None)
    assert not hub.partial_files()


def test_a_cache_folder_gives_the_snapshot_of_its_revision(tmp_path):
    def snapshot(revision=None):
        return find_model(str(tmp_path), revision)[0].name

    (tmp_path / "snapshots" / "aaa").mkdir(parents=True)
    assert snapshot() == "aaa"
    (tmp_path / "snapshots" / "bbb").mkdir()
    with pytest.raises(StartupError, match=r"no snapshot of main.*aaa, bbb"):
        snapshot()
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs" / "main").write_text("bbb")
    (tmp_path / "refs" / "v1").write_text("aaa\n")
    assert [snapshot(), snapshot("v1"), snapshot("aaa")] == ["bbb", "aaa", "aaa"]
    with pytest.raises(StartupError, match="no snapshot of v2"):
        snapshot("v2")


def test_an_lfs_pointer_in_place_of_json_is_named(tmp_path):
    path = tmp_path / "config.json"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
    with pytest.raises(StartupError, match=r"config\.json is a Git LFS pointer"):
        read_json(path)
