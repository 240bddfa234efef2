"""One CUDA context of a GPU, with its memory and loaded kernels."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

from tactica.errors import DeviceError
from tactica.plan.launches import CudaKernel
from tactica.runtime.device import Device, Memory

from .driver import check, cu

_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
"""In any stricter mode, to allocate or to wait would spoil a capture that another thread has begun."""


class Owned:
    """Memory, or another of the driver's objects, which is freed when the last reference to this goes."""

    __slots__ = ("_device", "_free", "_handle", "address", "nbytes")

    def __init__(self, device: Gpu, free: Any, handle: Any, nbytes: int = 0) -> None:
        self._device, self._free, self._handle = device, free, handle
        self.address, self.nbytes = int(handle), nbytes

    def __del__(self) -> None:
        self._device.release(self._free, self._handle)


def identity_of(context: Any) -> int | None:
    """Unlike its handle, never that of another context. None once it has been destroyed."""
    try:
        failed, number = cu.cuCtxGetId(context)
    except (AttributeError, RuntimeError):  # Before CUDA 12.
        failed, number = cu.cuCtxGetApiVersion(context)[0], context
    return None if failed else int(number)


class _Current:
    """A class, since `contextlib.contextmanager` would add microseconds to a call."""

    __slots__ = ("_device", "_mode", "_outer")

    def __init__(self, device: Gpu) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._outer = self._device.enter()
        self._mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            cu.cuThreadExchangeStreamCaptureMode(self._mode)
        self._device.leave(self._outer)


class Gpu(Device):
    shares_host_memory = False
    _is_exiting = staticmethod(sys.is_finalizing)

    def __init__(self, ordinal: int, handle: Any, context: Any) -> None:
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        self._handle, self._context, self._identity = handle, context, identity_of(context)
        self._address = int(context)
        self.capability = self.attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + self.attribute("COMPUTE_CAPABILITY_MINOR")
        self.driver_version: int = check(cu.cuDriverGetVersion())
        self.architecture = f"sm_{self.capability}"
        model = check(cu.cuDeviceGetName(256, self._handle)).partition(b"\0")[0].decode().strip()
        self.description = f"{model} ({self.architecture}, {self.attribute('MULTIPROCESSOR_COUNT')} SMs)"
        self.is_exclusive = self.attribute("COMPUTE_MODE") == int(cu.CUcomputemode.CU_COMPUTEMODE_EXCLUSIVE_PROCESS)
        self._functions: dict[tuple[bytes, str], tuple[Any, int]] = {}
        self._loading = threading.Lock()
        self.libraries: dict[str, Any] = {}
        """What all of its queues share, by library."""

    def attribute(self, name: str) -> int:
        which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(check(cu.cuDeviceGetAttribute(which, self._handle)))

    def activate(self) -> None:
        """Make it the calling thread's CUDA context for good, as only a program's own code should."""
        cu.cuCtxSetCurrent(self._context)

    def enter(self) -> Any:
        """Make it the calling thread's CUDA context, and give what `leave` needs to undo that."""
        failed, outer = cu.cuCtxGetCurrent()
        if failed or int(outer) == self._address:
            return None
        cu.cuCtxSetCurrent(self._context)
        return outer

    def leave(self, outer: Any) -> None:
        if outer is not None:
            cu.cuCtxSetCurrent(outer)

    def current(self) -> _Current:
        return _Current(self)

    def synchronize(self) -> None:
        with self.current():
            check(cu.cuCtxSynchronize(), "waiting for the GPU")

    def release(self, free: Any, handle: Any) -> None:
        """Free something from a finalizer, which may run on any thread, during a capture, or at exit."""
        if self._is_exiting():
            return  # The process frees it all, and this module's names may be gone already.
        with contextlib.suppress(Exception):
            if identity_of(self._context) != self._identity or cu.cuCtxPushCurrent(self._context)[0]:
                return  # The caller has destroyed its context, and all that was in it.
            mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1]
            free(handle)
            cu.cuThreadExchangeStreamCaptureMode(mode)
            cu.cuCtxPopCurrent()

    def allocate(self, nbytes: int) -> Memory:
        with self.current():
            result = cu.cuMemAlloc(min(max(nbytes, 16), 2**62))
            if result[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY or nbytes > 2**46:
                _, free, total = cu.cuMemGetInfo()
                raise DeviceError(
                    f"the GPU is out of memory: {nbytes:,} bytes are needed, and {free:,} of {total:,} are free. "
                    "Use smaller inputs or a smaller workspace, or free what else uses the GPU."
                )
        return Owned(self, cu.cuMemFree, int(check(result, "allocating memory")), nbytes)

    def pin(self, nbytes: int) -> Memory:
        """Host memory that the GPU can reach."""
        address = check(cu.cuMemHostAlloc(nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP), "pinning host memory")
        return Owned(self, cu.cuMemFreeHost, int(address), nbytes)

    def order(self, first: int, then: int) -> None:
        if (first or 1) != (then or 1):
            with self.current():
                event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
                try:
                    check(cu.cuEventRecord(event, first), "ordering streams")
                    check(cu.cuStreamWaitEvent(then, event, 0), "ordering streams")
                finally:
                    cu.cuEventDestroy(event)

    def function(self, kernel: CudaKernel[Any], cubin: bytes) -> Any:
        """The loaded kernel. Launches may share it, so its limit on shared memory is the most that any has asked."""
        key, attributes = (cubin, kernel.name), cu.CUfunction_attribute
        with self._loading:
            found, limit = self._functions.get(key, (None, -1))
            if found is None:
                module = check(cu.cuModuleLoadData(cubin), "loading a kernel")
                found = check(cu.cuModuleGetFunction(module, kernel.name.encode()), "loading a kernel")
                # Kernels with different carveouts cannot overlap on an SM.
                if kernel.dependent_launch and not kernel.prefers_l1:
                    cu.cuFuncSetAttribute(found, attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
            if kernel.shared > limit:
                which = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(found, which, kernel.shared), "loading a kernel")
                self._functions[key] = found, kernel.shared
        return found
