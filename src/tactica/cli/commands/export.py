"""`tactica export`."""

from pathlib import Path
from typing import Annotated

from tactica.cli import options, output
from tactica.cli.declaring import option
from tactica.errors import UsageError
from tactica.export.project import Export
from tactica.export.triton import add_to_repository


def export(
    path: options.EnginePath,
    folder: Annotated[str | None, option("DIR", "A new folder, or an earlier export.", "--output", "-o")] = None,
    triton_repository: Annotated[str | None, option("DIR", "Compile it as a model of this Triton repository.")] = None,
    name: Annotated[
        str | None, option("NAME", "The library is tactica_NAME.  [default: the engine's]", "--name")
    ] = None,
    target: Annotated[str | None, option("NAME", "cpu, or a card such as sm_87.  [default: the engine's own]")] = None,
    plugins: options.Plugin = None,
    quiet: options.Quiet = False,
) -> None:
    """Write an engine as a CMake project, which builds a C library that needs no Python."""
    if not folder and not triton_repository:
        raise UsageError("give a folder for the project with -o, or --triton-repository.")
    made = Export(Path(path), name, target and target.strip().lower())
    if folder:
        made.write(Path(folder).expanduser())
        if not quiet:
            output.say(f"Wrote {folder}, a CMake project of the library {made.library} for {made.target}", "bold")
    if triton_repository:
        added = add_to_repository(made, Path(triton_repository).expanduser())
        if not quiet:
            output.say(f"Wrote {added}, a Triton model for {made.target}", "bold")
