"""Which CUDA stream a queue's work goes to, and its order with the work of other streams."""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from tactica.runtime.device import DEFAULT_STREAMS, Fence, Queue

from .driver import check, cu
from .gpu import Gpu, Owned

_MAX_KEPT_RUNS = 16
_LASTING = frozenset((None, *DEFAULT_STREAMS))
"""The streams that the caller cannot destroy. None is the queue's own."""
_PER_THREAD_STREAM = 2
_FIRST_DRIVER_WITH_IDS = 12000
_IDLE, _ANOTHER_THREADS = -1, -2


class _EventFence(Fence):
    """It also holds the queue's own stream, since results may outlive the queue."""

    def __init__(self, device: Gpu) -> None:
        self._device = device
        self.event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), "creating an event")
        self._owned = [Owned(device, cu.cuEventDestroy, self.event)]
        self.stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), "creating a stream")
        self._owned.append(Owned(device, cu.cuStreamDestroy, self.stream))

    def hold(self, stream: int | None) -> int:
        handle = int(self.stream) if stream is None else stream
        with self._device.current():
            check(cu.cuStreamWaitEvent(handle, self.event, 0), "ordering streams")
        return handle


class Stream(Queue):
    """The caller may destroy a stream once a call has returned, so after that only the fence stands for its work."""

    device: Gpu
    fence: _EventFence

    def __init__(self, device: Gpu) -> None:
        self.device = device
        self._owned: list[tuple[Any, Any]] = []
        self._kept: deque[tuple[Any, object]] = deque()
        """What runs in flight need alive, each with the event at its run's end."""
        self._spare_events: list[Any] = []
        self.fence = _EventFence(device)
        self.stream: Any = self.fence.stream
        self._handle: int | None = None
        self._busy_on: int | None = _IDLE
        """The stream of the latest work, unless that is known to be done. A capture is no work."""
        self._identity: Any = None
        """The status and the id that the driver gave for the caller's latest stream."""
        self._is_open, self._outer_context = False, None
        pinned = device.pin(64)
        word: Any = (ctypes.c_int32 * 16).from_address(pinned.address)
        word.owner = pinned  # The flag may outlive the queue.
        self.flag = np.frombuffer(memoryview(word), np.int32)
        self.flag[:] = 0
        self.flag_address = int(check(cu.cuMemHostGetDevicePointer(pinned.address, 0)))
        self.libraries: dict[str, Any] = {}
        """Handles that belong to this queue, by library."""

    def __del__(self) -> None:
        if self._kept and cu:
            self.device.release(cu.cuEventSynchronize, self._kept[-1][0])
        for free, handle in self._owned:
            self.device.release(free, handle)

    def _new_event(self, timed: bool = False) -> Any:
        event = check(cu.cuEventCreate(0 if timed else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), "creating an event")
        self._owned.append((cu.cuEventDestroy, event))
        return event

    @functools.cached_property
    def recorder(self) -> Any:
        """The stream on which libraries' launches are captured."""
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), "creating a stream")
        self._owned.append((cu.cuStreamDestroy, stream))
        return stream

    def _lasting(self, handle: int | None) -> Any:
        return self.fence.stream if handle is None else handle

    def begin(self, stream: int | None) -> None:
        self._outer_context = self.device.enter()
        try:
            if stream != self._handle:
                self.stream, self._handle = self.fence.stream if stream is None else cu.CUstream(stream), stream
            self.capturing = False
            if stream and any(status := cu.cuStreamIsCapturing(self.stream)):
                self.capturing = bool(check(status, "looking at the stream"))
            if not self.capturing and ((stream not in _LASTING and self._may_be_new()) or stream != self._busy_on):
                self._change_stream()
        except BaseException:
            self.device.leave(self._outer_context)
            raise
        self._is_open = True

    def _may_be_new(self) -> bool:
        """The driver gives a destroyed stream's handle to the next one, even while its work goes on."""
        if self.device.driver_version < _FIRST_DRIVER_WITH_IDS:
            return True
        before, self._identity = self._identity, cu.cuStreamGetId(self.stream)
        return bool(self._identity[0] or self._identity != before)

    def _change_stream(self) -> None:
        """Work on both streams uses one arena, so the new one waits for the old."""
        if self._busy_on in _LASTING:
            check(cu.cuEventRecord(self.fence.event, self._lasting(self._busy_on)), "ordering streams")
        if self._busy_on != _IDLE:
            check(cu.cuStreamWaitEvent(self.stream, self.fence.event, 0), "ordering streams")
        self._busy_on = _ANOTHER_THREADS if self._handle == _PER_THREAD_STREAM else self._handle

    def end(self) -> None:
        self._is_open = False
        recorded = (
            None if self._handle in _LASTING or self.capturing else cu.cuEventRecord(self.fence.event, self.stream)
        )
        if self._outer_context is not None:
            self.device.leave(self._outer_context)
        if recorded and recorded[0]:
            check(recorded, "a run")

    def synchronize(self) -> None:
        if self._is_open:
            check(cu.cuStreamSynchronize(self.stream), "a run")
        elif self._busy_on != _IDLE:
            with self.device.current():
                if self._busy_on in _LASTING:
                    check(cu.cuStreamSynchronize(self._lasting(self._busy_on)), "a run")
                else:
                    check(cu.cuEventSynchronize(self.fence.event), "a run")
            self._busy_on = _IDLE
        while self._kept:
            self._spare_events.append(self._kept.popleft()[0])

    def is_idle(self) -> bool:
        with self.device.current():
            return not cu.cuStreamQuery(self.stream)[0]

    def note_idle(self) -> None:
        if self._handle is None:
            self._busy_on = _IDLE

    def _event_on(self, stream: Any) -> Any:
        event = self._spare_events.pop() if self._spare_events else self._new_event()
        check(cu.cuEventRecord(event, stream), "ordering streams")
        return event

    def wait_for(self, stream: int) -> None:
        if not self.capturing:  # A capture runs nothing, and may wait for nothing outside it.
            event = self._event_on(stream)
            check(cu.cuStreamWaitEvent(self.stream, event, 0), "ordering streams")
            self._spare_events.append(event)

    def keep_until_done(self, owners: object, waiting: Iterable[int]) -> None:
        if self.capturing:
            return
        kept, event = self._kept, self._event_on(self.stream)
        kept.append((event, owners))
        for stream in waiting:
            check(cu.cuStreamWaitEvent(stream, event, 0), "ordering streams")
        if len(kept) > 1:
            with self.device.current():
                if len(kept) > _MAX_KEPT_RUNS:
                    check(cu.cuEventSynchronize(kept[0][0]), "a run")
                while len(kept) > 1 and not cu.cuEventQuery(kept[0][0])[0]:
                    self._spare_events.append(kept.popleft()[0])
