"""Runs an engine on the caller's tensors."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tactica.ir.dtypes import OBJECT, from_numpy

from .binding import Binding
from .device import Array
from .dlpack import DeviceArray
from .session import Session

_PROFILE_REPEATS = 10


@dataclass(frozen=True)
class StepTime:
    name: str
    """The model's own name for its main node."""
    tactic: str
    milliseconds: float
    kind: str
    nodes: tuple[str, ...]
    flops: int
    traffic: int
    """The bytes that it must move at the least."""


class Context:
    """The memory and CUDA graphs for running an engine. Use one for each thread or stream."""

    def __init__(self, session: Session) -> None:
        self._session, self._device, self._queue = session, session.plans.device, session.executor.queue

    @property
    def memory(self) -> int:
        """The bytes of device memory that it holds, without the engine's weights."""
        return self._session.executor.nbytes

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> dict[str, Any]:
        """Enqueue one run and give its outputs by name. It waits only for results that go to the host.

        Outputs are NumPy arrays if every input is on the host, and stay on the device otherwise. `outputs` may
        give the buffer for any of them, which may be an input's own memory.

        `stream` is the handle of a CUDA stream. Without it, PyTorch's tensors run on its current stream, and any
        others on the default one.
        """
        return self._session.run(inputs, outputs, stream)

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one met an index out of range or overflowed float16."""
        self._session.synchronize()

    def elapsed(self, work: Callable[[], object]) -> float:
        """The milliseconds that the device takes for the runs that `work` makes on the stream of the last run."""
        return self._queue.elapsed(work)

    def to_device(self, array: np.ndarray[Any, Any]) -> Any:
        """A copy of an array in the device's memory."""
        dtype = from_numpy(array.dtype)
        if self._device.shares_host_memory or dtype is None or dtype is OBJECT:
            return array.copy()
        memory = self._device.allocate(array.nbytes)
        with self._device.spare_queue() as queue:
            queue.upload(memory.address, np.asarray(array, order="C"))
        return DeviceArray(Array(memory.address, array.shape, dtype, memory), self._device, 0)

    def profile(self, inputs: Mapping[str, Any]) -> list[StepTime]:
        """Time each step on its own, in the order in which they run."""
        times: list[StepTime] = []
        queue = self._queue

        def step_by_step(binding: Binding) -> None:
            for bound in binding.steps:
                step, repeats = bound.step, 1 if bound.step.kind in ("scatter", "plugin") else _PROFILE_REPEATS
                program = queue.program(bound.launches * (1 if self._device.shares_host_memory else repeats))
                samples = [queue.elapsed(program.run) for _ in range(1 if repeats == 1 else 5)]
                each = statistics.median(samples[-3:]) * len(bound.launches) / max(len(program.launches), 1)
                name, work = next(iter(step.nodes), step.kind), binding.values.all((step.flops, step.traffic))
                times.append(StepTime(name, bound.tactic.name, each, step.kind, step.nodes, *work))

        self.run(inputs)
        self._session.run_steps(inputs, step_by_step)
        return times


def session_of(context: Context) -> Session:
    """The inner interface of a context, for the package's other layers."""
    return context._session
