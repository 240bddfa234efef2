"""The tuner's child: runs tactics on seeded data, checks them against the generic kernel, and times them."""

from __future__ import annotations

import contextlib
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tactica.backends.worker import serve
from tactica.ir.dtypes import BOOL, DType
from tactica.plan.launches import Launch
from tactica.runtime.device import PreparedLaunch, Unsupported
from tactica.runtime.discovery import open_device
from tactica.runtime.memory import aligned, packed

PARTS = 4096
"""Results are compared in this many parts, so that a few wrong elements cannot hide among many right ones."""
_BAND = 4096
"""The bytes of the guard band on each side of a buffer."""
_PATTERN_ELEMENTS = 65521
_MAX_REPEATS = 12
_SAMPLES = 7
_SAMPLE_MILLISECONDS = 0.25
_MAX_WEIGHT_COPY_BYTES = 128 << 20
_HOPELESS = 1.3
"""A candidate that is this many times slower than the best so far gets no more samples."""
_OVERRUN = "it writes outside its output"
_Turns = list[list[int]]
"""The addresses of a problem's slots, with each copy of its weights in turn."""


@dataclass(frozen=True)
class SizedTactic:
    """A tactic whose sizes have their values."""

    launches: tuple[Launch[int], ...]
    scratch: tuple[int, ...] = ()


@dataclass(frozen=True)
class Problem:
    slots: tuple[tuple[DType, int, bool], ...]
    """The type and length of each, and whether it holds weights. The outputs come first."""
    reads_output: bool
    reference: SizedTactic
    comparisons: tuple[SizedTactic, ...]
    """For each output, a kernel of (sums, got, wanted) that writes each part's squared error, and its squared norm."""
    tolerance: float
    patterns: dict[int, np.ndarray] = field(default_factory=dict)
    """By slot, the elements that an input repeats, where it is not to hold noise."""

    @property
    def nbytes(self) -> list[int]:
        return [dtype.itemsize * count for dtype, count, _ in self.slots]


@dataclass(frozen=True)
class Outcome:
    milliseconds: float | None = None
    fault: str | None = None
    """Why it must not be used. With neither this nor a time, it does not apply."""
    timer_fault: str | None = None
    is_harmless: bool = True
    """False if it crashed or wrote out of bounds, after which the process cannot be trusted."""
    times: tuple[float, ...] = ()
    """Those of a race."""


