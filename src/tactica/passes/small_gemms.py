"""Computes as loops the MatMuls that are too small for the tensor cores, such as a mix of a few heads or taps."""

from __future__ import annotations

from tactica.ir import scalars, sizes
from tactica.ir.contractions import MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op

from .context import Context

_CHUNK = 8
_SMALL = 16


def _is_small(op: MatMul, context: Context) -> bool:
    k, dtypes = op.a.shape[-1], {op.a.dtype, op.b.dtype, op.output.dtype}
    if not isinstance(k, int) or not 0 < k < _SMALL or k % _CHUNK == 0:
        return False
    return (
        all(dtype.is_float and dtype.bits >= 16 for dtype in dtypes) and min(map(context.hint, op.shape[-2:])) <= _SMALL
    )


def _as_loop(op: MatMul) -> LoopNest:
    *batch, row, column = op.variables
    compute = op.output.dtype.compute
    pairs = ((op.a[(*batch, row, k)], op.b[(*batch, column, k)]) for k in range(sizes.hi(op.a.shape[-1])))
    body = scalars.fold("add", (a.to(compute) * b.to(compute) for a, b in pairs)).to(op.output.dtype)
    return LoopNest(outputs=op.outputs, nodes=op.nodes, variables=op.variables, body=body)


def unroll_small_gemms(graph: Graph, context: Context) -> None:
    """A loop reads its operands in any layout and fuses with its neighbours, where a GEMM would need copies."""
    gemms = [op for op in graph.ops if isinstance(op, MatMul) and context.tensor_cores]
    replacements: dict[Op, list[Op]] = {op: [_as_loop(op)] for op in gemms if _is_small(op, context)}
    graph.replace(replacements)
