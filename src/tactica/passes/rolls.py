"""Turns a roll, which exporters spell as a concatenation of two slices, into a view."""

from __future__ import annotations

from tactica.ir import loops, scalars, sizes
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest
from tactica.ir.scalars import Scalar


def _unguarded(value: Scalar) -> Scalar:
    """A masked load is zero where its mask fails, so a select on that mask adds nothing."""
    is_guard = value.op == "select" and value.args[1].op == "load" and value.args[2].number == 0
    return value.args[1] if is_guard and scalars.as_size(value.args[0]) == value.args[1].detail.mask else value


def _as_view(op: LoopNest) -> Scalar | None:
    if not op.concat or len(op.concat[0]) != 2 or op.body.op != "select":
        return None
    (head, _), axis = op.concat
    first, second = (_unguarded(loops.expand(piece, lambda loop: loop.is_view)) for piece in op.body.args[1:])
    if first.op != "load" or second.op != "load" or first.detail.source is not second.detail.source or first.children:
        return None
    at, boundary, source = op.variables[axis], head.shape[axis], first.detail.source
    if (first.detail.mask, second.detail.mask) != (sizes.lt(at, boundary), sizes.ge(at, boundary)):
        return None
    indices = []
    for one, other, extent in zip(first.detail.indices, second.detail.indices, source.shape, strict=True):
        if one != other and one - other != extent:
            return None
        indices.append(one if one == other else one % extent)
    return scalars.load(source, indices)


def recognize_rolls(graph: Graph) -> None:
    """A shifted window's roll then costs no kernel: it joins the norm before it, or the GEMM's epilogue."""
    for op in graph.ops:
        if isinstance(op, LoopNest) and (view := _as_view(op)) is not None:
            op.body, op.concat = view, None
