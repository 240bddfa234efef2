"""Ranks the tilings of attention by a rough estimate of their time, so that only the likely ones are timed."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tactica.backends import specs
from tactica.backends.cuda.target import Target
from tactica.backends.specs import AttentionSpec
from tactica.ir import scalars, sizes
from tactica.ir.values import Values

from . import machine

_WORKING_REGISTERS = 24
_FEW_KEYS = 256
_FEW_TRIPS = 8
PIPELINED_REGISTERS = {1: (248, 248), 2: (40, 232), 3: (32, 160)}
"""The registers of the producer and of the consumers, by the number of consumer warpgroups."""
# In nanoseconds, fitted to some 500 kernels on an H200 and adjusted by hand. A key's are for a head size of 64.
_KEY, _KEY_LATENCY, _LEAST_KEY, _PIPELINED_KEY = 3.3, 2.2, 5.0, 12.3
_START, _STORE, _MERGE = 1000, 340, 550


@dataclass(frozen=True)
class Tiling:
    """See attention.cuh for `persistent` and `split_kv`, and pipelined_attention.cuh for `ping_pong`."""

    warpgroups: int
    keys: int
    stages: int
    blocks_per_sm: int = 1
    pipelined: bool = False
    ping_pong: bool = False
    persistent: bool = False
    split_kv: int = 1

    @property
    def q_stages(self) -> int:
        return self.stages if self.persistent else 1

    def __str__(self) -> str:
        kind = " pipelined" + " ping-pong" * self.ping_pong if self.pipelined else f" r{self.blocks_per_sm}"
        kind += " persistent" * self.persistent + f" split-kv{self.split_kv}" * (self.split_kv > 1)
        return f"attention {64 * self.warpgroups}x{self.keys} s{self.stages}{kind}"


def atoms(features: int) -> tuple[int, int]:
    """The bytes of each piece of a row in shared memory, and their number."""
    nbytes = 64 if features <= 32 or 64 < features <= 96 else 128
    return nbytes, -(-2 * features // nbytes)


def _row_bytes(spec: AttentionSpec) -> list[int]:
    return [math.prod(atoms(sizes.hi(operand.shape[1]))) for operand in (spec.q, spec.v)]


def shared_bytes(spec: AttentionSpec, tiling: Tiling) -> int:
    head, width = _row_bytes(spec)
    partials = 4 * tiling.warpgroups // tiling.split_kv * (tiling.split_kv - 1) * (32 * width + 512)
    return tiling.q_stages * 64 * tiling.warpgroups * head + tiling.stages * tiling.keys * (head + width) + partials


def is_one_trip(spec: AttentionSpec, tiling: Tiling) -> bool:
    return sizes.hi(spec.k.shape[0]) <= tiling.keys


class _Ranker:
    def __init__(self, spec: AttentionSpec, target: Target, point: Values) -> None:
        self._spec, self._processors = spec, target.processors
        self._rows, self._length, self._batches = point.all(
            (spec.q.shape[0], spec.k.shape[0], specs.volume(spec.batch))
        )
        by_key = [load for load in scalars.loads(spec.score) if sizes.free(spec.key) & load.free and not spec.scale]
        self._bias = sum(
            (0.5 if sizes.free(spec.row) & load.free else 0.25) / (1 + (load.detail.source.dtype.bits == 16))
            for load in by_key
        )
        """The registers that a bias takes for each key."""
        self._held = _WORKING_REGISTERS + _row_bytes(spec)[1] // 4

    def _trips(self, keys: int) -> int:
        return max(math.ceil(self._length / keys), 1)

    def _evenly(self, *widths: int) -> list[int]:
        """The keys of each trip, when all are shared out over as many trips as tiles of these widths would take."""
        return list(dict.fromkeys(max(math.ceil(self._length / self._trips(most) / 16), 1) * 16 for most in widths))

    def _tiles(self, warpgroups: int) -> int:
        return self._batches * math.ceil(self._rows / (64 * warpgroups))

    def _fits(self, tiling: Tiling) -> bool:
        if shared_bytes(self._spec, tiling) > machine.shared_budget(tiling.blocks_per_sm):
            return False
        if tiling.pipelined:
            return self._held + tiling.keys * (0.75 + self._bias) < PIPELINED_REGISTERS[tiling.warpgroups][1]
        scores = tiling.keys * max(0.5 + self._bias, 0.5625)
        registers = self._held + scores
        if is_one_trip(self._spec, tiling):  # The scores are packed before the output takes its registers.
            registers = max(_WORKING_REGISTERS + scores, self._held + tiling.keys * 0.375)
        return registers <= machine.register_budget(4 * tiling.warpgroups * tiling.blocks_per_sm)

    def _ways(self, groups: int, keys: int) -> Iterator[Tiling]:
        trips = self._trips(keys)
        yield Tiling(groups, keys, min(trips, 3 if keys <= 64 and trips > 4 else 2))
        if trips <= _FEW_TRIPS:
            yield from (Tiling(groups, keys, stages, persistent=True) for stages in (2, 3))
        if self._tiles(groups) <= 2 * self._processors:
            yield from (Tiling(groups, keys, 2, split_kv=parts) for parts in (2, 4) if parts <= trips)

    def plain(self) -> Iterator[Tiling]:
        """Each way, with as many blocks to an SM as fit. A persistent one needs more tiles than blocks."""
        warpgroups = [count for count in range(1, 5) if count == 1 or self._rows > 64 * (count - 1)]
        for keys, groups in itertools.product(self._evenly(64, 112, 128, 256), warpgroups):
            for way in self._ways(groups, keys):
                fullest = next(filter(self._fits, (replace(way, blocks_per_sm=n) for n in range(5, 0, -1))), None)
                if fullest and (not way.persistent or self._tiles(groups) > self._processors * fullest.blocks_per_sm):
                    yield fullest

    def pipelined(self) -> Iterator[Tiling]:
        # Under a mask, wider tiles would mostly add keys that are masked.
        widths = self._evenly(*(128, 96, 64) if self._spec.key_ranges else (192, 176, 128, 96, 64))
        for groups in (2, 3, 1) if self._length > _FEW_KEYS else ():
            ways = ([Tiling(groups, keys, stages, pipelined=True) for stages in (3, 2)] for keys in widths)
            fitting = [tiling for each in ways for tiling in [*filter(self._fits, each)][:1]]
            for tiling in fitting[: 2 if groups > 1 else 1]:
                yield from [replace(tiling, ping_pong=True), tiling] if groups > 1 else [tiling]

    def nanoseconds(self, tiling: Tiling) -> float:
        groups, trips = tiling.warpgroups, math.ceil(self._trips(tiling.keys) / tiling.split_kv)
        tiles, by_head = self._tiles(groups), (_row_bytes(self._spec)[1] + 160) / 288
        if tiling.pipelined:
            # Under a causal mask, a block's long and short tile count as one.
            waves = math.ceil(tiles / (1 + self._spec.is_causal) / self._processors)
            return waves * (trips * (tiling.keys + 16) * max(0.36 * groups, 0.6) * by_head * _PIPELINED_KEY + _START)
        # Clusters of four do not fill every GPC.
        blocks = math.ceil(tiles * tiling.split_kv / self._processors * (1.1 if tiling.split_kv > 2 else 1))
        keys = trips * (tiling.keys + 16) * by_head
        keys *= 0.6 if self._spec.is_causal and blocks > tiling.blocks_per_sm else 1
        rounds = max(blocks / tiling.blocks_per_sm, 1)
        working = keys * max(
            blocks * groups * _KEY + rounds * _KEY_LATENCY, blocks * groups * _LEAST_KEY * (trips > _FEW_TRIPS)
        )
        starts = 1.7 if tiling.persistent else 1 + (math.ceil(rounds) - 1) / math.sqrt(tiling.blocks_per_sm)
        return working + blocks * groups * _STORE + starts * _START + rounds * _MERGE * (tiling.split_kv > 1)


def ranked(spec: AttentionSpec, target: Target, point: Values) -> list[Tiling]:
    ranker = _Ranker(spec, target, point)
    # The estimate is rough, so the many tilings of attention.cuh must not crowd out the other kinds.
    seen: Counter[object] = Counter()
    costs = {}
    for tiling in sorted([*ranker.pipelined(), *ranker.plain()], key=ranker.nanoseconds):
        kind = tiling.pipelined, tiling.persistent, tiling.split_kv
        costs[tiling] = ranker.nanoseconds(tiling) * (1 + (0.01 if tiling.pipelined else 0.04) * seen[kind])
        seen[kind] += 1
    return sorted(costs, key=costs.__getitem__)
