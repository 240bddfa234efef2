"""A compiled model: buffers, and a tree of segments that hold steps. Sizes in it are symbolic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tactica.ir.constraints import Constraint, Origin
from tactica.ir.dtypes import DType
from tactica.ir.interface import TensorSpec
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Values

from .launches import Launch

GENERIC = "generic"
"""The family of the kernel that holds for every shape, and is each step's last tactic."""
PLAN_FORMAT = 4
"""Raise it whenever the meaning of a plan changes. Plans of another format are built again from their recipe."""
MAX_REPORTED_SUBJECTS = 7
"""The fault flag has 64 bytes: two int32, and then the subjects of a broken constraint as int64."""


@dataclass(frozen=True)
class Buffer:
    dtype: DType
    shape: Shape
    name: str = ""
    weight: str | None = None
    """The recipe's weight that it holds."""
    literal: str | None = None
    """The blob that it holds."""

    def nbytes(self, values: Values) -> int:
        return math.prod(values.all(self.shape)) * self.dtype.itemsize


@dataclass(frozen=True)
class Tactic:
    """One way to run a step."""

    family: str
    """Such as "hopper", "cublaslt" or GENERIC."""
    settings: str
    """What tells it from the others of its family, such as its tile."""
    launches: tuple[Launch[Size], ...]
    guard: Shape = ()
    """Conditions that must all hold."""
    scratch: Shape = ()
    """The bytes of each temporary. Launches number these after the step's own buffers."""
    timings: tuple[tuple[str, float], ...] = ()
    """The candidates that were timed where it won, itself included, with their seconds."""

    @property
    def name(self) -> str:
        return f"{self.family} {self.settings}".rstrip()


@dataclass(frozen=True)
class Step:
    kind: str
    nodes: tuple[str, ...]
    buffers: tuple[int, ...]
    tactics: tuple[Tactic, ...]
    """The first whose guard holds is taken."""
    flops: Size = 0
    traffic: Size = 0
    """The bytes that it must move at the least."""
    written: int = 1
    """How many of its buffers, from the first, are its outputs."""
    overlaps: bool = False
    """Whether it may run beside the step before it."""

    @property
    def name(self) -> str:
        """That of its main node, if it has one."""
        return next(iter(self.nodes), self.kind)

    def tactic_at(self, point: Values) -> Tactic:
        return next((tactic for tactic in self.tactics if all(point.all(tactic.guard))), self.tactics[-1])


@dataclass(frozen=True, eq=False)
class Segment:
    """Steps that run without the host looking at data."""

    constraints: tuple[Constraint, ...]
    shape_steps: tuple[Step, ...]
    """Run once for each shape, into the buffers of `per_shape`."""
    steps: tuple[Step, ...]
    per_shape: tuple[int, ...]
    lifetimes: tuple[tuple[int, int, int], ...]
    """Each buffer in the arena, with the first and last step that touch it."""
    reads: tuple[int, ...]
    results: tuple[int, ...]
    """With `reads`, the buffers whose addresses may differ from run to run."""
    symbols: tuple[str, ...] = ()


@dataclass(frozen=True)
class Block:
    inputs: tuple[int, ...]
    items: tuple[Item, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class ReadSizes:
    source: int
    symbols: Shape


@dataclass(frozen=True)
class ReadCounts:
    """Follows a segment that kept counts on the device, if the host needs them after all."""

    source: int
    """As int64: whether all the constraints held, and then each count."""
    symbols: Shape
    constraints: tuple[Constraint, ...]
    padded: tuple[int, ...]
    """The segment's results that were allocated at capacity."""
    trimmed: tuple[int, ...]
    """For each of those, the buffer of its true shape, which lies at its start."""


@dataclass(frozen=True)
class Branch:
    condition: Size
    then: Block
    otherwise: Block
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Repeat:
    """See `ir.ops.While`."""

    initial: tuple[int, ...]
    body: Block
    counter: Size
    limit: Size
    going_first: Size
    going_next: Size
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class HostStep:
    function: str
    payload: Any
    nodes: tuple[str, ...]
    arguments: tuple[int, ...]
    outputs: tuple[int, ...]


Item: TypeAlias = Segment | ReadSizes | ReadCounts | Branch | Repeat | HostStep


@dataclass(frozen=True)
class StateBuffer:
    """Memory that a context keeps between runs. Segments list it among their reads, even where they write it."""

    buffer: int
    length: Size
    """What it has after a run, if it grows."""
    is_overwritten: bool
    """Whether a run destroys what it held before, and so cannot be repeated."""


@dataclass(frozen=True, eq=False)
class Plan:
    buffers: tuple[Buffer, ...]
    setup: Segment
    """Packs the weights, at load."""
    body: Block
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    origins: dict[str, Origin]
    blamed: tuple[str, ...]
    """The nodes that a kernel can report an index out of range for, by number."""
    blobs: dict[str, bytes] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    """The weights whose values went into it."""
    tuned_on: str = ""
    """The device on which its tactics were timed, if they were."""
    tuned_for: tuple[dict[str, int], ...] = ()
    """The symbols' values at each shape for which tactics were picked."""
    state: tuple[StateBuffer, ...] = ()
    """In the order of the engine's `State.tensors`. They are not among the inputs and outputs."""
    assumes_finite: bool = False
    """Whether it has a fast path that is wrong for an infinity or NaN, which a run then reports."""
    reported: tuple[Constraint, ...] = ()
    """The constraints on counts that the host never reads. A kernel reports the first as -1, the next as -2."""
    narrowed: tuple[int, ...] = ()
    """The positions of the float32 inputs that it takes to be large enough for float16."""

    def steps(self) -> list[Step]:
        """The steps of every run, those of both branches included."""
        return [step for item in nested(self.body.items) if isinstance(item, Segment) for step in item.steps]

    def launches(self) -> Iterator[Launch[Size]]:
        """The launches of every tactic, whether or not any shape takes it."""
        for segment in self.segments():
            for step in (*segment.shape_steps, *segment.steps):
                for tactic in step.tactics:
                    yield from tactic.launches

    def segments(self) -> list[Segment]:
        return [self.setup, *(item for item in nested(self.body.items) if isinstance(item, Segment))]


def lifetimes_in(steps: Sequence[Step]) -> list[tuple[int, int, int]]:
    """Each buffer, with the first and last step that touch it."""
    lives: dict[int, tuple[int, int]] = {}
    starts = [at for at, step in enumerate(steps) if not step.overlaps]
    for first, end in itertools.pairwise((*starts, len(steps))):  # Steps that run together cannot share memory.
        touched = (buffer for step in steps[first:end] for buffer in step.buffers)
        lives.update((buffer, (lives.get(buffer, (first,))[0], end - 1)) for buffer in touched)
    return [(buffer, *life) for buffer, life in lives.items()]


def nested(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        yield item
        if isinstance(item, Branch):
            yield from nested((*item.then.items, *item.otherwise.items))
        elif isinstance(item, Repeat):
            yield from nested(item.body.items)
