"""The CPU's kernels with a card's types and rounding, which show what the card would answer."""

from __future__ import annotations

from dataclasses import replace

from tactica.backends.cuda.target import Target
from tactica.backends.library_gemm import Library
from tactica.backends.tactics import KernelOptions
from tactica.ir import scalars
from tactica.ir.dtypes import BF16, F16, F32, F64, I8, U32, DType
from tactica.ir.scalars import Scalar

from .backend import CpuBackend

_TF32_DROPPED_BITS = 13


def _in_tf32(value: Scalar) -> Scalar:
    """The nearest float with 10 bits of fraction. NaN is left alone, since the carry could make it a number."""
    bits = scalars.bitcast(value.to(F32), U32) + (1 << _TF32_DROPPED_BITS - 1)
    rounded = scalars.bitcast(bits & (1 << 32) - (1 << _TF32_DROPPED_BITS), F32)
    return scalars.select(scalars.is_nan(value), value.to(F32), rounded)


class SimulatedBackend(CpuBackend):
    tensor_cores = True

    def __init__(self, target: Target) -> None:
        super().__init__()
        self._target, self.eight_bit_types = target, target.eight_bit_types
        self.toolchain += f", rounding as {target.name} does"

    def narrow_type(self, precision: str) -> DType | None:
        return self._target.narrow_type(precision)

    def _library(self, operand: DType, options: KernelOptions) -> Library:
        library = super()._library(operand, options)
        if operand is I8:  # BLAS has no integers, and float64 holds every int32 sum exactly.
            return replace(library, operand_type=F64, result_type=F64)
        if operand in (F16, BF16):  # Attention rounds its softmax before the PV product.
            return replace(library, rounded=lambda value: value.to(F32).to(operand))
        if operand is F32 and options.tf32 and self._target.has_tf32:
            return replace(library, rounded=_in_tf32)
        return library
