"""The HTTP process keeps nothing of the requests that it has answered."""

import gc
import platform
import subprocess
import sys

import pytest

from support.harness import wait_until
from warpdecode.protocol import Request

# In a process of its own, since the allocator's settings and its free memory are a process's.
_THREADS = """
import random, string
from concurrent.futures import ThreadPoolExecutor
import psutil
from support.harness import byte_tokenizer
from warpdecode.server.allocator import limit_kept_memory
from warpdecode.server.tokenizer import Tokenizer

def work():
    for _ in range(50):
        words = "".join(random.choices(string.ascii_letters + "  ", k=4000))
        tokenizer.encode(words, add_special_tokens=False)
    for _ in range(2):
        tokenizer.encode(words * 25, add_special_tokens=False)

limit_kept_memory()
tokenizer = Tokenizer(byte_tokenizer().to_str())
work()
before, threads = psutil.Process().memory_info().rss, [ThreadPoolExecutor(1) for _ in range(8)]
for thread in threads:
    thread.submit(work).result()
print((psutil.Process().memory_info().rss - before) / len(threads) / 2**20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures glibc's allocator")
def test_a_thread_that_has_tokenized_keeps_little(pytestconfig):
    """It keeps 0.9 MiB. That is 8 with a cache of words, and 3 to 12 at glibc's discretion."""
    command = [sys.executable, "-c", _THREADS]
    assert float(subprocess.check_output(command, cwd=pytestconfig.rootpath)) < 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_request_is_freed_without_a_collection(http, engine, stream):
    engine.script = [1, "The logits were NaN."]
    body = {"prompt": "a", "stream": stream, "cache_salt": "failed"}
    gc.collect()
    gc.disable()
    try:
        assert "were NaN" in http.post("/v1/completions", json=body).text
        engine.requests.clear()
        wait_until(
            lambda: (
                not any(type(o) is Request and o.cache_salt == "failed" for o in gc.get_objects())
            )
        )
    finally:
        gc.enable()
