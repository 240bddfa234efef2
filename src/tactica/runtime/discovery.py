"""Finds the device that a name stands for."""

from __future__ import annotations

import ctypes
import functools
import re
import sys

from tactica.errors import DeviceError, log

from .cpu import CpuDevice
from .device import Device

_OLDEST_CARD_FOR_CUDA_13 = 75
_OLDEST_DRIVER_BY_BINDINGS = {"12": 12000, "13": 12080}
"""Older drivers lack the versions of functions that those bindings call."""


def driver_version() -> int | None:
    """The NVIDIA driver's CUDA version, such as 13000, found without any Python package. None if there is none."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def extra_for(driver: int | None, capability: int | None = None) -> str:
    """The extra of this package that suits a driver and a card."""
    if driver is not None and driver < 12000:
        return "cuda11-lite"
    is_old = (driver is not None and driver < 13000) or 0 < (capability or 0) < _OLDEST_CARD_FOR_CUDA_13
    return "cuda12" if is_old else "cuda13"


_cpu = functools.cache(CpuDevice)


def _cuda(ordinal: int) -> Device:
    driver = driver_version()
    remedy = f"tactica's `{extra_for(driver)}` extra: pip install '.[{extra_for(driver)}]' in its checkout"
    if driver is None:
        raise DeviceError(
            f"no NVIDIA driver was found. Install one (in a container, start it with `--gpus all`), and {remedy}. "
            "Or use the device 'cpu'."
        )
    try:
        from .cuda.device import open_gpu
    except ImportError as error:
        raise DeviceError(f"the CUDA packages are missing ({error}). Install {remedy}.") from None
    bindings = sys.modules["cuda.bindings"].__version__
    if driver < _OLDEST_DRIVER_BY_BINDINGS.get(bindings.partition(".")[0], 0):
        raise DeviceError(f"the CUDA packages are too new for the driver (cuda-bindings {bindings}). Install {remedy}.")
    return open_gpu(ordinal)


def open_device(name: str) -> Device:
    if name == "cpu" or (name == "auto" and driver_version() is None):
        return _cpu()
    if name == "auto":
        try:
            return _cuda(0)
        except DeviceError as error:
            log.warning("Using the CPU: there is an NVIDIA driver, but %s", error)
            return _cpu()
    match = re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
    if match is None:
        raise DeviceError(f"unknown device {name!r}. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")
    return _cuda(int(match[1] or 0))


def device_for(name: str, simulate: str | None) -> Device:
    """A card is simulated on the CPU."""
    if simulate is not None and name not in ("auto", "cpu"):
        raise DeviceError(f"a card is simulated on the CPU, not on {name!r}. Leave out the device, or `simulate`.")
    return open_device(name if simulate is None else "cpu")
