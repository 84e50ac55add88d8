"""One engine's part of the table, and the JSON file that holds a record for each figure."""

import importlib.metadata
import json
import platform
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Record = dict[str, Any]
MEMORY_FRACTION = 0.96  # Of the card, for vLLM, and for our engine in BF16.


@dataclass(frozen=True, slots=True)
class Job:
    """Goes to the engine's process as JSON."""

    engine: str
    format: str
    rows: list[str]
    profiled: list[str]
    model: str
    device: str
    commit: str
    out: str
    launch_time_s: float = 0.0
    num_drafts: int = 0  # From vLLM's MTP head, in each step.
    prefill_activations: str = "auto"

    def save(self, row: str, card: str, figures: Record) -> None:
        packages = ["torch", "triton", *["vllm"] * (self.engine == "vllm")]
        versions = {name: importlib.metadata.version(name) for name in packages}
        record = {"engine": self.engine, "format": self.format, "row": row} | figures
        record |= {"model": Path(self.model).name, "card": card, "commit": self.commit}
        record["versions"] = versions | {"python": platform.python_version()}
        store(Path(self.out), record)
        shown = [f"{name} {value:.5g}" for name, value in figures.items() if name != "profile"]
        print(f"{self.engine} {self.format} {row}: {', '.join(shown)}", flush=True)


def key(record: Record) -> tuple[str, str, str]:
    return record["engine"], record["format"], record["row"]


def load(path: Path) -> list[Record]:
    return json.loads(path.read_text()) if path.exists() else []


def store(path: Path, record: Record) -> None:
    """Write the file now, with this record in place of any earlier one for the same cell."""
    dated = record | {"date": time.strftime("%Y-%m-%d")}
    records = {(each["model"], key(each)): each for each in [*load(path), dated]}
    partial = path.with_name(path.name + ".partial")
    partial.write_text("[\n" + ",\n".join(map(json.dumps, records.values())) + "\n]\n")
    partial.replace(path)
