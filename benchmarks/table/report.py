"""Pairs our figures with vLLM's, and writes them as Markdown."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.table.results import Record, key
from benchmarks.table.rows import START_LIMITS_S, Row, peer_format, targets


@dataclass(frozen=True, slots=True)
class Line:
    """One row in one format. The others' figures count only if they are from the same card."""

    ours: Record
    peer_ms: float | None
    grouped_ms: float | None

    @property
    def ratio(self) -> float | None:
        return self.peer_ms and self.peer_ms / self.ours["ms"]

    @property
    def target(self) -> float | None:
        return targets(self.ours["model"], self.ours["format"]).get(self.ours["row"])

    @property
    def format(self) -> str:
        format = self.ours["format"]
        return format.upper() + ("" if peer_format(format) == format else " (vLLM: FP8)")

    @property
    def label(self) -> str:
        row = Row.parse(self.ours["row"])
        if row.is_decode:
            return f"batch {row.batch}, {_size(row.num_cached)} context"
        cached = f" on {_size(row.num_cached)} cached" if row.num_cached else ""
        return f"{_size(row.num_new)} tokens{cached}"


def _size(num_tokens: int) -> str:
    return str(num_tokens) if num_tokens % 1024 else f"{num_tokens // 1024}K"


def lines(records: list[Record], kind: str) -> list[Line]:
    """`kind` is decode, prefill or start."""
    times = {(*key(each), each["card"]): each["ms"] for each in records}
    found = []
    for record in records:
        (engine, format, row), card = key(record), record["card"]
        if engine == "warpdecode" and row.startswith(kind):
            peer_ms = times.get(("vllm", peer_format(format), row, card))
            found.append(Line(record, peer_ms, times.get(("grouped", format, row, card))))
    return sorted(found, key=_order)


def _order(line: Line) -> tuple[object, ...]:
    _, format, name = key(line.ours)
    if name in START_LIMITS_S:
        return format, name
    row = Row.parse(name)
    return format, row.num_cached, row.num_new, row.batch


def provenance(records: list[Record]) -> str:
    """Every card, version and commit that the figures came from."""
    versions = {f"{name} {v}" for each in records for name, v in each["versions"].items()}
    model, card, commit = (
        " and ".join(sorted({each[field] for each in records}))
        for field in ("model", "card", "commit")
    )
    return f"{model} on {card}, random weights. Commit {commit}; {', '.join(sorted(versions))}."


def markdown(records: list[Record]) -> str:
    common = ["Format", "warpdecode, ms", "vLLM, ms", "Ratio", "Target"]
    extra = ["Grouped, ms", "Floor, ms", "TB/s (of read rate)", "Experts a layer (if uniform)"]
    tables = [
        (["Decode step", *common, *extra], map(_decode_cells, lines(records, "decode"))),
        (["Prefill", *common], map(_timed_cells, lines(records, "prefill"))),
        (["Start-up", "warpdecode, s", "vLLM, s", "Target, s"], _start_cells(records)),
    ]
    parts = [provenance(records)]
    for head, cells in tables:
        if body := list(cells):
            rows = [head, ["---"] * len(head), *body]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
    return "\n\n".join(parts)


def number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{2 if value < 30 else 1 if value < 300 else 0}f}"


def _timed_cells(line: Line) -> list[str]:
    target = f"{line.target:.2f}" if line.target else ""
    if line.target and line.ratio:
        target += ", met" if line.ratio >= line.target else ", missed"
    return [
        line.label,
        line.format,
        *map(number, (line.ours["ms"], line.peer_ms, line.ratio)),
        target,
    ]


def _decode_cells(line: Line) -> list[str]:
    ours = line.ours
    return [
        *_timed_cells(line),
        number(line.grouped_ms),
        number(ours["floor_ms"]),
        f"{ours['tb_per_s']:.2f} ({ours['tb_per_s'] / ours['read_tb_per_s']:.0%})",
        f"{ours['experts']:.1f} ({ours['uniform_experts']:.1f})",
    ]


def _start_cells(records: list[Record]) -> Iterator[list[str]]:
    for line in lines(records, "start"):
        name, seconds = line.ours["row"], line.ours["ms"] / 1e3
        limit_s = START_LIMITS_S[name]
        yield [
            f"{name.removeprefix('start-')} caches",
            f"{seconds:.1f}",
            f"{line.peer_ms / 1e3:.1f}" if line.peer_ms else "",
            f"{limit_s}, {'met' if seconds <= limit_s else 'missed'}",
        ]
