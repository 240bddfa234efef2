"""Seeded random inputs, for a model or an engine. It imports ONNX only for a model."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tactica.errors import ShapeError, log
from tactica.ir.interface import MAX_VALUES, Example, Profile, TensorSpec, check_names
from tactica.runtime.tensors import as_integers
from tactica.text import format_dims

if TYPE_CHECKING:
    import onnx

_Dims: TypeAlias = tuple[int, ...]
_FEW = 8


def random_array(spec: TensorSpec, shape: _Dims, seed: int = 0) -> np.ndarray:
    """Values that nearly any model takes. They depend on the seed and the input's name alone.

    Floats lie in [0, 1). Integers are 0 or 1, which suits indices and masks; a short list of them is all 1, since it
    is likely a count or a size.
    """
    dtype, rng = spec.dtype, np.random.default_rng([abs(seed), zlib.crc32(spec.name.encode(errors="replace"))])
    try:
        if dtype.is_complex:
            return np.asarray(rng.random(shape) + 1j * rng.random(shape)).astype(dtype.numpy, copy=False)
        if dtype.is_float:
            return np.asarray(rng.random(shape, np.float32)).astype(dtype.numpy, copy=False)
        if dtype.kind == "object":
            return np.asarray(rng.choice(["a", "b", "c"], shape)).astype(object)
        if len(shape) <= 1 and math.prod(shape) <= _FEW:
            return np.ones(shape, dtype.numpy)
        high = 256 if dtype.name == "uint8" else 2
        return rng.integers(0, high, shape, np.uint8).astype(dtype.numpy, copy=False)
    except (MemoryError, ValueError):
        raise ShapeError(f"input {spec.name!r} at {format_dims(shape)} does not fit in memory.") from None


def guess_shape(spec: TensorSpec) -> _Dims:
    """A batch of one, and a usual size for each other dynamic dim."""
    if spec.shape is None:
        raise ShapeError(f"the model does not say what shape input {spec.name!r} has. Give its shape or a file.")
    usual = 256 if len(spec.shape) == 4 else 32 if len(spec.shape) > 4 else 128
    return tuple(n if n is not None else usual if axis else 1 for axis, n in enumerate(spec.shape))


def guess_shapes(specs: Sequence[TensorSpec], known: Mapping[str, _Dims]) -> dict[str, _Dims]:
    """For the dynamic inputs that `known` lacks. One declared like a known one, as a mask is, takes its shape."""
    like = {spec.shape: known[spec.name] for spec in reversed(specs) if spec.name in known and spec.shape}
    guesses = {}
    for spec in specs:
        if spec.name not in known and (spec.shape is None or None in spec.shape):
            guesses[spec.name] = like.get(spec.shape or ()) or guess_shape(spec)
    if guesses:
        listed = ",".join(f"{name}:{format_dims(shape)}" for name, shape in guesses.items())
        log.warning("Some dynamic inputs were given no shape, so these are used: %s", listed)
    return guesses


def holds(profile: Profile, shapes: Mapping[str, _Dims]) -> bool:
    dims = (dim for name, own in profile.by_axis().items() for dim in zip(own, shapes.get(name, ()), strict=False))
    return all(three[0] <= size <= three[2] for three, size in dims if three)


def complete_inputs(
    specs: Sequence[TensorSpec],
    profiles: Sequence[Profile],
    shapes: Mapping[str, _Dims],
    given: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """`given`, with a random array for each input that it lacks: of its shape in `shapes`, or else at opt."""
    shapes, given = dict(shapes), given or {}
    check_names(shapes, specs, "the shape")
    for name, array in given.items():
        if shapes.setdefault(name, np.shape(array)) != np.shape(array):
            raise ShapeError(
                f"input {name!r} is {format_dims(np.shape(array))} in its file, but was asked for at "
                f"{format_dims(shapes[name])}. Leave the shape out, or give another file."
            )
    profile = next((p for p in profiles if holds(p, shapes)), profiles[0])
    valued = profile.values
    shapes = {name: three[1] for name, three in profile.shapes.items()} | shapes
    for spec in specs:
        if spec.name in profile.dims and spec.name not in shapes:
            pairs = zip(profile.dims[spec.name], guess_shape(spec), strict=True)
            shapes[spec.name] = tuple(three[1] if three else usual for three, usual in pairs)
    shapes |= guess_shapes([spec for spec in specs if spec.name not in valued], shapes)

    def made_up(spec: TensorSpec) -> np.ndarray:
        shape = shapes.get(spec.name)
        if spec.name not in valued:
            return random_array(spec, guess_shape(spec) if shape is None else shape, seed)
        values = np.array(valued[spec.name][1], spec.dtype.numpy)
        shape = guess_shape(spec) if shape is None and spec.shape is not None else shape
        return values.reshape(shape) if shape is not None and math.prod(shape) == values.size else values

    return {spec.name: given[spec.name] if spec.name in given else made_up(spec) for spec in specs}


def _contained(name: str, kind: onnx.TypeProto, seed: int) -> Any:
    """A random sequence, optional or map."""
    from tactica.onnx_model.signature import element_type

    match kind.WhichOneof("value"):
        case "sequence_type":
            return [_contained(f"{name}[{at}]", kind.sequence_type.elem_type, seed) for at in range(2)]
        case "optional_type":
            return _contained(name, kind.optional_type.elem_type, seed)
        case "map_type":
            key = "a" if element_type(kind.map_type.key_type).kind == "object" else 1
            return {key: _contained(name, kind.map_type.value_type, seed).reshape(-1)[0]}
    shape = tuple(max(dim.dim_value, 0) or 2 for dim in kind.tensor_type.shape.dim)
    return random_array(TensorSpec(name, element_type(kind.tensor_type.elem_type or 1), shape), shape, seed)


def inputs_for(graph: onnx.GraphProto, call: Example, seed: int = 0) -> dict[str, Any]:
    """Random inputs of the call's shapes, but for those whose values it gives."""
    from tactica.onnx_model.signature import input_specs

    arrays = {}
    for value, spec in zip(graph.input, input_specs(graph), strict=True):
        if not value.type.HasField("tensor_type"):
            arrays[spec.name] = _contained(spec.name, value.type, seed)
            continue
        if spec.name not in call.shapes:
            raise ShapeError(f"the shape of input {spec.name!r} is unknown. Give that input.")
        shape, values = call.shapes[spec.name], call.values.get(spec.name, ())
        if values and len(values) == math.prod(shape) and not spec.dtype.is_complex:
            numbers = np.array(values, np.int64)
            numbers = numbers.view(np.float64) if spec.dtype.is_float else numbers
            arrays[spec.name] = numbers.astype(spec.dtype.numpy).reshape(shape)
        else:
            arrays[spec.name] = random_array(spec, shape, seed)
    return arrays


def call_of(arrays: Mapping[str, Any]) -> Example:
    """The shapes of these inputs, and the values of those that are small enough to decide shapes."""
    tensors = {name: array for name, array in arrays.items() if isinstance(array, (np.ndarray, np.generic))}
    small = (name for name, array in tensors.items() if array.size <= MAX_VALUES and array.dtype.kind not in "OUSc")
    values = {name: as_integers(np.asarray(tensors[name])) for name in small}
    return Example({name: array.shape for name, array in tensors.items()}, values)


def one_node(operator: str, dtype: Any, shapes: Mapping[str, Any], result_shape: Any) -> onnx.ModelProto:
    """A model to probe a device with. Its inputs have these names and shapes, and its output is "result"."""
    from onnx import helper

    element, named = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), {**shapes, "result": result_shape}
    *given, result = (helper.make_tensor_value_info(name, element, shape) for name, shape in named.items())
    graph = helper.make_graph([helper.make_node(operator, list(shapes), ["result"])], "probe", given, [result])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
