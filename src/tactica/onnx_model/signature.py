"""A model's inputs and outputs, and the ranges that a profile gives their dims."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tactica.errors import ModelError, ShapeError
from tactica.ir import dtypes
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import DType
from tactica.ir.interface import Profile, Range, TensorSpec, check_names


def element_type(code: int) -> DType:
    try:
        dtype = dtypes.from_numpy(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        dtype = None
    if dtype is None:
        known = code in onnx.TensorProto.DataType.values()
        raise ValueError(f"the element type {onnx.TensorProto.DataType.Name(code) if known else code} is not supported")
    return dtype


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if value.type.WhichOneof("value") != "tensor_type":
        return TensorSpec(value.name, dtypes.OBJECT, None)
    tensor = value.type.tensor_type
    dtype = element_type(tensor.elem_type)
    # Exporters write a dynamic dim as a name, as -1, as 0, or not at all.
    dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return TensorSpec(value.name, dtype, dims if tensor.HasField("shape") else None)


def input_specs(graph: onnx.GraphProto) -> tuple[TensorSpec, ...]:
    specs = []
    for value in graph.input:
        try:
            specs.append(_spec(value))
        except ValueError as error:
            raise ModelError(f"input {value.name!r}: {error}.") from None
    return tuple(specs)


def dynamic_dims(value: onnx.ValueInfoProto) -> dict[int, str]:
    """By axis, the name of each dynamic dim, which may be empty."""
    return {axis: dim.dim_param for axis, dim in enumerate(value.type.tensor_type.shape.dim) if dim.dim_value <= 0}


def declared_outputs(graph: onnx.GraphProto) -> tuple[TensorSpec, ...]:
    """The outputs as the file records them, for an engine that cannot know better until its first run."""

    def declared(value: onnx.ValueInfoProto) -> TensorSpec:
        with contextlib.suppress(ValueError):
            if value.type.WhichOneof("value"):
                return _spec(value)
        return TensorSpec(value.name, dtypes.F32, None)

    return tuple(map(declared, graph.output))


def _three(name: str, given: Any, what: str) -> Range:
    try:
        low, best, high = (tuple(map(operator.index, point)) for point in given)
    except (TypeError, ValueError):
        raise ShapeError(
            f"the {what} of input {name!r} must be three sequences of integers (min, opt, max), not {given!r}."
        ) from None
    if not len(low) == len(best) == len(high):
        raise ShapeError(
            f"the {what} of input {name!r} has different lengths: min {format_shape(low)}, "
            f"opt {format_shape(best)}, max {format_shape(high)}."
        )
    for axis, (a, b, c) in enumerate(zip(low, best, high, strict=True)):
        if not a <= b <= c:
            raise ShapeError(
                f"the {what} of input {name!r} has min {a}, opt {b} and max {c} on axis {axis}. "
                "They must be in that order, from least to greatest."
            )
    return low, best, high


def checked_profile(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Any], values: Mapping[str, Any] | None
) -> Profile:
    """A user's profile, once it is known to fit the model's inputs."""
    check_names(shapes, specs, "the profile")
    check_names(values or {}, specs, "the value range")
    ranges, by_name = {}, {spec.name: spec for spec in specs}
    for name, given in shapes.items():
        low, _, high = ranges[name] = _three(name, given, "profile")
        if min(low, default=0) < 0:
            raise ShapeError(f"the profile of input {name!r} has a negative size in its min, {format_shape(low)}.")
        if (spec := by_name[name]).shape is None:
            continue
        if len(low) != len(spec.shape):
            raise ShapeError(
                f"the profile of input {name!r} has {len(low)} dims, but the input has {len(spec.shape)}: {spec.dims}."
            )
        for axis, (fixed, a, c) in enumerate(zip(spec.shape, low, high, strict=True)):
            if fixed is not None and not a == c == fixed:
                raise ShapeError(
                    f"the profile of input {name!r} asks for {a} to {c} on axis {axis}, which the model fixes at "
                    f"{fixed}. Use {fixed}, or export the model again with that axis dynamic."
                )
    return Profile(ranges, {name: _three(name, given, "value range") for name, given in (values or {}).items()})
