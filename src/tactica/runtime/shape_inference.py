"""What a call will need, worked out from its shapes without running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tactica.errors import ShapeError
from tactica.ir import constraints, sizes
from tactica.ir.interface import Example
from tactica.ir.sizes import Expr, Size
from tactica.ir.values import Values
from tactica.plan.plan import Block, Branch, Plan, Segment

from .binding import Layout, Unmet
from .context import Plans
from .executor import Loaded

_NO_REAL_BOUND = 2**31 - 1


@dataclass(frozen=True)
class Forecast:
    shapes: dict[str, tuple[int | None, ...]]
    """Of each output, with None for a dim that depends on the data."""
    bounds: dict[str, tuple[int | None, ...]]
    """The most that each dim can be, with None where nothing limits it."""
    segments: list[tuple[Plan, Segment, Values]]
    """Those that are sure to run at known sizes."""

    @property
    def arena_bytes(self) -> int:
        return max((Layout(*sized).arena_bytes for sized in self.segments), default=0)


class ValuesNeeded(ShapeError):
    """No plan can be chosen without the values of an input, which were not given."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the values of input {name!r} decide shapes, so they must be given first.")


class _Given(dict[str, tuple[int, ...]]):
    def __missing__(self, name: str) -> tuple[int, ...]:
        raise ValuesNeeded(name)


class _Walk:
    def __init__(self, plan: Plan, example: Example) -> None:
        self.plan = plan
        self.symbols = {
            symbol: (example.values if origin.is_value else example.shapes)[origin.input][origin.position]
            for symbol, origin in plan.origins.items()
            if not origin.is_value or origin.input in example.values
        }
        self.values = Values(self.symbols)
        self.segments: list[tuple[Plan, Segment, Values]] = []

    def known(self, size: Size) -> int | None:
        return self.values(size) if all(atom.args[0] in self.symbols for atom in sizes.free(size)) else None

    def bound(self, size: Size) -> int | None:
        if (exact := self.known(size)) is not None:
            return exact
        return sizes.hi(size) if sizes.hi(size) < _NO_REAL_BOUND else None

    def block(self, block: Block) -> None:
        for item in block.items:
            if isinstance(item, Segment):
                self._segment(item)
            elif isinstance(item, Branch) and (condition := self.known(item.condition)) is not None:
                taken = item.then if condition else item.otherwise
                self.block(taken)
                for outer, inner in zip(item.outputs, taken.outputs, strict=True):
                    self._adopt(self.plan.buffers[outer].shape, self.plan.buffers[inner].shape)

    def _segment(self, segment: Segment) -> None:
        for need in segment.constraints:
            if self.known(need.condition) == 0 and None not in map(self.known, need.subjects):
                raise Unmet(need, self.values)
        if all(symbol in self.symbols for symbol in segment.symbols):
            self.segments.append((self.plan, segment, self.values))

    def _adopt(self, outer: Sequence[Size], inner: Sequence[Size]) -> None:
        for extent, actual in zip(outer, map(self.known, inner), strict=False):
            if actual is not None and isinstance(extent, Expr) and extent.atom and extent.atom.kind == "symbol":
                self.symbols[extent.atom.args[0]] = actual


def forecast(plans: Plans, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[int]]) -> Forecast:
    """Raises what a run with these shapes would.

    `values` is for the inputs whose values decide shapes. Those that it lacks count as data, unless no plan can be
    chosen without them.
    """
    if missing := [port.name for port in plans.inputs if port.name not in shapes]:
        raise ShapeError(f"the shape of input {missing[0]!r} is missing.")
    example = Example(
        {port.name: tuple(shapes[port.name]) for port in plans.inputs},
        _Given({name: tuple(given) for name, given in values.items()}),
    )
    tried: list[tuple[Loaded, str]] = []
    while True:
        loaded = plans.select(example, tried)
        plan, walk = loaded.plan, _Walk(loaded.plan, example)
        try:
            walk.block(plan.body)
        except Unmet as unmet:
            reason = constraints.explain(unmet.constraint, unmet.values, plan.origins, example.shapes)
            if not unmet.constraint.assumed:
                raise ShapeError(reason) from None
            tried.append((loaded, reason.partition(" Change the inputs")[0]))
            continue
        outputs = {port.name: plan.buffers[at].shape for port, at in zip(plan.outputs, plan.body.outputs, strict=True)}
        return Forecast(
            {name: tuple(map(walk.known, shape)) for name, shape in outputs.items()},
            {name: tuple(map(walk.bound, shape)) for name, shape in outputs.items()},
            walk.segments,
        )
