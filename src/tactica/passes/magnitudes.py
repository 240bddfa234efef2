"""Estimates how large float tensors get, taking the results of GEMMs and the model's float inputs to be near 1.

A guess that is too high costs speed in every run, and one that is too low is caught by the first run that overflows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F16
from tactica.ir.ops import LoopNest, Primitive
from tactica.ir.primitives import Scan
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.ir.weights import unnoticed

LARGE = 1000.0
"""Beyond it, an activation of 65 would overflow float16."""
TINY = 1e-4
"""Below it, float16 runs out of digits."""
NEAR_LIMIT = F16.largest / 4
"""A tensor that is known to get this large stays wide, since other inputs may take it further."""
_ANY_COUNT = 1e5
_ANY_BYTE = 128.0
_MAX_LOOKUPS = 10
_SQUASHING = {"sigmoid", "tanh", "erf", "sin", "cos", "asin", "acos", "atan", "asinh", "acosh", "atanh", "log", "log1p"}
_EXPLODING = {"exp", "expm1", "sinh", "cosh", "tan"}


class Kind(Enum):
    FIXED = auto()
    """It comes from weights, constants and sizes."""
    PLAIN = auto()
    STATISTIC = auto()
    """It comes from a reduction, so dividing by it normalizes."""
    INVERSE = auto()
    """One over a statistic."""
    OFFSET = auto()
    """A constant was added to keep it from zero, as in 1 + exp(x)."""


class Magnitude(NamedTuple):
    scale: float = 1.0
    """Infinite where nothing bounds it."""
    kind: Kind = Kind.PLAIN
    cause: str = ""
    """The node or weight at which it stopped being ordinary."""
    peak: float = 0.0
    """Of weights, their largest magnitude."""
    is_measured: bool = False
    """Whether its scale is that of a table's real values, and no guess."""

    @property
    def is_ordinary(self) -> bool:
        return self.scale == 0 or TINY <= self.scale <= LARGE


def _peak(array: np.ndarray) -> float:
    if array.dtype.kind == "V" or array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    return max(float(array.max(initial=0)), -float(array.min(initial=0)))


def finite_peak(array: np.ndarray) -> float:
    """The largest magnitude, leaving out NaN and the infinities, which every float type holds."""
    array = np.asarray(array)
    return peak if math.isfinite(peak := _peak(array)) else _peak(array[np.isfinite(array)])


def upper_bound(value: Scalar, lookups: int = _MAX_LOOKUPS) -> float:
    """The largest magnitude of sums and products of tables and counts. Infinite for any other value."""
    if value.op == "const":
        return abs(value.number)
    if not value.dtype.is_float:
        return _ANY_COUNT
    if value.op == "load" and (source := value.detail.source).data is not None:
        return _peak(np.asarray(unnoticed(source.data)))
    if value.op == "load" and isinstance(source.producer, LoopNest) and lookups > 0:
        return upper_bound(source.producer.body, lookups - 1)
    if value.op == "load" and isinstance(made := source.producer, Primitive) and isinstance(made.operation, Scan):
        summed = made.arguments[0]  # Positions are often the running sum of a mask.
        each = upper_bound(scalars.load(summed, [0] * summed.rank), lookups - 1) if lookups > 0 else math.inf
        return each * _bound(made.operation.length) if made.operation.combine == "add" else math.inf
    if value.op not in ("add", "sub", "neg", "abs", "cast", "mul"):
        return math.inf
    parts = [upper_bound(arg, lookups - 1) for arg in value.args] if lookups > 0 else [math.inf]
    return math.prod(parts) if value.op == "mul" else sum(parts)


def root_mean_square(weights: np.ndarray) -> float:
    flat = np.asarray(unnoticed(weights), np.float32).reshape(-1)
    return float(np.linalg.norm(flat)) / math.sqrt(max(flat.size, 1))


