"""What a call will need, worked out from its shapes without running it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tactica.errors import ShapeError
from tactica.ir import sizes
from tactica.ir.interface import UNLIMITED, Example
from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.plan import Block, Branch, Plan, Segment

from .binding import Layout, Unmet
from .loading import Loaded
from .plans import PlanSet, symbols_of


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


class _Given(dict[str, tuple[int, ...]]):
    def __missing__(self, name: str) -> tuple[int, ...]:
        raise ValuesNeeded(f"the values of input {name!r} decide shapes, so they must be given first.")


def _sure_segments(plan: Plan, block: Block, symbols: dict[str, int]) -> Iterator[Segment]:
    """Those that will run at known sizes. `symbols` gains the dims of the branches that they decide."""
    known = (values := Values(symbols)).known
    for item in block.items:
        if isinstance(item, Segment):
            for need in item.constraints:
                if known(need.condition) == 0 and None not in map(known, need.subjects):
                    raise Unmet(need, values)
            if all(symbol in symbols for symbol in item.symbols):
                yield item
        elif isinstance(item, Branch) and (condition := known(item.condition)) is not None:
            taken = item.then if condition else item.otherwise
            yield from _sure_segments(plan, taken, symbols)
            for outer, inner in zip(item.outputs, taken.outputs, strict=True):
                for extent, actual in zip(plan.buffers[outer].shape, plan.buffers[inner].shape, strict=False):
                    if (symbol := sizes.as_symbol(extent)) and (value := known(actual)) is not None:
                        symbols[symbol.args[0]] = value


def _bound(size: Size, values: Values) -> int | None:
    if (exact := values.known(size)) is not None:
        return exact
    return sizes.hi(size) if sizes.hi(size) < UNLIMITED else None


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
        plan, symbols = loaded.plan, symbols_of(loaded.plan, example, example.values)
        sized = Values(symbols)
        segments = [(plan, segment, sized) for segment in _sure_segments(plan, plan.body, symbols)]
        outputs = {spec.name: plan.buffers[at].shape for spec, at in zip(plan.outputs, plan.body.outputs, strict=True)}
        return InferredShapes(
            {name: tuple(map(sized.known, shape)) for name, shape in outputs.items()},
            {name: tuple(_bound(size, sized) for size in shape) for name, shape in outputs.items()},
            segments,
        )

    return plans.select(example, attempt)
