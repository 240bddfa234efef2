"""Lets a loop that must be stored also store the loops that only rework its result."""

from __future__ import annotations

from tactica.ir import rewrite, scalars
from tactica.ir.graph import Control, Graph, LoopNest, Op, Phase, Tensor

from .anchors import loop_point
from .context import Context

_MAX_FOLLOWERS = 2
_MAX_NODES = 200


def _follow(leader: LoopNest, loop: LoopNest) -> bool:
    """Have the leader do the loop's work, if that reads and writes each element where the leader writes it."""
    if any(op.output.phase is not Phase.RUN or op.output.place for op in (leader, loop)):
        return False
    loads = [load for load in scalars.loads(loop.body) if load.detail.source in leader.outputs]
    if len(loads) != 1 or loads[0].detail.source is not leader.output or len(leader.extra_outputs) >= _MAX_FOLLOWERS:
        return False
    if loop.body.reduces or len(scalars.walk(*leader.bodies(), loop.body)) > _MAX_NODES:
        return False
    point = loop_point(loop, loads[0], leader.variables)
    if point is None or loop.output.address(point) != leader.output.address(leader.variables):
        return False
    body = rewrite.Rewriter(replace={loads[0]: leader.body}).scalar(loop.body)
    leader.extra_outputs += ((point, rewrite.substitute(body, loop.variables, point)),)
    leader.outputs = [*leader.outputs, loop.output]
    leader.nodes = tuple(dict.fromkeys((*leader.nodes, *loop.nodes)))
    return True


def fuse_multi_output(graph: Graph, context: Context) -> None:
    """As where a norm's result is kept for a residual sum, and also quantized for a product."""
    kept: list[Op] = []
    written_by: dict[Tensor, int] = {}
    segment_start = 0
    for op in graph.ops:
        place = max((written_by.get(tensor.whole, -1) for tensor in op.inputs()), default=-1)
        leader = kept[place] if place >= segment_start else None
        if not (isinstance(leader, LoopNest) and isinstance(op, LoopNest) and _follow(leader, op)):
            place = len(kept)
            kept.append(op)
        written_by.update((tensor.whole, place) for tensor in op.outputs if tensor.phase is Phase.RUN)
        if isinstance(op, Control):
            segment_start = len(kept)
    graph.ops = kept
