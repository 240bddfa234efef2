"""Shares one arena among tensors whose lives do not overlap, and lends memory for those that outlive a segment."""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Iterable, Sequence
from typing import ClassVar

from .device import ALIGNMENT, Device, Memory

_TOLERATED_EXCESS = 1.05
_FURTHER_TRIES = 4
_SMALL_RESULT, _MORE_SMALL_RESULTS = 16 << 20, 16
_Life = tuple[int, int, int]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def packed(nbytes: Iterable[int]) -> tuple[list[int], int]:
    """Offsets for tensors that lie one after another, and the size of their block."""
    *offsets, total = itertools.accumulate(map(aligned, nbytes), initial=0)
    return offsets, total


def place(tensors: Sequence[_Life]) -> tuple[list[int], int]:
    """Offsets for tensors given as (bytes, first step, last step), and the size of the arena.

    The largest go first. If that wastes much, those that stood out are put first in further tries.
    """
    order = sorted(range(len(tensors)), key=lambda which: -tensors[which][0])
    best = offsets, total = _place_in_order(tensors, order)
    enough = _live_peak(tensors) * _TOLERATED_EXCESS
    for _ in range(_FURTHER_TRIES):
        if total <= enough:
            break
        order.sort(key=lambda which: offsets[which] + tensors[which][0] <= enough)
        offsets, total = _place_in_order(tensors, order)
        best = (offsets, total) if total < best[1] else best
    return best


def _live_peak(tensors: Sequence[_Life]) -> int:
    changes = [(first, aligned(nbytes)) for nbytes, first, _ in tensors]
    changes += [(last + 1, -aligned(nbytes)) for nbytes, _, last in tensors]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _place_in_order(tensors: Sequence[_Life], order: Sequence[int]) -> tuple[list[int], int]:
    """Each goes into the lowest gap among those that are alive with it."""
    offsets = [0] * len(tensors)
    taken: dict[int, list[tuple[int, int, int, int]]] = {}
    # Spans are listed by blocks of steps, so that neither many tensors nor long lives make this slow.
    block = max(8, max((last - first for _, first, last in tensors), default=0) // 4)
    total = 0
    for which in order:
        nbytes, first, last = tensors[which]
        blocks = [taken.setdefault(at, []) for at in range(first // block, last // block + 1)]
        offset, nbytes = 0, aligned(nbytes)
        for start, end in sorted(
            {(a, b) for spans in blocks for a, b, born, dies in spans if born <= last and first <= dies}
        ):
            if offset + nbytes <= start:
                break
            offset = max(offset, end)
        for spans in blocks:
            spans.append((offset, offset + nbytes, first, last))
        offsets[which], total = offset, max(total, offset + nbytes)
    return offsets, total


def overlaps_written(addresses: Sequence[int], nbytes: Sequence[int], first_written: int) -> bool:
    """Whether any span from `first_written` on shares a byte with another."""
    end = written_end = 0
    for start, size, at in sorted(zip(addresses, nbytes, itertools.count())):
        if size:
            if start < (end if at >= first_written else written_end):
                return True
            if start + size > end:
                end = start + size
            if at >= first_written:
                written_end = start + size
    return False


class _Lease:
    __slots__ = ("_memory", "_spare", "address", "nbytes")
    _push = staticmethod(heapq.heappush)  # At exit a finalizer may outlive the names of its module.

    def __init__(self, memory: Memory, spare: list[tuple[int, Memory]]) -> None:
        self._memory, self._spare = memory, spare
        self.address, self.nbytes = memory.address, memory.nbytes

    def __del__(self) -> None:
        self._push(self._spare, (self.address, self._memory))


class Pool:
    """Memory for the work of one queue, which may reuse it at once since that work runs in order."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._spare: dict[int, list[tuple[int, Memory]]] = {}
        """By size, a heap by address. The lowest goes first, so that a run like the last gets the same ones."""
        self._blocks: list[Memory] = []
        """Those on loan too, for the reason that `ResultLease._lent` gives."""
        self.nbytes = 0

    def allocate(self, nbytes: int) -> Memory:
        nbytes = max(1 << (nbytes - 1).bit_length(), ALIGNMENT)
        spare = self._spare.setdefault(nbytes, [])
        if spare:
            return _Lease(heapq.heappop(spare)[1], spare)
        self._blocks.append(memory := self._device.allocate(nbytes))
        self.nbytes += nbytes
        return _Lease(memory, spare)


class ResultLease:
    """Memory that the caller holds. When that ends it serves a later result, unless another stream may have used it."""

    __slots__ = ("_memory", "_spare", "_stream", "address", "is_shared", "nbytes")
    _lent: ClassVar[set[Memory]] = set()
    """The collector finalizes all that only a dead cycle holds, and so would free the memory that goes back."""

    def __init__(self, memory: Memory, stream: int, spare: deque[tuple[int, Memory]]) -> None:
        self._memory, self._stream, self._spare, self.is_shared = memory, stream, spare, False
        self.address, self.nbytes = memory.address, memory.nbytes
        self._lent.add(memory)

    def __del__(self) -> None:
        self._lent.discard(self._memory)
        if not self.is_shared:  # Otherwise it is freed, which waits for every stream.
            self._spare.append((self._stream, self._memory))


class Results:
    """Spares a run the driver's allocator, which waits for the device. It keeps only the last few that came back."""

    def __init__(self, device: Device, most: int) -> None:
        self._device = device
        self._large: deque[tuple[int, Memory]] = deque(maxlen=most)
        self._small: deque[tuple[int, Memory]] = deque(maxlen=most + _MORE_SMALL_RESULTS)

    def allocate(self, nbytes: int, stream: int) -> Memory:
        """Memory is reused only on its own stream, where the caller's work on the old result may still be queued."""
        # Sizes are rounded up, so that a result which grows or changes from call to call finds the last one's memory.
        if nbytes <= _SMALL_RESULT:
            spare, room = self._small, 1 << (nbytes - 1).bit_length()
        else:
            spare, room = self._large, nbytes + -nbytes % (1 << nbytes.bit_length() - 4)
        for _ in range(len(spare)):
            used_on, memory = entry = spare.pop()  # The latest first, so that few sets of addresses occur.
            if used_on == stream and nbytes <= memory.nbytes <= room + room // 4:
                return ResultLease(memory, stream, spare)
            spare.appendleft(entry)
        return ResultLease(self._device.allocate(room), stream, spare)
