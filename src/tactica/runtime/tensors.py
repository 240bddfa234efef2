"""Tells the caller's tensors on the host from those on a GPU, and looks at the former without copying them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tactica.errors import ShapeError
from tactica.ir import dtypes
from tactica.ir.dtypes import OBJECT, DType
from tactica.ir.interface import TensorSpec

from . import dlpack
from .device import Array


def is_on_gpu(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    if (is_cuda := getattr(value, "is_cuda", None)) is not None:
        return bool(is_cuda)
    if hasattr(value, "__dlpack_device__"):
        try:
            return value.__dlpack_device__()[0] in dlpack.CUDA_TYPES
        except (BufferError, RuntimeError, TypeError):  # Sharded or deleted. Borrowing fails too, and names the input.
            return True
    return hasattr(value, "__cuda_array_interface__")


def refuse_type(found: object, port: TensorSpec, role: str) -> ShapeError:
    return ShapeError(f"{role} {port.name!r} must be {port.dtype}, but is {found}. Convert it to {port.dtype} first.")


def _from_python(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    """Python's numbers have no width of their own."""
    if array.dtype.kind == "c" and not dtype.is_complex:
        return array
    typed = array.astype(dtype.numpy)
    return typed if dtype.part.is_float or np.array_equal(typed, array) else array


def check_resolved(value: Any, port: TensorSpec, role: str) -> None:
    """PyTorch conjugates, and may negate, by a flag, which leaves the memory as it was."""
    if port.dtype.is_complex and hasattr(value, "is_conj") and value.is_conj():
        raise ShapeError(f"{role} {port.name!r} is a conjugate view. Call its resolve_conj() first.")
    if hasattr(value, "is_neg") and value.is_neg():
        raise ShapeError(f"{role} {port.name!r} is a negated view. Call its resolve_neg() first.")


def on_host(value: Any, port: TensorSpec, role: str) -> Array:
    """Its `owner` is a NumPy array that shares its memory, and may be strided."""
    if port.dtype is OBJECT:
        if port.shape is not None:
            value = np.asarray(value)
            if dtypes.from_numpy(value.dtype) is not OBJECT:
                raise ShapeError(f"{role} {port.name!r} must hold strings, but is {value.dtype}.")
        return Array(0, value.shape if port.shape is not None else (), OBJECT, value, True)
    check_resolved(value, port, role)
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        if isinstance(value, (list, tuple, int, float, complex)) and not isinstance(value, np.generic):
            array = _from_python(array, port.dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ShapeError(f"{role} {port.name!r} is a {type(value).__name__} that is no tensor: {error}") from None
    if array.dtype != port.dtype.numpy:
        raise refuse_type(array.dtype if array.dtype.kind != "O" else type(value).__name__, port, role)
    return Array(0, array.shape, port.dtype, array, True)
