"""Epilogue fusion: folds the loop that follows a GEMM, a convolution or attention into its kernel."""

from __future__ import annotations

from tactica.ir import rewrite, scalars
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op

from .anchors import cropped_point, depths
from .context import Context


def fuse_epilogues(graph: Graph, context: Context) -> None:
    """Where one loop alone reads a contraction's result, no element twice, compute that loop before storing."""
    replacements: dict[Op, list[Op]] = {}
    for op in reversed(depths(graph)):
        if not isinstance(op, Contraction) or op.output.is_plain or op.output.is_stored:
            continue
        loop, *others = op.output.users
        if others or not isinstance(loop, LoopNest) or loop.body.reduces:
            continue
        if any(node.dtype.is_complex for node in scalars.walk(loop.body)):  # The kernel templates have no such type.
            continue
        load, *more = (load for load in scalars.loads(loop.body) if load.detail.source is op.output)
        found = None if more or op.output.phase != loop.output.phase else cropped_point(loop, load, op.variables)
        if found is not None:
            point, op.store_mask = found
            binding = rewrite.binding(loop.variables, point)
            op.epilogue = rewrite.Rewriter(binding, replace={load: op.epilogue}, mask=op.store_mask).scalar(loop.body)
            op.outputs, op.store_at, op.nodes = loop.outputs, point, (*op.nodes, *loop.nodes)
            replacements[op], replacements[loop] = [], [op]
    graph.replace(replacements)
