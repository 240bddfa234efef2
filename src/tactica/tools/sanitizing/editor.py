"""Offers each node of an onnx-ir graph to the rewrite rules, and applies what they give."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tactica.errors import ModelError
from tactica.onnx_model import graphs
from tactica.onnx_model.graphs import Array

from .facts import Facts

Node: TypeAlias = Any
"""An `ir.Node`. Rules know from the operator which inputs are there, and mypy would not."""
Result: TypeAlias = ir.Value | Array | ir.Node | list[Any] | None
"""What stands for a node: another value or a constant, or a list of them for several outputs; the node itself, if the
rule has rewritten it; or None to leave it."""
Rule: TypeAlias = Callable[["Editor", Node], Result]

DEAD_NODES = "dead nodes removed"
_MOST_MERGED = 16
"""Larger constants are weights, which keep their own names even where their values are equal."""
_MOST_REWRITES = 8


def attributes(node: Node) -> dict[str, Any]:
    return {name: list(a.value) if isinstance(a.value, tuple) else a.value for name, a in node.attributes.items()}


def subgraphs(node: Node) -> list[ir.Graph]:
    kinds = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
    found = (a.value for a in node.attributes.values() if a.type in kinds)
    return [graph for value in found for graph in ([value] if isinstance(value, ir.Graph) else value)]


def is_random(node: Node) -> bool:
    return node.op_type in graphs.RANDOM or (node.op_type == "Dropout" and any(node.inputs[2:]))


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def array_of(value: Any) -> Array | None:
    return value.const_value.numpy() if is_constant(value) else None


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    """A list that old opsets give as an attribute and new ones as an input. None if it is not constant."""
    if any(node.inputs[position : position + 1]):
        array = array_of(node.inputs[position])
        return None if array is None else array.reshape(-1).tolist()
    return attributes(node).get(name, default)


def rewrite(node: Node, op_type: str, inputs: Sequence[ir.Value | None], like: Node = None, **more: Any) -> Node:
    """Change what a node computes. It gets the attributes of `like`, and then `more`."""
    kept = [*(like.attributes.values() if like else ()), *ir.convenience.convert_attributes(more)]
    node.op_type = op_type
    node.attributes.clear()
    node.attributes.update({attribute.name: attribute for attribute in kept})
    node.resize_inputs(len(inputs))
    for at, value in enumerate(inputs):
        node.replace_input_with(at, value)
    return node


def _remove(node: Node) -> None:
    for inner in (inner for graph in subgraphs(node) for inner in graph.all_nodes()):
        inner.resize_inputs(0)  # Or the outer values that it reads would still count as used.
    node.graph.remove(node, safe=True)


@dataclass
class Session:
    """The state of one model's editing."""

    opset: int
    largest_fold: int
    facts: Facts = field(default_factory=Facts)
    changes: Counter[str] = field(default_factory=Counter)
    _taken: set[str] = field(default_factory=set)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            name = f"{stem}_{len(self._taken)}" if name == stem else name + "_"
        self._taken.add(name)
        return name

    def constant(self, graph: ir.Graph, array: Array, name: str) -> ir.Value:
        tensor = ir.serde.deserialize_tensor(onnx.numpy_helper.from_array(np.asarray(array), name))
        graph.register_initializer(value := ir.Value(name=name, const_value=tensor))
        return value

    def edit(self, proto: onnx.ModelProto, change: Callable[[ir.Graph], object]) -> onnx.ModelProto:
        """The model after a change to its graph, less what nothing uses. `proto` is spoilt."""
        # onnx-ir cannot hold a map's type, so the recorded types wait here.
        recorded = onnx.GraphProto(
            input=proto.graph.input, output=proto.graph.output, value_info=proto.graph.value_info
        )
        for graph in graphs.nested(proto.graph):
            graph.ClearField("value_info")
        for value in (*proto.graph.input, *proto.graph.output):
            value.ClearField("type")
        try:
            model = ir.serde.deserialize_model(proto)
        except ir.serde.SerdeError as error:
            while error.__cause__:
                error = error.__cause__  # type: ignore[assignment]
            raise ModelError(f"the model cannot be edited: {str(error).partition('. ')[0].rstrip('.')}.") from None
        self._taken = set()
        for body in (model.graph, *model.graph.subgraphs()):  # Facts go by name, so no subgraph may reuse one.
            for own in dict.fromkeys(
                (*body.inputs, *body.initializers.values(), *(v for n in body for v in n.outputs))
            ):
                own.name = own.name and self.fresh(own.name)
        model.graph.sort()
        self._prune(model.graph)
        change(model.graph)
        self._prune(model.graph)
        result = ir.serde.serialize_model(model)
        defined = graphs.defined(result.graph)
        for name in ("input", "output", "value_info"):
            result.graph.ClearField(name)
            getattr(result.graph, name).extend(value for value in getattr(recorded, name) if value.name in defined)
        return result

    def _prune(self, graph: ir.Graph) -> None:
        """onnx-ir's own pass also drops optional outputs, which turns a training BatchNormalization into another."""
        for node in reversed(graph):
            if not any(value.uses() or value.is_graph_output() for value in node.outputs):
                _remove(node)
                self.changes[DEAD_NODES] += 1
                continue
            for inner in subgraphs(node):
                self._prune(inner)
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


