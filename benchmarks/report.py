"""Speed-ups and text, from the records in results.json."""

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.turns import Record
from benchmarks.workloads import ERROR_LIMITS, PEERS, VARIANTS

HEADINGS = {"pytorch": "PyTorch", "torch.compile": "torch.compile", "hand-fused": "Hand-fused", "tactica": "tactica"}
BASELINES = {"torch.compile": ("torch.compile",), "best peer": PEERS}


def title(record: Record) -> str:
    return record["title"] + ("" if record["precision"] == "fp16" else f" ({record['precision']})")


def milliseconds(record: Record, runner: str) -> float | None:
    return record["runners"].get(runner, {}).get("ms")


def is_right(record: Record, runner: str) -> bool:
    """Whether the runner was timed, and its outputs were within the limit."""
    timed = milliseconds(record, runner) is not None
    return timed and record["runners"][runner]["error"] <= ERROR_LIMITS[record["precision"]]


def speedup(record: Record, peers: Sequence[str]) -> float | None:
    """tactica's speed over the fastest of `peers`. A wrong answer has no speed-up."""
    times = [ms for peer in peers if (ms := milliseconds(record, peer))]
    return min(times) / record["runners"]["tactica"]["ms"] if times and is_right(record, "tactica") else None


def mean_speedup(records: Sequence[Record], peers: Sequence[str]) -> str:
    """The geometric mean, which says so if it leaves workloads out."""
    ratios = [ratio for record in records if (ratio := speedup(record, peers))]
    if not ratios:
        return ""
    coverage = "" if len(ratios) == len(records) else f" ({len(ratios)} of {len(records)})"
    return f"{statistics.geometric_mean(ratios):.2f}x{coverage}"


def cell(record: Record, runner: str) -> str:
    result = record["runners"].get(runner)
    if result is None:
        return ""
    if "ms" not in result:
        return "failed"
    eager = " eager" if result.get("cuda_graph") is False else ""
    return f"{result['ms']:.3f}{eager} ({result['error']:.0e}{'' if is_right(record, runner) else ' WRONG'})"


def number(value: float | None, form: str) -> str:
    return "" if value is None else form.format(value)


def progress(record: Record) -> str:
    """One line of figures, and one for each thing that failed."""
    figures = [f"{runner} {text}" for runner in HEADINGS if (text := cell(record, runner))]
    if seconds := record["runners"].get("tactica", {}).get("build_seconds"):
        figures.append(f"built in {seconds:.0f} s")
    lines = [f"{record['name']}: {', '.join(figures)}"]
    for owner, entry in (("worker", record), *record["runners"].items()):
        lines += [f"  {owner} {key}: {text}" for key, text in entry.items() if key.endswith("failure")]
    return "\n".join(lines)


def markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def table(records: Sequence[Record]) -> str:
    rows = []
    for record in records:
        rows.append(
            [
                title(record),
                number(record.get("floor", {}).get("ms"), "{:.3f}"),
                *(cell(record, runner) for runner in HEADINGS),
                *(number(speedup(record, peers), "{:.2f}x") for peers in BASELINES.values()),
            ]
        )
    core = [record for record in records if record["core"]]
    groups = {"Geometric mean, core": core} if 0 < len(core) < len(records) else {}
    for label, group in (groups | {"Geometric mean": records}).items():
        means = [mean_speedup(group, peers) for peers in BASELINES.values()]
        rows.append([label, "", *[""] * len(HEADINGS), *means])
    versus = [f"vs {baseline}" for baseline in BASELINES]
    return markdown(["Model, batch", "Floor", *HEADINGS.values(), *versus], rows)


COSTS = {
    "Cold build, s": ("build_seconds", "{:.0f}"),
    "Warm build, s": ("warm_seconds", "{:.1f}"),
    "Load, s": ("load_seconds", "{:.1f}"),
    "Refit, s": ("refit_seconds", "{:.1f}"),
    "First call, ms": ("first_call_ms", "{:.0f}"),
    "Host µs, same buffers": ("host_us", "{:.0f}"),
    "Host µs, three sets": ("host_us_changing_buffers", "{:.0f}"),
    "Host µs, always new": ("host_us_new_buffers", "{:.0f}"),
    "Host µs, inputs only": ("host_us_inputs_only", "{:.0f}"),
    "Arena over live peak": ("arena_over_peak", "{:.2f}"),
}


def costs(records: Sequence[Record]) -> str:
    rows = (
        [title(record), *(number(record["runners"].get("tactica", {}).get(key), form) for key, form in COSTS.values())]
        for record in records
    )
    return markdown(["Model, batch", *COSTS], rows)


def variants(records: Sequence[Record]) -> str:
    rows = []
    for record in records:
        for name, result in record.get("variant_results", {}).items():
            beside = result.get("beside", {})
            baselines = beside.get("tactica"), min((beside[peer] for peer in PEERS if peer in beside), default=None)
            ratios = [f"{baseline / result['ms']:.2f}x" if baseline else "" for baseline in baselines]
            figure = f"{result['ms']:.3f} ({result['error']:.0e})" if beside else result.get("failure", "not timed")
            rows.append([title(record), VARIANTS[name].title, figure, *ratios])
    return markdown(["Model, batch", "Variant", "ms", "vs tactica", "vs best peer"], rows) if rows else ""


def tables(records: Sequence[Record]) -> str:
    return "\n\n".join(
        filter(None, ["Median ms (relative L2 error)", table(records), costs(records), variants(records)])
    )
