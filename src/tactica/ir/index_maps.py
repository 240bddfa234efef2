"""The index maps of views: reshapes, the splitting of loop variables that makes indices linear, and inverses."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from tactica.ir import rewrite, sizes
from tactica.ir.sizes import Atom, Shape, Size


def reshaped_indices(indices: Sequence[Size], shape: Sequence[Size], target: Sequence[Size]) -> Shape:
    """Where the element at `indices` of `shape` lies in `target`.

    Runs of axes with equal products are mapped apart, so that an axis which is left alone keeps its index.
    """
    result: list[Size] = []
    i = j = 0
    while j < len(target):
        ends = (
            (a, b)
            for b in range(j + 1, len(target))
            for a in range(i, len(shape) + 1)
            if sizes.product(shape[i:a]) == sizes.product(target[j:b])
        )
        a, b = next(ends, (len(shape), len(target)))
        result.extend(sizes.unflatten(sizes.flatten(indices[i:a], shape[i:a]), target[j:b]))
        i, j = a, b
    return tuple(result)


def solve_position(variables: Sequence[Size], shape: Sequence[Size], position: Size, at: Size) -> Shape | None:
    """Solve `position(variables) == at`, if `position` takes each value below the shape's product just once."""
    form = sizes.linear(position, variables)
    if form is None or form[0] != 0:
        return None
    remaining = {axis: stride for axis, stride in enumerate(form[1]) if shape[axis] != 1}
    order: list[int] = []
    while remaining:
        expected = sizes.product(shape[axis] for axis in order)
        axis = next((axis for axis, stride in remaining.items() if stride == expected), None)
        if axis is None:
            return None
        order.insert(0, axis)
        del remaining[axis]
    solved = dict(zip(order, sizes.unflatten(at, [shape[axis] for axis in order]), strict=True))
    return tuple(solved.get(axis, 0) for axis in range(len(shape)))


class Split(NamedTuple):
    variables: Shape
    """The new ones."""
    values: Shape
    """Each old variable, in terms of the new."""
    indices: Shape
    replaced: tuple[tuple[Size, Size], ...] = ()
    """The value and the extent of each variable that was split, whether it was an old one or a part of one."""


def _divisions(size: Size) -> Iterator[Atom]:
    """The divisions by a divisor that does not vary, the innermost first."""
    for atom in sizes.atoms(size):
        if atom.kind in ("div", "mod") and atom.varying:
            yield from _divisions(atom.args[0])
            if not sizes.varying(atom.args[1]) and sizes.hi(atom.args[1]) > 1 and sizes.lo(atom.args[1]) >= 0:
                yield atom


_Step: TypeAlias = tuple[Shape, Shape, dict[Atom, Size]]
"""Some variables, those that take their place, and the substitution."""


def _next_roll(found: Split) -> _Step | None:
    """For (x + shift) % period, where some variables count x through the period. It may be cut into runs."""
    remainders = (atom for index in found.indices for atom in _divisions(index) if atom.kind == "mod")
    for atom in sorted(remainders, key=lambda atom: -sizes.depth(atom.args[0])):  # One cut into runs tells more.
        (whole, runs), run = atom.args, 1
        inner = next((one for one in sizes.atoms(whole) if isinstance(whole - sizes.of_atom(one), int)), None)
        if inner and inner.kind == "div":
            run = inner.args[1]
            whole = inner.args[0] + (whole - sizes.of_atom(inner)) * run
        old = tuple(variable for variable in found.variables if sizes.free(variable) <= atom.free)
        extents, form = list(map(sizes.extent_of, old)), sizes.linear(whole, old)
        if not old or form is None or not isinstance(shift := form[0], int) or sizes.product(extents) != runs * run:
            continue
        high, low = sizes.index(f"{old[0]!r}r", runs), sizes.index(f"{old[0]!r}s", run)
        values = solve_position(old, extents, whole - shift, (high * run + low - shift) % (runs * run))
        if values is not None:
            known = ((whole % run, low), (whole % (runs * run), high * run + low))
            within = {size.atom: value for size, value in known if not isinstance(size, int) and size.atom}
            return old, (high,) if run == 1 else (high, low), rewrite.binding(old, values) | within | {atom: high}
    return None


