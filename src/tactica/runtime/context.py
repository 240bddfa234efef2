"""Runs an engine on the caller's tensors."""

from __future__ import annotations

import logging
import math
import statistics
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from tactica.errors import DeviceError, Error, ShapeError
from tactica.ir import constraints
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import OBJECT, DType, from_numpy
from tactica.ir.interface import Example, TensorSpec

from . import host, tensors
from .binding import Binding, Unmet
from .device import Array, Device
from .dlpack import DeviceArray
from .executor import Executor, Loaded, Run
from .interop import Borrower, Strided
from .launch_cache import LaunchCache
from .memory import Results

_log = logging.getLogger("tactica")
_VECTOR_BYTES = 16
_MAX_REMEMBERED_CALLS = 4096
_MAX_UPLOADED_VALUES = 256
_PROFILE_REPEATS = 10


class Plans(Protocol):
    """An engine, as its contexts see it."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    valued: tuple[int, ...]
    """The positions of the inputs whose values may decide shapes."""

    def select(self, example: Example, tried: list[tuple[Loaded, str]]) -> Loaded:
        """A plan for a call, other than those that were tried and failed for the reasons given."""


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


def _as_integers(array: np.ndarray[Any, Any]) -> tuple[int, ...]:
    is_float = array.dtype.kind not in "biu" and "int" not in array.dtype.name
    return tuple((array.astype(np.float64).view(np.int64) if is_float else array.astype(np.int64)).reshape(-1).tolist())


class Context:
    """The memory and CUDA graphs for running an engine. Use one for each thread or stream."""

    def __init__(self, plans: Plans, device: Device) -> None:
        self._plans, self._device = plans, device
        self._executor = Executor(device)
        self._queue = self._executor.queue
        self._flag = self._queue.flag.data
        self._calls: dict[Any, tuple[Loaded, dict[str, int]]] = {}
        self._results = Results(device, 2 * len(plans.outputs))
        self._borrower = Borrower(device, self._queue)
        self._shortcuts = LaunchCache(self._executor, self._borrower, self._results, plans.inputs, plans.outputs)
        self._loaded: Loaded | None = None
        """The plan of the last run."""
        self._uploaded: dict[tuple[int, bytes], Array] = {}
        self._warned: set[str] = set()
        self._busy = threading.Lock()

    @property
    def memory(self) -> int:
        """The bytes of device memory that it holds, without the engine's weights."""
        return self._executor.nbytes

    def run(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, stream: int | None = None
    ) -> dict[str, Any]:
        """Enqueue one run and give its outputs by name. It waits only for results that go to the host.

        Outputs are NumPy arrays if every input is on the host, and stay on the device otherwise. `outputs` may
        give the buffer for any of them. `stream` is the handle of a CUDA stream. Without it, PyTorch's tensors run on
        its current stream, and any others on the default one.
        """
        with self._busy:
            if self._flag[0]:
                self._raise_bad_index()
            if taken := self._shortcuts.take(inputs, outputs, stream):
                self._loaded, results = taken
                return results
            return self._run(inputs, {} if outputs is None else outputs, stream)

    def synchronize(self) -> None:
        """Wait for the runs so far, and raise if one of them met an index out of range."""
        with self._busy:
            self._queue.synchronize()
            self._raise_bad_index()

    def elapsed(self, work: Callable[[], object]) -> float:
        """The milliseconds that the device takes for the runs that `work` makes on the stream of the last run."""
        return self._queue.elapsed(work)

    def to_device(self, array: np.ndarray[Any, Any]) -> Any:
        """A copy of an array in the device's memory."""
        dtype = from_numpy(array.dtype)
        if self._device.shares_host_memory or dtype is None or dtype is OBJECT:
            return array.copy()
        memory, queue = self._device.allocate(array.nbytes), self._device.queue()
        queue.begin(None)
        queue.upload(memory.address, np.asarray(array, order="C"))
        queue.synchronize()
        return DeviceArray(Array(memory.address, array.shape, dtype, memory), self._device, 0)

    def profile(self, inputs: Mapping[str, Any]) -> list[StepTime]:
        """Time each step on its own, in the order in which they run."""
        times: list[StepTime] = []
        queue = self._queue

        def step_by_step(binding: Binding) -> None:
            for bound in binding.steps:
                step, repeats = bound.step, 1 if bound.step.kind in ("scatter", "native") else _PROFILE_REPEATS
                program = queue.program(bound.launches * (1 if self._device.shares_host_memory else repeats))
                samples = [queue.elapsed(program.run) for _ in range(1 if repeats == 1 else 5)]
                each = statistics.median(samples[-3:]) * len(bound.launches) / max(len(program.launches), 1)
                name, work = next(iter(step.nodes), step.kind), binding.values.all((step.flops, step.traffic))
                times.append(StepTime(name, bound.tactic.name, each, step.kind, step.nodes, *work))

        self.run(inputs)
        self._executor.instead_of_running = step_by_step
        try:
            self.run(inputs)
        finally:
            self._executor.instead_of_running = None
        return times

    def _forget(self) -> None:
        """Let go of the engine's old weights, once any run in progress has been enqueued."""
        with self._busy:
            self._calls.clear()
            self._shortcuts.clear()
            self._executor.forget()
            self._loaded = self._loaded and Loaded(self._loaded.plan, {})
            if self._executor.was_captured:
                _log.warning(
                    "CUDA graphs that were captured before the refit keep the old weights. Capture them again."
                )

    def _raise_bad_index(self) -> None:
        if blame := self._queue.flag.item():
            self._queue.flag[0] = 0
            blamed = self._loaded.plan.blamed if self._loaded else ()
            node = blamed[blame - 1] if blame <= len(blamed) else "a node"
            raise ShapeError(f"{node} was given an index that is out of range. Check the inputs that it comes from.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning("%s", message)

    def _check_names(self, given: Any, ports: tuple[TensorSpec, ...], role: str) -> None:
        names = [port.name for port in ports]
        listed = f"The model's {role}s are: " + (", ".join(f"{p.name!r} ({p.dtype} {p.dims})" for p in ports) or "none")
        if not isinstance(given, Mapping):
            raise ShapeError(f"{role}s must be a dict by name, not a {type(given).__name__}. {listed}.")
        if unknown := [name for name in given if name not in names]:
            raise ShapeError(f"{unknown[0]!r} is not an {role} of the model. {listed}.")
        if role == "input" and (missing := [name for name in names if name not in given]):
            raise ShapeError(f"input {missing[0]!r} is missing. {listed}.")

    def _borrow_input(self, value: Any, port: TensorSpec, stream: int | None) -> Array:
        if not tensors.is_on_gpu(value):
            return tensors.on_host(value, port, "input")
        try:
            return self._borrower.borrow(value, port, "input")
        except Strided as strided:
            self._warn_once(f"Input {port.name!r} is not contiguous, so it is copied through the host, which is slow.")
            array, size = strided.array, port.dtype.itemsize
            reach = [(n - 1) * stride for n, stride in zip(array.shape, strided.strides, strict=True)]
            before = -sum(min(step, 0) for step in reach)
            span = np.empty(sum(map(abs, reach)) + 1, port.dtype.numpy)
            self._queue.begin(stream or 0)
            self._borrower.wait()
            self._queue.download(span, array.address - before * size)
            gathered = np.lib.stride_tricks.as_strided(span[before:], array.shape, [s * size for s in strided.strides])
            return self._executor.to_device(gathered, port.dtype)

    def _run(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], stream: int | None) -> dict[str, Any]:
        plans = self._plans
        if type(inputs) is not dict or len(inputs) != len(plans.inputs):
            self._check_names(inputs, plans.inputs, "input")
        if stream is not None and not isinstance(stream, int):
            raise Error(f"`stream` is the integer handle of a CUDA stream, not a {type(stream).__name__}.")
        if type(outputs) is not dict:
            self._check_names(outputs, plans.outputs, "output")
        stream = self._borrower.begin(stream, (*inputs.values(), *outputs.values()))
        try:
            given = [self._borrow_input(inputs[port.name], port, stream) for port in plans.inputs]
        except KeyError:
            self._check_names(inputs, plans.inputs, "input")
            raise
        stays = not all(array.on_host for array in given)
        targets = _Targets(self, outputs, stream, stays)
        self._queue.begin(0 if stream is None and (stays or targets.on_gpu) else stream)
        self._borrower.wait()
        try:
            run, results = self._execute(given, targets)
            if stays and not plans.valued:
                self._shortcuts.note(inputs, outputs, results, run)
            delivered = targets.deliver(results)
        finally:
            self._borrower.end()
        if targets.waited:
            self._raise_bad_index()
        return delivered

    def _execute(self, given: list[Array], targets: _Targets) -> tuple[Run, list[Array]]:
        plans = self._plans
        values = {at: self._values_of(given[at]) for at in plans.valued}
        key = (*(array.shape for array in given), *values.values())
        known = self._calls.get(key)
        tried: list[tuple[Loaded, str]] = []
        while True:
            loaded, symbols = known or self._select(given, values, tried)
            self._loaded = loaded
            body = loaded.plan.body
            arrays = dict(zip(body.inputs, map(self._staged, given, range(len(given))), strict=True))
            run = Run(loaded, dict(symbols), arrays, targets.place)
            try:
                results = self._executor.execute(body, run)
                break
            except Unmet as unmet:
                shapes = {port.name: array.shape for port, array in zip(plans.inputs, given, strict=True)}
                reason = constraints.explain(unmet.constraint, unmet.values, loaded.plan.origins, shapes)
                if not unmet.constraint.assumed:
                    raise ShapeError(reason) from None
                tried.append((loaded, reason.partition(" Change the inputs")[0]))
                known = None
        if known is None:
            if len(self._calls) >= _MAX_REMEMBERED_CALLS:
                self._calls.clear()
            # Choosing may have shown that the values of more inputs matter, which this key lacks.
            if len(plans.valued) == len(key) - len(given):
                self._calls[key] = loaded, symbols
        return run, results

    def _values_of(self, array: Array) -> tuple[int, ...]:
        if array.dtype is OBJECT:
            return (host.ranks_present(array.owner),)
        return _as_integers(array.owner if array.on_host else self._executor.to_host(array))

    def _select(
        self, given: list[Array], values: dict[int, tuple[int, ...]], tried: list[tuple[Loaded, str]]
    ) -> tuple[Loaded, dict[str, int]]:
        plans = self._plans
        named = {port.name: array for port, array in zip(plans.inputs, given, strict=True)}
        read = {plans.inputs[at].name: found for at, found in values.items()}
        example = Example({name: array.shape for name, array in named.items()}, _Values(read, named, self._values_of))
        loaded = plans.select(example, tried)
        return loaded, {
            symbol: (example.values if origin.is_value else example.shapes)[origin.input][origin.position]
            for symbol, origin in loaded.plan.origins.items()
        }

    def _uploaded_values(self, array: Array, position: int) -> Array:
        """An input that decides shapes is copied once, so that a captured run needs no copy from the host."""
        key = position, array.owner.tobytes()
        if (kept := self._uploaded.get(key)) is None:
            if self._queue.capturing:
                raise DeviceError("new values cannot be set up during stream capture. Run them once before capturing.")
            if len(self._uploaded) >= _MAX_UPLOADED_VALUES:
                self._uploaded.clear()
            kept = self._uploaded[key] = self._executor.to_device(array.owner, array.dtype)
        self._executor.keep_if_capturing(kept.owner)
        return kept

    def _staged(self, array: Array, position: int) -> Array:
        if array.on_host:
            if not self._device.shares_host_memory and array.dtype is not OBJECT:
                if position in self._plans.valued:
                    return self._uploaded_values(array, position)
                if self._queue.capturing:
                    name = self._plans.inputs[position].name
                    raise DeviceError(f"input {name!r} is on the host, which stream capture cannot read. Move it.")
            return self._executor.to_device(array.owner, array.dtype)
        if array.address and array.address % _VECTOR_BYTES == 0:
            return array
        if array.address:
            self._warn_once(f"An input is not aligned to {_VECTOR_BYTES} bytes, so it is copied first.")
        aligned = self._executor.temporary(array.shape, array.dtype)
        self._queue.copy(aligned.address, array.address, array.nbytes)
        return aligned


