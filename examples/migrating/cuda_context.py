"""A CUDA context of the script's own, as `pycuda.autoinit` makes, with a stream and memory in it.

With no NVIDIA driver, tactica takes host addresses, and so these are.
"""

import atexit
import ctypes
import os

import numpy as np

from tactica.runtime.discovery import driver_version

ON_GPU = driver_version() is not None and os.environ.get("TACTICA_TRT_DEVICE") != "cpu"
stream = 0


def checked(result: tuple) -> object:
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0]!r}")
    return result[-1]


if ON_GPU:
    from cuda.bindings import driver as cuda

    checked(cuda.cuInit(0))
    arguments = (0, checked(cuda.cuDeviceGet(0)))
    context = checked(
        cuda.cuCtxCreate(None, *arguments) if cuda.CUDA_VERSION >= 13000 else cuda.cuCtxCreate(*arguments)
    )
    atexit.register(cuda.cuCtxDestroy, context)
    stream = int(checked(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))


class Buffer:
    def __init__(self, shape: tuple[int, ...], dtype: type) -> None:
        self.host = np.empty(shape, dtype)
        self._stand_in = None if ON_GPU else ctypes.create_string_buffer(self.host.nbytes)
        self.address = int(checked(cuda.cuMemAlloc(self.host.nbytes))) if ON_GPU else ctypes.addressof(self._stand_in)

    def upload(self, array: np.ndarray) -> None:
        self.host[...] = array
        if ON_GPU:
            checked(cuda.cuMemcpyHtoDAsync(self.address, self.host.ctypes.data, self.host.nbytes, stream))
        else:
            ctypes.memmove(self.address, self.host.ctypes.data, self.host.nbytes)

    def download(self) -> np.ndarray:
        if ON_GPU:
            checked(cuda.cuMemcpyDtoHAsync(self.host.ctypes.data, self.address, self.host.nbytes, stream))
            checked(cuda.cuStreamSynchronize(stream))
        else:
            ctypes.memmove(self.host.ctypes.data, self.address, self.host.nbytes)
        return self.host
