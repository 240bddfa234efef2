"""Einsum, GroupedMatMul, Det and Inverse."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F64
from tactica.ir.primitives import Determinant, Inverse
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_rank, check_shape
from .contractions import matmul
from .indexing import strict_index
from .views import reshaped

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")
_MAX_EXPANDED = 3


def _square(g: Builder, x: Tensor) -> Size:
    if x.rank < 2:
        raise ValueError("its input must have at least two dims")
    return g.same(x.shape[-2], x.shape[-1], "the sides of its matrices")


def _by_minors(entry: Callable[[int, int], Scalar], columns: Sequence[int]) -> Scalar:
    """The determinant of the first rows, as many as there are columns."""
    last = len(columns) - 1
    terms = (
        entry(last, c).to(F64) * _by_minors(entry, [*columns[:k], *columns[k + 1 :]]) * (-1) ** (last + k)
        for k, c in enumerate(columns)
    )
    return scalars.fold("add", terms) if columns else scalars.const(1, F64)


@lowering("Det")
def determinant(g: Builder, x: Tensor) -> Tensor:
    batch, n = x.shape[:-2], _square(g, x)
    if isinstance(n, int) and n <= _MAX_EXPANDED:
        return g.loop(batch, lambda *i: _by_minors(lambda r, c: x[(*i, r, c)], range(n)).to(x.dtype))
    (result,) = g.primitive(Determinant(sizes.product(batch), n), [g.cast(x, F64)], (F64, batch))
    return g.cast(result, x.dtype)


@lowering("Inverse", domain="com.microsoft")
def inverse(g: Builder, x: Tensor) -> Tensor:
    n = _square(g, x)
    if not isinstance(n, int) or n > _MAX_EXPANDED + 1:
        operation = Inverse(sizes.product(x.shape[:-2]), n)
        return g.cast(g.primitive(operation, [g.cast(x, F64)], (F64, x.shape))[0], x.dtype)

    def element(*i: Size) -> Scalar:
        *at, column, row = i
        minor = _by_minors(lambda r, c: x[(*at, r + sizes.le(row, r), c + sizes.le(column, c))], range(n - 1))
        whole = _by_minors(lambda r, c: x[(*at, r, c)], range(n))
        return (scalars.select((row + column) % 2, -minor, minor) / whole).to(x.dtype)

    return g.loop(x.shape, element)


@lowering("GroupedMatMul", since=29)
def grouped_matmul(
    g: Builder, x: Tensor, weights: Tensor, chosen: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    # ONNX's function for it would first copy a whole matrix for every selection.
    for tensor, what, rank in ((x, "input", 2), (weights, "weights", 3), (chosen, "group_indices", 2)):
        check_rank(tensor, what, rank)
    groups, width = weights.shape[0], weights.shape[1 if transB else 2]
    k_extent = g.same(x.shape[1], weights.shape[2 if transB else 1], "the inner sizes of its operands")
    rows = g.same(x.shape[0], chosen.shape[0], "the row counts of its input and its indices")
    check_shape(g, bias, "bias", groups, width)

    def element(row: Size, selection: Size, n: Size) -> Scalar:
        group = strict_index(g, chosen[row, selection], groups)
        total = loops.reduce(
            "add", [k_extent], lambda k: x[row, k] * weights[(group, n, k) if transB else (group, k, n)]
        )
        return total if bias is None else total + bias[group, n]

    return g.loop([rows, chosen.shape[1], width], element)


class _Operand(NamedTuple):
    tensor: Tensor
    labels: list[str]
    """One for each axis, all different."""

    def at(self, point: Mapping[str, Size]) -> Scalar:
        return self.tensor[[point[label] for label in self.labels]]


def _labels(term: str, spread: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, since that is how they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *(str(k) for k in range(spread if dots else 0, 0, -1)), *after]


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(map(_TERM.fullmatch, (*terms, right))):
        raise ValueError(f"its equation {equation!r} is not one for {len(ranks)} inputs")
    spreads = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for term, spread, rank in zip(terms, spreads, ranks, strict=True):
        if spread < 0 or (spread and "..." not in term):
            raise ValueError(f"the term {term!r} of its equation does not suit an input of rank {rank}")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    result = _labels(right, max(spreads))
    if len(set(result)) < len(result) or any(label.isalpha() and label not in left for label in result):
        raise ValueError(f"the result of its equation {equation!r} repeats a letter, or has one that no input has")
    return list(map(_labels, terms, spreads)), result


def _summed(g: Builder, factors: Sequence[_Operand], labels: list[str], extents: Mapping[str, Size]) -> _Operand:
    """The product of the factors, summed over every label but those given."""
    gone = list(dict.fromkeys(label for factor in factors for label in factor.labels if label not in labels))

    def term(*indices: Size) -> Scalar:
        point = dict(zip((*labels, *gone), indices, strict=True))
        return scalars.fold("mul", (factor.at(point) for factor in factors))

    summed = [extents[label] for label in gone]
    shape = [extents[label] for label in labels]
    return _Operand(g.loop(shape, lambda *i: loops.reduce("add", summed, lambda *r: term(*i, *r))), labels)


def _contracted(g: Builder, a: _Operand, b: _Operand, needed: set[str], extents: Mapping[str, Size]) -> _Operand:
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels and label in needed]
    columns = [label for label in b.labels if label not in a.labels and label in needed]
    labels = [*batch, *rows, *columns]
    if not inner or not (rows or columns):
        a, b = _summed(g, [a], batch + rows + inner, extents), _summed(g, [b], batch + columns + inner, extents)
        return _summed(g, [a, b], labels, extents)

    def matrix(operand: _Operand, down: list[str], across: list[str]) -> Tensor:
        sides = [sizes.product(extents[label] for label in side) for side in (down, across)]
        arranged = _summed(g, [operand], [*batch, *down, *across], extents).tensor
        return reshaped(g, arranged, [*arranged.shape[: len(batch)], *sides])

    product = matmul(g, matrix(a, rows, inner), matrix(b, inner, columns))
    return _Operand(reshaped(g, product, [extents[label] for label in labels]), labels)


@lowering("Einsum")
def einsum(g: Builder, *inputs: Tensor, equation: str) -> Tensor:
    if len({x.dtype for x in inputs}) > 1:
        raise ValueError("its inputs differ in type")
    terms, result = _parse(equation, [x.rank for x in inputs])
    extents: dict[str, Size] = {}
    for x, term in zip(inputs, terms, strict=True):
        for label, extent in zip(term, x.shape, strict=True):
            g.same(extent, x.shape[term.index(label)], f"the sides of the diagonal {label!r}")
            ((extents[label],), _) = g.broadcast((extents.get(label, 1),), (extent,))

    def spread(x: Tensor, term: list[str]) -> _Operand:
        _, (read, _) = g.broadcast(x.shape, tuple(extents[label] for label in term))
        labels = list(dict.fromkeys(term))
        shape = [extents[label] for label in labels]
        return _Operand(g.loop(shape, lambda *i: x[read([i[labels.index(label)] for label in term])]), labels)

    operands = list(map(spread, inputs, terms))

    def needed_after(pair: tuple[int, int]) -> set[str]:
        return {*result, *(label for k, other in enumerate(operands) if k not in pair for label in other.labels)}

    def work(pair: tuple[int, int]) -> int:
        return g.symbols.hint(sizes.product(extents[label] for label in {x for k in pair for x in operands[k].labels}))

    while len(operands) > 1:
        i, j = min(itertools.combinations(range(len(operands)), 2), key=work)
        operands[i] = _contracted(g, operands[i], operands[j], needed_after((i, j)), extents)
        del operands[j]
    return _summed(g, operands, result, extents).tensor
