"""Looks at the caller's tensors, whatever library they come from, without copying them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tactica.errors import DeviceError, ShapeError
from tactica.ir import dtypes
from tactica.ir.dtypes import OBJECT, DType
from tactica.ir.interface import Port

from . import dlpack
from .device import Array, Device


class Strided(Exception):
    """A device tensor is not row-major."""

    def __init__(self, array: Array, strides: Sequence[int]) -> None:
        self.array, self.strides = array, strides


@functools.cache
def _torch_type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if (is_cuda := getattr(value, "is_cuda", None)) is not None:
        return bool(is_cuda)
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in dlpack.CUDA_TYPES
    return hasattr(value, "__cuda_array_interface__")


def _refuse_type(found: object, port: Port, role: str) -> ShapeError:
    return ShapeError(f"{role} {port.name!r} must be {port.dtype}, but is {found}. Convert it to {port.dtype} first.")


def _from_python(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """Python's numbers have no width of their own."""
    if array.dtype.kind == "c" and not dtype.is_complex:
        return array
    typed = array.astype(dtype.numpy)
    return typed if dtype.part.is_float or np.array_equal(typed, array) else array


def _check_resolved(value: Any, port: Port, role: str) -> None:
    """PyTorch conjugates by a flag, which leaves the memory as it was."""
    if port.dtype.is_complex and hasattr(value, "is_conj") and value.is_conj():
        raise ShapeError(f"{role} {port.name!r} is a conjugate view. Call its resolve_conj() first.")


def on_host(value: Any, port: Port, role: str) -> Array:
    """Its `owner` is a NumPy array that shares its memory, and may be strided."""
    if port.dtype is OBJECT:
        if port.shape is not None:
            value = np.asarray(value)
            if dtypes.from_numpy(value.dtype) is not OBJECT:
                raise ShapeError(f"{role} {port.name!r} must hold strings, but is {value.dtype}.")
        return Array(0, value.shape if port.shape is not None else (), OBJECT, value, True)
    _check_resolved(value, port, role)
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        if isinstance(value, (list, tuple, int, float, complex)) and not isinstance(value, np.generic):
            array = _from_python(array, port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ShapeError(f"{role} {port.name!r} is a {type(value).__name__} that is no tensor: {error}") from None
    if array.dtype != port.dtype.numpy:
        raise _refuse_type(array.dtype if array.dtype.kind != "O" else type(value).__name__, port, role)
    return Array(0, array.shape, port.dtype, array, True)


def on_gpu(value: Any, port: Port, role: str, device: Device, stream: int | None) -> Array:
    """With no `stream`, the tensor's producer is asked to order its work before the default stream's."""
    _check_resolved(value, port, role)
    strides: Sequence[int] | None = None
    owner, ordinal = value, device.ordinal
    if type(value) is dlpack.DeviceArray:
        own, ordinal = value._lent_to(stream or 0), value.__dlpack_device__()[1]
        address, shape, name = own.address, own.shape, own.dtype.name
    elif stream is not None and hasattr(value, "data_ptr") and value.is_contiguous():  # PyTorch, at a tenth of the cost
        address, shape, name = value.data_ptr(), tuple(value.shape), _torch_type_name(value.dtype)
        ordinal = value.get_device()
    elif hasattr(value, "__dlpack__"):
        source = value.detach() if hasattr(value, "detach") else value
        owner, ordinal = source.__dlpack__(stream=stream or 1), source.__dlpack_device__()[1]
        address, shape, name, strides = dlpack.unpack(owner)
    else:
        interface = value.__cuda_array_interface__
        dtype = np.dtype(interface["typestr"])
        address, shape, name = interface["data"][0], tuple(interface["shape"]), dtype.name
        strides = interface.get("strides") and [stride // dtype.itemsize for stride in interface["strides"]]
        if interface.get("stream") and not device.shares_host_memory:
            device.order(interface["stream"], stream or 1)
    if ordinal != device.ordinal or device.shares_host_memory:
        raise DeviceError(f"{role} {port.name!r} is on a GPU other than the engine's device, {device.name}. Move it.")
    if name != port.dtype.name:
        raise _refuse_type(name, port, role)
    array = Array(address, shape, port.dtype, owner)
    gaps = (shape[axis] > 1 and stride != math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides or ()))
    if strides and 0 not in shape and any(gaps):
        raise Strided(array, strides)
    return array