class Editor:
    """Applies rules to one graph. Each rule comes with what it does, for the report."""

    def __init__(self, session: Session, graph: ir.Graph, rules: Sequence[tuple[str, Rule]]) -> None:
        self.session, self.facts, self.opset = session, session.facts, session.opset
        self._graph, self._rules = graph, rules
        self.seen: dict[Any, Any] = {}
        """For rules to remember earlier nodes by."""

    def constant(self, array: Array, stem: str) -> ir.Value:
        return self._first_equal(self.session.constant(self._graph, array, self.session.fresh(stem)))

    def _first_equal(self, value: Any) -> ir.Value:
        tensor = value.const_value
        if tensor.size > _MOST_MERGED or tensor.dtype == ir.DataType.STRING or value.is_graph_input():
            return value
        return self.seen.setdefault((tensor.dtype, tuple(tensor.shape), tensor.tobytes()), value)

    def producer(self, value: Any, *op_types: str, only_use: bool = False) -> Node:
        node = value and value.producer()
        if node is None or node.op_type not in op_types or node.domain or node.graph is not self._graph:
            return None
        return None if only_use and (len(value.uses()) > 1 or value.is_graph_output()) else node

    def inline(self, node: Node, body: ir.Graph) -> list[ir.Value]:
        """Move a subgraph's nodes behind the node that holds it, where they are visited next. Gives its outputs."""
        nodes, outputs, names = list(body), list(body.outputs), {other.name for other in self._graph}
        body.outputs.clear()
        body.remove(nodes)
        for name in list(body.initializers):
            self._graph.register_initializer(body.initializers.pop(name))
        for inner in (inner for inner in nodes if inner.name and inner.name in names):
            inner.name = self.session.fresh(f"{body.name}/{inner.name}")
        self._graph.insert_after(node, nodes)
        return outputs

    def run(self) -> None:
        for value in list(self._graph.initializers.values()):
            if (first := self._first_equal(value)) is not value and not value.is_graph_output():
                value.replace_all_uses_with(first)
        for node in self._graph:
            # An output needs a node of its own where it is an input, a constant or another output.
            is_final = node.op_type == "Identity" and node.outputs[0].is_graph_output()
            if node.domain or is_final or self._stays(node):
                for inner in subgraphs(node):
                    Editor(self.session, inner, self._rules).run()
        for output in list(self._graph.outputs):
            source = (last := self.producer(output, "Identity")) and last.inputs[0]
            if source and source.producer() and source.graph is self._graph and not source.is_graph_output():
                source.name, source.type, source.shape = output.name, output.type, output.shape
                output.replace_all_uses_with(source, replace_graph_outputs=True)

    def _stays(self, node: Node) -> bool:
        for _ in range(_MOST_REWRITES):
            tried = ((what, rule(self, node)) for what, rule in self._rules)
            what, result = next((found for found in tried if found[1] is not None), ("", None))
            if result is None:
                break
            self.session.changes[what] += 1
            if result is not node:
                self._replace(node, result if isinstance(result, list) else [result])
                return False
        return True

    def _replace(self, node: Node, results: Sequence[Any]) -> None:
        for old, new in ((old, new) for old, new in zip(node.outputs, results, strict=False) if old.name):
            if not isinstance(new, ir.Value):
                name = self.session.fresh(f"{old.name}_value") if old.is_graph_output() else old.name
                new = self._first_equal(self.session.constant(self._graph, new, name))
            if old.is_graph_output():
                kept = ir.Value(name=old.name, type=old.type, shape=old.shape)
                self._graph.append(ir.node("Identity", [new], outputs=[kept], name=""))
                self._graph.outputs[:] = [kept if value is old else value for value in self._graph.outputs]
            old.replace_all_uses_with(new)
        _remove(node)
