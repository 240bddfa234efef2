"""Give sizes their values, once the symbols have theirs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tactica.ir import numerics
from tactica.ir.sizes import Atom, Expr, Size, of_atom

_MAX_CHAIN = 64
"""Python's compiler recurses into a chain of additions."""


class Values:
    """Evaluates sizes for one assignment of the symbols, remembering what it has computed."""

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols
        self._known: dict[Expr | Atom, int] = {}

    @classmethod
    def of(cls, known: Mapping[Size, int]) -> Values:
        """The values of these sizes alone, whatever their symbols are."""
        made = cls({})
        made._known = {size: value for size, value in known.items() if isinstance(size, Expr)}
        return made

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        value = self._known.get(size)
        if value is None:
            value = 0
            for monomial, term in size.terms:
                for atom in monomial:
                    term *= self._atom(atom)
                value += term
            self._known[size] = value
        return value

    def all(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        known = self._known
        return tuple([n if isinstance(n, int) else known[n] if n in known else self(n) for n in sizes])

    def known(self, size: Size) -> int | None:
        """None where it depends on a symbol that has no value here, such as one that the data decides."""
        return self(size) if isinstance(size, int) or all(a.args[0] in self.symbols for a in size.free) else None

    def _atom(self, atom: Atom) -> int:
        if atom.kind in ("symbol", "index"):
            return self.symbols[atom.args[0]]
        value = self._known.get(atom)
        if value is None:
            if atom.kind == "host":
                value = int(numerics.evaluate_tree(atom.args[0], self))
            else:
                value = int(_KINDS[atom.kind](*map(self, atom.args)))
            self._known[atom] = value
        return value


_KINDS: dict[str, Callable[..., int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "ge0": lambda a: a >= 0,
    "eq0": lambda a: a == 0,
}
_SPELLINGS = {
    "div": "{0} // {1} if {1} else 0",
    "mod": "{0} % {1} if {1} else 0",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
    "ge0": "1 if {0} >= 0 else 0",
    "eq0": "0 if {0} else 1",
}


class Evaluator:
    """Evaluates the same sizes again and again, as generated Python, which is much faster than `Values`."""

    def __init__(self, wanted: Sequence[Expr]) -> None:
        self._wanted, self._names = wanted, dict[Expr | Atom, str]()
        self._lines, self._interpreted = list[str](), list[Size]()
        results = "".join(f"{self._name(size)}, " for size in wanted)
        namespace: dict[str, Any] = {"Values": Values, "interpreted": self._interpreted}
        exec("\n ".join(["def numbers(symbols):", *self._lines, f"return ({results})"]), namespace)
        self.numbers: Callable[[Mapping[str, int]], tuple[int, ...]] = namespace.pop("numbers")

    def values(self, symbols: Mapping[str, int]) -> Values:
        found = Values(symbols)
        found._known = dict(zip(self._wanted, self.numbers(symbols), strict=True))
        return found

    def _name(self, item: Size | Atom) -> str:
        if isinstance(item, int):
            return f"({item:d})"
        if isinstance(item, Expr) and item.atom:
            item = item.atom
        if item not in self._names:
            if isinstance(item, Expr):
                terms = ([*[self._name(c)] * (c != 1 or not atoms), *map(self._name, atoms)] for atoms, c in item.terms)
                parts = [" * ".join(factors) for factors in terms]
                text = " + ".join(parts) if len(parts) <= _MAX_CHAIN else f"sum([{', '.join(parts)}])"
            elif item.kind in _SPELLINGS:
                text = _SPELLINGS[item.kind].format(*map(self._name, item.args))
            elif item.kind == "symbol":
                text = f"symbols[{str(item.args[0])!r}]"
            else:
                text = f"Values(symbols)(interpreted[{len(self._interpreted)}])"
                self._interpreted.append(of_atom(item))
            self._names[item] = f"x{len(self._names)}"
            self._lines.append(f"{self._names[item]} = {text}")
        return self._names[item]
