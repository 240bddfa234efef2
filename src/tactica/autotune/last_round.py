"""The last round of tuning, which times each short step's best tactics again between its neighbours.

Where a kernel starts while the one before still runs, that one decides which SMs its blocks get. So the fastest tactic
alone is not always the fastest in the model.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from .timing_cache import Times

_Job = TypeVar("_Job", bound=Hashable)
_REACH = 2
"""A step's window has so many steps on each side of it."""
_MAX_FINALISTS = 5
_MAX_SLOWDOWN = 1.25
"""A finalist, alone, takes at most so many times as long as the pick."""
_MAX_WINDOW_MILLISECONDS = 0.08
"""Neighbours change a step's time by a microsecond or so, which is lost in the noise of a longer window."""
_UPSET = 1.01
"""A pick gives way only to a tactic that makes its window this much faster."""


@dataclass
class Entrant:
    key: str
    times: dict[str, float]
    """Those of its tactics, each alone."""
    pick: str


@dataclass(frozen=True)
class Race(Generic[_Job]):
    """A window, to be timed with each of a job's finalists."""

    job: _Job
    finalists: list[str]
    window: tuple[_Job, ...]
    entrants: Mapping[_Job, Entrant]

    def sequence(self, finalist: str) -> list[tuple[_Job, str]]:
        return [(one, finalist if one == self.job else self.entrants[one].pick) for one in self.window]

    @property
    def guess(self) -> float:
        """The window's milliseconds, from its picks' times alone."""
        return sum(one.times[one.pick] for one in map(self.entrants.__getitem__, self.window))

    @property
    def facts(self) -> object:
        """All that its times depend on."""
        members = map(self.entrants.__getitem__, self.window)
        return self.entrants[self.job].key, self.finalists, [(one.key, one.pick) for one in members]


def _usual_windows(steps: Sequence[_Job]) -> dict[_Job, tuple[_Job, ...]]:
    seen: defaultdict[_Job, Counter[tuple[_Job, ...]]] = defaultdict(Counter)
    for at, job in enumerate(steps):
        seen[job][tuple(steps[max(at - _REACH, 0) : at + _REACH + 1])] += 1
    return {job: windows.most_common(1)[0][0] for job, windows in seen.items()}


def run(steps: Sequence[_Job], entrants: Mapping[_Job, Entrant], time: Callable[[Race[_Job]], Times]) -> None:
    """Settles the picks one by one in the order of a run, each in the window where its job most often stands."""
    for job, window in _usual_windows(steps).items():
        own = entrants[job]
        close = [name for name, alone in own.times.items() if alone <= _MAX_SLOWDOWN * own.times[own.pick]]
        race = Race(job, sorted(close, key=own.times.__getitem__)[:_MAX_FINALISTS], window, entrants)
        if len(close) > 1 and len(set(window)) > 1 and race.guess <= _MAX_WINDOW_MILLISECONDS:
            times = {name: ms * (1 if name == own.pick else _UPSET) for name, ms in time(race).items() if ms}
            own.pick = min(times, key=times.__getitem__, default=own.pick)