def _next_split(found: Split, exact: bool) -> _Step | None:
    # The largest divisor comes first, so that equal indices split alike, and into the fewest variables.
    divisions = (atom for index in found.indices for atom in _divisions(index))
    for atom in sorted(divisions, key=lambda atom: -sizes.hi(atom.args[1])):
        dividend, divisor = atom.args
        for variable in (one for one in found.variables if sizes.free(one) <= atom.free):
            shift, extent, name = dividend - variable, sizes.extent_of(variable), repr(variable)
            if not isinstance(shift, int) or (exact and (shift or extent % divisor != 0)):
                continue
            count = extent // divisor if not shift and extent % divisor == 0 else sizes.ceildiv(extent + shift, divisor)
            if shift >= 0 and sizes.hi(count) > 1:
                high, low = sizes.index(f"{name}h", count), sizes.index(f"{name}l", divisor)
                return (variable,), (high, low), {sizes.atom_of(variable): high * divisor + low - shift}
    return None


def split_variables(variables: Sequence[Size], indices: Sequence[Size], exact: bool = True) -> Split:
    """Split each variable that the indices divide into its quotient and remainder.

    With `exact`, the new variables range over just the points that the old ones did. Without, they may cover more.
    """
    found = Split(tuple(v for v in variables if not isinstance(v, int)), tuple(variables), tuple(indices))
    for _ in range(sizes.MAX_DEPTH):
        if (step := (None if exact else _next_roll(found)) or _next_split(found, exact)) is None:
            break
        old, new, substitution = step
        rewriter = rewrite.Rewriter(substitution)
        successors = dict.fromkeys(old, Shape()) | {old[0]: new}
        kept = tuple(part for variable in found.variables for part in successors.get(variable, (variable,)))
        bounds = (*found.replaced, *((variable, sizes.extent_of(variable)) for variable in old))
        replaced = tuple((rewriter.size(value), extent) for value, extent in bounds)
        found = Split(kept, rewriter.sizes(found.values), rewriter.sizes(found.indices), replaced)
    return found


def invert(variables: Sequence[Size], indices: Sequence[Size], at: Sequence[Size]) -> tuple[Shape, Size] | None:
    """The one point at which the indices equal `at`, and the condition that there is one.

    None where two points might give the same indices.
    """
    found = split_variables(variables, indices, exact=False)
    solved: dict[Size, Size] = {}
    conditions: list[Size] = []
    for index, wanted in zip(found.indices, at, strict=True):
        form = sizes.linear(index, found.variables)
        if form is None or sizes.varying(form[0]):
            return None
        terms = ((stride, variable) for stride, variable in zip(form[1], found.variables, strict=True) if stride != 0)
        digits, position = sorted(terms, key=lambda term: sizes.hi(term[0])), wanted - form[0]
        if digits and (digits[0][0] != 1 or any(variable in solved for _, variable in digits)):
            return None
        conditions.append(sizes.ge(position, 0) if digits else sizes.eq(position, 0))
        for (stride, variable), (following, _) in itertools.pairwise(digits):
            if following % stride != 0 or not sizes.nonnegative(following - stride * sizes.extent_of(variable)):
                return None
            solved[variable] = position // stride % (following // stride)
        if digits:
            solved[digits[-1][1]] = position // digits[-1][0]
    if len(solved) < len(found.variables):
        return None
    solution = rewrite.Rewriter(rewrite.binding(list(solved), list(solved.values())))
    conditions += [sizes.lt(value, sizes.extent_of(variable)) for variable, value in solved.items()]
    # A part that overran its extent would carry into the next, and give a point that reads another element.
    conditions += [sizes.inside(solution.size(value), extent) for value, extent in found.replaced]
    return solution.sizes(found.values), sizes.product(conditions)
