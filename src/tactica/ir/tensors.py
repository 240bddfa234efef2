"""The values of a graph, with all that the passes decide about them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F16, F32, DType
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Shape, Size
from tactica.ir.weights import is_foldable

if TYPE_CHECKING:
    from tactica.ir.ops import Op

_numbering = threading.local()


def restart_numbering() -> None:
    """Number tensors and variables from zero, so that a build does not depend on those before it."""
    _numbering.counter = itertools.count()


def next_number() -> int:
    if not hasattr(_numbering, "counter"):
        restart_numbering()
    return next(_numbering.counter)


class Phase(IntEnum):
    """When a tensor is computed: once at load, once for each shape, or in every run."""

    WEIGHTS = 0
    SHAPE = 1
    RUN = 2


@dataclass(frozen=True)
class Place:
    """Part of another tensor's memory, from `start` on one axis."""

    whole: Tensor
    axis: int = 0
    start: Size = 0


@dataclass(eq=False, repr=False)
class Tensor:
    """A value of the graph. The importer gives its type and shape, and the passes decide how it lies in memory."""

    dtype: DType
    shape: Shape
    name: str = ""
    """Its name in the model, if it has one."""
    data: np.ndarray | None = None
    """The value of a constant."""
    order: int = field(default_factory=next_number)

    producer: Op | None = field(default=None, init=False)
    """The operation that computes it. See `Graph.editing`."""
    _users: dict[Op, None] = field(default_factory=dict, init=False)
    phase: Phase = field(default=Phase.RUN, init=False)
    storage: DType | None = field(default=None, init=False)
    """The type of its elements in memory, where a pass has chosen one."""
    inner_axis: int | None = field(default=None, init=False)
    """The axis that is contiguous in memory, where a pass has chosen one. The others keep their order."""
    place: Place | None = field(default=None, init=False)
    """Where it lies, if it has no memory of its own."""
    is_stored: bool = field(default=False, init=False)
    """Whether something needs it in memory, so that it cannot be fused away."""
    is_plain: bool = field(default=False, init=False)
    """Whether it must be in memory, row-major and in its own type, as the host and primitives expect."""
    is_finite: bool = field(default=False, init=False)
    """Whether it is known to hold no infinity while the model's inputs hold none."""
    is_checked_by_reader: bool = field(default=False, init=False)
    """Whether the GEMM that reads it reports its overflow, so that its store need not."""

    def __post_init__(self) -> None:
        if self.data is not None:
            self.phase = Phase.WEIGHTS

    def __repr__(self) -> str:
        return f"t{self.order}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def users(self) -> list[Op]:
        """The operations that read it, with the graph's `Return` if it is an output. See `Graph.editing`."""
        return list(self._users)

    @property
    def whole(self) -> Tensor:
        """The tensor whose memory holds this one."""
        return self.place.whole if self.place else self

    @property
    def stored_as(self) -> DType:
        return self.whole.storage or self.dtype

    @property
    def is_narrowed(self) -> bool:
        """Whether it can overflow where the model does not, unlike a tensor that is float16 in the model."""
        return self.dtype is F32 and self.stored_as is F16

    @property
    def axis_order(self) -> list[int]:
        """Its axes from the outermost in memory to the innermost."""
        inner = self.whole.inner_axis
        return sorted(range(self.rank), key=lambda axis: axis == inner)

    @property
    def strides(self) -> Shape:
        shape, order = list(self.shape), self.axis_order
        if self.rank and self.place:
            shape[self.place.axis] = self.whole.shape[self.place.axis]
        strides = sizes.contiguous_strides([shape[axis] for axis in order])
        return tuple(strides[order.index(axis)] for axis in range(self.rank))

    def address(self, indices: Sequence[Size]) -> Size:
        """The position of an element in the memory of `whole`."""
        strides, place = self.strides, self.place
        return sizes.dot(indices, strides) + (place.start * strides[place.axis] if place and strides else 0)

    def __getitem__(self, indices: Size | Sequence[Size]) -> Scalar:
        return self.masked(indices if isinstance(indices, Sequence) else (indices,), 1)

    def masked(self, indices: Sequence[Size], mask: Size) -> Scalar:
        """The element at `indices` where the condition `mask` holds, else zero."""
        if len(indices) != self.rank:
            raise ValueError(f"it needs a tensor of rank {len(indices)}, but got one of shape {list(self.shape)}")
        if self.data is not None and is_foldable(self.data):
            return scalars.select(mask, scalars.const(self.data.item(), self.dtype), 0)
        return scalars.load(self, indices, 0 if 0 in self.shape else mask)
