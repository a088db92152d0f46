"""Draws the README's chart from the figures that `benchmarks.throughput --output` wrote.

Each row has its fastest peer. It leaves out the rows whose text is a stand-in's.
"""

import json
import statistics
from html import escape
from pathlib import Path

import cyclopts

from benchmarks.figures import OURS, PEER

_LEFT, _LONGEST, _BAR, _ROW = 170, 350, 18, 52
_COLOURS = "#0969da", "#8c959f"


def main(figures: Path, chart: Path) -> None:
    given = json.loads(figures.read_text())
    rows = {}
    for name, arms in given["figures"].items():
        peers = [statistics.median(each) for arm, each in arms.items() if arm.startswith(PEER)]
        row, _, figure = name.partition(", ")
        if figure in ("tokens/s", "output_throughput") and peers and "predictable" not in row:
            rows[row] = statistics.median(arms[OURS]), max(peers)
    scale, height = _LONGEST / max(map(max, rows.values())), 44 + _ROW * len(rows)
    title = escape(f"Tokens per second, {given['hardware']}")
    shapes = [
        f'<rect width="720" height="{height}" fill="white"/>',
        f'<text x="8" y="22" font-weight="bold">{title}</text>',
    ]
    for index, (name, (ours, theirs)) in enumerate(rows.items()):
        top = 40 + _ROW * index
        shapes.append(f'<text x="8" y="{top + _BAR + 4}">{escape(name)}</text>')
        labels = f"{OURS} {ours:,.0f} ({ours / theirs:.2f} times)", f"vllm serve {theirs:,.0f}"
        for place, (rate, label) in enumerate(zip((ours, theirs), labels, strict=True)):
            y, width = top + place * (_BAR + 2), round(rate * scale)
            size = f'width="{width}" height="{_BAR}"'
            shapes.append(f'<rect x="{_LEFT}" y="{y}" {size} fill="{_COLOURS[place]}"/>')
            shapes.append(f'<text x="{_LEFT + width + 6}" y="{y + 14}">{label}</text>')
    frame = f'viewBox="0 0 720 {height}" width="720" font-family="sans-serif" font-size="13"'
    body = "\n".join(shapes)
    chart.write_text(f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n{body}\n</svg>\n')


if __name__ == "__main__":
    cyclopts.run(main)
