"""Finds a C compiler, and builds shared libraries with it."""

from __future__ import annotations

import contextlib
import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from tactica.backends import c_operations, code_cache
from tactica.backends.tactics import Compiled
from tactica.runtime.cpu import instruction_set

from . import c_kernels

_FLAGS = (
    "-O2", "-ftree-vectorize", "-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math",
    "-shared", "-w",
)  # fmt: skip
_POSIX_FLAGS = ("-fPIC", "-lm")
"""On Windows, clang refuses the first, and the second names no library."""
_GCC_FLAGS = ("-fvect-cost-model=dynamic", "-fno-thread-jumps", "-fno-tree-sink", "-s")
"""A load that sinks into one side of a Where becomes a masked load, which GCC 12 vectorizes wrongly."""
# A new session would also get a share of the CPU of its own, whatever the build's priority.
_OWN_GROUP: dict[str, Any] = {"process_group": 0} if sys.version_info >= (3, 11) else {"start_new_session": True}
_TIME_LIMIT = 600
# Some formulas make GCC take memory without end. The limits also end a compiler whose parent was killed.
_LIMITED = ("/bin/sh", "-c", f'ulimit -v {4 << 20} 2>/dev/null; ulimit -t {_TIME_LIMIT} 2>/dev/null; exec "$@"', "sh")


@functools.cache
def _header(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text()


def prelude() -> str:
    return _header("prelude.h") + c_operations.PRELUDE + c_kernels.PRELUDE


class Processes:
    """Runs compilers from many threads, and can end them all."""

    def __init__(self) -> None:
        self._running: set[subprocess.Popen[str]] = set()
        self._lock = threading.Lock()
        self.stopped = False

    def run(self, command: list[str], text: str, folder: str) -> str | None:
        """Gives what went wrong, if anything did."""
        with self._lock:
            if self.stopped:
                return "the build was stopped"
            # A group of its own holds the compiler's children too, and TMPDIR what they leave behind when killed.
            child = subprocess.Popen(
                [*_LIMITED, *command] if os.path.exists(_LIMITED[0]) else command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
                cwd=folder,
                env={**os.environ, "TMPDIR": folder},
                **_OWN_GROUP,
            )
            self._running.add(child)
        with child:
            try:
                _, complaints = child.communicate(text, _TIME_LIMIT)
            finally:
                with self._lock:
                    self._running.remove(child)
                _kill(child)
        return complaints.strip()[:600] or f"exit status {child.returncode}" if child.returncode else None

    def stop(self) -> None:
        with self._lock:
            self.stopped = True
            for child in self._running:
                _kill(child)


def _kill(child: subprocess.Popen[str]) -> None:
    if child.returncode is None:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str

    def build(self, functions: str, processes: Processes | None = None) -> Compiled:
        text = prelude() + _header("gemm.h") + _header("thread_pool.h") + functions
        key = (self.command, self.version, text)
        if found := code_cache.find(key):
            return found
        try:
            with tempfile.TemporaryDirectory(prefix="tactica-") as folder:
                command = [*self.command, "-x", "c", "-", "-o", "kernels.so"]
                command += () if sys.platform == "win32" else _POSIX_FLAGS
                if error := (processes or Processes()).run(command, text, folder):
                    return Compiled(error=error)
                compiled = Compiled((Path(folder) / "kernels.so").read_bytes())
        except (OSError, subprocess.TimeoutExpired) as error:
            return Compiled(error=str(error))
        code_cache.keep(key, compiled)
        return compiled


def find_compiler() -> Compiler | None:
    """The one that $CC names, or else the first usual one, provided that it works."""
    return _first_working(os.environ.get("CC"), os.environ.get("PATH"))


def _words(command: str) -> list[str]:
    return shlex.split(command.replace("\\", "/") if sys.platform == "win32" else command)


@functools.cache
def _first_working(chosen: str | None, path: str | None) -> Compiler | None:
    for command in [_words(chosen)] if chosen else (["cc"], ["gcc"], ["clang"]):
        program = shutil.which(command[0], path=path) if command else None
        if program is None:
            continue
        try:
            about = subprocess.run(
                [program, *command[1:], "--version"], text=True, capture_output=True, timeout=30
            ).stdout
        except (OSError, subprocess.TimeoutExpired):
            continue
        level = (f"-march={instruction_set()}",) if instruction_set().startswith("x86-64-v") else ()
        for extra in ((*level, *_GCC_FLAGS), level, ()):
            compiler = Compiler((os.path.abspath(program), *command[1:], *_FLAGS, *extra), about.partition("\n")[0])
            if compiler.build("float probe(float x) { return expf(x) + sinf(x); }").error is None:
                return compiler
    return None
