"""The times of tactics, kept between builds: {"version": 1, "times": {problem: {tactic: milliseconds}}}.

A problem is a hash of the device, the tools, the kernel templates and the step, so entries that no longer apply are
never found. A time of null marks a tactic that does not apply to the problem.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from pathlib import Path
from typing import TypeAlias

from filelock import FileLock

from tactica.report import BuildReport, Cause
from tactica.runtime import cache
from tactica.runtime.files import cache_folder, replacing

Times: TypeAlias = dict[str, float | None]

_MAX_PROBLEMS = 20_000
_OPENINGS = (b'{"times"', b'{"version": 1, "times"')


def locked(path: Path) -> FileLock:
    return FileLock(path.with_name(path.name + ".lock"))


def parse(content: bytes) -> dict[str, Times]:
    """Raises ValueError if it is something else."""
    try:
        document = json.loads(content) if content.strip() else {"times": {}}
    except RecursionError:
        document = None
    entries = document.get("times") if isinstance(document, dict) else None
    if not isinstance(entries, dict) or not all(isinstance(times, dict) for times in entries.values()):
        raise ValueError("it holds no times")
    return {key: {name: time for name, time in times.items() if _is_time(time)} for key, times in entries.items()}


def read(path: Path) -> dict[str, Times]:
    return parse(path.read_bytes()) if path.exists() else {}


def _is_time(value: object) -> bool:
    return value is None or (isinstance(value, float) and 0 <= value < math.inf)


def _began_as_one(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(64).startswith(_OPENINGS)
    return False


class TimingCache:
    def __init__(self, path: str | os.PathLike[str] | None, report: BuildReport) -> None:
        self._path: Path | None = cache_folder() / cache.TIMINGS if path is None else Path(os.path.expanduser(path))
        self._report, self._is_default = report, path is None
        self._new: dict[str, Times] = {}
        self._known: dict[str, Times] = {}
        try:
            self._known = read(self._path)
        except (OSError, ValueError) as error:
            if isinstance(error, ValueError) and (path is None or _began_as_one(self._path)):
                report.fall_back(cache.set_aside(self._path, error), Cause.CACHE)
            else:  # It may be another of the user's files.
                report.fall_back(
                    f"{str(self._path)!r} is not a timing cache that can be read ({error}), so it is not used.",
                    Cause.CACHE,
                )
                self._path = None

    def times(self, problem: str) -> Times:
        return self._known.setdefault(problem, {})

    def record(self, problem: str, tactic: str, milliseconds: float | None) -> None:
        self.times(problem)[tactic] = self._new.setdefault(problem, {})[tactic] = milliseconds

    def save(self) -> None:
        """Add the new times to whatever the file holds by now."""
        if self._path is None or not self._new:
            return
        try:
            self._path.parent.mkdir(0o700 if self._is_default else 0o777, parents=True, exist_ok=True)
            with locked(self._path):
                merged: dict[str, Times] = {}
                with contextlib.suppress(ValueError):
                    merged = read(self._path)
                for problem, times in self._new.items():
                    merged[problem] = merged.pop(problem, {}) | times
                newest = dict(list(merged.items())[-_MAX_PROBLEMS:])
                with replacing(self._path) as file:
                    cache.note_added(file.write(json.dumps({"version": 1, "times": newest}).encode()))
        except OSError as error:
            self._report.fall_back(f"Cannot write the timing cache {str(self._path)!r}: {error.strerror}.", Cause.CACHE)
