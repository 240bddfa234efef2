"""Gives recurrent layers their weights in the type in which they multiply."""

from __future__ import annotations

from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.recurrence import RecurrentLayer

from .context import Context
from .simplify import copy_of


def prepare_recurrent_weights(graph: Graph, context: Context) -> None:
    """Make them a row-major tensor of the layer's own, which for constants is filled at load."""
    additions: dict[Op, list[Op]] = {}
    for op in graph.ops:
        if isinstance(op, RecurrentLayer):
            additions[op] = [copy_of(op.weights)]
            op.weights = weights = additions[op][0].output
            weights.storage, weights.inner_axis, weights.is_stored = op.operand_storage, weights.rank - 1, True
    graph.insert_before(additions)
