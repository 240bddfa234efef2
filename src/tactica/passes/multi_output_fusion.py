"""Multi-output fusion: a loop that must be stored also stores the elementwise functions of its result."""

from __future__ import annotations

from tactica.ir import rewrite, scalars
from tactica.ir.graph import Control, Graph, LoopNest, Op, Phase, Tensor

from .anchors import loop_point
from .context import Context

_MAX_EXTRA_OUTPUTS = 2
_MAX_NODES = 200


def _merge(producer: LoopNest, loop: LoopNest) -> bool:
    """Give the producer the loop's output, if the loop reads and writes each element where the producer writes it."""
    if any(op.output.phase is not Phase.RUN or op.output.place for op in (producer, loop)):
        return False
    loads = [load for load in scalars.loads(loop.body) if load.detail.source in producer.outputs]
    if (
        len(loads) != 1
        or loads[0].detail.source is not producer.output
        or len(producer.extra_outputs) >= _MAX_EXTRA_OUTPUTS
    ):
        return False
    if loop.body.reduces or len(scalars.walk(*producer.bodies(), loop.body)) > _MAX_NODES:
        return False
    point = loop_point(loop, loads[0], producer.variables)
    if point is None or loop.output.address(point) != producer.output.address(producer.variables):
        return False
    body = rewrite.Rewriter(replace={loads[0]: producer.body}).scalar(loop.body)
    producer.extra_outputs += ((point, rewrite.substitute(body, loop.variables, point)),)
    producer.outputs = [*producer.outputs, loop.output]
    producer.nodes = tuple(dict.fromkeys((*producer.nodes, *loop.nodes)))
    return True


def fuse_multi_output(graph: Graph, context: Context) -> None:
    """Merge loops into their producers, as where a norm is stored for a residual sum and also quantized for a GEMM."""
    kept: list[Op] = []
    written_by: dict[Tensor, int] = {}
    segment_start = 0
    for op in graph.ops:
        position = max((written_by.get(tensor.whole, -1) for tensor in op.inputs()), default=-1)
        producer = kept[position] if position >= segment_start else None
        if not (isinstance(producer, LoopNest) and isinstance(op, LoopNest) and _merge(producer, op)):
            position = len(kept)
            kept.append(op)
        written_by.update((tensor.whole, position) for tensor in op.outputs if tensor.phase is Phase.RUN)
        if isinstance(op, Control):
            segment_start = len(kept)
    graph.ops = kept
