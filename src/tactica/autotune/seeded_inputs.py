"""Seeded data for the inputs on which uniform noise would be invalid, or unlike anything that a model gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tactica.backends.specs import (
    AttentionSpec,
    GemmSpec,
    LoopSpec,
    NormedGemmSpec,
    PackedGemmSpec,
    PrimitiveSpec,
    RecurrenceSpec,
    Slot,
    Spec,
)
from tactica.ir import primitives, scalars
from tactica.ir.contractions import MOMENT_BLOCK, QUERY_GROUP
from tactica.ir.values import Values

_MOST_DRAWN = 1_000_003
_DISTINCT_ROWS = 61


def patterns(spec: Spec, point: Values) -> dict[int, np.ndarray]:
    """By slot, the elements that it repeats from its start to its end."""
    rng = np.random.default_rng(0)
    found: dict[Slot, Any] = {}
    if isinstance(spec, RecurrenceSpec):
        found = _stable_recurrence(spec, point, rng)
    elif isinstance(spec, PackedGemmSpec):  # Words of 0 and 1 would leave most levels unchecked.
        found = {spec.weights.words: rng.integers(0, 2**32, min(point(spec.weights.words.count), _MOST_DRAWN))}
    elif isinstance(spec, PrimitiveSpec):
        found = dict(zip(spec.inputs, _arguments(spec, point, rng), strict=False))
    elif isinstance(spec, LoopSpec):
        found = _indices(spec, point, rng)
    elif isinstance(spec, AttentionSpec) and spec.is_causal:
        found = _causal_margins(spec, point)
    if isinstance(gemm := spec.gemm if isinstance(spec, PackedGemmSpec) else spec, NormedGemmSpec) and gemm.moments:
        found |= _rows_and_moments(gemm, gemm.moments, point, rng)
    arrays = {slot.index: np.ravel(values).astype(slot.dtype.numpy) for slot, values in found.items()}
    return {index: array for index, array in arrays.items() if array.size}


def _indices(spec: LoopSpec, point: Values, rng: np.random.Generator) -> dict[Slot, np.ndarray]:
    """They range over the whole axis. Only a loop with an order gets repeats, since in another they could race."""
    extents: dict[Slot, int] = {}
    for node in scalars.walk(*spec.roots()):
        if node.op == "checked" and (extent := scalars.as_size(node.args[1])) is not None:
            index = node.args[0].args[0] if node.args[0].op == "cast" else node.args[0]
            if index.op == "load" and (slot := index.detail.source).dtype.is_integer:
                extents[slot] = min(point(extent), extents.get(slot, slot.dtype.highest))
    repeats = bool(spec.serial)
    return {
        slot: rng.choice(extent, min(point(slot.count), _MOST_DRAWN if repeats else min(extent, _MOST_DRAWN)), repeats)
        for slot, extent in extents.items()
        if extent > 0
    }


def _rows_and_moments(spec: GemmSpec, moments: Slot, point: Values, rng: np.random.Generator) -> dict[Slot, np.ndarray]:
    """They must agree, since a kernel may take the statistics from either."""
    rows, width = point.all(spec.a.shape)
    x = (rng.uniform(-1, 1, (_DISTINCT_ROWS, width)) + rng.uniform(-1, 1, (_DISTINCT_ROWS, 1))).astype(
        spec.a.slot.dtype.numpy
    )
    blocks = x.astype(np.float32).reshape(_DISTINCT_ROWS, -1, MOMENT_BLOCK)
    sums = np.stack([blocks.sum(2).T, np.square(blocks).sum(2).T], 2)
    return {spec.a.slot: x, moments: sums[:, np.arange(rows) % _DISTINCT_ROWS]}


def _causal_margins(spec: AttentionSpec, point: Values) -> dict[Slot, np.ndarray]:
    """The key ranges of a causal mask, since the best kernel for a triangle is not the best for a square."""
    first = np.arange(0, rows := point(spec.q.shape[0]), QUERY_GROUP)
    count = np.minimum(rows - first, QUERY_GROUP)
    hidden = np.minimum(rows - first - count, max(point(spec.k.shape[0]) - QUERY_GROUP, 0))
    margins = np.column_stack([0 * first, hidden, 0 * first, count - 1])
    return {load.detail.source: margins for load in scalars.loads(*spec.key_ranges or ())}


def _stable_recurrence(spec: RecurrenceSpec, point: Values, rng: np.random.Generator) -> dict[Slot, np.ndarray]:
    """With larger weights it would be chaotic, and two sound kernels would drift apart. Its integers are lengths."""
    steps, _, _, hidden = point.all(spec.operation.shape)
    lengths = {slot: rng.integers(steps // 2, steps + 1, 13) for slot in spec.inputs if slot.dtype.is_integer}
    return lengths | {spec.weights: rng.uniform(-0.5, 0.5, min(point(spec.weights.count), _MOST_DRAWN)) / hidden**0.5}


def _arguments(spec: PrimitiveSpec, point: Values, rng: np.random.Generator) -> Sequence[Any]:
    """A primitive's first arguments. Noise will do for the others."""
    operation, first = spec.operation, spec.inputs[0]
    drawn = min(point(first.count), _MOST_DRAWN)

    def counts(length: int) -> list[int]:
        return [length, *rng.integers(0, length + 1, 6)]

    match operation:
        case primitives.Scan(combine="mul"):  # Any other factors would soon leave only zeros to compare.
            return [rng.choice([-1, 1], drawn)]
        case primitives.Compact():
            return [rng.random(drawn) < 0.25]
        case primitives.Sort():  # Keys repeat, so that a sort which is not stable is caught.
            length, kinds = point(operation.length), point(operation.length) // 2 + 1 if operation.words == 1 else 3
            keys = rng.integers(0, 2**first.dtype.bits, min(kinds, _MOST_DRAWN), first.dtype.numpy)
            usual = min(length, point(operation.keep))  # Of a compacted row, `keep` is a cap that few runs reach.
            return [rng.choice(keys, drawn), *([np.arange(length), counts(usual)] if spec.inputs[1:] else [])]
        case primitives.Suppress():  # Boxes of 20 to 120 pixels in a picture of 640.
            length, ranked = point(operation.length), point(operation.ranked)
            corners, sides = rng.uniform(0, 520, (length, 2)), rng.uniform(20, 120, (length, 2))
            areas, angles, spare = sides.prod(1), rng.uniform(0, 3, length), np.zeros(length)
            fields = {
                "corners": [corners, corners + sides],
                "grouped": [corners, corners + sides, areas, rng.integers(0, 4, length), spare, spare],
                "rotated": [corners, sides / 2, np.cos(angles), np.sin(angles), areas, spare],
            }
            boxes = np.column_stack(fields[operation.geometry])
            return [boxes, rng.permutation(length)[:ranked], counts(ranked), point(operation.most), 0.5]
    return []
