"""Finds the NVRTC that suits the driver and the card, and calls it.

The CUDA bindings are not used for this, since they load the newest that is installed, whatever the driver.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import re
import sys
from collections.abc import Iterator, Sequence

from tactica.backends.tactics import Compiled
from tactica.errors import DeviceError
from tactica.runtime import discovery

# By CUDA's major version, newest first: the package, and the library's names on Linux and on Windows.
_RELEASES = {
    13: ("nvidia-cuda-nvrtc", "libnvrtc.so.13", "nvrtc64_130_0.dll"),
    12: ("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12", "nvrtc64_120_0.dll"),
    11: ("nvidia-cuda-nvrtc-cu11", "libnvrtc.so.11.2", "nvrtc64_112_0.dll"),
}
_BUILTINS = re.compile(r"libnvrtc-builtins\.so\.[\d.]+|nvrtc-builtins64_\d+\.dll")


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        library.nvrtcGetSupportedArchs(capabilities := (ctypes.c_int * count.value)())
        self.version = major.value, minor.value
        self.capabilities = frozenset(capabilities)

    def __str__(self) -> str:
        return "NVRTC {}.{}".format(*self.version)

    def compile(self, text: str, options: Sequence[str], as_ptx: bool) -> Compiled:
        library, program, size = self._library, ctypes.c_void_p(), ctypes.c_size_t()
        listed = (ctypes.c_char_p * len(options))(*map(str.encode, options))
        library.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernel.cu", 0, None, None)
        try:
            status = library.nvrtcCompileProgram(program, len(options), listed)
            part = "ProgramLog" if status else "PTX" if as_ptx else "CUBIN"
            library[f"nvrtcGet{part}Size"](program, ctypes.byref(size))
            library[f"nvrtcGet{part}"](program, content := ctypes.create_string_buffer(size.value))
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))
        if status:
            return Compiled(error=content.value.decode(errors="replace").strip() or f"NVRTC's error {status}")
        return Compiled(content.raw)


def _from_package(package: str, name: str) -> ctypes.CDLL:
    files = {file.name: str(file.locate()) for file in importlib.metadata.files(package) or ()}
    for builtins in filter(_BUILTINS.fullmatch, files):
        ctypes.CDLL(files[builtins])  # NVRTC asks for it by name alone.
    return ctypes.CDLL(files[name])


@functools.cache
def _release(major: int) -> Nvrtc | None:
    package, name = _RELEASES[major][0], _RELEASES[major][2 if sys.platform == "win32" else 1]
    with contextlib.suppress(ImportError, KeyError, OSError):
        return Nvrtc(_from_package(package, name))
    with contextlib.suppress(OSError):
        return Nvrtc(ctypes.CDLL(name, winmode=0))  # On Windows, this mode searches PATH.
    return None


@functools.cache
def _of_a_toolkit() -> Nvrtc | None:
    """One that is off the loader's path: conda's, or that of CUDA_HOME."""
    with contextlib.suppress(Exception):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return Nvrtc(ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path))
    return None


def _installed(newest: int) -> Iterator[Nvrtc]:
    """From one major version down, and then the rest. Each is loaded only once it is asked for."""
    yield from filter(None, map(_release, sorted(_RELEASES, key=lambda major: major > newest)))
    yield from filter(None, [_of_a_toolkit()])


def why_unfit(compiler: Nvrtc, capability: int | None) -> str | None:
    """A clause, where this machine's driver or a card cannot run what it compiles."""
    if (driver := discovery.driver_version()) and compiler.version[0] > driver // 1000:
        return "whose kernels this driver cannot load"
    return "which has no code for this card" if capability and capability < min(compiler.capabilities) else None


def choose(capability: int | None = None) -> Nvrtc:
    """The newest that fits. With none that does, one that does not, since it can still compile for another machine."""
    driver, unfit = discovery.driver_version(), None
    for compiler in _installed(driver // 1000 if driver else max(_RELEASES)):
        if not why_unfit(compiler, capability):
            return compiler
        unfit = unfit or compiler
    if unfit is None:
        raise DeviceError(f"NVRTC, which compiles the GPU's kernels, cannot be loaded. {remedy(capability)}")
    return unfit


def remedy(capability: int | None) -> str:
    extra = discovery.extra_for(discovery.driver_version(), capability)
    return f"Install it with `pip install '.[{extra}]'` in tactica's checkout."
