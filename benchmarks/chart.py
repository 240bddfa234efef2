"""Draw the headline chart, each runner's speed relative to torch.compile, from a results.json."""

import argparse
import json
import sys
from html import escape
from pathlib import Path

from benchmarks import report
from benchmarks.turns import Record

COLORS = {"tactica": "#1f6feb", "hand-fused": "#d4a72c", "torch.compile": "#6e7781", "pytorch": "#c4ccd4"}
WIDTH, MARGIN, TOP, AXIS = 860, 24, 100, 260  # bars start at AXIS
LONGEST_BAR, BAR_PITCH, GROUP_GAP = 450, 14, 14


def text(x: float, y: float, content: str, size: int = 12, style: str = 'fill="#57606a"') -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" {style}>{escape(content)}</text>'


def bar(x: float, y: float, length: float, runner: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{length:.1f}" height="11" rx="2" fill="{COLORS[runner]}"/>'


def speeds(record: Record) -> dict[str, float]:
    """Only right answers are drawn."""
    baseline = record["runners"]["torch.compile"]["ms"]
    return {name: baseline / record["runners"][name]["ms"] for name in COLORS if report.is_right(record, name)}


def draw(records: list[Record], machine: Record) -> str:
    strong = 'fill="#1f2328" font-weight="600"'
    mean = report.mean_speedup(records, ["torch.compile"])
    heading = f"tactica runs at {mean} the speed of torch.compile" if mean else "Speed relative to torch.compile"
    least = min(report.speedup(record, ["torch.compile"]) for record in records)
    method = f"Geometric mean; the lowest is {least:.2f}x. {machine.get('card', 'Unknown card')}, fp16 unless marked."
    parts = [text(MARGIN, 34, heading, 18, strong), text(MARGIN, 54, method)]
    for index, runner in enumerate(COLORS):
        x = AXIS + 120 * index
        parts += [bar(x, 72, 11, runner), text(x + 16, 82, report.HEADINGS[runner])]

    scale = LONGEST_BAR / max([1.0, *(speed for record in records for speed in speeds(record).values())])
    y = TOP
    for record in records:
        bars = speeds(record)
        middle = y + len(bars) * BAR_PITCH / 2 + 3
        parts.append(text(AXIS - 10, middle, report.title(record), 13, 'fill="#1f2328" text-anchor="end"'))
        for runner, speed in bars.items():
            result, end = record["runners"][runner], AXIS + speed * scale + 6
            label = f"{speed:.2f}x, {result['ms']:.3g} ms" + (", eager" if result.get("cuda_graph") is False else "")
            parts.append(bar(AXIS, y, speed * scale, runner))
            parts.append(text(end, y + 10, label, 11, strong) if runner == "tactica" else text(end, y + 10, label, 11))
            y += BAR_PITCH
        y += GROUP_GAP
    size = f'width="{WIDTH}" height="{y + 4}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 4}" font-family="sans-serif">'
    background = f'<rect {size} rx="8" fill="#ffffff"/>'  # stays legible on a dark page
    return "\n".join([opening, background, *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="several, if a suite was split with --only")
    parser.add_argument("svg", type=Path)
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.results]
    if len({run["machine"].get("card") for run in runs}) > 1:
        print("These results are from different cards.", file=sys.stderr)
        return 1
    records = [record for run in runs for record in run["workloads"] if report.speedup(record, ["torch.compile"])]
    if not records:
        print("There is no workload that both tactica and torch.compile ran.", file=sys.stderr)
        return 1
    args.svg.write_text(draw(records, runs[0]["machine"]), encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
