"""Lends a run the caller's GPU tensors: where they are, when they are ready, and that they outlive it."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tactica.errors import DeviceError, Error, ShapeError
from tactica.ir.interface import TensorSpec

from . import dlpack, tensors
from .device import DEFAULT_STREAMS, Array, Device, Fence, Queue

Facts = tuple[Sequence[int], Any, int, Sequence[int] | None]
"""A tensor's shape, its type as its library has it, its GPU or -1, and any strides in elements. It can be hashed."""
_Reader = Callable[["Interop", Any], tuple[int, Facts]]
UNREADABLE = AttributeError, BufferError, LookupError, RuntimeError, TypeError, ValueError
"""What libraries raise for a tensor that has no one address, such as a sparse, sharded or deleted one."""
_DEFAULT_STREAM = DEFAULT_STREAMS[1]
_MAX_CLASSES = 256


class Pointer:
    """A row-major tensor at an address, whose owner sees to its life and its streams."""

    __slots__ = ("address", "dtype", "ordinal", "shape")
    is_cuda = True

    def __init__(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], ordinal: int) -> None:
        self.address, self.shape, self.dtype, self.ordinal = address, tuple(shape), dtype, ordinal


class Interop:
    """Serves one call at a time: `begin`, read or borrow its tensors, `wait`, enqueue the run, and `end`."""

    def __init__(self, device: Device, queue: Queue, follows_pytorch: bool = True) -> None:
        self._device, self._queue = device, queue
        self._stream, self._has_stream, self._is_pytorchs = _DEFAULT_STREAM, False, False
        self._producers: set[int] = set()
        self._fences: set[Fence] = set()
        self._follows_pytorch = follows_pytorch and not device.shares_host_memory
        self.has_met_own = False
        """Whether any call has held a DeviceArray. Until one has, `wrote` does nothing."""
        self.foreign: list[Any] = []
        """The tensors whose libraries know nothing of the run's stream. With none, `wait` and `end` do nothing."""

    def begin(self, stream: int | None, given: Iterable[Any]) -> int | None:
        """The stream for a run with these tensors, or None if neither the caller nor they say."""
        self._has_stream = self._is_pytorchs = stream is not None
        if stream is not None:
            if not isinstance(stream, int):
                raise Error(f"`stream` is the integer handle of a CUDA stream, not a {type(stream).__name__}.")
        elif self._follows_pytorch:
            for value in given:
                if _reader_of(value.__class__) is Interop._torch and value.is_cuda:
                    stream, self._is_pytorchs = _torch_stream()(self._device.ordinal), True
                    break
        self._stream = stream or _DEFAULT_STREAM
        if self.foreign:
            self.foreign, self._producers, self._fences = [], set(), set()
        return stream

    def wait(self) -> None:
        """Have the queue wait for the streams that make the tensors."""
        for producer in self._producers:
            self._queue.wait_for(producer)
        if self._fences and not self._queue.capturing:
            for fence in self._fences:
                fence.hold(self._stream)

    def wrote(self, buffers: Iterable[Any]) -> None:
        """Tell those of the output buffers that are tactica's own which run they must now wait for."""
        for buffer in buffers:
            if type(buffer) is dlpack.DeviceArray:
                buffer._written_on(0 if self._queue.capturing else self._stream, self._queue.fence)

    def end(self) -> None:
        """Keep their allocators from reusing the tensors while the run needs them.

        A caller that named no stream expects its later work to follow the run, whatever stream that work is on.
        """
        if self.foreign:
            self._queue.keep_until_done(self.foreign, () if self._has_stream else self._producers)
            self.foreign, self._producers, self._fences = [], set(), set()

    def read_all(self, given: Iterable[Any]) -> tuple[tuple[Facts, ...], tuple[int, ...]]:
        """The facts and the addresses of tensors, unchecked. Nothing, if one is not on a GPU or cannot be read."""
        facts, addresses = [], []
        try:
            for value in given:
                address, like = _reader_of(value.__class__)(self, value)
                facts.append(like)
                addresses.append(address)
        except UNREADABLE:
            return (), ()
        return tuple(facts), tuple(addresses)

    def borrow(self, value: Any, spec: TensorSpec, role: str) -> tuple[Array, Sequence[int] | None]:
        """Gives its strides too, unless it is row-major."""
        tensors.check_resolved(value, spec, role)
        try:
            address, (shape, dtype, ordinal, strides) = _reader_of(value.__class__)(self, value)
        except UNREADABLE as error:
            raise ShapeError(f"{role} {spec.name!r} is no plain tensor on one GPU: {error}") from None
        if ordinal != self._device.ordinal or self._device.shares_host_memory:
            raise DeviceError(
                f"{role} {spec.name!r} is on a GPU other than the engine's device, {self._device.name}. Move it."
            )
        if (name := _type_name(dtype)) != spec.dtype.name:
            raise tensors.refuse_type(name, spec, role)
        gaps = (shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides or ()))
        is_strided = strides and 0 not in shape and any(gaps)
        return Array(address, tuple(shape), spec.dtype, value), strides if is_strided else None

    def _made_on(self, producer: int, value: Any) -> None:
        if (producer or _DEFAULT_STREAM) != self._stream:
            self._producers.add(producer)
            self.foreign.append(value)

    def _pointer(self, value: Pointer) -> tuple[int, Facts]:
        return value.address, (value.shape, value.dtype, value.ordinal, None)

    def _own(self, value: dlpack.DeviceArray) -> tuple[int, Facts]:
        self.has_met_own = True
        if value._stream in DEFAULT_STREAMS:
            self._made_on(value._stream, value)
        elif value._stream != self._stream:
            self._fences.add(value._fence)
            self.foreign.append(value)
        return value._array.address, (value.shape, value.dtype, value._device.ordinal, None)

    def _torch(self, value: Any) -> tuple[int, Facts]:
        ordinal = value.get_device()
        if not self._is_pytorchs and ordinal >= 0:
            self._made_on(_torch_stream()(ordinal), value)
        return value.data_ptr(), (value.shape, value.dtype, ordinal, None if value.is_contiguous() else value.stride())

    def _cupy(self, value: Any) -> tuple[int, Facts]:
        data, dtype = value.data, value.dtype
        self._made_on(sys.modules["cupy"].cuda.get_current_stream(data.device_id).ptr, value)
        strides = None if value.flags.c_contiguous else _in_elements(value.strides, dtype)
        return data.ptr, (value.shape, dtype, data.device_id, strides)

    def _dlpack(self, value: Any) -> tuple[int, Facts]:
        capsule = value.__dlpack__(stream=self._stream)  # Its library has that stream wait.
        self.foreign.append(capsule)
        address, shape, name, ordinal, strides = dlpack.unpack(capsule)
        return address, (shape, name, ordinal, strides)

    def _interface(self, value: Any) -> tuple[int, Facts]:
        interface = value.__cuda_array_interface__
        if producer := interface.get("stream"):
            self._made_on(producer, value)
        else:
            self.foreign.append(value)
        dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
        shape, strides = tuple(interface["shape"]), _in_elements(strides, dtype) if strides else None
        return interface["data"][0], (shape, dtype, self._device.ordinal, strides)


