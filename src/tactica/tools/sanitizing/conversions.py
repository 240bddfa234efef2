"""Changes that are asked for by name, and that alter what a model computes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from tactica.errors import Error
from tactica.ir.dtypes import F32

from .editor import Node, Session, array_of, is_random, subgraphs

_LARGEST_HALF = 65504
# These set their result's type by an attribute, or work on coordinates or long sums.
_STAY_WIDE = (
    *("Cast", "CastLike", "ConstantOfShape", "EyeLike", "Range", "Shape", "Size", "CumSum", "Pow", "Exp"),
    *("GridSample", "RoiAlign", "QuantizeLinear", "DequantizeLinear", "ReduceSum", "ReduceMean", "ReduceSumSquare"),
)
_SIZE_INPUTS = {"Range": 1, "Pad": 1, "Resize": 3, "Tile": 1, "Expand": 1, "ConstantOfShape": 0}


def _may_be_half(formals: Sequence[Any], position: int) -> bool:
    return "tensor(float16)" in formals[min(position, len(formals) - 1)].types


def to_half(graph: ir.Graph, session: Session) -> None:
    """Nodes that can compute in float16 do. Inputs, outputs and shape arithmetic keep their types."""
    facts = session.facts
    halves: dict[ir.Value, ir.Value] = {}

    def floats(values: Sequence[ir.Value]) -> list[int]:
        return [at for at, value in enumerate(values) if facts.dtype(value) is F32]

    def fits(value: ir.Value) -> bool:
        magnitudes = np.zeros(1) if (array := array_of(value)) is None else np.abs(array)
        top = magnitudes[np.isfinite(magnitudes)].max(initial=0)
        return bool(top <= _LARGEST_HALF and not 0 < top < 1e-4)

    def cast(source: ir.Value, name: str | None, to: int) -> ir.Node:
        return ir.node("Cast", [source], {"to": to}, outputs=[ir.Value(name=name)], name="")

    def half_of(value: ir.Value, reader: Node) -> ir.Value:
        if value not in halves and (array := array_of(value)) is not None:
            halves[value] = session.constant(graph, array.astype(np.float16), session.fresh(f"{value.name}_fp16"))
        elif value not in halves:
            reader.prepend(made := cast(value, session.fresh(f"{value.name}_fp16"), TensorProto.FLOAT16))
            halves[value] = made.outputs[0]
        return halves[value]

    node: Node
    for node in list(graph):
        typed = all(facts.dtype(value) and facts.elements(value) is None for value in node.outputs if value.name)
        plain = not (node.domain or node.op_type in _STAY_WIDE or is_random(node) or subgraphs(node))
        if not (typed and plain and (results := floats(node.outputs))):
            continue
        schema = onnx.defs.get_schema(node.op_type, session.opset)
        inputs = [at for at in floats(node.inputs) if _may_be_half(schema.inputs, at)]
        suits = all(_may_be_half(schema.outputs, at) for at in results) and all(fits(node.inputs[at]) for at in inputs)
        for at in inputs if suits else ():
            node.replace_input_with(at, half_of(node.inputs[at], node))
        for half in (node.outputs[at] for at in results if suits and inputs):
            node.append(back := cast(half, half.name, TensorProto.FLOAT))
            half.replace_all_uses_with(back.outputs[0], replace_graph_outputs=True)
            back.replace_input_with(0, half)
            halves[back.outputs[0]], half.name = half, session.fresh(f"{half.name}_fp16")


def _from_data(graph: ir.Graph) -> Iterator[tuple[Node, int]]:
    """The inputs that set a size, and depend on data rather than on shapes."""
    data = set(graph.inputs)
    for node in graph:
        at = _SIZE_INPUTS.get(node.op_type, len(node.inputs))
        if data.intersection(node.inputs[at : at + 1]):
            yield node, at
        readers = (node, *(inner for body in subgraphs(node) for inner in body.all_nodes()))
        if node.op_type not in ("Shape", "Size") and any(data.intersection(one.inputs) for one in readers):
            data.update(node.outputs)


def bound_sizes(graph: ir.Graph, session: Session, bounds: Mapping[str, int]) -> None:
    """Caps sizes that data decides. The bound under "" is for all that are not named."""
    found = [(node, at, node.inputs[at]) for node, at in _from_data(graph)]
    if unknown := sorted(bounds.keys() - {"", *(size.name for _, _, size in found)}):
        listed = ", ".join(dict.fromkeys(repr(size.name) for _, _, size in found)) or "none"
        raise Error(f"{unknown[0]!r} is not a size that data decides. Those of this model are: {listed}.")
    for node, at, size in found:
        name, dtype = size.name, session.facts.dtype(size)
        if (bound := bounds.get(name, bounds.get(""))) is None:
            continue
        if dtype is None or (session.opset < 12 and not dtype.is_float):
            raise Error(f"{name!r} cannot be bounded: that needs its type to be known, and opset 12 or later.")
        limit = session.constant(
            graph, np.array(min(bound, dtype.highest), dtype.numpy), session.fresh(f"{name}_bound")
        )
        bounded = ir.Value(name=session.fresh(f"{name}_bounded"))
        node.prepend(ir.node("Min", [size, limit], outputs=[bounded], name=""))
        node.replace_input_with(at, bounded)
        session.changes["sizes bounded"] += 1
