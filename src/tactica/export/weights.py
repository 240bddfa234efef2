"""The weights file, and where each constant lies on the device. It mirrors `runtime.loading`."""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tactica.ir.values import Values
from tactica.plan.plan import Plan, Segment
from tactica.runtime import loading
from tactica.runtime.memory import aligned

from .c_source import row

_MAGIC = b"tactica weights\n"


@dataclass
class Placed:
    """The constants of one plan."""

    setup: Segment
    """Makes those that no earlier plan has made."""
    kept: dict[int, int]
    """The offset of each buffer in the block that all plans share."""
    staged: dict[int, int] = field(default_factory=dict)
    """The offset of each weight that only the setup reads, in a block that is freed after it."""
    staged_bytes: int = 0
    uploads: list[str] = field(default_factory=list)
    """Each is a `tr_upload`."""


class WeightsFile:
    """Only the generated code knows its layout and checksum, so nothing in it is parsed."""

    def __init__(self, weights: Mapping[str, np.ndarray[Any, Any]]) -> None:
        self._weights = weights
        self._parts: list[memoryview] = []
        self._offsets: dict[Hashable, int] = {}
        self._constants: dict[str, int] = {}
        """The offset of each on the device, by how it is derived."""
        self.nbytes = self.constant_bytes = 0
        self.add(None, memoryview(_MAGIC))

    def add(self, key: Hashable, data: memoryview) -> int:
        """Gives where it lies."""
        if key not in self._offsets:
            self._offsets[key] = self.nbytes
            self._parts.append(data)
            self.nbytes += aligned(data.nbytes)
        return self._offsets[key]

    def pieces(self) -> Iterator[memoryview | bytes]:
        for part in self._parts:
            yield part
            yield bytes(aligned(part.nbytes) - part.nbytes)

    def checksum(self) -> int:
        crc = 0
        for piece in self.pieces():
            crc = zlib.crc32(piece, crc)
        return crc

    def place(self, plan: Plan) -> Placed:
        derivations, values = loading.derivations_of(plan), Values({})
        kept = {n: self._constants[derivations[n]] for n in plan.setup.results if derivations[n] in self._constants}
        present, placed = set(kept), Placed(loading.setup_without(plan.setup, kept), kept)
        for number in placed.setup.results:
            kept[number] = self._constants[derivations[number]] = self.constant_bytes
            self.constant_bytes += aligned(plan.buffers[number].nbytes(values))
        for number in dict.fromkeys((*placed.setup.results, *(n for step in placed.setup.steps for n in step.buffers))):
            if number in present or not loading.is_raw(buffer := plan.buffers[number]):
                continue
            data = loading.raw_value(buffer, plan, self._weights).reshape(-1).view(np.uint8).data
            if number not in kept:
                placed.staged[number] = placed.staged_bytes
                placed.staged_bytes += aligned(data.nbytes)
            offset = kept[number] if number in kept else placed.staged[number]
            source = self.add((buffer.weight, buffer.literal), data)
            placed.uploads.append(row(number not in kept, offset, source, data.nbytes))
        return placed
