"""Scalar expressions: the bodies of loops.

They are interned, so equal subexpressions are one node, and simplified as they are built. Evaluation is eager:
a select computes both of its sides, and a load that may fall outside its tensor carries a mask instead.
Floats narrower than 32 bits are computed as float32, and rounded only by a cast or a store.
A complex value is only loaded, selected, stored, taken apart and put together. Arithmetic is done on its parts.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tactica.ir import interning, numerics, sizes
from tactica.ir.dtypes import BOOL, C64, C128, F32, I64, DType
from tactica.ir.sizes import Atom, Expr, Shape, Size


class Access(NamedTuple):
    """What a load reads. Where the mask is 0 it reads nothing and gives zero."""

    source: Any
    indices: Shape
    mask: Size


class Reduction(NamedTuple):
    kind: str
    """"add", "mul", "max" or "min"."""
    variables: Shape


def _binary(op: str) -> tuple[Callable[[Scalar, Operand], Scalar], Callable[[Scalar, Operand], Scalar]]:
    """An operator's method, and the one that Python calls with the operands swapped."""
    return lambda self, other: apply(op, self, other), lambda self, other: apply(op, other, self)


class Scalar:
    """One node. Besides those of `numerics.OPERATIONS`, `op` is one of these, with its `detail`:

    const (text)        size (a size or condition)    load (Access)       reduce (Reduction)
    cast, bitcast       checked (the number of the node to blame)         operand (a name)
    """

    __slots__ = (
        "__weakref__", "_loads", "args", "checks", "children", "depth", "detail", "dtype", "free", "op", "order",
        "reduces", "varying",
    )  # fmt: skip
    op: str
    dtype: DType
    args: tuple[Scalar, ...]
    detail: Any
    children: tuple[Scalar, ...]
    """Its arguments, and the scalars inside its indices."""
    free: frozenset[Atom]
    varying: bool
    """False where the host can compute it from sizes alone."""
    depth: int
    reduces: bool
    checks: bool
    """Whether a reduction, and whether a checked index, lies anywhere in it."""
    order: int
    _loads: tuple[Scalar, ...] | None

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a scalar has no value until run time; use select()")

    def __repr__(self) -> str:
        return _show(self, 6)

    def to(self, dtype: DType) -> Scalar:
        return cast(self, dtype)

    @property
    def number(self) -> Any:
        """The value of a constant, else None."""
        if self.op != "const":
            return None
        return float.fromhex(self.detail) if self.dtype.is_float else int(self.detail)


Operand: TypeAlias = Scalar | Expr | float


def _show(node: Scalar, depth: int) -> str:
    return spelled(node, [_show(arg, depth - 1) if depth else "..." for arg in node.args])


def spelled(node: Scalar, arguments: Sequence[str]) -> str:
    """A node as text, given the text of its arguments."""
    if node.op == "load":
        source, indices, mask = node.detail
        return f"{source!r}{list(indices)}" + (f" if {mask}" if mask != 1 else "")
    if not node.args:
        return str(node.number if node.op == "const" else node.detail)
    name = {"reduce": "{0.detail.kind}_over{0.detail.variables}", "cast": "{0.dtype}"}.get(node.op, "{0.op}")
    return f"{name.format(node)}({', '.join(arguments)})"


def own_sizes(node: Scalar) -> Shape:
    """The sizes that a node itself holds."""
    if node.op == "load":
        return (*node.detail.indices, node.detail.mask)
    if node.op == "reduce":
        return tuple(map(sizes.extent_of, node.detail.variables))
    return (node.detail,) if node.op == "size" else ()


def embedded(size: Size) -> Iterator[Scalar]:
    """The scalars that an index is computed from."""
    for atom in sizes.atoms(size):
        if atom.kind == "data":
            yield atom.args[0]
        elif atom.varying and atom.kind != "index":
            for arg in atom.args:
                yield from embedded(arg)


_NO_ATOMS: frozenset[Atom] = frozenset()
_PARTS = ("real", "imag")
_VARYING = ("load", "reduce", "operand", "checked")


@functools.cache
def _kind_hash(op: str, dtype: DType) -> int:
    return interning.stable_hash((op, dtype))


