"""What a layer writes its ONNX nodes with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tactica.importer.ops.quantized import INTERNAL
from tactica.importer.ops.vendor.catalog import DOMAIN as PLUGIN_DOMAIN

from .._model import Facts

OPSETS = {"": 23, INTERNAL: 1, PLUGIN_DOMAIN: 1}
Array = np.ndarray[Any, Any]


class Value(str):
    """The name of a layer's input, which knows its type and its shape. A dynamic dim is None."""

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    rank: int

    def __new__(cls, name: str, facts: Facts) -> Value:
        value = super().__new__(cls, name)
        if facts.shape is None:
            raise ValueError(f"the rank of its input {name!r} is not known")
        value.dtype, value.shape, value.rank = facts.dtype, facts.shape, len(facts.shape)
        return value


def type_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name


def widest(dtypes: Iterable[np.dtype[Any]]) -> np.dtype[Any]:
    """Layers may mix widths, but not integers with floats."""
    kinds = list(dict.fromkeys(dtypes))
    if len({(is_float(kind), kind.kind == "b") for kind in kinds}) > 1:
        raise ValueError(f"its inputs are {' and '.join(kind.name for kind in kinds)}; add a cast")
    is_16_bit_mix = len(kinds) > 1 and is_float(kinds[0]) and all(kind.itemsize <= 2 for kind in kinds)
    return np.dtype(np.float32) if is_16_bit_mix else max(kinds, key=lambda kind: kind.itemsize)


class Writer:
    """`w.Relu(x)` adds a node, with attributes as keywords, and gives the name of its output."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Array] = {}
        self.label = ""
        """The name of the layer, which all its nodes take."""
        self._taken = dict.fromkeys(taken, 0)

    def __getattr__(self, operator: str) -> Any:
        if not operator[0].isupper():
            raise AttributeError(operator)
        return lambda *inputs, **attributes: self.node(operator, inputs, **attributes)[0]

    def unique(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._taken[stem] += 1
            name = f"{stem} {self._taken[stem]}"
        self._taken[name] = 0
        return name

    def node(
        self, operator: str, inputs: Sequence[str | None], outputs: int = 1, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [self.unique(f"{self.label}/{operator}") for _ in range(outputs)]
        given = [str(name or "") for name in inputs]
        self.nodes.append(helper.make_node(operator, given, names, self.label, domain=domain or None))
        self.attributes(attributes)
        return names

    def attributes(self, attributes: Mapping[str, Any]) -> None:
        """Give them to the last node."""
        for key, value in attributes.items():
            if value is not None:
                kind = onnx.AttributeProto.INTS if isinstance(value, list) else None
                self.nodes[-1].attribute.append(helper.make_attribute(key, value, attr_type=kind))

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        return self.Constant(value=numpy_helper.from_array(np.array(value, dtype)))

    def weight(self, owner: str, role: str, array: Array, shape: Sequence[int], dtype: Any = None) -> str:
        """A constant that a refit can replace. One dim of `shape` may be -1."""
        known = abs(math.prod(shape))
        if array.size != known and not (-1 in shape and known and array.size % known == 0):
            raise ValueError(f"it has {array.size} {role.lower() or 'constant'} weights, for the shape {tuple(shape)}")
        name = self.unique(f"{owner} {role}".rstrip())
        self.weights[name] = array.reshape(shape).astype(dtype or array.dtype, copy=False)
        return name

    def cast(self, x: Value, dtype: Any) -> str:
        return x if x.dtype == dtype else self.Cast(x, to=type_code(dtype))

    def alike(self, *values: Value) -> list[str]:
        dtype = widest(value.dtype for value in values)
        return [self.cast(value, dtype) for value in values]

    def integers(self, given: Value | None, otherwise: Any = None) -> str:
        """An input as int64, or in its absence the attribute that it overrides."""
        if given is not None and is_float(given.dtype):
            raise ValueError(f"its input {given!r} must hold integers, not {given.dtype.name}")
        return self.constant(list(otherwise)) if given is None else self.cast(given, np.int64)

    def reshape(self, x: str, *parts: int | str) -> str:
        """A part is a dim, or the name of a list of dims."""
        pieces = [self.constant([part]) if isinstance(part, int) else part for part in parts]
        return self.Reshape(x, self.Concat(*pieces, axis=0) if pieces else self.constant([]), allowzero=1)

    def dims(self, x: str, start: int, end: int | None = None) -> str:
        return self.Shape(x, start=start, end=end)

    def transpose(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == list(range(len(order))) else self.Transpose(x, perm=list(order))

    def untranspose(self, x: str, order: Sequence[int]) -> str:
        return self.transpose(x, np.argsort(order).tolist())

    def unsqueeze(self, x: str, axes: Iterable[int]) -> str:
        return self.Unsqueeze(x, self.constant(listed)) if (listed := list(axes)) else x

    def sample(self, x: str, *inputs: str | None, mode: str) -> str:
        return self.node("Sample", [x, *inputs], domain=INTERNAL, mode=mode)[0]

    def checked(self, x: str, condition: str, message: str) -> str:
        return self.node("Assert", [x, condition], domain=INTERNAL, message=message)[0]


def axes_of(mask: int, rank: int) -> list[int]:
    if mask < 0 or mask >> rank:
        raise ValueError(f"its axes are the bit mask {mask:#b}, which does not fit rank {rank}")
    return [axis for axis in range(rank) if mask >> axis & 1]


def axis_of(mask: int, rank: int) -> int:
    if len(axes := axes_of(mask, rank)) != 1:
        raise ValueError(f"its axes must be a mask of one bit, such as 1 << {max(rank - 1, 0)}, not {mask:#b}")
    return axes[0]


def channel_axis(rank: int) -> int:
    """The axis that layers work along until they are told another."""
    return max(rank - 3, 0)
