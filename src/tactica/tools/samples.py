"""Inputs to try a model with."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from tactica.errors import ShapeError
from tactica.ir.constraints import format_shape
from tactica.ir.interface import MAX_VALUES, Example, TensorSpec
from tactica.onnx_model.graphs import Array
from tactica.onnx_model.signature import element_type, input_ports

_FEW = 8


def _random(port: TensorSpec, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Floats lie in [0, 1). Integers are 0 or 1, which suits indices and masks; a few, likely a count, are all 1."""
    if port.dtype.kind == "object":
        return np.asarray(rng.choice(["a", "b", "c"], shape)).astype(object)
    if port.dtype.is_complex:
        drawn: Any = rng.random(shape) + 1j * rng.random(shape)
    elif port.dtype.is_float:
        drawn = rng.random(shape, np.float32)
    elif len(shape) <= 1 and math.prod(shape) <= _FEW:
        drawn = np.ones(shape)
    else:
        drawn = rng.integers(0, 256 if port.dtype.name == "uint8" else 2, shape, np.uint8)
    return np.asarray(drawn).astype(port.dtype.numpy, copy=False)


def _contained(kind: onnx.TypeProto, rng: np.random.Generator) -> Any:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return [_contained(kind.sequence_type.elem_type, rng) for _ in range(2)]
        case "optional_type":
            return _contained(kind.optional_type.elem_type, rng)
        case "map_type":
            key = "a" if kind.map_type.key_type == onnx.TensorProto.STRING else 1
            return {key: _contained(kind.map_type.value_type, rng).reshape(-1)[0]}
    shape = tuple(max(dim.dim_value, 0) or 2 for dim in kind.tensor_type.shape.dim)
    return _random(TensorSpec("", element_type(kind.tensor_type.elem_type or 1), shape), shape, rng)


def inputs_for(graph: onnx.GraphProto, call: Example, seed: int = 0) -> dict[str, Any]:
    """Seeded random inputs of the call's shapes, but for those whose values it gives."""
    arrays = {}
    for value, port in zip(graph.input, input_ports(graph), strict=True):
        rng = np.random.default_rng([seed, zlib.crc32(port.name.encode(errors="replace"))])
        if not value.type.HasField("tensor_type"):
            arrays[port.name] = _contained(value.type, rng)
            continue
        if port.name not in call.shapes:
            raise ShapeError(f"the shape of input {port.name!r} is unknown. Give that input.")
        shape, values = call.shapes[port.name], call.values.get(port.name, ())
        if values and len(values) == math.prod(shape) and not port.dtype.is_complex:
            numbers = np.array(values, np.int64)
            numbers = numbers.view(np.float64) if port.dtype.is_float else numbers
            arrays[port.name] = numbers.astype(port.dtype.numpy).reshape(shape)
            continue
        try:
            arrays[port.name] = _random(port, shape, rng)
        except (MemoryError, ValueError):
            raise ShapeError(f"input {port.name!r} at {format_shape(shape)} does not fit in memory.") from None
    return arrays


def call_of(arrays: Mapping[str, Any]) -> Example:
    """The shapes of these inputs, and the values of those that are small enough to decide shapes."""
    tensors = {name: array for name, array in arrays.items() if isinstance(array, (np.ndarray, np.generic))}
    values = {}
    for name, array in tensors.items():
        if array.size <= MAX_VALUES and array.dtype.kind not in "OUSc":
            is_float = "float" in array.dtype.name
            numbers = (
                np.ravel(array).astype(np.float64).view(np.int64) if is_float else np.ravel(array).astype(np.int64)
            )
            values[name] = tuple(numbers.tolist())
    return Example({name: array.shape for name, array in tensors.items()}, values)
