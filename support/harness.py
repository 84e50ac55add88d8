"""The real app under uvicorn on a loopback port, over an engine that plays a script."""

import asyncio
import gzip
import json
import shutil
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import tokenizers
import uvicorn

from warpdecode.options import ServerOptions
from warpdecode.protocol import EngineInfo, Logprobs, TokenDelta
from warpdecode.server.app import create_app

QWEN = Path(__file__).parents[1] / "tests" / "data" / "qwen"
IM_START, IM_END, END_OF_TEXT = 151644, 151645, 151643
PADDING_ID = 151900  # A row of the output head that the tokenizer does not know.
VOCAB_SIZE = 151936
MAX_MODEL_LEN = 512


class ScriptedEngine:
    """Plays `script` for each request, and keeps it open if the script ends before it does.

    A step of the script is a token id, a pause in seconds, or an error message.
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.info = EngineInfo(MAX_MODEL_LEN, VOCAB_SIZE, 4096, "cpu", "reference")
        self.failure = None
        self.script = [IM_END]
        self.tokens_per_delta = 1
        self.num_cached_tokens = 0
        self.requests = []
        self.aborted = []
        self.running = {}

    def set_context(self, max_model_len):
        self.info = replace(self.info, max_model_len=max_model_len)

    def submit(self, request, deliver):
        assert (
            request.prompt and len(request.prompt) + request.max_tokens <= self.info.max_model_len
        )
        request = replace(request, prompt=list(request.prompt))  # For tests to compare.
        script = self.script(request) if callable(self.script) else self.script
        self.running[request.id] = asyncio.create_task(self._play(request, script, deliver))
        self.requests.append(request)

    def abort(self, request_id):
        if task := self.running.pop(request_id, None):
            task.cancel()
            self.aborted.append(request_id)

    async def _play(self, request, script, deliver):
        ids, num_tokens = [], 0

        def send(**end):
            if any(end.values()):
                self.running.pop(request.id, None)
            is_first = num_tokens == len(ids)
            scores_prompt = request.score_prompt and is_first
            end["num_cached_tokens"] = self.num_cached_tokens if is_first else 0
            prompt_logprobs = score(request.prompt[1:], request) if scores_prompt else None
            deliver(TokenDelta(request.id, ids, score(ids, request), prompt_logprobs, **end))

        if request.max_tokens == 0:
            return send(finish_reason="length")
        for step in script:
            await asyncio.sleep(step if isinstance(step, float) else 0)
            if isinstance(step, str):
                return send(error=step)
            if isinstance(step, int):
                ids.append(step)
                num_tokens += 1
                if step in request.stop_ids:
                    return send(finish_reason="stop")
                if num_tokens == request.max_tokens:
                    return send(finish_reason="length")
                if len(ids) == self.tokens_per_delta:
                    send()
                    ids = []


def logprob_of(token_id):
    return -10 - token_id / 1000


def score(token_ids, request):
    """The likeliest tokens are always ids 0, 1, 2 and so on: `!`, `"` and `#` to Qwen."""
    if request.num_logprobs is None:
        return None
    top = [(rank, -1.0 - rank) for rank in range(request.num_logprobs)]
    return [Logprobs(logprob_of(token_id), top) for token_id in token_ids]


def write_qwen_checkpoint(folder):
    tokenizer = gzip.decompress((QWEN / "tokenizer.json.gz").read_bytes())
    (folder / "tokenizer.json").write_bytes(tokenizer)
    shutil.copy(QWEN / "tokenizer_config.json", folder)
    shutil.copy(QWEN / "generation_config.json", folder)
    write_json(folder / "config.json", {"eos_token_id": IM_END})
    return folder


def byte_tokenizer():
    """One token for each byte, then `<s>` (256) and `</s>` (257). It loads in no time."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({spelling: i for i, spelling in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def write_byte_checkpoint(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"})
    write_json(folder / "config.json", {})
    return folder


def write_granite_checkpoint(folder):
    """Granite's template and markers, over one token for each byte."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>"])
    tokenizer.add_special_tokens(["<|tool_call|>", "<fim_prefix>", "<fim_middle>", "<fim_suffix>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(QWEN.parent / "granite" / "chat_template.jinja", folder)
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|end_of_text|>"})
    write_json(folder / "config.json", {})
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))


def within(model, info=None):
    """The model as a request sees it, with an engine's limits."""
    info = info or ScriptedEngine().info
    return replace(model, max_model_len=info.max_model_len, vocab_size=info.vocab_size)


def make_app(folder, engine, **options):
    return create_app(ServerOptions(folder, "test-model", **options), engine)


@contextmanager
def serve(app):
    """Yield the uvicorn server, with its `url`."""
    config = uvicorn.Config(app, port=0, http="h11", log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    wait_until(lambda: server.started)
    server.url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    try:
        yield server
    finally:
        server.should_exit = True
        thread.join(10)


def wait_until(condition, timeout_s=10):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def events(response):
    """The payloads of a stream, split as httpx splits lines. `[DONE]` stays a string."""
    for line in response.iter_lines():
        if line and not line.startswith("event: "):
            data = line.removeprefix("data: ")
            yield data if data == "[DONE]" else json.loads(data)
