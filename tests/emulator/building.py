"""Compiles the emulator's libcuda.so.1, once for each state of its source."""

import hashlib
import os
import platform
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import platformdirs

_ROOT = Path(__file__).parent
_FLAGS = ["-std=c++17", "-march=native", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-fwrapv"]
_FLAGS += ["-fno-math-errno", "-fno-trapping-math", "-Wall", "-Wno-psabi"]
_FOR_SPEED = ["-O2", "-ftree-vectorize"]
_SELDOM_RUN = {"syntax.cpp", "decoder.cpp", "registers.cpp"}


def cache_folder():
    return Path(
        os.environ.get("EMULATED_BUILDS") or platformdirs.user_cache_path("tactica-emulator", ensure_exists=True)
    )


def compiler():
    return shlex.split(os.environ.get("CXX", "g++"))


def _digest(*parts):
    return hashlib.sha256(repr((platform.node(), compiler(), _FLAGS, parts)).encode()).hexdigest()[:20]


def _make(target, arguments):
    if not target.exists():
        partial = target.with_suffix(".partial")
        target.parent.mkdir(exist_ok=True)
        ended = subprocess.run([*compiler(), *_FLAGS, *arguments, "-o", partial], capture_output=True, text=True)
        if ended.returncode:
            raise RuntimeError(f"the emulator does not compile:\n{ended.stderr[:2500]}")
        partial.replace(target)


def _object_of(source):
    """Where it is kept, and the arguments that make it."""
    flags = ["-O0"] if source.parent.name == "driver" else ["-O1"] if source.name in _SELDOM_RUN else _FOR_SPEED
    headers = [path.read_bytes() for path in sorted({*_ROOT.glob("gpu/*.h"), *source.parent.glob("*.h")})]
    return cache_folder() / "objects" / f"{_digest(source.read_bytes(), headers, flags)}.o", [*flags, "-c", source]


def library():
    objects = dict(map(_object_of, sorted(_ROOT.rglob("*.cpp"))))
    target = cache_folder() / _digest([path.name for path in objects]) / "libcuda.so.1"
    if not target.exists():
        with filelock.FileLock(cache_folder() / "lock"), ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [pool.submit(_make, *one) for one in objects.items()]
            if errors := [str(error) for job in jobs if (error := job.exception())]:
                raise RuntimeError("\n".join(errors))
            _make(
                target, ["-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic,--no-undefined", *objects, "-ldl", "-pthread"]
            )
    return target
