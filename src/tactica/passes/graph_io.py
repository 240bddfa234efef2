"""Gives plain memory to a graph's inputs and outputs, and to what the host and primitives touch."""

from __future__ import annotations

from tactica.ir.dtypes import OBJECT
from tactica.ir.graph import Contraction, Control, Graph, LoopNest, Op, Place, Primitive, Scatter

from .context import Context
from .simplify import copy_of


def isolate_graph_io(graph: Graph, context: Context) -> None:
    """Make each output a tensor that only its own kernel writes and nothing reads, and mark what the host touches."""
    outputs, seen = list(graph.outputs), set()
    for position, tensor in enumerate(graph.outputs):
        is_computed = isinstance(tensor.producer, (LoopNest, Contraction, Primitive))
        own = is_computed and len(tensor.users) == 1 and tensor not in seen
        seen.add(tensor)
        if not (own or tensor.place) and tensor.dtype is not OBJECT:  # One with a place is state.
            graph.append(copy := copy_of(tensor))
            outputs[position] = copy.output
    if outputs != graph.outputs:
        graph.outputs = outputs
    plain = [*graph.inputs, *(tensor for tensor in graph.outputs if not tensor.place), *graph.captures()]
    additions: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if isinstance(op, (Control, Primitive)):
            plain += [*op.inputs(), *op.outputs]
        elif isinstance(op, Scatter) and not op.output.place:
            # Its base is computed straight into its output, and then updated there.
            copy = copy_of(op.base)
            additions[op], op.base = [copy], copy.output
            plain += [op.base, op.output]
            op.base.place = Place(op.output)
    for tensor in plain:
        tensor.is_plain = True
    graph.insert_before(additions)
