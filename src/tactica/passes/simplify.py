"""The clean-up between passes: dead code, views and common subexpressions."""

from __future__ import annotations

from typing import Any

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, LoopNest, Require
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Tensor

_MAX_VIEW_LENGTH = 250


def remove_dead(graph: Graph) -> None:
    """Drop the operations whose results nothing uses."""
    needed, kept = set(graph.outputs), []
    for op in reversed(graph.ops):
        if isinstance(op, (Require, Control)) or not needed.isdisjoint(op.outputs):
            kept.append(op)
            needed.update(op.inputs())
    graph.ops = kept[::-1]


def _is_free(loop: LoopNest) -> bool:
    if loop.body.depth > sizes.MAX_DEPTH + 8:
        return False
    # Reshapes of transposes of reshapes need not simplify, and their indices would double with each step.
    return not loop.body.varying or (loop.is_view and _length(loop.body, {}) < _MAX_VIEW_LENGTH)


def _length(item: Any, known: dict[Any, int]) -> int:
    if isinstance(item, Scalar):
        return sum(_length(index, known) for index in item.detail.indices)
    if not sizes.varying(item):
        return 1
    if item not in known:
        compound = [atom for atom in sizes.atoms(item) if atom.varying and atom.kind != "index"]
        known[item] = len(item.terms) + sum(_length(arg, known) for atom in compound for arg in atom.args)
    return known[item]


def compose_views(graph: Graph) -> None:
    """Make whatever reads a view read the tensor behind it, and merge loops that compute the same."""
    free: set[LoopNest] = set()
    common = _CommonSubexpressions()
    for op in graph.ops:
        op.map_bodies(lambda body: loops.expand(body, free.__contains__))
        if not isinstance(op, LoopNest):
            continue
        if not (is_free := _is_free(op)) and (first := common.first(op)) is not op.output:
            op.body, op.softmax, op.concat = first[op.variables], None, None
            is_free = _is_free(op)
        if is_free:
            free.add(op)


class _CommonSubexpressions:
    """Takes fingerprints, which are costly, only of loops that are alike at a glance."""

    def __init__(self) -> None:
        self._unprinted: dict[Any, list[LoopNest]] = {}
        self._first: dict[Any, Tensor] = {}

    def first(self, loop: LoopNest) -> Tensor:
        glance = loop.output.shape, loop.body.op, tuple(loop.inputs())
        if glance not in self._unprinted:
            self._unprinted[glance] = [loop]
            return loop.output
        while self._unprinted[glance]:
            earlier = self._unprinted[glance].pop()
            self._first.setdefault(fingerprint(earlier), earlier.output)
        return self._first.setdefault(fingerprint(loop), loop.output)


def fingerprint(loop: LoopNest) -> tuple[Any, ...]:
    """Equal for loops that compute the same tensor, whichever nodes they blame for an index out of range."""
    shape = loop.output.shape
    body = loop.at([sizes.index(f"x{axis}", extent) for axis, extent in enumerate(shape)])
    if body.checks:
        checks = (node for node in scalars.walk(body) if node.op == "checked")
        body = rewrite.Rewriter(replace={x: scalars.node(x.op, x.dtype, x.args, 0) for x in checks}).scalar(body)
    return shape, loop.output.dtype, body


def copy_of(tensor: Tensor) -> LoopNest:
    """A new loop with the same elements, which reads through the tensor if that is a view."""
    nodes = tensor.producer.nodes if tensor.producer else ()
    copy = loops.loop(tensor.shape, lambda *i: loops.expand(tensor[i], _is_free), nodes)
    copy.output.name, copy.output.dtype = tensor.name, tensor.dtype
    return copy


def behind(tensor: Tensor) -> tuple[tuple[sizes.Size, ...], Scalar]:
    """Variables over a tensor's shape, and the load that gives its element there from stored memory."""
    producer = tensor.producer
    if isinstance(producer, LoopNest) and producer.is_view:
        return producer.variables, producer.body
    variables = loops.variables(tensor.shape)
    return variables, scalars.load(tensor, variables)
