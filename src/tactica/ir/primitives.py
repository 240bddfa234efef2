"""The work that no loop can express. Each is the `operation` of a `graph.Primitive`, over plain arrays.

A *position* is an int32 or an int64, and one operation uses the same type for all its positions and counts.
"""

from __future__ import annotations

from dataclasses import dataclass

from tactica.ir.sizes import Size


@dataclass(frozen=True)
class Operation:
    @property
    def kind(self) -> str:
        """What reports call its step."""
        return type(self).__name__.lower()


@dataclass(frozen=True)
class Scan(Operation):
    """(x) -> (totals): running totals along the middle axis of [outer, length, inner]."""

    outer: Size
    length: Size
    inner: Size
    combine: str
    """One of "add", "mul" and, for unsigned integers, "max"."""
    exclusive: bool = False
    reverse: bool = False


@dataclass(frozen=True)
class Compact(Operation):
    """(flags[rows, length]) -> (positions[rows, length], counts[rows]): where each row's flags are set, in order.

    A row of `positions` is undefined past its count.
    """

    rows: Size
    length: Size


@dataclass(frozen=True)
class Sort(Operation):
    """(keys[rows, length, words]) -> (order[rows, keep]): the positions of the least keys of each row, least first.

    A key is one or more unsigned words, the most significant first. Equal keys keep their order. Given the two results
    of a `Compact` as further arguments, it sorts only those positions, and a row is undefined past its count.
    """

    rows: Size
    length: Size
    keep: Size
    words: Size = 1


@dataclass(frozen=True)
class Suppress(Operation):
    """(boxes[images, length, fields], order[tasks, ranked], counts[tasks], limit, threshold)
    -> (kept[tasks, most], counts)

    Greedy non-maximum suppression. A task is one class of one image, and its candidates are the first `counts` of its
    `order`, or all of that. It keeps up to `limit` of them: those whose IoU with each box kept before is not above
    `threshold`. A row of `kept` is undefined past its count. By `geometry`, a box is:

    corners  its least corner, and then its greatest
    grouped  those, its area, its group and two spare floats. Boxes of different groups do not overlap.
    rotated  its centre, half its width and half its height, its angle's cosine and sine, its area and a spare float
    """

    images: Size
    classes: Size
    length: Size
    ranked: Size
    most: Size
    geometry: str = "corners"

    @property
    def fields(self) -> int:
        return 4 if self.geometry == "corners" else 8

    @property
    def tasks(self) -> Size:
        return self.images * self.classes


@dataclass(frozen=True)
class Determinant(Operation):
    """(matrices[count, side, side]) -> (determinants[count]), in float64."""

    count: Size
    side: Size


@dataclass(frozen=True)
class Inverse(Operation):
    """(matrices[count, side, side]) -> (inverses), in float64. That of a singular matrix is not finite."""

    count: Size
    side: Size


@dataclass(frozen=True)
class Reinterpret(Operation):
    """(x) -> (y): the same bytes as another type."""

    nbytes: Size


@dataclass(frozen=True)
class FaintCheck(Operation):
    """(inputs...) -> (unused): reports an input that is so small throughout that float16 would lose its digits.

    Silence is not faint, and a few numbers are no signal.
    """

    FAINT, LEAST_SIGNAL = 1e-4, 16


@dataclass(frozen=True)
class Entropy(Operation):
    """() -> (key): a uint64 that is new in every run, even one that replays a CUDA graph."""


@dataclass(frozen=True)
class Twister(Operation):
    """(seed) -> (words[STATE + count]): the Mersenne Twister's first state and then its next words, untempered."""

    STATE = 624
    count: Size
