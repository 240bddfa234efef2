"""A segment at one shape: its constraints checked, its tactics chosen and its memory laid out."""

from __future__ import annotations

import itertools
import logging
import math
from array import array
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tactica.errors import DeviceError
from tactica.ir.constraints import Constraint
from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.launches import Launch, evaluated
from tactica.plan.plan import Plan, Segment, Step, Tactic

from . import memory, nvtx, staging
from .device import Array, Device, PreparedLaunch, Program, Queue, Unsupported

_log = logging.getLogger("tactica")


class Unmet(Exception):
    """The model needs something of its sizes that this run does not give."""

    def __init__(self, constraint: Constraint, values: Values) -> None:
        self.constraint, self.values = constraint, values


class Refused(DeviceError):
    """A tactic turned out not to hold at this shape."""

    def __init__(self, step: Step, tactic: Tactic, reason: object) -> None:
        super().__init__(f"{tactic.name} cannot run {next(iter(step.nodes), step.kind)!r} at this shape: {reason}.")
        self.step, self.tactic = step, tactic


def choose(step: Step, values: Values, refused: Container[int] = ()) -> Tactic:
    for tactic in step.tactics:
        if all(map(values, tactic.guard)) and id(tactic) not in refused:
            return tactic
    node = f"node {step.nodes[-1]!r}" if step.nodes else "a step"
    raise Unmet(Constraint(0, node, "its indices to fit in 32 bits", assumed=True), values)


@dataclass
class BoundStep:
    step: Step
    tactic: Tactic
    launches: list[PreparedLaunch]
    addresses: list[int]
    """Of its buffers and scratch. For those in `outside`, ask the binding."""
    outside: dict[int, int]
    """By slot, the position of each address that may differ from run to run."""


class _Movable(NamedTuple):
    """A launch that uses memory whose address may differ from run to run."""

    launch: PreparedLaunch
    uses: int
    """A bit for the position of each such address."""
    addresses: list[int]
    slots: tuple[tuple[int, int], ...]
    """Each slot that it must be pointed at anew, with its position. Empty if it follows the binding's cells."""


class Layout:
    """What a segment needs at one shape, before any memory is touched."""

    def __init__(self, plan: Plan, segment: Segment, values: Values, refused: Container[int] = ()) -> None:
        for constraint in segment.constraints:
            if not values(constraint.condition):
                raise Unmet(constraint, values)
        self._plan, self.values = plan, values
        self.tactics = [choose(step, values, refused) for step in (*segment.shape_steps, *segment.steps)]
        first_step = len(segment.shape_steps)
        lives = [(self.nbytes(b), first + first_step, last + first_step) for b, first, last in segment.lifetimes]
        lives += [(values(size), at, at) for at, tactic in enumerate(self.tactics) for size in tactic.scratch]
        self.offsets, self.arena_bytes = memory.place(lives)

    def nbytes(self, buffer: int) -> int:
        described = self._plan.buffers[buffer]
        return math.prod(self.values.all(described.shape)) * described.dtype.itemsize


class _Preparer:
    """Repeated layers share a tactic, and so most of the work of preparing its launches."""

    def __init__(self, plan: Plan, values: Values, queue: Queue) -> None:
        self._blobs, self._values, self._queue = plan.blobs, values, queue
        self._first: dict[int, tuple[Launch[int], PreparedLaunch]] = {}

    def launches(self, tactic: Tactic) -> list[PreparedLaunch]:
        return list(map(self._launch, tactic.launches))

    def _launch(self, launch: Launch[Size]) -> PreparedLaunch:
        if id(launch) in self._first:
            sized, first = self._first[id(launch)]
            return first.twin() or self._queue.prepare(sized, self._blobs)
        sized = evaluated(launch, self._values)
        self._first[id(launch)] = _, first = sized, self._queue.prepare(sized, self._blobs)
        return first


