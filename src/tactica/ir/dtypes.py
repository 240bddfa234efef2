"""Element types. Types narrower than a byte are stored one to a byte, as NumPy holds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "int", "uint", "float", "complex", "object"]
    bits: int
    numpy: np.dtype[Any]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    @property
    def itemsize(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def part(self) -> DType:
        """The type of a complex number's real and imaginary parts. Any other type is its own."""
        return named(f"float{self.bits // 2}") if self.is_complex else self

    @property
    def compute(self) -> DType:
        """The type that holds a value while a kernel works on it."""
        if self.is_float:
            return F32 if self.bits < 32 else self
        if self.is_integer and self.bits < 8:
            return I8 if self.kind == "int" else U8
        return self

    @property
    def lowest(self) -> float:
        """The identity of a maximum."""
        if self.is_float:
            return -np.inf
        return -(1 << (self.bits - 1)) if self.kind == "int" else 0

    @property
    def highest(self) -> float:
        """The identity of a minimum."""
        if self.is_float:
            return np.inf
        return (1 << (self.bits - (self.kind == "int"))) - 1

    @property
    def largest(self) -> float:
        """The greatest finite value."""
        return float(ml_dtypes.finfo(self.numpy).max) if self.is_float else self.highest


_BY_NAME: dict[str, DType] = {}


def _define(name: str, kind: Any, bits: int) -> DType:
    _BY_NAME[name] = DType(name, kind, bits, np.dtype(getattr(ml_dtypes, name, name)))
    return _BY_NAME[name]


BOOL = _define("bool", "bool", 1)
I8, I16, I32, I64 = (_define(f"int{bits}", "int", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (_define(f"uint{bits}", "uint", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (_define(f"float{bits}", "float", bits) for bits in (16, 32, 64))
BF16 = _define("bfloat16", "float", 16)
E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0 = (
    _define(f"float8_{form}", "float", 8) for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)
E2M3, E3M2 = (_define(f"float6_{form}", "float", 6) for form in ("e2m3fn", "e3m2fn"))
E2M1 = _define("float4_e2m1fn", "float", 4)
I2, I4 = (_define(f"int{bits}", "int", bits) for bits in (2, 4))
U2, U4 = (_define(f"uint{bits}", "uint", bits) for bits in (2, 4))
C64, C128 = (_define(f"complex{bits}", "complex", bits) for bits in (64, 128))
OBJECT = _define("object", "object", 64)


def named(name: str) -> DType:
    return _BY_NAME[name]


def from_numpy(dtype: Any) -> DType | None:
    """The element type of NumPy arrays of this type, if there is one."""
    dtype = np.dtype(dtype)
    return OBJECT if dtype.kind in "OUS" else _BY_NAME.get(dtype.name)
