"""Decides which inputs to copy to a fixed place, once their own addresses will not stay put.

One kernel's copies then take the place of pointing many kernels at them, as for a mask that every layer reads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from .device import Device, Memory

MANY_READERS = 4
_FEW_SETS = 8
"""So many sets of addresses are better served by a CUDA graph for each."""
_MAX_INPUTS = 64
_BYTES_FOR_A_READER = 1 << 20
"""A card copies so many in less time than the host takes to point one kernel."""
_FREE_BYTES, _MAX_BYTES, _SHARE_OF_TRAFFIC = 256 << 10, 8 << 20, 32
"""Between the first two, the copies may be one part in so many of the bytes that the steps move."""


class Room:
    """The fixed places of one context. Its shapes share them, since every run fills those that it reads."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._blocks: list[Memory] = []

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def address(self, nbytes: int) -> int:
        if not self._blocks or self._blocks[-1].nbytes < nbytes:
            self._blocks.append(self._device.allocate(1 << (nbytes - 1).bit_length()))
        return self._blocks[-1].address


class Watcher:
    """`sizes` has the bytes of each input by its position among the addresses, and `uses` each launch's, as bits."""

    def __init__(self, sizes: Mapping[int, int], uses: Sequence[int], traffic: Callable[[], int]) -> None:
        self._sizes, self._uses, self._traffic = sizes, uses, functools.cache(traffic)
        self._seen: set[tuple[int, ...]] = set()

    def to_stage(self, addresses: Sequence[int]) -> dict[int, int]:
        """Take note of a run's addresses, and give the part of `sizes` that should be copied from now on."""
        self._seen.add(tuple(addresses))
        if len(self._seen) <= _FEW_SETS:
            return {}
        moving = [position for position, seen in enumerate(zip(*self._seen, strict=True)) if len(set(seen)) > 1]
        self._seen.clear()
        chosen = self._affordable([position for position in moving if self._sizes.get(position)])
        staged, left = bits(chosen), bits(position for position in moving if position not in chosen)
        spared = sum(bool(uses & staged) and not uses & left for uses in self._uses)
        return chosen if spared >= MANY_READERS else {}

    def _affordable(self, positions: list[int]) -> dict[int, int]:
        chosen, budget = {}, min(max(self._traffic() // _SHARE_OF_TRAFFIC, _FREE_BYTES), _MAX_BYTES)
        for position in sorted(positions, key=self._sizes.__getitem__)[:_MAX_INPUTS]:
            nbytes, readers = self._sizes[position], sum(uses >> position & 1 for uses in self._uses)
            if nbytes <= min(budget, readers * _BYTES_FOR_A_READER):
                chosen[position] = nbytes
                budget -= nbytes
        return chosen


def bits(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))
