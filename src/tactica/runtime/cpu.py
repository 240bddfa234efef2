"""The CPU as a device: compiled C on a pool of threads, BLAS through NumPy, and generated NumPy code."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tactica.errors import DeviceError
from tactica.ir import dtypes, numerics
from tactica.plan.launches import BlasGemm, CKernel, Launch, NumpyKernel

from . import threads
from .device import ALIGNMENT, Device, Memory, PreparedLaunch, Queue

_WORK_PER_PART = 100_000
_PARTS_PER_THREAD = 8
"""With more than one, a thread that starts late or is held up leaves some of its share to the others."""
_NUMPY_CHUNK = 1 << 20
_FEATURES = {
    "x86-64-v3": {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"},
    "x86-64-v4": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
}


def thread_count() -> int:
    if (chosen := os.environ.get("TACTICA_THREADS", "")).isdecimal():
        return max(int(chosen), 1)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def instruction_set() -> str:
    level = platform.machine().lower()
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return level
    flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    for name, needed in _FEATURES.items():
        if not needed <= flags:
            break
        level = name
    return level


def view(address: int, count: int, dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    """Memory as a flat array, which does not keep it alive."""
    if count <= 0:
        return np.empty(0, dtype)
    return np.frombuffer(memoryview((ctypes.c_char * (count * dtype.itemsize)).from_address(address)), dtype)


class _HostMemory:
    def __init__(self, nbytes: int) -> None:
        try:
            self._array = np.empty(nbytes + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError, OverflowError):
            raise DeviceError(f"the host is out of memory: {nbytes:,} bytes are needed. Use smaller inputs.") from None
        self.address = -(-self._array.ctypes.data // ALIGNMENT) * ALIGNMENT
        self.nbytes = nbytes


class _Compiled(PreparedLaunch):
    def __init__(self, library: ctypes.CDLL, kernel: CKernel[int], flag: np.ndarray[Any, Any]) -> None:
        self._library, self._function, self._flag = library, library[kernel.name], flag
        self._parameters = (ctypes.c_int64 * len(kernel.parameters))(*kernel.parameters)
        tasks, most = max(kernel.tasks, 0), thread_count()
        parts = min(tasks * kernel.work // _WORK_PER_PART, most * _PARTS_PER_THREAD, tasks)
        self._threads = min(max(parts, 1), most, tasks)
        span = (tasks, parts - parts % self._threads) if self._threads > 1 else (0, tasks)
        self._rest = ctypes.c_void_p(flag.ctypes.data), *map(ctypes.c_int64, span)

    def point_at(self, addresses: Sequence[int]) -> None:
        self._arguments = (ctypes.c_uint64 * len(addresses))(*addresses), self._parameters, *self._rest

    def run(self) -> None:
        if self._threads > 1:
            threads.pool_of(os.getpid()).run(self._library, self._threads, self._function, *self._arguments)
        elif self._threads:
            self._function(*self._arguments)


class _Interpreted(PreparedLaunch):
    """Runs a chunk of tasks at a time, which bounds NumPy's temporaries."""

    def __init__(self, function: Callable[..., None], kernel: NumpyKernel[int], flag: np.ndarray[Any, Any]) -> None:
        self._function, self._kernel, self._flag = function, kernel, flag

    def point_at(self, addresses: Sequence[int]) -> None:
        self._arrays = {at: view(addresses[at], count, dtype.numpy) for at, count, dtype in self._kernel.slots}

    def run(self) -> None:
        tasks, chunk = self._kernel.tasks, max(_NUMPY_CHUNK // max(self._kernel.work, 1), 1)
        with np.errstate(all="ignore"):
            for begin in range(0, tasks, chunk):
                self._function(self._arrays, self._kernel.parameters, self._flag, begin, min(begin + chunk, tasks))


class _Gemm(PreparedLaunch):
    def __init__(self, gemm: BlasGemm[int]) -> None:
        self._gemm = gemm

    def point_at(self, addresses: Sequence[int]) -> None:
        gemm, dtype = self._gemm, self._gemm.dtype.numpy
        self._operands = []
        for operand in (gemm.a, gemm.b, gemm.c):
            shape, strides = operand.shape, operand.strides
            span = 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            flat = view(addresses[operand.slot] + operand.offset * dtype.itemsize, span, dtype)
            self._operands.append(np.lib.stride_tricks.as_strided(flat, shape, [s * dtype.itemsize for s in strides]))

    def run(self) -> None:
        a, b, c = self._operands
        with np.errstate(all="ignore"):
            np.matmul(a, b, out=c)


class _CpuQueue(Queue):
    def __init__(self, device: Device) -> None:
        self.device, self.flag = device, np.zeros(2, np.int32)

    def upload(self, address: int, array: np.ndarray[Any, Any]) -> None:
        ctypes.memmove(address, array.ctypes.data, array.nbytes)

    def download(self, array: np.ndarray[Any, Any], address: int) -> None:
        ctypes.memmove(array.ctypes.data, address, array.nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def prepare(self, launch: Launch[int], blobs: Mapping[str, bytes]) -> PreparedLaunch:
        if isinstance(launch, BlasGemm):
            return _Gemm(launch)
        if isinstance(launch, CKernel):
            return _Compiled(_shared_library(blobs[launch.code]), launch, self.flag)
        assert isinstance(launch, NumpyKernel)
        return _Interpreted(_python_module(blobs[launch.code])[launch.name], launch, self.flag)


class CpuDevice(Device):
    name = "cpu"
    shares_host_memory = True

    def __init__(self) -> None:
        self.architecture = f"{platform.system().lower()}-{instruction_set()}"
        self.description = f"CPU ({instruction_set()}, {thread_count()} threads)"

    def allocate(self, nbytes: int) -> Memory:
        return _HostMemory(nbytes)

    def queue(self) -> Queue:
        return _CpuQueue(self)


@functools.cache
def _python_module(code: bytes) -> dict[str, Any]:
    namespace: dict[str, Any] = {"np": np, "apply": numerics.apply, "named": dtypes.named}
    exec(compile(code, "<tactica kernel>", "exec"), namespace)
    return namespace


@functools.cache
def _shared_library(code: bytes) -> ctypes.CDLL:
    try:
        with tempfile.TemporaryDirectory(prefix="tactica-", ignore_cleanup_errors=True) as folder:
            path = Path(folder) / f"{hashlib.sha256(code).hexdigest()[:24]}.so"
            path.write_bytes(code)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(
            f"cannot load the engine's compiled code: {error}. Set TMPDIR to a folder from which code may run."
        ) from None
