"""Gives plain memory to a graph's inputs and outputs, and to what the host and primitives touch."""

from __future__ import annotations

from tactica.ir.contractions import Attention, Contraction
from tactica.ir.dtypes import F32, OBJECT
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, LoopNest, Op, Primitive, Scatter
from tactica.ir.tensors import Place

from .context import Context
from .simplify import behind, copy_of


def _is_cache_update(op: Op | None) -> bool:
    return isinstance(op, Scatter) or (isinstance(op, LoopNest) and bool(op.concat or op.cache_write))


def isolate_graph_io(graph: Graph, context: Context) -> None:
    """Make each output a tensor that only its own kernel writes and nothing reads, and mark what the host touches.

    Attention does read a KV cache that is an output, where it takes it in the same type, since a copy would be large.
    """
    outputs, seen = list(graph.outputs), set()
    attended = (behind(x)[1].detail.source for op in graph.ops if isinstance(op, Attention) for x in (op.k, op.v))
    caches = {x for x in attended if (x.dtype is not F32 or context.narrow is None) and _is_cache_update(x.producer)}
    for position, tensor in enumerate(graph.outputs):
        is_computed = isinstance(tensor.producer, (LoopNest, Contraction, Primitive))
        own = (tensor in caches or (is_computed and len(tensor.users) == 1)) and tensor not in seen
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
