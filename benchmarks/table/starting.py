"""Times `warpdecode serve`, with its default settings, from its launch until it is ready."""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table.results import Job
from support.harness import write_qwen_checkpoint
from support.serving import serving


def run(job: Job, folder: Path) -> None:
    """The first row fills the compiler's cache for the second."""
    write_qwen_checkpoint(folder)  # For its tokenizer.
    shutil.copyfile(Path(job.model, "config.json"), folder / "config.json")
    for row in job.rows:
        start = time.perf_counter()
        with serving(folder, "--load-format", "dummy", "--device", job.device) as server:
            ready_s = time.perf_counter() - start
            card = server.wait_for(r"Device: (.*)\. Kernels")[1]
        job.save(row, card, {"ms": ready_s * 1e3})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        run(Job(**json.loads(sys.argv[1])), Path(name))
