"""Gives tensors that leave the fuser's hands memory of their own."""

from __future__ import annotations

from tactica.ir.dtypes import OBJECT
from tactica.ir.graph import Contraction, Control, CustomKernel, Graph, LoopNest, Op, Scatter

from .simplify import copy_of, insert_before
from .state import Place, State


def isolate_graph_io(graph: Graph, state: State) -> None:
    """Make each output a tensor that only its own kernel writes and nothing reads, and mark what the host touches."""
    producers, users = graph.producers(), graph.users()
    seen = set()
    for position, tensor in enumerate(graph.outputs):
        own = isinstance(producers.get(tensor), (LoopNest, Contraction)) and not users[tensor] and tensor not in seen
        seen.add(tensor)
        if not own and tensor.dtype is not OBJECT:
            copy = copy_of(tensor, producers)
            graph.ops.append(copy)
            graph.outputs[position] = copy.output
    state.plain.update(graph.inputs, graph.outputs, graph.captures())
    additions: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if isinstance(op, (Control, CustomKernel)):
            state.plain.update(op.inputs(), op.outputs)
        elif isinstance(op, Scatter):  # Its base is computed straight into its output, and then updated there.
            copy = copy_of(op.base, producers)
            additions[op], op.base = [copy], copy.output
            state.plain.update((op.base, op.output))
            state.places[op.base] = Place(op.output)
    insert_before(graph, additions)
