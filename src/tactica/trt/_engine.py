"""An engine's inputs and outputs, by name and as the bindings of TensorRT 8, and the runtime that loads it."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import tactica
from tactica.errors import Error
from tactica.ir.interface import Range, TensorSpec
from tactica.runtime.shape_inference import InferredShapes

from . import _native
from ._base import Callback, Sealed, item, required, version8
from ._context import IExecutionContext
from ._enums import (
    DataType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    ProfilingVerbosity,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    data_type,
)
from ._inspector import EngineInspector
from ._logging import ILogger, reported
from ._values import Dims, IHostMemory

_MIN, _OPT, _MAX = range(3)
_READ_BYTES = 16 << 20


class ICudaEngine(Sealed):
    num_io_tensors = property(lambda self: len(self._names))
    num_optimization_profiles = property(lambda self: len(self._engine.profiles))
    name = property(lambda self: self._notes.get("name", "Unnamed Network 0"))
    refittable = property(lambda self: True)
    has_implicit_batch_dimension = property(lambda self: False)
    num_aux_streams = streamable_weights_size = property(lambda self: 0)
    engine_capability = property(lambda self: EngineCapability.STANDARD)
    hardware_compatibility_level = property(lambda self: HardwareCompatibilityLevel.NONE)

    def __init__(self, engine: tactica.Engine, logger: ILogger) -> None:
        self._engine, self._logger, self._notes = engine, logger, _native.notes_of(engine)
        self._inputs = {port.name: port for port in engine.inputs}
        self._outputs = {port.name: port for port in engine.outputs}
        if both := [name for name in self._inputs if name in self._outputs]:
            raise Error(f"{both[0]!r} is both an input and an output. Parse the model again to give each a name.")
        self._ports = self._inputs | self._outputs
        self._names = list(self._ports)
        self._types = {name: data_type(port.dtype.numpy, name) for name, port in self._ports.items()}
        self._on_host = dict.fromkeys(_native.shape_tensors(engine))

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
    def profiling_verbosity(self) -> Any:
        return ProfilingVerbosity(self._notes.get("verbosity", ProfilingVerbosity.DETAILED))

    @property
    def num_layers(self) -> int:
        plan = _native.plan_of(self._engine, 0)
        return len(plan.steps()) if plan else 0

    def _port(self, name: str) -> TensorSpec:
        if required(name, str, "a tensor's name") not in self._ports:
            raise Error(f"there is no input or output {name!r}. They are: {', '.join(map(repr, self._names))}.")
        return self._ports[name]

    def _input(self, name: str) -> TensorSpec:
        if self._port(name).name not in self._inputs:
            raise Error(f"{name!r} is an output. The inputs are: {', '.join(map(repr, self._inputs)) or 'none'}.")
        return self._inputs[name]

    def _shape_range(self, name: str, profile: int) -> Range | None:
        shape: Any = self._input(name).shape
        fixed = None if shape is None or None in shape else (shape, shape, shape)
        return item(self._engine.profiles, profile, "profile").shapes.get(name, fixed)

    def _value_range(self, name: str, profile: int) -> Range | None:
        item(self._engine.profiles, profile, "profile")
        return _native.value_range(self._engine, name, profile)

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int | None, ...] | None]:
        """A dim that every profile fixes at one size is not dynamic."""
        shapes = {name: port.shape for name, port in self._ports.items()}
        for name in self._inputs:
            ranges = [self._shape_range(name, at) for at in range(self.num_optimization_profiles)]
            points = [point for three in ranges for point in three or ()]
            if None not in ranges and len(set(map(len, points))) == 1:
                shapes[name] = tuple(n[0] if len(set(n)) == 1 else None for n in zip(*points, strict=True))
        return shapes

    def _infer(self, profile: int, point: int) -> InferredShapes | None:
        """None if the profile leaves an input open, or if the model does not take that point of it."""
        shapes = {name: three[point] for name in self._inputs if (three := self._shape_range(name, profile))}
        values = {name: three[point] for name in self._inputs if (three := self._value_range(name, profile))}
        try:
            return _native.infer(self._engine, shapes, values)
        except tactica.ShapeError:
            return None

    @reported(0)
    def get_device_memory_size_for_profile_v2(self, profile_index: int) -> int:
        inferred = (self._infer(profile_index, point) for point in (_OPT, _MAX))
        return max((_native.scratch_bytes(one) for one in inferred if one), default=0)

    get_device_memory_size_for_profile = get_device_memory_size_for_profile_v2

    @property
    def device_memory_size_v2(self) -> int:
        return max(map(self.get_device_memory_size_for_profile_v2, range(self.num_optimization_profiles)))

    device_memory_size = device_memory_size_v2

    @reported(None)
    def get_tensor_name(self, index: int) -> str | None:
        return item(self._names, index, "input or output")

    def get_tensor_mode(self, name: str) -> Any:
        if required(name, str, "a tensor's name") not in self._ports:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if name in self._inputs else TensorIOMode.OUTPUT

    @reported(Dims._of(None))
    def get_tensor_shape(self, name: str) -> Dims:
        return Dims._of(self._shapes[self._port(name).name])

    @reported(DataType.FLOAT)
    def get_tensor_dtype(self, name: str) -> DataType:
        return self._types[self._port(name).name]

    @reported(False)
    def is_shape_inference_io(self, name: str) -> bool:
        return self._port(name).name in self._on_host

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

    @reported([])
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

    @functools.cached_property
    def _binding_names(self) -> list[str]:
        copies = range(1, self.num_optimization_profiles)
        return [*self._names, *(f"{name} [profile {at}]" for at in copies for name in self._names)]

    def _binding_index(self, name: str) -> int:
        return self._binding_names.index(name) if name in self._binding_names else -1

    def _bound(self, binding: int | str) -> str:
        """The name of the input or output that a binding stands for."""
        index = self._binding_index(binding) if isinstance(binding, str) else binding
        if not 0 <= index < len(self):
            raise Error(f"there is no binding {binding!r}. From 0, they are: {self._binding_names}.")
        return self._names[index % len(self._names)]

    num_bindings = version8("num_io_tensors")(property(__len__))
    max_batch_size = version8("get_tensor_profile_shape")(property(lambda self: 1))
    get_binding_index = version8("tensor names")(_binding_index)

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


class IStreamReader(Callback):
    def read(self, size: int) -> bytes:
        raise self._missing("read")


class IStreamReaderV2(Callback):
    def read(self, size: int, stream: int) -> bytes:
        raise self._missing("read")


def _content(source: Any) -> bytes:
    read: Callable[[], bytes]
    if isinstance(source, IStreamReader):
        read = functools.partial(source.read, _READ_BYTES)
    elif isinstance(source, IStreamReaderV2):
        read = functools.partial(source.read, _READ_BYTES, 0)
    else:
        return source if type(source) is bytes else bytes(memoryview(source))
    return b"".join(iter(lambda: read() or b"", b""))


class Runtime(Sealed):
    max_threads = os.cpu_count() or 1
    engine_host_code_allowed = False
    temporary_directory: str | None = None
    tempfile_control_flags = 3
    DLA_core = -1
    num_DLA_cores = property(lambda self: 0)
    logger = property(lambda self: self._logger)

    def __init__(self, logger: ILogger) -> None:
        self._logger = required(logger, ILogger, "logger")

    @reported(None)
    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        content = _content(serialized_engine)
        if self.DLA_core >= 0:
            self._logger.log(ILogger.WARNING, "DLA_core has no effect: no part of a tactica engine runs on the DLA.")
        return ICudaEngine(tactica.load(content, _native.chosen_device()), self._logger)
