"""An ONNX model as a network holds it: what its tensors are, and the model again with a script's edits."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import tactica
from tactica.errors import Error
from tactica.importer.convert import convert
from tactica.importer.registry import LOWERINGS
from tactica.importer.symbols import NeedsExample
from tactica.ir.interface import Profile
from tactica.onnx_model import graphs, reader, signature
from tactica.onnx_model.reader import Recipe

from ._enums import is_shape_type

Shape = tuple[int | None, ...] | None
_CASTS_AMONG = ({"float16", "bfloat16", "float32", "float64", "uint8"}, {"bool", "uint8", "int16", "int32", "int64"})


@dataclass(frozen=True)
class Facts:
    dtype: np.dtype[Any]
    shape: Shape


def read(model: str | bytes, path: str | os.PathLike[str] | None) -> Recipe:
    """A name stands for one address, so an input that is also an output gets a second name."""
    recipe = reader.read(model, origin=path)
    graph = recipe.model.graph
    inputs = {value.name for value in graph.input}
    taken = {*inputs, *recipe.weights, *(name for node in graph.node for name in node.output)}
    for value in graph.output:
        if value.name in inputs:
            name = value.name
            while value.name in taken:
                value.name += "_out"
            taken.add(value.name)
            graph.node.append(onnx.helper.make_node("Identity", [name], [value.name]))
    return recipe


def knows(operator: str) -> bool:
    standard = onnx.defs.has(operator) or onnx.defs.has(operator, "ai.onnx.ml")
    return standard or any(name == operator for _, name in LOWERINGS)


def analyze(recipe: Recipe) -> tuple[dict[str, Facts], set[str]]:
    """The type and shape of each tensor where known, and the inputs whose values decide shapes."""
    tactica.load_plugins()
    graph = recipe.model.graph
    facts = {name: Facts(array.dtype, array.shape) for name, array in recipe.weights.items()}
    inputs = {spec.name: Facts(spec.dtype.numpy, spec.shape) for spec in signature.input_specs(graph)}
    try:
        imported = convert(recipe, Profile())
    except NeedsExample:
        declared = {spec.name: Facts(spec.dtype.numpy, spec.shape) for spec in signature.declared_outputs(graph)}
        return facts | declared | inputs, set()
    for name, tensor in imported.tensors.items():
        facts[name] = Facts(tensor.dtype.numpy, tuple(n if isinstance(n, int) else None for n in tensor.shape))
    valued = {origin.input for origin in imported.symbols.origins.values() if origin.is_value}
    return facts | inputs, {name for name in valued if is_shape_type(inputs[name].dtype)}


def whole(recipe: Recipe) -> onnx.ModelProto:
    """The model with its weights in it again."""
    model = onnx.ModelProto()
    model.CopyFrom(recipe.model)
    for name, array in recipe.weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for nested in graphs.nested(graph):
        for value in (*nested.input, *nested.output, *nested.initializer):
            value.name = names.get(value.name, value.name)
        for node in nested.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]


def _cast(source: str, target: str, dtype: np.dtype[Any]) -> onnx.NodeProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_node("Cast", [source], [target], f"cast to {target}", to=code)


def _check_cast(name: str, own: np.dtype[Any], wanted: np.dtype[Any], is_input: bool) -> None:
    pair = {own.name, wanted.name}
    if not any(pair <= family for family in _CASTS_AMONG) or (wanted.name == "uint8" and not is_input):
        raise Error(
            f"{name!r} is {own.name} in the model, and cannot be passed as {wanted.name}. Leave its type as it is, "
            "or put a Cast or a QuantizeLinear for it in the model."
        )


def edited(
    recipe: Recipe,
    facts: Mapping[str, Facts],
    outputs: list[str],
    names: Mapping[str, str],
    wanted: Mapping[str, Facts],
) -> onnx.ModelProto:
    """The whole model, with inputs and outputs as `wanted`, where a shape of None stays as it is.

    The arguments name tensors as the file does; `names` gives their new names.
    """
    model = whole(recipe)
    graph = model.graph
    inputs = {value.name for value in graph.input}
    declared = {value.name: value for value in recipe.model.graph.output}
    del graph.output[:]
    graph.output.extend(declared.get(name) or onnx.helper.make_tensor_value_info(name, 0, None) for name in outputs)
    for value in graph.input:
        if value.name in wanted and wanted[value.name].shape is not None:
            graphs.set_shape(value, wanted[value.name].shape)
    graph_io = [(value.name, value) for value in (*graph.input, *graph.output)]
    casts = {name: new.dtype for name, new in wanted.items() if new.dtype != facts[name].dtype}
    inner = {name: f"{names.get(name, name)} (as {facts[name].dtype.name})" for name in casts}
    if names or inner:
        _rename(graph, {**names, **inner})
    for name, value in graph_io:
        value.name = names.get(name, name)
        if name in casts:
            value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(casts[name])
    for name, dtype in casts.items():
        outer, own = names.get(name, name), facts[name].dtype
        _check_cast(outer, own, dtype, name in inputs)
        graph.node.append(_cast(outer, inner[name], own) if name in inputs else _cast(inner[name], outer, dtype))
    return model
