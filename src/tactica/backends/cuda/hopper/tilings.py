"""Ranks the tilings of a GEMM by a rough count of clock cycles, so that only the likely ones are timed."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from tactica.backends import specs
from tactica.backends.cuda.target import Target
from tactica.ir import scalars
from tactica.ir.values import Values

from . import machine
from .layouts import Operands, Tiling

_WIDTHS = (16, 32, 48, 64, 96, 128, 160, 192, 256)
_MAX_STAGES = 12
# In cycles, fitted by least squares to the times of some 5,300 kernels of 25 models on an H200.
_ROW_COPY = 0.015
"""For each row, however short, and each SM at work."""
_COPY_LATENCY = 880
_LEAST_STEP = 200
_OPERATIONS_PER_CYCLE = 150
_MEMORY_BYTES_PER_CYCLE = 3460
_LAUNCH = 2500


def _shapes(found: Operands, rows: int, columns: int) -> Iterator[Tiling]:
    unit = 4 * found.lanes
    widths = [n for n in _WIDTHS if n % unit == 0]
    widest = next((n for n in widths if n >= columns), widths[-1])
    for width, blocks, (groups, ping_pong) in itertools.product(widths, (1, 2), ((1, False), (2, False), (2, True))):
        tiling = Tiling(blocks, width, groups, ping_pong)
        if width <= widest and blocks * width <= 320 and (tiling.rows < 2 * rows or tiling.rows == 64):
            yield tiling


class _Ranker:
    def __init__(self, found: Operands, target: Target, point: Values) -> None:
        spec = found.spec
        self._found, self._processors = found, target.processors
        self.rows, self.columns, self._steps = point.all((found.rows, spec.columns, found.steps))
        self._batches = point(specs.volume(spec.batch))
        self.is_empty = min(self.rows, self.columns, self._steps, self._batches) <= 0
        stores = specs.epilogue_stores(spec.store, spec.second)
        values = [store.value for store in stores]
        self._operations = 3 + 3 * bool(spec.second) + sum(node.varying for node in scalars.walk(*values))
        slots = [*(store.slot for store in stores), *(load.detail.source for load in scalars.loads(*values))]
        self._output_bytes = sum(slot.dtype.itemsize for slot in slots if not slot.fixed)

    def _tiles(self, tiling: Tiling) -> int:
        down = math.ceil(self.rows / (tiling.rows * tiling.multicast)) * tiling.multicast
        return self._batches * down * math.ceil(self.columns / tiling.columns)

    def _clusters(self, shape: Tiling) -> Iterator[Tiling]:
        """The shape alone, and in each cluster that suits it."""
        found, tiles = self._found, self._tiles(shape)
        yield shape
        if found.lanes >= 4 and not shape.ping_pong and not found.scans_rows:
            units, least_steps = 2 * shape.blocks * shape.columns // (4 * found.lanes), 2 if found.slide == 1 else 1
            for split in (2, 4, 8):
                if units % split == 0 and split * least_steps <= self._steps and tiles * split <= 2 * self._processors:
                    yield replace(shape, split_k=split)
        if shape.columns % (8 * max(found.lanes, 2)) == 0 and self.rows > shape.rows and 2 * tiles > self._processors:
            yield replace(shape, multicast=2)

    def variants(self, shape: Tiling) -> Iterator[Tiling]:
        found, tiles = self._found, self._tiles(shape)
        if shape.ping_pong and tiles <= self._processors:
            return
        can_stay = isinstance(found.steps, int) and not found.b.outer
        per_sm = (1,) if shape.ping_pong else (1, 2, 3)
        for cluster, blocks_per_sm, resident in itertools.product(self._clusters(shape), per_sm, (False, True)):
            tiling = replace(cluster, blocks_per_sm=blocks_per_sm, resident_weights=resident)
            if resident and (tiling.multicast > 1 or not can_stay):
                continue
            if found.epilogue_room(tiling) < found.epilogue_registers(tiling) - 16:
                continue
            if blocks_per_sm == 3 and tiles * tiling.split_k <= 2 * self._processors:
                continue
            own_steps = math.ceil(self._steps / tiling.split_k) * math.ceil(tiles / (self._processors * blocks_per_sm))
            for stages in range(max(min(own_steps, _MAX_STAGES), 2), min(own_steps, 3) - 1, -1):
                tiling = replace(tiling, stages=max(stages, 2))
                if (shared := found.shared_bytes(tiling)) <= machine.shared_budget(blocks_per_sm):
                    # A block that leaves room for another is the same kernel as one that promises to.
                    if blocks_per_sm > 1 or tiling.warpgroups > 1 or shared > machine.shared_budget(2):
                        yield tiling
                    break

    def cycles(self, tiling: Tiling) -> float:
        slide, row_bytes, steps = self._found.slide, self._found.row_bytes, math.ceil(self._steps / tiling.split_k)
        blocks = self._tiles(tiling) * tiling.split_k
        active, waves = min(blocks, self._processors), math.ceil(blocks / self._processors)
        together = min(tiling.blocks_per_sm, waves)
        tensor = slide * tiling.rows / 64 * row_bytes / 32 * max(tiling.columns / 2, 16 + tiling.columns / 4)
        shared = 0 if tiling.resident_weights else 1 if tiling.multicast == 1 else 0.8
        copying = (tiling.rows + slide * tiling.columns * shared) * _ROW_COPY * max(active, 16)
        waiting = _COPY_LATENCY / (tiling.stages - 1) / together if steps * waves > tiling.stages else 0
        main = steps * sum(limit**4 for limit in (tensor, copying, waiting, _LEAST_STEP / together)) ** 0.25
        each = self._operations / _OPERATIONS_PER_CYCLE + self._output_bytes * active / _MEMORY_BYTES_PER_CYCLE
        storing = 40 + tiling.rows * tiling.columns / tiling.split_k * each
        overlap = 0.43 * min(main, storing) if tiling.ping_pong else 0
        clustering = tiling.rows * tiling.columns / 2 if tiling.split_k > 1 else 300 * (tiling.multicast > 1)
        # In a single wave, resident weights load while the kernel before still runs.
        keeping = tiling.resident_weights * slide * steps * tiling.columns * row_bytes / (110 if waves > 1 else 240)
        crowds_next = self._found.shared_bytes(tiling) > machine.shared_budget(2) or tiling.reallocates
        return _LAUNCH + waves * (main + storing) - (waves - 1) * overlap + clustering + keeping + 170 * crowds_next


def ranked(ways: list[Operands], target: Target, point: Values, count: int) -> list[tuple[Operands, Tiling]]:
    estimates = []
    for found in ways:
        ranker = _Ranker(found, target, point)
        if ranker.is_empty:
            continue
        for shape in _shapes(found, ranker.rows, ranker.columns):
            estimates += [(ranker.cycles(tiling), found, tiling) for tiling in ranker.variants(shape)]
    # The count is rough, so near copies of one tiling must not crowd out the other kinds.
    seen: Counter[object] = Counter()
    costs = []
    for cycles, found, tiling in sorted(estimates, key=itemgetter(0)):
        kinds = (
            (tiling.rows, tiling.columns),
            (tiling.ping_pong, tiling.split_k, tiling.multicast, tiling.blocks_per_sm),
            found.slide,
        )
        costs.append((cycles * (1 + 0.015 * sum(seen[kind] for kind in kinds)), found, tiling))
        seen.update(kinds)
    return [(found, tiling) for _, found, tiling in sorted(costs, key=itemgetter(0))[:count]]
