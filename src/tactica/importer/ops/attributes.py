"""Checks of attributes and sizes that many operators share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tactica.importer.builder import Builder
from tactica.ir import sizes
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

_T = TypeVar("_T")


def one_of(given: Any, what: str, meanings: Mapping[Any, _T]) -> _T:
    """What an attribute's value stands for."""
    check_among(given, what, list(meanings))
    return meanings[given]


def check_among(given: Any, what: str, allowed: Sequence[Any]) -> None:
    if given not in allowed:
        raise ValueError(f"its {what} is {given!r}, but must be one of {', '.join(map(repr, allowed))}")


def check_rank(x: Tensor, what: str, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ValueError(f"its {what} must have rank {' or '.join(map(str, ranks))}, not {x.rank}")


def check_shape(g: Builder, x: Tensor | None, what: str, *shape: Size) -> None:
    if x is None:  # An optional input that was left out.
        return
    check_rank(x, what, len(shape))
    for axis, (extent, needed) in enumerate(zip(x.shape, shape, strict=True)):
        g.same(extent, needed, f"the size of its {what} on axis {axis} and the one that its other inputs imply")


def only(g: Builder, x: Tensor, what: str) -> Scalar:
    """The element of a tensor that must have just one."""
    g.require(sizes.eq(x.numel, 1), f"its {what} to be one number, not {{}}", x.numel)
    return x[(0,) * x.rank]


def evenly(g: Builder, total: Size, parts: Size, what: str) -> Size:
    """The size of each of so many equal parts."""
    need = f"its {{}} {what} to split into {{}} equal parts"
    g.require(sizes.ge(parts, 1), need, total, parts)
    g.require(sizes.eq(total % parts, 0), need, total, parts)
    return total // parts


def positive(g: Builder, size: Size, what: str) -> Size:
    g.require(sizes.ge(size, 1), f"its {what} to be at least 1, not {{}}", size)
    return sizes.maximum(size, 1)
