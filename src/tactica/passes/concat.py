"""Has the pieces of a concatenation written straight into it."""

from __future__ import annotations

import itertools

from tactica.ir import loops, scalars, sizes
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, Join, LoopNest, Op
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Place, Tensor

from .anchors import find_anchors
from .context import Context
from .simplify import behind

_ALIGNMENT = 8
_LARGE = 1 << 16
_FEW_PIECES = 2
"""A loop reads a concatenation of no more than this about as fast piece by piece."""
_COSTLY_LOADS, _LAUNCH_POINTS = 4, 1 << 20
"""A bilinear resize has so many loads, and so many points of one take about as long as a launch."""


def _copy_of_piece(concat: LoopNest, axis: int, start: Size, length: Size) -> LoopNest:
    shape = (*concat.output.shape[:axis], length, *concat.output.shape[axis + 1 :])
    return loops.loop(shape, lambda *i: concat.at((*i[:axis], i[axis] + start, *i[axis + 1 :])), concat.nodes)


def _starts(pieces: tuple[Tensor, ...], axis: int) -> list[Size]:
    return list(itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0))


class _Placer:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._hint, self._anchors = context.hint, find_anchors(graph)
        self._operands = {behind(x)[1].detail.source for op in graph.contractions() for x in op.operands()}
        controls = itertools.accumulate(isinstance(op, Control) for op in graph.ops)
        self._segment = dict(zip(graph.ops, controls, strict=True))
        self.concats = {
            op: op.concat for op in graph.ops if isinstance(op, LoopNest) and op.concat and op.output.phase is Phase.RUN
        }
        self._starting_with: dict[Tensor, list[LoopNest]] = {}
        for op, (pieces, _) in self.concats.items():
            self._starting_with.setdefault(pieces[0], []).append(op)

    def _is_movable(self, source: Tensor, concat: LoopNest) -> bool:
        maker, whole = source.producer, concat.output.whole
        if maker in self.concats and self.concats[maker][1] != self.concats[concat][1] and self.is_wanted(maker):
            return False  # A place is on one axis, and its own pieces need theirs.
        return (
            isinstance(maker, (LoopNest, Contraction))
            and self._segment[maker] == self._segment[concat]
            and not (source.is_plain or source.place)
            and source.phase is Phase.RUN
            and source.stored_as is whole.stored_as
            and (source not in self._operands or source.axis_order == whole.axis_order)
        )

    def _is_costly(self, piece: Tensor, whole: Tensor) -> bool:
        """One loop computes every piece at every point, so a costly piece is better off with a launch of its own."""
        maker = piece.producer
        loads = len(scalars.loads(maker.body)) if isinstance(maker, LoopNest) and not maker.concat else 0
        return loads >= _COSTLY_LOADS and self._hint(whole.numel - piece.numel) >= _LAUNCH_POINTS

    def is_wanted(self, op: LoopNest) -> bool:
        """Whether the result must be stored anyway, or would be slow to read, and the pieces have kernels."""
        whole, (pieces, axis) = op.output, self.concats[op]
        anchored = sum(piece in self._anchors for piece in pieces)
        if whole not in self._operands and not whole.is_plain and anchored <= max(_FEW_PIECES, len(pieces) // 2):
            return False
        if whole.axis_order[-1] == axis:
            gains = anchored > 0 or any(self._is_costly(piece, whole) for piece in pieces)
            return gains and all(sizes.divisible(start, _ALIGNMENT) for start in _starts(pieces, axis))
        return self._hint(whole.numel) >= _LARGE or anchored == len(pieces)

    def _earlier_run(self, op: LoopNest, pieces: tuple[Tensor, ...], ahead: set[Op]) -> LoopNest | None:
        """The longest earlier concatenation of just the first few of these pieces, as in a dense block."""
        axis = self.concats[op][1]
        runs = (
            other
            for other in self._starting_with.get(pieces[0], ())
            if other in ahead and self.concats[other] == (pieces[: len(self.concats[other][0])], axis)
            if self._is_movable(other.output, op)
        )
        return max(runs, key=lambda other: len(self.concats[other][0]), default=None)

    def place(self, op: LoopNest, ahead: set[Op]) -> list[Op]:
        pieces, axis = self.concats[op]
        whole, starts = op.output.whole, _starts(pieces, axis)
        origin = op.output.place.start if op.output.place else 0
        copies, placed, at = list[Op](), list[Tensor](), 0
        while at < len(pieces):
            piece, start = pieces[at], starts[at]
            if run := self._earlier_run(op, pieces[at:], ahead):
                piece, at = run.output, at + len(self.concats[run][0]) - 1
            elif piece not in op.inputs() or not self._is_movable(piece, op):
                copies.append(_copy_of_piece(op, axis, start, piece.shape[axis]))
                piece = copies[-1].output
            piece.place, piece.is_stored = Place(whole, axis, origin + start), True
            placed.append(piece)
            at += 1
        return [*copies, Join(outputs=[op.output], nodes=op.nodes, pieces=placed)]


def place_concats(graph: Graph, context: Context) -> None:
    """A concatenation that lies inside a later one shares that one's memory, so the later ones are placed first."""
    placer, replacements = _Placer(graph, context), dict[Op, list[Op]]()
    ahead: set[Op] = set(placer.concats)
    for op, (_, axis) in reversed(placer.concats.items()):
        ahead.remove(op)
        if op.output.place.axis == axis if op.output.place else placer.is_wanted(op):
            replacements[op] = placer.place(op, ahead)
    graph.replace(replacements)
