"""What contexts and inspectors need to know of an engine: its inputs, its outputs and their ranges."""

from __future__ import annotations

import functools
from typing import Any

import tactica
from tactica.engine import plans_of
from tactica.errors import Error
from tactica.ir.interface import Range, TensorSpec
from tactica.runtime.shape_inference import InferredShapes, infer_shapes

from . import _native
from ._base import Sealed, item, required
from ._enums import ProfilingVerbosity, data_type
from ._logging import ILogger, reported

OPT, MAX = 1, 2
"""Positions in a range of min, opt and max."""


class EngineInterface(Sealed):
    num_optimization_profiles = property(lambda self: len(self._engine.profiles))

    def __init__(self, engine: tactica.Engine, logger: ILogger) -> None:
        self._engine, self._logger, self._notes = engine, logger, _native.notes_of(engine)
        self._inputs = {spec.name: spec for spec in engine.inputs}
        self._outputs = {spec.name: spec for spec in engine.outputs}
        if both := [name for name in self._inputs if name in self._outputs]:
            raise Error(f"{both[0]!r} is both an input and an output. Parse the model again to give each a name.")
        self._specs = self._inputs | self._outputs
        self._names = list(self._specs)
        self._types = {name: data_type(spec.dtype.numpy, name) for name, spec in self._specs.items()}
        self._implicit_batch: int = self._notes.get("implicit_batch", 0)
        self._on_host = dict.fromkeys(_native.shape_tensors(engine))

    @property
    def profiling_verbosity(self) -> Any:
        return ProfilingVerbosity(self._notes.get("verbosity", ProfilingVerbosity.DETAILED))

    def _spec(self, name: str) -> TensorSpec:
        if required(name, str, "a tensor's name") not in self._specs:
            raise Error(f"there is no input or output {name!r}. They are: {', '.join(map(repr, self._names))}.")
        return self._specs[name]

    def _input(self, name: str) -> TensorSpec:
        if self._spec(name).name not in self._inputs:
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
        shapes = {name: spec.shape for name, spec in self._specs.items()}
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
            return infer_shapes(plans_of(self._engine), shapes, values)
        except tactica.ShapeError:
            return None

    @reported(0)
    def get_device_memory_size_for_profile_v2(self, profile_index: int) -> int:
        inferred = (self._infer(profile_index, point) for point in (OPT, MAX))
        return max((_native.scratch_bytes(one) for one in inferred if one), default=0)

    @functools.cached_property
    def _binding_names(self) -> list[str]:
        copies = range(1, self.num_optimization_profiles)
        return [*self._names, *(f"{name} [profile {at}]" for at in copies for name in self._names)]

    def _binding_index(self, name: str) -> int:
        return self._binding_names.index(name) if name in self._binding_names else -1

    def _bound(self, binding: int | str) -> str:
        """The name of the input or output that a binding stands for."""
        index = self._binding_index(binding) if isinstance(binding, str) else binding
        if not 0 <= index < len(self._binding_names):
            raise Error(f"there is no binding {binding!r}. From 0, they are: {self._binding_names}.")
        return self._names[index % len(self._names)]
