"""Puts small loops that do not depend on each other into one launch, such as a decoder's RoPE and its cache writes."""

from __future__ import annotations

from tactica.ir import scalars, sizes
from tactica.ir.graph import Graph
from tactica.ir.ops import LoopGroup, LoopNest, Op, Require, Scatter
from tactica.ir.tensors import Phase

from .context import Context

_MAX_POINTS = 1 << 16
"""A loop of no more takes about as long as its launch."""
_MAX_MEMBERS, _MAX_NODES = 4, 120
_LANES = 8


def _points(op: LoopNest | Scatter) -> sizes.Size:
    return op.output.numel if isinstance(op, LoopNest) else sizes.product(op.extents)


def _may_join(op: LoopNest | Scatter, context: Context) -> bool:
    if isinstance(op, Scatter) and (op.combine or any(not isinstance(variable, int) for variable in op.serial)):
        return False
    nodes = scalars.walk(*op.bodies())
    if len(op.outputs) > 1 or len(nodes) > _MAX_NODES or any(x.op == "reduce" or x.dtype.is_complex for x in nodes):
        return False
    return op.output.phase is Phase.RUN and 0 < context.hint(_points(op)) <= _MAX_POINTS


def _conflict(earlier: Op, later: Op) -> bool:
    """Whether one writes memory that the other touches."""
    written = [{tensor.whole for tensor in op.outputs} for op in (earlier, later)]
    read = [{tensor.whole for tensor in op.inputs()} for op in (earlier, later)]
    return bool(written[0] & (written[1] | read[1]) or written[1] & read[0])


def group_loops(graph: Graph, context: Context) -> None:
    """Each loop joins the latest group before it, if it can move up there past nothing but other loops."""
    groups: list[list[LoopNest | Scatter]] = []
    # By whether they move 16 bytes at once, which one odd member would spoil: the group, and all from its start on.
    latest: dict[bool, tuple[list[LoopNest | Scatter], list[Op]]] = {}
    for op in graph.ops if context.tensor_cores else ():
        if isinstance(op, (LoopNest, Scatter)) and _may_join(op, context):
            is_wide = sizes.divisible(_points(op), _LANES)
            members, since = latest.get(is_wide, ([], []))
            if 0 < len(members) < _MAX_MEMBERS and not any(_conflict(other, op) for other in since):
                members.append(op)
            else:
                groups.append([op])
                latest[is_wide] = groups[-1], []
        elif not isinstance(op, (LoopNest, Scatter, Require)):
            latest.clear()
        for _, since in latest.values():
            since.append(op)
    replacements: dict[Op, list[Op]] = {}
    for members in (group for group in groups if len(group) > 1):
        nodes = tuple(dict.fromkeys(name for op in members for name in op.nodes))
        replacements |= {op: [] for op in members}
        replacements[members[0]] = [LoopGroup(outputs=[op.output for op in members], nodes=nodes, members=members)]
    graph.replace(replacements)
