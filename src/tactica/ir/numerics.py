"""What each scalar operation means, in NumPy. The renderers implement the same table."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tactica.ir import dtypes
from tactica.ir.dtypes import DType


def _is_float(x: Any) -> bool:
    return np.asarray(x).dtype.kind == "f"


def _divide(a: Any, b: Any) -> Any:
    """Integers truncate, and give 0 for a divisor of 0."""
    return a / b if _is_float(a) else (a - np.fmod(a, b)) // b


def _power(a: Any, b: Any) -> Any:
    if _is_float(a):
        return np.power(a, b)
    magnitude = np.power(a, np.abs(b))
    return np.where((b < 0) & (np.abs(a) != 1), np.zeros_like(magnitude), magnitude)


def _erf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), dtype=np.asarray(x).dtype)


def _complex(real: Any, imaginary: Any) -> Any:
    """Without arithmetic, which would turn an infinite part into NaN."""
    pairs = np.stack(np.broadcast_arrays(real, imaginary), -1)
    return np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0]


def _cast(x: np.ndarray, dtype: DType) -> Any:
    if dtype.is_integer and dtype.bits < 32:
        x = x.astype(np.int32)  # So that narrow integers wrap, whatever they come from.
    elif dtype.is_float and dtype.bits < 32:
        x = x.astype(np.float32)  # The renderers round in two steps as well.
    return x.astype(dtype.numpy)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod, "pow": _power,
    "max": np.maximum, "min": np.minimum, "neg": np.negative, "abs": np.abs,
    "lt": np.less, "le": np.less_equal, "eq": np.equal, "select": np.where,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert,
    "shl": np.left_shift, "shr": np.right_shift,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "sqrt": np.sqrt, "erf": _erf,
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p, "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin, "cos": np.cos, "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan,
    "sinh": np.sinh, "cosh": np.cosh, "tanh": np.tanh, "asinh": np.arcsinh, "acosh": np.arccosh, "atanh": np.arctanh,
    "complex": _complex, "real": np.real, "imag": np.imag,
    # A product that is rounded before it is used, never contracted into a fused multiply-add.
    "exact_mul": np.multiply,
    # The same value, of which a faster form of some operation assumes that it is finite. A store checks that.
    "finite": np.positive,
}  # fmt: skip


def apply(op: str, dtype: DType, *args: Any) -> Any:
    """One operation on values held in their compute types."""
    with np.errstate(all="ignore"):
        if op == "cast":
            result = _cast(np.asarray(args[0]), dtype)
        elif op == "bitcast":
            result = np.asarray(args[0]).view(dtype.numpy)
        else:
            result = OPERATIONS[op](*args)
        return np.asarray(result).astype(dtype.compute.numpy, copy=False)


def evaluate_tree(tree: tuple[Any, ...], value_of: Callable[[Any], int]) -> Any:
    """Float arithmetic on sizes, in the model's own types and order.

    A tree is (op, type name, *subtrees), ("const", type name, hex text) or ("size", type name, size).
    """
    op, dtype = tree[0], dtypes.named(tree[1])
    if op == "size":
        return np.asarray(value_of(tree[2])).astype(dtype.compute.numpy)
    if op == "const":
        return np.asarray(float.fromhex(tree[2]) if dtype.is_float else int(tree[2]), dtype.compute.numpy)
    return apply(op, dtype, *(evaluate_tree(child, value_of) for child in tree[2:]))


def tree_sizes(tree: tuple[Any, ...]) -> list[Any]:
    if tree[0] in ("size", "const"):
        return [tree[2]] * (tree[0] == "size")
    return [size for child in tree[2:] for size in tree_sizes(child)]


def map_tree(tree: tuple[Any, ...], change: Callable[[Any], Any]) -> tuple[Any, ...]:
    """The same tree over other sizes."""
    if tree[0] == "size":
        return (tree[0], tree[1], change(tree[2]))
    return tuple(tree) if tree[0] == "const" else (tree[0], tree[1], *(map_tree(c, change) for c in tree[2:]))
