"""Folds a LayerNorm or an RMSNorm into the GEMMs that read it, however it was spelled.

A norm is x * r * g + s * g + b, where r and s depend on the row alone, and g and b on the column. So g joins the
weights, r scales the result, and the other terms are sums over the weights, made at load. The GEMM finds r and s from
the sums that the GEMM which made x has stored, or else from the rows of x, which pass through it anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tactica.ir import loops, numerics, rewrite, scalars, sizes
from tactica.ir.contractions import MEAN, MEAN_SQUARE, MOMENT_BLOCK, VARIANCE, Contraction, MatMul, View
from tactica.ir.dtypes import BF16, F16, F32
from tactica.ir.graph import Graph
from tactica.ir.infinities import may_make_infinity
from tactica.ir.ops import LoopNest, Op
from tactica.ir.scalars import Scalar
from tactica.ir.sizes import Size
from tactica.ir.tensors import Phase, Tensor

from .context import Context
from .epilogue_outputs import FEW_ROWS, moments_point

_ONE = scalars.const(1, F32)
_MAX_TERMS = 4
_K_MULTIPLE = 16
_NARROW_COLUMNS = 1024
_LARGE_NORM = 1 << 20
_MAX_WIDENING, _MANY_RESULTS = 4, 1 << 22


class _Term(NamedTuple):
    """The product of x, if it `has_x`, a function of the row's statistics, and one of the column's weights."""

    has_x: bool
    row: Scalar
    column: Scalar


class _Unlike(Exception):
    """The loop is no norm of that form."""


def _uncast(node: Scalar) -> Scalar:
    while (
        node.op == "cast" and node.dtype.compute is F32 and node.dtype.bits >= 16 and node.args[0].dtype.compute is F32
    ):
        node = node.args[0]
    return node


def _is_fixed(node: Scalar, variable: Size) -> bool:
    """Whether it depends on weights and one variable alone."""
    is_weights = all(load.detail.source.phase is Phase.WEIGHTS for load in scalars.loads(node))
    return (
        is_weights
        and not node.reduces
        and not node.checks
        and node.free <= sizes.free(variable)
        and all(part.op != "operand" for part in scalars.walk(node))
    )


class _Norm:
    """A norm's body at one element of a GEMM's operand, taken apart."""

    def __init__(self, body: Scalar, k: Size) -> None:
        self._k, self._count = k, sizes.hi(sizes.extent_of(k))
        outside = scalars.walk(body, into=lambda node: node.op != "reduce")
        found = [node for node in outside if node.op == "load" and node.detail.source.phase is not Phase.WEIGHTS]
        if len(found) != 1 or found[0].children or found[0].detail.mask != 1:
            raise _Unlike
        self.x = found[0]
        self.terms = self._terms(body)
        if sum(term.has_x for term in self.terms) != 1:
            raise _Unlike

    def _statistic(self, node: Scalar) -> Scalar:
        kind, variables = node.detail
        if kind != "add" or tuple(map(sizes.extent_of, variables)) != (self._count,):
            raise _Unlike
        body, x = _uncast(node.args[0]), rewrite.substitute(self.x, [self._k], variables)
        name = MEAN if body is x else None
        if body.op == "mul" and (root := _uncast(body.args[0])) is _uncast(body.args[1]):
            is_centred = root.op == "sub" and _uncast(root.args[0]) is x and self._is_mean(root.args[1])
            name = VARIANCE if is_centred else MEAN_SQUARE if root is x else None
        if name is None:
            raise _Unlike
        return scalars.operand(name, F32) * self._count

    def _is_mean(self, node: Scalar) -> bool:
        return self._of_row(node) is scalars.operand(MEAN, F32)

    def _of_row(self, node: Scalar) -> Scalar:
        node = _uncast(node)
        if node.op == "reduce":
            return self._statistic(node)
        if node.op == "const" and node.dtype.is_float:
            return node.to(F32)
        if node.dtype.compute is not F32 or node.op not in numerics.OPERATIONS:
            raise _Unlike
        args = list(map(self._of_row, node.args))
        if node.op == "div" and args[0].op == "mul" and args[0].args[1] is args[1]:  # A sum over its count.
            return args[0].args[0]
        return scalars.apply(node.op, *args)

    def _terms(self, node: Scalar) -> list[_Term]:
        node = _uncast(node)
        if node is self.x:
            return [_Term(True, _ONE, _ONE)]
        if node.dtype.compute is not F32:
            raise _Unlike
        if _is_fixed(node, self._k):
            return [_Term(False, _ONE, node.to(F32))]
        if not sizes.free(self._k) <= node.free:
            return [_Term(False, self._of_row(node), _ONE)]
        if node.op not in ("add", "sub", "mul", "div"):
            raise _Unlike
        left, right = map(self._terms, node.args)
        if node.op in ("add", "sub"):
            terms = left + (right if node.op == "add" else [term._replace(row=-term.row) for term in right])
        else:
            if len(left) == 1 and not left[0].has_x and node.op == "mul":
                left, right = right, left
            if len(right) != 1 or right[0].has_x:
                raise _Unlike
            by, times = right[0], functools.partial(scalars.apply, node.op)
            terms = [_Term(term.has_x, times(term.row, by.row), times(term.column, by.column)) for term in left]
        if len(terms) > _MAX_TERMS:
            raise _Unlike
        return terms


def _norm_of(op: Op, source: Tensor) -> _Norm | None:
    """The norm that a GEMM reads, if that GEMM can read the norm's input instead."""
    if not isinstance(op, MatMul) or op.a is not source or len(op.shape) != 2 or op.b.phase is not Phase.WEIGHTS:
        return None
    view, norm = op.views["a"], source.producer
    if not isinstance(view.shape[1], int) or not view.shape[1] or view.shape[1] % _K_MULTIPLE or op.shape[1] == 1:
        return None
    assert isinstance(norm, LoopNest)
    try:
        found = _Norm(norm.at(view.indices), view.variables[1])
    except _Unlike:
        return None
    x, indices, _ = found.x.detail
    form = sizes.linear(x.address(indices), view.variables)
    if x.stored_as is not op.operand_type or op.operand_type not in (F16, BF16) or form is None or form[1][1] != 1:
        return None
    is_aligned = sizes.divisible(form[0], 8) and sizes.divisible(form[1][0], 8)
    return found if is_aligned and sizes.nonnegative(form[1][0]) and not sizes.varying(form[0]) else None


