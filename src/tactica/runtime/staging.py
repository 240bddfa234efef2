"""Copies a small input that many steps read to a fixed place, once its own address will not stay put.

One copy then takes the place of pointing each of those steps at it, as for a mask that every layer reads.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .device import Queue
from .plan import Plan, Segment

_MANY_READERS = 4
_MAX_BYTES = 256 << 10
"""Enough for a mask. The copy takes time on the device, so it must stay small."""
_FEW_ADDRESSES = 8
"""So many are better served by a CUDA graph for each."""


def worth_staging(plan: Plan, segment: Segment, nbytes: Callable[[int], int]) -> list[int]:
    """Those of a segment's reads for which it should set memory aside."""
    if segment not in plan.body.items:
        return []  # A loop would copy them in every turn.
    small = (buffer for buffer in segment.reads if buffer in plan.body.inputs and 0 < nbytes(buffer) <= _MAX_BYTES)
    return [buffer for buffer in small if sum(buffer in step.buffers for step in segment.steps) >= _MANY_READERS]


class Staging:
    """Each of `places` is an input's position among a binding's addresses, its fixed address, and its bytes."""

    def __init__(self, queue: Queue, places: Sequence[tuple[int, int, int]]) -> None:
        self._queue = queue
        self._places = [(*place, set[int]()) for place in places]

    def apply(self, addresses: Sequence[int]) -> list[int]:
        """Enqueue the copies, and give the addresses that the steps are to use."""
        used = list(addresses)
        for position, fixed, nbytes, seen in self._places:
            if len(seen) <= _FEW_ADDRESSES:
                seen.add(used[position])
            else:
                self._queue.copy(fixed, used[position], nbytes)
                used[position] = fixed
        return used
