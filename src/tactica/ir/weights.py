"""Weights that notice when a build looks at their values, since only the others can be replaced afterwards."""

from __future__ import annotations

from typing import Any

import numpy as np


class Weight(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for an array. Any use but that of its shape and type counts as reading it."""

    def __init__(self, array: np.ndarray, is_parameter: bool = False) -> None:
        self._array = array
        self.shape, self.dtype, self.size, self.ndim = array.shape, array.dtype, array.size, array.ndim
        self.nbytes, self.itemsize = array.nbytes, array.itemsize
        self.is_parameter = is_parameter
        """Whether training changes it, so that it stays out of kernels' source even if it has one element."""
        self.was_read = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.was_read = True
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Weight) else x for x in args), **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __len__(self) -> int:
        return len(self._array)

    def __bool__(self) -> bool:
        return bool(np.asarray(self))

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())


def unnoticed(data: Any) -> np.ndarray:
    """A constant's values, for a use that stays right when they are replaced."""
    return data._array if isinstance(data, Weight) else data


def is_foldable(data: Any) -> bool:
    """Whether a constant belongs in the source of the kernels that read it."""
    return bool(data.size == 1) and not (isinstance(data, Weight) and data.is_parameter)


def same_values(a: np.ndarray, b: np.ndarray) -> bool:
    """Bit for bit, so that NaN equals itself and 0 is not -0."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return a is b or (a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes())