class _Values(dict[str, tuple[int, ...]]):
    """The values of inputs, read when first asked for."""

    def __init__(
        self, known: dict[str, tuple[int, ...]], arrays: dict[str, Array], read: Callable[[Array], tuple[int, ...]]
    ) -> None:
        super().__init__(known)
        self._arrays, self._read = arrays, read

    def __missing__(self, name: str) -> tuple[int, ...]:
        return self.setdefault(name, self._read(self._arrays[name]))


class _Targets:
    """Where the outputs of one run go."""

    def __init__(self, context: Context, buffers: Mapping[str, Any], stream: int | None, stays: bool) -> None:
        self._context, self._buffers, self._stream, self._stays = context, buffers, stream, stays
        self._ports = ports = context._plans.outputs
        self._given: dict[int, Array] = {}
        self.on_gpu, self.waited = False, context._device.shares_host_memory
        for position, port in enumerate(ports):
            if port.name in buffers:
                self._given[position] = self._borrow(buffers[port.name], port)
        if len(self._given) != len(buffers):
            context._check_names(buffers, ports, "output")

    def _borrow(self, value: Any, port: TensorSpec) -> Array:
        if tensors.is_on_gpu(value):
            self.on_gpu = True
            try:
                return self._context._borrower.borrow(value, port, "output")
            except Strided:
                raise ShapeError(f"the buffer for output {port.name!r} must be contiguous.") from None
        array = tensors.on_host(value, port, "output")
        if not hasattr(value, "shape") or not (array.owner.flags.c_contiguous and array.owner.flags.writeable):
            raise ShapeError(f"the buffer for output {port.name!r} must be a contiguous array that can be written.")
        array.address = array.owner.ctypes.data
        return array

    def place(self, position: int, shape: tuple[int, ...], dtype: DType) -> Array:
        port, device, target = self._ports[position], self._context._device, self._given.get(position)
        if dtype is not port.dtype:  # Only where the engine had nothing but the file's word for it.
            if target is not None:
                raise ShapeError(f"the buffer for output {port.name!r} must be {dtype}, but is {port.dtype}.")
            port = TensorSpec(port.name, dtype, None)
        if target is None:
            if device.shares_host_memory:
                return self._context._executor.to_device(_empty(shape, port), port.dtype)
            if self._stays:
                if self._context._queue.capturing:
                    raise DeviceError(f"output {port.name!r} needs a buffer in `outputs` during stream capture.")
                memory = self._context._results.allocate(math.prod(shape) * port.dtype.itemsize)
                return Array(memory.address, shape, port.dtype, memory)
        elif target.shape != shape:
            raise ShapeError(
                f"the buffer for output {port.name!r} is {format_shape(target.shape)}, "
                f"but for these inputs the output is {format_shape(shape)}."
            )
        elif target.on_host == device.shares_host_memory and target.address % _VECTOR_BYTES == 0:
            return target
        return self._context._executor.temporary(shape, port.dtype)

    def deliver(self, results: list[Array]) -> dict[str, Any]:
        context, delivered = self._context, {}
        for position, (port, result) in enumerate(zip(self._ports, results, strict=True)):
            target = self._given.get(position)
            if target is not None:
                if target.on_host and target is not result:
                    context._queue.download(target.owner, result.address)
                    self.waited = True
                elif target is not result:
                    context._queue.copy(target.address, result.address, result.nbytes)
                delivered[port.name] = self._buffers[port.name]
            elif result.on_host:
                delivered[port.name] = result.owner
            elif self._stays:
                delivered[port.name] = DeviceArray(result, context._device, self._stream or 0)
            else:
                delivered[port.name] = context._executor.to_host(result)
                self.waited = True
        return delivered


def _empty(shape: tuple[int, ...], port: TensorSpec) -> np.ndarray[Any, Any]:
    try:
        return np.empty(shape, port.dtype.numpy)
    except (MemoryError, ValueError):
        raise DeviceError(f"the host has no memory for output {port.name!r}, {format_shape(shape)}.") from None
