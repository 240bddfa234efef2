"""What a model holds."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import AttributeProto, numpy_helper

from tactica.onnx_model import graphs, model_files
from tactica.onnx_model.graphs import TensorInfo

from ..sizing import typed

_LONGEST_VALUE = 200
_MOST_SHOWN = 16


@dataclass(frozen=True)
class Weight:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class Node(typed.NodeInfo):
    """Its inputs include the tensors that its subgraphs read."""

    attributes: dict[str, str]


@dataclass
class ModelView:
    kind: str = field(default="model", init=False)
    producer: str
    ir_version: int
    opsets: dict[str, int]
    metadata: dict[str, str]
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    operators: dict[str, int]
    """How often each is used, in subgraphs and functions too."""
    unknown_operators: list[str]
    parameters: int
    weight_bytes: int
    weights: list[Weight]
    """The largest first."""
    nodes: list[Node]
    """The nodes of the main graph, sorted."""
    notes: list[str]


def _tensor_text(tensor: onnx.TensorProto) -> str:
    form = TensorInfo("", graphs.type_name(tensor.data_type), tuple(tensor.dims)).form
    if math.prod(tensor.dims) > _MOST_SHOWN or tensor.external_data:
        return form
    try:
        return f"{form} {numpy_helper.to_array(tensor).tolist()}"
    except (ValueError, TypeError, KeyError):
        return f"{form}, damaged"


def _attribute_text(attribute: AttributeProto) -> str:
    def text(value: Any) -> str:
        if isinstance(value, onnx.TensorProto):
            return _tensor_text(value)
        if isinstance(value, onnx.GraphProto):
            return f"a graph of {len(value.node)} nodes"
        if isinstance(value, list):
            return f"[{', '.join(map(text, value[:_LONGEST_VALUE]))}]"
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return f"{value:g}" if isinstance(value, float) else str(value) if isinstance(value, int) else "..."

    whole = text(onnx.helper.get_attribute_value(attribute)) if attribute.type and not attribute.ref_attr_name else ""
    return whole if len(whole) <= _LONGEST_VALUE else whole[:_LONGEST_VALUE] + "..."


def _weights(model: onnx.ModelProto) -> list[Weight]:
    named = [(tensor.name, tensor) for graph in graphs.nested(model.graph) for tensor in graph.initializer]
    constants = (node for node in graphs.walk(model.graph.node) if node.op_type == "Constant" and node.output)
    named += [(n.output[0], a.t) for n in constants for a in n.attribute if math.prod(a.t.dims) > _MOST_SHOWN]
    found = [
        Weight(name, graphs.type_name(t.data_type), tuple(t.dims), model_files.tensor_bytes(t)) for name, t in named
    ]
    return sorted(found, key=lambda weight: -weight.bytes)


def view(model: onnx.ModelProto) -> ModelView:
    shapes = typed.Described(model)
    infos = shapes.infos
    everything = list(graphs.all_nodes(model))
    weights = _weights(model)

    def node_of(node: onnx.NodeProto) -> Node:
        inputs = [*node.input, *(name for name in graphs.reads(node) if name not in node.input)]
        attributes = {attribute.name: _attribute_text(attribute) for attribute in node.attribute}
        return Node(graphs.label(node), graphs.operator(node), infos(inputs), infos(node.output), attributes)

    return ModelView(
        f"{model.producer_name} {model.producer_version}".strip(),
        model.ir_version,
        {entry.domain or "ai.onnx": entry.version for entry in model.opset_import},
        {str(entry.key): str(entry.value) for entry in model.metadata_props},
        list(infos(value.name for value in graphs.real_inputs(model.graph))),
        list(infos(graphs.output_names(model))),
        dict(Counter(map(graphs.operator, everything)).most_common()),
        sorted({graphs.operator(node) for node in filter(typed.is_unknown(model), everything)}),
        sum(math.prod(weight.shape) for weight in weights),
        sum(weight.bytes for weight in weights),
        weights,
        list(map(node_of, graphs.in_order(model.graph.node))),
        [f"Some shapes are only as the file records them, since {shapes.failure}"] if shapes.failure else [],
    )
