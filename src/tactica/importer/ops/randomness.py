"""Random numbers. Each is a hash of its position and a key, which is new each time that its node runs."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder
from tactica.importer.objects import on_host
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import BOOL, F32, F64, I64, U32, U64, DType
from tactica.ir.primitives import Entropy, Twister
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import check_rank, only
from .reductions import reduced
from .scans import running


def _mixed(word: Scalar) -> Scalar:
    """SplitMix64's output function."""
    word = (word ^ apply("shr", word, 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ apply("shr", word, 27)) * 0x94D049BB133111EB
    return word ^ apply("shr", word, 31)


def _next_key(g: Builder, seed: int) -> Tensor:
    """A seed starts a sequence of keys, in which the host keeps the node's place."""
    return on_host(g, "seeds.next", [], Tensor(U64, (1,)), seed=seed % 2**64, node=g.node.name)[0]


def _stream(g: Builder, seed: float | None) -> Callable[[Size, DType], Scalar]:
    """A function from a position to a float of a given type, from 0 to below 1."""
    if seed is None:
        key = _mixed(g.primitive(Entropy(), [], (U64, (1,)))[0][0])
    else:
        key = _mixed(_next_key(g, int.from_bytes(struct.pack("<d", seed), "little"))[0])

    def fraction(position: Size, dtype: DType) -> Scalar:
        digits = 53 if dtype is F64 else 24
        word = _mixed(key + scalars.of_size(position + 1, U64) * 0x9E3779B97F4A7C15)
        return apply("shr", word, 64 - digits).to(I64).to(dtype.compute) * 2.0**-digits

    return fraction


def _float_type(code: int) -> DType:
    if not (dtype := element_type(code)).is_float:
        raise ValueError(f"its dtype must be a float, not {dtype}")
    return dtype


def _drawn(
    g: Builder,
    shape: Sequence[Size],
    dtype: DType,
    seed: float | None = None,
    *,
    low: float = 0.0,
    high: float = 1.0,
    mean: float = 0.0,
    scale: float = 1.0,
) -> Tensor:
    fraction = _stream(g, seed)

    def uniform(*i: Size) -> Scalar:
        return (fraction(sizes.flatten(i, shape), dtype) * (high - low) + low).to(dtype)

    def normal(*i: Size) -> Scalar:
        first, second = (fraction(2 * sizes.flatten(i, shape) + k, dtype) for k in range(2))
        radius = apply("sqrt", apply("log", 1 - first) * -2)
        return (radius * apply("cos", second * math.tau) * scale + mean).to(dtype)

    return g.loop(shape, normal if "Normal" in g.node.op_type else uniform)


@lowering("RandomUniform", "RandomNormal")
def random(g: Builder, *, shape: Sequence[int], dtype: int = 1, **distribution: float) -> Tensor:
    return _drawn(g, [g.dim(extent) for extent in shape], _float_type(dtype), **distribution)


@lowering("RandomUniformLike", "RandomNormalLike")
def random_like(g: Builder, like: Tensor, *, dtype: int = 0, **distribution: float) -> Tensor:
    if not dtype and not like.dtype.is_float:
        raise ValueError(f"it needs a dtype, since its input is {like.dtype}")
    return _drawn(g, like.shape, _float_type(dtype) if dtype else like.dtype, **distribution)


@lowering("Bernoulli")
def bernoulli(g: Builder, chance: Tensor, *, dtype: int = 0, seed: float | None = None) -> Tensor:
    result = element_type(dtype) if dtype else chance.dtype
    return g.map(lambda drawn, p: (drawn < p).to(result), _drawn(g, chance.shape, chance.dtype.compute, seed), chance)


@lowering("Multinomial")
def multinomial(
    g: Builder, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Tensor:
    check_rank(logits, "input", 2)
    batch, classes = logits.shape
    g.require(sizes.ge(classes, 1), "at least one class")
    weights = g.map(lambda x, top: apply("exp", x.to(F64) - top.to(F64)), logits, reduced(g, "max", logits, [1]))
    totals = running(g, "add", weights)
    drawn = _drawn(g, [batch, g.dim(sample_size)], F64, seed)

    def chosen(n: Size, k: Size) -> Scalar:
        target = drawn[n, k] * totals[n, classes - 1]
        return loops.reduce("add", [classes - 1], lambda c: (totals[n, c] <= target).to(I64)).to(element_type(dtype))

    return g.loop(drawn.shape, chosen)


def _twisted(g: Builder, shape: Sequence[Size], seed: int) -> Tensor:
    """NumPy's `RandomState(seed).uniform`, by which the standard's reference and its tests define the first mask."""
    count = 2 * sizes.product(shape)
    (words,) = g.primitive(Twister(count), [_next_key(g, seed)], (U32, (Twister.STATE + count,)))

    def tempered(position: Size, digits: int) -> Scalar:
        word = words[Twister.STATE + position]
        word = word ^ apply("shr", word, 11)
        word = word ^ (apply("shl", word, 7) & 0x9D2C5680)
        word = word ^ (apply("shl", word, 15) & 0xEFC60000)
        return apply("shr", word ^ apply("shr", word, 18), 32 - digits).to(F64)

    def element(*i: Size) -> Scalar:
        position = 2 * sizes.flatten(i, shape)
        return (tempered(position, 27) * 2.0**26 + tempered(position + 1, 26)) * 2.0**-53

    return g.loop(shape, element)


@lowering("Dropout", since=12)
def dropout(
    g: Builder, x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int | None = None
) -> list[Tensor]:
    active = only(g, training, "training_mode") if training else scalars.const(False, BOOL)
    share = select(active, only(g, ratio, "ratio").to(F32) if ratio else scalars.const(0.5, F32), 0)
    if share.number == 0:
        return [x, g.loop(x.shape, lambda *_: scalars.const(True, BOOL))]
    drawn = _drawn(g, x.shape, F32) if seed is None else _twisted(g, x.shape, seed)
    kept = g.map(lambda value: value >= share.to(value.dtype), drawn)
    gain = 1 / (1 - share.to(x.dtype.compute))
    return [g.map(lambda value, keep: (value * select(keep, gain, 0)).to(x.dtype), x, kept), kept]


@lowering("Dropout")
def dropout_in_inference(g: Builder, x: Tensor, *, ratio: float = 0.5, is_test: int = 1) -> list[Tensor]:
    return [x, g.loop(x.shape, lambda *_: scalars.const(1, BOOL if g.node.opset >= 10 else x.dtype))]