@functools.lru_cache(_MAX_CLASSES)
def _reader_of(kind: type) -> _Reader:
    """PyTorch's and CuPy's own attributes cost a fraction of what their DLPack does."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if kind is dlpack.DeviceArray:
        return Interop._own
    if kind is Pointer:
        return Interop._pointer
    if torch and issubclass(kind, torch.Tensor):
        return Interop._torch
    if cupy and issubclass(kind, cupy.ndarray) and int(cupy.__version__.partition(".")[0]) >= 13:
        return Interop._cupy
    # NumPy has DLPack too, but no interface for a GPU, which is the quicker to find missing.
    return Interop._dlpack if hasattr(kind, "__dlpack__") and not issubclass(kind, np.ndarray) else Interop._interface


@functools.cache
def _torch_stream() -> Callable[[int], int]:
    """Gives the handle of a GPU's current stream. The public way costs as much as the rest of a call."""
    torch = sys.modules["torch"]
    return getattr(torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)


@functools.cache
def _type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _in_elements(strides: Sequence[int], dtype: np.dtype[Any]) -> tuple[int, ...]:
    if any(stride % dtype.itemsize for stride in strides):
        raise ValueError("its strides are not whole elements. Copy it first.")
    return tuple(stride // dtype.itemsize for stride in strides)
