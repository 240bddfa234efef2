"""Works out small tensors on the host, so that shape arithmetic never launches a kernel."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tactica.ir import numerics, rewrite, scalars, sizes
from tactica.ir.interface import MAX_VALUES
from tactica.ir.ops import LoopNest
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

_MAX_DEPTH = 24
_MAX_LOADS = 4096
_MAX_TREE_NODES = 512
_MONOTONE = {"add", "sub", "mul", "exact_mul", "div", "min", "max", "floor", "ceil", "round", "sqrt", "neg", "cast"}


class NotOnHost(Exception):
    """The value depends on data that only the device has."""


def is_small(shape: Sequence[Size]) -> bool:
    return all(isinstance(extent, int) for extent in shape) and math.prod(map(sizes.hi, shape)) <= MAX_VALUES


class HostEvaluator:
    """Follows loops back, one element at a time, to constants and to tensors that are known on the host."""

    def __init__(
        self, known: Callable[[Tensor], Sequence[Scalar] | None], in_range: Callable[[Size, Size], Size]
    ) -> None:
        self._known, self._in_range = known, in_range
        self._loads: dict[Scalar, Scalar] = {}

    def elements(self, tensor: Tensor) -> list[Scalar]:
        points = itertools.product(*(range(sizes.hi(extent)) for extent in tensor.shape))
        found = [self._scalar(tensor[point], 0) for point in points]
        if any(element.depth > sizes.MAX_DEPTH + 8 for element in found):
            raise NotOnHost
        return found

    def _scalar(self, body: Scalar, depth: int) -> Scalar:
        while body.varying:
            outside_reductions = scalars.walk(body, into=lambda n: n.op != "reduce")
            node = next((n for n in outside_reductions if n.op in ("load", "reduce", "checked")), None)
            if node is None:
                raise NotOnHost
            body = rewrite.Rewriter(replace={node: self._resolve(node, depth)}).scalar(body)
        return body

    def _resolve(self, node: Scalar, depth: int) -> Scalar:
        if node.op == "checked":
            return scalars.of_size(self._in_range(*map(to_size, node.args)))
        if node.op == "reduce":
            extents = [sizes.extent_of(variable) for variable in node.detail.variables]
            if not is_small(extents):
                raise NotOnHost
            points = itertools.product(*(range(sizes.hi(extent)) for extent in extents))
            parts = (rewrite.substitute(node.args[0], node.detail.variables, point) for point in points)
            return scalars.fold(node.detail.kind, (self._scalar(part, depth) for part in parts))
        if node not in self._loads:
            if depth > _MAX_DEPTH or len(self._loads) > _MAX_LOADS:
                raise NotOnHost
            self._loads[node] = self._load(node, depth + 1)
        return self._loads[node]

    def _load(self, node: Scalar, depth: int) -> Scalar:
        tensor, indices, mask = node.detail
        position = sizes.flatten(indices, tensor.shape)
        if tensor.data is not None and isinstance(position, int):
            value = scalars.const(tensor.data.flat[min(max(position, 0), tensor.data.size - 1)], tensor.dtype)
        elif tensor.data is not None and is_small(tensor.shape):
            value = scalars.pick([scalars.const(x, tensor.dtype) for x in tensor.data.flat], position)
        elif (known := self._known(tensor)) is not None:
            value = scalars.pick(known, position)
        elif isinstance(producer := tensor.producer, LoopNest):
            value = self._scalar(producer.at(indices, mask), depth)
        else:
            raise NotOnHost
        return scalars.select(mask, value, 0)


def to_size(scalar: Scalar) -> Size:
    """An integer or bool that the host can compute, as a size."""
    known = scalars.as_size(scalar)
    if known is not None:
        return known
    tree = _tree(scalar, [_MAX_TREE_NODES])
    low, high = _bounds(tree)
    low, high = int(max(low, scalar.dtype.lowest)), int(min(high, scalar.dtype.highest))
    return sizes.make_atom("host", (tree, low, high), low, high, numerics.tree_sizes(tree))


def _tree(scalar: Scalar, budget: list[int]) -> tuple[Any, ...]:
    budget[0] -= 1
    if budget[0] < 0:
        raise NotOnHost
    if scalar.op in ("const", "size"):
        return scalar.op, scalar.dtype.name, scalar.detail
    return (scalar.op, scalar.dtype.name, *(_tree(arg, budget) for arg in scalar.args))


def _bounds(tree: tuple[Any, ...]) -> tuple[float, float]:
    """Rounding is monotone, so a monotone operation has its extremes at the corners, even in floats."""
    anything = -math.inf, math.inf
    if tree[0] == "size":
        return sizes.lo(tree[2]), sizes.hi(tree[2])
    if tree[0] == "const":
        value = numerics.evaluate_tree(tree, int).item()
        return value, value
    if tree[0] not in _MONOTONE or tree[1] == "bool":
        return anything
    parts = [_bounds(child) for child in tree[2:]]
    if not all(abs(x) < 2**62 for part in parts for x in part) or (
        tree[0] == "div" and parts[1][0] <= 0 <= parts[1][1]
    ):
        return anything
    corners = []
    for corner in itertools.product(*parts):
        leaves = [("const", "float64", float(x).hex()) for x in corner]
        exact = numerics.evaluate_tree((tree[0], "float64", *leaves), int).item()
        typed = (("cast", child[1], leaf) for child, leaf in zip(tree[2:], leaves, strict=True))
        corners.append(numerics.evaluate_tree((tree[0], tree[1], *typed), int).item())
        if not np.isclose(corners[-1], exact, rtol=1e-2, atol=1):  # It overflowed its type.
            return anything
    return min(corners), max(corners)
