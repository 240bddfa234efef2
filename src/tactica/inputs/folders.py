"""Lists a folder of inputs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from tactica.errors import os_errors


def files_in(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """Sorted and at any depth, leaving out hidden names. `seen` keeps a link from leading into a folder twice."""
    seen = set() if seen is None else seen
    seen.add(folder.resolve())
    with os_errors(f"cannot read the folder {str(folder)!r}"):
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from files_in(path, seen)
