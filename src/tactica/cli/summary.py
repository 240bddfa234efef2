"""What a build did, for people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import tactica
from tactica.text import format_bytes, format_dims, format_ranges, state_line

from . import output

_MOST_LISTED = 8


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items(), key=lambda pair: -pair[1])) or "none"


def _rows(label: str, lines: Sequence[str], most: int | None = None) -> Iterator[tuple[str, str]]:
    shown = list(lines[:most]) or ["none"]
    if len(lines) > len(shown):
        shown.append(f"and {len(lines) - len(shown)} more, which --json lists")
    return ((label if at == 0 else "", line) for at, line in enumerate(shown))


def _specs(engine: tactica.Engine) -> Iterator[tuple[str, str]]:
    for label, specs in (("Inputs", engine.inputs), ("Outputs", engine.outputs)):
        yield from _rows(label, [f"{spec.name}: {spec.dtype} {format_dims(spec.shape)}" for spec in specs])
    if engine.state:
        yield from _rows("State", [state_line(engine.state, engine.capacity)])
    for at, profile in enumerate(engine.profiles):
        groups = (("", profile.shapes), ("values of ", profile.values))
        lines = [
            f"{prefix}{name}: min {format_dims(low)}, opt {format_dims(best)}, max {format_dims(high)}"
            for prefix, ranges in groups
            for name, (low, best, high) in ranges.items()
        ]
        lines += [f"{name}: {format_ranges(dims)}" for name, dims in profile.dims.items()]
        if lines:
            yield from _rows(f"Profile {at}" if len(engine.profiles) > 1 else "Profile", lines)


def device_line(engine: tactica.Engine, name: str) -> str:
    if engine.device == "cpu" and engine.precision in ("tf32", "fp16", "bf16"):
        return f"{name}, fp32 ({engine.precision} is for GPUs)"
    return f"{name}, {engine.precision}"


def show_report(engine: tactica.Engine) -> None:
    """For an engine that has just been built."""
    report = engine.report
    assert report is not None
    tuned = report.timed or report.from_cache
    rows = [
        ("Device", device_line(engine, report.device)),
        ("Kernels", report.toolchain),
        *_specs(engine),
        ("Steps", f"{sum(report.steps.values())} from {report.nodes} nodes: {_counted(report.steps)}"),
        ("Fusions", f"{report.fused_steps} of the steps stand for several nodes"),
        ("Tactics", _counted(report.tactics)),
        ("Tuning", f"{report.timed} timed, {report.from_cache} from the timing cache" if tuned else "nothing timed"),
        ("Memory", f"{format_bytes(report.weight_bytes)} of weights, {format_bytes(report.arena_bytes)} arena at opt"),
        *(_rows("Kept wide", report.kept_wide, _MOST_LISTED) if report.kept_wide else ()),
        *(_rows("Calibration", str(report.calibration).splitlines()) if report.calibration else ()),
        *(_rows("Also for", [", ".join(report.targets)]) if report.targets else ()),
        *(_rows("Slow steps", report.slow_steps, _MOST_LISTED) if report.slow_steps else ()),
        *_rows("Passed over", report.passed_over, _MOST_LISTED),
        *_rows("Fallbacks", report.fallbacks, _MOST_LISTED),
    ]
    output.table(None, rows)