def node(op: str, dtype: DType, args: tuple[Scalar, ...] = (), detail: Any = None) -> Scalar:
    """A node as it stands, with no simplification."""
    key = (op, dtype, args, detail)
    if (found := interning.interned(key)) is not None:
        return found
    made = Scalar()
    made.op, made.dtype, made.args, made.detail = key
    free, varying, children, depth = _NO_ATOMS, op in _VARYING, args, 0
    for part in (*args, *own_sizes(made)):
        if not isinstance(part, int):
            free = free if part.free <= free else free | part.free if free else part.free
            varying, depth = varying or part.varying, max(depth, part.depth)
            if isinstance(part, Expr) and part.varying and not (part.atom and part.atom.kind == "index"):
                children += tuple(embedded(part))
    made.reduces, made.checks = op == "reduce", op == "checked"
    for child in children:
        made.reduces, made.checks = made.reduces or child.reduces, made.checks or child.checks
    made.free = free - frozenset(map(sizes.atom_of, detail.variables)) if op == "reduce" else free
    made.children, made.varying, made._loads, made.depth = children, varying, None, depth + 1
    made.order = hash((_kind_hash(op, dtype), interning.stable_hash(detail), *[arg.order for arg in args]))
    return interning.intern(key, made)


def const(value: Any, dtype: DType) -> Scalar:
    if dtype.is_complex:
        return complex_of(const(value.real, dtype.part), const(value.imag, dtype.part))
    if not dtype.is_float:
        return node("const", dtype, detail=str(int(value)))
    if type(value) is int and abs(value) <= 2**24:
        return node("const", dtype, detail=float(value).hex())
    with np.errstate(over="ignore"):
        return node("const", dtype, detail=float(np.asarray(value, dtype.compute.numpy)).hex())


def complex_of(real: Scalar, imaginary: Scalar) -> Scalar:
    return node("complex", C64 if real.dtype is F32 else C128, (real, imaginary))


def parts(value: Scalar) -> tuple[Scalar, ...]:
    """The real and imaginary parts of a complex value. Any other is its own only part."""
    if not value.dtype.is_complex:
        return (value,)
    return value.args if value.op == "complex" else tuple(node(op, value.dtype.part, (value,)) for op in _PARTS)


def _check_real(dtype: DType) -> None:
    if dtype.is_complex:
        raise TypeError(f"it does not work with {dtype}")


def of_size(size: Size, dtype: DType = I64) -> Scalar:
    """A size as a value of any type, or a condition as a bool."""
    base = BOOL if dtype is BOOL and sizes.lo(size) >= 0 and sizes.hi(size) <= 1 else I64
    return cast(const(size, base) if isinstance(size, int) else node("size", base, detail=size), dtype)


def as_size(scalar: Scalar) -> Size | None:
    """The size that an integer or a bool is, if it depends on no data."""
    if scalar.op == "size":
        return scalar.detail
    if scalar.op == "const" and not scalar.dtype.is_float:
        return scalar.number
    if scalar.op == "cast" and scalar.dtype.is_integer:
        inner = as_size(scalar.args[0])
        if inner is not None and _fits(inner, scalar.dtype):
            return inner
    return None


def _fits(size: Size, dtype: DType) -> bool:
    # Sizes with no bound count elements in memory, so arithmetic on them is taken not to overflow 64 bits.
    if dtype is I64 and isinstance(size, Expr) and not size.wide:
        return True
    return dtype.lowest <= sizes.lo(size) and sizes.hi(size) <= dtype.highest + (
        dtype is I64 and isinstance(size, Expr)
    )


def as_index(scalar: Scalar, extent: Size) -> Size:
    """An integer as an index. The caller makes sure that it is from 0 to below `extent`."""
    known = as_size(scalar)
    if known is not None:
        return known
    value = cast(scalar, I64)
    if sizes.hi(extent) <= 1 and value.op == "checked":  # Keeps the check, although only one index is valid.
        return sizes.make_atom("data", (value, extent), 0, 1, [value, extent])
    return sizes.make_atom("data", (value, extent), 0, max(sizes.hi(extent) - 1, 0), [value, extent])


def checked(value: Scalar, extent: Size, blame: int) -> Scalar:
    """An index that counts from the end if negative. Out of range, it is clamped and the run reports `blame`."""
    known = as_size(value)
    if known is not None and sizes.within(known, extent):
        return of_size(known)
    if known is not None and sizes.within(known + extent, extent):
        return of_size(known + extent)
    return node("checked", I64, (cast(value, I64), of_size(extent)), blame)


def load(source: Any, indices: Sequence[Size], mask: Size = 1) -> Scalar:
    if mask == 0:
        return const(0, source.dtype)
    return node("load", source.dtype, detail=Access(source, tuple(indices), mask))


def operand(name: str, dtype: DType) -> Scalar:
    """A value that a kernel template supplies, such as its accumulator."""
    return node("operand", dtype, detail=name)


def identity(kind: str, dtype: DType) -> Scalar:
    return const({"add": 0, "mul": 1, "max": dtype.lowest, "min": dtype.highest}[kind], dtype)


