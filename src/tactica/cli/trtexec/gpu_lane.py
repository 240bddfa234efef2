"""Queries on a GPU: copies in, runs and copies out have a stream each, so that those of two queries overlap."""

from __future__ import annotations

import ctypes
import math
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

import tactica
from tactica.errors import log
from tactica.inputs.arrays import Arrays
from tactica.runtime.cuda.device import CudaDevice
from tactica.runtime.cuda.driver import check, cu, describe
from tactica.runtime.device import TimerError
from tactica.tools.timing import BufferedRun, Lane, Query, Span
from tactica.trt import _native

from .settings import Settings

_PROBE_SECONDS = 0.002


class _Buffer(NamedTuple):
    tensor: Any
    memory: Any
    pinned: int
    nbytes: int


def _query(enqueued: list[Span], spans: list[Span]) -> Query:
    """Both have a span for each stage: the host's, and the GPU's. Copies that are left out take no time."""
    start, end = spans[0]
    return Query(enqueued[1], *spans) if len(spans) > 1 else Query(enqueued[0], (start, start), spans[0], (end, end))


class GpuLane(Lane):
    def __init__(self, engine: tactica.Engine, inputs: Arrays, outputs: Arrays, settings: Settings) -> None:
        self._context, self._space = engine.context(), _native.Space(engine)
        self._device = cast(CudaDevice, self._space.device)
        self._device.activate()
        flag = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
        self._streams = [self._owned(cu.cuStreamCreate(flag), cu.cuStreamDestroy) for _ in range(3)]
        on_host = {spec.name for spec in _native.valued_inputs(engine)}
        self._sources = {name: self._buffer(array) for name, array in inputs.items() if name not in on_host}
        self._results = {name: self._buffer(array) for name, array in outputs.items()}
        sources, results = ({name: one.tensor for name, one in side.items()} for side in (self._sources, self._results))
        self._run = BufferedRun(self._context, {**inputs, **sources}, results, int(self._streams[1]))
        self._copy_in()
        check(cu.cuStreamSynchronize(self._streams[0]), "a copy to the GPU")
        for _ in range(2):  # The second run records the graph.
            self._run()
        self._context.synchronize()

        works: tuple[Callable[[], None], ...] = self._copy_in, self._run, self._copy_out
        stages = list(zip(self._streams, works, strict=True))
        self._stages = stages if settings.transfers else [stages[1]]
        self.depth = 1 if "exposeDMA" in settings.flags else 2
        self._has_events = True
        try:
            self._zero = self._event()
            self._idle = [[(self._event(), self._event()) for _ in self._stages] for _ in range(self.depth)]
            self._probe_timer()
        except (TimerError, tactica.DeviceError) as error:
            self._use_host_clock(error)

    def _owned(self, result: Any, free: Any) -> Any:
        handle = check(result, "setting up the benchmark")
        weakref.finalize(self, self._device.release, free, handle).atexit = False
        return handle

    def _event(self) -> Any:
        return self._owned(cu.cuEventCreate(0), cu.cuEventDestroy)

    def _buffer(self, array: np.ndarray[Any, Any]) -> _Buffer:
        array = np.asarray(array, order="C")
        pinned = int(self._owned(cu.cuMemHostAlloc(max(array.nbytes, 1), 0), cu.cuMemFreeHost))
        ctypes.memmove(pinned, array.ctypes.data, array.nbytes)
        memory = self._device.allocate(array.nbytes)
        return _Buffer(self._space.tensor(memory.address, array.shape, array.dtype), memory, pinned, array.nbytes)

    def _copy_in(self) -> None:
        for one in self._sources.values():
            if one.nbytes:
                check(cu.cuMemcpyHtoDAsync(one.memory.address, one.pinned, one.nbytes, self._streams[0]), "a copy")

    def _copy_out(self) -> None:
        for one in self._results.values():
            if one.nbytes:
                check(cu.cuMemcpyDtoHAsync(one.pinned, one.memory.address, one.nbytes, self._streams[2]), "a copy")

    def _between(self, first: Any, second: Any) -> float:
        status, milliseconds = cu.cuEventElapsedTime(first, second)
        if status or not 0 <= milliseconds < math.inf:
            raise TimerError(describe(status) if status else f"it gave {milliseconds} ms")
        return float(milliseconds)

    def _probe_timer(self) -> None:
        first, second = self._idle[0][0]
        for event in (first, second):
            check(cu.cuEventRecord(event, self._streams[1]))
            check(cu.cuEventSynchronize(event))
            time.sleep(_PROBE_SECONDS)
        if self._between(first, second) == 0:
            raise TimerError("it stands still")

    def _use_host_clock(self, reason: object) -> None:
        if self._has_events:
            log.warning("Event timing is broken (%s), so times come from the host's clock, with no overlap.", reason)
        self._has_events, self.depth = False, 1

    def begin(self, origin: float) -> None:
        super().begin(origin)
        if self._has_events:
            check(cu.cuEventRecord(self._zero, self._streams[1]))
            check(cu.cuEventSynchronize(self._zero))
            self._origin_ms = self._now()

    def _by_host_clock(self) -> Query:
        enqueued, spans = [], []
        for stream, work in self._stages:
            start = self._now()
            work()
            enqueued.append((start, self._now()))
            check(cu.cuStreamSynchronize(stream), "a run")
            spans.append((start, self._now()))
        return _query(enqueued, spans)

    def start(self) -> Query | tuple[list[Span], list[Any]]:
        self._device.activate()
        if not self._has_events:
            return self._by_host_clock()
        enqueued, marks, previous = [], self._idle.pop(), None
        for (stream, work), (before, after) in zip(self._stages, marks, strict=True):
            if previous is not None:
                check(cu.cuStreamWaitEvent(stream, previous, 0))
            check(cu.cuEventRecord(before, stream))
            start = self._now()
            work()
            enqueued.append((start, self._now()))
            check(cu.cuEventRecord(after, stream))
            previous = after
        return enqueued, marks

    def _span(self, first: Any, second: Any) -> Span:
        start = self._origin_ms + self._between(self._zero, first)
        return start, start + self._between(first, second)

    def finish(self, started: Query | tuple[list[Span], list[Any]]) -> Query:
        if isinstance(started, Query):
            return started
        enqueued, marks = started
        check(cu.cuEventSynchronize(marks[-1][1]), "a run")
        self._idle.append(marks)
        try:
            return _query(enqueued, [self._span(*pair) for pair in marks])
        except TimerError as error:
            self._use_host_clock(error)
            return self._by_host_clock()
