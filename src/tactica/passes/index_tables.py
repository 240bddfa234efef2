"""Stores the constant indices of a gather in the order in which its loop reads them, checked and narrow."""

from __future__ import annotations

from tactica.ir import loops, rewrite, scalars, sizes
from tactica.ir.dtypes import I16, I32
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.tensors import Phase

from .context import Context

_LEAST_REUSE = 4
_LEAST_POINTS = 1 << 18


def _tabled(op: LoopNest, check: Scalar, added: loops.Helpers, context: Context) -> Scalar | None:
    extent, loads = scalars.as_size(check.args[1]), scalars.loads(check)
    if not isinstance(extent, int) or not 0 < extent <= I32.highest or not loads:
        return None
    order = [op.variables[axis] for axis in op.output.axis_order if not isinstance(op.variables[axis], int)]
    used = [variable for variable in order if sizes.atom_of(variable) in check.free]
    count = sizes.product(map(sizes.extent_of, used))
    if len(used) < len(check.free) or not isinstance(count, int) or order[-1:] != used[-1:]:
        return None
    if any(load.detail.source.phase is not Phase.WEIGHTS for load in loads):
        return None
    if context.hint(op.output.numel) < max(_LEAST_REUSE * count, _LEAST_POINTS):
        return None
    table = added.tabled(check.to(I16 if extent <= I16.highest else I32), used)
    table.is_stored = True
    return scalars.clamp(table[used].to(I32), 0, extent - 1).to(check.dtype)  # The tuner feeds it any data.


def pack_index_tables(graph: Graph, context: Context) -> None:
    """An int64 index takes four times the bytes of the half that it picks, and may lie across the loop's order."""
    additions: dict[Op, list[Op]] = {}
    for op in graph.ops if context.tensor_cores else ():
        if isinstance(op, LoopNest) and op.body.checks and op.output.phase is Phase.RUN:
            additions[op] = added = loops.Helpers(op.nodes)
            checks = (node for node in scalars.walk(op.body) if node.op == "checked")
            tables = {check: new for check in checks if (new := _tabled(op, check, added, context)) is not None}
            if tables:
                op.body = rewrite.Rewriter(replace=tables).scalar(op.body)
    graph.insert_before(additions)
