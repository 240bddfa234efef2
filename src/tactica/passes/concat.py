"""Has the pieces of a concatenation written straight into it."""

from __future__ import annotations

import itertools

from tactica.ir import graph as ir
from tactica.ir import sizes
from tactica.ir.graph import Contraction, Control, Graph, Join, LoopNest, Op, Phase, Place, Tensor
from tactica.ir.sizes import Size

from .anchors import find_anchors
from .context import Context
from .simplify import behind

_ALIGNMENT = 8
_LARGE = 1 << 16


def _piece(concat: LoopNest, axis: int, start: Size, length: Size) -> LoopNest:
    shape = (*concat.output.shape[:axis], length, *concat.output.shape[axis + 1 :])
    return ir.loop(shape, lambda *i: concat.at((*i[:axis], i[axis] + start, *i[axis + 1 :])), concat.nodes)


def place_concats(graph: Graph, context: Context) -> None:
    """Place the pieces in the result's memory, where that must be stored anyway and they have kernels of their own."""
    anchors = find_anchors(graph)
    operands = {behind(x)[1].detail.source for op in graph.contractions() for x in op.operands()}
    segment = dict(zip(graph.ops, itertools.accumulate(isinstance(op, Control) for op in graph.ops), strict=True))
    wholes: set[Tensor] = set()

    def is_movable(source: Tensor, concat: LoopNest) -> bool:
        maker, whole = source.producer, concat.output
        return (
            isinstance(maker, (LoopNest, Contraction))
            and segment[maker] == segment[concat]
            and not (source.is_plain or source.place or source in wholes)
            and source.phase is Phase.RUN
            and source.stored_as is whole.stored_as
            and (source not in operands or source.axis_order == whole.axis_order)
        )

    ops: list[Op] = []
    for op in graph.ops:
        ops.append(op)
        if (
            not isinstance(op, LoopNest)
            or not op.concat
            or not (op.output in operands or op.output.is_plain)
            or op.output.phase is not Phase.RUN
        ):
            continue
        whole, (originals, axis) = op.output, op.concat
        starts = list(itertools.accumulate((original.shape[axis] for original in originals), initial=0))
        if whole.axis_order[-1] == axis:
            worthwhile = any(t in anchors for t in originals) and all(sizes.divisible(s, _ALIGNMENT) for s in starts)
        else:
            worthwhile = context.hint(whole.numel) >= _LARGE or all(t in anchors for t in originals)
        if not worthwhile or whole.place:
            continue
        ops.pop()
        placed = []
        for piece, start in zip(originals, starts, strict=False):
            if piece not in op.inputs() or not is_movable(piece, op):
                ops.append(_piece(op, axis, start, piece.shape[axis]))
                piece = ops[-1].output
            piece.place, piece.is_stored = Place(whole, axis, start), True
            placed.append(piece)
        wholes.add(whole)
        ops.append(Join(outputs=[whole], nodes=op.nodes, pieces=placed))
    graph.ops = ops
