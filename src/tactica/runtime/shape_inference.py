"""What a call will need, worked out from its shapes without running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tactica.errors import ShapeError
from tactica.ir import sizes
from tactica.ir.interface import Example
from tactica.ir.sizes import Expr, Size
from tactica.ir.values import Values
from tactica.plan.plan import Block, Branch, Plan, Segment

from .binding import Layout, Unmet
from .loading import Loaded
from .plans import PlanSet, symbols_of

_NO_REAL_BOUND = 2**31 - 1


@dataclass(frozen=True)
class InferredShapes:
    shapes: dict[str, tuple[int | None, ...]]
    """Of each output, with None for a dim that depends on the data."""
    bounds: dict[str, tuple[int | None, ...]]
    """The most that each dim can be, with None where nothing limits it."""
    segments: list[tuple[Plan, Segment, Values]]
    """The segments that are sure to run at known sizes."""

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
        self.symbols = symbols_of(plan, example, example.values)
        self.values = Values(self.symbols)
        self.segments: list[tuple[Plan, Segment, Values]] = []

    def bound(self, size: Size) -> int | None:
        if (exact := self.values.known(size)) is not None:
            return exact
        return sizes.hi(size) if sizes.hi(size) < _NO_REAL_BOUND else None

    def block(self, block: Block) -> None:
        for item in block.items:
            if isinstance(item, Segment):
                self._segment(item)
            elif isinstance(item, Branch) and (condition := self.values.known(item.condition)) is not None:
                taken = item.then if condition else item.otherwise
                self.block(taken)
                for outer, inner in zip(item.outputs, taken.outputs, strict=True):
                    self._adopt(self.plan.buffers[outer].shape, self.plan.buffers[inner].shape)

    def _segment(self, segment: Segment) -> None:
        for need in segment.constraints:
            if self.values.known(need.condition) == 0 and None not in map(self.values.known, need.subjects):
                raise Unmet(need, self.values)
        if all(symbol in self.symbols for symbol in segment.symbols):
            self.segments.append((self.plan, segment, self.values))

    def _adopt(self, outer: Sequence[Size], inner: Sequence[Size]) -> None:
        for extent, actual in zip(outer, map(self.values.known, inner), strict=False):
            if actual is not None and isinstance(extent, Expr) and extent.atom and extent.atom.kind == "symbol":
                self.symbols[extent.atom.args[0]] = actual


def infer_shapes(
    plans: PlanSet, shapes: Mapping[str, Sequence[int]], values: Mapping[str, Sequence[int]]
) -> InferredShapes:
    """Raises what a run with these shapes would.

    `values` is for the inputs whose values decide shapes. Those that it lacks count as data, unless no plan can be
    chosen without them.
    """
    if missing := [spec.name for spec in plans.inputs if spec.name not in shapes]:
        raise ShapeError(f"the shape of input {missing[0]!r} is missing.")
    example = Example(
        {spec.name: tuple(shapes[spec.name]) for spec in plans.inputs},
        _Given({name: tuple(given) for name, given in values.items()}),
    )

    def attempt(loaded: Loaded) -> InferredShapes:
        plan, walk = loaded.plan, _Walk(loaded.plan, example)
        walk.block(plan.body)
        outputs = {spec.name: plan.buffers[at].shape for spec, at in zip(plan.outputs, plan.body.outputs, strict=True)}
        return InferredShapes(
            {name: tuple(map(walk.values.known, shape)) for name, shape in outputs.items()},
            {name: tuple(map(walk.bound, shape)) for name, shape in outputs.items()},
            walk.segments,
        )

    return plans.select(example, attempt)
