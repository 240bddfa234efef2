"""Pads a GEMM's K with zeros, since TMA and cp.async read only rows that start at a multiple of 16 bytes."""

from __future__ import annotations

from tactica.ir import loops, sizes
from tactica.ir.contractions import MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.tensors import Tensor

from .context import Context

_MULTIPLE = 8
_MIN_EXTENT = 32
"""A GEMM with fewer rows or columns is bound by memory, so the copy would cost more than the tensor cores gain."""


def _padded(x: Tensor, k: int, op: MatMul) -> LoopNest:
    return loops.loop((*x.shape[:-1], k), lambda *i: x.masked(i, sizes.lt(i[-1], x.shape[-1])), op.nodes)


def pad_k(graph: Graph, context: Context) -> None:
    """Both operands get zeros, so an infinity in one never meets the other's padding."""
    additions: dict[Op, list[Op]] = {}
    for op in graph.contractions() if context.tensor_cores else ():
        k, dtype = op.operands()[0].shape[-1], op.operands()[0].dtype
        if not isinstance(op, MatMul) or not isinstance(k, int) or not dtype.is_float or dtype.bits not in (16, 32):
            continue
        if k > _MULTIPLE and k % _MULTIPLE and min(map(context.hint, op.shape[-2:])) >= _MIN_EXTENT:
            additions[op] = [_padded(x, k + -k % _MULTIPLE, op) for x in (op.a, op.b)]
            op.a, op.b = (copy.output for copy in additions[op])
    graph.insert_before(additions)
