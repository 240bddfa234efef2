"""Chooses each step's tactics: by timing where it can, and by the back end's own order where it cannot."""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tactica import backends
from tactica.backends import specs
from tactica.backends.specs import LoopSpec, PrimitiveSpec, Spec
from tactica.backends.tactics import Backend, Candidate, Implementation, KernelOptions, joined
from tactica.backends.worker import WorkerLost
from tactica.ir import scalars, sizes
from tactica.ir.dtypes import DType
from tactica.ir.sizes import Size
from tactica.ir.values import Values
from tactica.plan.launches import CudaKernel, LibraryCall, evaluated, symbols_in
from tactica.plan.plan import GENERIC, Tactic
from tactica.report import BuildReport, Cause, Progress, counter
from tactica.runtime.device import Device

from . import last_round, seeded_inputs, tuner
from .kernels import Kernels, NotCompiled
from .points import Points
from .timing_cache import Times, TimingCache
from .trials import Problem, SizedTactic

_FEW_JOBS = 20
"""With no more jobs than this, as in a transformer, there is time to tune at more shapes."""
_LIBRARY_HANDICAP = 1.03
"""A library must be loaded, and plans each new shape anew, so it has to win clearly."""
_LIBRARY_FLOOR_MILLISECONDS = 0.008
"""A library is slow to try, and with its separate epilogue seldom beats a kernel that takes less than this."""


@dataclass(eq=False)
class Job:
    """A spec, however many steps share it."""

    spec: Spec
    node: str
    work: Size
    """An estimate of the job's work, which grows with the time that it takes."""
    each_run: bool
    implementations: dict[str, Implementation | None] = field(default_factory=dict)
    """Each tactic's implementation, by name. None for one that has failed."""
    generic: Implementation = field(init=False)
    tunings: list[_Tuning] = field(default_factory=list)


@dataclass(eq=False)
class _Tuning:
    """The tactics for a job at one point."""

    point: Values
    candidates: dict[str, Candidate]
    key: str | None = None
    """Its entry in the timing cache. None if it is not timed."""
    times: dict[str, float | None] = field(default_factory=dict)
    winner: str | None = None
    """The pick that the last round has left."""


