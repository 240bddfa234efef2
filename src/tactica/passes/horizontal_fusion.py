"""Horizontal fusion: merges GEMMs that share their input, such as the projections to Q, K and V."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.contractions import MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor

from .anchors import loop_point
from .context import Context
from .simplify import fingerprint

_ALIGNMENT = 8
_MAX_MEMBERS = 16


@dataclass
class _Member:
    """One of the GEMMs to merge."""

    op: MatMul
    bias: Scalar
    """A function of the GEMM's column variable."""
    reader: LoopNest | None
    """The loop that adds that bias, with its load of the GEMM's result."""
    load: Scalar | None

    def bias_at(self, column: Size) -> Scalar:
        return rewrite.substitute(self.bias, self.op.variables[1:], [column])


def _member(op: MatMul) -> _Member:
    loop, *others = op.output.users
    if not others and isinstance(loop, LoopNest) and loop.body.op == "add" and not loop.body.reduces:
        for load, bias in itertools.permutations(loop.body.args):
            fixed = all(part.detail.source.phase is Phase.WEIGHTS for part in scalars.loads(bias))
            if load.op == "load" and load.detail.source is op.output and fixed:
                point = loop_point(loop, load, op.variables)
                by_column = None if point is None else rewrite.substitute(bias, loop.variables, point)
                if by_column is not None and by_column.free <= sizes.free(op.variables[1]):
                    return _Member(op, by_column, loop, load)
    return _Member(op, scalars.const(0, op.output.dtype), None, None)


def _side_by_side(widths: list[int], column: Size, piece: Callable[[int, Size], Scalar]) -> Scalar:
    starts = list(itertools.accumulate(widths, initial=0))
    result = scalars.const(0, piece(0, column).dtype)
    for k in reversed(range(len(widths))):
        inside = sizes.inside(column - starts[k], widths[k])
        result = scalars.select(inside, rewrite.Rewriter(mask=inside).scalar(piece(k, column - starts[k])), result)
    return result


def _merge(group: list[_Member]) -> dict[Op, list[Op]]:
    """What takes the place of each member: a view, after the wide GEMM itself for the first."""
    first = group[0].op
    widths = [sizes.hi(member.op.shape[1]) for member in group]
    shape = (first.shape[0], sum(widths))
    nodes = tuple(name for s in group for op in (s.op, s.reader) if op for name in op.nodes)
    weights = loops.loop(
        (shape[1], first.b.shape[1]), lambda n, k: _side_by_side(widths, n, lambda s, at: group[s].op.b[at, k]), nodes
    )
    biases = loops.loop(shape[1:], lambda n: _side_by_side(widths, n, lambda s, at: group[s].bias_at(at)), nodes)
    gemm = MatMul(outputs=[Tensor(first.output.dtype, shape)], nodes=nodes, shape=shape, a=first.a, b=weights.output)
    merged = loops.loop(shape, lambda m, n: gemm.output[m, n] + biases.output[n], nodes)
    replacements: dict[Op, list[Op]] = {first: [weights, biases, gemm, merged]}
    for member, start in zip(group, itertools.accumulate(widths, initial=0), strict=False):
        view = loops.into(member.op.output, lambda m, n: merged.output[m, n + start])  # noqa: B023
        replacements.setdefault(member.op, []).append(view)
        if member.reader and member.load is not None:
            member.reader.body = member.load
    return replacements


def fuse_horizontally(graph: Graph, context: Context) -> None:
    """Turn the GEMMs of one matrix with several weights into one wide GEMM, of which each takes its columns."""
    groups: dict[Any, list[_Member]] = {}
    for op in graph.ops:
        if isinstance(op, MatMul) and len(op.shape) == 2 and isinstance(left := op.a.producer, LoopNest):
            weighted = op.b.phase is Phase.WEIGHTS and op.a.phase is Phase.RUN
            if weighted and isinstance(op.shape[1], int) and op.shape[1] % _ALIGNMENT == 0 and op.shape[1]:
                groups.setdefault(fingerprint(left), []).append(_member(op))
    merges = (_merge(members[:_MAX_MEMBERS]) for members in groups.values() if len(members) > 1)
    graph.replace({op: new for merge in merges for op, new in merge.items()})
