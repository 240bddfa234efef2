"""Pads a GEMM's K with zeros, since TMA and cp.async read only rows that start at a multiple of 16 bytes."""

from __future__ import annotations

from tactica.ir import loops
from tactica.ir.contractions import MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import Op

from .context import Context

_MULTIPLE = 8
_MIN_EXTENT = 32
"""A GEMM with fewer rows or columns is bound by memory, so the copy would cost more than the tensor cores gain."""


def pad_k(graph: Graph, context: Context) -> None:
    """Both operands get zeros, so an infinity in one never meets the other's padding."""
    additions: dict[Op, list[Op]] = {}
    for op in graph.contractions() if context.tensor_cores else ():
        k, dtype = op.operands()[0].shape[-1], op.operands()[0].dtype
        if not isinstance(op, MatMul) or not isinstance(k, int) or not dtype.is_float or dtype.bits not in (16, 32):
            continue
        if k > _MULTIPLE and k % _MULTIPLE and min(map(context.hint, op.shape[-2:])) >= _MIN_EXTENT:
            additions[op] = copies = loops.Helpers(op.nodes)
            op.a, op.b = (copies.padded(x, x.rank - 1, k + -k % _MULTIPLE) for x in (op.a, op.b))
    graph.insert_before(additions)
