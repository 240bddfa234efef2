"""Operators that work on each element alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tactica.importer.builder import Builder, axis_of
from tactica.importer.registry import LOWERINGS, lowering, pointwise
from tactica.ir import scalars
from tactica.ir.dtypes import F64
from tactica.ir.scalars import Scalar, apply, clamp, equal, maximum, minimum, select
from tactica.ir.tensors import Tensor

from .attributes import one_of
from .views import reshaped

_DIRECT = {
    "Add": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Neg": "neg", "Abs": "abs",
    "And": "and", "Or": "or", "Xor": "xor", "Not": "not",
    "BitwiseAnd": "and", "BitwiseOr": "or", "BitwiseXor": "xor", "BitwiseNot": "not",
    "Equal": "eq", "Less": "lt", "LessOrEqual": "le",
    "Floor": "floor", "Ceil": "ceil", "Round": "round", "Sqrt": "sqrt", "Exp": "exp", "Log": "log", "Erf": "erf",
    "Sigmoid": "sigmoid", "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "Expm1": "expm1", "Log1p": "log1p",
}  # fmt: skip
for _op_type, _op in _DIRECT.items():
    pointwise(_op_type)(partial(apply, _op))

pointwise("Greater")(lambda a, b: a > b)
pointwise("GreaterOrEqual")(lambda a, b: a >= b)
pointwise("Reciprocal")(lambda x: 1 / x)
pointwise("IsNaN")(scalars.is_nan)
pointwise("Where")(select)
pointwise("Sum")(lambda *xs: scalars.fold("add", xs))
pointwise("Mean")(lambda *xs: scalars.fold("add", xs) / len(xs))
pointwise("Max")(lambda *xs: scalars.fold("max", xs))
pointwise("Min")(lambda *xs: scalars.fold("min", xs))
pointwise("Relu")(lambda x: maximum(x, 0))
pointwise("PRelu")(lambda x, slope: select(x < 0, x * slope, x))
pointwise("LeakyRelu")(lambda x, alpha=0.01: select(x < 0, x * alpha, x))
pointwise("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: clamp(x * alpha + beta, 0, 1))
pointwise("HardSwish")(lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1))
pointwise("Softsign")(lambda x: x / (1 + abs(x)))
pointwise("ThresholdedRelu")(lambda x, alpha=1.0: select(x > alpha, x, 0))
pointwise("Elu")(lambda x, alpha=1.0: select(x < 0, apply("expm1", x) * alpha, x))
pointwise("Celu")(lambda x, alpha=1.0: maximum(x, 0) + minimum(apply("expm1", x / alpha) * alpha, 0))
pointwise("Mish")(lambda x: x * apply("tanh", softplus(x)))
pointwise("SwiGLU")(lambda gate, value, alpha=1.0: swish(gate, alpha) * value)


def summed(g: Builder, first: Tensor, *others: Tensor | None) -> Tensor:
    """The sum of those that are there."""
    terms = [first, *filter(None, others)]
    return g.map(lambda *values: scalars.fold("add", values), *terms) if terms[1:] else first


def by_parts(g: Builder, linear: Callable[..., Tensor], *data: Tensor) -> Tensor:
    """`linear(*data)`. Complex data goes through it twice, so it must find no new size at run time."""
    if not data[0].dtype.is_complex:
        return linear(*data)

    def of_part(which: int) -> Tensor:
        return linear(*(g.map(lambda value: scalars.parts(value)[which], z) for z in data))

    return g.map(scalars.complex_of, of_part(0), of_part(1))


@pointwise("Selu")
def selu(x: Scalar, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Scalar:
    return select(x < 0, apply("expm1", x) * alpha, x) * gamma


@pointwise("Swish")
def swish(x: Scalar, alpha: float = 1.0) -> Scalar:
    return x * apply("sigmoid", x * alpha)


@pointwise("Sign")
def sign(x: Scalar) -> Scalar:
    return select(x > 0, 1, x if x.dtype.kind == "uint" else select(x < 0, -1, x))


@pointwise("Shrink")
def shrink(x: Scalar, bias: float = 0.0, lambd: float = 0.5) -> Scalar:
    real = x if x.dtype.is_float else x.to(F64)
    return select(real < -lambd, real + bias, select(real > lambd, real - bias, 0)).to(x.dtype)


@pointwise("IsInf")
def is_infinite(x: Scalar, detect_negative: int = 1, detect_positive: int = 1) -> Scalar:
    return (equal(x, math.inf) & bool(detect_positive)) | (equal(x, -math.inf) & bool(detect_negative))


@pointwise("BitShift")
def bit_shift(x: Scalar, amount: Scalar, *, direction: str) -> Scalar:
    return apply(one_of(direction, "direction", {"LEFT": "shl", "RIGHT": "shr"}), x, amount)


@pointwise("Softplus")
def softplus(x: Scalar) -> Scalar:
    # exp(x) overflows long before the result does, so keep the exponent at or below zero.
    return maximum(x, 0) + apply("log1p", apply("exp", -abs(x)))


@pointwise("Gelu")
def gelu(x: Scalar, approximate: str = "none") -> Scalar:
    if one_of(approximate, "approximation", {"none": False, "tanh": True}):
        return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


@pointwise("Pow")
def power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.dtype.is_integer and exponent.dtype.is_float:
        return apply("pow", base.to(F64), exponent.to(F64)).to(base.dtype)
    return apply("pow", base, exponent.to(base.dtype.compute))


@pointwise("Mod")
def modulo(a: Scalar, b: Scalar, fmod: int = 0) -> Scalar:
    if not fmod and (x := scalars.as_size(a)) is not None and (y := scalars.as_size(b)) is not None:
        return scalars.of_size(x % y, a.dtype)
    rest = apply("rem", a, b)
    if fmod:
        return rest
    zero = select(b < 0, -abs(rest), abs(rest)) if a.dtype.is_float else rest  # Even 0 takes the divisor's sign.
    return select(equal(rest, 0), zero, select((rest < 0) ^ (b < 0), rest + b, rest))


@lowering("Clip")
def clip(g: Builder, x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    def limited(value: Scalar) -> Scalar:
        for op, limit in (("max", min), ("min", max)):
            if limit is not None:
                value = apply(op, value, limit[(0,) * limit.rank] if isinstance(limit, Tensor) else limit)
        return value

    return g.map(limited, x)


def _aligned_at_axis(op_type: str) -> None:
    """Before opset 7, the second operand's axes started at a given one of the first's, and PRelu's at the channels."""
    modern: Callable[..., Tensor] = LOWERINGS["", op_type][1]
    lowering(op_type, since=7)(modern)

    @lowering(op_type)
    def legacy(g: Builder, a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        if op_type == "PRelu" and b.rank == 1 and a.rank > 1:
            axis, broadcast = 1, 1
        if broadcast and axis is not None and b.numel != 1:
            b = reshaped(g, b, (*b.shape, *[1] * (a.rank - axis_of(axis, a.rank) - b.rank)))
        return modern(g, a, b)


for _op_type in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater", "PRelu"):
    _aligned_at_axis(_op_type)
