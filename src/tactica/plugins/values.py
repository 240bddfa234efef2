"""The tensors that a plugin's function works with while an engine is built, and the operators on them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from tactica.errors import PluginError
from tactica.importer import ops as _registered  # noqa: F401
from tactica.importer import registry
from tactica.importer.builder import Builder
from tactica.ir import dtypes, scalars
from tactica.ir.dtypes import F32, I64, DType
from tactica.ir.sizes import Expr, Shape, Size
from tactica.ir.tensors import Tensor

OPSET = 21
builder: ContextVar[Builder] = ContextVar("builder")
_BUILT_IN = {op_type: dict(forms) for (domain, op_type), forms in registry.LOWERINGS.items() if not domain}
"""As they are before any plugin takes the place of one."""


def current() -> Builder:
    try:
        return builder.get()
    except LookupError:
        raise PluginError("tactica.ops works only inside a plugin's function, while an engine is built.") from None


def _method(op_type: str, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: call(op_type, *(operands[::-1] if swapped else operands))


class Value:
    """A tensor that has a type and a shape, and no elements until the engine runs. It does arithmetic as arrays do."""

    __array_ufunc__ = None  # So that `array * value` comes here.

    def __init__(self, tensor: Tensor, is_filled: bool = True) -> None:
        self._tensor, self._is_filled = tensor, is_filled

    @property
    def shape(self) -> Shape:
        """A dynamic dim is a symbol, on which +, -, *, // and % work."""
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        return self._tensor.rank

    @property
    def size(self) -> Size:
        return self._tensor.numel

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._tensor.dtype.numpy

    def astype(self, dtype: Any) -> Value:
        return Value(current().cast(filled(self), _element_type(dtype)))

    def __repr__(self) -> str:
        return f"Value({self.dtype}{list(self.shape)})"

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no elements until the engine runs, so use ops.Where in place of `if`")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a tensor has no elements until the engine runs; for NumPy code, use form='numpy'")

    def __eq__(self, other: object) -> Any:
        return call("Equal", self, other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other)

    __add__, __radd__ = _method("Add"), _method("Add", True)
    __sub__, __rsub__ = _method("Sub"), _method("Sub", True)
    __mul__, __rmul__ = _method("Mul"), _method("Mul", True)
    __truediv__, __rtruediv__ = _method("Div"), _method("Div", True)
    __pow__, __rpow__ = _method("Pow"), _method("Pow", True)
    __matmul__, __rmatmul__ = _method("MatMul"), _method("MatMul", True)
    __neg__, __abs__, __invert__, __and__, __or__ = map(_method, ("Neg", "Abs", "Not", "And", "Or"))
    __lt__, __le__, __gt__, __ge__ = map(_method, ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"))


def filled(value: Any) -> Tensor:
    if not isinstance(value, Value):
        raise TypeError(f"it gives a {type(value).__name__} where a tensor is needed")
    if not value._is_filled:
        raise ValueError("it uses a tensor from ops.empty that no kernel has filled")
    return value._tensor


def _element_type(dtype: Any) -> DType:
    found = dtypes.from_numpy(dtype)
    if found is None or found is dtypes.OBJECT:
        raise TypeError(f"the element type {np.dtype(dtype)} is not supported")
    return found


def empty(shape: Sequence[Size | None], dtype: Any) -> Value:
    """A result that `launch` will fill, or that a NumPy form gives. There, None is a dim that the data decides."""
    g = current()
    dims = (g.symbols.fresh() if n is None else g.dim(n if isinstance(n, Expr) else operator.index(n)) for n in shape)
    return Value(Tensor(_element_type(dtype), tuple(dims)), is_filled=False)


def constant(value: Any, dtype: Any = None) -> Value:
    """A number, a dim, a list of those or an array, as a tensor. Python's floats become float32."""
    g, wanted = current(), None if dtype is None else _element_type(dtype)
    items = value if isinstance(value, (list, tuple)) else [value]
    if any(isinstance(item, Expr) for item in items):
        elements = [scalars.lift(item, wanted or I64) for item in items]
        return Value(g.from_elements([len(items)] if items is value else [], elements, wanted or I64))
    array = np.array(value)
    if wanted is None and not isinstance(value, (np.ndarray, np.generic)):
        wanted = I64 if array.dtype.kind == "i" or not array.size else F32 if array.dtype.kind == "f" else None
    if wanted and not wanted.is_float and not np.array_equal(array.astype(wanted.numpy), array):
        raise TypeError(f"{value!r} meets a tensor of {wanted}, which cannot hold it; convert that with `astype`")
    return Value(g.constant(array, wanted))


def _inputs(op_type: str, given: Sequence[Any]) -> list[Tensor | None]:
    """A number takes the type of the tensors that the standard requires it to match."""
    formal = onnx.defs.get_schema(op_type, OPSET).inputs if onnx.defs.has(op_type, OPSET) else []
    groups = [formal[min(at, len(formal) - 1)].type_str if formal else "" for at in range(len(given))]
    types = {group: value.dtype for group, value in zip(groups, given, strict=True) if isinstance(value, Value)}
    return [
        None if value is None else filled(value if isinstance(value, Value) else constant(value, types.get(group)))
        for group, value in zip(groups, given, strict=True)
    ]


def call(op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
    g, forms = current(), _BUILT_IN.get(op_type, {})
    if not forms:
        raise ValueError(f"tactica.ops has no operator {op_type!r}")
    since = max((version for version in forms if version <= OPSET), default=min(forms))
    node, tensors = g.node, _inputs(op_type, inputs)
    g.node = replace(node, op_type=op_type, opset=max(OPSET, since), outputs=(True,) * outputs)
    try:
        results = forms[since](g, *tensors, **attributes)
    finally:
        g.node = node
    values = tuple(map(Value, [results] if isinstance(results, Tensor) else results[:outputs]))
    return values[0] if outputs == 1 else values
