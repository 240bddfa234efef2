"""Fourier transforms, windows and mel filters.

They compute in float64: a spectrum's weak bins lie many orders below its strong ones, and models take their logarithm.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tactica.importer.builder import Builder, axis_of, replaced
from tactica.importer.registry import lowering
from tactica.ir import loops, scalars, sizes
from tactica.ir.dtypes import F64, I64
from tactica.ir.scalars import Scalar, apply, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import check_rank, only, positive

_USUAL_RADIX = 8
_MAX_RADIX = 256
"""A length with a larger prime factor is cheaper as a convolution."""
_CHIRP_STAGES = 4
_COSINE_WINDOWS = {
    "HannWindow": (0.5, -0.5),
    "HammingWindow": (25 / 46, -21 / 46),
    "BlackmanWindow": (0.42, -0.5, 0.08),
}


def _real(size: Size) -> Scalar:
    return scalars.of_size(size, F64)


def _turned(turns: Scalar, period: Size, sign: int, part: Size) -> Scalar:
    """The real or the imaginary part of exp(sign * 2 pi i * turns / period), for a whole number of turns."""
    angle = apply("rem", turns, _real(period)) * (sign * math.tau) / _real(period)
    return select(sizes.eq(part, 0), apply("cos", angle), apply("sin", angle))


def _product(a: Callable[[Size], Scalar], b: Callable[[Size], Scalar], part: Size, parts: Size = 2) -> Scalar:
    """One part of the product of two complex numbers, given as functions of the part. `a` may have only one."""
    return a(0) * b(part) if parts == 1 else a(0) * b(part) + a(1) * b(1 - part) * _real(2 * part - 1)


def _radices(length: int) -> list[int] | None:
    radices, rest = [1], max(length, 1)
    for prime in range(2, _MAX_RADIX):
        while rest % prime == 0:
            rest //= prime
            radices[-1:] = [radices[-1] * prime] if radices[-1] * prime <= _USUAL_RADIX else [radices[-1], prime]
    return ([radix for radix in radices if radix > 1] or [1]) if rest == 1 else None


def _stage(g: Builder, y: Tensor, radix: Size, left: Size, count: Size, sign: int) -> Tensor:
    """From y[row, radix * left, done, part], the transforms of interleaved pieces, those of `radix` pieces together."""
    rows, _, done, parts = y.shape
    turns = g.loop((radix, count, 2), lambda q, k, part: _turned(_real(q) * _real(k), done * radix, sign, part))

    def element(row: Size, piece: Size, k: Size, part: Size) -> Scalar:
        def term(q: Size) -> Scalar:
            return _product(lambda p: y[row, piece + left * q, k % done, p], lambda p: turns[q, k, p], part, parts)

        return loops.reduce("add", [radix], term)

    return g.loop((rows, left, count, 2), element)


def _in_stages(g: Builder, x: Tensor, radices: Sequence[Size], count: Size, sign: int) -> Tensor:
    """Stockham's form of the fast transform, which needs no reordering."""
    rows, length, parts = x.shape
    y = g.loop((rows, length, 1, parts), lambda row, n, _, part: x[row, n, part])
    for stage, radix in enumerate(radices, 1):
        wanted = count if stage == len(radices) else sizes.product(radices[:stage])
        y = _stage(g, y, radix, sizes.product(radices[stage:]), wanted, sign)
    return g.loop((rows, count, 2), lambda row, k, part: y[row, 0, k, part])


def _as_convolution(g: Builder, x: Tensor, count: Size, sign: int) -> Tensor:
    """Bluestein's algorithm, for any length: nk is (n^2 + k^2 - (k - n)^2) / 2."""
    rows, length, parts = x.shape
    radix = sizes.maximum(g.size(apply("ceil", apply("sqrt", apply("sqrt", _real(2 * length)))).to(I64)), 1)
    radices = [radix] * _CHIRP_STAGES
    padded = sizes.product(radices)
    chirp = g.loop((length, 2), lambda n, part: _turned(_real(n) * _real(n), 2 * length, sign, part))

    def signal(row: Size, n: Size, part: Size) -> Scalar:
        there = sizes.lt(n, length)
        return _product(lambda p: x.masked((row, n, p), there), lambda p: chirp.masked((n, p), there), part, parts)

    def kernel(_: Size, n: Size, part: Size) -> Scalar:
        distance = sizes.minimum(n, padded - n)
        return chirp.masked((distance, part), sizes.lt(distance, length)) * _real(1 - 2 * part)

    a = _in_stages(g, g.loop((rows, padded, 2), signal), radices, padded, -1)
    b = _in_stages(g, g.loop((1, padded, 2), kernel), radices, padded, -1)
    both = g.loop(a.shape, lambda row, k, part: _product(lambda p: a[row, k, p], lambda p: b[0, k, p], part))
    y = _in_stages(g, both, radices, count, 1)
    return g.loop(
        y.shape, lambda row, k, part: _product(lambda p: y[row, k, p], lambda p: chirp[k, p], part) / _real(padded)
    )


