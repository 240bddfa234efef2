"""Multi-output fusion: a loop that must be stored also stores the elementwise functions of its result."""

from __future__ import annotations

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape
from tactica.ir.tensors import Phase, Tensor

from .anchors import loop_point
from .context import Context

_MAX_OUTPUTS = 3
_MAX_NODES = 200


def _reduced_shapes(*bodies: Scalar) -> set[Shape]:
    reductions = (node for node in scalars.walk(*bodies) if node.op == "reduce")
    return {tuple(map(sizes.extent_of, node.detail.variables)) for node in reductions}


def _into_producer(producer: LoopNest, loop: LoopNest) -> bool:
    """Give the producer the loop's output, if the loop reads and writes each element where the producer writes it.

    The loop may reduce what the producer does, as a variance follows a mean.
    """
    loads = [load for load in scalars.loads(loop.body) if load.detail.source in producer.outputs]
    if len(loads) != 1 or loads[0].detail.source is not producer.output:
        return False
    if loop.body.reduces and not _reduced_shapes(loop.body) <= _reduced_shapes(*producer.bodies()):
        return False
    point = loop_point(loop, loads[0], producer.variables) if _is_elementwise(loop, loads[0]) else None
    if point is None or loop.output.address(point) != producer.output.address(producer.variables):
        return False
    to_point = rewrite.Rewriter(rewrite.binding(loop.variables, point), replace={loads[0]: producer.body})
    producer.extra_outputs += ((point, to_point.scalar(loop.body)),)
    producer.outputs = [*producer.outputs, loop.output]
    producer.nodes = tuple(dict.fromkeys((*producer.nodes, *loop.nodes)))
    return True


def _is_elementwise(loop: LoopNest, load: Scalar) -> bool:
    """Whether a load moves with the loop's own variables, and with none of its reductions'."""
    own = sizes.free_in(loop.variables)
    return all(atom.kind != "index" or atom in own for atom in load.free)


def _into_norm(producer: LoopNest, norm: LoopNest) -> bool:
    """Have a norm compute and store its own input, such as a residual sum, which it holds in registers anyway."""
    if producer.body.reduces or producer.extra_outputs or not norm.body.reduces:
        return False
    source = producer.output
    own = [x for x in scalars.loads(norm.body) if x.detail.source is source and _is_elementwise(norm, x)]
    if len(own) != 1 or loop_point(norm, own[0], own[0].detail.indices) is None:
        return False
    at, moving = own[0].detail.indices, [norm.variables[axis] for axis in norm.output.axis_order]
    innermost = [variable for variable in moving if not isinstance(variable, int)][-1:]
    form = sizes.linear(source.address(at), innermost)
    if form is None or form[1] != (1,):
        return False
    norm.body = loops.expand(norm.body, lambda loop: loop is producer)
    norm.extra_outputs, norm.outputs = ((at, producer.at(at)),), [norm.output, source]
    norm.nodes = tuple(dict.fromkeys((*producer.nodes, *norm.nodes)))
    return True


def _merged(producer: Op, loop: Op) -> LoopNest | None:
    if not isinstance(producer, LoopNest) or not isinstance(loop, LoopNest):
        return None
    if any(op.output.phase is not Phase.RUN or op.output.place for op in (producer, loop)):
        return None
    if len(producer.outputs) >= _MAX_OUTPUTS or len(scalars.walk(*producer.bodies(), loop.body)) > _MAX_NODES:
        return None
    return producer if _into_producer(producer, loop) else loop if _into_norm(producer, loop) else None


def fuse_multi_output(graph: Graph, context: Context) -> None:
    """Merge loops into their producers, as where a norm is stored for a residual sum and also quantized for a GEMM."""
    kept: list[Op] = []
    written_by: dict[Tensor, int] = {}
    segment_start = 0
    for op in graph.ops:
        position = max((written_by.get(tensor.whole, -1) for tensor in op.inputs()), default=-1)
        if position >= segment_start and (merged := _merged(kept[position], op)):
            kept[position] = merged
        else:
            position = len(kept)
            kept.append(op)
        written_by.update((tensor.whole, position) for tensor in op.outputs if tensor.phase is Phase.RUN)
        if isinstance(op, Control):
            segment_start = len(kept)
    graph.ops = kept
