"""Runs either engine's HTTP server on a loopback port, with a model's shape and random weights."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from benchmarks.decode import ROOT
from benchmarks.table.peer_setup import fp8_settings
from support.serving import free_port

MAX_CONTEXT = 131_072
_QWEN = ROOT / "tests" / "data" / "qwen"
_LOG_TAIL = 60  # Lines.
# vLLM's graphs end at 512 tokens by default, and a longer append then waits for the host.
_GRAPH_SIZES = (*range(1, 9), 16, 32, 64, *range(128, 1024, 128), *range(1088, 2113, 256))


@dataclass(frozen=True, slots=True)
class Shape:
    config: dict[str, Any]

    @property
    def text(self) -> dict[str, Any]:
        return self.config.get("text_config", self.config)

    @property
    def is_hybrid(self) -> bool:
        return "linear_num_value_heads" in self.text

    @property
    def bytes_per_token(self) -> int:
        """Of keys and values in BF16."""
        usual = self.text["num_hidden_layers"] // self.text.get("full_attention_interval", 1)
        num_layers = self.text.get("layer_types", []).count("full_attention") or usual
        return 2 * 2 * num_layers * self.text["num_key_value_heads"] * self.text["head_dim"]


def write_model(folder: Path, shape: Shape) -> None:
    """There is no generation config, so neither server adds top-k, top-p or a penalty."""
    config = shape.config | {"max_position_embeddings": MAX_CONTEXT}
    config["quantization_config"] = fp8_settings(config)
    (folder / "config.json").write_text(json.dumps(config))
    template = "qwen3_6_v2" if shape.is_hybrid else "qwen3_coder"
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>"}
    settings["chat_template"] = (_QWEN / "chat_templates" / f"{template}.jinja").read_text()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer(shape.text["vocab_size"])))


def tokenizer(vocab_size: int) -> dict[str, Any]:
    """Qwen3's, changed so that a server streams whatever random weights sample.

    Each unused id gets a word that no merge builds. So does the id that opens a call, after which
    a parser would hold the rest of the reply back.
    """
    definition = json.loads(gzip.decompress((_QWEN / "tokenizer.json.gz").read_bytes()))
    added = [token for token in definition["added_tokens"] if token["content"] != "<tool_call>"]
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in added}
    unused = sorted(set(range(vocab_size)) - set(vocabulary.values()))
    vocabulary |= {f"Ġw{token_id}": token_id for token_id in unused}
    return definition | {"added_tokens": added}


def our_flags(pool_tokens: int | None) -> list[str]:
    flags = ["--max-draft-tokens", "0"]
    flags += ["--max-model-len", min(pool_tokens or MAX_CONTEXT, MAX_CONTEXT)]
    flags += ["--max-total-tokens", pool_tokens] if pool_tokens else []
    return [*map(str, flags)]


def vllm_flags(shape: Shape, pool_tokens: int | None) -> list[str]:
    flags = ["--worker-cls", "benchmarks.table.peer_worker.Worker", "--max-model-len", MAX_CONTEXT]
    flags += ["--max-num-seqs", 16, "--max-num-batched-tokens", 8192]
    flags += ["--cudagraph-capture-sizes", *_GRAPH_SIZES]
    flags += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_coder"]
    flags += ["--disable-uvicorn-access-log", "--jit-monitor-verbose"]
    if shape.is_hybrid:
        flags += ["--reasoning-parser", "qwen3", "--language-model-only"]
        flags += ["--gdn-prefill-backend", "triton"]
    if pool_tokens:  # The fraction then sizes nothing, but that much of the card must be free.
        flags += ["--kv-cache-memory-bytes", pool_tokens * shape.bytes_per_token]
        flags += ["--gpu-memory-utilization", 0.1]
    return [*map(str, flags)]


@contextmanager
def serving(command: list[str], environment: dict[str, str], log: Path) -> Iterator[str]:
    """Yield the URL once the server is ready. Whatever goes wrong prints the end of its log."""
    port = free_port()
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        while not _is_ready(url):
            if process.poll() is not None:
                sys.exit(f"The server ended with status {process.returncode}.")
            time.sleep(0.2)
        yield url
    except BaseException:
        print(*log.read_text(errors="replace").splitlines()[-_LOG_TAIL:], sep="\n", file=sys.stderr)
        raise
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The engine's process is in the group too.
        process.wait()


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
