"""Puts a process, and all that it starts, on an emulated machine."""

import atexit
import ctypes
import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import building, compilers
from .machine import Machine

_STARTUP = str(Path(__file__).with_name("startup"))
_ADAPTERS = {
    "tactica.backends.cuda.nvrtc": compilers.adapt_nvrtc,
    "triton.backends.nvidia.compiler": compilers.adapt_triton,
}
_TUNER = "tactica.autotune.trials"


class _Adapting:
    """Adapts the compilers as they are imported."""

    def __init__(self, machine):
        self._machine = machine

    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module):
                execute(module)
                _ADAPTERS[name](module, self._machine)

            spec.loader.exec_module = exec_module
        return spec


def is_active():
    return "EMULATED_CAPABILITY" in os.environ


def environment(machine):
    """The variables of a Python process that is to start on a machine of its own."""
    folder = tempfile.mkdtemp(prefix="emulated-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    # The machine has a cache of its own, since its kernels and timings must never reach a real one.
    own = {**machine.variables(), "EMULATED_FOLDER": folder, "TACTICA_CACHE": os.path.join(folder, "cache")}
    own["EMULATED_BUILDS"] = str(building.cache_folder())  # A test may move the home folder.
    for name, first in {"LD_LIBRARY_PATH": str(building.library().parent), "PYTHONPATH": _STARTUP}.items():
        own[name] = os.pathsep.join(filter(None, (first, os.environ.get(name))))
    return {"TACTICA_TACTIC_TIMEOUT": "250", **os.environ, **own}  # A sound kernel can take minutes here.


def python(machine, *arguments):
    """Runs Python on a machine such as "sm_90,processors=4", and gives what it printed."""
    if sys.platform != "linux" or not shutil.which(building.compiler()[0]) or not importlib.util.find_spec("cuda"):
        sys.modules["pytest"].skip("the emulator needs Linux, g++ and the test-kernels extra")
    settings = environment(Machine.named(machine))
    settings["PYTHONPATH"] += os.pathsep + os.pathsep.join(sys.path)
    ended = subprocess.run([sys.executable, *map(str, arguments)], env=settings, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-6000:] + ended.stderr[-6000:]
    return ended.stdout


def join():
    """Called as each process of the machine starts."""
    machine = Machine.inherited()
    os.environ["EMULATED_SKIPS_REPEATS"] = str(int(_TUNER in sys.orig_argv))
    sys.modules.update(dict.fromkeys(["nvmath", "cudnn", *["triton"] * (not machine.triton)]))
    sys.meta_path.insert(0, _Adapting(machine))
    for name in _ADAPTERS.keys() & sys.modules.keys():
        _ADAPTERS[name](sys.modules[name], machine)


def forget_faults():
    ctypes.CDLL("libcuda.so.1").emulatorForgetFaults()


def activate(machine):
    """Moves this process to the machine for good. It must not have loaded a CUDA driver yet."""
    os.environ.update(environment(machine))
    ctypes.CDLL(str(building.library()))  # From now on the loader finds it by its name.
    join()
    include_children()


def include_children():
    """tactica's children get their PYTHONPATH from `sys.path`."""
    sys.path.insert(0, _STARTUP)