class Trials:
    """Answers the tuner's requests, of which the first is "open"."""

    def __init__(self) -> None:
        self._blobs: dict[str, bytes] = {}
        self._patterns: dict[DType | None, Any] = {}
        self._closing = contextlib.ExitStack()

    def answer(self, request: tuple[Any, ...]) -> Outcome:
        """A request is a method's name, the code that has not been sent before, and the method's arguments."""
        method, blobs, *arguments = request
        self._blobs.update(blobs)
        return getattr(self, method)(*arguments) or Outcome()

    def open(self, device_name: str) -> None:
        self._device = open_device(device_name)
        self._queue = self._closing.enter_context(self._device.queue().on(None))
        self._closing.callback(self._queue.synchronize)
        self._memory, self._scratch = self._device.allocate(0), self._device.allocate(0)

    def close(self) -> None:
        """Waits for the device, and so raises DeviceError if a tactic has crashed it."""
        self._closing.close()

    def _fill(self, address: int, nbytes: int, dtype: DType | None, skip: int = 0) -> None:
        """With seeded values of a type, or else with bytes that are NaN in every float type."""
        if dtype not in self._patterns:
            values = np.random.default_rng(0).uniform(-1, 1, _PATTERN_ELEMENTS)
            if dtype is None:
                array = np.full(1 << 20, 0xFF, np.uint8)
            else:
                array = (values if dtype.is_float else values > (-0.8 if dtype is BOOL else 0)).astype(dtype.numpy)
            self._patterns[dtype] = self._device.allocate(array.nbytes)
            self._queue.upload(self._patterns[dtype].address, array)
        pattern = self._patterns[dtype]
        skip = skip * 1016 % (pattern.nbytes // 16 * 8)  # So that no two buffers hold the same.
        done = min(pattern.nbytes - skip, nbytes)
        self._queue.copy(address, pattern.address + skip, done)
        self._repeat(address, done, nbytes)

    def _repeat(self, address: int, done: int, nbytes: int) -> None:
        while done < nbytes:
            self._queue.copy(address + done, address, min(done, nbytes - done))
            done *= 2

    def _lay_out(self, problems: Sequence[Problem], spare: Sequence[int] = ()) -> tuple[list[_Turns], list[int]]:
        """Seeds each problem's inputs. Gives their addresses, and those of further buffers of the `spare` sizes."""
        weights = sum(n for one in problems for n, slot in zip(one.nbytes, one.slots, strict=True) if slot[2])
        copies = min(max(_MAX_WEIGHT_COPY_BYTES // max(weights, 1), 1), _MAX_REPEATS)
        end = _BAND

        def carve(nbytes: int) -> int:
            nonlocal end
            start, end = end, end + aligned(nbytes) + _BAND
            return start

        spare = list(map(carve, spare))
        places = [
            [[carve(n) for _ in range(copies if s[2] else 1)] for n, s in zip(one.nbytes, one.slots, strict=True)]
            for one in problems
        ]
        self._queue.synchronize()
        if end > self._memory.nbytes:
            self._memory = self._device.allocate(0)
            self._memory = self._device.allocate(end)
        base = self._memory.address
        self._fill(base, end, None)
        for problem, slots in zip(problems, places, strict=True):
            for index in range(len(problem.comparisons), len(slots)):
                self._seed(problem, index, [base + place for place in slots[index]])
        turns = [[[base + own[turn % len(own)] for own in slots] for turn in range(copies)] for slots in places]
        return turns, [base + place for place in spare]

    def _seed(self, problem: Problem, index: int, copies: list[int]) -> None:
        (dtype, count, _), nbytes = problem.slots[index], problem.nbytes[index]
        if index in problem.patterns:
            pattern = problem.patterns[index][:count]
            self._queue.upload(copies[0], pattern)
            self._repeat(copies[0], pattern.nbytes, nbytes)
        else:
            self._fill(copies[0], nbytes, dtype, index)
        for copy in copies[1:]:
            self._queue.copy(copy, copies[0], nbytes)

    def set_problem(self, problem: Problem) -> None:
        self._problem, self._best, self._bytes = problem, float("inf"), problem.nbytes
        outputs = len(problem.comparisons)
        (self._addresses,), (*wanted, self._sums) = self._lay_out([problem], [*self._bytes[:outputs], 8 * PARTS])
        self._run_once(problem.reference, [*wanted, *self._addresses[0][outputs:]])
        self._comparisons = [
            self._launches(comparison, [self._sums, got, right])
            for comparison, got, right in zip(problem.comparisons, self._addresses[0], wanted, strict=False)
        ]
        self._queue.synchronize()

    def _place_scratch(self, tactic: SizedTactic) -> list[int]:
        offsets, needed = packed(tactic.scratch)
        if needed > self._scratch.nbytes:
            self._queue.synchronize()
            self._scratch = self._device.allocate(0)
            self._scratch = self._device.allocate(needed)
        return [self._scratch.address + offset for offset in offsets]

    def _launches(self, tactic: SizedTactic, addresses: list[int]) -> list[PreparedLaunch]:
        starts = self._place_scratch(tactic)
        launches = [self._queue.prepare(launch, self._blobs) for launch in tactic.launches]
        for launch in launches:
            launch.point_at([*addresses, *starts])
        return launches

    def _run_once(self, tactic: SizedTactic, addresses: list[int]) -> None:
        launches, problem = self._launches(tactic, addresses), self._problem
        for index in range(len(problem.comparisons)):
            self._fill(addresses[index], self._bytes[index], problem.slots[index][0] if problem.reads_output else None)
        self._fill(self._scratch.address, sum(map(aligned, tactic.scratch)), None)
        for launch in launches:
            launch.run()

    def _wrong(self, tactic: SizedTactic) -> str | None:
        self._run_once(tactic, self._addresses[0])
        return next(filter(None, map(self._wrong_in, range(len(self._comparisons)))), None)

    def _wrong_in(self, index: int) -> str | None:
        output = self._addresses[0][index]
        for launch in self._comparisons[index]:
            launch.run()
        sums, band = np.empty((2, PARTS), np.float32), np.empty(_BAND, np.uint8)
        self._queue.download(sums, self._sums)
        for address in (output - _BAND, output + self._bytes[index]):
            self._queue.download(band, address)
            if band.min() != 0xFF:
                return _OVERRUN
        errors, sizes = sums.astype(np.float64)
        typical = sizes.sum() / max(int(np.count_nonzero(sizes)), 1)
        worst = float(np.sqrt(np.max(errors / np.maximum(np.maximum(sizes, typical), 1e-30))))
        return None if worst <= self._problem.tolerance else f"it answers wrongly, with a relative error of {worst:.1e}"

    def _sampler(self, steps: Sequence[tuple[SizedTactic, _Turns]], guess: float) -> Callable[[], float]:
        """What times the steps in a row. In a model each meets its weights cold, so each repeat has its own copy."""
        repeats = int(min(max(_SAMPLE_MILLISECONDS / max(guess, 1e-6), 2), _MAX_REPEATS))
        each = (self._launches(tactic, turns[at % len(turns)]) for at in range(repeats) for tactic, turns in steps)
        program = self._queue.program([launch for launches in each for launch in launches])
        program.settle()

        def sample() -> float:
            self._queue.evict()
            return self._queue.elapsed(program.run) / repeats

        return sample

    def _time(self, tactic: SizedTactic) -> float:
        queue, guess = self._queue, self._best
        if guess == float("inf"):
            guess = queue.elapsed(queue.program(self._launches(tactic, self._addresses[0])).run)
        sample = self._sampler([(tactic, self._addresses)], guess)
        samples: list[float] = []
        while len(samples) < _SAMPLES and (len(samples) < 2 or min(samples) < self._best * _HOPELESS):
            samples.append(sample())
        result = statistics.median_low(samples)
        self._best = min(self._best, result)
        return result

    def race(self, problems: list[Problem], sequences: list[list[SizedTactic]], guess: float) -> Outcome:
        """Times sequences that have a tactic for each problem. They take turns, so that drift falls on all alike."""
        turns, _ = self._lay_out(problems)
        for tactic in itertools.chain(*sequences):  # The scratch must not move once a launch points at it.
            self._place_scratch(tactic)
        samplers = [self._sampler(list(zip(tactics, turns, strict=True)), guess) for tactics in sequences]
        rounds = [[sample() for sample in samplers] for _ in range(_SAMPLES)]
        return Outcome(times=tuple(map(statistics.median_low, zip(*rounds, strict=True))))

    def measure(self, tactic: SizedTactic, timed: bool) -> Outcome:
        try:
            fault = self._wrong(tactic)
            milliseconds = None if fault else self._time(tactic) if timed else 0.0
        except Unsupported:
            return Outcome()
        except Exception as error:
            return Outcome(None, f"it failed to run: {error}", self._queue.timer_fault, is_harmless=False)
        return Outcome(milliseconds, fault, self._queue.timer_fault, fault is not _OVERRUN)


if __name__ == "__main__":
    from tactica.autotune import trials  # Pickles name the classes by the module's real name.

    serve(trials.Trials().answer)
