"""OrtValue and IOBinding: tensors that stay where they are."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from tactica.engine import Engine
from tactica.errors import DeviceError, Error, ShapeError
from tactica.ir import dtypes
from tactica.runtime.context import session_of
from tactica.runtime.discovery import open_device
from tactica.runtime.dlpack import DeviceArray, uploaded
from tactica.runtime.interop import Pointer
from tactica.runtime.session import Session

if TYPE_CHECKING:
    from ._session import InferenceSession


def type_name(code: int) -> str:
    return str(onnx.TensorProto.DataType.Name(code)).lower()


def _numpy_type(element_type: Any) -> np.dtype[Any]:
    return np.dtype(
        onnx.helper.tensor_dtype_to_np_dtype(element_type) if isinstance(element_type, int) else element_type
    )


def _is_gpu(device_type: str) -> bool:
    if device_type not in ("cpu", "cuda", "gpu"):
        raise DeviceError(f"unknown device type {device_type!r}. Use 'cpu' or 'cuda'.")
    return device_type != "cpu"


def _at(address: int, device_type: str, device_id: int, element_type: Any, shape: Sequence[int]) -> Any:
    """A view of the caller's memory."""
    dtype, shape = _numpy_type(element_type), tuple(map(int, shape))
    if min(shape, default=0) < 0 or (not address and 0 not in shape):
        raise ShapeError(f"a bound tensor needs an address and a shape, but has {address!r} and {list(shape)}.")
    if _is_gpu(device_type):
        return Pointer(address, shape, dtype, device_id)
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.ctypeslib.as_array(memory).view(dtype).reshape(shape)


def _moved(tensor: Any, device_type: str, device_id: int) -> Any:
    if not _is_gpu(device_type):
        return tensor.numpy() if isinstance(tensor, DeviceArray) else tensor
    if isinstance(tensor, DeviceArray):
        return tensor
    if (dtype := dtypes.from_numpy(tensor.dtype)) is None or dtype is dtypes.OBJECT:
        raise ShapeError(f"an array of {tensor.dtype} cannot go to a GPU.")
    return uploaded(tensor, dtype, open_device(f"cuda:{device_id}"))


class OrtValue:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    @classmethod
    def ortvalue_from_numpy(cls, array: np.ndarray[Any, Any], device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        """On the CPU it shares the array's memory."""
        return cls(_moved(array, device_type, device_id))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _numpy_type(element_type)), device_type, device_id)

    def shape(self) -> list[int]:
        return list(self._tensor.shape)

    def element_type(self) -> int:
        return int(onnx.helper.np_dtype_to_tensor_dtype(self._tensor.dtype))

    def data_type(self) -> str:
        return f"tensor({type_name(self.element_type())})"

    def is_tensor(self) -> bool:
        return hasattr(self._tensor, "shape")

    def device_name(self) -> str:
        return "cuda" if isinstance(self._tensor, (DeviceArray, Pointer)) else "cpu"

    def data_ptr(self) -> int:
        if isinstance(self._tensor, DeviceArray):
            return int(self._tensor.__cuda_array_interface__["data"][0])
        return int(self._tensor.address if isinstance(self._tensor, Pointer) else self._tensor.ctypes.data)

    def _queue(self) -> Any:
        ordinal = self._tensor.ordinal if isinstance(self._tensor, Pointer) else self._tensor.__dlpack_device__()[1]
        return open_device(f"cuda:{ordinal}").spare_queue()

    def numpy(self) -> Any:
        if self.device_name() == "cpu":
            return self._tensor
        array = np.empty(self._tensor.shape, self._tensor.dtype)
        with self._queue() as queue:
            queue.download(array, self.data_ptr())
        return array

    def update_inplace(self, array: np.ndarray[Any, Any]) -> None:
        if (array.shape, array.dtype) != (self._tensor.shape, self._tensor.dtype):
            raise ShapeError(f"the value is {self._tensor.dtype}{self.shape()}, not {array.dtype}{list(array.shape)}.")
        if self.device_name() == "cpu":
            self._tensor[...] = array
        else:
            with self._queue() as queue:
                queue.upload(self.data_ptr(), np.asarray(array, order="C"))

    def __dlpack__(self, **how: Any) -> Any:
        return self._tensor.__dlpack__(**how)

    def __dlpack_device__(self) -> Any:
        return self._tensor.__dlpack_device__()


def unwrapped(value: Any) -> Any:
    return value._tensor if isinstance(value, OrtValue) else value


class IOBinding:
    def __init__(self, session: InferenceSession) -> None:
        self._owner = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue | tuple[str, int]] = {}
        """The caller's buffer, or else the device for a new one."""
        self._results: list[OrtValue] | None = None
        self._runner: tuple[Engine, Session] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray[Any, Any]) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = unwrapped(ortvalue)

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self._inputs[name] = _at(buffer_ptr, device_type, device_id, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._owner._checked([name])
        self._outputs[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        self._owner._checked([name])
        if buffer_ptr is None:
            self._outputs[name] = device_type, device_id
        elif element_type is None or shape is None:
            raise ShapeError(f"the buffer for output {name!r} needs its `element_type` and its `shape`.")
        else:
            self._outputs[name] = OrtValue(_at(buffer_ptr, device_type, device_id, element_type, shape))

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, None

    def synchronize_inputs(self) -> None:
        """Wait for the work on every stream of the device."""
        open_device(self._owner._providers.device).synchronize()

    def synchronize_outputs(self) -> None:
        """A run has waited for them already."""

    def get_outputs(self) -> list[OrtValue]:
        if self._results is None:
            raise Error("this binding has no outputs yet. Call run_with_iobinding first.")
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [value.numpy().copy() for value in self.get_outputs()]

    def _run(self, engine: Engine, stream: int | None) -> None:
        if not self._outputs:
            raise Error("no output is bound. Call bind_output for each one that you want.")
        if self._runner is None or self._runner[0] is not engine:
            self._runner = engine, session_of(engine.context())
        buffers = {name: bound._tensor for name, bound in self._outputs.items() if isinstance(bound, OrtValue)}
        results = self._runner[1].run(self._inputs, buffers, stream, wait=True)
        self._results = [
            bound if isinstance(bound, OrtValue) else OrtValue(_moved(results[name], *bound))
            for name, bound in self._outputs.items()
        ]
