"""The input sizes that a model accepts, as a space that can be searched."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tactica.importer.convert import convert
from tactica.importer.symbols import NeedsExample
from tactica.ir import numerics, sizes
from tactica.ir.constraints import Constraint, Origin
from tactica.ir.interface import MAX_VALUES, Example, Profile, TensorSpec
from tactica.ir.sizes import Atom, Size
from tactica.onnx_model import signature
from tactica.onnx_model.reader import Recipe

Column: TypeAlias = np.ndarray
"""A Python integer for each of many points."""
Point: TypeAlias = dict[str, int]
Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

SCANNED = 4096
_ONE_AS_FLOAT_BITS = int(np.float64(1).view(np.int64))
_MOST_REPAIRS = 64
_ATOMS: dict[str, Any] = {
    "div": lambda a, b: np.where(b == 0, 0, a // np.where(b == 0, 1, b)),
    "mod": lambda a, b: a % np.where(b == 0, 1, b),
    "min": np.minimum,
    "max": np.maximum,
    "ge0": lambda a: (a >= 0).astype(np.int64),
    "eq0": lambda a: (a == 0).astype(np.int64),
}


class Points:
    """Evaluates sizes at many points at once. A symbol that is not given follows from `tied`."""

    def __init__(self, given: Mapping[str, Any], tied: Mapping[str, Size]) -> None:
        self.columns = {name: np.array(value, object, ndmin=1) for name, value in given.items()}
        self.count = max(map(len, self.columns.values()), default=1)
        self._tied = tied
        self._known: dict[Any, Column] = {}

    def __call__(self, size: Size) -> Column:
        return np.broadcast_to(self._size(size), self.count)

    def symbol(self, name: str) -> Column:
        return self.columns[name] if name in self.columns else self._size(self._tied[name])

    def meets(self, needs: Iterable[Constraint]) -> Column:
        result = np.ones(self.count, bool)
        for need in needs:
            result &= self(need.condition) != 0
        return result

    def _size(self, size: Size) -> Column:
        if size not in self._known:
            terms: Any = (math.prod(map(self._atom, atoms), start=factor) for atoms, factor in sizes.terms(size))
            self._known[size] = sum(terms, np.zeros(1, object))
        return self._known[size]

    def _atom(self, atom: Atom) -> Column:
        if atom.kind == "symbol":
            return self.symbol(atom.args[0])
        if atom not in self._known:
            if atom.kind == "host":
                clipped: Any = lambda size: np.clip(self._size(size), -(2**63), 2**63 - 1).astype(np.int64)  # noqa: E731
                value = np.atleast_1d(numerics.evaluate_tree(atom.args[0], clipped)).astype(np.int64)
            else:
                value = _ATOMS[atom.kind](*map(self._size, atom.args))
            self._known[atom] = value.astype(object)
        return self._known[atom]


def usual_shape(spec: TensorSpec) -> tuple[int, ...]:
    """A guess for an input whose rank is known."""
    rank = len(spec.shape or ())
    usual = 256 if rank == 4 else 32 if rank > 4 else 128
    return tuple(n or (usual if axis or rank == 1 else 1) for axis, n in enumerate(spec.shape or ()))


def example_of(specs: Sequence[TensorSpec], shapes: Shapes, values: Shapes | None = None) -> Example:
    """A call with these shapes and values, and guesses for the rest."""
    if unranked := [p.name for p in specs if p.shape is None and p.dtype.kind != "object" and p.name not in shapes]:
        raise NeedsExample(f"the model does not record the rank of input {unranked[0]!r}")
    whole = {spec.name: shapes.get(spec.name, usual_shape(spec)) for spec in specs}
    ones = {
        spec.name: (_ONE_AS_FLOAT_BITS if spec.dtype.is_float else 1,) * count
        for spec in specs
        if (count := math.prod(whole[spec.name])) <= MAX_VALUES
    }
    return Example(whole, {**ones, **(values or {})})


def symbols_of(size: Size) -> set[str]:
    return {atom.args[0] for atom in sizes.free(size)}


def point_of(origins: Mapping[str, Origin], call: Example) -> Point:
    """The symbols, free or not, that a call gives a value."""
    known = ((name, o, (call.values if o.is_value else call.shapes).get(o.input, ())) for name, o in origins.items())
    return {name: numbers[origin.position] for name, origin, numbers in known if origin.position < len(numbers)}


class Space:
    """Each dynamic dim, and each value that decides a shape, is a symbol: free, or tied to others by an equation.

    Sizes that meet in a broadcast are taken to be equal. Raises `NeedsExample` if an input's rank is unknown.
    """

    def __init__(self, recipe: Recipe, shapes: Shapes | None = None, values: Shapes | None = None) -> None:
        self.recipe = recipe
        self.specs = signature.input_specs(recipe.model.graph)
        self.caveat: str | None = None
        """Why what it says may hold only for some calls."""
        try:
            self.imported = convert(recipe, Profile())
        except NeedsExample as reason:
            self.imported = convert(recipe, Profile(), example_of(self.specs, shapes or {}, values))
            self.caveat = str(reason)
        self.origins = self.imported.symbols.origins
        self.needs = self.imported.symbols.needs_of(self.imported.graph)
        self.tied = dict(self.imported.symbols.aliases)
        for need in self.needs:
            self._tie(need.condition)
        floats = {spec.name for spec in self.specs if spec.dtype.is_float}
        self.fixed = {name for name, origin in self.origins.items() if origin.is_value and origin.input in floats}
        """Float values, which a search leaves alone."""
        self.usual = {name: self.imported.symbols.hints[name] for name in self.origins if name not in self.tied}
        self.usual |= {name: _ONE_AS_FLOAT_BITS for name in self.fixed if self.caveat is None}

    def _tie(self, condition: Size) -> None:
        """Solve an equation for the last input dim that stands alone in it."""
        atom = None if isinstance(condition, int) else condition.atom
        if atom is None or atom.kind != "eq0":
            return
        for monomial, factor in sorted(sizes.terms(atom.args[0]), key=lambda term: self._place(term[0]), reverse=True):
            if abs(factor) == 1 and self._place(monomial) >= 0 and (name := monomial[0].args[0]) not in self.tied:
                value = sizes.of_atom(monomial[0]) - atom.args[0] * factor
                others = self.roots(value)
                if name not in others and not any(self.origins[other].is_value for other in others):
                    self.tied[name] = value
                    return

    def _place(self, monomial: Sequence[Atom]) -> int:
        is_dim = len(monomial) == 1 and monomial[0].kind == "symbol" and not self.origins[monomial[0].args[0]].is_value
        return list(self.origins).index(monomial[0].args[0]) if is_dim else -1

    def roots(self, size: Size) -> set[str]:
        """The free symbols that decide a size."""
        return {root for s in symbols_of(size) for root in (self.roots(self.tied[s]) if s in self.tied else [s])}

    def at(self, given: Mapping[str, Any]) -> Points:
        return Points(given, self.tied)

    def call_at(self, point: Point) -> Example:
        points = self.at(point)
        shapes = {t.name: tuple(points(extent)[0] for extent in t.shape) for t in self.imported.graph.inputs}
        values: dict[str, tuple[int, ...]] = {}
        for name, origin in self.origins.items():
            if origin.is_value:
                values[origin.input] = (*values.get(origin.input, ()), points.symbol(name)[0])
        return Example(shapes, values)

    def near(self, wanted: Point, pinned: Point | None = None) -> Point | None:
        """A valid point close to `wanted`, if one is found. It mends the first broken need, over and over."""
        point, held = {**self.usual, **wanted, **(pinned or {})}, {*(pinned or ()), *self.fixed}
        for _ in range(_MOST_REPAIRS):
            points = self.at(point)
            broken = next((at for at, need in enumerate(self.needs) if not points(need.condition)[0]), None)
            if broken is None:
                return point
            movable = [name for name in self.usual if name in self.roots(self.needs[broken].condition) - held]
            repairs = (self._mended(point, group, self.needs[: broken + 1]) for group in self._groups(movable))
            if (mended := next(filter(None, repairs), None)) is None:
                return None
            point = mended
        return None

    def _groups(self, names: list[str]) -> Iterator[list[str]]:
        """Which symbols to move together. A batch of one is the last to go."""
        large = [name for name in names if self.usual[name] > 1]
        yield from ([name] for name in reversed(large))
        yield from (group for group in (large, names) if len(group) > 1)
        yield from ([name] for name in reversed(names) if name not in large)

    def _mended(self, point: Point, group: list[str], needs: Sequence[Constraint]) -> Point | None:
        tried = np.arange(1, SCANNED + 1)
        valid = tried[self.at({**point, **dict.fromkeys(group, tried)}).meets(needs)]
        if not len(valid):
            return None
        # Of sizes that are about as near, a round one is likelier to suit the needs that follow.
        distance = np.abs(np.log(valid / max(point[group[0]], 1))) + 0.1 / (valid & -valid)
        return {**point, **dict.fromkeys(group, int(valid[distance.argmin()]))}

    def scaled(self, batch: int, factor: float, more: int = 0) -> Point | None:
        """A valid point with about this batch, and the other dims about `factor` times the usual, plus `more` each."""
        dims = [name for name in self.usual if not self.origins[name].is_value]
        return self.near({
            name: batch if self.usual[name] == 1 else max(round(self.usual[name] * factor), 1) + more * (at + 1)
            for at, name in enumerate(dims)
        })  # fmt: skip
