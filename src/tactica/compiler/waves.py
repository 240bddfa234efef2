"""Runs independent steps side by side: the branches of an Inception block, a shortcut, a detector's heads.

A wave is a run of steps of which none reads what another writes. Its first step waits for the wave before, and the
others start at once (`backends.cuda.concurrency`). They stay in one stream, so a plan is still a list.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tactica.autotune.kernels import Kernels
from tactica.backends.cuda import concurrency
from tactica.backends.tactics import Implementation, PendingLaunch, Source
from tactica.ir import sizes
from tactica.ir.contractions import Contraction
from tactica.ir.graph import Graph
from tactica.ir.ops import Control, Join, LoopGroup, LoopNest, Op
from tactica.ir.tensors import Phase
from tactica.ir.values import Values
from tactica.plan.launches import CudaKernel
from tactica.plan.plan import Tactic

_MAX_WIDTH = 4
_LOOK_AHEAD = 48
_MAX_ELEMENTS = 1 << 23
"""A larger step fills the card for so long that it would gain little, and hold its memory the longer."""


def _may_share(op: Op, hint: Values) -> bool:
    """Whether it only writes its own outputs, and always has a launch."""
    members = op.members if isinstance(op, LoopGroup) else [op]
    if not all(isinstance(member, (LoopNest, Contraction)) for member in members) or op.output.phase is not Phase.RUN:
        return False
    extents = (*op.output.shape, *(op.shape if isinstance(op, Contraction) else ()))
    return all(sizes.nonnegative(extent - 1) for extent in extents) and hint(op.output.numel) <= _MAX_ELEMENTS


def arrange_waves(graph: Graph, hint: Values) -> list[list[Op]]:
    """Moves steps up to join an earlier one, as far as the first point at which the host looks at data."""
    rest = list(itertools.takewhile(lambda op: not isinstance(op, Control), graph.ops))
    later = graph.ops[len(rest) :]
    unwritten = {tensor for op in rest for tensor in op.outputs}
    inputs = {op: set(op.inputs()) for op in rest}
    sharing = {op for op in rest if op.outputs and _may_share(op, hint)}
    order: list[Op] = []
    waves: list[list[Op]] = []

    def take(ops: Sequence[Op]) -> None:
        for op in ops:
            rest.remove(op)
            unwritten.difference_update(op.outputs)
        order.extend(ops)

    def ready(ops: Iterable[Op]) -> list[Op]:
        return [op for op in ops if unwritten.isdisjoint(inputs[op])]

    while rest:
        wave = ready(op for op in rest[:_LOOK_AHEAD] if op in sharing)[:_MAX_WIDTH] if rest[0] in sharing else rest[:1]
        take(wave)
        take(ready(op for op in rest[:_LOOK_AHEAD] if isinstance(op, Join)))
        waves += [wave] * (len(wave) > 1)
    graph.ops = [*order, *later]
    return waves


class Overlapper:
    """Gives the later steps of waves the kernels that do not wait."""

    def __init__(self, sources: Iterable[Source], kernels: Kernels) -> None:
        self._sources, self._kernels = {source.name: source for source in sources}, kernels
        self.sources: list[Source] = []
        """Those of its new kernels."""

    def _may_lead(self, tactic: Tactic) -> bool:
        last = tactic.launches[-1]
        source = self._sources.get(last.name) if isinstance(last, CudaKernel) else None
        return source is not None and concurrency.waits_before_next_starts(source)

    def _variant(self, tactic: Tactic) -> Implementation | None:
        """Of its first kernel. Temporaries live for one step alone, so a tactic that has any must wait."""
        first = tactic.launches[0]
        if tactic.scratch or not isinstance(first, CudaKernel) or not first.dependent_launch or first.cooperative:
            return None
        source = concurrency.waiting_last(self._sources[first.name])
        return Implementation((PendingLaunch(first, source),)) if source else None

    def tactics(
        self, waves: Sequence[Sequence[Op]], own: Mapping[Op, tuple[Tactic, ...]]
    ) -> dict[Op, tuple[Tactic, ...]]:
        pairs = (pair for wave in waves for pair in itertools.pairwise(wave))
        following = [op for before, op in pairs if all(map(self._may_lead, own[before]))]
        variants = {id(tactic): self._variant(tactic) for op in following for tactic in own[op]}
        made = {key: variant for key, variant in variants.items() if variant}
        self._kernels.compile(made.values())
        self.sources += [one.source for variant in made.values() for one in variant.launches if one.source]

        def overlapping(tactic: Tactic) -> Tactic:
            if (variant := made.get(id(tactic))) is None or self._kernels.error(variant):
                return tactic
            return replace(tactic, launches=(*self._kernels.launches(variant), *tactic.launches[1:]))

        return {op: tuple(map(overlapping, own[op])) for op in following}
