"""Serpentine order: each long step takes its tiles in the opposite direction to the step before.

A step then starts on the data that was touched last, which is still in L2. Going the same way would evict it first.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from dataclasses import replace

from tactica.backends.tactics import Direction
from tactica.ir.graph import Graph
from tactica.ir.ops import Op
from tactica.ir.sizes import Size
from tactica.plan.launches import CudaKernel, Integer, Launch
from tactica.plan.plan import Tactic


def _directed(launch: Launch[Size], is_backward: bool) -> Launch[Size]:
    if not isinstance(launch, CudaKernel):
        return launch
    given = Integer(int(is_backward), 32)
    return replace(launch, arguments=tuple(given if isinstance(one, Direction) else one for one in launch.arguments))


def alternate_directions(
    graph: Graph, tactics: Mapping[Op, tuple[Tactic, ...]], overlapping: Container[Op]
) -> dict[Op, tuple[Tactic, ...]]:
    """Gives every `Direction` its value. The steps of a wave go the same way, since they often share their input."""
    by_identity = {id(own): own for own in tactics.values()}

    @functools.cache  # Equal steps share their tactics, and so what is prepared for them.
    def both_ways(identity: int) -> list[tuple[Tactic, ...]]:
        return [
            tuple(
                replace(one, launches=tuple(_directed(x, way) for x in one.launches)) for one in by_identity[identity]
            )
            for way in (False, True)
        ]

    chosen, is_backward = {}, True
    for op in (op for op in graph.all_ops() if op in tactics):
        forward, backward = both_ways(id(tactics[op]))
        if forward != backward and op not in overlapping:
            is_backward = not is_backward and forward[0] != backward[0]
        chosen[op] = backward if is_backward and forward != backward else forward
    return chosen
