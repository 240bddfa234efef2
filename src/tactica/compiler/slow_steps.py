"""Finds the steps that take much of a run, and far longer than the device's roofline allows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tactica.ir.values import Values
from tactica.plan.plan import Plan, Step
from tactica.report import Cause, Entry

_LEAST_SHARE, _LEAST_RATIO = 0.1, 5
_LAUNCH_SECONDS = 2e-6
"""What the smallest kernel takes when it is timed alone."""
# Dense float16 operations of one SM in one cycle, by compute capability. The others have 1,024.
_TENSOR_CORE_OPERATIONS = {80: 2048, 87: 2048, 90: 4096, 100: 8192, 103: 8192}
# The shares of the data sheet's rates that a large GEMM and a large copy reach.
_GEMM_SHARE, _COPY_SHARE = 0.75, 0.9


@dataclass(frozen=True)
class Roofline:
    flops: dict[int, float]
    """Operations a second, by the bits of the operands."""
    bandwidth: float
    """Bytes a second."""
    launch: float = _LAUNCH_SECONDS

    def floor(self, flops: int, traffic: int, bits: int) -> float:
        """The least seconds for a step."""
        return max(flops / self.flops[min(max(bits, 8), 64)], traffic / self.bandwidth, self.launch)


def roofline(device: Any, tf32: bool) -> Roofline | None:
    """From a GPU's clocks, so that nothing has to run. None for the CPU, which does not state its rates."""
    if device.shares_host_memory:
        return None
    cycles = _GEMM_SHARE * device.attribute("MULTIPROCESSOR_COUNT") * device.attribute("CLOCK_RATE") * 1e3
    pins, transfers = device.attribute("GLOBAL_MEMORY_BUS_WIDTH"), 2 * device.attribute("MEMORY_CLOCK_RATE") * 1e3
    half = cycles * _TENSOR_CORE_OPERATIONS.get(device.capability, 1024)
    plain = cycles * (128 if device.capability <= 80 else 256)
    double = plain / (2 if device.capability in (80, 90, 100) else 64)
    flops = {8: 2 * half, 16: half, 32: half / 2 if tf32 and device.capability >= 80 else plain, 64: double}
    return Roofline(flops, _COPY_SHARE * transfers * pins / 8) if cycles and pins and transfers else None


def slow_steps(plan: Plan, opt: Values, limits: Roofline) -> Iterator[Entry]:
    """The slowest first, by the tuner's times at the opt shapes. A step that was not timed counts as its floor."""

    def figures(step: Step) -> tuple[float, float, str]:
        tactic = step.tactic_at(opt)
        bits = min(plan.buffers[buffer].dtype.bits for buffer in step.buffers[step.written :][:2] or step.buffers)
        floor = limits.floor(opt(step.flops), opt(step.traffic), 1 << (bits - 1).bit_length())
        return dict(tactic.timings).get(tactic.name, floor), floor, tactic.name

    steps = [(*figures(step), step) for step in plan.steps()]
    total = sum(seconds for seconds, *_ in steps)
    for seconds, floor, tactic, step in sorted(steps, key=lambda found: -found[0]):
        if seconds > _LEAST_SHARE * total and seconds > _LEAST_RATIO * floor:
            text = f"{step.name!r} ({step.kind}, {tactic}) takes {seconds * 1e6:,.0f} us"
            text += f": {seconds / total:.0%} of the time, and {seconds / floor:.0f} times its floor"
            yield Entry(text, Cause.SLOW_STEP, step.name, tactic)
