"""A CUDA stream, with the pinned memory through which the host reaches it."""

from __future__ import annotations

import contextlib
import ctypes
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tactica.plan.launches import CublasLtGemm, CudaKernel, CudnnConvolution, Launch
from tactica.runtime.device import Memory, PreparedLaunch, Program, Queue, TimerError

from . import cublaslt, cudnn, gathering
from .device import CudaDevice
from .driver import check, cu, describe
from .kernel import Kernel
from .program import GraphProgram

_CHUNK_BYTES = 4 << 20
_MIN_STAGED_BYTES = 64 << 10
_MAX_KEPT_RUNS = 16


class _Pinned:
    def __init__(self, device: CudaDevice, nbytes: int) -> None:
        self._device, self.address = device, 0
        self.address = int(check(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP), "pinning host memory"))

    def __del__(self) -> None:
        if cu and self.address:
            self._device.release(cu.cuMemFreeHost, self.address)


class CudaQueue(Queue):
    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self._owned: list[tuple[Any, Any]] = []
        self._kept: deque[tuple[Any, object]] = deque()
        """What runs in flight need alive, each with the event at its run's end."""
        self._spare_events: list[Any] = []
        self._own_stream, self._recorder = (self._new_stream() for _ in range(2))
        self.stream: Any = self._own_stream
        self._handle: int | None = None
        self._pinned_flag = _Pinned(device, 64)
        self.flag = np.frombuffer(memoryview((ctypes.c_int32 * 1).from_address(self._pinned_flag.address)), np.int32)
        self.flag[0] = 0
        self.flag_address = int(check(cu.cuMemHostGetDevicePointer(self._pinned_flag.address, 0)))
        self._staging: list[tuple[_Pinned, Any]] = []
        self._timers: list[Any] = []
        self._evictor: Memory | None = None
        self._has_work = False
        self.keepers: weakref.WeakSet[GraphProgram] = weakref.WeakSet()
        """The programs that hold further graphs, for buffers that come back."""
        self.libraries: dict[str, Any] = {}
        """Handles that belong to this queue, by library."""

    def __del__(self) -> None:
        if self._kept and cu:
            self.device.release(cu.cuEventSynchronize, self._kept[-1][0])
        for free, handle in self._owned:
            self.device.release(free, handle)

    def _new_stream(self) -> Any:
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), "creating a stream")
        self._owned.append((cu.cuStreamDestroy, stream))
        return stream

    def _new_event(self, flags: int) -> Any:
        event = check(cu.cuEventCreate(flags), "creating an event")
        self._owned.append((cu.cuEventDestroy, event))
        return event

    def begin(self, stream: int | None) -> None:
        self.device.activate()
        moved = stream != self._handle
        target = self.stream if not moved else self._own_stream if stream is None else cu.CUstream(stream)
        self.capturing = False
        if stream and any(status := cu.cuStreamIsCapturing(target)):
            self.capturing = bool(check(status, "looking at the stream"))
        if moved and self._has_work and not self.capturing:
            # Both streams' work uses one arena, and the caller's old stream may be gone by now.
            check(cu.cuStreamSynchronize(self.stream) if self._handle in (None, 0) else cu.cuCtxSynchronize())
        self.stream, self._handle, self._has_work = target, stream, True

    def synchronize(self) -> None:
        self.device.activate()
        check(cu.cuStreamSynchronize(self.stream), "a run")
        while self._kept:
            check(cu.cuEventSynchronize(self._kept[0][0]), "a run")  # It may be on the stream before a capture's.
            self._spare_events.append(self._kept.popleft()[0])

    def _event_on(self, stream: Any) -> Any:
        spare = self._spare_events
        event = spare.pop() if spare else self._new_event(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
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
        if len(kept) > _MAX_KEPT_RUNS:
            check(cu.cuEventSynchronize(kept[0][0]), "a run")
        while len(kept) > 1 and not cu.cuEventQuery(kept[0][0])[0]:
            self._spare_events.append(kept.popleft()[0])

    @contextlib.contextmanager
    def recording(self) -> Iterator[tuple[Any, list[Any]]]:
        """Gives the stream that records launches, and a list that then receives their graph."""
        recorded: list[Any] = []
        check(cu.cuStreamBeginCapture(self._recorder, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        stream, self.stream = self.stream, self._recorder
        try:
            yield self._recorder, recorded
        finally:
            self.stream, ended = stream, cu.cuStreamEndCapture(self._recorder)
        recorded.append(check(ended, "recording a graph"))

    def _next_stage(self) -> tuple[_Pinned, Any]:
        """Two pinned buffers take turns, so that the host fills one while the other travels."""
        if len(self._staging) < 2:
            self._staging.append(
                (_Pinned(self.device, _CHUNK_BYTES), self._new_event(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            )
        else:
            self._staging.reverse()
            check(cu.cuEventSynchronize(self._staging[-1][1]), "a run")
        return self._staging[-1]

    def upload(self, address: int, array: np.ndarray[Any, Any]) -> None:
        source, nbytes = array.ctypes.data, array.nbytes
        for start in range(0, nbytes, _CHUNK_BYTES):
            (pinned, done), length = self._next_stage(), min(_CHUNK_BYTES, nbytes - start)
            ctypes.memmove(pinned.address, source + start, length)
            check(cu.cuMemcpyHtoDAsync(address + start, pinned.address, length, self.stream), "a copy to the GPU")
            check(cu.cuEventRecord(done, self.stream))

    def download(self, array: np.ndarray[Any, Any], address: int) -> None:
        target, nbytes = array.ctypes.data, array.nbytes
        if nbytes < _MIN_STAGED_BYTES:
            if nbytes:
                check(cu.cuMemcpyDtoHAsync(target, address, nbytes, self.stream), "a run")
            self.synchronize()
            return
        travelling = None
        for start in range(0, nbytes + _CHUNK_BYTES, _CHUNK_BYTES):
            arrived, travelling = travelling, None
            if start < nbytes:
                (pinned, done), length = self._next_stage(), min(_CHUNK_BYTES, nbytes - start)
                check(cu.cuMemcpyDtoHAsync(pinned.address, address + start, length, self.stream), "a run")
                check(cu.cuEventRecord(done, self.stream))
                travelling = done, target + start, pinned.address, length
            if arrived:
                check(cu.cuEventSynchronize(arrived[0]), "a run")
                ctypes.memmove(*arrived[1:])

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            check(cu.cuMemcpyDtoDAsync(target, source, nbytes, self.stream), "a copy")

    def gatherer(self, spans: Sequence[tuple[int, int]]) -> PreparedLaunch:
        return Kernel(self, gathering.kernel(spans), gathering.source(len(spans)))

    def prepare(self, launch: Launch[int], blobs: Mapping[str, bytes]) -> PreparedLaunch:
        if isinstance(launch, CudaKernel):
            return Kernel(self, launch, blobs[launch.code])
        if isinstance(launch, CublasLtGemm):
            return cublaslt.Gemm(self, launch)
        assert isinstance(launch, CudnnConvolution)
        return cudnn.Convolution(self, launch)

    def program(self, launches: Sequence[PreparedLaunch], movable: Sequence[PreparedLaunch] = ()) -> Program:
        return GraphProgram(self, launches, movable)

    def evict(self) -> None:
        self._evictor = self._evictor or self.device.allocate(2 * self.device.attribute("L2_CACHE_SIZE"))
        check(cu.cuMemsetD32Async(self._evictor.address, 0, self._evictor.nbytes // 4, self.stream))

    def event_time(self, work: Callable[[], object]) -> float | None:
        def timed(result: tuple[Any, ...]) -> Any:
            if result[0]:
                self.synchronize()  # If it is the work that failed, this says so.
                raise TimerError(describe(result[0]))
            return result[-1]

        self.device.activate()
        self._timers = self._timers or [self._new_event(0) for _ in range(2)]
        start, end = self._timers
        timed(cu.cuEventRecord(start, self.stream))
        work()
        timed(cu.cuEventRecord(end, self.stream))
        timed(cu.cuEventSynchronize(end))
        return float(timed(cu.cuEventElapsedTime(start, end)))