@functools.cache
def _templates_hash() -> str:
    files = sorted(path for path in Path(backends.__file__).parent.rglob("*") if path.suffix in (".py", ".h", ".cuh"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _hash(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _output_kinds(spec: Spec) -> list[tuple[DType, bool]]:
    if isinstance(spec, PrimitiveSpec):
        return [(slot.dtype, False) for slot in spec.outputs]
    return [(store.slot.dtype, tuner.is_quantized(store)) for store in specs.stores_of(spec)]


def _generic_competes(spec: Spec) -> bool:
    """A generic loop is a fair candidate. Any other generic kernel is only the reference and the last resort.

    So is a serial loop, which could win at a small shape and then be taken at all the larger ones.
    """
    return isinstance(spec, LoopSpec) and not spec.serial


def _calls_library(made: Implementation) -> bool:
    return any(isinstance(one.launch, LibraryCall) for one in made.launches)


def _overlaps(made: Implementation | None) -> bool:
    return made is not None and all(
        isinstance(one.launch, CudaKernel) and one.launch.dependent_launch for one in made.launches
    )


@dataclass
class Selector:
    backend: Backend
    device: Device
    options: KernelOptions
    points: Points
    known_symbols: set[str]
    """The symbols whose values at the points are valid ones."""
    workspace: int | None
    cache: TimingCache | None
    report: BuildReport
    progress: Progress | None

    def __post_init__(self) -> None:
        self.kernels = Kernels(self.backend, self.progress)
        self._tuner = tuner.Tuner(self.device, self.kernels.blobs)
        self._comparisons: dict[tuple[DType, bool], Implementation] = {}

    def select(self, steps: Sequence[Job]) -> dict[Spec, tuple[Tactic, ...]]:
        """`steps` has the job of each step, in the order of a run."""
        jobs = list(dict.fromkeys(steps))
        try:
            thorough = sum(job.each_run for job in jobs) <= _FEW_JOBS
            for job in jobs:
                job.generic = job.implementations[GENERIC] = self._whole(
                    job, self.backend.generic(job.spec, self.options)
                )
                job.tunings = list(self._tunings(job, thorough))
            self._time([(job, tuning) for job in jobs for tuning in job.tunings if tuning.key])
            self._run_last_round(steps)
        finally:
            self._tuner.close()
            if self.cache:
                self.cache.save()
        while True:  # A pick that fails to compile gives way to the next.
            picks = {job: [self._picks(job, tuning) for tuning in job.tunings] for job in jobs}
            wanted = [(job, name) for job in jobs for names in ([GENERIC], *picks[job]) for name in names]
            if self._compile(wanted):
                return {job.spec: self._tactics(job, picks[job]) for job in jobs}

    def _whole(self, job: Job, made: Implementation) -> Implementation:
        """With a loop for the second output, if it has left that out."""
        if (second := specs.second_output(job.spec)) is None or made.has_second_output:
            return made
        return joined([made, self.backend.generic(second.loop, self.options)], made.scratch)

    def _tunings(self, job: Job, thorough: bool) -> Iterator[_Tuning]:
        generic = job.generic
        symbols = sorted(symbols_in([generic.guard, [one.launch for one in generic.launches], job.work]))
        timed = bool(self.cache and self.points.timed and job.each_run and self.known_symbols.issuperset(symbols))
        seen: set[int] = set()
        points = self.points.finely_timed if thorough else self.points.timed
        for point in points if timed else [self.points.opt]:
            if point(job.work) in seen or (seen and not all(point.all(generic.guard))):
                continue
            seen.add(point(job.work))
            effort = self.options.effort if point is self.points.opt else max(self.options.effort - 2 + thorough, 1)
            options = replace(self.options, point=point, effort=effort * timed)
            tuning = _Tuning(point, self._candidates(job, options))
            if self.cache and timed and tuning.candidates and point(job.work):
                calls = [(one.source and one.source.name, evaluated(one.launch, point)) for one in generic.launches]
                facts = (self.device.description, self.backend.toolchain, _templates_hash(), options.tf32, calls)
                tuning.key = _hash(facts)
                tuning.times = self.cache.times(tuning.key)
            yield tuning

    def _candidates(self, job: Job, options: KernelOptions) -> dict[str, Candidate]:
        try:
            return {candidate.name: candidate for candidate in self.backend.candidates(job.spec, options)}
        except Exception as error:  # The generic kernel needs none of that code.
            self.report.pass_over("every tactic", job.node, f"they cannot be listed: {type(error).__name__}: {error}")
            self._report_generic_steps("works")
            return {}

    def _report_generic_steps(self, why: str) -> None:
        self.report.fall_back(
            f"No fast tactic {why} for some steps, which run on slower generic kernels.", Cause.GENERIC_KERNEL
        )

    def _fail(self, job: Job, name: str, reason: str) -> None:
        self.report.pass_over(name, job.node, reason)
        job.implementations[name] = None

    def _usable(self, job: Job, tuning: _Tuning, name: str) -> Implementation | None:
        if name not in job.implementations:
            try:
                made = self._whole(job, tuning.candidates[name].render())
            except Exception as error:  # A fault in a fast tactic must not end the build.
                self._fail(job, name, f"it could not be generated: {type(error).__name__}: {error}")
                return None
            if self.workspace is not None:
                made = made.guarded(sizes.le(sizes.total(made.scratch), self.workspace))
            job.implementations[name] = made
        found = job.implementations[name]
        return found if found and all(tuning.point.all(found.guard)) else None

    def _compile(self, wanted: Sequence[tuple[Job, str]], more: Sequence[Implementation] = ()) -> bool:
        self.kernels.compile([*(made for job, name in wanted if (made := job.implementations[name])), *more])
        failures = [
            (job, name, e) for job, name in wanted if (r := job.implementations[name]) and (e := self.kernels.error(r))
        ]
        for job, name, error in failures:
            if name == GENERIC:
                raise NotCompiled(f"the kernel for {job.node!r} does not compile: {error}")
            self._fail(job, name, f"it does not compile: {error}")
        return not failures

    # Timing

    def _names(self, job: Job, tuning: _Tuning) -> list[str]:
        timed = (name for name, candidate in tuning.candidates.items() if not candidate.is_untimed)
        return [*timed, *([GENERIC] if _generic_competes(job.spec) else [])]

    def _time(self, tunings: list[tuple[Job, _Tuning]]) -> None:
        missing = [(job, c, [name for name in self._names(job, c) if name not in c.times]) for job, c in tunings]
        self.report.from_cache += sum(len(self._names(job, c)) - len(names) for job, c, names in missing)
        if not any(names for _, _, names in missing):
            return
        try:
            self._tuner.start()
            self.backend.expect(sum(len(names) for _, _, names in missing))
            missing = [(job, c, [name for name in names if self._usable(job, c, name)]) for job, c, names in missing]
            self._prepare([(job, name) for job, _, names in missing for name in (GENERIC, *names)])
        except WorkerLost as lost:
            self.report.fall_back(f"The tuner cannot run ({lost}), so tactics were picked untimed.", Cause.UNTUNED)
            return
        advance = counter(self.progress, "Timing tactics", sum(len(names) for _, _, names in missing))
        for job, tuning, names in (entry for entry in missing if entry[2]):
            try:
                with tuner.turn_on(self.device):
                    self._time_candidates(job, tuning, names, advance)
            except WorkerLost as lost:
                self.report.fall_back(
                    f"{job.node!r} could not be timed ({lost}), so its tactic was picked untimed.",
                    Cause.UNTUNED,
                    job.node,
                )

    def _prepare(self, wanted: Sequence[tuple[Job, str]]) -> bool:
        """Readies the tuner for these tactics, and tells whether all compile."""
        length = replace(self.options, point=Values({tuner.LENGTH: 1}), wide=True)
        for kind in {kind for job, _ in wanted for kind in _output_kinds(job.spec)} - self._comparisons.keys():
            self._comparisons[kind] = self.backend.generic(tuner.comparison(*kind), length)
        compiles = self._compile(wanted, list(self._comparisons.values()))
        self._tuner.open()
        return compiles

    def _sized(self, made: Implementation, point: Values) -> SizedTactic:
        launches = tuple(evaluated(launch, point) for launch in self.kernels.launches(made))
        return SizedTactic(launches, point.all(made.scratch))

    def _problem(self, job: Job, point: Values) -> Problem:
        spec = job.spec
        found = {slot.index: (slot.dtype, point(slot.count), slot.fixed) for slot in specs.slots_of(spec)}
        if isinstance(spec, PrimitiveSpec):
            outputs, reads_output = spec.outputs, False
        else:
            loop = specs.as_loop(spec)
            outputs = tuple(store.slot for store in specs.stores_of(spec))
            reads_output = bool(loop.combine) or any(x.detail.source.index == 0 for x in scalars.loads(*loop.roots()))
        lengths = (Values({tuner.LENGTH: point(slot.count)}) for slot in outputs)
        return Problem(
            tuple(found.get(index, (found[0][0], 0, False)) for index in range(max(found) + 1)),
            reads_output,
            self._sized(job.generic, point),
            tuple(map(self._sized, map(self._comparisons.__getitem__, _output_kinds(spec)), lengths)),
            tuner.tolerance(spec, self.options.tf32),
            seeded_inputs.patterns(spec, point),
        )

    def _time_candidates(self, job: Job, tuning: _Tuning, names: list[str], advance: Callable[[], None]) -> None:
        assert self.cache and tuning.key
        problem = self._problem(job, tuning.point)
        times: dict[str, float | None] = {}
        for name in names:
            best = min(filter(None, [*tuning.times.values(), *times.values()]), default=math.inf)
            if name != GENERIC and tuning.candidates[name].is_library and best < _LIBRARY_FLOOR_MILLISECONDS:
                times[name] = None
            elif made := job.implementations[name]:
                outcome = self._tuner.measure(problem, self._sized(made, tuning.point))
                self.report.timed += 1
                if outcome.timer_fault:
                    self.report.fall_back(outcome.timer_fault, Cause.TIMER)
                if outcome.fault is None:
                    times[name] = outcome.milliseconds
                elif name != GENERIC:
                    self._fail(job, name, outcome.fault)
            advance()
        self._record(job, tuning.key, times)

    def _record(self, job: Job, key: str, times: Times) -> None:
        """The best two are first checked at a ragged shape."""
        assert self.cache
        proved = 0
        ragged, small = self.points.ragged, None
        for name in sorted(times, key=lambda name: times[name] or math.inf):
            made = job.implementations[name]
            if made and times[name] and proved < 2 and ragged and all(ragged.all(made.guard)) and name != GENERIC:
                small = small or self._problem(job, ragged)
                if fault := self._tuner.measure(small, self._sized(made, ragged), timed=False).fault:
                    self._fail(job, name, f"at another shape {fault}")
                    continue
                proved += 1
            self.cache.record(key, name, times[name])

    def _run_last_round(self, steps: Sequence[Job]) -> None:
        at_opt = {job: one for job in steps for one in job.tunings if one.point is self.points.opt and one.key}
        entrants = {}
        for job, tuning in at_opt.items():
            times = {name: time for name in self._names(job, tuning) if (time := tuning.times.get(name))}
            pick = next(iter(self._picks(job, tuning)), GENERIC)
            if pick in times and _overlaps(job.implementations[pick]):
                entrants[job] = last_round.Entrant(tuning.key or "", times, pick)
        try:
            last_round.run([job for job in steps if job in entrants], entrants, functools.partial(self._race, at_opt))
        except WorkerLost as lost:
            self.report.fall_back(f"Tactics could not be timed beside their neighbours ({lost}).", Cause.UNTUNED)
        for job, entrant in entrants.items():
            at_opt[job].winner = entrant.pick

    def _race(self, tunings: Mapping[Job, _Tuning], race: last_round.Race[Job]) -> Times:
        assert self.cache
        key, opt = _hash(race.facts), self.points.opt
        known, sequences = self.cache.times(key), {}
        for name in race.finalists:
            made = [self._usable(job, tunings[job], own) for job, own in race.sequence(name)]
            if all(map(_overlaps, made)):
                sequences[name] = list(filter(None, made))
        wanted = [*itertools.chain(*map(race.sequence, sequences)), *((job, GENERIC) for job in race.window)]
        if not known and len(sequences) > 1 and self._prepare(wanted):
            problems = [self._problem(job, opt) for job in race.window]
            sized = [[self._sized(one, opt) for one in sequence] for sequence in sequences.values()]
            with tuner.turn_on(self.device):
                times = self._tuner.race(problems, sized, race.guess)
                self._record(race.job, key, dict(zip(sequences, times, strict=True)))
            self.report.timed += len(sequences)
        return {name: known[name] for name in sequences if name in known}

    # The result

    def _picks(self, job: Job, tuning: _Tuning) -> list[str]:
        """The best tactic, followed by the best for the shapes that a library refuses or that have too many rows."""
        names = self._names(job, tuning)
        timed = {name: time for name in names if (time := tuning.times.get(name))}
        untimed = [name for name in names if name not in tuning.times]

        def cost(name: str) -> float:
            candidate = tuning.candidates.get(name)
            if name == tuning.winner:
                return 0
            return timed[name] * (_LIBRARY_HANDICAP if candidate and candidate.is_library else 1)

        picks: list[str] = []
        served, has_library = 0, False
        trusted = [name for name, candidate in tuning.candidates.items() if candidate.is_untimed]
        for name in (*trusted, *sorted(timed, key=cost), *untimed):
            made = self._usable(job, tuning, name) or (job.implementations[name] if name in trusted else None)
            most = tuning.candidates[name].most_rows if name in tuning.candidates else None
            if not made or (has_library and _calls_library(made)) or (most and most <= served):
                continue
            picks.append(name)
            served, has_library = most or served, has_library or _calls_library(made)
            if not most and not _calls_library(made):
                break
        return picks

    def _tactics(self, job: Job, picks: list[list[str]]) -> tuple[Tactic, ...]:
        ranked = sorted((c.point(job.work), names) for c, names in zip(job.tunings, picks, strict=True))
        entries: list[tuple[str, Size]] = []
        for (work, names), following in zip(ranked, [*ranked[1:], None], strict=True):
            if following is None or following[1] != names:
                bound = 1 if following is None else sizes.le(job.work, math.isqrt(work * following[0]))
                entries += [(name, bound) for name in names]
        # What won elsewhere still beats the generic kernel where a winner's own guard fails.
        entries += [(name, 1) for _, names in reversed(ranked) for name in names if name != GENERIC]
        needs_fast_tactic = not _generic_competes(job.spec) and job.each_run and job.tunings[0].point(job.work)
        if job.tunings[0].candidates and not entries and needs_fast_tactic:
            limit = self.workspace
            self._report_generic_steps("works" if limit is None else f"fits a workspace of {limit} bytes")
        timings: dict[str, tuple[tuple[str, float], ...]] = {}
        for tuning, names in zip(job.tunings, picks, strict=True):
            timed = ((name, time / 1e3) for name in self._names(job, tuning) if (time := tuning.times.get(name)))
            winner = next((name for name in names if name in self._names(job, tuning)), GENERIC)
            timings.setdefault(winner, tuple(sorted(timed, key=lambda pair: pair[1])))
        tactics: list[Tactic] = []
        settled = False
        named = {name: (one.family, one.settings) for c in job.tunings for name, one in c.candidates.items()}
        for name, bound in dict.fromkeys([*entries, (GENERIC, 1)]):
            made = job.implementations[name]
            assert made is not None
            guard = tuple(condition for condition in dict.fromkeys((bound, *made.guard)) if condition != 1)
            if name == GENERIC or not settled:
                family, settings = named.get(name, (GENERIC, ""))
                launches = self.kernels.launches(made)
                tactics.append(Tactic(family, settings, launches, guard, made.scratch, timings.get(name, ())))
            settled |= not guard and not _calls_library(made)
            if name == GENERIC and bound == 1:
                break
        return tuple(tactics)
