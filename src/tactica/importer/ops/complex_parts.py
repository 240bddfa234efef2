"""Operators that are linear in their data, on complex tensors."""

from __future__ import annotations

from collections.abc import Callable

from tactica.importer.builder import Builder
from tactica.ir import scalars
from tactica.ir.tensors import Tensor


def by_parts(g: Builder, linear: Callable[..., Tensor], *data: Tensor) -> Tensor:
    """`linear(*data)`. Complex data goes through it twice, so it must find no new size at run time."""
    if not data[0].dtype.is_complex:
        return linear(*data)

    def of_part(which: int) -> Tensor:
        return linear(*(g.map(lambda value: scalars.parts(value)[which], z) for z in data))

    return g.map(scalars.complex_of, of_part(0), of_part(1))
