"""Moves a permutation of rows, such as a partition into windows, from a GEMM's operand to its result.

The epilogue does it as it stores, where the operand would have needed a copy. A norm before it can then be folded.
"""

from __future__ import annotations

from tactica.ir import loops, rewrite, sizes
from tactica.ir.contractions import MatMul
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor

from .anchors import cropped_point
from .context import Context
from .simplify import behind


def _moved(op: MatMul) -> list[Op] | None:
    (row, k), load = behind(op.a)
    source, indices, _ = load.detail
    if isinstance(k, int) or k not in indices or source.numel != op.a.numel:
        return None
    axis = indices.index(k)
    at, extents = ((*axes[:axis], *axes[axis + 1 :]) for axes in (indices, source.shape))
    position = sizes.flatten(at, extents)
    if sizes.free(k) & sizes.free_in(at) or source.shape[axis] != op.a.shape[1] or sizes.linear(position, [row]):
        return None

    added = loops.Helpers(op.nodes[:1])

    def in_order(m: Size, k: Size) -> Scalar:
        where = sizes.unflatten(m, extents)
        return source[(*where[:axis], k, *where[axis:])]

    a, result = added.loop(op.a.shape, in_order), Tensor(op.output.dtype, op.output.shape)
    permuted = loops.into(op.output, lambda m, n: rewrite.substitute(result[position, n], [row], [m]), op.nodes[:1])
    if cropped_point(permuted, permuted.body, op.variables) is None:
        return None
    op.a, op.outputs = a, [result]
    return [*added, op, permuted]


def move_row_permutations(graph: Graph, context: Context) -> None:
    gemms = (op for op in graph.contractions() if isinstance(op, MatMul) and len(op.shape) == 2)
    by_weights = (op for op in gemms if op.b.phase is Phase.WEIGHTS and op.output.phase is Phase.RUN)
    graph.replace({op: moved for op in by_weights if context.tensor_cores and (moved := _moved(op))})
