"""Checks the rules that every pass must keep, so that a broken one is caught where it is broken."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tactica.ir import scalars, sizes
from tactica.ir.contractions import Attention, Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op, Return, Scatter
from tactica.ir.printer import show_op
from tactica.ir.recurrence import RecurrentLayer
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor


class InvalidGraph(AssertionError):
    """A fault of the compiler, never of the model."""


def verify(graph: Graph, outermost: bool = True, after: str = "a pass") -> None:
    """Check a graph during `Graph.editing`, but not the blocks inside it."""
    own = {tensor for op in graph.ops for tensor in op.outputs}
    ready, readers = set(graph.inputs), dict[Tensor, set[Op]]()

    def is_ready(tensor: Tensor) -> bool:
        return tensor in ready or (tensor not in own and (tensor.data is not None or not outermost))

    for op in graph.ops:
        inputs = op.find_inputs()
        faults = [f"it reads {tensor!r}, which nothing has computed" for tensor in inputs if not is_ready(tensor)]
        faults += [f"{tensor!r} has another producer" for tensor in op.outputs if tensor in ready]
        faults += [f"{tensor!r} does not know its producer" for tensor in op.outputs if tensor.producer is not op]
        if faults := faults or [*_body_faults(op), *_memory_faults(op, inputs)]:
            raise InvalidGraph(f"after {after}, {faults[0]}: {show_op(op)}")
        ready.update(op.outputs)
        for tensor in inputs:
            readers.setdefault(tensor, set()).add(op)
    outputs = set(graph.outputs)
    for tensor in (*graph.outputs, *readers, *own):
        if not is_ready(tensor):
            raise InvalidGraph(f"after {after}, nothing computes the output {tensor!r}")
        users = {op for op in tensor.users if not isinstance(op, Return)}
        if users != readers.get(tensor, set()) or len(tensor.users) - len(users) != (tensor in outputs):
            raise InvalidGraph(f"after {after}, {tensor!r} does not know its users")


def _variables(op: Op) -> Sequence[Size]:
    if isinstance(op, RecurrentLayer):
        return op.recurrence.variables
    if isinstance(op, Attention):
        return (*op.variables, op.key)
    return op.variables if isinstance(op, (LoopNest, Contraction, Scatter)) else ()


def _body_faults(op: Op) -> Iterator[str]:
    bound = sizes.free_in(_variables(op))
    for body in op.bodies():
        if loose := [atom for atom in body.free - bound if atom.kind == "index"]:
            yield f"no loop binds {loose[0]!r}"
    for load in scalars.loads(*op.bodies()):
        source, indices, _ = load.detail
        if len(indices) != source.rank or load.dtype is not source.dtype:
            yield f"the load {load!r} does not fit the rank or the type of its tensor"
    if isinstance(op, LoopNest):
        if len(op.outputs) != len(op.bodies()):
            yield "it has not one body for each output"
        if any(x.dtype.compute is not body.dtype.compute for x, body in zip(op.outputs, op.bodies(), strict=False)):
            yield "a body is not of its output's type"
    if isinstance(op, (LoopNest, Contraction)):
        shape = op.output.shape if isinstance(op, LoopNest) else op.shape
        moving = ((v, n) for v, n in zip(op.variables, shape, strict=False) if not isinstance(v, int))
        if len(op.variables) != len(shape) or any(sizes.extent_of(v) != n for v, n in moving):
            yield "its variables do not range over its shape"
    if isinstance(op, Contraction):
        if len(op.store_at) != op.output.rank:
            yield "it stores at an index of the wrong rank"
        if op.views and any(tensor.stored_as is not op.operand_type for tensor in op.operands()):
            yield "an operand is not stored in the type that its kernel reads"


def _memory_faults(op: Op, inputs: Sequence[Tensor]) -> Iterator[str]:
    for tensor in op.outputs:
        if any(source.phase > tensor.phase for source in inputs):
            yield f"{tensor!r} is computed in an earlier phase than what it reads"
        if tensor.is_plain and (tensor.stored_as is not tensor.dtype or tensor.axis_order != list(range(tensor.rank))):
            yield f"{tensor!r} must be plain, but has another type or layout"
        if tensor.inner_axis is not None and not 0 <= tensor.inner_axis < tensor.rank:
            yield f"{tensor!r} has no axis {tensor.inner_axis}"
        if tensor.place:
            whole = tensor.whole
            if whole.place or whole.rank != tensor.rank or {whole.phase, tensor.phase} != {Phase.RUN}:
                yield f"{tensor!r} cannot lie in {whole!r}"
