"""Walks, sorts and cuts ONNX graphs, and answers small questions about their nodes and values."""

from __future__ import annotations

import functools
import graphlib
import heapq
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx

from tactica.errors import ModelError, listed
from tactica.ir.interface import TensorSpec

Source: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto
Array: TypeAlias = np.ndarray

RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli")


def is_random(node: onnx.NodeProto) -> bool:
    may_train = node.op_type == "Dropout" and len(node.input) > 2 and bool(node.input[2])
    return node.op_type in RANDOM or may_train


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def is_standard(node: onnx.NodeProto) -> bool:
    return not domain_of(node.domain)


def operator(node: onnx.NodeProto) -> str:
    return node.op_type if is_standard(node) else f"{node.domain}::{node.op_type}"


def label(node: onnx.NodeProto) -> str:
    return node.name or f"{node.op_type} -> {next(iter(node.output), '')}"


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def opset(model: onnx.ModelProto) -> int:
    return opsets_of(model.opset_import).get("", 1)


@functools.lru_cache(maxsize=4096)
def schema(domain: str, op_type: str, opset: int) -> Any:
    """The standard's description of an operator, or None."""
    try:
        return onnx.defs.get_schema(op_type, min(max(opset, 0), 2**31 - 1), domain)
    except onnx.defs.SchemaError:
        return None


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    return {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute if not a.ref_attr_name}


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def walk_with_depth(nodes: Iterable[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, int]]:
    """The nodes and all those inside them, each with the number of subgraphs that it lies in."""
    pending = [(node, 0) for node in nodes][::-1]
    while pending:
        node, depth = pending.pop()
        yield node, depth
        pending.extend([(inner, depth + 1) for graph in subgraphs(node) for inner in graph.node][::-1])


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those of their subgraphs."""
    return (node for node, _ in walk_with_depth(nodes))


def nested(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """The graph and every graph inside it."""
    return [graph, *(inner for node in walk(graph.node) for inner in subgraphs(node))]


def defined(graph: onnx.GraphProto) -> set[str]:
    made = (name for node in graph.node for name in node.output)
    return {*(value.name for value in graph.input), *weight_names(graph), *made} - {""}


def reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node takes from the graph that holds it, those that its subgraphs take included."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = defined(graph)
        inner = (*(name for child in graph.node for name in reads(child)), *(value.name for value in graph.output))
        names += [name for name in inner if name not in own]
    return [name for name in dict.fromkeys(names) if name]


def in_order(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str] | None = None) -> list[onnx.NodeProto]:
    """Sorted, and otherwise as they came. With `outputs`, only the nodes that those depend on."""
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    pending = list(range(len(nodes))) if outputs is None else [makers[name] for name in outputs if name in makers]
    waits: dict[int, set[int]] = {}
    while pending:
        if (at := pending.pop()) not in waits:
            waits[at] = {makers[name] for name in reads(nodes[at]) if name in makers}
            pending += waits[at]
    sorter, ready, order = graphlib.TopologicalSorter(waits), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        names = [label(nodes[at]) for at in reversed(error.args[1][1:])]
        raise ModelError(
            f"the graph has a cycle: each of the nodes {listed(names, 8)} needs the result of the next, and the last "
            "that of the first. Export the model again, with a Loop for what repeats."
        ) from None
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        order.append(nodes[at := heapq.heappop(ready)])
        sorter.done(at)
    return order


def downstream(nodes: Sequence[onnx.NodeProto], test: Callable[[onnx.NodeProto], bool]) -> set[str]:
    """The tensors that depend on a node, at any depth, that passes the test. The nodes are sorted."""
    reached: set[str] = set()
    for node in nodes:
        if any(map(test, walk([node]))) or reached.intersection(reads(node)):
            reached.update(filter(None, node.output))
    return reached


def weight_names(graph: onnx.GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


def real_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Old models list their weights as inputs too."""
    weights = weight_names(graph)
    return [value for value in graph.input if value.name not in weights]


def part(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    outputs: Sequence[str],
    inputs: Iterable[onnx.ValueInfoProto] = (),
    weights: Iterable[onnx.TensorProto] = (),
) -> onnx.ModelProto:
    """A model of those of `nodes` that `outputs` need, with more inputs and weights. It records no other shapes."""
    whole, nodes = model.graph, in_order(nodes, outputs)
    used = {*outputs, *(name for node in nodes for name in reads(node))}
    made = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=model.opset_import)
    made.functions.extend(model.functions)
    made.graph.name = whole.name or "main"
    made.graph.node.extend(nodes)
    made.graph.input.extend(value for value in (*real_inputs(whole), *inputs) if value.name in used)
    for tensor in (*whole.initializer, *weights):
        if tensor.name in used:
            made.graph.initializer.add().CopyFrom(tensor)
    made.graph.sparse_initializer.extend(tensor for tensor in whole.sparse_initializer if tensor.values.name in used)
    made.graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
    return made


def frontier(before: Sequence[onnx.NodeProto], after: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[str]:
    """What the nodes `before` make, and the nodes `after` or the caller still want."""
    wanted = {*outputs, *(name for node in after for name in reads(node))}
    return [name for node in before for name in node.output if name in wanted]


def output_names(model: onnx.ModelProto) -> list[str]:
    return [value.name for value in model.graph.output]


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """As the file has it, with "?" for a dynamic dim that has no name."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim
    )


def set_shape(value: onnx.ValueInfoProto, shape: Sequence[int | str | None] | None) -> None:
    value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def value_info(name: str, dtype: Any, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    """Of a tensor, from its NumPy type."""
    is_text = np.dtype(dtype).kind in "OUS"
    code = onnx.TensorProto.STRING if is_text else onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, code, shape)


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of its subgraphs and functions too."""
    return walk([*model.graph.node, *(node for function in model.functions for node in function.node)])


def type_name(code: int) -> str:
    try:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        return "unknown"
    return "string" if dtype.kind == "O" else dtype.name


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    """A dynamic dim is a name, a formula or "?". None where the rank is unknown, or it is no tensor."""

    @classmethod
    def declared(cls, value: onnx.ValueInfoProto) -> TensorInfo:
        kind = (value.type.WhichOneof("value") or "tensor_type").removesuffix("_type")
        dtype = type_name(value.type.tensor_type.elem_type) if kind == "tensor" else kind
        return cls(value.name, dtype, declared_shape(value))

    @classmethod
    def of(cls, spec: TensorSpec) -> TensorInfo:
        shape = None if spec.shape is None else tuple("?" if extent is None else extent for extent in spec.shape)
        return cls(spec.name, spec.dtype.name, shape)

    @property
    def form(self) -> str:
        return self.dtype if self.shape is None else f"{self.dtype} [{', '.join(map(str, self.shape))}]"
