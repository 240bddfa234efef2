"""Runs an engine again and again, and notes when each copy and each run begins and ends."""

from __future__ import annotations

import abc
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

import tactica
from tactica.errors import log

Span = tuple[float, float]
"""A start and an end, in milliseconds since the trace began."""


class Query(NamedTuple):
    enqueue: Span
    h2d: Span
    compute: Span
    d2h: Span


@dataclass(frozen=True)
class Schedule:
    """Times are in seconds. Timing goes on until both `seconds` and `least` are met, or for `most` rounds."""

    warmup: float
    seconds: float
    least: int
    most: float = math.inf
    delay: float = 0
    """Before the first query."""
    idle: float = 0
    """Between rounds."""


class Lane(abc.ABC):
    """One context, and its buffers."""

    depth = 1
    """How many queries may be under way at once."""

    def begin(self, origin: float) -> None:
        """Times count from this reading of `time.perf_counter`."""
        self._origin = origin

    def _now(self) -> float:
        return (time.perf_counter() - self._origin) * 1e3

    @abc.abstractmethod
    def start(self) -> Any:
        """Enqueue a query, and give what `finish` needs to wait for it."""

    def finish(self, started: Any) -> Query:
        return started


def wall_ms(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) * 1e3


class BufferedRun:
    """Enqueues one run into the given output buffers, or into new ones if the outputs' shapes keep changing."""

    def __init__(
        self, context: tactica.Context, inputs: Mapping[str, Any], buffers: Mapping[str, Any], stream: int | None = None
    ) -> None:
        self._context, self._inputs, self._buffers, self._stream = context, inputs, buffers, stream

    def __call__(self) -> None:
        try:
            self._context.run(self._inputs, self._buffers, self._stream)
        except tactica.ShapeError:
            if not self._buffers:
                raise
            self._buffers = {}
            self()
            log.warning("The outputs' shapes change from run to run, so the times include allocating them.")


class BlockingLane(Lane):
    """Makes one call at a time. `clock` makes a call, and gives its milliseconds."""

    def __init__(self, work: Callable[[], object], clock: Callable[[Callable[[], object]], float] = wall_ms) -> None:
        self._work, self._clock = work, clock
        work()

    def start(self) -> Query:
        start = self._now()
        end = start + self._clock(self._work)
        return Query((start, end), (start, start), (start, end), (end, end))


def _drive(lanes: Sequence[Lane], schedule: Schedule, origin: float, stop: threading.Event) -> tuple[list[Query], int]:
    warmed: list[Query] = []
    timed: list[Query] = []
    under_way: deque[tuple[Lane, Any, list[Query]]] = deque()
    first, rounds = None, 0

    def finish_all_but(count: int) -> None:
        while len(under_way) > count:
            lane, started, queries = under_way.popleft()
            queries.append(lane.finish(started))

    while rounds < schedule.most and not stop.is_set():
        now = time.perf_counter()
        if first is None and now - origin >= schedule.delay + schedule.warmup:
            first = now
        if first is not None and rounds >= max(schedule.least, 1) and now - first >= schedule.seconds:
            break
        under_way.extend((lane, lane.start(), warmed if first is None else timed) for lane in lanes)
        rounds += first is not None
        finish_all_but(sum(lane.depth - 1 for lane in lanes))
        if schedule.idle:
            stop.wait(schedule.idle)
    finish_all_but(0)
    return timed, len(warmed)


def _in_threads(
    groups: Sequence[Sequence[Lane]], schedule: Schedule, origin: float, stop: threading.Event
) -> list[tuple[list[Query], int]]:
    with ThreadPoolExecutor(len(groups)) as pool:
        futures = [pool.submit(_drive, group, schedule, origin, stop) for group in groups]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        except KeyboardInterrupt:
            if schedule.seconds < math.inf:
                raise
        finally:
            stop.set()
    return [future.result() for future in futures]


def trace(lanes: Sequence[Lane], schedule: Schedule, threads: bool = False) -> tuple[list[Query], int]:
    """The timed queries in the order of their start, and how many warmed up. Ctrl-C ends an endless one."""
    groups = [[lane] for lane in lanes] if threads else [lanes]
    origin, stop = time.perf_counter(), threading.Event()
    for lane in lanes:
        lane.begin(origin)
    time.sleep(schedule.delay)
    if len(groups) == 1 and schedule.seconds < math.inf:  # The caller's thread has the GPU's context already.
        results = [_drive(lanes, schedule, origin, stop)]
    else:
        results = _in_threads(groups, schedule, origin, stop)
    timed = sorted((query for queries, _ in results for query in queries), key=lambda query: query.h2d)
    return timed, sum(warmed for _, warmed in results)
