"""Shapes, buffers and the version string."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ._base import Object
from ._enums import DataType, data_type, numpy_type


def extents(shape: Iterable[Any]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, not {shape!r}.") from None


class Dims:
    MAX_DIMS = 8
    """TensorRT's limit, which is not enforced."""
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, shape: Iterable[int] = ()) -> None:
        self._extents: list[int] | None = list(extents(shape))

    @staticmethod
    def _of(shape: Iterable[int | None] | None) -> Dims:
        """None stands for a dynamic dim, or for the rank of -1 that marks a failure."""
        dims = Dims()
        dims._extents = None if shape is None else [-1 if extent is None else extent for extent in shape]
        return dims

    def _valid(self) -> list[int]:
        if self._extents is None:
            raise ValueError("these Dims have rank -1: the tensor or its rank is not known. See the log.")
        return self._extents

    def __len__(self) -> int:
        return len(self._valid())

    def __iter__(self) -> Iterator[int]:
        return iter(self._extents or ())  # As in TensorRT, only their length is an error where the rank is -1.

    def __getitem__(self, index: Any) -> Any:
        return tuple(self._valid()[index]) if isinstance(index, slice) else self._valid()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        self._valid()[index] = extents(value) if isinstance(index, slice) else operator.index(value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dims):
            return self._extents == other._extents
        return self._extents == list(other) if isinstance(other, (tuple, list)) else NotImplemented

    def __repr__(self) -> str:
        return "(rank -1)" if self._extents is None else repr(tuple(self._extents))


class _FixedRank(Dims):
    _RANK = 0

    def __init__(self, *shape: Any) -> None:
        super().__init__(shape[0] if len(shape) == 1 else shape or [0] * self._RANK)
        if len(self) != self._RANK:
            raise ValueError(f"{type(self).__name__} takes {self._RANK} dims, not {len(self)}.")


class Dims2(_FixedRank):
    _RANK = 2


class Dims3(_FixedRank):
    _RANK = 3


class Dims4(_FixedRank):
    _RANK = 4


class DimsHW(Dims2):
    h = property(lambda self: self[0], lambda self, value: self.__setitem__(0, value))
    w = property(lambda self: self[1], lambda self, value: self.__setitem__(1, value))


class Permutation(Dims):
    """Axes after those that it names stay where they are."""

    def __init__(self, order: Iterable[int] = ()) -> None:
        given = extents(order)
        super().__init__([*given, *range(len(given), self.MAX_DIMS)])

    def _order(self, rank: int) -> list[int]:
        order = [*self, *range(len(self), rank)][:rank]
        if sorted(order) != list(range(rank)):
            raise ValueError(f"{tuple(order)} is no permutation of {rank} axes")
        return order


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class IHostMemory(bytes, Object):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)

    def __repr__(self) -> str:
        return f"<IHostMemory of {len(self)} bytes>"

    __str__ = __repr__


class Weights(Object):
    """`Weights(array)`, `Weights(type)` for none, or `Weights(type, pointer, count)`."""

    def __init__(self, a: Any = DataType.FLOAT, ptr: int = 0, count: int = 0) -> None:
        self._address = ptr if count else None
        self._array = np.empty(0, numpy_type(a)) if isinstance(a, DataType) else np.asarray(a)
        self.dtype = data_type(self._array.dtype, "the weights")
        self.size = count or self._array.size
        self.nbytes = self.size * self._array.itemsize

    def __len__(self) -> int:
        return self.size

    def numpy(self) -> np.ndarray[Any, Any]:
        from ._native import read_anywhere

        if self._address is None:
            return self._array.reshape(-1)
        if self.dtype.itemsize < 1:
            raise TypeError(f"weights of {self.dtype} cannot be given by address. Give an array of ml_dtypes' type.")
        return read_anywhere(self._address, (self.size,), self._array.dtype)


def _by_number(compare: Callable[[Any, Any], bool]) -> Callable[[str, str], bool]:
    return lambda *versions: compare(*([*map(int, re.findall(r"[0-9]+", text))] for text in versions))


class Version(str):
    """Orders by number, since scripts compare it with text such as "8.6"."""

    __lt__, __le__ = _by_number(operator.lt), _by_number(operator.le)
    __gt__, __ge__ = _by_number(operator.gt), _by_number(operator.ge)
