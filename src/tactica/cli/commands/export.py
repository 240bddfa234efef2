"""`tactica export`."""

from pathlib import Path
from typing import Annotated

import typer

from tactica.cli import options, output
from tactica.cli.errors import UsageError
from tactica.export.project import write_project


def register(app: typer.Typer) -> None:
    app.command()(export)


def export(
    path: options.EnginePath,
    folder: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier export.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="The library is tactica_NAME.  [default: the engine's]")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="NAME", help="cpu, or a card such as sm_87.  [default: the engine's own]")
    ] = None,
    plugins: options.Plugin = None,
    quiet: options.Quiet = False,
) -> None:
    """Write an engine as a CMake project, which builds a C library that needs no Python."""
    if not folder:
        raise UsageError("the output needs the name of a folder.")
    library, target = write_project(Path(path), Path(folder), name, target and target.strip().lower())
    if not quiet:
        output.say(f"Wrote {folder}, a CMake project of the library {library} for {target}", "bold")
