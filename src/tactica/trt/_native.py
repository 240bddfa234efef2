"""Raw addresses, the caller's CUDA context, and what this API needs to know of an engine's plans."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tactica.engine import Engine, plans_of
from tactica.errors import DeviceError, log
from tactica.ir.interface import Range, TensorSpec
from tactica.plan.plan import Plan
from tactica.runtime import discovery
from tactica.runtime.context import Context, session_of
from tactica.runtime.device import ALIGNMENT
from tactica.runtime.interop import Pointer
from tactica.runtime.shape_inference import InferredShapes

from ._enums import is_shape_type

DEVICE_VARIABLE = "TACTICA_TRT_DEVICE"
_POINTER_MEMORY_TYPE = 2
_MEMORY_TYPE_DEVICE = 2
_CUDA_NOT_STARTED = (3, 34, 100, 802, 803, 804)
"""The errors of a driver that has not started or cannot, and so has handed out no memory."""


@functools.cache
def _driver() -> Any:
    """By ctypes, so that it answers even where the CUDA packages are missing. None if there is no driver."""
    if discovery.driver_version() is None:
        return None
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _current_ordinal() -> int:
    ordinal = ctypes.c_int(0)
    return 0 if _driver().cuCtxGetDevice(ctypes.byref(ordinal)) else ordinal.value


def chosen_device(ordinal: int | None = None) -> str:
    """Never "auto", which falls back to the CPU: that would read the caller's device pointers as host ones."""
    chosen = os.environ.get(DEVICE_VARIABLE) or "auto"
    if chosen not in ("auto", "cuda"):
        return chosen if ordinal is None or chosen == "cpu" else f"cuda:{ordinal}"
    if _driver() is None:
        if chosen == "cuda" or ordinal:
            return f"cuda:{ordinal or 0}"  # Opening it says what is missing.
        log.warning("There is no NVIDIA driver, so engines run on the CPU and addresses are host pointers.")
        return "cpu"
    name = f"cuda:{_current_ordinal() if ordinal is None else ordinal}"
    try:
        discovery.open_device(name)
    except DeviceError as error:
        remedy = f"To run on the CPU with host pointers, set {DEVICE_VARIABLE}=cpu."
        raise DeviceError(f"there is an NVIDIA driver, but the GPU cannot be used: {error} {remedy}") from None
    return name


def is_device_memory(address: int) -> bool:
    if _driver() is None or not address:
        return False
    # Unlike the call for one attribute, this one needs no context, and takes any host pointer.
    kind, asked = ctypes.c_uint(0), ctypes.c_int(_POINTER_MEMORY_TYPE)
    answers = ctypes.c_void_p(ctypes.addressof(kind))
    status = _driver().cuPointerGetAttributes(1, ctypes.byref(asked), ctypes.byref(answers), ctypes.c_uint64(address))
    if status and status not in _CUDA_NOT_STARTED:
        raise DeviceError(f"the driver cannot say where the address {address:#x} is (CUDA error {status}).")
    return not status and kind.value == _MEMORY_TYPE_DEVICE


def record_event(event: int, stream: int) -> None:
    if status := _driver().cuEventRecord(ctypes.c_void_p(event), ctypes.c_void_p(stream)):
        raise DeviceError(f"the input-consumed event {event:#x} cannot be recorded (CUDA error {status}).")


def host_view(address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), dtype).reshape(shape)


def read_anywhere(address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """A copy of host or device memory."""
    if is_device_memory(address):
        return Space(chosen_device()).read(address, shape, dtype, 0)
    return host_view(address, shape, dtype).copy()


class Space:
    """The memory that the caller's addresses point into."""

    def __init__(self, device: str | Engine) -> None:
        self.device = discovery.open_device(device) if isinstance(device, str) else plans_of(device).device
        self.is_host = self.device.shares_host_memory

    def tensor(self, address: int, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        if not self.is_host:
            return Pointer(address, shape, dtype, self.device.ordinal)
        self.check(address)
        return host_view(address, shape, dtype)

    def check(self, address: int) -> None:
        if self.is_host and is_device_memory(address):
            raise DeviceError(f"{address:#x} is GPU memory, but the engine is on the CPU. Unset {DEVICE_VARIABLE}.")

    def read(self, address: int, shape: Sequence[int], dtype: np.dtype[Any], stream: int) -> np.ndarray[Any, Any]:
        """A copy of host or device memory, after the work so far on the stream."""
        self.check(address)
        if not is_device_memory(address):
            return host_view(address, shape, dtype).copy()
        array = np.empty(shape, dtype)
        with self.device.spare_queue(stream) as queue:
            queue.download(array, address)
        return array

    def wait(self, stream: int) -> None:
        with self.device.spare_queue(stream) as queue:
            queue.synchronize()

    def write(self, address: int, result: Any, stream: int) -> None:
        """Put a result of a run at an address. It waits, so that the result may be dropped."""
        if not (nbytes := math.prod(result.shape) * result.dtype.itemsize):
            return
        if self.is_host:
            self.tensor(address, result.shape, result.dtype)[...] = result
            return
        with self.device.spare_queue(stream) as queue:
            if isinstance(result, np.ndarray):
                queue.upload(address, np.asarray(result, order="C"))
            else:
                queue.copy(address, result.__cuda_array_interface__["data"][0], nbytes)


def lend(context: Context, address: int, nbytes: int) -> None:
    """Make the caller's memory a context's scratch. It allocates its own whenever it needs more."""
    skipped = -address % ALIGNMENT
    session_of(context).lend(SimpleNamespace(address=address + skipped, nbytes=max(nbytes - skipped, 0)))


def scratch_bytes(inferred: InferredShapes) -> int:
    """With room to align memory that is lent."""
    needed = inferred.arena_bytes
    return needed and needed + ALIGNMENT


def valued_inputs(engine: Engine) -> list[TensorSpec]:
    """The inputs whose values decide shapes. A run may add to them."""
    return [engine.inputs[position] for position in plans_of(engine).valued]


def shape_tensors(engine: Engine) -> list[str]:
    return [spec.name for spec in valued_inputs(engine) if is_shape_type(spec.dtype.numpy)]


def value_range(engine: Engine, name: str, profile: int) -> Range | None:
    """A profile's own range for a shape tensor, where the engine has one that spans all profiles."""
    span, own = engine.profiles[profile].values.get(name), notes_of(engine).get("values")
    return own[profile].get(name, span) if own else span


def plan_of(engine: Engine, profile: int) -> Plan | None:
    """None until the first run, for a model that cannot be compiled before it."""
    return next((loaded.plan for loaded in plans_of(engine).loaded[profile]), None)


def notes_of(engine: Engine) -> dict[str, Any]:
    """What only this API needs to know of a build. The engine file keeps it, as JSON."""
    return plans_of(engine).contents.options.setdefault("trt", {})
