"""The ways to share a recurrent layer among blocks and warps, ranked by a rough count of the cycles of a step."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cached_property

from tactica.backends.cuda.families import Request
from tactica.backends.cuda.mma.kernels import operand_types
from tactica.backends.specs import RecurrenceSpec
from tactica.ir import sizes
from tactica.ir.sizes import Size

_MAX_CLUSTER = 8
_KEPT_REGISTERS = {256: 160, 512: 64}
"""How many of a thread's registers may hold weights, by the most threads of its block."""
_EXCHANGE_CYCLES = {"block": 60, "cluster": 400, "grid": 1100}
_CELL_CYCLES, _SPLIT_CYCLES, _MMA_CYCLES = 250, 100, 10
# The bytes that an SM reads in a cycle from shared memory or L1, and from L2.
_NEAR_RATE, _FAR_RATE = 128, 32
_L1_BYTES = 32 << 10


@dataclass(frozen=True)
class Partition:
    """See persistent.cuh."""

    spec: RecurrenceSpec
    is_mma: bool
    unit_tiles: int
    split_k: int
    item_tiles: int
    exchange: str
    """Where a group's blocks meet: nowhere for one "block", in a "cluster", or in the memory of the "grid"."""

    def __str__(self) -> str:
        return f"persistent {self.exchange} {8 * self.unit_tiles}x{8 * self.item_tiles} split{self.split_k}"

    @cached_property
    def hidden(self) -> int:
        return sizes.hi(self.spec.operation.shape[3])

    @property
    def blocks(self) -> int:
        return -(-self.hidden // (8 * self.unit_tiles))

    @property
    def threads(self) -> int:
        return 32 * self.unit_tiles * self.split_k

    @property
    def groups(self) -> Size:
        """How many runs of a block group the layer takes."""
        _, directions, batch, _ = self.spec.operation.shape
        return directions * sizes.ceildiv(batch, 8 * self.item_tiles)

    @property
    def packed(self) -> int:
        return 4 // self.spec.weights.dtype.itemsize if self.is_mma else 1

    @property
    def spans(self) -> int:
        return -(-self.hidden // (16 * self.packed * self.split_k))

    @property
    def _gate_rows(self) -> int:
        """The tensor cores take gates in pairs."""
        return sum(len(stage.gates) + len(stage.gates) % 2 * self.is_mma for stage in self.spec.operation.stages)

    @property
    def kept_spans(self) -> int:
        registers = _KEPT_REGISTERS[256 if self.threads <= 256 else 512] - 16 * (self.item_tiles > 1)
        if 4 * self._gate_rows * self.spans > registers:
            registers //= 2  # The others are needed for the weights on their way.
        return min(registers // (4 * self._gate_rows), self.spans)

    @property
    def rows(self) -> int:
        span = 16 * self.packed
        return span * max(self.spans * self.split_k, -(-8 * self.unit_tiles * self.blocks // span))

    @property
    def buffers(self) -> int:
        """The barrier of split-K keeps a round from overtaking the one before, unless other blocks write here."""
        return 1 if self.split_k > 1 and self.exchange != "cluster" else 2

    @property
    def published_words(self) -> int:
        return self.item_tiles * 8 * self.unit_tiles * self.blocks * 8 // self.packed

    @property
    def shared_bytes(self) -> int:
        partials = self.threads * self.item_tiles * self.spec.operation.gates * 8 * (self.split_k > 1)
        return 16 + self.buffers * self.item_tiles * self.rows * 32 // self.packed + partials

    def cycles(self, request: Request) -> float:
        warps, spans, rounds = self.threads // 32, self.spans * self.item_tiles, len(self.spec.operation.stages)
        arithmetic = -(-warps // 4) * spans * self._gate_rows * (_MMA_CYCLES if self.is_mma else 36)
        streamed = self.threads * (self.spans - self.kept_spans) * self.spec.operation.gates * 16
        reading = rounds * warps * spans * 512 / _NEAR_RATE
        reading += streamed / (_NEAR_RATE / 2 if streamed <= _L1_BYTES else _FAR_RATE)
        waiting = _EXCHANGE_CYCLES[self.exchange] + _CELL_CYCLES * -(-self.unit_tiles * self.item_tiles // 8)
        waiting += (_SPLIT_CYCLES + 8 * self.split_k) * (self.split_k > 1)
        if self.exchange == "grid":  # Each further block is one more to wait for.
            waiting += 8 * self.published_words // _FAR_RATE + 2 * self.blocks
        waves = -(-request.options.point(self.groups) // (request.target.processors // self.blocks))
        return max(waves, 1) * (max(arithmetic, reading) + rounds * waiting)


def partitions(spec: RecurrenceSpec, request: Request) -> list[Partition]:
    """The most promising first, with the best for each kind of exchange ahead of the second best of any."""
    target, found = request.target, []
    is_mma = spec.weights.dtype in operand_types(target, request.options)
    has_clusters = any(family.name == "hopper" for family in request.families)
    for unit_tiles, split_k, item_tiles, exchange in itertools.product(
        (1, 2, 3, 4, 6, 8, 12, 16), (1, 2, 4, 8), (1, 2, 4) if is_mma else (1,), _EXCHANGE_CYCLES
    ):
        one = Partition(spec, is_mma, unit_tiles, split_k, item_tiles, exchange)
        most = {"block": 1, "cluster": _MAX_CLUSTER * has_clusters, "grid": target.processors}[exchange]
        if (
            (exchange != "block") < one.blocks <= min(most, target.processors)
            and item_tiles <= split_k
            and one.threads <= max(_KEPT_REGISTERS)
            and one.shared_bytes <= target.shared_bytes
        ):
            found.append(one)
    if not found:
        raise ValueError(f"this card has too few SMs to share {spec.operation.shape[3]} hidden units among them")
    found.sort(key=lambda one: (one.cycles(request), one.threads))
    leaders = {one.exchange: one for one in reversed(found) if one.cycles(request) < 3 * found[0].cycles(request)}
    return sorted(found, key=lambda one: leaders.get(one.exchange) is not one)
