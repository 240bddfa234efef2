"""Integer expressions with bounds, which serve as tensor sizes, loop indices and conditions.

A size is an `int` or an `Expr`: a polynomial over atoms. Both are interned, so `==` compares structure and
proves equality, while `!=` proves nothing. A condition is a size that is 0 or 1; their product is their
conjunction. Division floors, and is not defined for a divisor of zero.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from tactica.ir.interning import intern, interned, stable_hash

UNBOUNDED = 2**63
"""The bound of a symbol about which nothing is known."""
MAX_DEPTH = 48
"""No formula is built on once it is deeper, so what works on sizes may recurse."""
_MAX_PROOF_STEPS = 6

_NOTHING: frozenset[Atom] = frozenset()
_order = operator.attrgetter("order")


class Atom:
    """An indivisible factor. Its kind says what `args` holds:

    symbol (name, lo, hi)   a size that the host knows when a step is launched
    index (name, extent)    a loop variable, from 0 to below its extent
    div, mod, min, max      two sizes
    ge0, eq0                one size; the atom is 1 where the test holds, else 0
    host (tree, lo, hi)     float arithmetic on sizes, evaluated by `numerics.evaluate_tree`
    data (scalar, extent)   an index computed from tensor data, from 0 to below its extent
    """

    __slots__ = ("__weakref__", "args", "depth", "free", "hi", "kind", "lo", "order", "varying", "wide")
    kind: str
    args: tuple[Any, ...]
    lo: int
    hi: int
    order: int
    free: frozenset[Atom]
    """The symbols and loop variables that it depends on."""
    varying: bool
    """Whether it changes inside a kernel."""
    wide: bool
    """Whether it may need 64 bits even where all tensors are small."""
    depth: int

    def __repr__(self) -> str:
        if self.kind in ("symbol", "index"):
            return str(self.args[0])
        if self.kind in _INFIX:
            return "(" + _INFIX[self.kind].format(*map(_grouped, self.args)) + ")"
        shown = self.args[:1] if self.kind in ("host", "data") else self.args
        return f"{self.kind}({', '.join(map(repr, shown))})"


_INFIX = {"div": "{} // {}", "mod": "{} % {}", "ge0": "{} >= 0", "eq0": "{} == 0"}
Monomial: TypeAlias = tuple[Atom, ...]


def _grouped(size: Size) -> str:
    return repr(size) if isinstance(size, int) or size.atom else f"({size!r})"


class Expr:
    """A sum of products of atoms with integer coefficients. The empty product is the constant term."""

    __slots__ = ("__weakref__", "atom", "depth", "free", "hi", "lo", "order", "terms", "varying", "wide")
    terms: tuple[tuple[Monomial, int], ...]
    atom: Atom | None
    """The one atom that it consists of, if it is that simple."""
    lo: int
    hi: int
    order: int
    free: frozenset[Atom]
    varying: bool
    wide: bool
    depth: int
    """How many operations lie inside one another in it, where a product counts each of its factors."""

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        return self if other == 0 else _sum(self, other, 1)

    __radd__ = __add__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        return self if other == 0 else _sum(self, other, -1)

    def __rsub__(self, other: Size) -> Size:
        return _sum(other, self, -1)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, (int, Expr)):
            return NotImplemented
        return self if other == 1 else 0 if other == 0 else _times(self, other)

    __rmul__ = __mul__

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self!r} is not known until run time")

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in sorted(self.terms, key=lambda term: (not term[0], term[1] < 0)):
            factors = [*([str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)), *map(repr, monomial)]
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text.startswith(" + ") else "-" + text[3:]


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, int):
        return (((), size),) if size else ()
    return size.terms


def lo(size: Size) -> int:
    return size if isinstance(size, int) else size.lo


def hi(size: Size) -> int:
    return size if isinstance(size, int) else size.hi


def free(size: Size) -> frozenset[Atom]:
    return _NOTHING if isinstance(size, int) else size.free


def free_in(many: Iterable[Size]) -> frozenset[Atom]:
    return frozenset().union(*map(free, many))


def varying(size: Size) -> bool:
    return not isinstance(size, int) and size.varying


def wide(size: Size) -> bool:
    return abs(size) >= 2**31 if isinstance(size, int) else size.wide


def depth(size: Size) -> int:
    return 0 if isinstance(size, int) else size.depth


def length(size: Size, most: int) -> int:
    """How many terms and factors its text has, counted no further than `most`. Shared parts can make that vast."""
    count, pending = 0, [size]
    while pending and count < most:
        for monomial, _ in terms(pending.pop()):
            count += 1 + len(monomial)
            pending += [arg for atom in monomial if atom.kind != "index" for arg in atom.args if isinstance(arg, Expr)]
    return min(count, most)


def atom_of(size: Size) -> Atom:
    assert isinstance(size, Expr) and size.atom is not None, size
    return size.atom


def as_symbol(size: Size) -> Atom | None:
    """The symbol that a size is, if it is no more than that."""
    return size.atom if isinstance(size, Expr) and size.atom and size.atom.kind == "symbol" else None


def of_atom(atom: Atom) -> Size:
    return _of_terms((((atom,), 1),))


def _multiply(left: Monomial, right: Monomial) -> Monomial:
    if not left or not right:
        return left or right
    return tuple(sorted((*left, *(a for a in right if not (a in left and a.lo == 0 and a.hi == 1))), key=_order))


@functools.lru_cache(maxsize=1 << 15)
def _sum(a: Size, b: Size, sign: int) -> Size:
    result = dict(terms(a))
    for monomial, coefficient in terms(b):
        result[monomial] = result.get(monomial, 0) + sign * coefficient
    return polynomial(result)


@functools.lru_cache(maxsize=1 << 15)
def _times(a: Expr, b: Size) -> Size:
    if isinstance(b, int):
        return _of_terms(tuple([(monomial, coefficient * b) for monomial, coefficient in a.terms]))
    result: dict[Monomial, int] = {}
    for left, x in a.terms:
        for right, y in b.terms:
            monomial = _multiply(left, right)
            result[monomial] = result.get(monomial, 0) + x * y
    return polynomial(result)


def _term_order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return -len(term[0]), [atom.order for atom in term[0]]


def polynomial(coefficients: dict[Monomial, int]) -> Size:
    kept = [term for term in coefficients.items() if term[1]]
    if not kept:
        return 0
    if len(kept) > 1:
        kept.sort(key=_term_order)
    elif not kept[0][0]:
        return kept[0][1]
    return _of_terms(tuple(kept))


def _of_terms(key: tuple[tuple[Monomial, int], ...]) -> Expr:
    if (found := interned(key)) is not None:
        return found
    least = most = deepest = 0
    free, varies, is_wide, orders = _NOTHING, False, False, []
    for monomial, coefficient in key:
        low = high = coefficient
        order = [coefficient > 0, abs(coefficient)]
        is_wide |= order[1] >= 2**31
        for atom in monomial:
            if low >= 0 and atom.lo >= 0:
                low, high = low * atom.lo, high * atom.hi
            else:
                corners = (low * atom.lo, low * atom.hi, high * atom.lo, high * atom.hi)
                low, high = min(corners), max(corners)
            free = free | atom.free if free else atom.free
            varies, is_wide = varies or atom.varying, is_wide or atom.wide
            deepest = max(deepest, atom.depth + len(monomial))
            order.append(atom.order)
        least, most = least + low, most + high
        orders.append(tuple(order))
    expr = Expr()
    expr.terms, expr.lo, expr.hi, expr.free, expr.varying, expr.wide = key, least, most, free, varies, is_wide
    expr.atom = monomial[0] if len(key) == len(monomial) == coefficient == 1 else None
    expr.order, expr.depth = hash(tuple(orders)), deepest
    return intern(key, expr)


def make_atom(kind: str, args: tuple[Any, ...], low: int, high: int, parts: Iterable[Any] = ()) -> Size:
    """An atom as it stands, with no simplification. `parts` are what it depends on."""
    if low == high:
        return low
    key = (kind, args)
    atom = interned(key)
    if atom is None:
        atom = Atom()
        inner = [part for part in parts if not isinstance(part, int)]
        atom.kind, atom.args, atom.lo, atom.hi, atom.order = kind, args, low, high, stable_hash(key)
        atom.free = frozenset([atom]) if kind in ("symbol", "index") else _NOTHING.union(*(p.free for p in inner))
        atom.depth = max([part.depth for part in inner], default=0)
        atom.varying = kind in ("index", "data") or any(part.varying for part in inner)
        if kind in ("symbol", "host"):
            atom.wide = low < -(2**31)
        else:
            atom.wide = kind in ("div", "mod", "min", "max") and any(map(wide, args))
        atom = intern(key, atom)
    return of_atom(atom)


def symbol(name: str, low: int = 0, high: int = UNBOUNDED) -> Size:
    return make_atom("symbol", (name, low, high), low, high)


def index(name: str, extent: Size) -> Size:
    """A loop variable. Where the extent is at most 1 it is the constant 0."""
    return make_atom("index", (name, extent), 0, max(hi(extent) - 1, 0))


def extent_of(variable: Size) -> Size:
    return atom_of(variable).args[1]


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def total(sizes: Iterable[Size]) -> Size:
    parts = [size for size in sizes if size != 0]
    if len(parts) < 2:
        return 0 + parts[0] if parts else 0
    result: dict[Monomial, int] = {}
    for size in parts:
        for monomial, coefficient in terms(size):
            result[monomial] = result.get(monomial, 0) + coefficient
    return polynomial(result)


def product(sizes: Iterable[Size]) -> Size:
    return functools.reduce(operator.mul, sizes, 1)


def atoms(size: Size) -> Iterator[Atom]:
    """The factors of its terms, without looking inside them."""
    return (atom for monomial, _ in terms(size) for atom in monomial)


# Proofs


def _ceiling(atom: Atom) -> Size:
    """An upper bound of a varying atom in terms of symbols, which is tighter than its numeric bound."""
    if atom.kind in ("index", "data"):
        return atom.args[1] - 1
    if atom.kind == "mod" and not varying(atom.args[1]) and lo(atom.args[1]) >= 0:
        return atom.hi if isinstance(atom.args[1], int) else atom.args[1] - 1
    if atom.kind == "div" and not varying(atom.args[1]) and lo(atom.args[1]) >= 0:
        return floordiv(-_floor(-atom.args[0]), atom.args[1])
    if atom.kind == "min":
        return minimum(*(-_floor(-arg) for arg in atom.args))
    return atom.hi


@functools.lru_cache(maxsize=1 << 15)
def _floor(size: Size) -> Size:
    """A lower bound that holds no loop variable."""
    parts: list[Size] = []
    for monomial, coefficient in terms(size):
        if not any(atom.varying for atom in monomial):
            parts.append(polynomial({monomial: coefficient}))
        elif len(monomial) > 1 and any(atom.lo < 0 for atom in monomial):
            parts.append(lo(polynomial({monomial: coefficient})))
        else:
            ends = ((a.lo if coefficient > 0 else _ceiling(a)) if a.varying else of_atom(a) for a in monomial)
            parts.append(product(ends) * coefficient)
    return total(parts)


def nonnegative(size: Size) -> bool:
    """Whether the size is proved to be at least 0."""
    return size >= 0 if isinstance(size, int) else size.lo >= 0 or _prove(size, _MAX_PROOF_STEPS)


@functools.lru_cache(maxsize=1 << 15)
def _prove(size: Size, steps: int) -> bool:
    if lo(size) >= 0 or hi(size) < 0:
        return lo(size) >= 0
    assert isinstance(size, Expr)
    if size.varying:
        return _prove(_floor(size), steps)
    if any(len(monomial) > 1 for monomial, _ in size.terms):
        # Intervals miss that h*w - w >= 0. Counted from their lower bounds, all the atoms are at least 0.
        shifted = total(product(of_atom(a) + a.lo for a in monomial) * c for monomial, c in size.terms)
        if all(coefficient >= 0 for _, coefficient in terms(shifted)):
            return True
    for monomial, coefficient in size.terms:
        if len(monomial) != 1 or len(size.terms) > 4 or not steps:
            continue
        atom, rest = monomial[0], size - polynomial({monomial: coefficient})
        if atom.kind in ("min", "max"):
            proofs = (_prove(rest + arg * coefficient, steps - 1) for arg in atom.args)
            if any(proofs) if (atom.kind == "max") == (coefficient > 0) else all(proofs):
                return True
        elif atom.kind == "div" and isinstance(divisor := atom.args[1], int) and divisor > 0:
            numerator = atom.args[0] - (divisor - 1 if coefficient > 0 else 0)
            if _prove(rest * divisor + numerator * coefficient + (divisor - 1), steps - 1):
                return True
    return False


def within(size: Size, extent: Size) -> bool:
    """Whether the size is proved to be a valid index below `extent`."""
    return nonnegative(size) and nonnegative(extent - 1 - size)


def content(size: Size) -> int:
    """The largest constant that is proved to divide the size; 0 for zero."""
    return math.gcd(*(coefficient for _, coefficient in terms(size)))


def divisible(size: Size, divisor: int) -> bool:
    return content(size) % divisor == 0


# Conditions


def ge(a: Size, b: Size) -> Size:
    difference = a - b
    if nonnegative(difference):
        return 1
    if nonnegative(-difference - 1):
        return 0
    # 4i + 1 < 180 and 4i + 2 < 180 both become i < 45, so that neighbours share a mask and can be loaded together.
    if varying(difference) and (step := math.gcd(*(factor for monomial, factor in terms(difference) if monomial))) > 1:
        difference = polynomial({monomial: factor // step for monomial, factor in terms(difference)})
    return make_atom("ge0", (difference,), 0, 1, [difference])


def le(a: Size, b: Size) -> Size:
    return ge(b, a)


def lt(a: Size, b: Size) -> Size:
    return ge(b, a + 1)


def eq(a: Size, b: Size) -> Size:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    if nonnegative(difference - 1) or nonnegative(-difference - 1):
        return 0
    if difference.terms[0][1] < 0:
        difference = -difference
    return make_atom("eq0", (difference,), 0, 1, [difference])


def either(a: Size, b: Size) -> Size:
    return a + b - a * b


def inside(position: Size, extent: Size) -> Size:
    return ge(position, 0) * lt(position, extent)


def choose(condition: Size, if_true: Size, if_false: Size) -> Size:
    return if_false + condition * (if_true - if_false)


def _sides(size: Size, kind: str) -> Iterator[tuple[Size, Size]]:
    """Each (x, y) whose minimum or maximum, as `kind` says, the size is."""
    for monomial, coefficient in terms(size) if len(terms(size)) <= 4 else ():
        if (
            len(monomial) == 1
            and monomial[0].kind in ("min", "max")
            and (monomial[0].kind == kind) == (coefficient > 0)
        ):
            rest = size - of_atom(monomial[0]) * coefficient
            x, y = (rest + arg * coefficient for arg in monomial[0].args)
            yield from ((x, y), (y, x))


def _extreme(kind: str, a: Size, b: Size) -> Size:
    for outer, other in ((a, b), (b, a)):
        for kept, dropped in _sides(outer, kind):
            # max(max(x, y) + c, z) is max(x + c, z) where z >= y + c, so that slices of slices stay flat.
            if nonnegative(dropped - other if kind == "min" else other - dropped):
                return _extreme(kind, kept, other)
    if nonnegative(b - a):
        return a if kind == "min" else b
    if nonnegative(a - b):
        return b if kind == "min" else a
    pick = min if kind == "min" else max
    args = tuple(sorted((a, b), key=stable_hash))
    return make_atom(kind, args, pick(lo(a), lo(b)), pick(hi(a), hi(b)), args)


def minimum(a: Size, b: Size) -> Size:
    return _extreme("min", a, b)


def maximum(a: Size, b: Size) -> Size:
    return _extreme("max", a, b)


def clamp(size: Size, low: Size, high: Size) -> Size:
    return minimum(maximum(size, low), high)


# Division


def _without(monomial: Monomial, factor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@functools.lru_cache(maxsize=1 << 15)
def _divide(a: Size, b: Size) -> tuple[Size, Size]:
    """Polynomial division: (q, r) with a == q*b + r."""
    (lead, scale), *others = terms(b)
    quotient: Size = 0
    for _ in range(8):
        step = polynomial({
            rest: coefficient // scale
            for monomial, coefficient in terms(a)
            if (rest := _without(monomial, lead)) is not None and (coefficient % scale == 0 or not monomial)
        })  # fmt: skip
        if step == 0:
            break
        quotient, a = quotient + step, a - step * b
        if not others:
            break
    return quotient, a


def _factorings(a: Size, b: Size) -> Iterator[tuple[Size, Size, Size, Size]]:
    """Each (f, x, y, c) with a == f*x + y, b == f*c and 0 <= y < f, the largest f first."""
    if len(terms(b)) != 1:
        return
    lead, scale = terms(b)[0]
    factors = {
        (tuple(atom for atom in dict.fromkeys(lead) if atom in monomial), math.gcd(coefficient, scale))
        for monomial, coefficient in terms(a)
    }
    factors |= {((), number) for _, number in factors}
    for monomial, number in sorted(factors, key=lambda f: (-len(f[0]), -f[1], stable_hash(f))):
        factor = polynomial({monomial: number})
        if factor != 1:
            x, y = _divide(a, factor)
            if x != 0 and within(y, factor):
                yield factor, x, y, _divide(b, factor)[0]


def _split(a: Size, b: Size) -> tuple[Size, Size]:
    """Like `_divide`, but leaves `a` whole where taking multiples of `b` out would only complicate it."""
    quotient, rest = _divide(a, b)
    if hi(rest) < 0 and within(rest + b, b):
        return quotient - 1, rest + b
    if len(terms(b)) > 1 and len(terms(rest)) >= len(terms(a)) and not within(rest, b):
        return 0, a
    return quotient, rest


@functools.lru_cache(maxsize=1 << 15)
def floordiv(a: Size, b: Size) -> Size:
    if b == 0 or a == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if hi(b) < 0:
        return floordiv(-a, -b)
    if lo(b) < 0 or varying(b):
        reach = max(-lo(a), hi(a))
        return make_atom("div", (a, b), 0 if lo(a) >= 0 and lo(b) >= 0 else -reach, reach, (a, b))
    quotient, a = _split(recombine(a), b)
    if a == 0 or within(a, b):
        return quotient
    for _, x, _, cofactor in _factorings(a, b):
        return quotient + floordiv(x, cofactor)
    for monomial, coefficient in terms(a):
        if coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "div":
            x, c = monomial[0].args
            rest = a - of_atom(monomial[0])
            if lo(c) >= 0 and not varying(c) and isinstance(rest, int):
                return quotient + floordiv(x + rest * c, c * b)
    if isinstance(a, Expr) and a.atom and a.atom.kind == "mod" and lo(a.atom.args[1]) >= 0:
        cofactor, rest = _divide(a.atom.args[1], b)
        if rest == 0:
            return quotient + mod(floordiv(a.atom.args[0], b), cofactor)
    corners = [x // y for x in (0 if lo(a) < 0 and nonnegative(a) else lo(a), hi(a)) for y in (max(lo(b), 1), hi(b))]
    return quotient + make_atom("div", (a, b), min(corners), max(corners), (a, b))


@functools.lru_cache(maxsize=1 << 15)
def mod(a: Size, b: Size) -> Size:
    if b == 0 or a == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if lo(b) < 0 or varying(b):
        return make_atom("mod", (a, b), min(lo(b) + 1, 0), max(hi(b) - 1, 0), (a, b))
    _, a = _split(recombine(a), b)
    if a == 0 or within(a, b):
        return a
    for factor, x, y, cofactor in _factorings(a, b):
        return factor * mod(x, cofactor) + y
    if isinstance(a, Expr) and a.atom and a.atom.kind == "mod" and _divide(a.atom.args[1], b)[1] == 0:
        return mod(a.atom.args[0], b)
    return make_atom("mod", (a, b), 0, min(hi(b) - 1, hi(a)) if lo(a) >= 0 else hi(b) - 1, (a, b))


def ceildiv(a: Size, b: Size) -> Size:
    return floordiv(a + b - 1, b)


def _divisions(size: Size) -> int:
    return len({atom for atom in atoms(size) if atom.kind in ("div", "mod")})


@functools.lru_cache(maxsize=1 << 15)
def recombine(size: Size) -> Size:
    """Put together what a reshape took apart: (x // n)*n + x % n is x."""
    if _divisions(size) < 2:
        return size
    for atom in dict.fromkeys(atoms(size)):
        if atom.kind == "mod" and atom.varying:
            a, b = atom.args
            factor, rest = _divide(size, of_atom(atom))
            expanded = rest + factor * (a - b * floordiv(a, b))
            if _divisions(expanded) < _divisions(size) and atom not in atoms(expanded):
                return recombine(expanded)
    return size


def contiguous_strides(shape: Sequence[Size]) -> Shape:
    strides: list[Size] = [1] * len(shape)
    for axis in range(len(shape) - 2, -1, -1):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def dot(indices: Sequence[Size], strides: Sequence[Size]) -> Size:
    return recombine(total(i * stride for i, stride in zip(indices, strides, strict=True)))


def flatten(indices: Sequence[Size], shape: Sequence[Size]) -> Size:
    return dot(indices, contiguous_strides(shape))


def unflatten(position: Size, shape: Sequence[Size]) -> Shape:
    """The indices of the element at a row-major position, which must lie inside the shape."""
    first = next((axis for axis, extent in enumerate(shape) if extent != 1), len(shape))
    indices: list[Size] = [0] * len(shape)
    for axis in range(len(shape) - 1, first, -1):
        indices[axis], position = mod(position, shape[axis]), floordiv(position, shape[axis])
    if first < len(shape):
        indices[first] = position
    return tuple(indices)


def linear(size: Size, variables: Sequence[Size]) -> tuple[Size, Shape] | None:
    """Write a size as rest + sum(stride * variable), if the strides are the same all through a kernel."""
    strides: list[Size] = []
    for variable in variables:
        stride, size = (0, size) if isinstance(variable, int) else _divide(size, variable)
        strides.append(stride)
    if any(map(varying, strides)) or any(free(variable) & free(size) for variable in variables):
        return None
    return size, tuple(strides)


def extremes(size: Size) -> tuple[Size, Size]:
    """A lower and an upper bound that hold all through a kernel, in terms of symbols."""
    return _floor(size), -_floor(-size)
