"""Turns gathers and scatters whose indices follow a formula into views and selects.

Exporters spell a slice assignment as a scatter, and an unfold or a strided slice as a gather, with a table of indices.
"""

from __future__ import annotations

import numpy as np

from tactica.ir import index_maps, loops, rewrite, scalars, sizes
from tactica.ir.dtypes import BOOL, I64
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op, Scatter
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Tensor
from tactica.ir.weights import unnoticed

from .context import Context

_MAX_LOOKUPS = 12
_MAX_NODES = 200
_MAX_LENGTH = 32
_LEAST_SHARE = 1 / 16
"""A smaller update stays a scatter, which leaves the rest of the tensor alone."""


def _steps(table: np.ndarray) -> list[int] | None:
    """Its first element and its step along each axis, if those give every element."""
    first = int(table.flat[0])
    steps = [int(np.take(table, min(1, n - 1), axis).flat[0]) - first for axis, n in enumerate(table.shape)]
    if max(map(abs, (first, *steps))) >= 2**31:
        return None
    grid = np.indices(table.shape, sparse=True)
    return [first, *steps] if (table == first + sum(map(np.multiply, grid, steps))).all() else None


def _behind(load: Scalar) -> Scalar | None:
    """What an integer load gives, one step nearer to a formula."""
    source, indices, mask = load.detail
    if load.children or source.dtype.is_float:
        return None
    if isinstance(source.producer, LoopNest) and not (source.producer.body.reduces or source.producer.body.checks):
        return source.producer.at(indices, mask)
    if source.data is None or not source.dtype.is_integer or not source.data.size:
        return None
    # In a table of index tuples, each member has a formula of its own.
    picked = tuple(
        index if isinstance(index, int) and 0 <= index < n else slice(None)
        for index, n in zip(indices, source.data.shape, strict=True)
    )
    if (steps := _steps(np.asarray(unnoticed(source.data)[picked]))) is None:
        return None
    moving = [index for index, part in zip(indices, picked, strict=True) if isinstance(part, slice)]
    return scalars.of_size((steps[0] + sizes.dot(moving, steps[1:])) * mask, I64).to(source.dtype)


def _formula(check: Scalar) -> Scalar | None:
    """An index as a function of the loop's variables, if it is one and is proved to be in range."""
    value, read = check.args[0], list[Tensor]()
    for _ in range(_MAX_LOOKUPS):
        found = {load: _behind(load) for load in scalars.loads(value)}
        behind = {load: body for load, body in found.items() if body is not None}
        if not found or len(behind) < len(found) or len(scalars.walk(value)) > _MAX_NODES:
            break
        value = rewrite.Rewriter(replace=behind).scalar(value)
        read += [load.detail.source for load in behind]
    extent = scalars.as_size(check.args[1])
    index = None if extent is None else scalars.as_size(scalars.checked(value, extent, check.detail))
    if index is None or sizes.length(index, _MAX_LENGTH) >= _MAX_LENGTH:
        return None
    for tensor in read:
        np.asarray(tensor.data)  # This read is noticed, so a refit cannot change the table.
    return scalars.of_size(index)


def _simplified(op: Scatter, context: Context) -> LoopNest | None:
    """Where no two points have one target, they need no order. If they are many, each element may look for its own."""
    targets = [target for value in op.targets if (target := scalars.as_size(value)) is not None]
    points, at = op.variables, loops.variables(op.output.shape)
    if len(targets) < len(op.targets) or any(atom.kind == "data" for target in targets for atom in sizes.atoms(target)):
        return None
    if (inverse := index_maps.invert(points, targets, at)) is None:
        return None
    if op.combine is None:
        op.parallel, op.serial = points, ()
    is_state = op.output.place or op.base.place
    if is_state or context.hint(sizes.product(op.extents)) < _LEAST_SHARE * context.hint(op.output.numel):
        return None
    point, hit = inverse
    hit *= sizes.product(sizes.ge(extent, 1) for extent in op.extents)
    there = rewrite.Rewriter(rewrite.binding(points, point), mask=hit)
    old, new = op.base[at], there.scalar(op.value)
    new = scalars.apply(op.combine, old, new).to(old.dtype) if op.combine else new
    body = scalars.select(scalars.of_size(hit, BOOL) & there.scalar(op.mask), new, old)
    return LoopNest(outputs=op.outputs, nodes=op.nodes, variables=at, body=body)


def resolve_affine_indices(graph: Graph, context: Context) -> None:
    """Replace each looked-up index that has a formula by the formula, and each scatter that then can by a loop."""
    replacements: dict[Op, list[Op]] = {}
    for op in graph.ops:
        checks = [node for body in op.bodies() if body.checks for node in scalars.walk(body) if node.op == "checked"]
        formulas = {check: formula for check in checks if (formula := _formula(check)) is not None}
        if formulas:
            op.map_bodies(rewrite.Rewriter(replace=formulas).scalar)
            if isinstance(op, Scatter) and (loop := _simplified(op, context)):
                replacements[op] = [loop]
    graph.replace(replacements)
