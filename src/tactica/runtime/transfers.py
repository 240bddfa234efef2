"""Brings a call's inputs to where kernels can read them, and its outputs to where the caller wants them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tactica.errors import DeviceError, ShapeError, log
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import OBJECT, DType
from tactica.ir.interface import TensorSpec

from . import tensors
from .device import VECTOR_BYTES, Array
from .dlpack import DeviceArray
from .executor import Executor
from .interop import Interop
from .memory import Results

_MAX_UPLOADED_VALUES = 256


class Inputs:
    """Serves all the calls of a session."""

    def __init__(self, executor: Executor, interop: Interop) -> None:
        self._executor, self._queue, self._interop = executor, executor.queue, interop
        self._uploaded: dict[tuple[str, bytes], Array] = {}
        self._warned: set[str] = set()

    def borrow(self, value: Any, spec: TensorSpec) -> Array:
        """Check its type, and look at it where it lies."""
        if not tensors.is_on_gpu(value):
            return tensors.on_host(value, spec, "input")
        array, strides = self._interop.borrow(value, spec, "input")
        if strides:
            self._warn_once(f"Input {spec.name!r} is not contiguous, so it is copied through the host, which is slow.")
        return self._contiguous(array, strides) if strides else array

    def values_of(self, array: Array) -> tuple[int, ...]:
        """What a plan may need of an input that decides shapes."""
        if array.dtype is OBJECT:  # Of a sequence or an optional, that is a bit for each rank among its tensors.
            held = array.owner if isinstance(array.owner, (list, tuple)) else [array.owner]
            return (sum({1 << np.ndim(tensor) for tensor in held}) if array.owner is not None else 0,)
        return tensors.as_integers(array.owner if array.on_host else self._executor.to_host(array))

    def place(self, array: Array, name: str, decides_shapes: bool) -> Array:
        """The input, or a copy of it, in the device's memory and aligned."""
        if array.on_host:
            if not self._executor.device.shares_host_memory and array.dtype is not OBJECT:
                if decides_shapes:
                    return self._upload_once(array, name)
                if self._queue.capturing:
                    raise DeviceError(f"input {name!r} is on the host, which stream capture cannot read. Move it.")
            return self._executor.to_device(array.owner, array.dtype)
        if array.address and array.address % VECTOR_BYTES == 0:
            return array
        if array.address:
            self._warn_once(f"An input is not aligned to {VECTOR_BYTES} bytes, so it is copied first.")
        aligned = self._executor.temporary(array.shape, array.dtype)
        self._queue.copy(aligned.address, array.address, array.nbytes)
        return aligned

    def _contiguous(self, array: Array, strides: Sequence[int]) -> Array:
        size, reach = array.dtype.itemsize, [(n - 1) * stride for n, stride in zip(array.shape, strides, strict=True)]
        before = -sum(min(step, 0) for step in reach)
        span = np.empty(sum(map(abs, reach)) + 1, array.dtype.numpy)
        self._interop.wait()
        self._queue.download(span, array.address - before * size)
        gathered = np.lib.stride_tricks.as_strided(span[before:], array.shape, [stride * size for stride in strides])
        return self._executor.to_device(gathered, array.dtype)

    def _upload_once(self, array: Array, name: str) -> Array:
        """A captured run cannot copy from the host, so it must find these values on the device already."""
        key = name, array.owner.tobytes()
        if (kept := self._uploaded.get(key)) is None:
            if self._queue.capturing:
                raise DeviceError("new values cannot be set up during stream capture. Run them once before capturing.")
            if len(self._uploaded) >= _MAX_UPLOADED_VALUES:
                self._uploaded.clear()
            kept = self._uploaded[key] = self._executor.to_device(array.owner, array.dtype)
        self._executor.keep_if_capturing(kept.owner)
        return kept

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)