def _bias(op: MatMul, result: Scalar) -> tuple[Scalar, Scalar]:
    """The part of an epilogue that is a result plus a function of its column, and that function."""
    readers = [node for node in scalars.walk(op.epilogue) if result in node.args]
    if len(readers) == 1 and readers[0].op == "add":
        other = readers[0].args[readers[0].args[0] is result]
        if _is_fixed(other, op.variables[1]):
            return readers[0], other.to(F32)
    return result, scalars.const(0, F32)


def _fold(op: MatMul, norm: _Norm) -> list[Op]:
    """Rewrites the GEMM, and gives the loops that prepare its weights."""
    a, b, added = op.views["a"], op.views["b"], loops.Helpers(op.nodes[:1])
    (columns, k_extent), (main,) = b.shape, (term for term in norm.terms if term.has_x)
    original = loops.expand(op.b[b.indices], lambda loop: not loop.body.reduces).to(F32)  # So that it is rounded once.

    def weighted(factor: Scalar, n: Size, k: Size) -> Scalar:
        return rewrite.substitute(original, b.variables, (n, k)) * rewrite.substitute(factor, a.variables[1:], [k])

    def typical() -> Scalar:
        total = loops.reduce("add", [k_extent], lambda k: abs(rewrite.substitute(main.column, a.variables[1:], [k])))
        return scalars.maximum(total / k_extent, 1e-30)

    # The gains are brought near 1, so that small ones do not push the weights below what 16 bits hold.
    gain = added.loop((), typical)[()] if main.column.varying else main.column
    weights = added.loop(
        b.shape, lambda n, k: weighted(main.column, n, k) / gain if main.column.varying else weighted(_ONE, n, k)
    )
    weights.storage, weights.is_stored = op.operand_type, True

    def column_sum(term: _Term, n: Size) -> Scalar:
        if term.column is main.column:  # The mean must cancel what the rounded weights made of it.
            return loops.reduce("add", [k_extent], lambda k: weights[n, k].to(F32)) * gain
        return loops.reduce("add", [k_extent], lambda k: weighted(term.column, n, k))

    step, others = 1 + op.is_paired, [term for term in norm.terms if not term.has_x]
    sums = [
        (term.row, added.loop((columns,), functools.partial(column_sum, term))) for term in others if term.row.varying
    ]
    shifts, replacements = [term for term in others if not term.row.varying], {}
    for odd, name in list(enumerate(("result", "odd")))[:step]:
        result, column = scalars.operand(name, op.result.dtype), op.variables[1] // step * step + odd
        whole, bias = _bias(op, result) if shifts else (result, _ONE)

        def shift(n: Size) -> Scalar:
            own = rewrite.substitute(bias, op.variables[1:], [n * step])  # noqa: B023
            return scalars.fold("add", [own, *(term.row * column_sum(term, n * step + odd) for term in shifts)])  # noqa: B023

        # Starting from the shift, each product is one fused multiply-add.
        terms = [added.loop((columns // step,), shift)[op.variables[1] // step]] if shifts else []
        terms += [*(row * each[column] for row, each in sums), result.to(F32) * (main.row * gain)]
        value = scalars.fold("add", terms)
        replacements[whole] = (
            value.to(whole.dtype) if whole.dtype is F32 else scalars.node("cast", whole.dtype, (value,))
        )
    x, indices, _ = norm.x.detail
    x.is_stored, variables = True, loops.variables(b.shape)
    op.views = {"a": View(a.shape, a.variables, indices), "b": View(b.shape, variables, variables)}
    op.a, op.b, op.epilogue = x, weights, rewrite.Rewriter(replace=replacements).scalar(op.epilogue)
    return added


def _recomputed(op: MatMul, norm: _Norm, source: Tensor) -> Callable[[Scalar], Scalar] | None:
    """Has the GEMM store its factors for each row. Gives what turns a load of the norm into its terms."""
    view = op.views["a"]
    if source.numel != sizes.product(view.shape):
        return None
    at = loops.variables(source.shape)
    point = sizes.unflatten(sizes.flatten(at, source.shape), view.shape)
    if rewrite.Rewriter(rewrite.binding(view.variables, point)).sizes(view.indices) != at:
        return None
    factors = {term.row: Tensor(F32, view.shape[:1]) for term in norm.terms if term.row.varying}
    op.row_outputs, op.outputs = tuple(factors), [op.output, *factors.values()]
    for row, tensor in factors.items():
        tensor.is_finite = not any(map(may_make_infinity, scalars.walk(row)))
    rows = {row: tensor[view.variables[0]] for row, tensor in factors.items()}
    by_column: dict[Scalar, list[Scalar]] = {}  # As (x * r + s) * g + b, it takes two fused multiply-adds.
    for term in norm.terms:
        row = rows.get(term.row, term.row)
        by_column.setdefault(term.column, []).append(row * norm.x.to(F32) if term.has_x else row)
    value = scalars.fold("add", (scalars.fold("add", parts) * column for column, parts in by_column.items()))
    value = rewrite.substitute(value, view.variables, point).to(source.dtype)

    def replaced(load: Scalar) -> Scalar:
        found, indices, mask = load.detail
        if found is not source:
            return load
        return scalars.select(mask, rewrite.Rewriter(rewrite.binding(at, indices), mask=mask).scalar(value), 0)

    return replaced


def _moments(gemms: Mapping[MatMul, _Norm], context: Context) -> LoopNest | None:
    """The loop that makes their `moments`, where that can be part of the epilogue before."""
    (first, norm), *_ = gemms.items()
    (rows, width), x = first.views["a"].shape, norm.x.detail.source
    if context.hint(rows) <= FEW_ROWS or x.numel != rows * width or not moments_point(x.producer, sizes.hi(width)):
        return None
    for gemm, one in gemms.items():
        view = gemm.views["a"]
        if view.shape != (rows, width) or x.address(one.x.detail.indices) != sizes.flatten(view.variables, view.shape):
            return None

    def moment(block: Size, row: Size, is_square: Size) -> Scalar:
        def term(k: Size) -> Scalar:
            value = rewrite.substitute(norm.x, first.views["a"].variables, (row, block * MOMENT_BLOCK + k)).to(F32)
            return value * scalars.select(is_square, value, 1)

        return loops.reduce("add", [MOMENT_BLOCK], term)

    return loops.loop((width // MOMENT_BLOCK, rows, 2), moment, x.producer.nodes[:1])


def _pays(gemms: Mapping[MatMul, _Norm], has_moments: bool, context: Context) -> bool:
    """A folded norm costs a little for each result, and much more without moments: each tile then scans its rows.

    A mean and a variance cost twice what an RMS does. So a LayerNorm stays a step before long GEMMs that are far wider
    than it is. Without moments it is folded only before narrow ones, where its own kernel would be long.
    """
    rows, k = map(context.hint, next(iter(gemms)).views["a"].shape)
    factors = scalars.walk(*(term.row for norm in gemms.values() for term in norm.terms))
    if rows <= FEW_ROWS or not any(node.op == "operand" and node.detail in (MEAN, VARIANCE) for node in factors):
        return True
    columns = sum(context.hint(gemm.shape[1]) for gemm in gemms)
    if has_moments:
        return columns <= _MAX_WIDENING * k or rows * columns < _MANY_RESULTS
    return rows * k >= _LARGE_NORM and columns <= _NARROW_COLUMNS


def fold_norms(graph: Graph, context: Context) -> None:
    """A norm that also feeds a residual sum, as BERT's does, is computed again in that sum's epilogue."""
    position = {op: at for at, op in enumerate(graph.ops)}
    additions: dict[Op, list[Op]] = {}
    for loop in graph.ops if context.tensor_cores else ():
        if not isinstance(loop, LoopNest) or not loop.body.reduces or loop.output.phase is not Phase.RUN:
            continue
        source = loop.output
        if source.is_plain or source.place or not source.users:
            continue
        users = sorted(source.users, key=lambda user: position.get(user, len(position)))
        gemms = {user: norm for user in users if isinstance(user, MatMul) and (norm := _norm_of(user, source))}
        first, others = (
            users[0],
            [user for user in users if any(x.detail.source is source for x in scalars.loads(*user.bodies()))],
        )
        if not isinstance(first, MatMul) or first not in gemms or first in others:
            continue
        moments = _moments(gemms, context)
        if not _pays(gemms, moments is not None, context):
            continue
        if any(
            user not in gemms and (not isinstance(user, Contraction) or source in user.operands()) for user in users
        ):
            continue
        if others:
            if (replaced := _recomputed(first, gemms[first], source)) is None:
                continue
            for user in others:
                user.map_bodies(lambda body: rewrite.map_loads(body, replaced))
        for gemm, norm in gemms.items():
            additions[gemm], gemm.nodes = _fold(gemm, norm), tuple(dict.fromkeys((*gemm.nodes, *loop.nodes)))
            gemm.moments = moments.output if moments else None
        additions[first] += [moments] if moments else []
    graph.insert_before(additions)
