"""Writes the CMake project."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from tactica.api import options_of
from tactica.backends.cpu.compiler import prelude
from tactica.errors import Error
from tactica.runtime import engine_file, files

from .model import Generated, generate
from .plans import plans_for, target_of

_PLACEHOLDER = "tactica_MODEL"
"""Stands for the library's name in the support files."""
_COMMON = "plan.h runtime.h binding.c context.c errors.c executor.c loading.c memory.c sizes.c state.c"
_FOR_CPU, _FOR_CUDA = "cpu.h cpu.c gemm.c gemm_block.h", "driver.h cuda.c cuda_launches.c"
_KERNELS_PER_FILE = 12
_MAX_NAME = 64


def _support(name: str, library: str) -> str:
    return resources.files(__package__).joinpath("support").joinpath(name).read_text().replace(_PLACEHOLDER, library)


def library_name(engine: Path, name: str | None) -> str:
    """It names the library, its header and its CMake package, and begins the name of each of its functions."""
    if name is not None and not re.fullmatch(rf"\w{{1,{_MAX_NAME}}}", name, re.ASCII):
        raise Error(f"the name {name!r} goes into C names, so it needs 1 to {_MAX_NAME} ASCII letters, digits or _.")
    return "tactica_" + (name or "_".join(re.findall("[A-Za-z0-9]+", engine.stem))[:_MAX_NAME] or "model")


def _check_folder(folder: Path) -> None:
    """Only an earlier export is written over."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    mark, listing = _support("project.cmake", "").partition("\n")[0], folder / "CMakeLists.txt"
    if not (listing.is_file() and listing.read_bytes().startswith(mark.encode())):
        raise Error(f"the folder {str(folder)!r} holds files that are no export. Choose a new or an empty one.")


def _sources(made: Generated, library: str, target: str, is_private: bool) -> Iterator[tuple[str, str]]:
    support = f"{_COMMON} {_FOR_CPU if target == 'cpu' else _FOR_CUDA}".split()
    kernels = {
        f"kernels/{number}.c": "\n".join(['#include "scalars.h"\n', *made.c_kernels[at : at + _KERNELS_PER_FILE]])
        for number, at in enumerate(range(0, len(made.c_kernels), _KERNELS_PER_FILE))
    }
    settings = {
        "SUPPORT": " ".join(f"support/{name}" for name in support if name.endswith(".c")),
        "KERNELS": " ".join(kernels),
        "PERMISSIONS": "OWNER_READ OWNER_WRITE" + " GROUP_READ WORLD_READ" * (not is_private),
    }
    # It comes first, so that an export which is cut short can be written over.
    yield "CMakeLists.txt", re.sub(r"@(\w+)@", lambda found: settings[found[1]], _support("project.cmake", library))
    yield from ((f"include/{library}{end}", _support(f"api{end}", library)) for end in (".h", ".hpp"))
    yield from ((f"support/{name}", _support(name, library)) for name in (*support, "run.c"))
    yield "support/scalars.h", prelude()
    yield "model.c", made.host_code
    yield from kernels.items()


def write_project(engine: Path, folder: Path, name: str | None = None, target: str | None = None) -> tuple[str, str]:
    """Gives the library's name and its target. Whoever cannot read the engine cannot read the project's files."""
    library = library_name(engine, name)
    try:
        _check_folder(folder)
        contents = engine_file.read(engine)
        options, target = options_of(contents), target_of(contents, target)
        made = generate(plans_for(contents, options, target), options, contents.weights, target)
        sources = files.sources_of([engine])
        is_private = any(not source.mode & stat.S_IROTH for source in sources)
        for path, content in _sources(made, library, target, is_private):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            files.write_file(folder / path, content.encode(), sources)
        with files.replacing(folder / f"{library}.weights", sources) as file:
            file.writelines(made.weights.pieces())
    except OSError as error:
        raise Error(f"cannot write to {str(folder)!r}: {error.strerror or error}.") from None
    return library, target
