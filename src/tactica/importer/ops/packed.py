"""Weights packed into bytes. Each of GGUF's formats is a function from a block and a position to the value there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tactica.importer.builder import Builder
from tactica.importer.registry import lowering
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import F32, I8, I32, U32
from tactica.ir.scalars import Scalar, apply, equal, select
from tactica.ir.sizes import Size
from tactica.ir.tensors import Tensor
from tactica.onnx_model.signature import element_type

from .attributes import check_shape, one_of

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def packed_field(x: Tensor, at: Sequence[Size], bits: int) -> Scalar:
    """An element of a tensor whose last axis is packed into bytes, the lowest bits first."""
    each = 8 // bits
    return apply("shr", x[(*at[:-1], at[-1] // each)].to(I32), at[-1] % each * bits) & (2**bits - 1)


@dataclass(frozen=True)
class _Block:
    g: Builder
    x: Tensor
    start: Size

    def byte(self, at: Size) -> Scalar:
        return self.x[self.start + at].to(I32)

    def signed(self, at: Size) -> Scalar:
        return self.byte(at).to(I8).to(I32)

    def word(self, at: int, count: int) -> Scalar:
        return scalars.fold("or", (apply("shl", self.byte(at + k).to(U32), 8 * k) for k in range(count)))

    def half(self, at: int) -> Scalar:
        word = self.word(at, 2)
        bits = apply("shl", word & 0x7FFF, 13)
        unbounded = scalars.bitcast(bits | 0x70000000, F32)
        size = select(bits >= 0x0F800000, unbounded, scalars.bitcast(bits, F32) * 2.0**112)
        return select(word >= 0x8000, -size, size)

    def field(self, at: Size, bits: int, run: int, j: Size) -> Scalar:
        """A run of bytes holds that many fields in its lowest bits, as many in the next bits, and so on."""
        planes = 8 // bits
        return apply("shr", self.byte(at + j // (run * planes) * run + j % run), j // run % planes * bits) & (
            2**bits - 1
        )

    def among(self, levels: Sequence[int], code: Scalar) -> Scalar:
        return self.g.constant(levels, I32)[scalars.as_index(code, len(levels))]


def _times(scale: Scalar, *levels: Scalar) -> Scalar:
    return scalars.fold("exact_mul", (scale, *(level.to(F32) for level in levels)))


def _five_bits(b: _Block, at: int, j: Size) -> Scalar:
    return b.field(at + 4, 4, 16, j) + b.field(at, 1, 1, j) * 16


def _q2_k(b: _Block, j: Size) -> Scalar:
    both = b.byte(j // 16)
    return _times(b.half(80), both & 15, b.field(16, 2, 32, j)) - _times(b.half(82), apply("shr", both, 4))


def _q3_k(b: _Block, j: Size) -> Scalar:
    scale = b.field(96, 4, 8, j // 16) + b.field(104, 2, 4, j // 16) * 16 - 32
    return _times(b.half(108), scale, b.field(32, 2, 32, j) + b.field(0, 1, 32, j) * 4 - 4)


def _with_six_bit_scales(b: _Block, j: Size, level: Scalar) -> Scalar:
    """The first four groups have a byte for a scale and one for an offset, whose top bits serve the last four."""

    def unpacked(which: int) -> Scalar:
        own, low = b.byte(4 + 4 * which + j // 32 % 4), b.field(12, 4, 4, 4 * which + j // 32 % 4)
        return select(sizes.lt(j, 128), own & 63, low + apply("shr", own, 6) * 16)

    return _times(b.half(0), unpacked(0), level) - _times(b.half(2), unpacked(1))


def _q6_k(b: _Block, j: Size) -> Scalar:
    return _times(b.half(208), b.signed(192 + j // 16), b.field(0, 4, 64, j) + b.field(128, 2, 32, j) * 16 - 32)


def _iq4_xs(b: _Block, j: Size) -> Scalar:
    scale = b.field(4, 4, 1, j // 32) + b.field(2, 2, 1, j // 32) * 16 - 32
    return _times(b.half(0), scale, b.among(_NONLINEAR_LEVELS, b.field(8, 4, 16, j)))


def _tq1_0(b: _Block, j: Size) -> Scalar:
    """A byte is a fraction of 256, whose digits in base 3 are the levels. They lie in runs of 32, 16 and 4 bytes."""

    def by_run(first: Size, second: Size, third: Size) -> Size:
        return sizes.choose(sizes.lt(j, 160), first, sizes.choose(sizes.lt(j, 240), second, third))

    digit = scalars.of_size(by_run(j // 32, j // 16 - 10, j // 4 - 60), I32)
    rest = (b.byte(by_run(j % 32, 32 + j % 16, 48 + j % 4)) * b.among((1, 3, 9, 27, 81), digit)) & 255
    return _times(b.half(52), apply("shr", rest * 3, 8) - 1)


def _mxfp4(b: _Block, j: Size) -> Scalar:
    power = b.byte(0)
    half_scale = select(power < 2, (power + 1) * 0x200000, apply("shl", power - 1, 23))
    return _times(scalars.bitcast(half_scale, F32), b.among(_DOUBLED_FLOAT4, b.field(1, 4, 16, j)))


def _nvfp4(b: _Block, j: Size) -> Scalar:
    code = b.byte(j // 16)
    normal = scalars.bitcast(apply("shl", (code & 127) + 119 * 8, 20), F32)
    half_scale = select(equal(code, 127), 0, select((code & 127) < 8, (code & 7).to(F32) / 1024, normal))
    return _times(half_scale, b.among(_DOUBLED_FLOAT4, b.field(4, 4, 8, j)))


_Format: TypeAlias = tuple[int, int, Callable[[_Block, Size], Scalar]]
"""The values in a block, its bytes, and its value at a position."""
_FORMATS: dict[str, _Format] = {
    "gguf:q1_0": (128, 18, lambda b, j: _times(b.half(0), b.field(2, 1, 1, j) * 2 - 1)),
    "gguf:q2_0": (64, 18, lambda b, j: _times(b.half(0), b.field(2, 2, 1, j) - 1)),
    "gguf:q4_0": (32, 18, lambda b, j: _times(b.half(0), b.field(2, 4, 16, j) - 8)),
    "gguf:q4_1": (32, 20, lambda b, j: _times(b.half(0), b.field(4, 4, 16, j)) + b.half(2)),
    "gguf:q5_0": (32, 22, lambda b, j: _times(b.half(0), _five_bits(b, 2, j) - 16)),
    "gguf:q5_1": (32, 24, lambda b, j: _times(b.half(0), _five_bits(b, 4, j)) + b.half(2)),
    "gguf:q8_0": (32, 34, lambda b, j: _times(b.half(0), b.signed(2 + j))),
    "gguf:q8_1": (32, 36, lambda b, j: _times(b.half(0), b.signed(4 + j))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b, j: _with_six_bit_scales(b, j, b.field(16, 4, 32, j))),
    "gguf:q5_k": (
        256,
        176,
        lambda b, j: _with_six_bit_scales(b, j, b.field(48, 4, 32, j) + b.field(16, 1, 32, j) * 16),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b, j: _times(scalars.bitcast(b.word(0, 4), F32), b.signed(4 + j))),
    "gguf:iq4_nl": (32, 18, lambda b, j: _times(b.half(0), b.among(_NONLINEAR_LEVELS, b.field(2, 4, 16, j)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b, j: _times(b.half(64), b.field(0, 2, 32, j) - 1)),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@lowering("DequantizePacked", since=29)
def dequantize_packed(g: Builder, x: Tensor, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Tensor:
    if format.startswith(("gguf:iq1", "gguf:iq2", "gguf:iq3")):
        raise ValueError(f"tactica does not have the codebook of {format!r}; convert the weights to another format")
    count, size, value = one_of(format, "format", _FORMATS)
    dims, dtype = [g.dim(extent) for extent in shape], element_type(output_dtype)
    blocks = [*dims[:-1], dims[-1] // count]
    g.same(blocks[-1] * count, dims[-1], "its last size and that of the whole blocks in it")
    if 0 not in dims:  # An input's dim of 0 counts as dynamic, and so at first as at least 1.
        check_shape(g, x, "input", sizes.product(blocks) * size)

    def element(*i: Size) -> Scalar:
        return value(_Block(g, x, sizes.flatten((*i[:-1], i[-1] // count), blocks) * size), i[-1] % count).to(dtype)

    return g.loop(dims, element)
