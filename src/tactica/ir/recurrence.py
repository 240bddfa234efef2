"""A recurrent layer as one operation. Its cell is scalar code, so that one kernel serves RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tactica.ir import scalars
from tactica.ir.dtypes import F32, DType
from tactica.ir.ops import Op
from tactica.ir.primitives import Operation
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape
from tactica.ir.tensors import Tensor

MAX_HIDDEN = 1536
"""The most hidden units whose state fits in the shared memory of every card."""


def state(number: int) -> Scalar:
    return scalars.operand(f"state{number}", F32)


def product(gate: int) -> Scalar:
    return scalars.operand(f"product{gate}", F32)


class Stage(NamedTuple):
    """Multiplies the state `source` by the weights of some gates, and then gives all states their next values."""

    source: int
    gates: range
    updates: tuple[Scalar, ...]
    """They may use each `state` as it was before, and the `product` of each of these gates."""


@dataclass(frozen=True)
class Recurrence(Operation):
    """Each unit of each item and direction holds a few float32 states. Each step takes them through the stages, where

    product(gate) = sum over k of weights[direction, gate * hidden + unit, k] * source[direction, item, k]
    """

    shape: Shape
    """The steps, directions, batch and hidden units. The directions and the units are numbers."""
    variables: Shape
    initial: tuple[Scalar, ...]
    stages: tuple[Stage, ...]
    time: Scalar
    """The position in the first output of what a step gives. No two steps have the same."""
    results: tuple[Scalar, ...]
    """Of the states: what each step gives, and then what the further outputs hold after the last."""

    @property
    def gates(self) -> int:
        return self.stages[-1].gates.stop

    def bodies(self) -> list[Scalar]:
        return [*self.initial, *(value for stage in self.stages for value in stage.updates), self.time, *self.results]

    def mapped(self, change: Callable[[Scalar], Scalar]) -> Recurrence:
        initial, results = (tuple(map(change, values)) for values in (self.initial, self.results))
        stages = tuple(stage._replace(updates=tuple(map(change, stage.updates))) for stage in self.stages)
        return replace(self, initial=initial, stages=stages, time=change(self.time), results=results)


@dataclass(eq=False, kw_only=True)
class RecurrentLayer(Op):
    """Its first output is [time, item, direction, unit], and the others are [direction, item, unit]."""

    recurrence: Recurrence
    weights: Tensor
    operand_storage: DType | None = None
    """The type in which it multiplies, where a pass has chosen one."""
    operand_names = ("weights",)

    def bodies(self) -> list[Scalar]:
        return self.recurrence.bodies()

    def map_bodies(self, change: Callable[[Scalar], Scalar]) -> None:
        if (changed := self.recurrence.mapped(change)) != self.recurrence:
            self.recurrence = changed