def of_source(tensor: Tensor) -> Magnitude:
    """Of an input or a constant. Trained weights keep activations ordinary, so only extreme ones count."""
    if tensor.data is None:  # Sound and depth use the whole of 16 bits. Wider integers are mostly masks and ids.
        is_sampled = tensor.dtype.is_integer and tensor.dtype.bits == 16
        return Magnitude(tensor.dtype.largest, cause=tensor.name) if is_sampled else Magnitude()
    if not tensor.dtype.is_float:
        return Magnitude(_ANY_BYTE, Kind.FIXED)
    peak = _peak(np.asarray(unnoticed(tensor.data)))  # An infinity counts, or a GEMM would take it for an overflow.
    found = Magnitude(peak if peak >= 0 else math.inf, Kind.FIXED, tensor.name)
    return Magnitude(kind=Kind.FIXED, peak=found.scale) if found.is_ordinary else found


def _loaded(load: Scalar, source: Magnitude) -> Magnitude:
    """The rows that data picks from a table are activations, and as large as the table's."""
    if source.kind is not Kind.FIXED or not load.children:
        return source
    return Magnitude(max(source.scale, source.peak), Kind.PLAIN, source.cause, is_measured=source.peak > 1)


def _bound(size: Size) -> float:
    return min(max(sizes.hi(size), -sizes.lo(size), 1), _ANY_COUNT)


def _times(a: float, b: float) -> float:
    return a * b if a and b else 0.0


def _unscaled(node: Scalar) -> Scalar:
    while node.op == "cast" or (node.op in ("mul", "div") and (node.args[1].number or 0) > 0):
        node = node.args[0]
    return node


def _never_positive(node: Scalar, tested: set[Scalar]) -> bool:
    """Whether an exponent is at most 0 wherever its power is used, as in ELU and Softplus."""
    node = _unscaled(node)
    if node.op == "min":
        return any(arg.number == 0 for arg in node.args)
    return node in tested or (node.op == "neg" and node.args[0].op == "abs")


def _kind(parts: list[Magnitude]) -> Kind:
    kinds = {part.kind for part in parts} - {Kind.FIXED}
    if not kinds:
        return Kind.FIXED
    return kinds.pop() if kinds in ({Kind.STATISTIC}, {Kind.INVERSE}) else Kind.PLAIN


def _product(node: Scalar, a: Magnitude, b: Magnitude) -> Magnitude:
    kind = _kind([a, b])
    if Kind.INVERSE in (a.kind, b.kind) and kind is not Kind.INVERSE:
        return Magnitude()
    is_square = node.args[0] is node.args[1] and kind is not Kind.FIXED
    return Magnitude(math.inf if is_square else _times(a.scale, b.scale), kind)


def _quotient(a: Magnitude, b: Magnitude) -> Magnitude:
    if b.kind is Kind.FIXED:
        # A mean is as large as its terms, however loose the bound of their count.
        least = min(a.scale, 1) if a.kind is Kind.STATISTIC else 0
        return Magnitude(max(a.scale / b.scale, least) if 0 < b.scale < math.inf else a.scale, _kind([a]))
    if b.kind is Kind.STATISTIC:
        return Magnitude(math.inf, Kind.INVERSE) if a.kind is Kind.FIXED else Magnitude()
    return Magnitude(a.scale if b.kind is Kind.OFFSET else math.inf)


def _power(node: Scalar, base: Magnitude) -> Magnitude:
    exponent = node.args[1].number
    if base.kind is Kind.FIXED:
        return Magnitude(kind=Kind.FIXED) if node.args[1].op != "load" else Magnitude(max(base.scale, 1), Kind.FIXED)
    if exponent is not None and 0 <= exponent <= 1:
        return Magnitude(base.scale**exponent, base.kind)
    is_inverse = exponent is not None and exponent < 0 and base.kind is Kind.STATISTIC
    return Magnitude(math.inf, Kind.INVERSE if is_inverse else _kind([base]))


