"""The lines and files that scripts read after a run of trtexec."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import tactica
from tactica.runtime.files import write_file
from tactica.text import format_dims
from tactica.tools.timing import Query
from tactica.trt._enums import numpy_type

from .settings import Settings
from .specs import TYPES

_PROFILE_RUNS = 3


def write_json(path: str, rows: Sequence[Any]) -> None:
    write_file(path, ("[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n").encode())


def _lengths(query: Query) -> dict[str, float]:
    enqueue, h2d, compute, d2h = (end - start for start, end in query)
    return {
        "Latency": h2d + compute + d2h,
        "Enqueue Time": enqueue,
        "H2D Latency": h2d,
        "GPU Compute Time": compute,
        "D2H Latency": d2h,
    }


def number(value: float) -> str:
    """Six significant digits, with no exponent, which patterns such as [0-9.]+ would misread."""
    return np.format_float_positional(value, 6, fractional=False, trim="-")


def percentile(ordered: Sequence[float], share: float) -> float:
    return ordered[max(len(ordered) - 1 - math.floor((100 - share) * len(ordered) / 100), 0)]


def _figures(times: Sequence[float], shares: Sequence[float]) -> str:
    ordered = sorted(times)
    named = [("min", ordered[0]), ("max", ordered[-1])]
    named += [("mean", statistics.fmean(ordered)), ("median", statistics.median(ordered))]
    named += [(f"percentile({share:g}%)", percentile(ordered, share)) for share in shares]
    return ", ".join(f"{name} = {number(value)} ms" for name, value in named)


def summary(queries: Sequence[Query], warmed: int, settings: Settings) -> Iterator[str]:
    lengths = list(map(_lengths, queries))
    columns = {label: [one[label] for one in lengths] for label in lengths[0]}
    seconds = (max(query.d2h[1] for query in queries) - queries[0].h2d[0]) / 1e3
    yield f"Warmup completed {warmed} queries over {number(settings.schedule.warmup * 1e3)} ms"
    yield f"Timing trace has {len(queries)} queries over {number(seconds)} s"
    yield ""
    yield "=== Trace details ==="
    count = settings.averaged
    yield f"Trace averages of {count} runs:"
    for end in range(count, len(queries) + 1, count):
        gpu, host, enqueue = (
            number(statistics.fmean(columns[label][end - count : end]))
            for label in ("GPU Compute Time", "Latency", "Enqueue Time")
        )
        yield f"Average on {count} runs - GPU latency: {gpu} ms - Host latency: {host} ms (enqueue {enqueue} ms)"
    yield ""
    yield "=== Performance summary ==="
    yield f"Throughput: {number(len(queries) / seconds)} qps"
    for label, times in columns.items():
        yield f"{label}: {_figures(times, settings.percentiles)}"
    yield f"Total Host Walltime: {number(seconds)} s"
    yield f"Total GPU Compute Time: {number(sum(columns['GPU Compute Time']) / 1e3)} s"


def times_row(query: Query) -> dict[str, float]:
    row, lengths = {}, _lengths(query)
    for stage, (start, end) in zip(("Enq", "H2d", "Compute", "D2h"), query, strict=True):
        row[f"start{stage}Ms"], row[f"end{stage}Ms"] = start, end
    keys = {"h2dMs": "H2D Latency", "computeMs": "GPU Compute Time", "d2hMs": "D2H Latency", "latencyMs": "Latency"}
    return row | {key: lengths[label] for key, label in keys.items()}


def profile_rows(engine: tactica.Engine, inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The count of runs, and then each layer. The trips of a loop and the steps of one node count together."""
    context = engine.context()
    samples: dict[str, list[float]] = {}
    for run in range(_PROFILE_RUNS):
        for step in context.profile(inputs):
            samples.setdefault(" + ".join(step.nodes) or step.name, [0.0] * _PROFILE_RUNS)[run] += step.milliseconds
    total = sum(sum(times) for times in samples.values()) or 1.0
    head: list[dict[str, Any]] = [{"count": _PROFILE_RUNS}]
    return head + [
        {
            "name": name,
            "timeMs": sum(times),
            "averageMs": statistics.fmean(times),
            "medianMs": statistics.median(times),
            "percentage": 100 * sum(times) / total,
        }
        for name, times in samples.items()
    ]


def profile_lines(rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    head, *layers = rows
    keys = ("timeMs", "averageMs", "medianMs", "percentage")
    total = {"name": "Total", **{key: sum(layer[key] for layer in layers) for key in keys}}
    yield f"=== Profile ({head['count']} iterations ) ==="
    yield "   Time(ms)     Avg.(ms)   Median(ms)   Time(%)   Layer"
    for row in (*layers, total):
        yield "{timeMs:11.2f} {averageMs:12.4f} {medianMs:12.4f} {percentage:9.1f}   {name}".format(**row)


def _flat(array: np.ndarray[Any, Any]) -> list[Any]:
    kind = np.uint8 if array.dtype == bool else array.dtype if array.dtype.kind in "iuf" else np.float32
    return array.astype(kind).reshape(-1).tolist()


def output_rows(outputs: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [{"name": name, "dimensions": format_dims(a.shape), "values": _flat(a)} for name, a in outputs.items()]


def output_lines(outputs: Mapping[str, Any]) -> Iterator[str]:
    yield "Output Tensors:"
    for row in output_rows(outputs):
        yield f"{row['name']}: ({row['dimensions']})"
        yield " ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in row["values"])


def write_raw(arrays: Mapping[str, Any], role: str) -> Iterator[str]:
    """Into the working directory, whatever the tensors' names hold. Gives the files' names."""
    type_names = {numpy_type(dtype): name for name, dtype in TYPES.items()}
    stems: set[str] = set()
    for name, array in arrays.items():
        stem = re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", name)[:120]
        while stem.lower() in stems:
            stem += "_"
        stems.add(stem.lower())
        path = ".".join([stem, role, *map(str, array.shape), type_names.get(array.dtype, array.dtype.name), "raw"])
        write_file(path, array.tobytes())
        yield path
