"""Checks how a model's nodes fit together, and puts them in order."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import onnx

from tactica.errors import ModelError

from . import differentiated, protos, registry
from .wire import MAX_NESTING

MAX_NODES_FROM_CALLS = 200_000
FunctionKey: TypeAlias = tuple[str, str, str]


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(protos.domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def call_key(node: onnx.NodeProto) -> FunctionKey:
    return protos.domain_of(node.domain), node.op_type, node.overload


def is_known(domain: str, op_type: str, opset: int) -> bool:
    if registry.find(domain, op_type, opset) is not None:
        return True
    schema = protos.schema(domain, op_type, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _listed(names: Sequence[str], most: int = 5) -> str:
    return ", ".join(map(repr, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


class _Survey:
    """Looks at each function once, however often it is called."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = functions_of(model)
        self._opsets = protos.opsets_of(model.opset_import)
        self._extents: dict[FunctionKey, tuple[int, int]] = {}
        self._calling: list[FunctionKey] = []
        self.unknown: dict[str, list[str]] = {}
        self.written = 0

    def extent(self, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int], above: int) -> tuple[int, int]:
        """How many nodes there are once calls are replaced by their bodies, and how deep they lie."""
        count = deepest = 0
        for node, depth in protos.walk(nodes):
            count, self.written, key = count + 1, self.written + 1, call_key(node)
            if key in self._functions and above + depth <= MAX_NESTING:
                inner_count, inner_depth = self._of_function(key, above + depth + 1)
                count, depth = count + inner_count, depth + 1 + inner_depth
            elif key[0] == "" and "" not in opsets:
                raise ModelError(
                    f"node {protos.label(node)!r} is a standard operator, whose meaning depends on the opset, but the "
                    "model imports no opset of the default domain. Add one to its `opset_import`."
                )
            elif not is_known(key[0], node.op_type, opsets.get(key[0], 1)):
                self.unknown.setdefault(_spelled(*key[:2], opsets), []).append(protos.label(node))
            if above + depth > MAX_NESTING:
                raise ModelError(
                    f"subgraphs and function calls are nested more than {MAX_NESTING} deep at node "
                    f"{protos.label(node)!r}. Flatten them, or inline the functions."
                )
            deepest = max(deepest, depth)
        return count, deepest

    def _of_function(self, key: FunctionKey, above: int) -> tuple[int, int]:
        if key in self._calling:
            chain = " calls ".join(repr(name) for _, name, _ in (*self._calling[self._calling.index(key) :], key))
            raise ModelError(f"a function is recursive, which ONNX forbids: {chain}. Write it with a Loop.")
        if key not in self._extents:
            function = self._functions[key]
            self._calling.append(key)
            opsets = self._opsets | protos.opsets_of(function.opset_import)
            self._extents[key] = self.extent(function.node, opsets, above)
            self._calling.pop()
        return self._extents[key]


def _spelled(domain: str, op_type: str, opsets: Mapping[str, int]) -> str:
    name = f"{domain}::{op_type}" if domain else op_type
    if onnx.defs.has(op_type, domain) and protos.schema(domain, op_type, opsets.get(domain, 1)) is None:
        imported = f"imports opset {opsets[domain]}" if domain in opsets else "imports no opset for it"
        return f"{name} (it needs a newer opset, and the model {imported})"
    return name


def check(model: onnx.ModelProto) -> int:
    """Refuse unknown operators and calls without bound. Gives the number of nodes, those of calls included."""
    survey = _Survey(model)
    count, _ = survey.extent(model.graph.node, protos.opsets_of(model.opset_import), 0)
    if survey.unknown:
        raise ModelError(
            "the model uses operators that tactica does not know, in these nodes:\n"
            + "\n".join(f"  {op}: {_listed(names)}" for op, names in survey.unknown.items())
            + "\nExport the model again with standard operators in their place, or define them as plugins "
            "(docs/plugins.md) and load those with --plugin."
        )
    if count - survey.written > MAX_NODES_FROM_CALLS:
        raise ModelError(
            f"the model's function calls expand to {count:,} nodes, and the limit is {MAX_NODES_FROM_CALLS:,}. "
            "Write the repeated calls as a Loop."
        )
    if twice := [name for name, times in Counter(value.name for value in model.graph.input).items() if times > 1]:
        raise ModelError(f"the model has more than one input named {twice[0]!r}. Give each a name of its own.")
    for value in model.graph.input:
        if (kind := value.type.WhichOneof("value")) in (None, "sparse_tensor_type", "opaque_type"):
            raise ModelError(f"input {value.name!r} has {f'a {kind}' if kind else 'no type'}. Declare it as a tensor.")
    return count


def reads(node: onnx.NodeProto) -> set[str]:
    """The names that a node takes from the graph that holds it."""
    names = set(node.input)
    for graph in protos.subgraphs(node):
        inner = {name for child in graph.node for name in reads(child)} | {value.name for value in graph.output}
        own = [
            *(value.name for value in (*graph.input, *graph.initializer)),
            *(name for child in graph.node for name in child.output),
        ]
        names |= inner.difference(own)
    return names - {""}


def _makers(nodes: Sequence[onnx.NodeProto], given: Iterable[str]) -> dict[str, int]:
    makers: dict[str, int] = {}
    taken = set(given)
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in makers or name in taken:
                other = (
                    f"node {protos.label(nodes[makers[name]])!r} does" if name in makers else "is an input or weight"
                )
                raise ModelError(
                    f"node {protos.label(node)!r} produces {name!r}, {'as' if name in makers else 'which'} {other} "
                    "already. Give each tensor a name of its own."
                )
            makers[name] = position
    return makers


def needed_in_order(
    nodes: Sequence[onnx.NodeProto], given: Iterable[str], outputs: Sequence[str]
) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, sorted, and otherwise as the file has them."""
    nodes = differentiated.with_bodies(nodes, reads)
    makers = _makers(nodes, given)
    waits: dict[int, set[int]] = {}
    extra_outputs: dict[int, list[int]] = {}
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (position := pending.pop()) not in waits:
            waits[position] = {makers[name] for name in reads(nodes[position]) if name in makers}
            pending.extend(waits[position])
            for earlier in waits[position]:
                extra_outputs.setdefault(earlier, []).append(position)
    ready = sorted(position for position, earlier in waits.items() if not earlier)
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(nodes[position])
        for later in extra_outputs.get(position, ()):
            waits[later].remove(position)
            if not waits[later]:
                heapq.heappush(ready, later)
    if len(order) < len(waits):
        names = [protos.label(nodes[position]) for position in _cycle(waits)]
        raise ModelError(
            f"the graph has a cycle: each of the nodes {_listed(names, 8)} needs the result of the next, and the last "
            "that of the first. Export the model again, with a Loop for what repeats."
        )
    return order


def _cycle(waits: Mapping[int, set[int]]) -> list[int]:
    path: dict[int, int] = {}
    position = min(position for position, earlier in waits.items() if earlier)
    while position not in path:
        path[position] = len(path)
        position = min(waits[position])
    return list(path)[path[position] :]