def _limited(node: Scalar, parts: list[Magnitude]) -> Magnitude:
    """A maximum or a minimum. A limit on the far side of zero adds nothing, and two limits bound the result."""
    (value, limit), kind = node.args, _kind(parts)
    if limit.number is None:
        return Magnitude(max(part.scale for part in parts), kind)
    scale = max(parts[0].scale, limit.number if node.op == "max" else -limit.number)
    if value.op in ("max", "min") and value.op != node.op and value.args[1].number is not None:
        scale = min(scale, max(abs(limit.number), abs(value.args[1].number)))
    return Magnitude(scale, kind)


def _beside_a_suspect(terms: list[Magnitude]) -> Magnitude | None:
    """An activation plus what a formula might make large cannot vanish, and a run would notice its overflow."""
    low, high = sorted(terms, key=lambda term: term.scale)
    is_suspect = high.scale == math.inf and high.kind is Kind.PLAIN
    return low if is_suspect and low.kind is Kind.PLAIN and low.scale and low.is_ordinary else None


def _of_node(node: Scalar, parts: list[Magnitude], tested: set[Scalar]) -> Magnitude:
    op, kind = node.op, _kind(parts)
    if op == "const":
        return Magnitude(abs(node.number) if math.isfinite(node.number) else 0.0, Kind.FIXED)
    if op == "size":
        return Magnitude(_bound(node.detail), Kind.FIXED)
    if node.dtype.kind == "bool" or op in _SQUASHING or op in ("bitcast", "operand"):
        return Magnitude(kind=Kind.FIXED if kind is Kind.FIXED and parts else Kind.PLAIN)
    if op == "sub" and node.args[1].op == "floor" and node.args[1].args[0] is node.args[0]:
        return Magnitude(kind=Kind.FIXED)  # The weight of an interpolation, however large its coordinate.
    if op == "reduce":
        count = _bound(sizes.product(map(sizes.extent_of, node.detail.variables)))
        growth = {"add": count, "mul": math.inf}.get(node.detail.kind, 1)
        return Magnitude(_times(parts[0].scale, growth), Kind.FIXED if kind is Kind.FIXED else Kind.STATISTIC)
    if op in ("mul", "exact_mul"):
        return _product(node, *parts)
    if op == "div":
        return _quotient(*parts)
    if op == "pow":
        return _power(node, parts[0])
    if op in ("max", "min"):
        return _limited(node, parts)
    if op == "sqrt":
        return Magnitude(math.sqrt(parts[0].scale), parts[0].kind)
    if op in _EXPLODING:
        return Magnitude(1.0 if kind is Kind.FIXED or _never_positive(node.args[0], tested) else math.inf, kind)
    if op in ("add", "sub") and (sure := _beside_a_suspect(parts)):
        return sure
    if op == "select":
        parts = parts[1:]
        kind = _kind(parts) if kind is not Kind.PLAIN or _kind(parts) is not Kind.FIXED else Kind.PLAIN
    elif op == "add" and kind is Kind.PLAIN and (node.args[1].number or 0) >= 0.1:
        kind = Kind.OFFSET
    # A long chain of sums, such as a residual stream, stays about as large as its terms.
    return Magnitude(max((part.scale for part in parts), default=1.0), kind)


def estimate(body: Scalar, of_tensor: Callable[[Tensor], Magnitude], name: str) -> Magnitude:
    """The magnitude of a body that belongs to the node `name`."""
    nodes = scalars.walk(body, into=lambda node: node.op != "load")
    comparisons = (node.args for node in nodes if node.op in ("lt", "le"))
    tested = {_unscaled(arg) for args in comparisons if any(a.number == 0 for a in args) for arg in args}
    found: dict[Scalar, Magnitude] = {}
    for node in nodes:
        if node.op == "load":
            found[node] = _loaded(node, of_tensor(node.detail.source))
            continue
        parts = [found[arg] for arg in node.args]
        own = _of_node(node, parts, tested)
        if node.dtype.is_integer and node.dtype.bits <= 8:
            own = own._replace(scale=min(own.scale, _ANY_BYTE))
        if own.scale > 1 and any(part.is_measured for part in parts):
            own = own._replace(is_measured=True)
        found[node] = own if own.is_ordinary else own._replace(cause=next((p.cause for p in parts if p.cause), name))
    return found[body]
