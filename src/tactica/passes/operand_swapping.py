"""Swaps the operands of a GEMM whose result is stored transposed, as in a mix across tokens."""

from __future__ import annotations

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import MatMul
from tactica.ir.graph import Graph

from .context import Context

_LEAST_EXTENT = 32
"""With fewer rows, a GEMM is better served by the kernels that stream its weights."""
_RUN = 8


def _is_contiguous_along(op: MatMul, axis: int) -> bool:
    variable, extent = op.variables[axis], op.shape[axis]
    if not sizes.divisible(extent, _RUN):
        return False
    address, run = op.output.address(op.store_at), sizes.index("run", extent // _RUN)
    first, second = (rewrite.Rewriter(rewrite.binding([variable], [run * _RUN + i])).size(address) for i in range(2))
    return second - first == 1


def swap_operands(graph: Graph, context: Context) -> None:
    """A thread holds neighbouring columns, so it can store them at once only if they are neighbours in memory."""
    for op in graph.contractions() if context.tensor_cores else ():
        if type(op) is not MatMul or op.is_paired or op.row_outputs or op.a.stored_as is not op.b.stored_as:
            continue
        if any(node.op == "operand" and node is not op.result for node in scalars.walk(op.epilogue)):
            continue
        if min(map(context.hint, op.shape[-2:])) >= _LEAST_EXTENT and _is_contiguous_along(op, -2):
            op.a, op.b, op.views = op.b, op.a, {"a": op.views["b"], "b": op.views["a"]}
            op.shape, op.variables = ((*axes[:-2], axes[-1], axes[-2]) for axes in (op.shape, op.variables))
