"""The work that a GPU takes: copies through pinned memory, launches, and timing."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tactica.ir.sizes import Size
from tactica.plan.launches import CublasLtGemm, CudaKernel, CudnnConvolution, Launch
from tactica.runtime.device import Memory, PreparedLaunch, Program, Resize, TimerError, Unsupported

from . import batched_copy, cublaslt, cudnn
from .driver import check, cu, describe
from .gpu import Gpu
from .kernel import Kernel, KernelResizer
from .program import GraphProgram
from .stream import Stream

_CHUNK_BYTES = 4 << 20
_MIN_STAGED_BYTES = 64 << 10
_PAGE_BYTES = 4 << 10
_LIBRARIES: dict[type, Any] = {
    CublasLtGemm: ("cuBLASLt", cublaslt.Gemm),
    CudnnConvolution: ("cuDNN", cudnn.Convolution),
}


class CudaQueue(Stream):
    def __init__(self, device: Gpu) -> None:
        super().__init__(device)
        self._staging: list[tuple[Memory, Any]] = []
        self._arrivals: dict[int, list[tuple[Memory, Any]]] = {}
        """By size, the idle buffers of `download_later`."""
        self._timers: list[Any] = []
        self._evictor: Memory | None = None
        self._with_extra_graphs: weakref.WeakSet[GraphProgram] = weakref.WeakSet()

    def _next_stage(self) -> tuple[Memory, Any]:
        """Two pinned buffers take turns, so that the host fills one while the other travels."""
        if len(self._staging) < 2:
            self._staging.append((self.device.pin(_CHUNK_BYTES), self._new_event()))
        else:
            self._staging.reverse()
            check(cu.cuEventSynchronize(self._staging[-1][1]), "a run")
        return self._staging[-1]

    def upload(self, address: int, array: np.ndarray) -> None:
        source, nbytes = array.ctypes.data, array.nbytes
        for start in range(0, nbytes, _CHUNK_BYTES):
            (pinned, done), length = self._next_stage(), min(_CHUNK_BYTES, nbytes - start)
            ctypes.memmove(pinned.address, source + start, length)
            check(cu.cuMemcpyHtoDAsync(address + start, pinned.address, length, self.stream), "a copy to the GPU")
            check(cu.cuEventRecord(done, self.stream))

    def download(self, array: np.ndarray, address: int) -> None:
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

    def download_later(self, array: np.ndarray, address: int) -> Callable[[], np.ndarray]:
        room = max(1 << array.nbytes.bit_length(), _PAGE_BYTES)
        idle = self._arrivals.setdefault(room, [])
        pinned, done = entry = idle.pop() if idle else (self.device.pin(room), self._new_event())
        check(cu.cuMemcpyDtoHAsync(pinned.address, address, array.nbytes, self.stream), "a run")
        check(cu.cuEventRecord(done, self.stream))

        def wait() -> np.ndarray:
            with self.device.current():
                check(cu.cuEventSynchronize(done), "a run")
            ctypes.memmove(array.ctypes.data, pinned.address, array.nbytes)
            return array

        weakref.finalize(wait, idle.append, entry)  # Also if nobody waits, since later copies follow this one.
        return wait

    def clear(self, address: int, nbytes: int) -> None:
        if nbytes:
            check(cu.cuMemsetD32Async(address, 0, nbytes // 4, self.stream), "clearing memory")

    def copy(self, target: int, source: int, nbytes: int) -> None:
        if nbytes:
            check(cu.cuMemcpyDtoDAsync(target, source, nbytes, self.stream), "a copy")

    def batched_copy(self, spans: Sequence[tuple[int, int]]) -> PreparedLaunch:
        with self.device.current():
            return Kernel(self, batched_copy.kernel(spans), batched_copy.source(len(spans)))

    def prepare(self, launch: Launch[int], blobs: Mapping[str, bytes]) -> PreparedLaunch:
        if isinstance(launch, CudaKernel):
            return Kernel(self, launch, blobs[launch.code])
        library, prepare = _LIBRARIES[type(launch)]
        try:
            return prepare(self, launch)
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"{library}: {str(error)[:200]}") from None

    def resizer(self, launch: Launch[Size]) -> Resize | None:
        return KernelResizer(launch) if isinstance(launch, CudaKernel) else None

    def program(self, launches: Sequence[PreparedLaunch], movable: Sequence[PreparedLaunch] = ()) -> Program:
        return GraphProgram(self, launches, movable, self._with_extra_graphs)

    def evict(self) -> None:
        self._evictor = self._evictor or self.device.allocate(2 * self.device.attribute("L2_CACHE_SIZE"))
        self.clear(self._evictor.address, self._evictor.nbytes)

    def event_time(self, work: Callable[[], object]) -> float | None:
        def timed(result: tuple[Any, ...]) -> Any:
            if result[0]:
                self.synchronize()  # If it is the work that failed, this says so.
                raise TimerError(describe(result[0]))
            return result[-1]

        with self.device.current():
            self._timers = self._timers or [self._new_event(timed=True) for _ in range(2)]
            start, end = self._timers
            timed(cu.cuEventRecord(start, self.stream))
            work()
            timed(cu.cuEventRecord(end, self.stream))
            timed(cu.cuEventSynchronize(end))
            return float(timed(cu.cuEventElapsedTime(start, end)))
