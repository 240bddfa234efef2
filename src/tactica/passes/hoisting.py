"""Constant folding and hoisting: finds what need not be computed in every run."""

from __future__ import annotations

from tactica.ir import scalars, sizes
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, LoopNest, Op
from tactica.ir.tensors import Phase

_MAX_FOLDED_ELEMENTS = 1 << 27
_MAX_GROWTH = 16
_MAX_WORK_PER_ELEMENT = 64


def _is_vast(op: Op, most: int) -> bool:
    """Whether computing it at load would take memory or time out of all proportion to the model's weights."""
    count = sizes.hi(op.output.numel)
    reductions = [node for body in op.bodies() if body.reduces for node in scalars.walk(body) if node.op == "reduce"]
    lengths = [sizes.product(atom.args[1] for atom in node.args[0].free if atom.kind == "index") for node in reductions]
    lengths += [sizes.product(map(sizes.extent_of, node.detail.variables)) for node in reductions]
    return count > most or any(sizes.hi(length) > most * _MAX_WORK_PER_ELEMENT for length in lengths)


def _uses_symbols(op: Op) -> bool:
    held = [extent for tensor in (*op.outputs, *op.operands()) for extent in tensor.shape]
    if isinstance(op, Contraction):
        held += [size for view in op.views.values() for size in (*view.shape, *view.indices)]
    atoms = [atom for body in op.bodies() for atom in body.free] + [atom for size in held for atom in sizes.free(size)]
    return any(atom.kind == "symbol" for atom in atoms)


def assign_phases(graph: Graph, outermost: bool) -> None:
    """Work on weights alone is done at load, and work on shapes alone once for each shape.

    The graph is put in that order, so a pass may move an operation up without a thought for what is computed ahead.
    """
    by_shape = outermost and not any(isinstance(op, Control) for op in graph.ops)
    placed = [tensor for op in graph.ops for tensor in op.outputs if tensor.place]
    each_run = {*graph.outputs, *placed, *(tensor.whole for tensor in placed)}
    weights = [tensor.data.size for op in graph.ops for tensor in op.inputs() if tensor.data is not None]
    most = max(_MAX_FOLDED_ELEMENTS, _MAX_GROWTH * max(weights, default=0))
    for op in graph.ops:
        phase = Phase.RUN
        if isinstance(op, (LoopNest, Contraction)) and each_run.isdisjoint(op.outputs):
            phase = max((tensor.phase for tensor in op.inputs()), default=Phase.WEIGHTS)
            if phase is not Phase.RUN and (phase is Phase.SHAPE or _uses_symbols(op)):
                phase = Phase.SHAPE if by_shape else Phase.RUN
            elif phase is Phase.WEIGHTS and _is_vast(op, most):
                phase = Phase.RUN
            # An index out of range must be reported by the load, or else by every run that meets it.
            if any(body.checks for body in op.bodies()) and not (outermost and phase is Phase.WEIGHTS):
                phase = Phase.RUN
        for tensor in op.outputs:
            tensor.phase = phase
    graph.ops = sorted(graph.ops, key=lambda op: op.output.phase if op.outputs else Phase.RUN)
