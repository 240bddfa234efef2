"""Walks a graph's nodes in order, and lets rules replace each."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tactica.onnx_model import graphs
from tactica.onnx_model.graphs import Array

from .facts import Facts

Result: TypeAlias = str | Array | onnx.NodeProto | list[Any] | None
"""What stands for a node: another tensor, a constant or another node; a list of tensors and constants, one for each
output; or None to leave it."""
Rule: TypeAlias = Callable[["Editor", onnx.NodeProto], Result]

_MOST_MERGED = 16
"""Larger constants are weights, which keep their own names even where their values are equal."""
_MOST_REWRITES = 8


def rename(nodes: Sequence[onnx.NodeProto], names: Mapping[str, str]) -> None:
    """Every use and definition, at any depth. Names must be unique in the whole model."""
    for node in graphs.walk(nodes):
        for group in (node.input, node.output):
            if not names.keys().isdisjoint(group):
                group[:] = [names.get(name, name) for name in group]
        for graph in graphs.subgraphs(node):
            sparse = (tensor.values for tensor in graph.sparse_initializer)
            for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *sparse):
                value.name = names.get(value.name, value.name)


@dataclass
class Session:
    """What the editors of one model share."""

    opset: int
    rules: Sequence[tuple[str, Rule]]
    """Each with what it does, for the report."""
    largest_fold: int
    taken: set[str]
    facts: Facts = field(default_factory=Facts)
    changes: Counter[str] = field(default_factory=Counter)

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self.taken:
            name = f"{stem}_{len(self.taken)}" if name == stem else name + "_"
        self.taken.add(name)
        return name

    def make_unique(self, graph: onnx.GraphProto) -> None:
        """Subgraphs may reuse a name. Afterwards none does."""
        for node in graph.node:
            for inner in graphs.subgraphs(node):
                self.make_unique(inner)
                own = sorted(graphs.defined(inner))
                holder = helper.make_node("If", [], [], body=inner)
                rename([holder], {name: new for name in own if (new := self.fresh(name)) != name})
                inner.CopyFrom(holder.attribute[0].g)


class Editor:
    def __init__(self, session: Session, graph: onnx.GraphProto, outer: Editor | None = None) -> None:
        self.session, self.facts, self.opset, self._graph = session, session.facts, session.opset, graph
        fed = {value.name for value in graph.input} if outer else set()
        own = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in fed}
        self._constants: ChainMap[str, onnx.TensorProto] = outer._constants.new_child(own) if outer else ChainMap(own)
        self._by_value: dict[tuple[Any, ...], str] = {}
        self._aliases: dict[str, str] = {}
        self._outputs = [value.name for value in graph.output]
        self._pending = graphs.in_order(graph.node, self._outputs)[::-1]
        self._uses = Counter([*self._outputs, *(name for node in self._pending for name in graphs.reads(node))])
        self._producers: dict[str, onnx.NodeProto] = {}
        self._done: list[onnx.NodeProto] = []
        self.seen: dict[Any, Any] = {}
        """For rules to remember earlier nodes by."""
        if dead := len(graph.node) - len(self._pending):
            session.changes["dead nodes removed"] += dead

    def is_constant(self, name: str) -> bool:
        return name in self._constants

    def tensor(self, name: str) -> onnx.TensorProto:
        return self._constants[name]

    def value(self, name: str) -> Array | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None

    def argument(self, node: onnx.NodeProto, position: int, name: str, default: Any = None) -> Any:
        """A list that old opsets give as an attribute and new ones as an input. None if it is not constant."""
        if position < len(node.input) and node.input[position]:
            value = self.value(node.input[position])
            return None if value is None else value.reshape(-1).tolist()
        return graphs.attributes(node).get(name, default)

    def constant(self, array: Array, stem: str) -> str:
        return self._keep(numpy_helper.from_array(np.asarray(array), self.session.fresh(stem)))

    def _twin(self, tensor: onnx.TensorProto) -> str:
        """The first small constant with the same value."""
        if np.prod(tensor.dims) > _MOST_MERGED or tensor.data_type == onnx.TensorProto.STRING:
            return tensor.name
        key = tensor.data_type, tuple(tensor.dims), numpy_helper.to_array(tensor).tobytes()
        return self._by_value.setdefault(key, tensor.name)

    def _keep(self, tensor: onnx.TensorProto) -> str:
        if (name := self._twin(tensor)) == tensor.name:
            self._graph.initializer.add().CopyFrom(tensor)
            self._constants[name] = self._graph.initializer[-1]
        return name

    def producer(self, name: str, *op_types: str, only_use: bool = False) -> onnx.NodeProto | None:
        node = self._producers.get(name)
        suits = node is not None and node.op_type in op_types and graphs.is_standard(node)
        return node if suits and (self._uses[name] == 1 or not only_use) else None

    def like(self, node: onnx.NodeProto, op_type: str, inputs: Sequence[str], **attributes: Any) -> onnx.NodeProto:
        """A node to take another's place."""
        return helper.make_node(op_type, inputs, node.output, node.name, **attributes)

    def inline(self, body: onnx.GraphProto) -> list[str]:
        """Queue a subgraph's nodes as this graph's. Gives its outputs."""
        for tensor in body.initializer:
            self._graph.initializer.add().CopyFrom(tensor)
            self._constants[tensor.name] = self._graph.initializer[-1]
        self._graph.sparse_initializer.extend(body.sparse_initializer)
        nodes, names = graphs.in_order(body.node), {node.name for node in self._graph.node}
        for node in nodes:
            node.name = (
                self.session.fresh(f"{body.name}/{node.name}") if node.name and node.name in names else node.name
            )
        self._uses.update([*(value.name for value in body.output), *(n for node in nodes for n in graphs.reads(node))])
        for node in nodes:
            self._visit(node)
        return [self._aliases.get(value.name, value.name) for value in body.output]

    def run(self) -> None:
        twins = ((name, self._twin(tensor)) for name, tensor in self._constants.maps[0].items())
        self._aliases.update((name, twin) for name, twin in twins if name != twin and name not in self._outputs)
        while self._pending:
            self._visit(self._pending.pop())
        self._finish()

    def _visit(self, node: onnx.NodeProto) -> None:
        rename([node], self._aliases)
        for _ in range(_MOST_REWRITES if graphs.is_standard(node) and not self._is_final(node) else 0):
            tried = ((what, rule(self, node)) for what, rule in self.session.rules)
            what, result = next((found for found in tried if found[1] is not None), ("", None))
            if result is None:
                break
            self.session.changes[what] += 1
            if not isinstance(result, onnx.NodeProto):
                self._replace(node, result if isinstance(result, list) else [result])
                return
            self._uses.update(set(result.input) - set(node.input))
            node = result
        for inner in graphs.subgraphs(node):
            Editor(self.session, inner, self).run()
        self._add(node)

    def _is_final(self, node: onnx.NodeProto) -> bool:
        """An output needs a node of its own where it is an input, a constant or another output."""
        return node.op_type == "Identity" and node.output[0] in self._outputs

    def _add(self, node: onnx.NodeProto) -> None:
        self._done.append(node)
        self._producers.update(dict.fromkeys(node.output, node))

    def _replace(self, node: onnx.NodeProto, results: Sequence[str | Array]) -> None:
        for name, result in zip(node.output, results, strict=False):
            if not name:
                continue
            if not isinstance(result, str):
                own = self.session.fresh(f"{name}_value") if name in self._outputs else name
                result = self._keep(numpy_helper.from_array(np.asarray(result), own))
            if name in self._outputs:
                self._add(helper.make_node("Identity", [result], [name]))
            elif result != name:
                self._aliases[name] = result
                self._uses[result] += self._uses[name]

    def _finish(self) -> None:
        graph, nodes = self._graph, graphs.in_order(self._done, self._outputs)
        made = {name for node in nodes for name in node.output}
        renamed: dict[str, str] = {}
        for node in filter(self._is_final, nodes):
            if node.input[0] in made and node.input[0] not in (*self._outputs, *renamed):
                renamed[node.input[0]] = node.output[0]
        nodes = [node for node in nodes if not (self._is_final(node) and node.output[0] in renamed.values())]
        rename(nodes, renamed)
        if len(self._done) > len(nodes):
            self.session.changes["dead nodes removed"] += len(self._done) - len(nodes)
        copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
        del graph.node[:]
        graph.node.extend(copies)
        used = {*self._outputs, *(value.name for value in graph.input), *(n for c in copies for n in graphs.reads(c))}
        for listed in (graph.initializer, graph.value_info):
            for at in reversed(range(len(listed))):
                if listed[at].name not in used:
                    del listed[at]
        for at in reversed(range(len(graph.sparse_initializer))):
            if graph.sparse_initializer[at].values.name not in used:
                del graph.sparse_initializer[at]
