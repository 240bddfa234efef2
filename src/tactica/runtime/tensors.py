"""Tells the caller's tensors on the host from those on a GPU, and looks at the former without copying them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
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


def refuse_type(found: object, spec: TensorSpec, role: str) -> ShapeError:
    return ShapeError(f"{role} {spec.name!r} must be {spec.dtype}, but is {found}. Convert it to {spec.dtype} first.")


def _from_python(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Python's numbers have no width of their own."""
    if array.dtype.kind == "c" and not dtype.is_complex:
        return array
    typed = array.astype(dtype.numpy)
    return typed if dtype.part.is_float or np.array_equal(typed, array) else array


def check_resolved(value: Any, spec: TensorSpec, role: str) -> None:
    """PyTorch conjugates, and may negate, by a flag, which leaves the memory as it was."""
    if spec.dtype.is_complex and hasattr(value, "is_conj") and value.is_conj():
        raise ShapeError(f"{role} {spec.name!r} is a conjugate view. Call its resolve_conj() first.")
    if hasattr(value, "is_neg") and value.is_neg():
        raise ShapeError(f"{role} {spec.name!r} is a negated view. Call its resolve_neg() first.")


def on_host(value: Any, spec: TensorSpec, role: str) -> Array:
    """Its `owner` is a NumPy array that shares its memory, and may be strided."""
    if spec.dtype is OBJECT:
        if spec.shape is not None:
            value = np.asarray(value)
            if dtypes.from_numpy(value.dtype) is not OBJECT:
                raise ShapeError(f"{role} {spec.name!r} must hold strings, but is {value.dtype}.")
        return Array(0, value.shape if spec.shape is not None else (), OBJECT, value, True)
    check_resolved(value, spec, role)
    try:
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
        if isinstance(value, (list, tuple, int, float, complex)) and not isinstance(value, np.generic):
            array = _from_python(array, spec.dtype)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise ShapeError(f"{role} {spec.name!r} is a {type(value).__name__} that is no tensor: {error}") from None
    if array.dtype != spec.dtype.numpy:
        raise refuse_type(array.dtype if array.dtype.kind != "O" else type(value).__name__, spec, role)
    return Array(0, array.shape, spec.dtype, array, True)


def writable_on_host(value: Any, spec: TensorSpec) -> Array:
    """The caller's buffer for an output."""
    if spec.dtype is OBJECT:
        raise ShapeError(f"output {spec.name!r} holds strings or a sequence, so it takes no buffer. Leave it out.")
    array = on_host(value, spec, "output")
    array.address, flags = array.owner.ctypes.data, array.owner.flags
    # NumPy copies what it cannot view, such as a scalar, and a second copy lies elsewhere than the first.
    is_view = (
        array.owner is value or not array.nbytes or on_host(value, spec, "output").owner.ctypes.data == array.address
    )
    if not (is_view and flags.c_contiguous and flags.writeable):
        raise ShapeError(f"the buffer for output {spec.name!r} must be a contiguous array that can be written.")
    return array


def as_integers(array: np.ndarray) -> tuple[int, ...]:
    """The values of an input that decides shapes, as plans take them: a float as the bits of a double."""
    is_float = array.dtype.kind not in "biu" and "int" not in array.dtype.name
    return tuple((array.astype(np.float64).view(np.int64) if is_float else array.astype(np.int64)).reshape(-1).tolist())


def _picker(specs: Sequence[TensorSpec]) -> Callable[[Mapping[str, Any]], tuple[Any, ...]]:
    names = [spec.name for spec in specs]
    if len(names) == 1:
        name = names[0]
        return lambda given: (given[name],)
    return operator.itemgetter(*names) if names else lambda given: ()


def _check_names(given: Any, specs: Sequence[TensorSpec], role: str) -> None:
    names = dict.fromkeys(spec.name for spec in specs)
    if not isinstance(given, Mapping):
        fault = f"{role}s must be a dict by name, not a {type(given).__name__}"
    elif unknown := [name for name in given if name not in names]:
        fault = f"{unknown[0]!r} is not an {role} of the model"
    elif role == "input" and (missing := [name for name in names if name not in given]):
        fault = f"input {missing[0]!r} is missing"
    else:
        return
    listed = ", ".join(f"{spec.name!r} ({spec.dtype} {spec.dims})" for spec in specs) or "none"
    raise ShapeError(f"{fault}. The model's {role}s are: {listed}.")


class Signature:
    """Checks the names in a call."""

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        self._inputs, self._outputs, self.output_names = inputs, outputs, [spec.name for spec in outputs]
        self._pick_inputs, self._pick_outputs = _picker(inputs), _picker(outputs)
        self._counts = len({spec.name for spec in inputs}), len(set(self.output_names))

    def ordered(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None) -> tuple[Any, ...]:
        """The inputs, and then those output buffers that are given, each in the model's order."""
        try:
            if type(inputs) is dict and len(inputs) == self._counts[0]:
                if outputs is None:
                    return self._pick_inputs(inputs)
                if type(outputs) is dict and len(outputs) in (self._counts[1], 0):
                    return self._pick_inputs(inputs) + (self._pick_outputs(outputs) if outputs else ())
        except KeyError:
            pass
        outputs = {} if outputs is None else outputs
        _check_names(inputs, self._inputs, "input")
        _check_names(outputs, self._outputs, "output")
        return *self._pick_inputs(inputs), *(outputs[name] for name in self.output_names if name in outputs)
