"""The linear models and support vector machines of `ai.onnx.ml`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tactica.importer.builder import Builder
from tactica.importer.objects import on_host
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F32, F64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor

from .attributes import check_among
from .features import ML, as_rows, looked_up, table
from .reductions import arg_best, reduced

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_NEGLIGIBLE = 1e-7


def _probit(p: Scalar) -> Scalar:
    # Winitzki's approximation of the inverse of erf, which ONNX's reference and onnxruntime both use.
    x, a = p * 2 - 1, 0.147
    log = apply("log", (1 - x) * (1 + x))
    middle = log / 2 + 2 / (math.pi * a)
    size = apply("sqrt", apply("sqrt", middle * middle - log / a) - middle) * math.sqrt(2)
    return select(x < 0, -size, size)


def transformed(g: Builder, scores: Tensor, post_transform: str) -> Tensor:
    check_among(post_transform, "post_transform", TRANSFORMS)
    if post_transform == "NONE":
        return scores
    if not post_transform.startswith("SOFTMAX"):
        return g.map(_probit if post_transform == "PROBIT" else lambda score: apply("sigmoid", score), scores)

    def share(score: Scalar, peak: Scalar) -> Scalar:
        weight = apply("exp", score - peak)
        return weight if post_transform == "SOFTMAX" else select(abs(score) > _NEGLIGIBLE, weight, 0)

    shares = g.map(share, scores, reduced(g, "max", scores, [1]))
    return g.map(lambda part, whole: part / whole, shares, reduced(g, "add", shares, [1]))


def both_sides(g: Builder, scores: Tensor, total: float = 0) -> Tensor:
    """From the score of the second of two classes, both, which add up to `total`."""
    return g.loop([scores.shape[0], 2], lambda n, c: select(sizes.eq(c, 0), total - scores[n, 0], scores[n, 0]))


def best_labels(g: Builder, scores: Tensor, labels: Tensor) -> Tensor:
    g.same(scores.shape[1], labels.numel, "the counts of its scores and its labels")
    return looked_up(g, labels, arg_best(g, scores, "max", 1))


def _matrix(g: Builder, numbers: Sequence[float], rows: int) -> Tensor:
    if rows < 1 or len(numbers) % rows:
        raise ValueError(f"its {len(numbers)} numbers do not make {rows} equal rows")
    return g.constant(np.reshape(numbers, (rows, -1)), F32)


def _paired(g: Builder, x: Tensor, vectors: Tensor, distance: bool = False) -> Tensor:
    """The dot product, or the squared distance, of each row with each vector. Never in 16 bits: features are raw."""
    rows = g.cast(as_rows(g, x), F32)
    width = g.same(rows.shape[1], vectors.shape[1], "the counts of the features that it gets and that it knows")

    def term(a: Scalar, b: Scalar) -> Scalar:
        return (a - b) * (a - b) if distance else a * b

    shape = rows.shape[0], vectors.shape[0]
    return g.loop(shape, lambda n, v: loops.reduce("add", [width], lambda k: term(rows[n, k], vectors[v, k])))


def _shifted(g: Builder, scores: Tensor, intercepts: Sequence[float]) -> Tensor:
    return g.map(lambda score, shift: score + shift, scores, g.constant(intercepts, F32)) if intercepts else scores


@lowering("LinearRegressor", domain=ML)
def linear_regressor(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    return transformed(g, _shifted(g, _paired(g, x, _matrix(g, coefficients, targets)), intercepts), post_transform)


@lowering("LinearClassifier", domain=ML, host="for labels that are strings")
def linear_classifier(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> list[Tensor]:
    labels = table(g, attributes, "classlabels_")
    count = len(intercepts) or len(coefficients) // g.static(x.shape[-1])
    scores = linear_regressor(g, x, coefficients=coefficients, intercepts=intercepts, targets=count)
    scores = both_sides(g, scores) if count == 1 and labels.numel == 2 else scores
    return [best_labels(g, scores, labels), transformed(g, scores, post_transform)]


def _kernel(g: Builder, x: Tensor, vectors: Tensor, kind: str, settings: Sequence[float]) -> Tensor:
    check_among(kind, "kernel_type", ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, shift, degree = settings or (0, 0, 0)

    def value(paired: Scalar) -> Scalar:
        if kind in ("LINEAR", "RBF"):
            return paired if kind == "LINEAR" else apply("exp", paired * -gamma)
        return apply("pow", paired * gamma + shift, degree) if kind == "POLY" else apply("tanh", paired * gamma + shift)

    return g.map(value, _paired(g, x, vectors, kind == "RBF"))


@lowering("SVMRegressor", domain=ML)
def svm_regressor(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Tensor:
    features = _kernel(g, x, _matrix(g, support_vectors, n_supports), kernel_type, kernel_params) if n_supports else x
    scores = linear_regressor(g, features, coefficients=coefficients, intercepts=rho[:1])
    signed = g.map(lambda score: (score > 0).to(F32) * 2 - 1, scores) if one_class else scores
    return transformed(g, signed, post_transform)


@lowering("SVMClassifier", domain=ML, host="for labels that are strings, and to couple probabilities")
def svm_classifier(
    g: Builder,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    **attributes: Any,
) -> list[Tensor]:
    labels = table(g, attributes, "classlabels_")
    classes = g.static(labels.numel)
    if not sum(vectors_per_class):
        scores = linear_regressor(g, x, coefficients=coefficients, intercepts=rho[:1], targets=classes)
        return [best_labels(g, scores, labels), transformed(g, scores, post_transform)]
    kernel = _kernel(g, x, _matrix(g, support_vectors, sum(vectors_per_class)), kernel_type, kernel_params)
    owners, duals = np.repeat(range(classes), vectors_per_class), np.reshape(coefficients, (classes - 1, -1))
    pairs = list(itertools.combinations(range(classes), 2))
    weights = [duals[j - 1] * (owners == i) + duals[i] * (owners == j) for i, j in pairs]
    scores = _shifted(g, _paired(g, kernel, g.constant(weights, F32)), rho)
    sides = g.constant(pairs)

    def votes(n: Size, c: Size) -> Scalar:
        def vote(pair: Size) -> Scalar:
            return scalars.equal(select(scores[n, pair] > 0, sides[pair, 0], sides[pair, 1]), c).to(F32)

        return loops.reduce("add", [len(pairs)], vote)

    chosen = best_labels(g, g.loop([scores.shape[0], classes], votes), labels)
    if prob_a:
        odds = g.map(lambda s, a, b: -(s * a + b).to(F64), scores, g.constant(prob_a, F32), g.constant(prob_b, F32))
        paired = g.map(lambda odd: scalars.clamp(apply("sigmoid", odd), _NEGLIGIBLE, 1 - _NEGLIGIBLE), odds)
        (scores,) = on_host(g, "mappings.couple", [paired], Tensor(F32, (scores.shape[0], classes)), classes=classes)
    elif classes == 2:
        scores = both_sides(g, scores)
    return [chosen, transformed(g, scores, post_transform)]
