"""A segment at one shape: its constraints checked, its tactics chosen and its memory laid out."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tactica.errors import DeviceError, log
from tactica.ir.constraints import Constraint
from tactica.ir.sizes import Shape, Size
from tactica.ir.values import Values
from tactica.plan.launches import Launch, evaluated
from tactica.plan.plan import Plan, Segment, Step, Tactic

from . import memory, nvtx, staging
from .device import Array, PreparedLaunch, Program, Queue, Unsupported


class Unmet(Exception):
    """The model needs something of its sizes that this run does not give."""

    def __init__(self, constraint: Constraint, values: Values) -> None:
        self.constraint, self.values = constraint, values


class Refused(DeviceError):
    """A tactic turned out not to hold at this shape."""

    def __init__(self, step: Step, tactic: Tactic, reason: object) -> None:
        super().__init__(f"{tactic.name} cannot run {step.name!r} at this shape: {reason}.")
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
    """The address of each slot. It is stale for the slots in `external`, for which `Binding.address` answers."""
    external: dict[int, int]
    """The slots that hold the segment's reads and results, each with its position in what `Binding.point_at` takes."""


class _Movable(NamedTuple):
    """A launch that uses one of the segment's reads or results, whose addresses may change from run to run."""

    launch: PreparedLaunch
    uses: int
    """A bit for the position of each of those that it uses."""
    addresses: list[int]
    slots: tuple[tuple[int, int], ...]
    """The (slot, position) pairs to patch when those move. Empty if the launch reads the binding's table itself."""


class Layout:
    """What a segment needs at one shape, before any memory is touched."""

    def __init__(
        self,
        plan: Plan,
        segment: Segment,
        values: Values,
        refused: Container[int] = (),
        room: Callable[[Shape, int], int] = lambda _, nbytes: nbytes,
    ) -> None:
        """`room` says what to set aside for a buffer, given the factors of its bytes and their product."""
        for constraint in segment.constraints:
            if not values(constraint.condition):
                raise Unmet(constraint, values)
        self.plan, self.segment, self.values = plan, segment, values
        self.tactics = [choose(step, values, refused) for step in (*segment.shape_steps, *segment.steps)]
        first_step = len(segment.shape_steps)
        buffers = ((plan.buffers[buffer], first, last) for buffer, first, last in segment.lifetimes)
        lives = [((*b.shape, b.dtype.itemsize), first + first_step, last + first_step) for b, first, last in buffers]
        lives += [((size,), at, at) for at, tactic in enumerate(self.tactics) for size in tactic.scratch]
        self.rooms = {factors: room(factors, math.prod(values.all(factors))) for factors in {life[0] for life in lives}}
        self.offsets, self.arena_bytes = memory.place([(self.rooms[factors], a, b) for factors, a, b in lives])


def prepared_copies(launch: Launch[Size], plan: Plan, values: Values, queue: Queue) -> Iterator[PreparedLaunch]:
    """As many as are asked for. Repeated layers share a tactic, and so most of the work of preparing its launches."""
    sized = evaluated(launch, values)
    yield (first := queue.prepare(sized, plan.blobs))
    while True:
        yield first.clone() or queue.prepare(sized, plan.blobs)


