"""Draws the ratios in the JSON of `benchmarks.decode` as an SVG chart, and prints its tables.

python -m benchmarks.chart decode.json docs/speed.svg
"""

import argparse
import itertools
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path

from benchmarks.table import report
from benchmarks.table.report import Line
from benchmarks.table.results import Record, load

WIDTH, TOP, ROW_HEIGHT = 760, 76, 20
BARS_LEFT, BARS_WIDTH = 190, 370
COLOURS = {"bf16": "#2f6fbd", "fp8": "#1d9a6c"}
OTHER_COLOUR, INK, GREY = "#8a5cc7", "#1f2328", "#656d76"


def text(x: float, y: float, words: str, style: str = "", colour: str = INK) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {style}>{escape(words)}</text>'


def bar(line: Line, y: int, unit: float) -> Iterator[str]:
    """`unit` is the length of a ratio of one."""
    length, colour = line.ratio * unit, COLOURS.get(line.ours["format"], OTHER_COLOUR)
    yield text(BARS_LEFT - 8, y, line.label, 'text-anchor="end"')
    yield f'<rect x="{BARS_LEFT}" y="{y - 12}" width="{length:.1f}" height="15" fill="{colour}"/>'
    yield text(BARS_LEFT + max(length, unit) + 6, y, f"{line.ratio:.2f}x", 'font-weight="bold"')
    times = f"{report.number(line.ours['ms'])} vs {report.number(line.peer_ms)} ms"
    yield text(WIDTH - 16, y, times, 'text-anchor="end"', GREY)


def draw(records: list[Record]) -> str:
    kinds = {"Decode": report.lines(records, "decode"), "Prefill": report.lines(records, "prefill")}
    paired = [(kind, line) for kind, lines in kinds.items() for line in lines if line.ratio]
    if not paired:
        raise ValueError("no row has both our figure and vLLM's from the same card")
    unit = BARS_WIDTH / max(1, *(line.ratio for _, line in paired))
    shapes, y = [], TOP
    for title, group in itertools.groupby(paired, lambda pair: f"{pair[0]}, {pair[1].format}"):
        y += ROW_HEIGHT + 6
        shapes.append(text(16, y, title, 'font-weight="bold"'))
        for _, line in group:
            y += ROW_HEIGHT
            shapes += bar(line, y, unit)
    model, card = (
        " and ".join(sorted({line.ours[field] for _, line in paired}))
        for field in ("model", "card")
    )
    version = " and ".join(
        sorted({r["versions"]["vllm"] for r in records if r["engine"] == "vllm"})
    )
    title, x, height = f"Speed relative to vLLM {version}", BARS_LEFT + unit, y + 20
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            f'width="{WIDTH}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
            f'<rect width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
            text(16, 30, title, 'font-size="18" font-weight="bold"'),
            text(16, 50, f"{model}, one {card}, random weights. Longer is faster.", colour=GREY),
            *shapes,
            f'<path d="M{x:.1f} {TOP + 10}V{y + 8}" stroke="{INK}" stroke-dasharray="4 3"/>',
            text(x, TOP + 4, "vLLM", 'text-anchor="middle"'),
            text(WIDTH - 16, TOP + 4, "warpdecode vs vLLM", 'text-anchor="end"', GREY),
            "</svg>\n",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    records = load(args.json)
    try:
        args.svg.write_text(draw(records))
    except ValueError as error:
        sys.exit(f"{args.json}: {error}.")
    print(report.markdown(records))


if __name__ == "__main__":
    main()
