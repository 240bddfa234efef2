"""Loads a plan's kernels and libraries with the engine, so that no call has to wait for them."""

from __future__ import annotations

import contextlib
import importlib
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tactica.ir.values import Values
from tactica.plan.plan import Call, Plan, Step
from tactica.runtime import memory
from tactica.runtime.binding import Unmet, choose, evaluated
from tactica.runtime.device import Queue

if TYPE_CHECKING:
    from .device import CudaDevice

_MAX_REHEARSED_BYTES = 1 << 30


def preload(plan: Plan, device: CudaDevice, queue: Queue) -> None:
    """A library that fails here is let be. If it fails again when it is needed, the next tactic is taken."""
    steps = (step for segment in plan.segments()[1:] for step in (*segment.shape_steps, *segment.steps))
    uses_library = False
    for call in (call for step in steps for choice in step.choices for call in choice.calls):
        if call.code is not None:
            if isinstance(call.config["shared"], int):
                device.function(plan.blobs[call.code], call.config)
            continue
        uses_library = True
        if _is_new(device, (call.kind, call.config.get("operand_type") or call.config["type"])):
            with contextlib.suppress(Exception):
                importlib.import_module(f"{__package__}.{call.kind}").start(queue, call.config)
    for call, config, nbytes in _tuned_library_calls(plan) if uses_library else ():
        if sum(nbytes) <= _MAX_REHEARSED_BYTES and _is_new(device, (call.kind, repr(config))):
            with contextlib.suppress(Exception):
                _rehearse(call, config, nbytes, device, queue)


def _is_new(device: CudaDevice, use: tuple[str, str]) -> bool:
    seen = use in device.preloaded
    device.preloaded.add(use)
    return not seen


def _tuned_library_calls(plan: Plan) -> Iterator[tuple[Call, dict[str, Any], list[int]]]:
    """Each at a shape that was tuned for, with its config there, and the bytes of each buffer that it can name."""
    for values in map(Values, plan.tuned_for):
        for segment in plan.segments()[1:]:
            if all(symbol in values.symbols for symbol in segment.symbols):
                for step in segment.steps:
                    with contextlib.suppress(Unmet):
                        yield from _library_calls(plan, step, values)


def _library_calls(plan: Plan, step: Step, values: Values) -> Iterator[tuple[Call, dict[str, Any], list[int]]]:
    choice = choose(step, values)
    for call in choice.calls:
        if call.code is None:
            buffers = (plan.buffers[number] for number in step.buffers)
            nbytes = [math.prod(values.all(buffer.shape)) * buffer.dtype.itemsize for buffer in buffers]
            yield call, evaluated(call.config, values), [*nbytes, *values.all(choice.scratch)]


def _rehearse(call: Call, config: dict[str, Any], nbytes: list[int], device: CudaDevice, queue: Queue) -> None:
    """A library loads a kernel only when it first runs. What it reads here does not matter."""
    offsets, total = memory.place([(size, 0, 0) for size in nbytes])
    scratch, launch = device.allocate(total), queue.prepare(call, config, {})
    launch.point_at([scratch.address + offset for offset in offsets])
    launch.run()
    queue.synchronize()