class Outputs:
    """Serves one call. Outputs that have no buffer take their memory from `results`, or else go to the host."""

    def __init__(
        self,
        executor: Executor,
        interop: Interop,
        results: Results | None,
        specs: Sequence[TensorSpec],
        buffers: Mapping[str, Any],
        stream: int,
    ) -> None:
        self._executor, self._interop, self._results = executor, interop, results
        self._specs, self._buffers, self._stream = specs, buffers, stream
        self.waited = executor.device.shares_host_memory
        """Whether the host has waited for the run to end."""
        self._targets = {at: self._borrow(buffers[s.name], s) for at, s in enumerate(specs) if s.name in buffers}
        self._read: list[tuple[int, int]] = []
        if len(self._targets) > 1:
            self._refuse_overlaps()

    @property
    def waits(self) -> bool:
        """Whether some result goes to the host."""
        return self.waited or self._results is None or any(target.on_host for target in self._targets.values())

    def _borrow(self, value: Any, spec: TensorSpec) -> Array:
        if not tensors.is_on_gpu(value):
            return tensors.writable_on_host(value, spec)
        array, strides = self._interop.borrow(value, spec, "output")
        if strides:
            raise ShapeError(f"the buffer for output {spec.name!r} must be contiguous.")
        return array

    def _refuse_overlaps(self) -> None:
        spans = sorted((x.on_host, x.address, at) for at, x in self._targets.items() if x.nbytes)
        for (on_host, start, one), (next_on_host, next_start, other) in itertools.pairwise(spans):
            first, second = self._specs[one].name, self._specs[other].name
            if first != second and on_host == next_on_host and next_start < start + self._targets[one].nbytes:
                raise ShapeError(f"the buffers for outputs {first!r} and {second!r} overlap. Give each its own memory.")

    def avoid(self, inputs: Sequence[Array]) -> None:
        """A buffer that overlaps one of these is written only after the run has read them."""
        if self._targets:
            self._read = [(one.address, one.address + one.nbytes) for one in inputs if one.nbytes]

    def place(self, position: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Where kernels are to write an output."""
        executor, spec, target = self._executor, self._specs[position], self._targets.get(position)
        on_cpu = executor.device.shares_host_memory
        if target is None:
            if on_cpu:
                return executor.to_device(_empty(shape, dtype, spec.name), dtype)
            if self._results is not None:
                if executor.queue.capturing:
                    raise DeviceError(f"output {spec.name!r} needs a buffer in `outputs` during stream capture.")
                memory = self._results.allocate(math.prod(shape) * dtype.itemsize, self._stream)
                return Array(memory.address, shape, dtype, memory)
        elif dtype is not spec.dtype:  # Only where the engine had nothing but the file's word for the type.
            raise ShapeError(f"the buffer for output {spec.name!r} must be {dtype}, but is {spec.dtype}.")
        elif target.shape != shape:
            raise ShapeError(
                f"the buffer for output {spec.name!r} is {format_shape(target.shape)}, "
                f"but for these inputs the output is {format_shape(shape)}."
            )
        elif target.on_host == on_cpu and target.address % VECTOR_BYTES == 0 and not self._is_read(target):
            return target
        return executor.temporary(shape, dtype)

    def _is_read(self, target: Array) -> bool:
        end = target.address + target.nbytes
        return any(first < end and target.address < last for first, last in self._read)

    def deliver(self, results: list[Array]) -> dict[str, Any]:
        executor, queue, delivered = self._executor, self._executor.queue, {}
        for position, (spec, result) in enumerate(zip(self._specs, results, strict=True)):
            if (target := self._targets.get(position)) is not None:
                if target.on_host and target is not result:
                    queue.download(target.owner, result.address)
                    self.waited = True
                elif target is not result:
                    queue.copy(target.address, result.address, result.nbytes)
                delivered[spec.name] = self._buffers[spec.name]
            elif result.on_host:
                delivered[spec.name] = result.owner
            elif self._results is not None:
                delivered[spec.name] = DeviceArray(result, executor.device, self._stream, queue.fence)
            else:
                delivered[spec.name] = executor.to_host(result)
                self.waited = True
        return delivered


def _empty(shape: tuple[int, ...], dtype: DType, name: str) -> np.ndarray:
    try:
        return np.empty(shape, dtype.numpy)
    except (MemoryError, ValueError):
        raise DeviceError(f"the host has no memory for output {name!r}, {format_shape(shape)}.") from None
