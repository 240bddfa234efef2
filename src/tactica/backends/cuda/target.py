"""What kernels need to know of a GPU."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from tactica.errors import DeviceError
from tactica.ir.dtypes import BF16, E4M3FN, F16, I8, DType

MAX_HEAD = 256
"""The most features of an attention head for which a warp has the registers."""
# For a card that is not at hand: a typical count of SMs, and the KiB of shared memory that a block may have.
_KNOWN = {75: (40, 64), 80: (108, 163), 86: (72, 99), 87: (16, 163), 89: (58, 99), 90: (132, 227), 100: (148, 227)}
_KNOWN |= {110: (20, 227), 120: (84, 99), 121: (48, 99)}
_UNKNOWN = (84, 99)
"""No card since sm_80 has less shared memory."""
_NO_STAND_IN = {72, 87, 88, 90, 101, 110}
"""Jetsons' code is for them alone, and so is sm_90's, which has wgmma."""
_OLDEST_NVRTC_FOR_FP8 = (12, 4)


@dataclass(frozen=True)
class Target:
    capability: int
    processors: int
    shared_bytes: int
    """The most that one block may have."""
    as_ptx: bool = False
    """Whether kernels stay PTX, which the driver compiles for any newer card."""
    compiles_fp8: bool = True

    @classmethod
    def named(cls, name: str) -> Target:
        found = re.fullmatch(r"sm_([1-9][0-9]{1,2})", name) if isinstance(name, str) else None
        capability = int(found[1]) if found else 0
        if capability not in _KNOWN and capability < 100:
            known = ", ".join(f"sm_{known}" for known in _KNOWN)
            raise DeviceError(f"unknown target {name!r}. Use one of {known}, or a newer card's.")
        relatives = [known for known in _KNOWN if known <= capability and known // 10 == capability // 10]
        processors, kibibytes = _KNOWN[max(relatives)] if relatives else _UNKNOWN
        return cls(capability, processors, kibibytes << 10)

    @classmethod
    def of(cls, device: Any) -> Target:
        limits = map(device.attribute, ("MULTIPROCESSOR_COUNT", "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        return cls(device.capability, *limits)

    def within(self, version: tuple[int, int], capabilities: Collection[int]) -> Target:
        """The nearest target that an NVRTC has code for and that this card runs, with the features that both have."""
        older = [one for one in capabilities if one < self.capability and one not in _NO_STAND_IN]
        nearest = self.capability if self.capability in capabilities else max(older, default=self.capability)
        is_foreign = nearest // 10 != self.capability // 10 or self.capability in _NO_STAND_IN - {nearest}
        as_ptx, compiles_fp8 = self.as_ptx or is_foreign, version >= _OLDEST_NVRTC_FOR_FP8
        return replace(self, capability=nearest, as_ptx=as_ptx, compiles_fp8=compiles_fp8)

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89 and self.compiles_fp8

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
