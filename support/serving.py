"""Starts the real `warpdecode serve`, on a free loopback port."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [sys.executable, "-m", "warpdecode"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def read_metrics(text):
    """Each sample's value, under its name and any label values besides the model's name."""
    return {
        " ".join([s.name, *(v for k, v in s.labels.items() if k != "model_name")]): s.value
        for family in text_string_to_metric_families(text)
        for s in family.samples
    }


def has_ended(process):
    """An orphan stays a zombie until init reaps it, and a container may have no init."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    url: str = ""

    @property
    def log(self):
        return self.log_path.read_text()

    def wait_for(self, pattern, timeout_s=300):
        deadline = time.monotonic() + timeout_s
        while not (match := re.search(pattern, self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.05)
        return match

    def ranks(self, timeout_s=60):
        """The engine's processes, as soon as there is one."""
        deadline, parent = time.monotonic() + timeout_s, psutil.Process(self.process.pid)
        while not (ranks := [c for c in parent.children() if "spawn_main" in str(c.cmdline())]):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.005)
        return ranks

    def metrics(self):
        url = self.url.removesuffix("/v1") + "/metrics"
        return read_metrics(httpx.get(url, trust_env=False, timeout=30).text)

    def wait_for_metrics(self, condition, timeout_s=60):
        deadline = time.monotonic() + timeout_s
        while not condition(metrics := self.metrics()):
            assert time.monotonic() < deadline, metrics
            time.sleep(0.02)
        return metrics


@contextmanager
def launched(model, *flags):
    with tempfile.NamedTemporaryFile() as log:
        command = [*COMMAND, "serve", str(model), "--port", "0", *map(str, flags)]
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.terminate()
            process.wait(30)


@contextmanager
def serving(model, *flags):
    with launched(model, *flags) as server:
        server.url = server.wait_for(r"Ready: .* at (http\S+/v1)")[1]
        yield server
