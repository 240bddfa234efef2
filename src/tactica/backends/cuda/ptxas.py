"""Has Triton assemble with a ptxas whose code the driver can load.

Triton ships a ptxas of CUDA 12 and one of CUDA 13, and picks between them by the card alone.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tactica.runtime import discovery

from .target import Target


class Ptxas(NamedTuple):
    version: tuple[int, ...]
    path: str


@functools.cache
def _at(path: str) -> Ptxas | None:
    try:
        about = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", about)
    return Ptxas(tuple(map(int, found.groups())), path) if found else None


def installed() -> dict[str, Ptxas]:
    """The assemblers that Triton would use, by the name of its setting for each."""
    spec, found = importlib.util.find_spec("triton"), {}
    for name in ("ptxas", "ptxas_blackwell") if spec and spec.origin else ():
        own = Path(str(spec and spec.origin)).with_name("backends") / "nvidia" / "bin" / name.replace("_", "-")
        named = os.environ.get(f"TRITON_{name.upper()}_PATH")
        if one := (named and _at(named)) or _at(str(own)):
            found[name] = one
    return found


def chosen() -> dict[str, Ptxas]:
    """As `installed`, with the newest that suits the driver in place of any that does not. Empty if none suits."""
    driver, found = discovery.driver_version(), installed()
    suited = [one for one in found.values() if driver is None or one.version[0] <= driver // 1000]
    return {name: one if one in suited else max(suited) for name, one in found.items()} if suited else {}


def compile_triton(source: Any, target: Target, **options: Any) -> tuple[Any, bytes]:
    """Gives Triton's kernel for an ASTSource, and the code that the driver loads."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import ptx_get_version

    knobs, assemblers = triton.knobs, chosen()
    if target.as_ptx and assemblers and (driver := discovery.driver_version()):
        # A driver loads a cubin of any minor version, but no PTX that is newer than itself.
        newest = min((driver // 1000, driver % 1000 // 10), *(one.version for one in assemblers.values()))
        options["ptx_version"] = ptx_get_version("{}.{}".format(*newest))
    with (
        tempfile.TemporaryDirectory(prefix="tactica-") as folder,
        knobs.compilation.scope(),
        knobs.cache.scope(),
        knobs.nvidia.scope(),
    ):
        # Line numbers would put paths into the engine, and Triton's own cache may be read-only.
        knobs.compilation.disable_line_info, knobs.cache.dir = True, folder
        for name, one in assemblers.items():
            setattr(knobs.nvidia, name, one.path)
        kernel = triton.compile(source, GPUTarget("cuda", target.capability, 32), {"enable_fp_fusion": True, **options})
    return kernel, kernel.asm["ptx"].encode() + b"\0" if target.as_ptx else kernel.asm["cubin"]
