"""Gives a GEMM or a convolution a second output: a loop over its result that others read too.

That is an elementwise function, as where a residual stream is also activated, or the sums that a folded norm needs.
"""

from __future__ import annotations

from tactica.ir import rewrite, scalars, sizes
from tactica.ir.contractions import MOMENT_BLOCK, Contraction, Conv, MatMul, SecondOutput
from tactica.ir.dtypes import F32
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, LoopNest, Op
from tactica.ir.sizes import Shape, Size
from tactica.ir.tensors import Phase, Tensor

from .anchors import loop_point
from .context import Context

FEW_ROWS = 32
"""The most that the weight-streaming GEMMs take. Those have no second output."""
_MAX_NODES = 40
"""A longer function would hold the tensor cores up for more time than its own kernel takes."""


def _column(op: Op | None) -> Size | None:
    """The variable of the columns, if it is a GEMM that has room for a second output."""
    if not isinstance(op, Contraction) or len(op.outputs) > 1 or op.output.phase is not Phase.RUN:
        return None
    if any(node.op == "operand" and node is not op.result for node in scalars.walk(op.epilogue)):
        return None
    is_gemm = isinstance(op, Conv) or (type(op) is MatMul and not op.is_paired)
    column = op.variables[1 if isinstance(op, Conv) else -1] if is_gemm else 0
    return None if isinstance(column, int) else column


def _row_start(tensor: Tensor, at: Shape, column: Size) -> Size | None:
    form = sizes.linear(tensor.address(at), [column])
    return form[0] if form and form[1] == (1,) else None


def moments_point(op: Op | None, width: int) -> Shape | None:
    """Where a result's sums lie among the `MatMul.moments` of its output, if it stores whole rows of this width."""
    if not isinstance(op, Contraction) or (column := _column(op)) is None or op.output.place:
        return None
    start = _row_start(op.output, op.store_at, column)
    if start is None or sizes.extent_of(column) != width or not sizes.divisible(start, width):
        return None
    is_whole = width % MOMENT_BLOCK == 0 and sizes.free(column).isdisjoint(sizes.free(op.store_mask))
    return (column // MOMENT_BLOCK, start // width, 0) if is_whole else None


def _elementwise(op: Contraction, loop: LoopNest, context: Context) -> SecondOutput | None:
    column, source = _column(op), op.output
    nodes = scalars.walk(loop.body)
    if column is None or loop.body.reduces or len(nodes) > _MAX_NODES or any(node.dtype.is_complex for node in nodes):
        return None
    if context.hint(source.numel) <= FEW_ROWS * context.hint(sizes.extent_of(column)):
        return None
    if not all(x.dtype.compute is F32 and x.stored_as.bits >= 16 for x in (source, loop.output)):
        return None
    load, *more = (load for load in scalars.loads(loop.body) if load.detail.source.whole is source.whole)
    point = None if more or op.store_mask != 1 else loop_point(loop, load, op.store_at)
    if point is None or _row_start(loop.output, point, column) is None:
        return None
    # A model's own 16-bit tensor is rounded before anything reads it.
    stored = op.epilogue if source.dtype is F32 else scalars.node("cast", source.dtype, (op.epilogue.to(F32),))
    value = rewrite.Rewriter(rewrite.binding(loop.variables, point), replace={load: stored}).scalar(loop.body)
    return SecondOutput(loop, point, value)


def add_epilogue_outputs(graph: Graph, context: Context) -> None:
    moments = {op.moments for op in graph.ops if isinstance(op, MatMul)}
    position = {op: at for at, op in enumerate(graph.ops)}
    taken: dict[Op, list[Op]] = {}
    segment_start = 0
    for at, loop in enumerate(graph.ops if context.tensor_cores else ()):
        segment_start = at if isinstance(loop, Control) else segment_start
        if not isinstance(loop, LoopNest) or loop.extra_outputs or loop.output.place or loop.output.is_plain:
            continue
        op = max((x.producer for x in loop.inputs() if x.producer), key=position.__getitem__, default=None)
        if not isinstance(op, Contraction) or position[op] < segment_start:
            continue
        if loop.output in moments:
            point = moments_point(op, sizes.hi(loop.output.shape[0]) * MOMENT_BLOCK)
            second = point and SecondOutput(loop, point, op.epilogue, is_moments=True)
        else:
            second = _elementwise(op, loop, context)
        if second:
            op.second, op.outputs, taken[loop] = second, [op.output, loop.output], []
            op.nodes = tuple(dict.fromkeys((*op.nodes, *loop.nodes)))
    graph.replace(taken)