class Binding:
    def __init__(self, layout: Layout, constants: Mapping[int, Array], arena: int, queue: Queue) -> None:
        plan, segment, device = layout.plan, layout.segment, queue.device
        self.values = values = layout.values
        self.result_shapes = [values.all(plan.buffers[buffer].shape) for buffer in segment.results]
        offsets = (arena + offset for offset in layout.offsets)
        fixed = {buffer: next(offsets) for buffer, _, _ in segment.lifetimes}
        starts, self.nbytes = memory.packed(plan.buffers[buffer].nbytes(values) for buffer in segment.per_shape)
        if starts:
            self._per_shape = device.allocate(self.nbytes)
            fixed.update((b, self._per_shape.address + at) for b, at in zip(segment.per_shape, starts, strict=True))
        external = {buffer: position for position, buffer in enumerate((*segment.reads, *segment.results))}
        self._plan, self._queue = plan, queue
        self._cells = array("Q", [0] * (len(segment.reads) + len(segment.results)))
        """The present address of each read and result. Most launches take theirs straight from it."""
        self._movable: list[_Movable] = []
        self._addresses: Sequence[int] | None = None
        self._tracker: tuple[staging.AddressTracker, staging.StagingBuffer] | None = None
        self.staging_copy: PreparedLaunch | None = None
        """Copies inputs into the staging buffer. It is the program's first launch, and must precede any step."""
        self._changing: list[PreparedLaunch] = []
        """The launches whose sizes may change later."""
        bound, wave, copies = [], 0, dict[int, Iterator[PreparedLaunch]]()
        for step, tactic in zip((*segment.shape_steps, *segment.steps), layout.tactics, strict=True):
            addresses = [0 if b in external else fixed[b] if b in fixed else constants[b].address for b in step.buffers]
            addresses += [next(offsets) for _ in tactic.scratch]
            try:
                launches = [self._prepare(launch, copies) for launch in tactic.launches]
            except Unsupported as reason:
                raise Refused(step, tactic, reason) from None
            slots = {slot: external[buffer] for slot, buffer in enumerate(step.buffers) if buffer in external}
            bound.append(BoundStep(step, tactic, launches, addresses, slots))
            for at, launch in enumerate(launches):
                launch.wave = wave = wave + (at > 0 or not step.overlaps)
                if slots:
                    self._connect(launch, addresses, slots)
                else:
                    launch.point_at(addresses)
        self._shape_steps, self.steps = bound[: len(segment.shape_steps)], bound[len(segment.shape_steps) :]
        self.run_shape_steps()
        self.program = self._new_program()
        if nvtx.are_wanted() and not device.shares_host_memory:
            self.program = nvtx.RangedProgram([(one.step.name, one.launches) for one in self.steps])

    def _prepare(self, launch: Launch[Size], copies: dict[int, Iterator[PreparedLaunch]]) -> PreparedLaunch:
        if id(launch) not in copies:
            copies[id(launch)] = prepared_copies(launch, self._plan, self.values, self._queue)
        return next(copies[id(launch)])

    def run_shape_steps(self) -> None:
        """Compute the tensors that depend only on the shape and the weights."""
        for step in self._shape_steps:
            for launch in step.launches:
                launch.run()

    def _connect(self, launch: PreparedLaunch, addresses: list[int], slots: Mapping[int, int]) -> None:
        follows = launch.follow(self._cells, slots)
        if follows or not slots:
            launch.point_at(addresses)
        if slots:
            uses = staging.bits(slots.values())
            self._movable.append(_Movable(launch, uses, addresses, () if follows else tuple(slots.items())))

    def _new_program(self) -> Program:
        launches = [launch for step in self.steps for launch in step.launches]
        movable = [*(one.launch for one in self._movable), *self._changing]
        return self._queue.program([self.staging_copy, *launches] if self.staging_copy else launches, movable)

    def allow_staging(self, sizes: Mapping[int, int], buffer: staging.StagingBuffer) -> None:
        """Let it stage those of its reads whose addresses keep changing. `sizes` has their bytes, by position."""
        uses, inputs = [one.uses for one in self._movable], staging.bits(sizes)
        if sum(bool(used & inputs) for used in uses) >= staging.MANY_READERS and not nvtx.are_wanted():
            values, steps = self.values, self.steps
            self._tracker = (
                staging.AddressTracker(sizes, uses, lambda: sum(values(one.step.traffic) for one in steps)),
                buffer,
            )

    def _track(self, addresses: Sequence[int], tracker: staging.AddressTracker, buffer: staging.StagingBuffer) -> None:
        if self._queue.capturing or not (sizes := tracker.to_stage(addresses)):
            return
        self._tracker = None
        starts = dict(zip(sizes, memory.packed(sizes.values())[0], strict=True))
        spans = [(start, start + sizes[position]) for position, start in starts.items()]
        try:
            if (copy := self._queue.batched_copy(spans)) is None:
                return
            place = buffer.address(spans[-1][1])
        except DeviceError as error:
            log.warning("Inputs cannot be copied to a fixed place, so new buffers cost the host more: %s", error)
            return
        self._movable, self._addresses, self.staging_copy = [], None, copy
        self._connect(copy, [0] * len(sizes) + [place], dict(enumerate(sizes)))
        for bound in filter(lambda one: one.external, self.steps):
            for slot, position in list(bound.external.items()):
                if position in starts:
                    bound.addresses[slot] = place + starts[bound.external.pop(slot)]
            for launch in bound.launches:
                self._connect(launch, bound.addresses, bound.external)
        self.program = self._new_program()

    def address(self, bound: BoundStep, slot: int) -> int:
        return self._cells[bound.external[slot]] if slot in bound.external else bound.addresses[slot]

    def point_at(self, addresses: Sequence[int]) -> None:
        """Give it the addresses of the segment's reads, and then of its results, before each run."""
        if addresses == self._addresses:
            return
        if self._tracker:
            self._track(addresses, *self._tracker)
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
