"""Times an engine: the latency of single runs, and the throughput of runs that follow one another."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import tactica

from .timing import BlockingLane, BufferedRun, Schedule, trace, wall_ms

_MIN_RUNS = 10
_MAX_RUNS = 1_000_000
_ENQUEUED_AT_ONCE = 8
"""Few enough that the driver's queue does not fill, which would make the host wait."""


@dataclass(frozen=True)
class Latency:
    """In milliseconds."""

    min: float
    median: float
    mean: float
    p90: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Latency:
        low, median, p90, p95, p99, high = map(float, np.percentile(samples, (0, 50, 90, 95, 99, 100)))
        return cls(low, median, float(np.mean(samples)), p90, p95, p99, high)


@dataclass(frozen=True)
class Measurement:
    runs: int
    latency_ms: Latency
    """Of a run whose inputs and outputs are in the device's memory."""
    runs_per_second: float
    first_run_ms: float
    """It also sets the shape up, and copies from and to the host."""
    with_copies_ms: Latency | None
    """From NumPy inputs to NumPy outputs. None on the CPU, where nothing is copied."""
    enqueue_ms: float | None
    """The host's time for one call. None on the CPU, where the call does the work."""
    weight_bytes: int
    context_bytes: int
    """The arena, and whatever else one context holds."""
    io_bytes: int


def on_device(context: tactica.Context, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Copies in the device's memory of those that can live there."""
    tensors = {name: a for name, a in arrays.items() if isinstance(a, np.ndarray) and a.dtype.kind not in "OUS"}
    return {name: context.to_device(array) for name, array in tensors.items()}


def measure(
    engine: tactica.Engine,
    inputs: Mapping[str, Any],
    seconds: float = 3.0,
    warmup: float = 0.2,
    iterations: int | None = None,
) -> Measurement:
    """Warm up for `warmup` seconds, then time `iterations` runs, or else runs for about `seconds`."""
    context, outputs = engine.context(), {}
    first = wall_ms(lambda: outputs.update(context.run(inputs)))
    once = BufferedRun(context, {**inputs, **on_device(context, inputs)}, on_device(context, outputs))

    def timed(lane: BlockingLane, warmup: float, seconds: float) -> list[float]:
        schedule = Schedule(warmup, 0, iterations) if iterations else Schedule(warmup, seconds, _MIN_RUNS, _MAX_RUNS)
        return [query.compute[1] - query.compute[0] for query in trace([lane], schedule)[0]]

    samples = timed(BlockingLane(once, context.elapsed), warmup, seconds / 2)

    def in_a_row(count: int) -> None:
        for _ in range(count):
            once()

    context.synchronize()
    together = wall_ms(lambda: in_a_row(len(samples))) + wall_ms(context.synchronize)
    held, enqueue, with_copies = context.memory, None, None
    if engine.device != "cpu":
        enqueue = math.inf
        for _ in range(3):
            enqueue = min(enqueue, wall_ms(lambda: in_a_row(_ENQUEUED_AT_ONCE)) / _ENQUEUED_AT_ONCE)
            context.synchronize()
        with_copies = Latency.of(timed(BlockingLane(lambda: context.run(inputs)), 0, seconds / 6))
    return Measurement(
        runs=len(samples),
        latency_ms=Latency.of(samples),
        runs_per_second=len(samples) / together * 1e3,
        first_run_ms=first,
        with_copies_ms=with_copies,
        enqueue_ms=enqueue,
        weight_bytes=engine.memory,
        context_bytes=held,
        io_bytes=sum(getattr(array, "nbytes", 0) for array in (*inputs.values(), *outputs.values())),
    )
