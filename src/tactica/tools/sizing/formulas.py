"""Sizes as people would write them. The exact expression is often long, and a short one that agrees stands in."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from tactica.ir import rewrite, sizes
from tactica.ir.sizes import Atom, Shape, Size

from .space import Points, Space

_LONGEST = 160
_FEWEST_SAMPLES = 12


class _TooIntricate(Exception):
    pass


def symbol_names(space: Space) -> dict[str, str]:
    """A free dim goes by its name in the file, unless an earlier one has taken that."""
    dims = {value.name: value.type.tensor_type.shape.dim for value in space.recipe.model.graph.input}
    declared = {
        name: dims[origin.input][origin.position].dim_param
        for name, origin in space.origins.items()
        if name not in space.tied and not origin.is_value and origin.position < len(dims[origin.input])
    }
    first = {text: name for name, text in reversed(declared.items()) if text.isidentifier()}
    usable = {name: text for text, name in first.items()}
    return {name: usable.get(name, str(origin)) for name, origin in space.origins.items()}


class Formulas:
    def __init__(self, space: Space, samples: Points, names: Mapping[str, str]) -> None:
        """`samples` are valid points, spread widely."""
        self._space, self._samples, self._names = space, samples, names
        self._trusted = samples.count >= _FEWEST_SAMPLES
        self._atom = functools.cache(self._simplified)

    def shape(self, shape: Shape) -> tuple[int | str, ...]:
        return tuple(self.dim(extent) for extent in shape)

    def dim(self, size: Size) -> int | str:
        """A number, a formula, or "?" where the data decides it or no formula is short enough to help."""
        if isinstance(size, int):
            return size
        if not self._space.imported.symbols.from_inputs(size):
            return "?"
        if (fit := self.linear(size)) is not None:
            if set(fit) <= {""}:
                return int(fit.get("", 0))
            return _sum([(factor, [self._names[name]] if name else []) for name, factor in fit.items()])
        try:
            simple = self._rebuilt(size)
            text = self._text(simple)
        except _TooIntricate:
            return "?"
        agrees = np.array_equal(self._samples(simple), self._samples(size))
        return text if agrees and len(text) <= _LONGEST else "?"

    def linear(self, size: Size) -> dict[str, Fraction] | None:
        """The factor of each free symbol, and under "" the constant, if the size is their sum at every sample."""
        samples, roots = self._samples, self._space.roots(size)
        names = [name for name in self._space.usual if name in roots]
        columns = [np.broadcast_to(samples.symbol(name), samples.count) for name in names]
        if not self._trusted or any(len(set(column)) < 3 for column in columns):
            return None
        matrix, wanted = np.stack([*columns, np.ones(samples.count, object)], 1), samples(size)
        solution, _, rank, _ = np.linalg.lstsq(matrix.astype(float), wanted.astype(float), rcond=None)
        factors = [Fraction(x).limit_denominator(4096) for x in solution]
        if rank < len(factors) or not np.array_equal(matrix @ np.array(factors, object), wanted):
            return None
        return {name: factor for name, factor in zip([*names, ""], factors, strict=True) if factor}

    def _rebuilt(self, size: Size) -> Size:
        whole = sizes.total(sizes.product(map(self._atom, atoms)) * factor for atoms, factor in sizes.terms(size))
        symbols: dict[str, Size] = {"": 1, **{atom.args[0]: sizes.of_atom(atom) for atom in sizes.free(whole)}}
        fit = self.linear(whole) if any(atom.kind != "symbol" for atom in sizes.atoms(whole)) else None
        if fit is None or any(factor.denominator > 1 for factor in fit.values()):
            return whole
        return sizes.total(symbols[name] * int(factor) for name, factor in fit.items())

    def _simplified(self, atom: Atom) -> Size:
        if atom.kind == "symbol":
            tied = self._space.tied.get(atom.args[0])
            return sizes.of_atom(atom) if tied is None else self._rebuilt(tied)
        if atom.kind == "host":
            return sizes.floordiv(*self._ratio(atom.args[0]))
        parts = list(map(self._rebuilt, atom.args))
        seen = self._samples(sizes.of_atom(atom))
        if self._trusted and atom.kind in ("ge0", "eq0", "mod") and len(set(seen)) == 1:
            return int(seen[0])
        if self._trusted and atom.kind in ("min", "max"):
            for part in parts:
                if np.array_equal(self._samples(part), seen):
                    return part
        if atom.kind == "div" and isinstance(parts[1], int) and all(n < 0 for term, n in sizes.terms(parts[0]) if term):
            return -sizes.ceildiv(-parts[0], parts[1])
        return rewrite.REBUILD[atom.kind](*parts)

    def _ratio(self, tree: tuple[Any, ...]) -> tuple[Size, Size]:
        """Float arithmetic on sizes, as a numerator and a denominator."""
        op, is_float = tree[0], "float" in tree[1]
        if op == "size":
            return self._rebuilt(tree[2]), 1
        if op == "const":
            if not np.isfinite(number := float.fromhex(tree[2]) if is_float else float(tree[2])):
                raise _TooIntricate
            return Fraction(number).limit_denominator(4096).as_integer_ratio()
        (a, b), (c, d) = self._ratio(tree[2]), self._ratio(tree[-1])
        ratios = {
            "cast": (a, b),
            "floor": (sizes.floordiv(a, b), 1),
            "ceil": (sizes.ceildiv(a, b), 1),
            "neg": (-a, b),
            "add": (a * d + c * b, b * d),
            "sub": (a * d - c * b, b * d),
            "mul": (a * c, b * d),
            "exact_mul": (a * c, b * d),
            "div": (a * d, b * c),
        }
        if op not in ratios:
            raise _TooIntricate
        return ratios[op] if is_float else (sizes.floordiv(*ratios[op]), 1)

    def _text(self, size: Size) -> str:
        terms = [(Fraction(factor), sorted(map(self._factor, atoms))) for atoms, factor in sizes.terms(size)]
        text = _sum(sorted(terms, key=lambda term: (not term[1], term[1])))
        if len(text) > 2 * _LONGEST:
            raise _TooIntricate
        atom = None if isinstance(size, int) else size.atom
        return text[1:-1] if atom and atom.kind in ("div", "mod") else text

    def _factor(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            return self._names[atom.args[0]]
        parts = list(map(self._text, atom.args))
        if atom.kind in ("min", "max"):
            return f"{atom.kind}({', '.join(parts)})"
        if atom.kind in ("ge0", "eq0"):
            return f"({parts[0]} {'>=' if atom.kind == 'ge0' else '=='} 0)"
        plain = (isinstance(arg, int) or (arg.atom and arg.atom.kind == "symbol") for arg in atom.args)
        a, b = (part if is_plain else f"({part})" for part, is_plain in zip(parts, plain, strict=True))
        return f"({a}{'//' if atom.kind == 'div' else '%'}{b})"


def _sum(terms: list[tuple[Fraction, list[str]]]) -> str:
    text = ""
    for factor, names in sorted(terms, key=lambda term: term[0] < 0):
        product = "*".join([str(abs(factor.numerator))] * (abs(factor.numerator) != 1 or not names) + names)
        text += (
            (" - " if factor < 0 else " + ") + product + (f"/{factor.denominator}" if factor.denominator > 1 else "")
        )
    return text[3:] if text.startswith(" + ") else "-" + text[3:] if text else "0"
