"""Makes the indices of a view linear by splitting its loop variables, and inverts such views."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tactica.ir import rewrite, sizes
from tactica.ir.sizes import Atom, Shape, Size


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


def _next_split(found: Split, exact: bool) -> tuple[Size, Shape, dict[Atom, Size]] | None:
    """A variable, those that take its place, and the substitution."""
    # The largest divisor comes first, so that equal indices split alike, and into the fewest variables.
    divisions = (atom for index in found.indices for atom in _divisions(index))
    for atom in sorted(divisions, key=lambda atom: -sizes.hi(atom.args[1])):
        dividend, divisor = atom.args
        for variable in (one for one in found.variables if sizes.free(one) <= atom.free):
            shift, extent, name = dividend - variable, sizes.extent_of(variable), repr(variable)
            if not isinstance(shift, int) or (exact and (shift or extent % divisor != 0)):
                continue
            if atom.kind == "mod" and divisor == extent:  # A roll.
                rolled = sizes.index(f"{name}r", extent)
                return variable, (rolled,), {atom: rolled, sizes.atom_of(variable): (rolled - shift) % extent}
            count = extent // divisor if not shift and extent % divisor == 0 else sizes.ceildiv(extent + shift, divisor)
            if shift >= 0 and sizes.hi(count) > 1:
                high, low = sizes.index(f"{name}h", count), sizes.index(f"{name}l", divisor)
                return variable, (high, low), {sizes.atom_of(variable): high * divisor + low - shift}
    return None


def split_variables(variables: Sequence[Size], indices: Sequence[Size], exact: bool = True) -> Split:
    """Split each variable that the indices divide into its quotient and remainder.

    With `exact`, the new variables range over just the points that the old ones did. Without, they may cover more.
    """
    found = Split(tuple(v for v in variables if not isinstance(v, int)), tuple(variables), tuple(indices))
    for _ in range(sizes.MAX_DEPTH):
        if (step := _next_split(found, exact)) is None:
            break
        old, new, substitution = step
        rewriter = rewrite.Rewriter(substitution)
        kept = tuple(part for variable in found.variables for part in (new if variable == old else (variable,)))
        replaced = tuple((rewriter.size(value), n) for value, n in (*found.replaced, (old, sizes.extent_of(old))))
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
