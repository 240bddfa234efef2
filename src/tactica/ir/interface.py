"""What goes into an engine and comes out of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tactica.errors import ShapeError
from tactica.ir.constraints import format_shape
from tactica.ir.dtypes import DType
from tactica.text import format_dims

Range: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The min, opt and max of a shape, or of a tensor's values."""

DimRange: TypeAlias = tuple[int, int, int]
UNLIMITED = 2**31 - 1
"""As the max of a dim, it says that the opt is only a guess."""

MAX_VALUES = 64
"""The most elements that an input may have if its values decide shapes."""


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None
    """None for a dynamic dim, or for the whole shape where even the rank is unknown."""

    @property
    def dims(self) -> str:
        return "any shape" if self.shape is None else format_shape(["?" if n is None else n for n in self.shape])


def check_names(names: Iterable[str], specs: Sequence[TensorSpec], source: str, more: str = "") -> None:
    known = {spec.name for spec in specs}
    if unknown := [name for name in names if name not in known]:
        raise ShapeError(f"{source} names {unknown[0]!r}, which is not an input. {listed_inputs(specs)}{more}")


def listed_inputs(specs: Sequence[TensorSpec]) -> str:
    listed = ", ".join(f"{spec.name!r} ({spec.dtype} {format_dims(spec.shape)})" for spec in specs)
    return f"The model's inputs are: {listed or 'none'}."


@dataclass(frozen=True)
class Profile:
    shapes: dict[str, Range] = field(default_factory=dict)
    values: dict[str, Range] = field(default_factory=dict)
    dims: dict[str, tuple[DimRange | None, ...]] = field(default_factory=dict)
    """By axis, for the inputs of which only some dims have a range."""
    usual: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shapes to tune for, of inputs that take any size."""

    def by_axis(self) -> dict[str, tuple[DimRange | None, ...]]:
        """The ranges of `shapes` and `dims` in one form."""
        return {name: tuple(zip(*three, strict=True)) for name, three in self.shapes.items()} | self.dims


@dataclass(frozen=True)
class Example:
    """One call, for which a plan must hold. Float values are given as the bits of their float64 form."""

    shapes: dict[str, tuple[int, ...]]
    values: dict[str, tuple[int, ...]]
