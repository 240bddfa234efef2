"""Has the pieces of a concatenation written straight into it."""

from __future__ import annotations

import itertools

from tactica.ir import graph as ir
from tactica.ir import sizes
from tactica.ir.graph import Contraction, Control, Graph, Join, LoopNest, Op, Tensor
from tactica.ir.sizes import Size

from .anchors import find_anchors
from .simplify import behind, heavy_ops
from .state import Phase, Place, State

_ALIGNMENT = 8
_LARGE = 1 << 16


def _piece(concat: LoopNest, axis: int, start: Size, length: Size) -> LoopNest:
    shape = (*concat.output.shape[:axis], length, *concat.output.shape[axis + 1 :])
    return ir.loop(shape, lambda *i: concat.at((*i[:axis], i[axis] + start, *i[axis + 1 :])), concat.nodes)


def place_concats(graph: Graph, state: State) -> None:
    """Do so where the result must be stored anyway and the pieces have kernels of their own."""
    anchors, producers = find_anchors(graph), graph.producers()
    stored = {behind(x, producers)[1].detail.source for op in heavy_ops(graph) for x in op.operands()} | state.plain
    segment = dict(zip(graph.ops, itertools.accumulate(isinstance(op, Control) for op in graph.ops), strict=True))
    wholes: set[Tensor] = set()

    def is_movable(source: Tensor, concat: LoopNest) -> bool:
        maker, whole = producers.get(source), concat.output
        return (
            isinstance(maker, (LoopNest, Contraction))
            and segment[maker] == segment[concat]
            and not (source in state.plain or source in state.places or source in wholes)
            and state.phase(source) is Phase.RUN
            and state.stored_as(source) is state.stored_as(whole)
            and (source not in stored or state.axis_order(source) == state.axis_order(whole))
        )

    ops: list[Op] = []
    for op in graph.ops:
        ops.append(op)
        if (
            not isinstance(op, LoopNest)
            or not op.concat
            or op.output not in stored
            or state.phase(op.output) is not Phase.RUN
        ):
            continue
        whole, (originals, axis) = op.output, op.concat
        starts = list(itertools.accumulate((original.shape[axis] for original in originals), initial=0))
        if state.axis_order(whole)[-1] == axis:
            worthwhile = any(t in anchors for t in originals) and all(sizes.divisible(s, _ALIGNMENT) for s in starts)
        else:
            worthwhile = state.hint(whole.numel) >= _LARGE or all(t in anchors for t in originals)
        if not worthwhile or whole in state.places:
            continue
        ops.pop()
        placed = []
        for piece, start in zip(originals, starts, strict=False):
            if piece not in op.inputs() or not is_movable(piece, op):
                ops.append(_piece(op, axis, start, piece.shape[axis]))
                piece = ops[-1].output
            state.places[piece] = Place(whole, axis, start)
            state.stored.add(piece)
            placed.append(piece)
        wholes.add(whole)
        ops.append(Join(outputs=[whole], nodes=op.nodes, pieces=placed))
    graph.ops = ops
