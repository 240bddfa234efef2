"""Ends an epilogue ahead of a loop that would have it store single elements far apart.

A detector's head is one: it turns 255 channels into three planes of rows of 85. A GEMM takes several times longer to
store those than a kernel of their own does.
"""

from __future__ import annotations

from typing import NamedTuple

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import Contraction, Conv
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest
from tactica.ir.sizes import Shape
from tactica.ir.tensors import Tensor

from .anchors import cropped_point, find_anchors
from .context import Context
from .layout import steps_by_one

_LEAST_COLUMNS, _LEAST_ELEMENTS = 32, 1 << 18
"""Shorter rows lie close together, and a smaller result takes less time than a launch."""
_CHUNK = 8


class _Link(NamedTuple):
    """A tensor that an epilogue could store."""

    point: Shape
    last_good: Tensor
    """Itself, or else the nearest before it that is stored well."""


def _column_axis(op: Contraction) -> int:
    return 1 if isinstance(op, Conv) else len(op.shape) - 1


def _is_stored_well(op: Contraction, tensor: Tensor, point: Shape) -> bool:
    column, address = op.variables[_column_axis(op)], tensor.address(point)
    if any(steps_by_one(address, row) for row in op.variables if row != column and not isinstance(row, int)):
        return True
    if isinstance(op, Conv) and point == op.variables and not (tensor.is_plain or tensor.place):
        return True  # `channel_pitch` aligns it.
    pair = sizes.index("pair", sizes.extent_of(column) // 2)
    even, odd = (rewrite.Rewriter(rewrite.binding([column], [2 * pair + lane])).size(address) for lane in (0, 1))
    return odd - even == 1 and sizes.divisible(even, 2)


def _matters(op: Contraction, context: Context) -> bool:
    columns = op.shape[_column_axis(op)]
    is_large = context.hint(columns) >= _LEAST_COLUMNS and context.hint(op.output.numel) >= _LEAST_ELEMENTS
    return context.tensor_cores and is_large and sizes.divisible(columns, _CHUNK)


def avoid_scattered_stores(graph: Graph, context: Context) -> None:
    links = {op.output: _Link(op.variables, op.output) for op in graph.contractions() if _matters(op, context)}
    anchors = find_anchors(graph) if links else {}
    for loop in graph.ops:
        if not isinstance(loop, LoopNest) or not (anchor := anchors.get(loop.output)):
            continue
        load = next(load for load in scalars.loads(loop.body) if anchors.get(load.detail.source) is anchor)
        before = None if load.detail.source.is_stored else links.get(load.detail.source)
        if not before:
            continue
        # Solved for plain variables, a step that moves nothing leaves the point as simple as it was.
        at = loops.variables(load.detail.source.shape)
        if not (found := cropped_point(loop, load, at)):
            continue
        tensor, point = loop.output, rewrite.Rewriter(rewrite.binding(at, before.point)).sizes(found[0])
        links[tensor] = _Link(point, tensor if _is_stored_well(anchor, tensor, point) else before.last_good)
        goes_on = all(isinstance(user, LoopNest) and anchors.get(user.output) is anchor for user in tensor.users)
        if links[tensor].last_good is not tensor and (tensor.is_stored or tensor.is_plain or not goes_on):
            links[tensor].last_good.is_stored = True
