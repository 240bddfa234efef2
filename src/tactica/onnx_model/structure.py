"""Checks how a model's nodes fit together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import onnx

from tactica.errors import ModelError, listed

from . import graphs
from .wire import MAX_NESTING

MAX_NODES_FROM_CALLS = 200_000
FunctionKey: TypeAlias = tuple[str, str, str]


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(graphs.domain_of(f.domain), f.name, f.overload): f for f in model.functions}


def call_key(node: onnx.NodeProto) -> FunctionKey:
    return graphs.domain_of(node.domain), node.op_type, node.overload


class _Survey:
    """Looks at each function once, however often it is called."""

    def __init__(self, model: onnx.ModelProto, is_known: Callable[[str, str, int], bool]) -> None:
        self._is_known = is_known
        self._functions = functions_of(model)
        self._opsets = graphs.opsets_of(model.opset_import)
        self._extents: dict[FunctionKey, tuple[int, int]] = {}
        self._calling: list[FunctionKey] = []
        self.unknown: dict[str, list[str]] = {}
        self.written = 0

    def extent(self, nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int], above: int) -> tuple[int, int]:
        """How many nodes there are once calls are replaced by their bodies, and how deep they lie."""
        count = deepest = 0
        for node, depth in graphs.walk_with_depth(nodes):
            count, self.written, key = count + 1, self.written + 1, call_key(node)
            if key in self._functions and above + depth <= MAX_NESTING:
                inner_count, inner_depth = self._of_function(key, above + depth + 1)
                count, depth = count + inner_count, depth + 1 + inner_depth
            elif key[0] == "" and "" not in opsets:
                raise ModelError(
                    f"node {graphs.label(node)!r} is a standard operator, whose meaning depends on the opset, but the "
                    "model imports no opset of the default domain. Add one to its `opset_import`."
                )
            elif not self._is_known(key[0], node.op_type, opsets.get(key[0], 1)):
                self.unknown.setdefault(_spelled(*key[:2], opsets), []).append(graphs.label(node))
            if above + depth > MAX_NESTING:
                raise ModelError(
                    f"subgraphs and function calls are nested more than {MAX_NESTING} deep at node "
                    f"{graphs.label(node)!r}. Flatten them, or inline the functions."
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
            opsets = self._opsets | graphs.opsets_of(function.opset_import)
            self._extents[key] = self.extent(function.node, opsets, above)
            self._calling.pop()
        return self._extents[key]


def _spelled(domain: str, op_type: str, opsets: Mapping[str, int]) -> str:
    name = f"{domain}::{op_type}" if domain else op_type
    if onnx.defs.has(op_type, domain) and graphs.schema(domain, op_type, opsets.get(domain, 1)) is None:
        imported = f"imports opset {opsets[domain]}" if domain in opsets else "imports no opset for it"
        return f"{name} (it needs a newer opset, and the model {imported})"
    return name


def check(model: onnx.ModelProto, is_known: Callable[[str, str, int], bool]) -> int:
    """Refuse unknown operators and calls without bound. Gives the number of nodes, those of calls included.

    `is_known` takes a domain, an operator and an opset.
    """
    survey = _Survey(model, is_known)
    count, _ = survey.extent(model.graph.node, graphs.opsets_of(model.opset_import), 0)
    if survey.unknown:
        raise ModelError(
            "the model uses operators that tactica does not know, in these nodes:\n"
            + "\n".join(f"  {op}: {listed(names)}" for op, names in survey.unknown.items())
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


def check_names(nodes: Iterable[onnx.NodeProto], given: Iterable[str]) -> None:
    """Refuse a tensor that is produced twice, or that has the name of an input or weight in `given`."""
    makers: dict[str, onnx.NodeProto | None] = dict.fromkeys(given)
    for node in nodes:
        for name in filter(None, node.output):
            if name in makers:
                first = makers[name]
                clash = "which is an input or weight" if first is None else f"as node {graphs.label(first)!r} does"
                raise ModelError(
                    f"node {graphs.label(node)!r} produces {name!r}, {clash} already. "
                    "Give each tensor a name of its own."
                )
            makers[name] = node