def _transformed(g: Builder, x: Tensor, count: Size, sign: int) -> Tensor:
    """The first `count` bins of each row of x[row, position, part]."""
    _, length, parts = x.shape
    radices = _radices(length) if isinstance(length, int) else None
    y = _in_stages(g, x, radices, count, sign) if radices else _as_convolution(g, x, count, sign)

    def of_real_signal(row: Size, k: Size, part: Size) -> Scalar:
        """The DC and Nyquist bins are real. Rounding noise there would flip their phase between pi and -pi."""
        return select(part * sizes.eq(2 * k % length, 0), _real(0), y[row, k, part])

    return g.loop(y.shape, of_real_signal) if parts == 1 else y


def _parts(g: Builder, x: Tensor) -> int:
    if (parts := g.static(x.shape[-1])) not in (1, 2):
        raise ValueError(f"its last axis must have size 1, for real values, or 2, for complex ones, not {parts}")
    return parts


@lowering("DFT", since=17)
def fourier(
    g: Builder,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    named = g.static(g.size(axis)) if axis is not None else 1 if g.node.opset < 20 else -2
    along, parts, mirrored = axis_of(named, x.rank), _parts(g, x), inverse and onesided
    if along == x.rank - 1:
        raise ValueError("its axis is the last one, which holds the real and imaginary parts")
    given, others = x.shape[along], replaced(x.shape[:-1], along)
    length = positive(g, g.size(dft_length) if dft_length else 2 * (given - 1) if mirrored else given, "length")

    def sample(row: Size, n: Size, part: Size) -> Scalar:
        at, rest = sizes.minimum(n, length - n) if mirrored else n, sizes.unflatten(row, others)
        value = x.masked((*rest[:along], at, *rest[along:], part), sizes.lt(at, given)).to(F64)
        return select(part * sizes.lt(length - n, n), -value, value) if mirrored else value

    count = length // 2 + 1 if onesided and not inverse else length
    y = _transformed(g, g.loop((sizes.product(others), length, parts), sample), count, 1 if inverse else -1)

    def element(*i: Size) -> Scalar:
        value = y[sizes.flatten(replaced(i[:-1], along), others), i[along], i[-1]]
        return (value / _real(length) if inverse else value).to(x.dtype)

    return g.loop((*replaced(x.shape[:-1], along, count), 1 if mirrored else 2), element)


@lowering("STFT")
def short_time_fourier(
    g: Builder,
    x: Tensor,
    frame_step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    check_rank(x, "signal", 3, 2)  # PyTorch leaves out the last axis of a real signal.
    batch, total = x.shape[:2]
    parts, step = _parts(g, x) if x.rank == 3 else 1, positive(g, g.size(frame_step), "frame_step")
    length = g.size(frame_length) if frame_length else window.numel if window else total
    if window is not None:
        check_rank(window, "window", 1)
        length = g.same(window.numel, length, "the length of its window and its frame_length")
    length = positive(g, length, "frame_length")
    g.require(sizes.ge(total, length), "a signal as long as its frames of {}, but it has {} samples", length, total)
    frames, count = g.dim((total - length) // step + 1), length // 2 + 1 if onesided else length

    def sample(row: Size, n: Size, part: Size) -> Scalar:
        value = x[(row // frames, row % frames * step + n, part)[: x.rank]].to(F64)
        return value * window[n].to(F64) if window else value

    y = _transformed(g, g.loop((batch * frames, length, parts), sample), count, -1)
    return g.loop((batch, frames, count, 2), lambda n, frame, k, part: y[n * frames + frame, k, part].to(x.dtype))


@lowering(*_COSINE_WINDOWS)
def cosine_window(
    g: Builder, size: Tensor, *, output_datatype: int = 1, periodic: int = 1, alpha: float = 0.54, beta: float = 0.46
) -> Tensor:
    length, weights = g.dim(g.size(size)), _COSINE_WINDOWS[g.node.op_type]
    if g.node.op_type == "HammingWindow" and g.node.opset >= 29:
        weights = (alpha, -beta)

    def element(n: Size) -> Scalar:
        angle = _real(n) * math.tau / _real(length if periodic else length - 1)
        terms = (apply("cos", angle * k) * weight for k, weight in enumerate(weights))
        return scalars.fold("add", terms).to(element_type(output_datatype))

    return g.loop([length], element)


@lowering("MelWeightMatrix")
def mel_weights(
    g: Builder, bands: Tensor, dft_length: Tensor, rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int = 1
) -> Tensor:
    count, length = g.dim(g.size(bands)), g.dim(g.size(dft_length))
    first, last = (apply("log1p", only(g, edge, "edge frequency").to(F64) / 700) for edge in (low, high))

    def edge(band: Size) -> Scalar:
        hertz = apply("expm1", first + (last - first) / _real(count + 2) * _real(band)) * 700
        return apply("floor", _real(length + 1) * hertz / only(g, rate, "sample_rate").to(F64))

    edges = g.loop([count + 2], edge)

    def element(k: Size, band: Size) -> Scalar:
        at, (left, peak, right) = _real(k), (edges[band + j] for j in range(3))
        slope = select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        triangle = select(scalars.equal(at, peak), 1, select((left < at) & (at < right), slope, 0))
        return triangle.to(element_type(output_datatype))

    return g.loop((length // 2 + 1, count), element)
