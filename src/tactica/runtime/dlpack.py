"""Tensors on a GPU, taken from and handed to other libraries through DLPack."""

from __future__ import annotations

import ctypes
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from tactica.ir import dtypes
from tactica.ir.dtypes import DType

from .device import DEFAULT_STREAMS, Array, Device, Fence
from .memory import ResultLease

_CPU_TYPE = 1
CUDA_TYPES = (2, 13)  # device memory, managed memory
_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_FLOAT8_CODES = {"float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}
_FLOAT8_CODES |= {"float8_e8m0fnu": 14}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32), ("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)), ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )  # fmt: skip


_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def _type_name(code: int, bits: int, lanes: int) -> str:
    names = {number: name for name, number in (_CODES | _FLOAT8_CODES).items()}
    name = names.get(code, f"DLPack type {code} of ")
    name = name if name == "bool" or name in _FLOAT8_CODES else f"{name}{bits}"
    # DLPack packs types under a byte, and tactica stores them one to a byte, so those must never match.
    return name if lanes == 1 and bits >= 8 else f"packed {name}"


def unpack(capsule: Any) -> tuple[int, tuple[int, ...], str, int, tuple[int, ...] | None]:
    """The address, shape, type name, GPU or -1, and strides in elements. The capsule goes on owning the memory."""
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    rank, strides = tensor.ndim, tensor.strides
    return (
        tensor.data + tensor.byte_offset,
        tuple(tensor.shape[:rank]) if rank else (),
        _type_name(tensor.code, tensor.bits, tensor.lanes),
        tensor.device_id if tensor.device_type in CUDA_TYPES else -1,
        tuple(strides[:rank]) if strides else None,
    )


class _Disguise:
    """Lets NumPy make the capsule, whose deleter must be native code. NumPy never touches the memory."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": np.dtype(f"{'c' if array.dtype.is_complex else 'u'}{array.dtype.itemsize}").str,
            "data": (array.address, False),
        }


def _code(dtype: DType) -> int:
    return _FLOAT8_CODES.get(dtype.name, _CODES["bfloat" if dtype is dtypes.BF16 else dtype.kind])


def _capsule(array: Array, place: tuple[int, int]) -> Any:
    capsule = np.asarray(_Disguise(array)).__dlpack__()
    tensor = _Tensor.from_address(_pointer_in(capsule, b"dltensor"))
    tensor.device_type, tensor.device_id = place
    tensor.code = _code(array.dtype)
    return capsule


class DeviceArray:
    """A result that stays on the GPU. Take it with `torch.from_dlpack`, `cupy.asarray` or `numpy()`."""

    def __init__(self, array: Array, device: Device, stream: int, fence: Fence = Fence()) -> None:  # noqa: B008
        self._array, self._device, self._fence = array, device, fence
        self._stream = stream
        """The stream of the run that made it. The caller may have destroyed that, so it is only ever compared."""
        self.shape, self.dtype = array.shape, array.dtype.numpy

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._device.name!r})"

    def _share(self) -> None:
        if isinstance(self._array.owner, ResultLease):
            self._array.owner.is_shared = True

    def _written_on(self, stream: int, fence: Fence) -> None:
        if stream != self._stream and (stream or 1) != (self._stream or 1):
            self._share()
        self._stream, self._fence = stream, fence

    def _ready_on(self) -> int:
        """A stream that lasts as long as the array, on which later work follows the array's run."""
        return 1 if self._stream in DEFAULT_STREAMS else self._fence.hold(None)

    def numpy(self) -> np.ndarray:
        """A copy on the host. It waits for the run that computes it, and raises if that met an index out of range."""
        result = np.empty(self.shape, self.dtype)
        with self._device.spare_queue(self._ready_on()) as queue:
            queue.download(result, self._array.address)
        self._fence.check()
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceArray is on a GPU, so NumPy can only have a copy of it.")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self._share()
        data = (self._array.address, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": self._ready_on()}

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA_TYPES[0], self._device.ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The capsule is of DLPack's first form, which every `max_version` allows."""
        array, own = self._array, self.__dlpack_device__()
        if array.dtype.bits < 8 and array.dtype is not dtypes.BOOL:
            raise BufferError(f"DLPack packs {array.dtype}, and this array has one in each byte. Use numpy().")
        if dl_device is not None and tuple(dl_device) != own:
            if dl_device[0] != _CPU_TYPE or copy is False:
                raise BufferError(f"this array is on {self._device.name}, and can leave it only as a copy on the CPU.")
            on_host = self.numpy()
            return _capsule(replace(array, address=on_host.ctypes.data, owner=on_host), (_CPU_TYPE, 0))
        if copy:
            memory = self._device.allocate(array.nbytes)
            with self._device.spare_queue(self._ready_on()) as queue:
                queue.copy(memory.address, array.address, array.nbytes)
            return _capsule(replace(array, address=memory.address, owner=memory), own)
        if (stream or 1) != (self._stream or 1):
            self._share()
            if stream != -1:  # With -1 the consumer sees to the order.
                self._order_before(stream or 1)
        return _capsule(array, own)

    def _order_before(self, stream: int) -> None:
        if self._stream in DEFAULT_STREAMS:
            self._device.order(self._stream, stream)
        else:
            self._fence.hold(stream)


def uploaded(array: np.ndarray, dtype: DType, device: Device) -> DeviceArray:
    memory = device.allocate(array.nbytes)
    with device.spare_queue() as queue:
        queue.upload(memory.address, np.asarray(array, order="C"))
    return DeviceArray(Array(memory.address, array.shape, dtype, memory), device, 0)