def reduce(kind: str, variables: Sequence[Size], body: Scalar) -> Scalar:
    _check_real(body.dtype)
    return node("reduce", body.dtype, (body,), Reduction(kind, tuple(variables))) if len(variables) else body


def cast(scalar: Scalar, dtype: DType) -> Scalar:
    if scalar.dtype is dtype:
        return scalar
    _check_real(dtype)
    if scalar.dtype.is_complex and dtype is BOOL:
        return fold("or", (cast(part, BOOL) for part in parts(scalar)))
    _check_real(scalar.dtype)
    if scalar.op == "const":
        return const(numerics.apply("cast", dtype, _numpy(scalar)), dtype)
    known = as_size(scalar)
    if known is not None and dtype is BOOL:
        return of_size(known if sizes.lo(known) >= 0 and sizes.hi(known) <= 1 else 1 - sizes.eq(known, 0), BOOL)
    if known is not None and dtype is I64:
        return of_size(known)
    if dtype.is_integer and scalar.dtype.is_float and (exact := _dyadic(scalar)) is not None:
        numerator, denominator = exact
        if sizes.nonnegative(numerator) and _fits(numerator, dtype):
            return of_size(numerator // denominator, dtype)
    return node("cast", dtype, (scalar,))


def bitcast(scalar: Scalar, dtype: DType) -> Scalar:
    """The same bits as another type of the same width, which must be its own compute type."""
    return scalar if scalar.dtype is dtype else node("bitcast", dtype, (scalar,))


def _numpy(constant: Scalar) -> Any:
    return np.asarray(constant.number, constant.dtype.compute.numpy)


def _dyadic(scalar: Scalar, depth: int = 8) -> tuple[Size, int] | None:
    """A float as a size over a power of two, where every step that led to it is exact."""
    if scalar.dtype.bits < 32 or depth == 0:
        return None
    result: tuple[Size, int] | None = None
    if scalar.op == "const" and math.isfinite(scalar.number):
        result = scalar.number.as_integer_ratio()
    elif scalar.op == "cast":
        known = as_size(scalar.args[0])
        inner = scalar.args[0]
        result = (known, 1) if known is not None else _dyadic(inner, depth - 1) if inner.dtype.is_float else None
    elif scalar.op in ("floor", "ceil", "add", "sub", "mul", "exact_mul", "div"):
        parts = [part for arg in scalar.args if (part := _dyadic(arg, depth - 1)) is not None]
        if len(parts) < len(scalar.args):
            return None
        (a, p), (b, q) = parts[0], parts[-1]
        if scalar.op in ("floor", "ceil"):
            result = (a // p if scalar.op == "floor" else sizes.ceildiv(a, p)), 1
        elif scalar.op in ("add", "sub"):
            scale = max(p, q)
            result = a * (scale // p) + b * (scale // q) * (1 if scalar.op == "add" else -1), scale
        elif scalar.op != "div":
            result = a * b, p * q
        elif isinstance(b, int) and b > 0 and b & (b - 1) == 0:
            result = a * q, p * b
    if result is None or result[1] > 2**24:
        return None
    odd = max(-sizes.lo(result[0]), sizes.hi(result[0])) // max(sizes.content(result[0]) & -sizes.content(result[0]), 1)
    return result if odd <= 2**24 else None


def lift(value: Operand, dtype: DType) -> Scalar:
    if isinstance(value, Scalar):
        return value
    return of_size(value, dtype) if isinstance(value, Expr) else const(value, dtype)


def select(condition: Scalar | Size, if_true: Operand, if_false: Operand) -> Scalar:
    if condition == 1 and isinstance(if_true, Scalar):
        return if_true
    dtype = next(x.dtype for x in (if_true, if_false) if isinstance(x, Scalar))
    test, a, b = lift(condition, BOOL), lift(if_true, dtype), lift(if_false, dtype)
    if test.op == "const":
        return a if test.number else b
    if a.op == "select" and a.args[0] is test:
        a = a.args[1]
    if a is b:
        return a
    known = [size for x in (test, a, b) if (size := as_size(x)) is not None and not sizes.varying(size)]
    if len(known) == 3 and sizes.depth(chosen := sizes.choose(*known)) <= sizes.MAX_DEPTH:
        return of_size(chosen, dtype)
    return node("select", dtype, (test, a, b))


def _truncated(a: Size, b: Size) -> Size | None:
    if sizes.lo(b) < 0 or sizes.varying(b):
        return None
    return a // b if sizes.nonnegative(a) else -(-a // b) if sizes.nonnegative(-a) else None


_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "abs": lambda a: sizes.maximum(a, -a),
    "div": _truncated,
    "rem": lambda a, b: a % b if sizes.nonnegative(a) and sizes.lo(b) >= 0 and not sizes.varying(b) else None,
    "max": sizes.maximum,
    "min": sizes.minimum,
    "lt": sizes.lt,
    "le": sizes.le,
    "eq": sizes.eq,
}
_ON_CONDITIONS: dict[str, Callable[..., Size | None]] = {
    "and": lambda a, b: a * b,
    "or": sizes.either,
    "not": lambda a: 1 - a,
    "eq": sizes.eq,
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "exact_mul": 1, "div": 1, "pow": 1}
_MAX_FOLDED_TERMS = 16


def _is_simple(size: Size) -> bool:
    return len(sizes.terms(size)) <= _MAX_FOLDED_TERMS and sizes.depth(size) <= sizes.MAX_DEPTH


def apply(op: str, *operands: Operand) -> Scalar:
    """An operation of `numerics.OPERATIONS`. Numbers and sizes take the type of the scalars beside them."""
    source = next(x.dtype for x in operands if isinstance(x, Scalar))
    args = tuple(lift(x, source) for x in operands)
    if op == "complex":
        return complex_of(*args)
    if op in _PARTS:
        return parts(args[0])[_PARTS.index(op)]
    _check_real(source)
    if any(arg.dtype.compute is not source.compute for arg in args):
        raise TypeError(f"its operands have different types: {' and '.join(str(arg.dtype) for arg in args)}")
    dtype = BOOL if op in ("lt", "le", "eq") else source
    if all(arg.op == "const" for arg in args):
        return const(numerics.apply(op, dtype, *map(_numpy, args)), dtype)
    rule = (_ON_CONDITIONS if source is BOOL else _ON_SIZES).get(op)
    if rule and not source.is_float:
        known = [size for arg in args if (size := as_size(arg)) is not None]
        result = rule(*known) if len(known) == len(args) else None
        if result is not None and _is_simple(result) and _fits(result, dtype):
            return of_size(result, dtype)
    if len(args) == 2:
        a, b = args
        if a.op == "const" and op in ("add", "mul", "and", "or"):
            a, b = args = b, a
        if b.op == "const":
            if b.number == _NEUTRAL.get(op):
                return a
            if source is BOOL and op in ("and", "or"):
                return a if b.number == (op == "and") else b
            if op == "pow" and b.number in (2, 3):
                return a * a if b.number == 2 else a * a * a
    return node(op, dtype, args)


def equal(a: Operand, b: Operand) -> Scalar:
    return apply("eq", a, b)


def maximum(a: Operand, b: Operand) -> Scalar:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Scalar:
    return apply("min", a, b)


def clamp(x: Scalar, low: Operand, high: Operand) -> Scalar:
    return minimum(maximum(x, low), high)


def is_nan(x: Scalar) -> Scalar:
    return ~equal(x, x)


def walk(*roots: Scalar, into: Callable[[Scalar], bool] | None = None) -> list[Scalar]:
    """Every node once, children first. It stays out of the nodes that `into` refuses."""
    order: list[Scalar] = []
    seen: set[Scalar] = set()
    stack: list[tuple[Scalar | None, Iterator[Scalar]]] = [(None, iter(roots))]
    while stack:
        parent, rest = stack[-1]
        for current in rest:
            if current not in seen:
                seen.add(current)
                if (into is None or into(current)) and current.children:
                    stack.append((current, iter(current.children)))
                    break
                order.append(current)
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def loads(*roots: Scalar) -> list[Scalar]:
    if len(roots) != 1:
        return list(dict.fromkeys(found for root in roots for found in loads(root)))
    (root,) = roots
    if root._loads is None:
        root._loads = tuple([found for found in walk(*root.children) if found.op == "load"])
    return [*root._loads, root] if root.op == "load" else list(root._loads)


def fold(op: str, values: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(apply, op), values)


def pick(elements: Sequence[Scalar], position: Size) -> Scalar:
    """The element at a position that may not be constant."""
    if isinstance(position, int):
        return elements[min(max(position, 0), len(elements) - 1)]
    result = elements[-1]
    for candidate in range(len(elements) - 2, -1, -1):
        result = select(sizes.eq(position, candidate), elements[candidate], result)
    return result


def fed_by_operands(root: Scalar) -> set[Scalar]:
    """The nodes that are an operand, or depend on one."""
    found: set[Scalar] = set()
    for part in walk(root):
        if part.op == "operand" or not found.isdisjoint(part.children):
            found.add(part)
    return found
