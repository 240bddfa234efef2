"""Decides which inputs to copy into a staging buffer at the start of each run.

When an input's address changes, every kernel that reads it needs its graph node updated. Where many do, as with a mask
that every layer reads, it is cheaper to copy the input to an address that never changes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from .device import Device, Memory

MANY_READERS = 4
"""A copy is worth its launch only if it saves the updates of this many kernels."""
_FEW_SETS = 8
"""A caller that cycles through no more sets of addresses than this gets a CUDA graph for each, and needs no copy."""
_MAX_INPUTS = 64
_BYTES_FOR_A_READER = 1 << 20
"""A card copies this many bytes in less time than the host takes to update one node."""
_SHARE_OF_TRAFFIC = 32
"""The copies may add one part in this many to the bytes that the steps move, within the two bounds below."""
_MIN_BUDGET, _MAX_BUDGET = 256 << 10, 8 << 20


class StagingBuffer:
    """A context's shapes share it, since each run fills what it reads. Outgrown blocks stay, as graphs hold them."""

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


class AddressTracker:
    """Finds the inputs whose addresses keep changing.

    An input is named by its position among a run's addresses. `sizes` has each one's bytes, and `uses` has for each
    launch a mask with a bit for each position that it touches.
    """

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
        chosen, budget = {}, min(max(self._traffic() // _SHARE_OF_TRAFFIC, _MIN_BUDGET), _MAX_BUDGET)
        for position in sorted(positions, key=self._sizes.__getitem__)[:_MAX_INPUTS]:
            nbytes, readers = self._sizes[position], sum(uses >> position & 1 for uses in self._uses)
            if nbytes <= min(budget, readers * _BYTES_FOR_A_READER):
                chosen[position] = nbytes
                budget -= nbytes
        return chosen


def bits(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))
