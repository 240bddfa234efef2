"""Reductions."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder, Ints, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F64, I64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .views import squeezed


def reduced(
    g: Builder,
    kind: str,
    x: Tensor,
    axes: Sequence[int],
    before: Callable[[Scalar], Scalar] = lambda value: value,
    after: Callable[[Scalar], Scalar] = lambda value: value,
) -> Tensor:
    """Reduce over axes, which stay with size 1."""

    def element(*i: Size) -> Scalar:
        def term(*r: Size) -> Scalar:
            return before(x[[r[axes.index(axis)] if axis in axes else i[axis] for axis in range(x.rank)]])

        return after(loops.reduce(kind, [x.shape[axis] for axis in axes], term))

    return g.loop([1 if axis in axes else extent for axis, extent in enumerate(x.shape)], element)


def mean(
    g: Builder, x: Tensor, axes: Sequence[int], before: Callable[[Scalar], Scalar] = lambda value: value
) -> Tensor:
    count = sizes.product(x.shape[axis] for axis in axes)
    return reduced(g, "add", x, axes, before, lambda total: total / scalars.of_size(count, total.dtype.compute))


def _in_floats(op: str) -> Callable[[Scalar], Scalar]:
    return lambda x: apply(op, x) if x.dtype.is_float else apply(op, x.to(F64)).to(x.dtype)


def _log_sum_exp(g: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    real = x if x.dtype.is_float else g.cast(x, F64)
    peak = reduced(g, "max", real, axes, after=lambda top: select(abs(top) < float("inf"), top, 0))
    total = reduced(g, "add", g.map(lambda value, top: apply("exp", value - top), real, peak), axes)
    return g.map(lambda summed, top: (apply("log", summed) + top).to(x.dtype), total, peak)


_REDUCTIONS: dict[str, Callable[[Builder, Tensor, Sequence[int]], Tensor]] = {
    "ReduceSum": lambda g, x, axes: reduced(g, "add", x, axes),
    "ReduceProd": lambda g, x, axes: reduced(g, "mul", x, axes),
    "ReduceMax": lambda g, x, axes: reduced(g, "max", x, axes),
    "ReduceMin": lambda g, x, axes: reduced(g, "min", x, axes),
    "ReduceMean": mean,
    "ReduceL1": lambda g, x, axes: reduced(g, "add", x, axes, abs),
    "ReduceL2": lambda g, x, axes: reduced(g, "add", x, axes, lambda v: v * v, _in_floats("sqrt")),
    "ReduceSumSquare": lambda g, x, axes: reduced(g, "add", x, axes, lambda v: v * v),
    "ReduceLogSum": lambda g, x, axes: reduced(g, "add", x, axes, after=_in_floats("log")),
    "ReduceLogSumExp": _log_sum_exp,
}


@lowering(*_REDUCTIONS)
def reduction(
    g: Builder, x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    chosen = sorted({axis_of(axis, x.rank) for axis in (() if axes is None else g.ints(axes))})
    if not chosen and not noop_with_empty_axes:
        chosen = list(range(x.rank))
    result = _REDUCTIONS[g.node.op_type](g, x, chosen)
    return result if keepdims else squeezed(g, result, chosen)


def arg_best(g: Builder, x: Tensor, best_is: str, axis: int, keepdims: bool = False, last: bool = False) -> Tensor:
    """Where the "max" or the "min" lies along an axis."""
    others = sizes.product(replaced(x.shape, axis))
    g.require(sizes.either(sizes.ge(x.shape[axis], 1), sizes.eq(others, 0)), f"axis {axis} not to be empty")
    result = best_positions(g, x, best_is, axis, last)
    return result if keepdims else squeezed(g, result, [axis])


def best_positions(g: Builder, x: Tensor, best_is: str, axis: int, last: bool = False) -> Tensor:
    """The same, with the axis left at size 1. It may be empty."""
    best, kind = reduced(g, best_is, x, [axis]), "max" if last else "min"

    def element(*i: Size) -> Scalar:
        def candidate(r: Size) -> Scalar:
            value = x[replaced(i, axis, r)]
            wins = scalars.equal(value, best[i]) | scalars.is_nan(value)
            return select(wins, scalars.of_size(r), scalars.identity(kind, I64))

        return loops.reduce(kind, [x.shape[axis]], candidate)

    return g.loop(best.shape, element)


@lowering("ArgMax", "ArgMin")
def arg_extreme(g: Builder, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    best_is = "max" if g.node.op_type == "ArgMax" else "min"
    return arg_best(g, x, best_is, axis_of(axis, x.rank), bool(keepdims), bool(select_last_index))
