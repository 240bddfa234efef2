"""Softmax and the norms. Each is spelled out in reductions, which the fuser puts back into one kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import check_among, evenly
from .reductions import best_positions, mean, reduced
from .views import flatten, reshaped


def _log_of_sum(g: Builder, shifted: Tensor, axis: int) -> Tensor:
    """log(sum(exp(x))) where the greatest x is 0. The 1 that it adds is counted apart, so that it swamps no others."""

    def element(*i: Size) -> Scalar:
        def total(term: Callable[[Scalar], Scalar]) -> Scalar:
            return loops.reduce("add", [shifted.shape[axis]], lambda k: term(shifted[replaced(i, axis, k)]))

        # A greatest x stands for its own exp(x) - 1, whose value and slope it has.
        rest = total(lambda x: select(scalars.equal(x, 0), x, apply("exp", x)))
        return apply("log1p", rest + (total(lambda x: scalars.equal(x, 0).to(x.dtype)) - 1))

    return g.loop(replaced(shifted.shape, axis, 1), element)


def softmax(g: Builder, x: Tensor, axis: int, log: bool = False) -> Tensor:
    wide = g.cast(x, x.dtype.compute)
    shifted = g.map(lambda value, top: value - top, wide, reduced(g, "max", wide, [axis]))
    if log:
        return g.map(lambda value, summed: (value - summed).to(x.dtype), shifted, _log_of_sum(g, shifted, axis))
    total = reduced(g, "add", shifted, [axis], lambda value: apply("exp", value))
    return g.loop(
        x.shape,
        lambda *i: (apply("exp", shifted[i]) * (1 / total[replaced(i, axis, 0)])).to(x.dtype),
        softmax=(x, axis),
    )


@lowering("Softmax", "LogSoftmax", since=13)
def softmax_on_axis(g: Builder, x: Tensor, *, axis: int = -1) -> Tensor:
    return softmax(g, x, axis_of(axis, x.rank), g.node.op_type == "LogSoftmax")


@lowering("Softmax", "LogSoftmax")
def softmax_flattened(g: Builder, x: Tensor, *, axis: int = 1) -> Tensor:
    if axis_of(axis, x.rank) == x.rank - 1:
        return softmax_on_axis(g, x)
    return reshaped(g, softmax_on_axis(g, flatten(g, x, axis=axis)), x.shape)


@lowering("Hardmax")
def hardmax(g: Builder, x: Tensor, *, axis: int | None = None) -> Tensor:
    rows = x if g.node.opset >= 13 else flatten(g, x, axis=1 if axis is None else axis)
    along = axis_of(axis, x.rank) if g.node.opset >= 13 and axis is not None else rows.rank - 1
    winners = best_positions(g, rows, "max", along)
    marks = g.loop(rows.shape, lambda *i: scalars.equal(winners[replaced(i, along, 0)], i[along]).to(x.dtype))
    return reshaped(g, marks, x.shape)


def standardized(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """x with mean 0 and variance 1 over the axes, its mean, and its inverse deviation; all in the compute type."""
    wide = g.cast(x, x.dtype.compute)
    center = mean(g, wide, axes)
    centered = g.map(lambda value, middle: value - middle, wide, center)
    normal, inverse = rms_normalized(g, centered, axes, epsilon)
    return normal, center, inverse


def affine(g: Builder, normal: Tensor, scale: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    def element(value: Scalar, gain: Scalar, *shift: Scalar) -> Scalar:
        scaled = value * gain.to(value.dtype)
        return (scaled + shift[0].to(value.dtype) if shift else scaled).to(like.dtype)

    return g.map(element, normal, scale, *([bias] if bias else []))


def per_channel(g: Builder, values: Tensor, x: Tensor) -> Tensor:
    """A vector with one value for each channel of x, shaped to broadcast against it."""
    channels = g.same(values.numel, x.shape[1], "its parameters' length and its number of channels")
    return reshaped(g, values, [channels, *[1] * (x.rank - 2)])


@lowering("LayerNormalization")
def layer_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    normal, *statistics = standardized(g, x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return [affine(g, normal, scale, bias, x), *(g.cast(t, element_type(stash_type)) for t in statistics)]


def rms_normalized(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """x over its root mean square, and the inverse of that; both in the compute type."""
    wide = g.cast(x, x.dtype.compute)
    inverse = g.map(lambda square: 1 / apply("sqrt", square + epsilon), mean(g, wide, axes, lambda v: v * v))
    return g.map(lambda value, scale: value * scale, wide, inverse), inverse


# onnxruntime's optimizer writes the second into the standard's domain.
@lowering("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(
    g: Builder, x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    normal, inverse = rms_normalized(g, x, range(axis_of(axis, x.rank), x.rank), epsilon)
    return [affine(g, normal, scale, None, scale), g.cast(inverse, element_type(stash_type))]


@lowering("MeanVarianceNormalization", since=9)
def mean_variance_norm(g: Builder, x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    over, wide = sorted({axis_of(axis, x.rank) for axis in axes or range(x.rank)}), g.cast(x, x.dtype.compute)
    centered = g.map(lambda value, middle: value - middle, wide, mean(g, wide, over))
    variance = mean(g, centered, over, lambda v: v * v)
    return g.map(lambda value, square: (value / (apply("sqrt", square) + epsilon)).to(x.dtype), centered, variance)


def root(total: Scalar, p: float) -> Scalar:
    return apply("sqrt", total) if p == 2 else apply("pow", total, 1 / p)


@lowering("LpNormalization")
def lp_norm(g: Builder, x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    check_among(p, "p", [1, 2])
    wide = g.cast(x, x.dtype.compute)
    lengths = reduced(g, "add", wide, [axis_of(axis, x.rank)], lambda v: apply("pow", abs(v), p), lambda t: root(t, p))
    return g.map(lambda value, length: select(scalars.equal(length, 0), 0, value / length).to(x.dtype), wide, lengths)


@lowering("LRN")
def local_response_norm(
    g: Builder, x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if size < 1:
        raise ValueError(f"its size must be at least 1, not {size}")

    def element(*i: Size) -> Scalar:
        def square(k: Size) -> Scalar:
            channel = i[1] + k - (size - 1) // 2
            value = x.masked(replaced(i, 1, channel), sizes.inside(channel, x.shape[1]))
            return value * value

        return x[i] * apply("pow", loops.reduce("add", [size], square) * (alpha / size) + bias, -beta)

    return g.loop(x.shape, element)


@lowering("InstanceNormalization")
def instance_norm(g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    normal, _, _ = standardized(g, x, range(2, x.rank), epsilon)
    return affine(g, normal, per_channel(g, scale, x), per_channel(g, bias, x), x)


@lowering("BatchNormalization", since=6)
def batch_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    center: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> list[Tensor]:
    wide = x.dtype.compute
    kept_as = center.dtype
    scale, bias, center, variance = (g.cast(t, wide) for t in (scale, bias, center, variance))
    updated = []
    seen: list[Tensor] = []
    if training_mode or (g.node.opset < 14 and any(g.node.outputs[1:])):
        axes, widened = [0, *range(2, x.rank)], g.cast(x, wide)
        seen_center = mean(g, widened, axes)
        seen_variance = mean(
            g, g.map(lambda value, middle: value - middle, widened, seen_center), axes, lambda v: v * v
        )
        seen = [reshaped(g, t, center.shape) for t in (seen_center, seen_variance)]
        for old, new in zip((center, variance), seen, strict=True):
            updated.append(g.map(lambda a, b: (a * momentum + b * (1 - momentum)).to(kept_as), old, new))
        center, variance = seen
    gain = g.map(lambda s, v: s / apply("sqrt", v + epsilon), scale, variance)
    shift = g.map(lambda b, m, k: b - m * k, bias, center, gain)
    if spatial and x.rank > 1:
        gain, shift = per_channel(g, gain, x), per_channel(g, shift, x)
    return [affine(g, g.cast(x, wide), gain, shift, x), *updated, *(g.cast(t, kept_as) for t in seen)]


@lowering("GroupNormalization", since=18)
def group_norm(
    g: Builder, x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    grouped = reshaped(g, x, replaced(x.shape, 1, num_groups, evenly(g, x.shape[1], num_groups, "channels")))
    normal, _, _ = standardized(g, grouped, range(2, grouped.rank), epsilon)
    if g.node.opset < 21 and scale.numel == num_groups:  # It once had a scale and a bias for each group.
        y = affine(g, normal, per_channel(g, scale, grouped), per_channel(g, bias, grouped), x)
        return reshaped(g, y, x.shape)
    return affine(g, reshaped(g, normal, x.shape), per_channel(g, scale, x), per_channel(g, bias, x), x)
