"""Joins the segments around a count, such as NonZero's, so that the host need not wait for it.

The count stays in device memory, and `backends.cuda.size_tables` gives later kernels their sizes from it. A tensor
whose shape depends on it gets memory for its capacity, and lies densely at the start of that. So no kernel sees a stale
row.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tactica.autotune.kernels import Kernels
from tactica.backends.cuda.emitter import PlainSource
from tactica.backends.cuda.size_tables import SizeTable, can_compute
from tactica.backends.tactics import Implementation, PendingLaunch, Source
from tactica.ir import rewrite, sizes
from tactica.ir.constraints import Constraint
from tactica.ir.dtypes import I64
from tactica.ir.sizes import Atom, Size
from tactica.plan.launches import CudaKernel, expressions_in
from tactica.plan.plan import (
    GENERIC,
    MAX_REPORTED_SUBJECTS,
    Block,
    Branch,
    Buffer,
    HostStep,
    Item,
    Plan,
    ReadCounts,
    ReadSizes,
    Repeat,
    Segment,
    Step,
    Tactic,
    nested,
)

from .assembly import segment_of

_MAX_BYTES, _MAX_BLOCKS = 32 << 20, 1 << 16
"""For one tensor and one launch at capacity. Starting more idle blocks takes longer than the wait that it saves."""
_EMPTY = Segment((), (), (), (), (), (), ())


class _Counts:
    """The counts that are on the device at some point, in order."""

    def __init__(self, variables: Mapping[Atom, Size]) -> None:
        self.variables, self.atoms = variables, frozenset(variables)
        """For each, a loop variable over its possible values, which the size algebra can bound."""
        self._rewriter = rewrite.Rewriter(variables)

    def adding(self, symbol: Size, capacity: Size) -> _Counts:
        atom = sizes.atom_of(symbol)
        return _Counts({**self.variables, atom: sizes.index(atom.args[0], self.most(capacity) + 1)})

    def among(self, *roots: Any) -> list[sizes.Expr]:
        """The sizes that depend on them."""
        return [size for size in expressions_in(roots) if size.free & self.atoms]

    def most(self, size: Size) -> Size:
        """An upper bound that the host can compute."""
        if not self.among(size):
            return size
        return sizes.clamp(sizes.extremes(self._rewriter.size(size))[1], 0, max(sizes.hi(size), 0))

    def needs(self, segment: Segment) -> list[Constraint]:
        return [need for need in segment.constraints if self.among(need.condition, need.subjects)]


class _Part(NamedTuple):
    """A count, and the segment after it."""

    source: int
    counts: _Counts
    segment: Segment
    is_checked: bool
    """Whether a constraint on a count precedes its steps, so that none of them may run unless that holds."""

    def uses_table(self, step: Step) -> bool:
        return self.is_checked or bool(self.counts.among([(one.guard, one.launches) for one in _reachable(step)]))


def _reachable(step: Step) -> tuple[Tactic, ...]:
    """Its tactics, up to the first that always holds."""
    last = next((at for at, tactic in enumerate(step.tactics) if not tactic.guard), len(step.tactics))
    return step.tactics[: last + 1]


def _used(items: Sequence[Item]) -> Iterator[int]:
    """The buffers that items take from those before them."""
    for item in nested(items):
        if isinstance(item, Segment):
            yield from item.reads
        elif isinstance(item, Branch):
            yield from (*item.then.outputs, *item.otherwise.outputs)
        elif isinstance(item, Repeat):
            yield from (*item.initial, *item.body.outputs)
        else:
            yield from item.arguments if isinstance(item, HostStep) else (item.source,)


class SegmentJoiner:
    def __init__(
        self,
        plan: Plan,
        capacities: Mapping[Size, Size],
        sources: Iterable[Source],
        kernels: Kernels,
        workspace: int | None,
    ) -> None:
        """`capacities` has the most that each count can be, and `sources` the code of the plan's kernels."""
        self._plan, self._capacities, self._kernels, self._workspace = plan, capacities, kernels, workspace
        self._plain = {source.name: source for source in sources if isinstance(source, PlainSource)}
        self._buffers, self._reported = list(plan.buffers), list[Constraint]()
        self.sources: dict[str, Source] = {}
        """Those of its new kernels, by name."""
        self._overlaps = any(isinstance(one, CudaKernel) and one.dependent_launch for one in plan.launches())

    def plan(self) -> Plan:
        """Its new kernels are in the `blobs` of `kernels`."""
        body = self._block(self._plan.body)
        return replace(self._plan, body=body, buffers=tuple(self._buffers), reported=tuple(self._reported))

    def _block(self, block: Block) -> Block:
        done: list[Item] = []
        rest = list(block.items)
        while rest:
            if parts := self._take_parts(rest):
                first = done.pop() if done and isinstance(done[-1], Segment) else _EMPTY
                assert isinstance(first, Segment)
                is_end = block is self._plan.body and not rest
                done += self._joined(first, parts, {*_used(rest), *block.outputs}, is_end)
            elif isinstance(item := rest.pop(0), Branch):
                done.append(replace(item, then=self._block(item.then), otherwise=self._block(item.otherwise)))
            else:
                done.append(replace(item, body=self._block(item.body)) if isinstance(item, Repeat) else item)
        return replace(block, items=tuple(done))

    # Which counts stay on the device

    def _take_parts(self, items: list[Item]) -> list[_Part]:
        """Take from the front the counts that need no wait, each with its segment."""
        parts: list[_Part] = []
        counts, is_checked, taken = _Counts({}), False, 0
        while taken < len(items) and isinstance(read := items[taken], ReadSizes) and self._is_count(read):
            following = items[taken + 1] if items[taken + 1 :] else None
            segment = following if isinstance(following, Segment) else _EMPTY
            counts = counts.adding(read.symbols[0], self._capacities[read.symbols[0]])
            is_checked |= bool(counts.needs(segment))
            if not self._can_join(part := _Part(read.source, counts, segment, is_checked)):
                parts.append(part._replace(segment=_EMPTY))  # The host reads this count along with the others.
                taken += 1
                break
            parts.append(part)
            taken += 1 + (segment is following)
        if all(part.segment is _EMPTY for part in parts):
            return []
        del items[:taken]
        return parts

    def _is_count(self, read: ReadSizes) -> bool:
        return len(read.symbols) == 1 and read.symbols[0] in self._capacities

    def _can_join(self, part: _Part) -> bool:
        counts, segment = part.counts, part.segment
        touched = {*segment.results, *(number for step in segment.steps for number in step.buffers)}
        for buffer in (self._buffers[number] for number in touched if counts.among(self._buffers[number].shape)):
            if math.prod(map(sizes.hi, buffer.shape)) * buffer.dtype.itemsize > _MAX_BYTES:
                return False
        needed = counts.among([(need.condition, need.subjects) for need in segment.constraints])
        return all(can_compute(size, counts.atoms) for size in needed) and all(
            self._can_read_table(step, counts) for step in segment.steps if part.uses_table(step)
        )

    def _can_read_table(self, step: Step, counts: _Counts) -> bool:
        tactics = _reachable(step)
        launches = [launch for tactic in tactics for launch in tactic.launches]
        kernels = [launch for launch in launches if isinstance(launch, CudaKernel) and launch.name in self._plain]
        if len(kernels) < len(launches) or counts.among(tactics[-1].guard):
            return False
        for tactic in (tactic for tactic in tactics if counts.among(tactic.guard, tactic.scratch)):
            is_limited = self._workspace is not None and tactic.family != GENERIC
            if is_limited and sum(map(sizes.hi, tactic.scratch)) > (self._workspace or 0):
                return False
        return (
            all(sizes.hi(size) <= _MAX_BYTES for size in counts.among([tactic.scratch for tactic in tactics]))
            and all(sizes.hi(size) <= _MAX_BLOCKS for size in counts.among([kernel.grid for kernel in kernels]))
            and all(can_compute(size, counts.atoms) for size in counts.among(kernels, [one.guard for one in tactics]))
        )

    # The joined segment

    def _new_buffer(self, buffer: Buffer) -> int:
        self._buffers.append(buffer)
        return len(self._buffers) - 1

    def _joined(self, first: Segment, parts: Sequence[_Part], used: set[int], is_end: bool) -> list[Item]:
        """One segment, and the read of its counts unless nothing on the host depends on them."""
        counts, segments = parts[-1].counts, [first, *(part.segment for part in parts)]
        written = [n for one in segments for n in (*one.results, *(life[0] for life in one.lifetimes))]
        padded = {
            number: self._new_buffer(replace(buffer, shape=tuple(map(counts.most, buffer.shape))))
            for number in written
            if counts.among((buffer := self._buffers[number]).shape)
        }
        leaving = [number for one in segments for number in one.results if number in used]
        trimmed = tuple(number for number in leaving if number in padded)
        needs = tuple(need for one in segments for need in counts.needs(one))
        # A broken assumption means that another plan must run, which the host has to see in the same call.
        is_read = bool(not is_end or trimmed or counts.among([one.length for one in self._plan.state])) or any(
            need.assumed or len(need.subjects) > MAX_REPORTED_SUBJECTS for need in needs
        )
        found = self._new_buffer(Buffer(I64, (1 + len(parts),)))
        steps, written = list(first.steps), [*(padded.get(number, number) for number in written), found]
        for part in parts:
            written.append(table := self._new_buffer(Buffer(I64, ())))
            steps += self._steps(part, table, found, reports=not is_read)
        steps = [replace(step, buffers=tuple(padded.get(number, number) for number in step.buffers)) for step in steps]
        segment = segment_of(
            self._buffers,
            tuple(need for one in segments for need in one.constraints if need not in needs),
            (),
            self._compiled(steps),
            set(written),
            set(self._plan.setup.results),
            (*(padded.get(number, number) for number in leaving), *[found] * is_read),
        )
        symbols = tuple(map(sizes.of_atom, counts.variables))
        return [segment, *[ReadCounts(found, symbols, needs, tuple(padded[n] for n in trimmed), trimmed)] * is_read]

    def _steps(self, part: _Part, slot: int, found: int, reports: bool) -> list[Step]:
        """The step that fills a table, and those of the part."""
        counts, table, steps = part.counts, SizeTable(list(part.counts.variables)), []
        for need in counts.needs(part.segment):
            table.require(need, len(self._reported) if reports else None)
            self._reported += [need] * reports
        for step in part.segment.steps:
            step = replace(step, flops=counts.most(step.flops), traffic=counts.most(step.traffic))
            if part.uses_table(step):
                step = replace(step, buffers=(*step.buffers, slot), tactics=tuple(self._tactics(step, counts, table)))
            steps.append(step)
        self._buffers[slot] = Buffer(I64, (table.length,))
        kernel = self._pending(table.kernel(self._buffers[part.source].dtype, self._overlaps))
        return [Step("sizes", (), (slot, found, part.source), (Tactic(GENERIC, "", (kernel,)),), written=2), *steps]

    def _tactics(self, step: Step, counts: _Counts, table: SizeTable) -> Iterator[Tactic]:
        """From the first guard that depends on a count, all tactics are launched, and the table gives one a grid."""
        tactics = _reachable(step)
        split = next((at for at, one in enumerate(tactics) if counts.among(one.guard)), len(tactics) - 1)
        for group in (*([one] for one in tactics[:split]), tactics[split:]):
            launches, is_open = [], sizes.product(())
            for tactic in group:
                holds = 1 if tactic is group[-1] else sizes.product(tactic.guard)
                for launch in tactic.launches:
                    assert isinstance(launch, CudaKernel)
                    made = table.redirected(launch, self._plain[launch.name], len(step.buffers), is_open * holds)
                    launches.append(replace(self._pending(made), grid=tuple(map(counts.most, launch.grid))))
                is_open *= 1 - holds
            shared = itertools.zip_longest(*(map(counts.most, one.scratch) for one in group), fillvalue=0)
            scratch = tuple(functools.reduce(sizes.maximum, alike) for alike in shared)
            yield replace(group[0], launches=tuple(launches), guard=group[-1].guard, scratch=scratch)

    def _pending(self, made: PendingLaunch) -> CudaKernel[Size]:
        """A launch that has its new name, and no code yet."""
        assert isinstance(made.launch, CudaKernel) and made.source
        self.sources[made.source.name] = made.source
        return replace(made.launch, name=made.source.name, code="")

    def _compiled(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        """All new kernels are compiled at once, so that they share the cores."""
        waiting = {
            id(tactic): Implementation(tuple(PendingLaunch(one, self.sources[one.name]) for one in kernels))
            for step in steps
            for tactic in step.tactics
            if (kernels := [one for one in tactic.launches if isinstance(one, CudaKernel) and not one.code])
        }
        self._kernels.require(waiting.values())

        def completed(tactic: Tactic) -> Tactic:
            made = waiting.get(id(tactic))
            return replace(tactic, launches=self._kernels.launches(made)) if made else tactic

        return tuple(
            replace(step, tactics=tuple(map(completed, step.tactics))) if id(step.tactics[0]) in waiting else step
            for step in steps
        )
