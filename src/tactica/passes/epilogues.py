"""Epilogue fusion: folds the loop that follows a GEMM, a convolution or attention into its kernel."""

from __future__ import annotations

from tactica.ir import rewrite, scalars
from tactica.ir.graph import Contraction, Graph, LoopNest, Op

from .anchors import loop_point
from .context import Context


def fuse_epilogues(graph: Graph, context: Context) -> None:
    """Where one loop alone reads a contraction's result, each element once, compute that loop before storing."""
    taken: dict[Op, Contraction] = {}
    for op in reversed(graph.ops):
        if not isinstance(op, Contraction) or op.output.is_plain or op.output.is_stored:
            continue
        loop, *others = op.output.users
        if others or not isinstance(loop, LoopNest) or loop.body.reduces:
            continue
        if any(node.dtype.is_complex for node in scalars.walk(loop.body)):  # The kernel templates have no such type.
            continue
        load, *more = (load for load in scalars.loads(loop.body) if load.detail.source is op.output)
        point = None if more or op.output.phase != loop.output.phase else loop_point(loop, load, op.variables)
        if point is not None:
            body = rewrite.Rewriter(replace={load: op.epilogue}).scalar(loop.body)
            op.epilogue = rewrite.substitute(body, loop.variables, point)
            op.outputs, op.store_at, op.nodes = loop.outputs, point, (*op.nodes, *loop.nodes)
            taken[loop] = op
    moved: set[Op] = set(taken.values())
    graph.ops = [taken.get(op, op) for op in graph.ops if op not in moved]
