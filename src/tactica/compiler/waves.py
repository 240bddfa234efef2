"""Finds the steps that can run side by side: the branches of an Inception block, a shortcut, a detector's heads.

A wave is a run of steps of which none reads what another writes. In a CUDA graph each of them follows all of the wave
before. Launched one by one, they are as right in their order, so a plan is still a list.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, Join, LoopGroup, LoopNest, Op, Primitive
from tactica.ir.primitives import FaintCheck
from tactica.ir.tensors import Phase
from tactica.ir.values import Values

_MAX_WIDTH = 4
_LOOK_AHEAD = 48
_MAX_ELEMENTS = 1 << 23
"""A larger step fills the card for so long that it would gain little, and hold its memory the longer."""


def _may_share(op: Op, hint: Values) -> bool:
    """Whether it writes only tensors of its own, and leaves the card some room."""
    members = op.members if isinstance(op, LoopGroup) else [op]
    is_plain = all(isinstance(member, (LoopNest, Contraction)) for member in members)
    return is_plain and op.output.phase is Phase.RUN and hint(op.output.numel) <= _MAX_ELEMENTS


def arrange_waves(graph: Graph, hint: Values) -> set[Op]:
    """Moves steps up to join an earlier one, and gives those. It stops where the host first looks at data."""
    rest = list(itertools.takewhile(lambda op: not isinstance(op, Control), graph.ops))
    later = graph.ops[len(rest) :]
    unwritten = {tensor for op in rest for tensor in op.outputs}
    inputs = {op: set(op.inputs()) for op in rest}
    sharing = {op for op in rest if _may_share(op, hint)}
    checks = [op for op in rest if isinstance(op, Primitive) and isinstance(op.operation, FaintCheck)]
    order: list[Op] = []
    joining: set[Op] = set()

    def take(ops: Sequence[Op]) -> None:
        for op in ops:
            rest.remove(op)
            unwritten.difference_update(op.outputs)
        order.extend(ops)

    def ready(ops: Iterable[Op]) -> list[Op]:
        return [op for op in ops if unwritten.isdisjoint(inputs[op])]

    while rest:
        wave = ready(op for op in rest[:_LOOK_AHEAD] if op in sharing)[:_MAX_WIDTH] if rest[0] in sharing else rest[:1]
        if checks and 1 < len(wave) < _MAX_WIDTH:  # A check has no inputs to wait for, and here it adds no fork.
            wave.append(checks.pop())
        take(wave)
        take(ready(op for op in rest[:_LOOK_AHEAD] if isinstance(op, Join)))
        joining.update(wave[1:])
    graph.ops = [*order, *later]
    return joining
