"""Sizes as C functions of the symbols. It mirrors `ir.values`."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from tactica.backends import c_operations as c
from tactica.errors import ModelError
from tactica.ir import dtypes
from tactica.ir.dtypes import F64, I64, DType
from tactica.ir.sizes import Atom, Expr, Size

from .c_source import CSource

_SPELLINGS = {
    "div": "tr_div({0}, {1})",
    "mod": "tr_mod({0}, {1})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "ge0": "{0} >= 0",
    "eq0": "{0} == 0",
}
_LARGEST = 2**125


class Symbols(dict[str, int]):
    """Numbers the symbols as they are met."""

    def __missing__(self, name: str) -> int:
        return self.setdefault(name, len(self))


def _constant(value: int) -> str:
    if abs(value) >= _LARGEST:
        raise ModelError(f"the engine cannot be exported: a formula for its sizes holds {value}, which is too large.")
    if abs(value) < 2**63:
        return f"({value})"
    return f"((tr_size){value >> 64} * ((tr_size)1 << 64) + {value % 2**64}ULL)"


def reader(source: CSource, dtype: DType) -> str:
    """A `tr_reader` for elements of this type."""
    value = c.decoded(dtype, f"((const {c.storage_type(dtype)} *)elements)[position]")
    result = c.bitcast(f"(double){value}", F64, I64) if dtype.is_float else value
    return source.function("int64_t", "const void *elements, int64_t position", [f"return {result};"])


class Formula:
    """Gathers the sizes that one function computes, and gives each its position among that function's results."""

    def __init__(self, source: CSource, symbols: Symbols) -> None:
        self._source, self._symbols = source, symbols
        self._used: set[int] = set()
        self._lines: list[str] = []
        self._locals: dict[tuple[str, str], str] = {}
        self._names: dict[Expr | Atom, str] = {}
        self._positions: dict[str, int] = {}

    def __call__(self, *factors: Size) -> int:
        """The position of a size, or of a product of sizes."""
        return self._positions.setdefault(self._chain("mul", map(self._size, factors)), len(self._positions))

    def each(self, sizes: Iterable[Size]) -> str:
        return self._source.ints(map(self, sizes))

    def finish(self) -> str:
        """A pointer to its `tr_formula`."""
        stores = (f"sizes[{at}] = {name};" for name, at in self._positions.items())
        lines = ["int too_large = 0;", *self._lines, *stores, "return too_large;"]
        function = self._source.function("int", "const int64_t *symbols, tr_size *sizes", lines)
        symbols = self._source.ints(sorted(self._used))
        return self._source.pointer("tr_formula", count=len(self._positions), symbols=symbols, evaluate=function)

    def _let(self, value: str, kind: str = "tr_size") -> str:
        if (kind, value) not in self._locals:
            self._locals[kind, value] = name = f"x{len(self._locals)}"
            self._lines.append(f"const {kind} {name} = {value};")
        return self._locals[kind, value]

    def _chain(self, operation: str, operands: Iterable[str]) -> str:
        return functools.reduce(lambda a, b: self._let(f"tr_{operation}(&too_large, {a}, {b})"), operands)

    def _size(self, size: Size) -> str:
        if isinstance(size, int):
            return _constant(int(size))
        if size not in self._names:
            terms = ([*[_constant(n)] * (n != 1 or not atoms), *map(self._atom, atoms)] for atoms, n in size.terms)
            self._names[size] = self._chain("add", (self._chain("mul", factors) for factors in terms))
        return self._names[size]

    def _atom(self, atom: Atom) -> str:
        if atom not in self._names:
            if atom.kind in ("symbol", "index"):
                self._used.add(number := self._symbols[atom.args[0]])
                value = f"symbols[{number}]"
            elif atom.kind == "host":
                value = self._tree(atom.args[0])
            else:
                value = _SPELLINGS[atom.kind].format(*map(self._size, atom.args))
            self._names[atom] = self._let(value)
        return self._names[atom]

    def _tree(self, tree: tuple[Any, ...]) -> str:
        """See `numerics.evaluate_tree`."""
        op, dtype = tree[0], dtypes.named(tree[1])
        if op == "size":
            value = self._size(tree[2])
        elif op == "const":
            value = c.literal(float.fromhex(tree[2]) if dtype.is_float else int(tree[2]), dtype)
        else:
            args, given = list(map(self._tree, tree[2:])), dtypes.named(tree[-1][1])
            if op in ("cast", "bitcast"):
                value = (c.cast if op == "cast" else c.bitcast)(args[0], given, dtype)
            else:
                value = args[0] if op == "finite" else c.operation(op, given, args)
        return self._let(value, c.value_type(dtype))
