"""Opens a GPU as a device."""

from __future__ import annotations

import importlib.metadata
import threading
from typing import Any

from tactica.errors import DeviceError
from tactica.plan.plan import Plan
from tactica.runtime.device import Queue

from .driver import check, cu, describe
from .gpu import Gpu, identity_of
from .preloading import preload
from .queue import CudaQueue

_LIBRARY_PACKAGES = {"cublaslt": "nvmath-python", "cudnn": "nvidia-cudnn-frontend"}


def _handle_of(ordinal: int) -> Any:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise DeviceError(f"the NVIDIA driver cannot be loaded: {error}") from None
    if status:
        raise DeviceError(
            f"no GPU can be used: {describe(status)}. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, "
            "and in a container start it with `--gpus all`."
        )
    count = check(cu.cuDeviceGetCount())
    if ordinal >= count:
        raise DeviceError(f"there is no device cuda:{ordinal}: this machine has {count}, numbered from 0.")
    return check(cu.cuDeviceGet(ordinal))


_opened: dict[int | None, CudaDevice] = {}
_opening = threading.Lock()


def open_gpu(ordinal: int) -> CudaDevice:
    """In the caller's CUDA context if one on that GPU is current, and else in the primary one."""
    handle = _handle_of(ordinal)
    failed, context = cu.cuCtxGetCurrent()
    if failed or not int(context) or identity_of(context) is None or int(cu.cuCtxGetDevice()[1]) != int(handle):
        has_none = not failed and not int(context)
        context = check(cu.cuDevicePrimaryCtxRetain(handle), "opening the GPU")
        if has_none and ordinal == 0:  # CUDA's runtime takes this context for such a thread too, so nothing changes.
            cu.cuCtxSetCurrent(context)
    with _opening:
        if identity_of(context) not in _opened:
            _opened[identity_of(context)] = CudaDevice(ordinal, handle, context)
        return _opened[identity_of(context)]


class CudaDevice(Gpu):
    def queue(self) -> Queue:
        with self.current():
            return CudaQueue(self)

    def provides(self, kind: str) -> str | None:
        if kind not in _LIBRARY_PACKAGES:
            return ""
        try:
            importlib.metadata.version(_LIBRARY_PACKAGES[kind])
        except importlib.metadata.PackageNotFoundError:
            return None
        return "through " + _LIBRARY_PACKAGES[kind]

    def preload(self, plan: Plan, queue: Queue) -> None:
        preload(plan, self, queue)
