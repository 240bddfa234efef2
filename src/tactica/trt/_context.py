"""Runs an engine on raw addresses."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tactica.engine import plans_of
from tactica.errors import Error, ShapeError
from tactica.ir.interface import Example, Profile
from tactica.runtime import profiles
from tactica.runtime.context import session_of
from tactica.runtime.shape_inference import InferredShapes, ValuesNeeded, infer_shapes
from tactica.runtime.tensors import as_integers

from . import _native
from ._base import Sealed, address_of, item, required, version8
from ._callbacks import IOutputAllocator, IProfiler
from ._config import InvalidCall
from ._interface import EngineInterface
from ._logging import ILogger, reported
from ._values import Dims, extents

_OUTPUT_ALIGNMENT = 256
_MAX_INFERRED = 1024
_Tensors = dict[str, Any]


class IExecutionContext(Sealed):
    name = ""
    profiler: IProfiler | None = None
    enqueue_emits_profile = True
    debug_sync = False
    persistent_cache_limit = 0
    nvtx_verbosity: Any = None
    engine = property(lambda self: self._owner)

    def __init__(self, engine: EngineInterface) -> None:
        self._owner, self._engine, self._logger = engine, engine._engine, engine._logger
        self._context, self._space = self._engine.context(), _native.Space(self._engine)
        self._types = {name: spec.dtype.numpy for name, spec in engine._specs.items()}
        self._profile = 0
        self._shapes = self._fixed_shapes()
        self._addresses: dict[str, int] = {}
        self._values: dict[str, np.ndarray[Any, Any]] = {}
        """The values from `set_shape_input`, which stand in for an address."""
        self._allocators: dict[str, IOutputAllocator] = {}
        self._found: dict[str, tuple[int, ...]] = {}
        """The shapes of the last run's outputs, until an input's shape changes."""
        self._inferred: dict[Any, InferredShapes] = {}
        self._ready: tuple[_Tensors, _Tensors] | None = None
        """The arguments of the next run, if they are known to be those of the last."""
        self._unreported: list[tuple[str, float]] = []
        self._consumed_event = 0
        self._lent = (0, 0)
        self._asked_scratch: int | None = None

    def _fixed_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, Any] = {name: self._owner._shapes[name] for name in self._owner._inputs}
        return {name: shape for name, shape in shapes.items() if shape is not None and None not in shape}

    # Profiles

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any) -> bool:
        try:
            item(self._engine.profiles, profile_index, "profile")
        except Error as error:
            raise InvalidCall(str(error)) from None
        if profile_index != self._profile:
            self._profile, self._ready, self._found = profile_index, None, {}
            given, self._shapes = self._shapes, self._fixed_shapes()
            for name, shape in given.items():
                with contextlib.suppress(ShapeError):
                    self._check_fit(name, shape)
                    self._shapes[name] = shape
        return True

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    @active_optimization_profile.setter
    def active_optimization_profile(self, profile_index: int) -> None:
        self.set_optimization_profile_async(profile_index, 0)

    def _check_fit(self, name: str, shape: tuple[int, ...], values: tuple[int, ...] | None = None) -> None:
        """Raises ShapeError unless the active profile holds an input."""
        owner = self._owner
        if min(shape, default=0) < 0:
            raise ShapeError(f"input {name!r} cannot be {shape}. Put a real size in place of each -1.")
        shape_range, value_range = owner._shape_range(name, self._profile), owner._value_range(name, self._profile)
        profile = Profile(
            {name: shape_range} if shape_range else {}, {name: value_range} if value_range and values else {}
        )
        profiles.matching([owner._inputs[name]], [profile], Example({name: shape}, {name: values or ()}))

    # Shapes

    @reported(False)
    def set_input_shape(self, name: str, shape: Iterable[int]) -> bool:
        if (shape := extents(shape)) != self._shapes.get(name):
            self._check_fit(self._owner._input(name).name, shape)
            self._shapes[name], self._ready, self._found = shape, None, {}
        return True

    @property
    def all_binding_shapes_specified(self) -> bool:
        return len(self._shapes) == len(self._owner._inputs)

    @property
    def all_shape_inputs_specified(self) -> bool:
        return all(map(self._has_values, self._owner._on_host))

    def _has_values(self, name: str) -> bool:
        return name in self._values or bool(self._addresses.get(name)) or 0 in self._shapes.get(name, ())

    def _unset(self) -> list[str]:
        lacks_values = {name for name in self._owner._on_host if not self._has_values(name)}
        return [name for name in self._owner._inputs if name not in self._shapes or name in lacks_values]

    def infer_shapes(self) -> list[str]:
        """The inputs that still lack a shape or values."""
        if not (unset := self._unset()):
            try:
                self._known_shapes()
            except Error as error:
                raise InvalidCall(str(error)) from None
        return unset

    def _read(self, names: Iterable[str], stream: int) -> _Tensors:
        """The values that inputs hold now."""
        found = {}
        for name in names:
            if name in self._values:
                found[name] = self._values[name]
            elif self._has_values(name):
                address = self._addresses.get(name, 0)
                found[name] = self._space.read(address, self._shapes[name], self._types[name], stream)
        return found

    def _infer(self, arrays: _Tensors) -> InferredShapes:
        values = {name: as_integers(array) for name, array in arrays.items()}
        key = (self._profile, *self._shapes.items(), *values.items())
        if key not in self._inferred:
            for name, given in values.items():
                self._check_fit(name, self._shapes[name], given)
            if len(self._inferred) >= _MAX_INFERRED:
                self._inferred.clear()
            self._inferred[key] = infer_shapes(plans_of(self._engine), self._shapes, values)
        return self._inferred[key]

    def _known_shapes(self) -> InferredShapes | None:
        """What is known before a run. Only shape tensors are read, since other inputs may not be written yet."""
        try:
            return self._infer(self._read(self._owner._on_host, 0)) if self.all_binding_shapes_specified else None
        except ValuesNeeded:
            return None

    @reported(Dims._of(None))
    def get_tensor_shape(self, name: str) -> Dims:
        declared = self._owner._shapes[self._owner._spec(name).name]
        if name in self._owner._inputs:
            return Dims._of(self._shapes.get(name, declared))
        shape = known.shapes[name] if (known := self._known_shapes()) else declared
        return Dims._of(self._found.get(name, shape) if shape is None or None in shape else shape)

    def get_tensor_strides(self, name: str) -> Dims:
        shape = self.get_tensor_shape(name)._extents
        if shape is None:
            return Dims._of(None)
        return Dims(-1 if -1 in shape[axis + 1 :] else math.prod(shape[axis + 1 :]) for axis in range(len(shape)))

    @reported(-1)
    def get_max_output_size(self, name: str) -> int:
        if self._owner._spec(name).name in self._owner._inputs:
            raise Error(f"{name!r} is an input.")
        self._check_shapes()
        bounds: Any = known.bounds[name] if (known := self._known_shapes()) else (None,)
        if None in bounds:
            raise Error(f"nothing limits the size of output {name!r}. Give it an allocator with set_output_allocator.")
        return math.prod(bounds) * self._types[name].itemsize

    def _check_shapes(self) -> None:
        if missing := [spec for name, spec in self._owner._inputs.items() if name not in self._shapes]:
            raise ShapeError(f"input {missing[0].name!r} is {missing[0].dims}, and its shape has not been set.")

    # Memory

    @reported(False)
    def set_tensor_address(self, name: str, memory: Any) -> bool:
        self._point(self._owner._spec(name).name, address_of(memory))
        self._values.pop(name, None)
        return True

    def _point(self, name: str, address: int) -> None:
        if address != self._addresses.get(name):
            self._addresses[name], self._ready = address, None

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    @reported(False)
    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if self._owner._spec(name).name in self._owner._inputs:
            raise Error(f"{name!r} is an input, and only outputs have allocators.")
        self._ready = None
        if output_allocator is None:
            self._allocators.pop(name, None)
        else:
            self._allocators[name] = required(output_allocator, IOutputAllocator, "output_allocator")
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(name)

    @reported(0)
    def update_device_memory_size_for_shapes(self) -> int:
        self._check_shapes()
        self._asked_scratch = _native.scratch_bytes(known) if (known := self._known_shapes()) else 0
        return self._asked_scratch

    @reported(None)
    def set_device_memory(self, memory: Any, size: int) -> None:
        address = address_of(memory)
        if (lent := (address, size if address else 0)) != self._lent:
            self._space.check(address)
            _native.lend(self._context, *lent)
            self._lent = lent

    @property
    def device_memory(self) -> int:
        return self._lent[0]

    @device_memory.setter
    def device_memory(self, memory: Any) -> None:
        # The caller sized it by one of these two answers. Which is not known, so only the lesser is sure to be there.
        size = self._owner.get_device_memory_size_for_profile_v2(self._profile)
        self.set_device_memory(memory, size if self._asked_scratch is None else min(size, self._asked_scratch))

    def set_input_consumed_event(self, event: Any) -> bool:
        self._consumed_event = address_of(getattr(event, "handle", event))
        return True

    def get_input_consumed_event(self) -> int:
        return self._consumed_event

    # Running

    def _tensor(self, name: str, address: int, shape: Sequence[int]) -> Any:
        if not address and 0 not in shape:
            role = "input" if name in self._owner._inputs else "output"
            raise Error(f"{role} {name!r} has no address. Give it one, with set_tensor_address or in `bindings`.")
        return self._space.tensor(address, shape, self._types[name])

    def _destination(self, name: str, shape: Sequence[int], stream: int) -> int:
        address = self._addresses.get(name, 0)
        if allocator := self._allocators.get(name):
            nbytes = max(math.prod(shape) * self._types[name].itemsize, 1)
            address = address_of(allocator.reallocate_output_async(name, address, nbytes, _OUTPUT_ALIGNMENT, stream))
            if not address and 0 not in shape:
                raise Error(f"the allocator of output {name!r} gave no memory for {nbytes:,} bytes.")
        return address

    def _arguments(self, stream: int) -> tuple[_Tensors, _Tensors]:
        """The inputs, and the outputs that can be written in place."""
        self._check_shapes()
        values = self._read([spec.name for spec in _native.valued_inputs(self._engine)], stream)
        inputs = {
            name: values[name] if name in values else self._tensor(name, self._addresses.get(name, 0), shape)
            for name, shape in self._shapes.items()
        }
        shapes: dict[str, Any] = {}
        with contextlib.suppress(ValuesNeeded):
            shapes.update(self._infer(values).shapes)
        outputs = {}
        for name, dims in shapes.items():
            if None not in dims:
                outputs[name] = self._tensor(name, self._destination(name, dims, stream), dims)
        if not values and not self._allocators and len(outputs) == len(self._owner._outputs):
            self._ready = inputs, outputs
        return inputs, outputs

    def _enqueue(self, stream: int, wait: bool = False) -> None:
        inputs, outputs = self._ready or self._arguments(stream)
        if self.profiler is not None:
            self._time_layers(stream)
        results = session_of(self._context).run(inputs, outputs, stream, wait)
        if self._ready is None:
            self._deliver(results, outputs, stream)
        if self._consumed_event and not self._space.is_host:
            _native.record_event(self._consumed_event, stream)
        if self.debug_sync:
            self._context.synchronize()

    def _deliver(self, results: _Tensors, written: _Tensors, stream: int) -> None:
        for name, result in results.items():
            self._found[name] = shape = tuple(result.shape)
            if name not in written:
                address = self._destination(name, shape, stream)
                self._tensor(name, address, shape)
                self._space.write(address, result, stream)
            if allocator := self._allocators.get(name):
                allocator.notify_shape(name, Dims(shape))

    def _time_layers(self, stream: int) -> None:
        steps = self._engine.context().profile(self._read(self._owner._inputs, stream))
        self._unreported = [(" + ".join(step.nodes) or step.name, step.milliseconds) for step in steps]
        if self.enqueue_emits_profile:
            self.report_to_profiler()

    def report_to_profiler(self) -> bool:
        if self.profiler is None or not self._unreported:
            return False
        times, self._unreported = self._unreported, []
        for name, milliseconds in times:
            self.profiler.report_layer_time(name, milliseconds)
        return True

    def _take(self, bindings: Sequence[Any]) -> None:
        names = self._owner._names
        first = self._profile * len(names) if len(bindings) > len(names) else 0
        if len(bindings) < first + len(names):
            raise Error(f"`bindings` has {len(bindings)} addresses, but needs {first + len(names)}. In order: {names}.")
        for at, name in enumerate(names, first):
            self._point(name, address_of(bindings[at]))

    @reported(False)
    def execute_async_v3(self, stream_handle: Any) -> bool:
        self._enqueue(address_of(stream_handle))
        return True

    @reported(False)
    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        self._take(bindings)
        # The default stream, since callers pass tensors that are still being written on it.
        self._enqueue(0, wait=True)
        self._context.synchronize()
        return True

    # The calls of TensorRT 8

    @version8("execute_async_v3")
    @reported(False)
    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None) -> bool:
        self._take(bindings)
        self._enqueue(stream := address_of(stream_handle))
        if input_consumed is not None and not self._space.is_host:
            _native.record_event(address_of(getattr(input_consumed, "handle", input_consumed)), stream)
        return True

    def _items(self, batch_size: int, bindings: Sequence[Any]) -> list[Sequence[Any]]:
        """The bindings of each item of an implicit batch."""
        most = self._owner._implicit_batch
        if batch_size == 1:
            return [bindings]
        if most <= 1:
            self._logger.log(ILogger.WARNING, f"batch_size={batch_size} has no effect: the inputs' shapes decide.")
            return [bindings]
        if not 0 < batch_size <= most:
            raise Error(f"batch_size is {batch_size}, but the engine was built with a max_batch_size of {most}.")
        self._take(bindings)
        shapes = {name: self.get_tensor_shape(name) for name in self._owner._names}
        if unknown := [name for name, shape in shapes.items() if -1 in shape]:
            raise Error(f"the size of {unknown[0]!r} depends on data, so it cannot be part of an implicit batch.")
        steps = {name: math.prod(shape) * self._types[name].itemsize for name, shape in shapes.items()}
        starts = self._addresses
        return [[starts[name] and starts[name] + at * steps[name] for name in steps] for at in range(batch_size)]

    @version8("execute_v2")
    @reported(False)
    def execute(self, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        return all(map(self.execute_v2, self._items(batch_size, bindings)))

    @version8("execute_async_v3")
    @reported(False)
    def execute_async(
        self, batch_size: int = 1, bindings: Sequence[Any] = (), stream_handle: Any = 0, input_consumed: Any = None
    ) -> bool:
        return all(
            self.execute_async_v2(one, stream_handle, input_consumed) for one in self._items(batch_size, bindings)
        )

    @version8("set_input_shape")
    @reported(False)
    def set_binding_shape(self, binding: int, shape: Iterable[int]) -> bool:
        return self.set_input_shape(self._owner._bound(binding), shape)

    @version8("get_tensor_shape")
    @reported(Dims._of(None))
    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self._owner._bound(binding))

    @version8("get_tensor_strides")
    @reported(Dims._of(None))
    def get_strides(self, binding: int) -> Dims:
        return self.get_tensor_strides(self._owner._bound(binding))

    @version8("set_tensor_address")
    @reported(False)
    def set_shape_input(self, binding: int, shape: Iterable[int]) -> bool:
        name, values = self._owner._bound(binding), extents(shape)
        if name not in self._owner._on_host:
            raise Error(f"{name!r} is not a shape tensor. Use set_binding_shape for an input's shape.")
        own = self._shapes.get(name, (len(values),))
        if math.prod(own) != len(values):
            raise ShapeError(f"input {name!r} holds {math.prod(own)} values, not {len(values)}.")
        self._check_fit(name, own, values)
        self._shapes[name], self._values[name] = own, np.array(values, self._types[name]).reshape(own)
        self._ready, self._found = None, {}
        return True
