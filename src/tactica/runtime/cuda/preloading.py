"""Loads a plan's kernels and libraries with the engine, so that no call has to wait for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tactica.ir.values import Values
from tactica.plan.launches import CublasLtGemm, CudaKernel, CudnnConvolution, Launch, LibraryCall, evaluated
from tactica.plan.plan import Plan, Step
from tactica.runtime import memory
from tactica.runtime.binding import Unmet, choose
from tactica.runtime.device import Queue

from . import cublaslt, cudnn
from .gpu import Gpu

_MAX_WARM_UP_BYTES = 1 << 30


def preload(plan: Plan, device: Gpu, queue: Queue) -> None:
    """A library's failure is ignored here. If it fails again when it is needed, the next tactic is taken."""
    steps = (step for segment in plan.segments()[1:] for step in (*segment.shape_steps, *segment.steps))
    samples: dict[Launch[int], None] = {}
    for launch in (launch for step in steps for tactic in step.tactics for launch in tactic.launches):
        if isinstance(launch, CudaKernel) and isinstance(launch.shared, int):
            device.function(launch, plan.blobs[launch.code])
        elif isinstance(launch, CublasLtGemm):
            samples[cublaslt.sample(launch)] = None
        elif isinstance(launch, CudnnConvolution):
            samples[cudnn.sample(launch)] = None
    for sample in samples:
        if _is_new(device, sample):
            with contextlib.suppress(Exception):
                queue.prepare(sample, {})
    for call, nbytes in _tuned_library_calls(plan) if samples else ():
        if sum(nbytes) <= _MAX_WARM_UP_BYTES and _is_new(device, call):
            with contextlib.suppress(Exception):
                _warm_up(call, nbytes, device, queue)


def _is_new(device: Gpu, call: Launch[int]) -> bool:
    seen = call in device.preloaded
    device.preloaded.add(call)
    return not seen


def _tuned_library_calls(plan: Plan) -> Iterator[tuple[Launch[int], list[int]]]:
    """Each at a shape that was tuned for, with the bytes of each slot of its step."""
    for values in map(Values, plan.tuned_for):
        for segment in plan.segments()[1:]:
            if all(symbol in values.symbols for symbol in segment.symbols):
                for step in segment.steps:
                    with contextlib.suppress(Unmet):
                        yield from _library_calls(plan, step, values)


def _library_calls(plan: Plan, step: Step, values: Values) -> Iterator[tuple[Launch[int], list[int]]]:
    tactic = choose(step, values)
    for launch in tactic.launches:
        if isinstance(launch, LibraryCall):
            nbytes = [plan.buffers[number].nbytes(values) for number in step.buffers]
            yield evaluated(launch, values), [*nbytes, *values.all(tactic.scratch)]


def _warm_up(call: Launch[int], nbytes: list[int], device: Gpu, queue: Queue) -> None:
    """A library loads a kernel only when it first runs. What it reads here does not matter."""
    offsets, total = memory.packed(nbytes)
    scratch, launch = device.allocate(total), queue.prepare(call, {})
    launch.point_at([scratch.address + offset for offset in offsets])
    launch.run()
    queue.synchronize()
