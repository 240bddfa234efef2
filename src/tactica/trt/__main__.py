"""Runs a script, a module or a console command with tactica as its `tensorrt`."""

from __future__ import annotations

import argparse
import functools
import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import sys
from collections.abc import Callable

from ._install import APIS, CHILDREN, install


def _is_python(path: str) -> bool:
    with open(path, "rb") as file:
        first = file.readline(4096)
    return path.endswith(".py") or (first.startswith(b"#!") and b"python" in first)


def _script(path: str) -> Callable[[], object]:
    sys.path[0] = os.path.dirname(os.path.realpath(path))
    return functools.partial(runpy.run_path, path, run_name="__main__")


def _find(name: str, is_module: bool) -> Callable[[], object] | None:
    if is_module:
        exists = name and importlib.util.find_spec(name.partition(".")[0] or "_")
        return functools.partial(runpy.run_module, name, run_name="__main__", alter_sys=True) if exists else None
    if os.path.isfile(name):
        return _script(name)
    for entry in importlib.metadata.entry_points(group="console_scripts", name=name):
        del sys.path[0]  # A command does not import from the working directory.
        return lambda: sys.exit(entry.load()())
    found = shutil.which(name)
    return _script(found) if found and _is_python(found) else None


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tactica.trt", "%(prog)s [--api N] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]", __doc__
    )
    parser.add_argument("--api", type=int, choices=APIS, default=8, help="10 or 11 hides the calls of TensorRT 8")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    given = parser.parse_args()
    if not given.program:
        parser.error("name a script, a module or a command to run.")
    name = given.program[0]
    run = _find(name, given.is_module)
    if run is None:
        hint = " Use `tactica exec` in its place." if os.path.basename(name) == "trtexec" else ""
        parser.error(f"there is no {'module' if given.is_module else 'Python script or command'} {name!r}.{hint}")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [CHILDREN, os.environ.get("PYTHONPATH")]))
    os.environ["TACTICA_TRT_API"] = str(given.api)
    install(given.api)
    sys.argv[:] = given.program
    run()


if __name__ == "__main__":
    main()
