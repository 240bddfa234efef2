"""Writes the CMake project."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path

from tactica.api import options_of
from tactica.backends.cpu.compiler import prelude
from tactica.errors import Error, os_errors
from tactica.runtime import engine_file, files

from .model import Generated
from .plans import plans_for, target_of

_PLACEHOLDER = "tactica_MODEL"
"""Stands for the library's name in the support files."""
_COMMON = "plan.h runtime.h binding.c context.c errors.c executor.c loading.c memory.c sizes.c state.c"
_FOR_CPU, _FOR_CUDA = "cpu.h cpu.c gemm.c gemm_block.h", "driver.h cuda.c cuda_launches.c"
_KERNELS_PER_FILE = 12
_MAX_NAME = 64


def _support(name: str, library: str) -> str:
    return resources.files(__package__).joinpath("support").joinpath(name).read_text().replace(_PLACEHOLDER, library)


def _name_of(engine: Path, name: str | None) -> str:
    if name is not None and not re.fullmatch(rf"\w{{1,{_MAX_NAME}}}", name, re.ASCII):
        raise Error(f"the name {name!r} goes into C names, so it needs 1 to {_MAX_NAME} ASCII letters, digits or _.")
    return name or "_".join(re.findall("[A-Za-z0-9]+", engine.stem))[:_MAX_NAME] or "model"


def _check_folder(folder: Path) -> None:
    """Only an earlier export is written over."""
    if not folder.exists() or not any(folder.iterdir()):
        return
    mark, listing = _support("project.cmake", "").partition("\n")[0], folder / "CMakeLists.txt"
    if not (listing.is_file() and listing.read_bytes().startswith(mark.encode())):
        raise Error(f"the folder {str(folder)!r} holds files that are no export. Choose a new or an empty one.")


class Export:
    """An engine file, translated for one target. Whoever cannot read that file cannot read those that this writes."""

    def __init__(self, engine: Path, name: str | None = None, target: str | None = None) -> None:
        self.name = _name_of(engine, name)
        self.library = f"tactica_{self.name}"
        """It names the library, its header and its CMake package, and begins the name of each of its functions."""
        self.contents, self.sources = engine_file.read(engine), files.sources_of([engine])
        self.options, self.target = options_of(self.contents), target_of(self.contents, target)
        plans = plans_for(self.contents, self.options, self.target)
        self.generated = Generated(plans, self.options, self.contents.weights, self.target)

    def _texts(self, more: Mapping[str, str]) -> Iterator[tuple[str, str]]:
        library, made = self.library, self.generated
        support = [*_COMMON.split(), *(_FOR_CPU if self.target == "cpu" else _FOR_CUDA).split(), *more]
        kernels = {
            f"kernels/{number}.c": "\n".join(['#include "scalars.h"\n', *made.c_kernels[at : at + _KERNELS_PER_FILE]])
            for number, at in enumerate(range(0, len(made.c_kernels), _KERNELS_PER_FILE))
        }
        is_public = all(source.mode & stat.S_IROTH for source in self.sources)
        settings = {
            "SUPPORT": " ".join(f"support/{name}" for name in support if name.endswith(".c")),
            "KERNELS": " ".join(kernels),
            "PERMISSIONS": "OWNER_READ OWNER_WRITE" + " GROUP_READ WORLD_READ" * is_public,
        }
        # It comes first, so that an export which is cut short can be written over.
        yield "CMakeLists.txt", re.sub(r"@(\w+)@", lambda found: settings[found[1]], _support("project.cmake", library))
        yield from ((f"include/{library}{end}", _support(f"api{end}", library)) for end in (".h", ".hpp"))
        yield from ((f"support/{name}", more.get(name, "") + _support(name, library)) for name in (*support, "run.c"))
        yield "support/scalars.h", prelude()
        yield "model.c", made.host_code
        yield from kernels.items()

    def write(self, folder: Path, more: Mapping[str, str] | None = None) -> None:
        """`more` names further support files for the library, each with the lines to put before it."""
        with os_errors(f"cannot write to {str(folder)!r}"):
            _check_folder(folder)
            for path, content in self._texts(more or {}):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                files.write_file(folder / path, content.encode(), self.sources)
            with files.replacing(folder / f"{self.library}.weights", self.sources) as file:
                file.writelines(self.generated.weights.pieces())
