"""What a build did, for people."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import tactica
from tactica.text import format_bytes, format_dims, profile_lines, state_lines

from . import output

_MOST_LISTED = 8


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items(), key=lambda pair: -pair[1])) or "none"


def _first(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], *[f"and {more} more, which --json lists"] * (more > 0)]


def _interface(engine: tactica.Engine) -> Iterator[tuple[str, list[str]]]:
    for label, specs in (("Inputs", engine.inputs), ("Outputs", engine.outputs)):
        yield label, [f"{spec.name}: {spec.dtype} {format_dims(spec.shape)}" for spec in specs] or ["none"]
    yield "State", state_lines(engine.state, engine.capacity)
    for at, profile in enumerate(engine.profiles):
        yield f"Profile {at}" if len(engine.profiles) > 1 else "Profile", profile_lines(profile, format_dims)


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
        ("Device", [device_line(engine, report.device)]),
        ("Kernels", [report.toolchain]),
        *_interface(engine),
        ("Steps", [f"{sum(report.steps.values())} from {report.nodes} nodes: {_counted(report.steps)}"]),
        ("Fusions", [f"{report.fused_steps} of the steps stand for several nodes"]),
        ("Tactics", [_counted(report.tactics)]),
        ("Tuning", [f"{report.timed} timed, {report.from_cache} from the timing cache" if tuned else "nothing timed"]),
        (
            "Memory",
            [f"{format_bytes(report.weight_bytes)} of weights, {format_bytes(report.arena_bytes)} arena at opt"],
        ),
        ("Kept wide", _first(report.kept_wide)),
        ("Calibration", str(report.calibration or "").splitlines()),
        ("Also for", [", ".join(report.targets)] if report.targets else []),
        ("Slow steps", _first(report.slow_steps)),
        ("Passed over", _first(report.passed_over) or ["none"]),
        ("Fallbacks", _first(report.fallbacks) or ["none"]),
    ]
    output.facts(rows)