class Binding:
    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        layout: Layout,
        constants: Mapping[int, Array],
        arena: int,
        device: Device,
        queue: Queue,
    ) -> None:
        self.values = values = layout.values
        self.result_shapes = [values.all(plan.buffers[buffer].shape) for buffer in segment.results]
        offsets = (arena + offset for offset in layout.offsets)
        fixed = {buffer: next(offsets) for buffer, _, _ in segment.lifetimes}
        starts, self.nbytes = memory.place([(layout.nbytes(buffer), 0, 0) for buffer in segment.per_shape])
        if starts:
            self._per_shape = device.allocate(self.nbytes)
            fixed.update((b, self._per_shape.address + at) for b, at in zip(segment.per_shape, starts, strict=True))
        outside = {buffer: position for position, buffer in enumerate((*segment.reads, *segment.results))}
        self._queue, self._cells = queue, array("Q", [0] * (len(segment.reads) + len(segment.results)))
        self._movable: list[_Movable] = []
        self._addresses: Sequence[int] | None = None
        self._watcher: tuple[staging.Watcher, staging.Room] | None = None
        self.gatherer: PreparedLaunch | None = None
        """It copies inputs to where the steps read them, so it must run before them. The program has it."""
        bound = []
        preparer = _Preparer(plan, values, queue)
        for step, tactic in zip((*segment.shape_steps, *segment.steps), layout.tactics, strict=True):
            addresses = [0 if b in outside else fixed[b] if b in fixed else constants[b].address for b in step.buffers]
            addresses += [next(offsets) for _ in tactic.scratch]
            try:
                launches = preparer.launches(tactic)
            except Unsupported as reason:
                raise Refused(step, tactic, reason) from None
            slots = {slot: outside[buffer] for slot, buffer in enumerate(step.buffers) if buffer in outside}
            bound.append(BoundStep(step, tactic, launches, addresses, slots))
            for launch in launches:
                if slots:
                    self._connect(launch, addresses, slots)
                else:
                    launch.point_at(addresses)
        for once in bound[: len(segment.shape_steps)]:
            for launch in once.launches:
                launch.run()
        self.steps = bound[len(segment.shape_steps) :]
        self.program = self._new_program()
        if nvtx.are_wanted() and not device.shares_host_memory:
            named = [(next(iter(one.step.nodes), one.step.kind), one.launches) for one in self.steps]
            self.program = nvtx.RangedProgram(named)

    def _connect(self, launch: PreparedLaunch, addresses: list[int], slots: Mapping[int, int]) -> None:
        follows = launch.follow(self._cells, slots)
        if follows or not slots:
            launch.point_at(addresses)
        if slots:
            uses = staging.bits(slots.values())
            self._movable.append(_Movable(launch, uses, addresses, () if follows else tuple(slots.items())))

    def _new_program(self) -> Program:
        launches = [launch for step in self.steps for launch in step.launches]
        movable = [one.launch for one in self._movable]
        return self._queue.program([self.gatherer, *launches] if self.gatherer else launches, movable)

    def allow_staging(self, sizes: Mapping[int, int], room: staging.Room) -> None:
        """Let it copy those of its reads that keep moving into the room. `sizes` has their bytes, by position."""
        uses, inputs = [one.uses for one in self._movable], staging.bits(sizes)
        if sum(bool(used & inputs) for used in uses) >= staging.MANY_READERS and not nvtx.are_wanted():
            values, steps = self.values, self.steps
            self._watcher = staging.Watcher(sizes, uses, lambda: sum(values(one.step.traffic) for one in steps)), room

    def _watch(self, addresses: Sequence[int], watcher: staging.Watcher, room: staging.Room) -> None:
        if self._queue.capturing or not (sizes := watcher.to_stage(addresses)):
            return
        self._watcher = None
        starts = dict(zip(sizes, itertools.accumulate(map(memory.aligned, sizes.values()), initial=0), strict=False))
        spans = [(start, start + sizes[position]) for position, start in starts.items()]
        try:
            if (gatherer := self._queue.gatherer(spans)) is None:
                return
            place = room.address(spans[-1][1])
        except DeviceError as error:
            _log.warning("Inputs cannot be copied to a fixed place, so new buffers cost the host more: %s", error)
            return
        self._movable, self._addresses, self.gatherer = [], None, gatherer
        self._connect(gatherer, [0] * len(sizes) + [place], dict(enumerate(sizes)))
        for bound in filter(lambda one: one.outside, self.steps):
            for slot, position in list(bound.outside.items()):
                if position in starts:
                    bound.addresses[slot] = place + starts[bound.outside.pop(slot)]
            for launch in bound.launches:
                self._connect(launch, bound.addresses, bound.outside)
        self.program = self._new_program()

    def address(self, bound: BoundStep, slot: int) -> int:
        return self._cells[bound.outside[slot]] if slot in bound.outside else bound.addresses[slot]

    def point_at(self, addresses: Sequence[int]) -> None:
        """Give it the addresses of the segment's reads, and then of its results, before each run."""
        if addresses == self._addresses:
            return
        if self._watcher:
            self._watch(addresses, *self._watcher)
        cells, changed = self._cells, 0 if self._addresses is not None else -1  # With none known, all have changed.
        self._addresses = None
        for position, address in enumerate(addresses):
            if cells[position] != address:
                cells[position] = address
                changed |= 1 << position
        moved = []
        for launch, uses, own, slots in self._movable:
            if uses & changed:
                if slots:
                    for slot, position in slots:
                        own[slot] = addresses[position]
                    launch.point_at(own)
                moved.append(launch)
        self.program.moved(moved, addresses)
        self._addresses = addresses
