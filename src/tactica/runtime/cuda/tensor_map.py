"""Encodes TMA descriptors."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.launches import TmaDescriptor
from tactica.runtime.device import Unsupported

from .driver import check, cu, describe

_BYTES = 128
_FIRST_DRIVER = 12000
# The driver's numbers for these. Any other type has one byte, and is number 0.
TYPES = {"float16": 6, "bfloat16": 9, "float32": 11}
SWIZZLES = {32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _FETCH_128_BYTES, _FILL_WITH_ZEROS = 0, 2, 0
_ANY_ADDRESS = 1 << 32
_NO_SYMBOLS = Values({})
_Storage = ctypes.c_char * (2 * _BYTES)


@functools.cache
def _encoder(name: str) -> Any:
    """Called directly, since the bindings would neither align the map nor write it in place."""
    address = int(check(cu.cuGetProcAddress(name.encode(), _FIRST_DRIVER, 0)))
    return ctypes.CFUNCTYPE(ctypes.c_int)(address)  # With no types declared, it passes its arguments as they are.


@functools.lru_cache(4096)
def _array(kind: Any, values: tuple[int, ...]) -> Any:
    return (kind * len(values))(*values)


class TensorMap:
    def __init__(self, described: TmaDescriptor[int]) -> None:
        self.slot, self._form = described.slot, (TYPES.get(described.dtype.name, 0), len(described.dims))
        self._describe(described, _NO_SYMBOLS)
        self._allocate()
        self.point_at(_ANY_ADDRESS)  # A refusal must come while another tactic can still be taken.

    def _describe(self, described: TmaDescriptor[Size], values: Values) -> None:
        self._offset, dims = values(described.offset), values.all(described.dims)
        if described.corners:
            self._encode = _encoder("cuTensorMapEncodeIm2col")
            box = (*(_array(ctypes.c_int32, values.all(corner)) for corner in described.corners), *described.box)
        else:
            self._encode, box = _encoder("cuTensorMapEncodeTiled"), (_array(ctypes.c_uint32, tuple(described.box)),)
        self._tail = (
            _array(ctypes.c_uint64, dims),
            _array(ctypes.c_uint64, values.all(described.strides)),
            *box,
            _array(ctypes.c_uint32, tuple(described.element_strides) or (1,) * len(dims)),
            *(_NO_INTERLEAVE, SWIZZLES[described.swizzle], _FETCH_128_BYTES, _FILL_WITH_ZEROS),
        )

    def _allocate(self) -> None:
        self._memory, self._tensor = _Storage(), -1
        self.address = -(-ctypes.addressof(self._memory) // _BYTES) * _BYTES
        self._head = ctypes.c_void_p(self.address), *self._form

    def clone(self) -> TensorMap:
        made = object.__new__(TensorMap)
        vars(made).update(vars(self))
        made._allocate()
        return made

    def point_at(self, address: int) -> None:
        if address != self._tensor:
            if status := self._encode(*self._head, ctypes.c_void_p(address + self._offset), *self._tail):
                raise Unsupported(f"the driver refuses its tensor map: {describe(cu.CUresult(status))}")
            self._tensor = address


def resize(copies: Sequence[TensorMap], described: TmaDescriptor[Size], values: Values) -> None:
    """The layers that share a descriptor often share its address in the arena too, and so its encoding."""
    first, encoded = copies[0], dict[int, int]()
    first._describe(described, values)
    for copy in copies:
        copy._offset, copy._tail, tensor = first._offset, first._tail, copy._tensor
        if tensor in encoded:
            ctypes.memmove(copy.address, encoded[tensor], _BYTES)
        elif tensor != -1:
            copy._tensor, encoded[tensor] = -1, copy.address
            copy.point_at(tensor)
