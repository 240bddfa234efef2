"""What kernels need to know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tactica.errors import DeviceError
from tactica.ir.dtypes import BF16, E4M3FN, F16, I8, DType

MAX_HEAD = 256
"""The most features of an attention head for which a warp has the registers."""
# For a card that is not at hand: a typical count of SMs, and the KiB of shared memory that a block may have.
_KNOWN = {75: (40, 64), 80: (108, 163), 86: (72, 99), 87: (16, 163), 89: (58, 99), 90: (132, 227), 100: (148, 227)}
_KNOWN |= {110: (20, 227), 120: (84, 99), 121: (48, 99)}


@dataclass(frozen=True)
class Target:
    capability: int
    processors: int
    shared_bytes: int
    """The most that one block may have."""
    as_ptx: bool = False
    """Whether kernels stay PTX, which a newer card can run, so that they can be tested there."""

    @classmethod
    def named(cls, name: str) -> Target:
        for capability, (processors, kibibytes) in _KNOWN.items():
            if name == f"sm_{capability}":
                return cls(capability, processors, kibibytes << 10)
        raise DeviceError(f"unknown target {name!r}. Use one of {', '.join(f'sm_{known}' for known in _KNOWN)}.")

    @classmethod
    def of(cls, device: Any) -> Target:
        limits = map(device.attribute, ("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        return cls(device.capability, *limits)

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80

    @property
    def eight_bit_types(self) -> tuple[DType, ...]:
        return (I8, E4M3FN) if self.has_fp8 else (I8,)

    def narrow_type(self, precision: str) -> DType | None:
        """The type in which it stores float32 tensors at a precision, if that is another."""
        return {"fp32": None, "tf32": None, "bf16": BF16 if self.capability >= 80 else None}.get(precision, F16)

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while the one before it still runs."""
        return self.capability >= 90
