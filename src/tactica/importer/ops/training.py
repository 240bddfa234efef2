"""Losses and optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import BOOL, F64, I64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among
from .indexing import strict_index
from .normalization import softmax
from .reductions import reduced
from .views import reshaped

_TRAINING = "ai.onnx.preview.training"


@lowering("NegativeLogLikelihoodLoss")
def likelihood_loss(
    g: Builder,
    x: Tensor,
    target: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    check_among(reduction, "reduction", ("none", "sum", "mean"))
    if x.rank < 2 or target.rank != x.rank - 1:
        raise ValueError("its scores must be [batch, class, ...] and its targets [batch, ...]")
    classes, wide = x.shape[1], x.dtype.compute
    pairs = zip((x.shape[0], *x.shape[2:]), target.shape, strict=True)
    shape = [g.same(a, b, "the sizes of its scores and its targets") for a, b in pairs]
    g.require(sizes.ge(classes, 1), "at least one class")
    if weights is not None:
        g.same(weights.numel, classes, "the counts of its weights and its classes")

    def weighted(i: Sequence[Size], term: Callable[[Size], Scalar]) -> Scalar:
        label = target[i].to(I64)
        ignored = scalars.const(0, BOOL) if ignore_index is None else scalars.equal(label, ignore_index)
        chosen = strict_index(g, select(ignored, 0, label), classes)
        return select(ignored, 0, term(chosen) * (1 if weights is None else weights[chosen]))

    losses = g.loop(shape, lambda *i: weighted(i, lambda c: -x[(i[0], c, *i[1:])].to(wide)))
    if reduction == "none":
        return g.cast(losses, x.dtype)

    def summed(terms: Tensor) -> Tensor:
        return reduced(g, "add", reshaped(g, terms, [terms.numel]), [0])

    total = summed(losses)
    if reduction == "mean":
        shares = g.loop(shape, lambda *i: weighted(i, lambda _: scalars.const(1, wide)))
        total = g.map(lambda a, b: a / b, total, summed(shares))
    return reshaped(g, g.cast(total, x.dtype), [])


@lowering("SoftmaxCrossEntropyLoss")
def cross_entropy_loss(g: Builder, x: Tensor, *others: Any, **attributes: Any) -> list[Tensor]:
    if x.rank < 2:
        raise ValueError("its scores must be [batch, class, ...]")
    logs = softmax(g, g.cast(x, x.dtype.compute), 1, log=True)
    loss = likelihood_loss(g, logs, *others, **attributes)
    return [g.cast(loss, x.dtype), g.cast(logs, x.dtype)]


def _updated(g: Builder, tensors: Sequence[Tensor], groups: int, rule: Callable[..., Sequence[Scalar]]) -> list[Tensor]:
    """Inputs are all the weights, all their gradients, and each kind of state. Outputs leave out the gradients."""
    count, extra = divmod(len(tensors), groups)
    if extra or not count:
        raise ValueError(f"it needs {groups} tensors for each weight, but has {len(tensors)} in all")

    def result(kind: int, k: int) -> Tensor:
        return g.map(lambda *values: rule(*values)[kind], *tensors[k::count])

    return [result(kind, k) for kind in range(groups - 1) for k in range(count)]


def _only(x: Tensor) -> Scalar:
    return x[(0,) * x.rank].to(F64)


@lowering("Momentum", domain=_TRAINING)
def momentum(
    g: Builder,
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Tensor]:
    check_among(mode, "mode", ("standard", "nesterov"))

    def rule(x: Scalar, gradient: Scalar, velocity: Scalar) -> list[Scalar]:
        gradient = gradient + x * norm_coefficient
        velocity = velocity * alpha + select(_only(step) > 0, gradient * beta, gradient)
        direction = gradient + velocity * alpha if mode == "nesterov" else velocity
        return [x - _only(rate).to(x.dtype) * direction, velocity]

    return _updated(g, tensors, 3, rule)


@lowering("Adagrad", domain=_TRAINING)
def adagrad(
    g: Builder,
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Tensor]:
    decayed = g.loop([], lambda: _only(rate) / (1 + _only(step) * decay_factor))

    def rule(x: Scalar, gradient: Scalar, squares: Scalar) -> list[Scalar]:
        gradient = gradient + x * norm_coefficient
        squares = squares + gradient * gradient
        return [x - decayed[()].to(x.dtype) * gradient / (apply("sqrt", squares) + epsilon), squares]

    return _updated(g, tensors, 3, rule)


@lowering("Adam", domain=_TRAINING)
def adam(
    g: Builder,
    rate: Tensor,
    step: Tensor,
    *tensors: Tensor,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Tensor]:
    t = _only(step)
    correction = select(t > 0, apply("sqrt", 1 - apply("pow", beta, t)) / (1 - apply("pow", alpha, t)), 1)
    corrected = g.loop([], lambda: _only(rate) * correction)

    def rule(x: Scalar, gradient: Scalar, velocity: Scalar, squares: Scalar) -> list[Scalar]:
        gradient = gradient + x * norm_coefficient
        velocity = velocity * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        moved = x - corrected[()].to(x.dtype) * velocity / (apply("sqrt", squares) + epsilon)
        return [moved * (1 - norm_coefficient_post), velocity, squares]

    return _updated(g, tensors, 4, rule)
