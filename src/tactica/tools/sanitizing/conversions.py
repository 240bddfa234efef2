"""Changes that are asked for by name, and that alter what a model computes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tactica.errors import Error
from tactica.ir.dtypes import F32
from tactica.onnx_model import graphs

from .editor import Session

_LARGEST_HALF = 65504
# These set their result's type by an attribute, or work on coordinates or long sums.
_STAY_WIDE = (
    *("Cast", "CastLike", "ConstantOfShape", "EyeLike", "Range", "Shape", "Size", "CumSum", "Pow", "Exp"),
    *("GridSample", "RoiAlign", "QuantizeLinear", "DequantizeLinear", "ReduceSum", "ReduceMean", "ReduceSumSquare"),
)
_SIZE_INPUTS = {"Range": 1, "Pad": 1, "Resize": 3, "Tile": 1, "Expand": 1, "ConstantOfShape": 0}


def _may_be_half(formals: Sequence[Any], position: int) -> bool:
    return "tensor(float16)" in formals[min(position, len(formals) - 1)].types


def to_half(graph: onnx.GraphProto, session: Session) -> None:
    """Nodes that can compute in float16 do. Inputs, outputs and shape arithmetic keep their types."""
    facts, weights = session.facts, {tensor.name: tensor for tensor in graph.initializer}
    halves: dict[str, str] = {}
    nodes: list[onnx.NodeProto] = []

    def floats(names: Sequence[str]) -> list[int]:
        return [at for at, name in enumerate(names) if facts.dtype(name) is F32]

    def fits(name: str) -> bool:
        values = np.abs(numpy_helper.to_array(weights[name])) if name in weights else np.zeros(1)
        top = values[np.isfinite(values)].max(initial=0)
        return bool(top <= _LARGEST_HALF and not 0 < top < 1e-4)

    def half_of(name: str) -> str:
        if name not in halves:
            halves[name] = session.fresh(f"{name}_fp16")
            if name in weights:
                narrow = numpy_helper.to_array(weights[name]).astype(np.float16)
                graph.initializer.add().CopyFrom(numpy_helper.from_array(narrow, halves[name]))
            else:
                nodes.append(helper.make_node("Cast", [name], [halves[name]], to=TensorProto.FLOAT16))
        return halves[name]

    for node in [onnx.NodeProto.FromString(node.SerializeToString()) for node in graph.node]:
        typed = all(name in facts.tensors and facts.elements(name) is None for name in filter(None, node.output))
        plain = graphs.is_standard(node) and node.op_type not in _STAY_WIDE and not graphs.is_random(node)
        if not (typed and plain and floats(node.output) and not any(graphs.subgraphs(node))):
            nodes.append(node)
            continue
        schema = onnx.defs.get_schema(node.op_type, session.opset)
        inputs = [at for at in floats(node.input) if _may_be_half(schema.inputs, at)]
        results = floats(node.output)
        suits = all(_may_be_half(schema.outputs, at) for at in results) and all(fits(node.input[at]) for at in inputs)
        for at in inputs if suits else ():
            node.input[at] = half_of(node.input[at])
        nodes.append(node)
        for at in results if suits and inputs else ():
            name = node.output[at]
            node.output[at] = halves[name] = session.fresh(f"{name}_fp16")
            nodes.append(helper.make_node("Cast", [halves[name]], [name], to=TensorProto.FLOAT))
    del graph.node[:]
    graph.node.extend(nodes)


def _from_data(graph: onnx.GraphProto) -> Iterator[tuple[onnx.NodeProto, int]]:
    """The inputs that set a size, and depend on data rather than on shapes."""
    data = {value.name for value in graph.input}
    for node in graph.node:
        at = _SIZE_INPUTS.get(node.op_type, len(node.input))
        if data.intersection(node.input[at : at + 1]):
            yield node, at
        if node.op_type not in ("Shape", "Size") and data.intersection(graphs.reads(node)):
            data.update(filter(None, node.output))


def bound_sizes(graph: onnx.GraphProto, session: Session, bounds: Mapping[str, int]) -> int:
    """Caps sizes that data decides. The bound under "" is for all that are not named. Gives how many were capped."""
    found = list(_from_data(graph))
    if unknown := sorted(bounds.keys() - {"", *(node.input[at] for node, at in found)}):
        listed = ", ".join(dict.fromkeys(repr(node.input[at]) for node, at in found)) or "none"
        raise Error(f"{unknown[0]!r} is not a size that data decides. Those of this model are: {listed}.")
    added = []
    for node, at in found:
        name, dtype = node.input[at], session.facts.dtype(node.input[at])
        if (bound := bounds.get(name, bounds.get(""))) is None:
            continue
        if dtype is None or (session.opset < 12 and not dtype.is_float):
            raise Error(f"{name!r} cannot be bounded: that needs its type to be known, and opset 12 or later.")
        limit = numpy_helper.from_array(
            np.array(min(bound, dtype.highest), dtype.numpy), session.fresh(f"{name}_bound")
        )
        graph.initializer.append(limit)
        node.input[at] = session.fresh(f"{name}_bounded")
        added.append(helper.make_node("Min", [name, limit.name], [node.input[at]]))
    graph.node.extend(added)
    return len(added)
