"""An engine's inputs and outputs, by name and as the bindings of TensorRT 8, and the runtime that loads it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import tactica
from tactica.errors import Error

from . import _native
from ._base import Sealed, item, required, version8
from ._callbacks import IGpuAllocator, content_of
from ._context import IExecutionContext
from ._enums import (
    DataType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from ._inspector import EngineInspector
from ._interface import EngineInterface
from ._logging import ILogger, reported
from ._values import Dims, IHostMemory


class ICudaEngine(EngineInterface):
    num_io_tensors = property(lambda self: len(self._names))
    name = property(lambda self: self._notes.get("name", "Unnamed Network 0"))
    refittable = property(lambda self: True)
    has_implicit_batch_dimension = property(lambda self: self._implicit_batch > 1)
    num_aux_streams = property(lambda self: 0)
    engine_capability = property(lambda self: EngineCapability.STANDARD)
    hardware_compatibility_level = property(lambda self: HardwareCompatibilityLevel.NONE)

    # No weight can be streamed, so every budget is met.
    streamable_weights_size = minimum_weight_streaming_budget = property(lambda self: 0)
    weight_streaming_scratch_memory_size = property(lambda self: 0)
    weight_streaming_budget = weight_streaming_budget_v2 = 0

    def get_weight_streaming_automatic_budget(self) -> int:
        return int(self.streamable_weights_size)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._names) * self.num_optimization_profiles

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, key: int | str) -> Any:
        return self._binding_index(key) if isinstance(key, str) else self._binding_names[key]

    def serialize(self) -> IHostMemory:
        return IHostMemory(self._engine.to_bytes())

    @reported(None)
    def create_execution_context(self, strategy: Any = None) -> IExecutionContext | None:
        if strategy is not None:
            required(strategy, ExecutionContextAllocationStrategy, "strategy")
        return IExecutionContext(self)

    def create_execution_context_without_device_memory(self) -> IExecutionContext | None:
        return self.create_execution_context(ExecutionContextAllocationStrategy.USER_MANAGED)

    def create_engine_inspector(self) -> EngineInspector:
        return EngineInspector(self)

    @property
    def num_layers(self) -> int:
        plan = _native.plan_of(self._engine, 0)
        return len(plan.steps()) if plan else 0

    get_device_memory_size_for_profile = EngineInterface.get_device_memory_size_for_profile_v2

    @property
    def device_memory_size_v2(self) -> int:
        return max(map(self.get_device_memory_size_for_profile_v2, range(self.num_optimization_profiles)))

    device_memory_size = device_memory_size_v2

    @reported(None)
    def get_tensor_name(self, index: int) -> str | None:
        return item(self._names, index, "input or output")

    def get_tensor_mode(self, name: str) -> Any:
        if required(name, str, "a tensor's name") not in self._specs:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    @reported(Dims._of(None))
    def get_tensor_shape(self, name: str) -> Dims:
        return Dims._of(self._shapes[self._spec(name).name])

    @reported(DataType.FLOAT)
    def get_tensor_dtype(self, name: str) -> DataType:
        return self._types[self._spec(name).name]

    @reported(False)
    def is_shape_inference_io(self, name: str) -> bool:
        return self._spec(name).name in self._on_host

    def get_tensor_location(self, name: str) -> Any:
        return TensorLocation.HOST if self.is_shape_inference_io(name) else TensorLocation.DEVICE

    def get_tensor_format(self, name: str, profile_index: int = 0) -> Any:
        return TensorFormat.LINEAR

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        return f"Row major linear {self.get_tensor_dtype(name).name} format (kLINEAR)"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return self.get_tensor_dtype(name).itemsize

    @reported([Dims._of(None)] * 3)
    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        if (three := self._shape_range(name, profile_index)) is None:
            raise Error(f"input {name!r} was built with no profile, so it takes any size and has no min, opt and max.")
        return [Dims(shape) for shape in three]

    @reported([])
    def get_tensor_profile_values(self, name: Any, profile_index: Any) -> list[list[int]]:
        if isinstance(profile_index, str):  # TensorRT documents one order, and takes the other.
            name, profile_index = profile_index, name
        if (three := self._value_range(self._input(name).name, profile_index)) is None:
            raise Error(f"input {name!r} was built with no range of values.")
        return [list(values) for values in three]

    # TensorRT 8 numbers a copy of each input and output for each profile.

    num_bindings = version8("num_io_tensors")(property(__len__))
    max_batch_size = version8("get_tensor_profile_shape")(property(lambda self: self._implicit_batch or 1))
    get_binding_index = version8("tensor names")(EngineInterface._binding_index)

    @version8("get_tensor_name")
    @reported(None)
    def get_binding_name(self, index: int) -> str | None:
        return item(self._binding_names, index, "binding")

    @version8("get_tensor_mode")
    @reported(False)
    def binding_is_input(self, binding: int | str) -> bool:
        return self._bound(binding) in self._inputs

    @version8("get_tensor_shape")
    @reported(Dims._of(None))
    def get_binding_shape(self, binding: int | str) -> Dims:
        return self.get_tensor_shape(self._bound(binding))

    @version8("get_tensor_dtype")
    @reported(DataType.FLOAT)
    def get_binding_dtype(self, binding: int | str) -> DataType:
        return self.get_tensor_dtype(self._bound(binding))

    @version8("get_tensor_format")
    def get_binding_format(self, binding: int | str) -> Any:
        return TensorFormat.LINEAR

    @version8("get_tensor_location")
    @reported(TensorLocation.DEVICE)
    def get_location(self, binding: int | str) -> Any:
        return self.get_tensor_location(self._bound(binding))

    @version8("is_shape_inference_io")
    @reported(False)
    def is_shape_binding(self, binding: int | str) -> bool:
        return self._bound(binding) in self._on_host

    @version8("get_tensor_location")
    @reported(False)
    def is_execution_binding(self, binding: int | str) -> bool:
        return self._bound(binding) not in self._on_host

    @version8("get_tensor_profile_shape")
    @reported([])
    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(self._bound(binding), profile_index)

    @version8("get_tensor_profile_values")
    @reported([])
    def get_profile_shape_input(self, profile_index: int, binding: int | str) -> list[list[int]]:
        return self.get_tensor_profile_values(self._bound(binding), profile_index)


class Factory(Sealed):
    """What a builder and a runtime share."""

    max_threads = os.cpu_count() or 1
    num_DLA_cores = property(lambda self: 0)
    logger = property(lambda self: self._logger)
    _allocator: IGpuAllocator | None = None

    def __init__(self, logger: ILogger) -> None:
        self._logger = required(logger, ILogger, "logger")

    def _set_allocator(self, allocator: IGpuAllocator | None) -> None:
        self._allocator = allocator
        if allocator is not None:
            self._logger.log(ILogger.WARNING, "gpu_allocator has no effect: tactica allocates its own device memory.")

    gpu_allocator = property(lambda self: self._allocator, _set_allocator)


class Runtime(Factory):
    engine_host_code_allowed = False
    temporary_directory: str | None = None
    tempfile_control_flags = 3
    DLA_core = -1

    @reported(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        content = content_of(serialized_engine)
        if self.DLA_core >= 0:
            self._logger.log(ILogger.WARNING, "DLA_core has no effect: no part of a tactica engine runs on the DLA.")
        return ICudaEngine(tactica.load(content, _native.chosen_device()), self._logger)
