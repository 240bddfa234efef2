"""A model's inputs, outputs and recorded shapes."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import onnx

from tactica.errors import Error, ShapeError
from tactica.ir import sizes
from tactica.ir.sizes import Size
from tactica.onnx_model import graphs

from .facts import Facts

Dims = Sequence[int | str | None]
"""A name, None or -1 is a dynamic dim."""
Meanings = Mapping[str, tuple[int | str, ...]]
"""The formula of each dim of each input and output, where sizes that meet in a broadcast are equal."""


def override_inputs(graph: onnx.GraphProto, shapes: Mapping[str, Dims]) -> None:
    """An empty name stands for the only input."""
    inputs = {value.name: value for value in graph.input}
    for name, dims in shapes.items():
        value = inputs.get(name or (next(iter(inputs)) if len(inputs) == 1 else ""))
        if value is None or not value.type.HasField("tensor_type"):
            fault = f"{name!r} is not an input tensor of the model" if name else "a shape needs its input's name"
            raise ShapeError(f"{fault}. The inputs are: {', '.join(map(repr, inputs)) or 'none'}.")
        if (old := graphs.declared_shape(value)) is not None and len(old) != len(dims):
            raise ShapeError(f"input {value.name!r} has {len(old)} dims, {list(old)}, but is given {list(dims)}.")
        if any(isinstance(dim, int) and not (dim == -1 or 0 < dim < 2**63) for dim in dims):
            raise ShapeError(f"input {value.name!r} is given {list(dims)}. A dim is a positive number, a name or -1.")
        graphs.set_shape(value, [None if dim == -1 else dim for dim in dims])
    for value in (*graph.value_info, *graph.output) if shapes else ():
        for dim in value.type.tensor_type.shape.dim:
            dim.ClearField("dim_value")


def choose_outputs(graph: onnx.GraphProto, outputs: Sequence[str] | None, excluded: Sequence[str]) -> None:
    recorded = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
    if outputs is not None and list(outputs) == ["mark", "all"]:
        outputs = [name for node in graph.node if node.op_type != "Constant" for name in node.output if name]
    names = [value.name for value in graph.output] if outputs is None else outputs
    if unknown := [name for name in (*names, *excluded) if name not in graphs.defined(graph)]:
        raise Error(f"the output {unknown[0]!r} is no tensor of the model. `tactica inspect --json` lists the nodes.")
    chosen = [
        recorded.get(name, onnx.ValueInfoProto(name=name)) for name in dict.fromkeys(names) if name not in excluded
    ]
    if not chosen:
        raise Error("no output would be left. Exclude fewer.")
    copies = copy.deepcopy(chosen)
    del graph.output[:]
    graph.output.extend(copies)


def _name_inputs(graph: onnx.GraphProto, meanings: Meanings) -> dict[str, int | str | None]:
    """Gives each dynamic dim a name, and one of its own where it is known to differ. Returns what each name means."""
    meant: dict[str, int | str | None] = {}
    for value in graph.input:
        formulas = meanings.get(value.name, ())
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value > 0:
                continue
            formula = formulas[axis] if axis < len(formulas) else None
            first = meant.get(dim.dim_param)
            if dim.dim_param in ("", "?") or (first is not None and first != formula and str(first) in str(formula)):
                dim.dim_param = f"{value.name}_dim{axis}"
            meant.setdefault(dim.dim_param, formula)
    return meant


def record_shapes(graph: onnx.GraphProto, facts: Facts, meanings: Meanings) -> None:
    """Runtimes take dims of one name to be equal, so only those that are proved to be get one."""
    meant = _name_inputs(graph, meanings)
    declared = {value.name: graphs.declared_shape(value) or () for value in graph.input}

    def dim_of(size: Size) -> int | str | None:
        if isinstance(size, int):
            return size
        origin = facts.origins.get(symbol.args[0]) if (symbol := sizes.as_symbol(size)) else None
        return declared[origin.input][origin.position] if origin and not origin.is_value else None

    def described(name: str) -> onnx.ValueInfoProto:
        tensor = facts.tensors[name]
        return graphs.value_info(name, tensor.dtype.numpy, list(map(dim_of, tensor.shape)))

    for value in (value for value in graph.output if value.name in facts.tensors):
        old, formulas = graphs.declared_shape(value) or (), meanings.get(value.name, ())
        value.type.CopyFrom(described(value.name).type)
        dims = value.type.tensor_type.shape.dim
        for axis, dim in enumerate(dims):
            name = old[axis] if len(old) == len(dims) else "?"
            formula = formulas[axis] if len(formulas) == len(dims) else "?"
            if dim.WhichOneof("value") is None:
                own = formula if formula != "?" else (value.name, axis)
                holds = isinstance(name, str) and name != "?" and meant.setdefault(name, own) == own  # type: ignore[arg-type]
                dim.dim_param = str(name) if holds else f"{value.name}_dim{axis}"
    outputs = {value.name for value in graph.output}
    made = [name for node in graph.node for name in node.output if name and name not in outputs]
    recorded = {value.name: copy.deepcopy(value) for value in graph.value_info}
    del graph.value_info[:]
    graph.value_info.extend(described(name) for name in made if name in facts.tensors)
    # Only the file knows what a custom operator gives.
    custom = {name for node in graph.node if not onnx.defs.has(node.op_type, node.domain) for name in node.output}
    graph.value_info.extend(recorded[name] for name in made if name in custom & recorded.keys() - facts.tensors.keys())
    for inner in graphs.nested(graph)[1:]:
        inner.ClearField("value_info")
