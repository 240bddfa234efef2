"""Each step's time beside its floor: the least that its arithmetic, or else its memory traffic, could take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

import tactica
from tactica.tools.samples import one_node

from .bench import measure, on_device

_PROBE_SECONDS = 0.2
_ROW = 1024
_NEARLY_A_LAUNCH = 1.5


@dataclass(frozen=True)
class Rates:
    flops_per_second: float
    copies: tuple[tuple[int, float], ...]
    """The bytes that a plain copy reads and writes, and the milliseconds that it takes, from small to large.

    One rate would not do: a small step takes as long as its launch, and a middling one finds its data in a cache.
    """

    @property
    def bytes_per_second(self) -> float:
        """Of the largest copy."""
        return self.copies[-1][0] / self.copies[-1][1] * 1e3

    def floor(self, flops: int, traffic: int) -> tuple[float, str]:
        """The milliseconds that a step needs, and what for."""
        sizes, times = zip(*self.copies, strict=True)
        moving = float(np.interp(traffic, sizes, times)) if traffic < sizes[-1] else traffic / sizes[-1] * times[-1]
        if (computing := flops / self.flops_per_second * 1e3) > moving:
            return computing, "compute"
        return moving, "launch" if moving < times[0] * _NEARLY_A_LAUNCH else "memory"


@dataclass(frozen=True)
class StepRow:
    name: str
    nodes: tuple[str, ...]
    kind: str
    tactic: str
    calls: int
    """More than one for a step in a loop, or for a node that takes several like steps. The figures are their sums."""
    ms: float
    flops: int
    bytes: int
    floor_ms: float
    bound: str
    """What sets the floor: "compute", "memory" or "launch"."""


def step_rows(context: tactica.Context, inputs: Mapping[str, Any], rates: Rates) -> list[StepRow]:
    """In the order in which they first run."""
    groups: dict[tuple[str, tuple[str, ...], str, str], list[tactica.StepTime]] = {}
    for step in context.profile({**inputs, **on_device(context, inputs)}):
        groups.setdefault((step.name, step.nodes, step.kind, step.tactic), []).append(step)
    rows = []
    for key, steps in groups.items():
        flops, traffic = sum(step.flops for step in steps), sum(step.traffic for step in steps)
        floors = [rates.floor(step.flops, step.traffic) for step in steps]
        taken = sum(step.milliseconds for step in steps)
        rows.append(StepRow(*key, len(steps), taken, flops, traffic, sum(ms for ms, _ in floors), max(floors)[1]))
    return rows


def measured_flops(device: str, precision: str) -> float:
    """The rate of a large GEMM, in the type that GEMMs have at this precision, or else in fp16."""
    side = 1024 if device == "cpu" else 4096
    precision = "fp32" if device == "cpu" else precision if precision in ("fp32", "tf32", "bf16") else "fp16"
    dtype = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}.get(precision, np.float32)
    matrix = np.random.default_rng(0).random((side, side), np.float32).astype(dtype)
    model = one_node("MatMul", dtype, {"a": matrix.shape, "b": matrix.shape}, matrix.shape)
    engine = tactica.build(model, device=device, precision=precision, effort=0 if device == "cpu" else 1)
    measured = measure(engine, {"a": matrix, "b": matrix}, _PROBE_SECONDS, warmup=0.05)
    return 2 * side**3 * max(1e3 / measured.latency_ms.min, measured.runs_per_second)


def measured_copies(device: str) -> tuple[tuple[int, float], ...]:
    """For `Rates`: copies that are timed as steps are, from one row to more than the device's caches hold."""
    counts = [2**power for power in range(15 if device == "cpu" else 17)]
    ranges = {"a": ((1, _ROW), (counts[-1], _ROW), (counts[-1], _ROW))}
    engine = tactica.build(
        one_node("Neg", np.float32, {"a": (None, _ROW)}, (None, _ROW)), [ranges], device, "fp32", effort=0
    )
    context, times = engine.context(), []
    for count in counts:
        rows = on_device(context, {"a": np.ones((count, _ROW), np.float32)})
        times.append(min(sum(step.milliseconds for step in context.profile(rows)) for _ in range(2)))
    steady = np.minimum.accumulate(times[::-1])[::-1]  # A copy that took longer than a larger one was disturbed.
    return tuple((2 * 4 * _ROW * count, float(ms)) for count, ms in zip(counts, steady, strict=True))


def copies_at(bytes_per_second: float) -> tuple[tuple[int, float], ...]:
    """For `Rates`: copies of every size at one rate."""
    return (0, 0.0), (1 << 30, (1 << 30) / bytes_per_second * 1e3)
