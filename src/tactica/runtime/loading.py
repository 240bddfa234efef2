"""Puts a plan's weights on a device, in the form that its kernels read."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
import math
from collections.abc import Callable, Container, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from tactica.ir import sizes
from tactica.ir.dtypes import OBJECT, DType
from tactica.ir.values import Values
from tactica.plan.plan import Buffer, HostStep, Plan, Segment, lifetimes_in

from . import memory
from .binding import Binding, Layout
from .device import Array, Device
from .faults import Faults, Overflowed

HostFunction: TypeAlias = Callable[..., Sequence[Any]]


def _resolve(name: str, payload: Any) -> HostFunction:
    """The payload names a function of `tactica.host.<name>` and its settings, unless that has its own `prepare`."""
    module = importlib.import_module(f"tactica.host.{name}")
    if hasattr(module, "prepare"):
        return module.prepare(payload)
    function = functools.partial(getattr(module, payload["function"]), **payload["settings"])
    return lambda *arguments: result if isinstance(result := function(*arguments), tuple) else (result,)


@dataclass(eq=False)
class Loaded:
    """A plan with its weights packed on a device. Contexts share it."""

    plan: Plan
    constants: dict[int, Array]
    made_for: object = None
    """The call that it was compiled for, if it is a general plan."""
    host_functions: dict[int, HostFunction] = field(default_factory=dict)
    prepared: dict[str, HostFunction] = field(default_factory=dict)
    """The host functions of all the engine's plans, by their work. A seed's sequence goes on from plan to plan."""
    overflowed: bool = False
    """Whether float16 could not hold one of its constants, so that it must not run."""

    def host_function(self, step: HostStep) -> HostFunction:
        if id(step) not in self.host_functions:
            work = step.function, step.payload
            self.host_functions[id(step)] = self.prepared.setdefault(repr(work), _resolve(*work))
        return self.host_functions[id(step)]


def raw_value(buffer: Buffer, plan: Plan, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    if buffer.weight is not None:
        return np.require(weights[buffer.weight], requirements=("C", "A"))
    blob, shape = plan.blobs[buffer.literal or ""], [sizes.hi(extent) for extent in buffer.shape]
    if buffer.dtype is OBJECT:
        return np.array(json.loads(blob), object).reshape(shape)
    return np.frombuffer(blob, buffer.dtype.numpy).reshape(shape).copy()


def _allocate(device: Device, wanted: Mapping[int, tuple[tuple[int, ...], DType]]) -> dict[int, Array]:
    """One allocation for many tensors."""
    starts, end = memory.packed(math.prod(shape) * dtype.itemsize for shape, dtype in wanted.values())
    block = device.allocate(end)
    return {b: Array(block.address + at, *wanted[b], block) for b, at in zip(wanted, starts, strict=True)}


def is_raw(buffer: Buffer) -> bool:
    return buffer.weight is not None or buffer.literal is not None


def derivations_of(plan: Plan) -> dict[int, str]:
    """For each constant, a hash of how it is made: kernels are named by content, so other plans arrive at the same."""

    def digest(number: int, *how: Any) -> str:
        facts = (plan.buffers[number].dtype, plan.buffers[number].shape, how)
        return hashlib.sha256(json.dumps(facts, default=repr).encode()).hexdigest()

    found = {n: digest(n, buffer.weight, buffer.literal) for n, buffer in enumerate(plan.buffers) if is_raw(buffer)}
    for step in plan.setup.steps:
        made, *read = step.buffers
        launches = [tactic.launches for tactic in step.tactics]
        found[made] = digest(made, launches, [found[number] for number in read])
    return found


def setup_without(setup: Segment, present: Container[int]) -> Segment:
    """The part of the setup that makes the constants that are still missing."""
    results = tuple(number for number in setup.results if number not in present)
    needed, steps = set(results), []
    for step in reversed(setup.steps):
        if step.buffers[0] in needed:
            steps.append(step)
            needed.update(number for number in step.buffers if number not in present)
    steps.reverse()
    local = {number for number, _, _ in setup.lifetimes}
    lifetimes = tuple(life for life in lifetimes_in(steps) if life[0] in local)
    return replace(setup, steps=tuple(steps), results=results, lifetimes=lifetimes)


def load(plan: Plan, weights: Mapping[str, np.ndarray], device: Device, shared: MutableMapping[str, Array]) -> Loaded:
    """`shared` holds what the other plans of these weights have loaded, and gains what this one adds."""
    values, derivations = Values({}), derivations_of(plan)
    arrays = {number: shared[derivations[number]] for number in plan.setup.results if derivations[number] in shared}
    setup = setup_without(plan.setup, arrays)
    kept = set(setup.results)
    touched = dict.fromkeys((*setup.results, *(number for step in setup.steps for number in step.buffers)))
    raw = {n: raw_value(plan.buffers[n], plan, weights) for n in touched if is_raw(plan.buffers[n]) and n not in arrays}
    arrays |= {
        number: Array(0 if dtype is OBJECT else value.ctypes.data, value.shape, dtype, value, True)
        for number, value in raw.items()
        if (dtype := plan.buffers[number].dtype) is OBJECT or device.shares_host_memory
    }
    described = {
        n: (values.all(plan.buffers[n].shape), plan.buffers[n].dtype) for n in (*raw, *setup.results) if n not in arrays
    }
    arrays |= _allocate(device, {n: form for n, form in described.items() if n in kept})
    arrays |= _allocate(device, {n: form for n, form in described.items() if n not in kept})
    layout = Layout(plan, setup, values)
    arena = device.allocate(layout.arena_bytes)
    loaded = Loaded(plan, {number: arrays[number] for number in plan.setup.results})
    with device.spare_queue() as queue:
        queue.flag[0] = 0  # An interrupted load may have left it set.
        for number, value in raw.items():
            if number in described:
                queue.upload(arrays[number].address, value)
        binding = Binding(layout, arrays, arena.address, queue)
        binding.point_at([arrays[buffer].address for buffer in setup.results])
        binding.program.run()
        device.preload(plan, queue)
        queue.synchronize()
        try:
            Faults(queue.flag, plan).check(repeatable=True)
            shared.update((derivations[number], arrays[number]) for number in setup.results)
        except Overflowed:
            loaded.overflowed = True
    return loaded
